"""Every format of replies once: the built-in ones, and those of some `response_template`s."""

import asyncio
import json

import tiny
import transformers

from splitserve.client.options import make_request
from splitserve.core.protocol.results import join_results
from splitserve.router.text import tools
from splitserve.router.text.reasoning import TAGS
from splitserve.router.text.reply_start import lead_in
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.parser import CallParser
from splitserve.router.text.tool_parsers.regions.parser import RegionParser
from splitserve.router.text.tool_parsers.regions.response_template import format_from
from splitserve.router.text.tool_parsers.selection import FORMATS as BUILT_IN
from splitserve.v1.inference_pb2 import END_ID, ModelInfo, Result, SequenceSoFar
from splitserve.worker.requests.grammars import Grammars

TURN = "[assistant] "
THINK = {"open": "<think>", "close": "</think>"}
MARKERS = ["<think>", "</think>", "<call>", "</call>", "<q>", "<say>", "</say>"]


def function(name, arguments):
    return {
        "type": "function",
        "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"},
    }


def template(calls, **others):
    fields = {"reasoning_content": THINK, "content": {"close": "<eos>"}, "tool_calls": calls}
    return {"defaults": {"role": "assistant"}, "start_anchor": TURN, "fields": fields | others}


_CALL = {"close": "</call>", "content": "json"}
_NAMED = _CALL | {"repeats": True, "transform": function("name", "content")}
_LIST = _CALL | {"open": "<call>", "transform_each": True}
ELEMENTS = {
    "repeats": True,
    "transform": function("name", "content"),
    "open_pattern": r"\s*<call>\s*<tool=(?P<name>[^>\n]+)>",
    "close_pattern": r"</tool>\s*</call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<arg=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</arg>"},
}
RESPONSE_TEMPLATES = {
    "hf object": template(
        _CALL
        | {"open_pattern": r"\s*<call>", "repeats": True, "transform": {"function": "{content}"}}
    ),
    "hf objects": template(_LIST | {"transform": function("tool", "input")}),
    "hf python": template(
        _LIST | {"content": "python-call-list", "transform": function("name", "arguments")}
    ),
    "hf bare keys": template(
        _NAMED
        | {"open_pattern": r"<call>to:(?P<name>[\w.]+)"}
        | {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}}
    ),
    "hf elements": template(ELEMENTS),
}
_FIRST_NAMES = {id(form): name for name, form in reversed(BUILT_IN.items())}
FORMATS = {name: form for name, form in BUILT_IN.items() if name in _FIRST_NAMES.values()}
FORMATS |= {name: format_from(own, MARKERS) for name, own in RESPONSE_TEMPLATES.items()}


def parser_for(name, schemas, **options):
    form = FORMATS[name]
    return (RegionParser if form.layout else CallParser)(form, schemas, **options)


def as_content(name, text):
    """A format with a layout strips its content."""
    return text.strip() if FORMATS[name].layout else text


def reasoning_parser_of(name):
    return None if FORMATS[name].layout else "gemma4" if name == "gemma4" else "qwen3"


def write_tokenizer(folder, tags, tags_are="special", **config):
    """The tiny tokenizer's files, where `tags_are` "added", "special" or "spelled out"."""
    own = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.write_tokenizer(folder))
    if tags_are != "spelled out":
        own.add_tokens(list(tags), special_tokens=tags_are == "special")
    own.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_tokenizer_of(name, folder, tags_are):
    """The files for a format, and the `tool_parser` that chooses it."""
    tags = TAGS.get(reasoning_parser_of(name))
    markers = [*FORMATS[name].tags, *(tags.markers if tags else ())]
    described = RESPONSE_TEMPLATES.get(name)
    return write_tokenizer(folder, markers, tags_are, response_template=described), name.split()[0]


def thinking(name, text):
    if name == "openai":
        return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant"
    return (
        f"<|channel>thought\n{text}\n<channel|>"
        if name == "gemma4"
        else f"<think>\n{text}\n</think>\n\n"
    )


def saying(name, text):
    return f"<|channel|>final<|message|>{text}" if name == "openai" else text


class Model:
    """A tokenizer, and the grammars of a worker with it."""

    def __init__(self, folder, name, tags_are, end="<eos>"):
        files, tool_parser = write_tokenizer_of(name, folder, tags_are)
        self.use(folder, Tokenizer(files, None, False, tool_parser, reasoning_parser_of(name)), end)

    def use(self, folder, tokenizer, end="<eos>"):
        self.tokenizer, self.end = tokenizer, end
        end_ids = list(dict.fromkeys([tiny.EOS, tokenizer.added_token_id(end)]))
        info = ModelInfo(vocab_size=tiny.VOCAB_SIZE, eos_token_ids=end_ids)
        self._grammars = Grammars(folder / "tokenizer.json", info)

    def ask(self, prompt="Hi", **options):
        prompt = self.tokenizer.encode(prompt, False)
        self.request = request = make_request(prompt, {"split_reasoning": True} | options)
        tools.enforce_choice(request, self.tokenizer)
        params = request.guided_decoding_params
        if kind := params.WhichOneof("guide"):
            params.lead_in = lead_in(request, self.tokenizer)
            self._matcher = asyncio.run(self._grammars.compile(kind, params)).matcher

    def allows(self, text):
        matcher = self._matcher.deep_copy()
        for token_id in self.tokenizer.encode(text + self.end, False, True):
            if not matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                return False
            matcher.consume_token(token_id)
        return True

    def read(self, text, reason=END_ID):
        """It must be the same in one result, a token at a time, and after a move."""
        token_ids = self.tokenizer.encode(text + self.end * (reason == END_ID), False, True)
        result = self._join(token_ids, reason, len(token_ids))
        assert self._join(token_ids, reason, 1) == result
        assert self._join(token_ids, reason, 7, moves=True) == result
        self.last = result
        calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
        return result.reasoning, result.text, calls

    def _join(self, token_ids, reason, step, moves=False):
        sequence, results = SequenceText(TextRules(self.request, self.tokenizer), "0"), []
        for start in range(0, len(token_ids), step):
            if moves:
                sequence = SequenceText(TextRules(self.request, self.tokenizer), "0")
                sequence.resume(SequenceSoFar(output_token_ids=token_ids[:start]))
            results.append(result := Result(output_token_ids=token_ids[start : start + step]))
            if start + step >= len(token_ids):
                result.finish_reason, result.is_sequence_final = reason, True
            sequence.complete(result)
            if sequence.has_ended:
                break
        return join_results(results)
