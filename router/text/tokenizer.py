"""The model's tokenizer and chat template, from the files that a worker sent."""

import functools
import importlib
import inspect
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from splitserve.v1.inference_pb2 import Request

from ...core.config.settings import ReasoningParser, ToolParser
from ...core.utils.errors import SetupError, first_line, invalid
from .markers import BREAK, Markers
from .reasoning import (
    PROMPT_TAIL,
    Reasoning,
    Tags,
    VerbatimReasoning,
    is_asked_for,
    stays_in_text,
)
from .reply_format import ReplyFormat, choose_format
from .tool_parsers.format import CallFormat
from .tool_parsers.json_formats import HERMES

logger = logging.getLogger(__name__)

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_WORD = re.compile(r"/?\w+")  # an ordinary one, or a switch for users such as GLM's /nothink


class Tokenizer:
    """A model with no usable tokenizer is served in token ids, and its text is empty."""

    def __init__(
        self,
        files: dict[str, bytes],
        chat_template: str | None,
        takes_images: bool = False,
        tool_parser: ToolParser | None = None,
        reasoning_parser: ReasoningParser | None = None,
    ) -> None:
        self.takes_images = takes_images
        self._chat_template = chat_template
        self.separates_reasoning = reasoning_parser != "none"
        self.reply_format = ReplyFormat(HERMES)
        self._response_template: Any = None
        self._hf: Any = None
        self.backend: tokenizers.Tokenizer | None = None
        self.special_ids: frozenset[int] = frozenset()
        self._added_ids: dict[str, int] = {}
        self.max_token_length = 0  # in characters
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_name = functools.cache(self._token_name)
        try:
            self._hf = _load(files)
            self.backend = backend = self._hf.backend_tokenizer
        except Exception as error:  # transformers has no one type for bad files
            if "tokenizer.json" in files:
                raise SetupError(f"Cannot read the tokenizer: {first_line(error)}") from None
            logger.warning("No tokenizer, so prompts must be token ids: %s", first_line(error))
            return
        # Older processors saved theirs here. The tokenizer's own may know nothing of images.
        is_unsure = takes_images and "chat_template.jinja" not in files
        if "chat_template.json" in files and (is_unsure or not self._hf.chat_template):
            self._hf.chat_template = _template_in(files["chat_template.json"])
        self._check_chat_template()
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self._added_ids = {token.content: id_ for id_, token in added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.max_token_length = max(map(len, backend.get_vocab()))
        if chat_template is None or "hf" in (tool_parser, reasoning_parser):
            config = json.loads(files.get("tokenizer_config.json", b"{}"))
            self._response_template = config.get("response_template")
        self.reply_format = choose_format(
            self._all_templates,
            self._response_template,
            self._added_ids,
            tool_parser,
            reasoning_parser,
        )

    @property
    def has_chat_template(self) -> bool:
        return self.backend is not None and bool(self._chat_template or self._hf.chat_template)

    @property
    def call_format(self) -> CallFormat:
        return self.reply_format.calls

    @property
    def reasoning_tags(self) -> Tags | None:
        return self.reply_format.reasoning_tags

    @functools.cached_property
    def control_markers(self) -> Markers:
        """The tokens that give a conversation its structure, and that users' text must not have."""
        templates, tags = self._all_templates, self._reply_tags
        return Markers(
            text
            for text, token_id in self._added_ids.items()
            if (token_id in self.special_ids or text in tags or text in templates)
            and not _WORD.fullmatch(text)
        )

    @functools.cached_property
    def reply_markers(self) -> Markers:
        """The tags of calls and of reasoning that are tokens."""
        return Markers(self._reply_tags & self._added_ids.keys())

    @property
    def _reply_tags(self) -> set[str]:
        return {
            *self.call_format.tags,
            *(self.reasoning_tags.markers if self.reasoning_tags else ()),
        }

    def find_mismatch(self, other: "Tokenizer") -> str | None:
        """Why the two would tokenize one request differently, as a phrase, or None."""
        if self.backend is None or other.backend is None:  # such a model makes no prompts
            return None
        ours, theirs = (json.loads(each.to_str()) for each in (self.backend, other.backend))
        if part := next((name for name in ours if ours[name] != theirs.get(name)), None):
            return f"different tokenizers ({part} in tokenizer.json)"
        if self._all_templates != other._all_templates:
            return "different chat templates"
        if self._response_template != other._response_template:
            return "different tokenizers (response_template in tokenizer_config.json)"
        for name in ("bos_token", "eos_token"):  # which templates write
            if getattr(self._hf, name) != getattr(other._hf, name):
                return f"different tokenizers ({name} in tokenizer_config.json)"
        return None

    def reasoning_for(self, request: Request) -> Reasoning | None:
        """A reasoning splitter for one sequence, unless the prompt has closed the reasoning."""
        return self._reasoning(request, Reasoning) if is_asked_for(request) else None

    def verbatim_reasoning_for(self, request: Request) -> Reasoning | None:
        """The same for reasoning that stays in the text. A grammar does not wait for its end."""
        reasoning = self._reasoning(request, VerbatimReasoning) if stays_in_text(request) else None
        has_guide = request.guided_decoding_params.WhichOneof("guide")
        return None if reasoning and reasoning.is_open and has_guide else reasoning

    def _reasoning(self, request: Request, kind: type[Reasoning]) -> Reasoning | None:
        if (tags := self.reasoning_tags) is None:
            return None
        tail = self.decode(request.input_token_ids[-PROMPT_TAIL:]).rstrip()
        return None if tail.endswith(tags.closing) else kind(tags, tail.endswith(tags.opening))

    def encode(self, text: str, add_special_tokens: bool, has_breaks: bool = False) -> list[int]:
        """Releases the GIL. If it `has_breaks`, the markers that they are in become plain text."""
        if self.backend is None:
            raise invalid("prompt", "must be token ids, because the model has no tokenizer")
        backend = self._break_remover if has_breaks and BREAK in text else self.backend
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def split(self, text: str, min_length: int) -> Iterator[str]:
        """Cut a chat's prompt into pieces that have the same tokens apart as they have together."""
        start = 0
        while self._turn_marks and (mark := self._turn_marks.search(text, start + min_length)):
            yield text[start : (start := mark.start())]
        yield text[start:]

    def decode(self, token_ids: list[int]) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=False) if self.backend else ""

    def added_token_id(self, text: str) -> int | None:
        return self._added_ids.get(text)

    def chat_template(self, has_tools: bool) -> str:
        """A model may have one of its own for conversations with tools."""
        if not self.has_chat_template:
            problem = "cannot be used: the model has no chat template. Set chat_template"
            raise invalid("messages", f"{problem}, or use /v1/completions")
        try:
            return self._hf.get_chat_template(self._chat_template, [{}] if has_tools else None)
        except ValueError as error:
            raise invalid("messages", f"cannot be used: {first_line(error)}") from None

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: dict[str, Any],
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        template = self.chat_template(bool(tools))
        if clashes := sorted(self._reserved_variables & variables.keys()):
            raise invalid("chat_template_kwargs", f"cannot set {clashes[0]}")
        try:
            return self._hf.apply_chat_template(  # in Jinja's sandbox
                messages,
                chat_template=template,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            problem = f"do not fit the chat template: {first_line(error)}"
            raise invalid("messages", problem) from None

    @functools.cached_property
    def _break_remover(self) -> tokenizers.Tokenizer:
        """Shares the vocabulary. It finds the markers first, and then takes out the breaks."""
        backend: Any = self.backend
        own: Any = tokenizers.Tokenizer(backend.model)
        steps = [tokenizers.normalizers.Replace(BREAK, ""), *filter(None, [backend.normalizer])]
        own.normalizer = tokenizers.normalizers.Sequence(steps)
        own.pre_tokenizer, own.post_processor = backend.pre_tokenizer, backend.post_processor
        markers = {*self.control_markers.texts}
        added = [
            token.__getstate__() for _, token in sorted(backend.get_added_tokens_decoder().items())
        ]
        for token in added:
            token["normalized"] &= token["content"] not in markers
        own.add_tokens([tokenizers.AddedToken(**token) for token in added])
        own.encode_special_tokens = backend.encode_special_tokens
        return own

    @functools.cached_property
    def _turn_marks(self) -> re.Pattern[str] | None:
        """The template's added tokens that start a new token whatever text comes before them."""
        if self.backend is None or self.backend.encode_special_tokens:
            return None
        added = self.backend.get_added_tokens_decoder().values()
        if any(token.lstrip or token.single_word for token in added):
            return None
        inner = {letter for token in added for letter in token.content[1:]}
        written = f"{self._all_templates} {self._hf.bos_token} {self._hf.eos_token}"
        marks = [t.content for t in added if not t.normalized and t.content in written]
        marks = [mark for mark in marks if mark[0] not in inner and not mark[0].isspace()]
        return re.compile("|".join(map(re.escape, marks))) if marks else None

    @functools.cached_property
    def _reserved_variables(self) -> set[str]:
        return {"self", "messages", *inspect.signature(self._hf.apply_chat_template).parameters}

    @property
    def _all_templates(self) -> str:
        own = self._chat_template or (self.backend and self._hf.chat_template) or ""
        return "\n".join(own.values()) if isinstance(own, dict) else own

    def _token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. That may be part of a character."""
        if self.backend is None or (piece := self.backend.id_to_token(token_id)) is None:
            return b""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        once, twice = self.decode([token_id]), self.decode([token_id] * 2)
        if "\ufffd" in once and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return twice.removeprefix(once).encode()  # a decoder may drop the first token's space

    def _token_name(self, token_id: int) -> str:
        """The token's text. One with no valid text of its own gets a unique name."""
        try:
            return self.token_bytes(token_id).decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token_id))

    def _check_chat_template(self) -> None:
        """Check only the syntax, since a template may rightly refuse the trial conversation."""
        trial = [{"role": "user", "content": ""}]
        try:
            self._hf.apply_chat_template(trial, chat_template=self._chat_template, tokenize=False)
        except Exception as error:
            if self._chat_template and isinstance(error, jinja2.TemplateSyntaxError):
                problem = f"{error.message}, on line {error.lineno}"
                raise SetupError(f"The chat_template is not valid Jinja: {problem}.") from None


