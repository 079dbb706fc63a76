"""Finding out what a transformers model does, by running it with attention that mixes nothing.

What is left must be a function of one token and its position. These checks compare exactly, or
nearly so, which makes them as sharp in bfloat16 as in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from ...core.config.window import NO_WINDOW, Window
from ..layers.model import Dimensions
from .module import MASKED, UNMASKED, SplitModel, Unsupported, attending, use_attention

_TOKEN_OPTIONS = {"position_ids", "cache_position", "input_ids"}  # passed along, and never read
_KNOWN_EXTRAS = {"s_aux": "learned sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


class Heads(NamedTuple):
    num_kv_heads: int
    head_size: int


class Structure(NamedTuple):
    split: SplitModel
    heads: Heads
    windows: list[Window]  # one for each call of the attention function, which is a cache layer
    dimensions: Dimensions


def _mask_with_rule(mask_function: Callable[..., Tensor], **options: Any) -> Tensor | None:
    """A short run's mask does not show a long window, but the rule that made it does."""
    mask: Any = eager_mask(mask_function=mask_function, **options)
    if mask is not None:
        mask.rule = mask_function
    return mask


transformers.AttentionMaskInterface.register(MASKED, _mask_with_rule)


def inspect_model(module: nn.Module, token_ids: Tensor, max_seq_len: int) -> Structure:
    """Split the module. Raises `Unsupported` unless its attention is standard."""
    shapes, windows, bodies = set[Heads](), list[Window](), list[tuple[nn.Module, Any]]()

    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        mask = rest[0] if rest else options.pop("attention_mask", None)
        _check_options(options)
        shapes.add(_heads_of(query, key, value, len(token_ids)))
        windows.append(_window_of(mask, max_seq_len))
        return _unmixed(query, key, value)

    def note_body(part: nn.Module, inputs: object, output: object) -> None:
        if part is not module and getattr(output, "last_hidden_state", None) is not None:
            bodies.append((part, output))

    use_attention(module, MASKED)
    hooks = [part.register_forward_hook(note_body) for part in module.modules()]
    with attending(attend):
        logits = module(input_ids=token_ids[None], use_cache=False).logits
    for hook in hooks:
        hook.remove()
    use_attention(module, UNMASKED)

    if not windows:
        raise Unsupported("none of its layers calls transformers' attention interface")
    if len(shapes) > 1:
        kinds = " and ".join(f"{count} of size {size}" for count, size in sorted(shapes))
        raise Unsupported(f"its layers differ in their KV heads ({kinds})")
    if not bodies:
        raise Unsupported("no part of it returns hidden states for its head")
    body, output = bodies[-1]  # the outermost
    if output.last_hidden_state.shape[:-1] != logits.shape[:-1] or logits.dim() != 3:
        raise Unsupported("it does not make one hidden state and one line of logits for each token")
    heads, hidden_size = shapes.pop(), output.last_hidden_state.shape[2]
    dimensions = Dimensions(logits.shape[2], hidden_size, len(windows), heads.num_kv_heads)
    return Structure(SplitModel(module, body, type(output)), heads, windows, dimensions)


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _TOKEN_OPTIONS:
            raise Unsupported(f"its attention takes {_KNOWN_EXTRAS.get(name, 'a tensor')} ({name})")


def _heads_of(query: Tensor, key: Tensor, value: Tensor, num_tokens: int) -> Heads:
    if any(x.dim() != 4 or (len(x), x.shape[2]) != (1, num_tokens) for x in (query, key, value)):
        raise Unsupported("its attention does not have one query, key and value for each token")
    if key.shape != value.shape:
        raise Unsupported(
            f"its keys have {key.shape[3]} elements a head, and values {value.shape[3]}"
        )
    if key.shape[3] % 2:
        raise Unsupported(f"its heads have an odd size, {key.shape[3]}")
    return Heads(key.shape[1], key.shape[3])


def _window_of(mask: Tensor | None, max_seq_len: int) -> Window:
    if mask is None:
        raise Unsupported("its attention has no causal mask")
    if (rule := getattr(mask, "rule", None)) is None:
        raise Unsupported("it changes the mask of its attention, as to add a bias")
    keys = torch.arange(max_seq_len, device=mask.device)
    # Chunks can pass for a window at one position, but not at two neighbouring ones.
    queries = keys[[0, max_seq_len // 2, -2, -1], None]
    first = keys.new_zeros(())  # sequence and head
    seen, ages = rule(first, first, queries, keys).expand(len(queries), -1), queries - keys
    if seen[ages < 0].any():
        raise Unsupported("its attention is bidirectional")
    size = int(seen[-1].sum())
    if not torch.equal(seen, (ages >= 0) & (ages < size)):
        raise Unsupported("its attention is in chunks or another pattern, not a sliding window")
    return Window(size) if size < max_seq_len else NO_WINDOW


def _unmixed(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stands in for attention. Whatever changes a token's query, key or value changes it too."""
    own = (key + value).repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return ((query + own) / 3).transpose(1, 2).contiguous()


def check_tokens_stay_apart(split: SplitModel, token_ids: Tensor) -> None:
    """A NaN survives any weight, so it finds the faintest path from one token to another."""
    middle = len(token_ids) // 2
    is_poisoned = torch.arange(len(token_ids), device=token_ids.device) == middle

    def poison(part: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(is_poisoned[:, None], torch.nan)

    module: Any = split.module
    with module.get_input_embeddings().register_forward_hook(poison):
        hidden_states = split.body(token_ids, None, _unmixed)
    if hidden_states[~is_poisoned].isnan().any():
        raise Unsupported(
            "its tokens also mix outside attention, as in a convolution or a recurrence"
        )


def check_positions(split: SplitModel, token_ids: Tensor, max_seq_len: int) -> None:
    """In a flat batch, nothing but a token's own position id tells where it stands."""

    def run(
        token_ids: Tensor, positions: Tensor | None, cache: object = None
    ) -> tuple[Tensor, Tensor]:
        """The first layer's keys, which no rounding has piled up in, and the hidden states."""
        keys = []

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            keys.append(key[0].transpose(0, 1).flatten(1))
            return _unmixed(query, key, value)

        hidden_states = split.body(token_ids, positions, attend, cache)
        return keys[0], hidden_states

    positions = torch.arange(len(token_ids), device=token_ids.device)
    keys, hidden_states = run(token_ids, None)
    backwards, _ = run(token_ids.flip(0), positions.flip(0))
    if relative_errors(backwards.flip(0), keys).max() > max(1e-4, 2 * torch.finfo(keys.dtype).eps):
        raise Unsupported("it does not place its tokens by position ids that count from 0")
    if not torch.equal(run(token_ids, positions, _LongPast())[1], hidden_states):
        raise Unsupported(
            "it takes positions from its cache's length, and not only from position ids"
        )
    positions[-1] = max_seq_len - 1
    if not torch.equal(run(token_ids, positions)[0][:-1], keys[:-1]):
        raise Unsupported(
            "its keys change with the length of the sequence, as under LongRoPE. "
            "Set max_seq_len to the length at which they start to, or less"
        )


class _LongPast(transformers.DynamicCache):
    """A cache that claims to be long, but keeps nothing."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 1 << 20


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row."""
    return (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
