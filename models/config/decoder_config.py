"""What the decoder needs to know about a model, whatever its family.

A config's `repr` is hashed into the model's digest. Adding or renaming a class or a field here
makes disk caches miss, and keeps a worker from exchanging KV with one of an older version.
"""

from dataclasses import dataclass
from typing import Literal

from ...core.config.window import NO_WINDOW, Window
from .packing import Packing

Activation = Literal["silu", "gelu_tanh", "gelu", "relu"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings (RoPE), with any scaling."""

    theta: float
    fraction: float = 1.0  # of a head that turns
    kind: str = "default"  # transformers' rope_type
    factor: float = 1.0
    original_positions: int = 0
    magnitude: float = 1.0  # of the cosines and sines
    blended_turns: tuple[float, float] = (0, 0)
    """A wave that turns less often within the original positions is slowed, and a faster is not."""
    rounds_blend: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def tuned_length(self, max_seq_len: int) -> int:
        """The length that its frequencies are chosen for, or 0 if they suit any.

        transformers follows the current length, which would leave stored keys out of date.
        """
        if self.kind == "dynamic":
            return max(self.original_positions, max_seq_len)
        if self.kind == "longrope":
            return self.original_positions + (max_seq_len > self.original_positions)
        return 0


@dataclass(frozen=True)
class Experts:
    """The MoE layers. The fields from `scoring` on are those of `Routing`."""

    layers: tuple[int, ...]  # the others have a dense MLP
    num_experts: int
    intermediate_size: int
    top_k: int
    shared_size: int = 0  # of an MLP that every token goes through as well
    has_bias: bool = False
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    experts_per_group_score: int = 1
    normalizes: bool = True
    scale: float = 1.0

    def check(self) -> None:
        if not self.num_groups or self.num_experts % self.num_groups:
            raise ValueError(f"n_group is {self.num_groups}, for {self.num_experts} experts.")
        group_size = self.num_experts // self.num_groups
        if not 0 < (self.top_groups or 0) <= self.num_groups:
            raise ValueError(f"topk_group is {self.top_groups}, of {self.num_groups} groups.")
        if group_size < self.experts_per_group_score:
            raise ValueError(f"n_group is {self.num_groups}, which leaves one expert in each.")
        if not 0 < (self.top_k or 0) <= (most := self.top_groups * group_size):
            raise ValueError(f"num_experts_per_tok is {self.top_k}, of {most} to choose from.")


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention: all heads' keys and values come from one short vector."""

    rank: int
    query_rank: int | None
    rotary_size: int  # the tail of a query or key head
    value_size: int
    is_interleaved: bool
    norm_eps: float = 1e-6  # whatever that of the other norms


@dataclass(frozen=True)
class CrossConfig:
    """Attention to an encoder's output, whose KV takes the first positions of a sequence."""

    norm: str
    qkvo: tuple[str, ...]
    fixed_length: int = 0  # of that output, if all have one
    distance_bias: str | None = None  # for the decoder's attention to itself
    num_buckets: int = 0
    max_distance: int = 0


@dataclass(frozen=True)
class Names:
    """The names of a checkpoint's modules. One name for several matrices means they are fused."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    after_mlp_norm: str | None = None
    # Within an MLP or an expert:
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    without_bias: tuple[str, ...] = ()  # the endings of modules that lack their neighbours' one
    are_transposed: bool = False  # a layer's matrices are stored as [in, out]
    prefixes: tuple[tuple[str, str], ...] = ()
    """Other ways that a name may start, each with the way that it starts here."""

    def normalize(self, name: str) -> str:
        for theirs, ours in self.prefixes:
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return name


@dataclass(frozen=True)
class DecoderConfig:
    """The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    ties_embeddings: bool
    rope: Rope | None
    local_rope: Rope | None = None  # for the layers with a window, if theirs differs
    rope_sections: tuple[int, ...] = ()  # how many angles go by an image's time, row and column
    windows: tuple[int, ...] = ()  # they repeat over the layers, and 0 is none
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_mlp_bias: bool = False
    has_head_norm: bool = False
    has_layer_norm: bool = False  # and not RMS norms
    norm_offset: float = 0.0
    activation: Activation = "silu"
    is_gated: bool = True
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # if it is not head_size ** -0.5
    divides_scale_by_depth: bool = False
    attention_soft_cap: float = 0.0
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0
    experts: Experts | None = None
    latent: Latent | None = None
    cross: CrossConfig | None = None
    encoder_weights: tuple[str, ...] = ()  # how the names of its encoder's start, if it has one
    names: Names = Names()
    packing: Packing | None = None

    @property
    def max_scaled_positions(self) -> int:
        """The longest sequence. Dynamic and YaRN configs often state the length before scaling."""
        if self.rope is None or self.rope.kind not in ("dynamic", "yarn"):
            return self.max_positions
        return max(self.max_positions, int(self.rope.factor * self.rope.original_positions))

    @property
    def default_seq_len(self) -> int:
        """The longest at which LongRoPE still gives short sequences its short factors."""
        ropes = (rope for rope in (self.rope, self.local_rope) if rope and rope.kind == "longrope")
        return min([self.max_positions, *(rope.original_positions for rope in ropes)])

    def check(self) -> None:
        """Raise a `ValueError` for sizes that contradict each other."""
        if min(self.num_layers, self.num_heads, self.num_kv_heads) < 1:
            raise ValueError("it must have layers and heads.")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads.")
        if min(self.windows, default=0) < 0:
            raise ValueError("its sliding_window is negative.")
        if self.rope_sections and 2 * sum(self.rope_sections) != self.head_size:
            raise ValueError(f"its mrope_section does not add up to {self.head_size // 2}.")
        if self.experts is not None:
            self.experts.check()
            if self.activation != "silu":
                raise ValueError("the hidden_act of experts must be silu.")

    def window_of(self, layer: int) -> Window:
        size = self._window_size(layer)
        return Window(size) if size < self.max_scaled_positions else NO_WINDOW

    def rope_of(self, layer: int) -> Rope | None:
        return self.local_rope if self.local_rope and self._window_size(layer) else self.rope

    def attention_scale_of(self, layer: int) -> float:
        scale = self.attention_scale or self.head_size**-0.5
        return scale / (layer + 1) if self.divides_scale_by_depth else scale

    def _window_size(self, layer: int) -> int:
        return self.windows[layer % len(self.windows)] if self.windows else 0
