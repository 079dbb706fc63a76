"""Log-probs in the formats of OpenAI's two APIs, vLLM and SGLang."""

import codecs
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any, NamedTuple

from splitserve.v1.inference_pb2 import LogProbDetails, Request, Result

from ...text.tokenizer import Tokenizer
from .parsing import Json

FEW_TOKENS = 16  # whose log-probs an event may write at one go
_MIN_LOG_PROB = -9999.0  # OpenAI's stand-in for what JSON has no number for

Pairs = list[tuple[int, float]]
Namer = Callable[[int], str]


class TokenLogprobs(NamedTuple):
    token_id: int
    log_prob: float
    rank: int
    top: Pairs
    named: Pairs


@dataclass(frozen=True)
class Logprobs:
    """The log-probs of a run of tokens. They become JSON lazily, since that is 100 times larger."""

    token_ids: list[int]
    log_probs: list[float]
    details: Sequence[LogProbDetails]
    named_ids: list[int]

    def __len__(self) -> int:
        return len(self.details)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        rows = zip(self.token_ids, self.log_probs, self.details, strict=False)
        for token_id, log_prob, each in rows:
            top = zip(each.top_token_ids[:], map(finite, each.top_log_probs[:]), strict=True)
            named = zip(self.named_ids, map(finite, each.named_log_probs), strict=True)
            yield TokenLogprobs(token_id, finite(log_prob), each.rank, list(top), list(named))

    def last(self, count: int) -> "Logprobs":
        return self.part(slice(max(0, len(self) - count), None))

    def part(self, own: slice) -> "Logprobs":
        return Logprobs(self.token_ids[own], self.log_probs[own], self.details[own], self.named_ids)


NO_LOGPROBS = Logprobs([], [], [], [])


def of_output(result: Result, request: Request) -> Logprobs:
    details, named_ids = result.log_prob_details, request.output_config.log_prob_token_ids[:]
    own = slice(len(details))
    return Logprobs(result.output_token_ids[own], result.log_probs[own], details, named_ids)


def of_prompt(result: Result, request: Request) -> Logprobs:
    """The log-probs of the prompt's last tokens, as many as this result has."""
    details, named_ids = result.prompt_log_prob_details, request.output_config.log_prob_token_ids[:]
    start, own = len(request.input_token_ids) - len(result.prompt_log_probs), slice(len(details))
    token_ids = request.input_token_ids[start:]
    return Logprobs(token_ids[own], result.prompt_log_probs[own], details, named_ids)


def id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def finite(log_prob: float) -> float:
    return log_prob if _MIN_LOG_PROB < log_prob < math.inf else _MIN_LOG_PROB


def chat_form(tokens: Logprobs, tokenizer: Tokenizer, name: Namer) -> Json:
    def entry(token_id: int, log_prob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        return {"token": name(token_id), "logprob": log_prob, "bytes": list(data)}

    content = (
        entry(token.token_id, token.log_prob)
        | {
            "rank": token.rank,
            "top_logprobs": [entry(*pair) for pair in dict(token.top + token.named).items()],
        }
        for token in tokens
    )
    return {"content": content, "refusal": None}


class CompletionForm:
    """The completions API's format for one choice. Text offsets continue across chunks."""

    def __init__(self, tokenizer: Tokenizer, skipped_ids: frozenset[int], name: Namer) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._skipped_ids = skipped_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def prompt(self, token_ids: Sequence[int], tokens: Logprobs, text: str) -> Json:
        """`text` is the echoed prompt, which may lack a token that was added, or its space."""
        blanks = [None] * (len(token_ids) - len(tokens))
        columns = {name: chain(blanks, column) for name, column in self._columns(tokens).items()}
        offsets = self._prompt_offsets(token_ids, text)
        return {"tokens": map(self._name, token_ids), **columns, "text_offset": offsets}

    def output(self, tokens: Logprobs) -> Json:
        names, offsets = map(self._name, tokens.token_ids), self._output_offsets(tokens.token_ids)
        return {"tokens": names, **self._columns(tokens), "text_offset": offsets}

    def _prompt_offsets(self, token_ids: Sequence[int], text: str) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            piece = self._decoder.decode(self._tokenizer.token_bytes(token_id))
            if not text.startswith(piece, self._offset):
                piece = "" if token_id in self._tokenizer.special_ids else piece.removeprefix(" ")
            self._offset = min(len(text), self._offset + len(piece))
        self._offset = len(text)
        self._decoder.reset()

    def _output_offsets(self, token_ids: Sequence[int]) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            if token_id not in self._skipped_ids:
                self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))

    def _columns(self, tokens: Logprobs) -> dict[str, Iterator[Any]]:
        return {
            "token_logprobs": map(finite, tokens.log_probs),
            "top_logprobs": map(self._top, tokens),
            "ranks": (each.rank for each in tokens.details),
        }

    def _top(self, token: TokenLogprobs) -> dict[str, float]:
        name, top = self._name, dict[str, float]()
        for token_id, log_prob in (*token.top, *token.named, token[:2]):
            top.setdefault(name(token_id), log_prob)  # of two that read alike, the likelier
        return top


def vllm_form(tokens: Logprobs, tokenizer: Tokenizer, num_top: int) -> Iterator[dict[int, Json]]:
    """For each position, its token and the top and named ones, by id. Named ones have no rank."""

    def entry(token_id: int, log_prob: float, rank: int | None) -> Json:
        return {"logprob": log_prob, "rank": rank, "decoded_token": tokenizer.token_name(token_id)}

    for token in tokens:
        row = {token.token_id: entry(*token[:3])}
        for rank, (i, p) in enumerate(token.top[:num_top], start=1):
            row[i] = entry(i, p, rank)
        yield row | {i: entry(i, p, None) for i, p in token.named if i not in row}


def sglang_form(tokens: Logprobs, tokenizer: Tokenizer | None, num_top: int) -> dict[str, Iterator]:
    """Triples of log-prob, id and, with a `tokenizer`, text. Keys lack `input_` or `output_`."""

    def triple(token_id: int, log_prob: float) -> tuple[float, int, str | None]:
        return log_prob, token_id, tokenizer and tokenizer.token_name(token_id)

    return {
        "token_logprobs": map(triple, tokens.token_ids, map(finite, tokens.log_probs)),
        "top_logprobs": (list(starmap(triple, token.top[:num_top])) for token in tokens),
        "token_ids_logprobs": (list(starmap(triple, token.named)) for token in tokens),
    }
