"""Detecting a model's tool call format from its chat template, which renders earlier calls."""

from ....core.config.settings import ToolParser
from .format import CallFormat
from .json_formats import DEEPSEEK_V3, DEEPSEEK_V31, HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from .tagged_formats import GLM45, GLM47, QWEN3_CODER

FORMATS: dict[ToolParser, CallFormat] = {
    "hermes": HERMES,
    "qwen3": HERMES,  # as TensorRT-LLM calls it
    "qwen3_coder": QWEN3_CODER,
    "glm45": GLM45,
    "glm47": GLM47,
    "llama3_json": LLAMA3,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
}


def format_of(template: str) -> CallFormat:
    if DEEPSEEK_V3.opening in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if MISTRAL.opening in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<arg_key>" in template:
        return GLM47 if GLM47.after_key in template else GLM45
    if HERMES.opening in template:
        return QWEN3_CODER if "<parameter=" in template else HERMES
    return LLAMA3 if "<|start_header_id|>" in template and "ipython" in template else HERMES
