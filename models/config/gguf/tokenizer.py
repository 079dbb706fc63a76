"""From a GGUF file's vocabulary to a tokenizer, its chat templates and its end tokens."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from .header import Gguf

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_TEMPLATE = "tokenizer.chat_template"
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has room for few end tokens, so these are known by their text, as in llama.cpp.
_END_TOKENS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
}

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """What `tokenizer.ggml.pre` names: how text is cut before any merges."""

    pattern: str | None = None
    then_as_gpt2: bool = False
    takes_whole_words: bool = False  # one that is in the vocabulary needs no merges
    composes: bool = False  # into Unicode's NFC
    adds_bos: bool = False  # unless the file says otherwise


_LLAMA3 = _Splitting(_by_letters(r"\p{N}{1,3}"), takes_whole_words=True, adds_bos=True)
_SPLITTINGS = {
    "gpt-2": _Splitting(then_as_gpt2=True),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitting(r"\p{N}", then_as_gpt2=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting(_LLAMA3.pattern)),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _Splitting(_by_letters(r"\p{N}"), composes=True)
    ),
    "qwen35": _Splitting(_by_letters(r"\p{N}", r"\p{L}\p{M}"), composes=True),
    "tekken": _Splitting(_by_case(r"\p{N}"), takes_whole_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?")),
}


class Vocabulary:
    """Its methods raise a `ValueError` for a tokenizer that is unknown or not valid."""

    def __init__(self, gguf: Gguf) -> None:
        self._gguf = gguf
        self._tokens: list[str] = self._get("tokens", [])
        self._types: list[int] = self._get("token_type", [_NORMAL] * len(self._tokens))

    def end_token_ids(self) -> list[int]:
        stated = [self._get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        added = (
            index for index, kind in enumerate(self._types) if kind in (_CONTROL, _USER_DEFINED)
        )
        is_harmony = "<|return|>" in self._tokens  # where a reply may have several messages
        ends = _END_TOKENS - {"<|end|>"} if is_harmony else _END_TOKENS
        known = [index for index in added if self._text_of(index) in ends]
        return [index for index in dict.fromkeys(stated + known) if self._text_of(index)]

    def tokenizer_config(self) -> dict[str, Any]:
        templates = [
            {"name": key.removeprefix(_TEMPLATE).lstrip(".") or "default", "template": text}
            for key, text in self._gguf.metadata.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        ]
        config: dict[str, Any] = {f"{name}_token": self._named(name) for name in _NAMED_TOKENS}
        config["chat_template"] = (
            templates if len(templates) > 1 else self._gguf.metadata.get(_TEMPLATE)
        )
        return {key: value for key, value in config.items() if value is not None}

    def tokenizer(self) -> Tokenizer:
        if (kind := self._get("model")) not in ("gpt2", "llama"):
            raise ValueError(f"its tokenizer.ggml.model is {kind}, and not gpt2 or llama")
        ids = {token: index for index, token in enumerate(self._tokens)}
        if not 0 < len(ids) == len(self._tokens) == len(self._types):
            raise ValueError("its tokens are missing, or repeat")
        tokenizer, adds_bos = self._byte_level(ids) if kind == "gpt2" else self._sentencepiece(ids)
        strips = kind == "llama" and self._gguf.architecture == "phi3"  # the spaces after its tags
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                    normalized=False,
                    special=own_kind != _USER_DEFINED,
                )
                for token, own_kind in zip(self._tokens, self._types, strict=True)
                if own_kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        ends = {"bos": self._get("add_bos_token", adds_bos), "eos": self._get("add_eos_token")}
        first, last = ([self._named(name)] if is_added else [] for name, is_added in ends.items())
        if None in first + last:
            raise ValueError("it adds a first or last token, but does not say which")
        if first or last:
            added = [(token, ids[str(token)]) for token in first + last]
            tokenizer.post_processor = TemplateProcessing([*first, "$A", *last], None, added)
        return tokenizer

    def _byte_level(self, ids: dict[str, int]) -> tuple[Any, bool]:
        if (splitting := _SPLITTINGS.get(name := self._get("pre"))) is None:
            raise ValueError(f"its tokenizer.ggml.pre is {name}, and not {', '.join(_SPLITTINGS)}")
        merges = [merge.partition(" ")[::2] for merge in self._get("merges", [])]
        tokenizer: Any = Tokenizer(_bpe(ids, merges, ignore_merges=splitting.takes_whole_words))
        steps: list[Any] = [pre_tokenizers.ByteLevel(False, use_regex=splitting.then_as_gpt2)]
        if splitting.pattern:
            steps.insert(0, pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[Any, bool]:
        """It merges whichever neighbours make the token with the highest score."""
        scores = dict(zip(self._tokens, self._get("scores", [0] * len(ids)), strict=True))
        normal = (token for token in ids if self._types[ids[token]] == _NORMAL)
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(normal, key=lambda token: -scores[token])
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        options = {"unk_token": self._named("unk"), "fuse_unk": True, "byte_fallback": True}
        tokenizer: Any = Tokenizer(_bpe(ids, merges, **options))
        before: list[Any] = [normalizers.Replace(" ", _SPACE)]
        after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", True):
            before.insert(0, normalizers.Prepend(_SPACE))
            after.append(decoders.Strip(" ", 1))
        tokenizer.normalizer = normalizers.Sequence(before)
        tokenizer.decoder = decoders.Sequence(after)
        return tokenizer, True

    def _get(self, key: str, default: Any = None) -> Any:
        return self._gguf.metadata.get(f"tokenizer.ggml.{key}", default)

    def _named(self, name: str) -> str | None:
        return self._text_of(self._get(f"{_NAMED_TOKENS[name]}_token_id"))

    def _text_of(self, index: int | None) -> str | None:
        if index is None or not 0 <= index < len(self._tokens):
            return None
        return self._tokens[index]


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> BPE:
    try:
        return BPE(ids, merges, **{key: value for key, value in options.items() if value})
    except Exception as error:  # tokenizers has no type of its own
        raise ValueError(f"its merges do not fit its tokens ({error})") from None
