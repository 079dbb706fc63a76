"""Detecting a model's tool call format from its chat template, which renders earlier calls."""

from collections.abc import Container

from ....core.config.settings import ToolParser
from .format import CallFormat
from .json_formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GRANITE,
    HERMES,
    KIMI_K2,
    LLAMA3,
    LLAMA4_JSON,
    MISTRAL,
    MISTRAL_ARGS,
    NEMOTRON,
)
from .keyed_formats import GEMMA4, LFM2, LLAMA4_PYTHONIC, OLMO3
from .regions.harmony import HARMONY
from .tagged_formats import GLM45, GLM47, MINIMAX_M2, QWEN3_CODER

FORMATS: dict[ToolParser, CallFormat] = {
    "hermes": HERMES,
    "qwen3": HERMES,  # as TensorRT-LLM calls it
    "granite4": HERMES,
    "qwen3_coder": QWEN3_CODER,
    "qwen3_xml": QWEN3_CODER,
    "glm45": GLM45,
    "glm47": GLM47,
    "minimax_m2": MINIMAX_M2,
    "llama3_json": LLAMA3,
    "llama4_json": LLAMA4_JSON,
    "llama4_pythonic": LLAMA4_PYTHONIC,
    "pythonic": LLAMA4_PYTHONIC,
    "lfm2": LFM2,
    "olmo3": OLMO3,
    "gemma4": GEMMA4,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
    "granite": GRANITE,
    "nemotron_json": NEMOTRON,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "kimi_k2": KIMI_K2,
    "openai": HARMONY,
}

_SIGNS: tuple[tuple[CallFormat, tuple[str, ...]], ...] = (
    (HARMONY, ("<|channel|>", "<|message|>")),
    (DEEPSEEK_V3, (DEEPSEEK_V3.opening, "```json")),
    (DEEPSEEK_V31, (DEEPSEEK_V31.opening,)),
    (MISTRAL_ARGS, (MISTRAL.opening, "[ARGS]")),
    (GLM47, ("<arg_key>", GLM47.after_key)),
    (GLM45, ("<arg_key>",)),
    *((form, (form.opening,)) for form in (MISTRAL, GEMMA4, KIMI_K2, LFM2, MINIMAX_M2, NEMOTRON)),
    (QWEN3_CODER, (QWEN3_CODER.opening, "<parameter=")),
    (HERMES, (HERMES.opening,)),
    (OLMO3, (OLMO3.opening, "<functions>")),
    (GRANITE, (GRANITE.opening, "<|start_of_role|>")),
    (LLAMA3, ("<|start_header_id|>", "ipython")),
    (LLAMA4_JSON, ("<|header_start|>", '"parameters": ')),
    (LLAMA4_PYTHONIC, ("<|header_start|>",)),
)
"""What a template has if it is of each format. The first that fits counts."""


def format_of(template: str, added_tokens: Container[str] = ()) -> CallFormat | None:
    """Some templates of LFM2 and Kimi render no calls, so only their tokens show the format."""
    shown = (form for form, signs in _SIGNS if all(sign in template for sign in signs))
    has_token = (form for form in (LFM2, KIMI_K2) if form.opening in added_tokens)
    return next(shown, None) or next(has_token, None)
