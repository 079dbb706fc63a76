"""Compiling grammars, away from the engine's thread and from the event loop."""

import functools
import json
import logging
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import llguidance
import tokenizers
from llguidance import LLMatcher

from splitserve.v1.inference_pb2 import GuidedDecodingParams, ModelInfo

from ...core.tenancy.shared_threads import on_cancel, start_grammar_threads, stop_if_cancelled
from ...core.tenancy.tenant_cache import TenantCache
from ...core.tenancy.tenants import EVERYONE, Tenant
from ...core.utils.errors import first_line, invalid
from ...core.utils.json_text import JSON_STYLE
from ...engine.sampling.logits_processors.grammar import Grammar, TimeBudget, usual_time_s
from ...engine.types.logits_processor import LogitsProcessorList
from ...engine.types.request import EngineRequest, Resumed

logger = logging.getLogger(__name__)

_NUM_CACHED = 32
_CATCH_UP_TOKENS = 64  # at a time, between checks for cancellation
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)
_GBNF_TIMEOUT_S = 10
_GBNF_TO_LARK = """
import sys
from llguidance.gbnf_to_lark import gbnf_to_lark
try:
    print(gbnf_to_lark(sys.stdin.read()))
except Exception as error:
    sys.exit(str(error))
"""
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_NO_FORCING = '%llguidance {"no_forcing": true}'


class Grammars:
    def __init__(self, tokenizer_file: Path, model: ModelInfo) -> None:
        """Indexing the vocabulary holds the GIL, so it is done now, before there are streams."""
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._why_unsupported = "it has no tokenizer.json"
        self._threads = start_grammar_threads()
        self._compiled = TenantCache[LLMatcher](_NUM_CACHED)
        self._budgets = weakref.WeakValueDictionary[Tenant, TimeBudget]()
        self._usual_s = usual_time_s(model.vocab_size)
        if tokenizer_file.is_file() and model.eos_token_ids:
            try:
                definition = json.loads(tokenizer_file.read_bytes())
                self._tokenizer = _index_vocabulary(definition, model)
                self._special_tokens = _SpecialTokens(definition, self._tokenizer)
            except ValueError as error:
                self._why_unsupported = (
                    f"llguidance cannot read its tokenizer ({first_line(error)})"
                )
                logger.warning("This model cannot follow grammars: %s.", self._why_unsupported)

    async def compile(
        self, kind: str, params: GuidedDecodingParams, tenant: Tenant = EVERYONE, salt: str = ""
    ) -> Grammar:
        """A grammar for one request. Compiled ones are cached by tenant and salt."""
        text = '{"type": "object"}' if kind == "json_object" else getattr(params, kind)
        lead_in, cache = params.lead_in, self._compiled
        key = salt, kind, text, lead_in

        def work() -> LLMatcher:  # it may have been compiled while this waited
            known = cache.get(tenant, key)
            return known or cache.put(tenant, key, self._compile(kind, text, lead_in))

        matcher = cache.get(tenant, key) or await self._threads.run(tenant, work)
        return Grammar(kind, matcher, self._usual_s, self._budgets.setdefault(tenant, TimeBudget()))

    async def add_to(
        self, kind: str, params: GuidedDecodingParams, request: EngineRequest
    ) -> EngineRequest:
        """Compile it, and follow it through the output that the request resumes from."""
        grammar = await self.compile(kind, params, request.tenant, request.cache_salt)
        request = replace(request, logits_processors=(*request.logits_processors, grammar))
        resumed = {
            index: await self._threads.run(
                request.tenant, functools.partial(_catch_up, request, each)
            )
            for index, each in request.resumed.items()
        }
        return replace(request, resumed=resumed)

    def _compile(self, kind: str, text: str, lead_in: str) -> LLMatcher:
        """The result is only ever copied."""
        if self._tokenizer is None:
            raise invalid(kind, f"cannot be used with this model: {self._why_unsupported}")
        try:
            options = _NO_FORCING if self._special_tokens.are_spelled_in(text) else ""
            grammar = _after(lead_in, _define(kind, text), options)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # the first is the slowest, and some grammars fail only here
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, RecursionError) as error:
            raise invalid(kind, f"is not valid: {' '.join(str(error).split())[:300]}") from None
        return matcher


class _SpecialTokens:
    """llguidance tokenizes text that a grammar forces, and fails if that gives a special token.

    So a grammar that spells one is followed without forcing, which allows any tokens for its text.
    """

    def __init__(self, definition: dict[str, Any], indexed: llguidance.LLTokenizer) -> None:
        added = definition.get("added_tokens") or ()
        texts = [each["content"] for each in added if indexed.is_special_token(each["id"])]
        escaped = [json.dumps(text)[1:-1] for text in texts]
        self._finder = tokenizers.Tokenizer(tokenizers.models.BPE())  # it drops all other text
        self._finder.add_tokens([text.replace("\\", "") for text in texts + escaped])

    def are_spelled_in(self, grammar: str) -> bool:
        """Backslashes are ignored, since each kind of grammar escapes other characters."""
        return bool(self._finder.encode_batch_fast([grammar.replace("\\", "")])[0].ids)


def _catch_up(request: EngineRequest, resumed: Resumed) -> Resumed:
    token_ids, output = list(request.prompt), resumed.token_ids
    processors = LogitsProcessorList(list(request.logits_processors), len(token_ids)).fork()
    for start in range(0, len(output), _CATCH_UP_TOKENS):
        stop_if_cancelled()
        token_ids += output[start : start + _CATCH_UP_TOKENS]
        processors.catch_up(token_ids)
    return Resumed(output, processors)


def _index_vocabulary(definition: dict[str, Any], model: ModelInfo) -> llguidance.LLTokenizer:
    """A model may have more tokens than its tokenizer, or fewer."""
    definition = definition | {"truncation": None, "padding": None}
    index = functools.partial(
        llguidance.LLTokenizer, json.dumps(definition), eos_token=model.eos_token_ids[:]
    )
    try:
        return index(n_vocab=model.vocab_size)
    except ValueError:
        return index()


def _define(kind: str, text: str) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(text)
    text = text.removeprefix("\ufeff")  # it was read from a file
    if kind == "ebnf":
        return LLMatcher.grammar_from_lark(text if _LARK.search(text) else _to_lark(text))
    schema = json.loads(text)
    if schema is not True and not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    return LLMatcher.grammar_from_json_schema({} if schema is True else schema, JSON_STYLE)  # pyright: ignore[reportArgumentType]


def _after(lead_in: str, grammar: str, options: str) -> str:
    """llguidance takes a list of grammars, of which the first may name the others."""
    if not (lead_in or options):
        return grammar
    (own,) = (
        json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    )
    start = "start: lead_in @guide" if lead_in else "start: @guide"
    first = {"lark_grammar": f"{options}\n{start}\n{lead_in}"}
    return json.dumps({"grammars": [first, own | {"name": "guide"}]})


def _to_lark(gbnf: str) -> str:
    """In a process of its own: this converter is Python, and would take the engine's GIL."""
    command, pipe = [sys.executable, "-P", "-X", "utf8", "-c", _GBNF_TO_LARK], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8") as child:
        on_cancel(child.kill)
        try:
            lark, problem = child.communicate(gbnf, _GBNF_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            child.kill()
            raise ValueError(f"reading it took over the limit of {_GBNF_TIMEOUT_S} s") from None
    if child.returncode:
        raise ValueError(problem)
    return lark
