"""A transformers model, split into body and head, with an attention function of ours."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...core.utils.errors import first_line
from ..config.checkpoint import Checkpoint
from ..weights.reader import STORED_DTYPES, Weights
from ..weights.unused_tensors import refuse_unused

Attend = Callable[..., Tensor]
"""From `[1, head, token, size]` queries, keys and values, a mask and options, to
`[1, token, head, size]`."""

MASKED, UNMASKED = "splitserve_masked", "splitserve"
"""Names for transformers' `attn_implementation`. It builds masks only for the first."""

# transformers finds attention functions by name, and some models pass no arguments through to them.
_attend = ContextVar[Attend]("attend")


class Unsupported(Exception):
    """Why a model cannot be served, as a clause."""


def _attention(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*arguments, **options), None


transformers.AttentionInterface.register(MASKED, _attention)
transformers.AttentionInterface.register(UNMASKED, _attention)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def use_attention(module: nn.Module, name: str) -> None:
    for part in module.modules():
        if isinstance(config := getattr(part, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = name


def read_module(checkpoint: Checkpoint, dtype: torch.dtype) -> nn.Module:
    """Load the model on the host, with transformers' eager attention."""
    transformers.logging.disable_progress_bar()
    _refuse_packed(weights := Weights(checkpoint))
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            # Left to config.json, either of these two could name code on the hub.
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # so that they are named below
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no one type for a bad checkpoint
        raise Unsupported(f"loading it fails with {describe(error)}") from None
    module, report = loaded
    if missing := report["missing_keys"]:  # transformers fills them with noise
        raise Unsupported(f"its weights lack {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise Unsupported(
            f"{name} has shape {tuple(stored)}, but config.json calls for {tuple(wanted)}"
        )
    refuse_unused(weights, _in_served_modules(module, report["unexpected_keys"]))
    return module.eval().requires_grad_(False)


def _refuse_packed(weights: Weights) -> None:
    """transformers would widen them without their scales, if config.json declares none."""
    for name in weights.names():
        dtype = weights.describe(name).dtype
        if name.endswith("weight") and dtype not in (*STORED_DTYPES, torch.float64):
            raise Unsupported(f"it is quantized: {name} is stored as {str(dtype).split('.')[-1]}")


def _in_served_modules(module: Any, names: Iterable[str]) -> Iterator[str]:
    """Drop the names of an extra head or layer, whose parent is the model or a layer list."""
    parts = dict(module.named_modules(remove_duplicate=False))
    parts |= dict(module.base_model.named_modules(remove_duplicate=False))
    for name in names:
        path = name
        while path not in parts:
            path = path.rpartition(".")[0]
        if not isinstance(parts[path], transformers.PreTrainedModel | nn.ModuleList):
            yield name


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)[:200].rstrip('.')}"


class SplitModel:
    """The body makes hidden states. The head is all that the model does with them afterwards.

    No attribute holds a head's scales and caps, so it is the model's own `forward`, around a body
    that from now on only hands its input back.
    """

    def __init__(self, module: nn.Module, body: nn.Module, output_type: type) -> None:
        self.module = module
        self._run_body = body.forward
        has_new_name = "cache" in inspect.signature(body.forward).parameters
        self._cache_option = "cache" if has_new_name else "past_key_values"
        body.forward = lambda *_, **__: output_type(last_hidden_state=self._given)
        self._given: Tensor | None = None

    def body(
        self, token_ids: Tensor, position_ids: Tensor | None, attend: Attend, cache: object = None
    ) -> Tensor:
        """From `[token]` to `[token, width]`."""
        options = {} if cache is None else {self._cache_option: cache}
        if position_ids is not None:
            options["position_ids"] = position_ids[None].long()
        with attending(attend):
            output = self._run_body(input_ids=token_ids[None].long(), use_cache=False, **options)
        return output.last_hidden_state[0]

    def head(self, hidden_states: Tensor) -> Tensor:
        self._given = hidden_states[None]
        unread = hidden_states.new_zeros((1, len(hidden_states)), dtype=torch.long)
        try:
            return self.module(input_ids=unread, use_cache=False).logits[0]
        finally:
            self._given = None