def read_chat_template(setting: str | None) -> str | None:
    """The `chat_template` setting is a Jinja template, or the path of one."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the chat_template: {first_line(error)}") from None


def _template_in(chat_template_json: bytes) -> str:
    try:
        template = json.loads(chat_template_json)["chat_template"]
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str):
        raise SetupError("chat_template.json is not a JSON object with a chat_template string.")
    return template


def import_transformers() -> None:
    """For a router that has the time while its workers load."""
    importlib.import_module("transformers").PreTrainedTokenizerFast  # noqa: B018 (a lazy import)


def _load(files: dict[str, bytes]) -> Any:
    import transformers  # takes a second, so it waits until the first worker arrives

    if not files.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        raise FileNotFoundError("the model has no tokenizer files")
    with tempfile.TemporaryDirectory() as folder:
        (named_templates := Path(folder, "additional_chat_templates")).mkdir()
        for name, content in files.items():
            is_named = name.endswith(".jinja") and name != "chat_template.jinja"
            # With config.json, transformers would import torch to read it.
            if name != "config.json" or "tokenizer.json" not in files:
                Path(named_templates if is_named else folder, Path(name).name).write_bytes(content)
        # The first follows tokenizer.json to the letter. AutoTokenizer rebuilds some pipelines.
        if "tokenizer.json" in files:
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            # DeepSeek's asks for its first token only here, which transformers no longer reads.
            asks = json.loads(files.get("tokenizer_config.json", b"{}")).get("add_bos_token")
            if asks and tokenizer.bos_token and not tokenizer.encode(""):
                tokenizer.add_bos_token = True
            return tokenizer
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
