"""Every stored tensor is read, known not to matter, or refused by name.

One that lies in a served module and is not read was part of that module's arithmetic, as a scale
or a bias is. A module of its own, such as a value head or a vision tower, is never called.
"""

import re
from collections.abc import Iterable

from ...core.utils.errors import SetupError
from ..config.decoder_config import DecoderConfig
from .reader import Weights

T5_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")

_NOT_NEEDED = re.compile(
    r"""(.*\.)?(
    # Tables that older versions of transformers stored, and that it now computes
      inv_freq | (cos|sin)_cached | position_ids | causal_mask | masked_bias
    | (attn|attention)\.bias | EncDecAttention\.relative_attention_bias\.weight | _extra_state
    # For rounding activations and KV, which keep more bits here
    | (activation|input(_global)?|output|q|k|v|kv|prob)_(scale(_ub)?|zero_point)
    # The config has it too
    | weight_shape
    )""",
    re.VERBOSE,
)
_OFFSETS = (".bias", "_zero_point")  # quantizers store zeros for these where a module has none
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def refuse_unused(weights: Weights, names: Iterable[str]) -> None:
    """`names` are those of tensors in served modules that nothing has read."""
    for name in sorted(names):
        is_blank = name in weights and (
            0 in weights.describe(name).shape or (name.endswith(_OFFSETS) and weights.is_zero(name))
        )  # transformers reports some under names of its own
        if not is_blank and not _NOT_NEEDED.fullmatch(name):
            raise SetupError(
                f"{weights.model} stores {name}, but the model in its config.json has no such "
                "weight, and would answer otherwise without it."
            )


def check_all_read(weights: Weights, config: DecoderConfig, layers: range) -> None:
    """Check the stage with these layers. Other ranks' experts count as read if ours are."""
    names = config.names
    ends = [names.embedding, names.positions] if layers.start == 0 else []
    ends += [names.final_norm, names.head] if layers.stop == config.num_layers else []
    modules = (*(f"{names.layers}.{i}." for i in layers), *(f"{end}." for end in ends if end))
    read = {_EXPERT.sub("", name) for name in weights.used}
    borrowers = (f"{names.layers}.{i}.self_attn" for i in layers if config.borrows_kv(i))
    spare = tuple(f"{x}.{kind}_" for x in borrowers for kind in "kv")  # transformers skips them too
    own = (x for x in weights.names() if x.startswith(modules) and not x.startswith(spare))
    refuse_unused(weights, (name for name in own if _EXPERT.sub("", name) not in read))
    table = f"{names.embedding}.weight"
    for name in T5_COPIES:
        if name in weights and weights.digest(name) != weights.digest(table):
            raise SetupError(f"{name} of {weights.model} differs from {table}, its tied original.")
