"""What the decoder needs to know about a model, whatever its family.

A config's `repr` is hashed into the model's digest. Changing it makes disk caches miss, and keeps a
worker from exchanging KV with one of an older version. So add fields after `KW_ONLY`: those are
left out of it while they have their defaults.
"""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, NamedTuple

from ...core.config.window import NO_WINDOW, Window
from .packing import Packing

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "relu2"]

LONGEST_DEFAULT = 1 << 20  # of `max_seq_len`. Llama 4 Scout's own would take 5 GB of RoPE table.
_CONV_WIDTHS = range(2, 5)


class _Fields:
    def __repr__(self) -> str:
        own = vars(self)
        every = fields(self)  # pyright: ignore[reportArgumentType]
        names = (f.name for f in every if not f.kw_only or own[f.name] != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={own[name]!r}' for name in names)})"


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


NO_ROTATION = Rope(1.0, fraction=0.0, kind="proportional")  # all of its angles are 0


@dataclass(frozen=True, repr=False)
class Experts(_Fields):
    """The MoE layers. The fields from `scoring` to `scale` are those of `Routing`."""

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
    _: KW_ONLY
    has_shared_gate: bool = False  # one sigmoid for each token scales the shared MLP's output
    latent_size: int = 0  # the experts' inputs and outputs are projected to and from this size
    has_linear_bias: bool = False  # in the router, and in each expert's matrices
    clamped_swiglu: tuple[float, float] | None = None  # the fields of `ClampedSwiglu`
    weighs_inputs: bool = False  # a token's weight for an expert scales that one's input
    are_transposed: bool = False  # one tensor with all experts' matrices has them as [in, out]
    are_beside_mlp: bool = False
    """As in Gemma 4: their layers have an MLP too, each part has norms, and each expert a scale."""

    def check(self) -> None:
        if not self.num_groups or self.num_experts % self.num_groups:
            raise ValueError(f"n_group is {self.num_groups}, for {self.num_experts} experts.")
        group_size = self.num_experts // self.num_groups
        if not 0 < (self.top_groups or 0) <= self.num_groups:
            raise ValueError(f"topk_group is {self.top_groups}, of {self.num_groups} groups.")
        if group_size < self.experts_per_group_score:
            raise ValueError(f"n_group is {self.num_groups}, which leaves one expert in each.")
        if self.intermediate_size < 1:
            raise ValueError(f"its experts' intermediate size is {self.intermediate_size}.")
        most = self.top_groups * group_size
        if not 0 < (self.top_k or 0) <= most:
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


class Heads(NamedTuple):
    """The keys and values of one attention layer."""

    num_kv_heads: int
    size: int
    keys_are_values: bool = False  # one matrix makes both, and only their norms and RoPE differ


class QueryScaling(NamedTuple):
    """At position p, queries are multiplied by `1 + strength * log(1 + (p + offset) // period)`."""

    layers: tuple[int, ...]
    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class Recurrent:
    """The layers that have a state in place of attention.

    A head is what tensor parallelism keeps together: a key head with its value heads, a group of
    Mamba-2's, or a run of a short convolution's channels, which has no keys.
    """

    kind: Literal["conv", "gated_delta", "kda", "mamba2"]
    layers: tuple[int, ...]
    num_heads: int
    key_size: int
    values_per_head: int
    value_size: int
    conv_width: int
    activation: Activation | None  # after the convolution
    has_conv_bias: bool = False
    has_bias: bool = False  # in its projections
    is_stored_by_head: bool = False  # a projection has one head's rows, and then the next's

    @property
    def values_size(self) -> int:
        """The elements of all value heads of a head."""
        return self.values_per_head * self.value_size

    @property
    def state_size(self) -> int:
        """The elements of one head's state: its matrices, and its convolutions' windows."""
        num_channels = 2 * self.key_size + self.values_size
        return self.key_size * self.values_size + (self.conv_width - 1) * num_channels

    def check(self) -> None:
        if min(self.num_heads, self.values_size, self.key_size + (self.kind == "conv")) < 1:
            raise ValueError("its recurrent layers must have heads.")
        if self.conv_width not in _CONV_WIDTHS:
            widths = f"{_CONV_WIDTHS[0]} to {_CONV_WIDTHS[-1]}"
            raise ValueError(f"its convolutions span {self.conv_width} tokens, and not {widths}.")


@dataclass(frozen=True)
class CrossConfig:
    """Attention to an encoder's output, whose KV takes the first positions of a sequence."""

    norm: str
    qkvo: tuple[str, ...]
    fixed_length: int = 0  # of that output, if all have one
    distance_bias: str | None = None  # for the decoder's attention to itself
    num_buckets: int = 0
    max_distance: int = 0


class MixtureNames(NamedTuple):
    """The names of a mixture of experts within a layer. `{}` stands for `module`."""

    module: str = ""  # if it is not the MLP's
    experts: str = "{}.experts"
    router: str = "{}.gate"
    router_bias: str = "{}.gate.e_score_correction_bias"
    shared: str = "{}.shared_experts"
    matrices: tuple[str, ...] = ()  # within an expert, if not an MLP's: gate, up and down


@dataclass(frozen=True, repr=False)
class Names(_Fields):
    """The names of a checkpoint's modules. One name for several matrices means they are fused."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # Within a layer:
    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp: str = "mlp"
    after_mlp_norm: str | None = None
    # Within an MLP or an expert:
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    without_bias: tuple[str, ...] = ()  # the endings of modules that lack their neighbours' one
    are_transposed: bool = False  # a layer's matrices are stored as [in, out]
    prefixes: tuple[tuple[str, str], ...] = ()
    """Other ways that a name may start, each with the way that it starts here."""
    _: KW_ONLY
    renames: tuple[tuple[str, str], ...] = ()  # the same, for any part of a name
    # Within a layer:
    head_norms: tuple[str, ...] = ("self_attn.q_norm", "self_attn.k_norm")  # or they lack weights
    recurrent: str = ""
    mixture: MixtureNames = MixtureNames()  # noqa: RUF009 (it is a tuple)

    def mixture_of(self, layer: int) -> MixtureNames:
        """That layer's names in full."""
        module, *modules, matrices = self.mixture
        module = module or self.mlp
        whole = (f"{self.layers}.{layer}.{str(x).format(module)}" for x in (module, *modules))
        return MixtureNames._make([*whole, matrices or (*self.gate_up, self.down)])

    def normalize(self, name: str) -> str:
        for theirs, ours in self.renames:
            name = name.replace(theirs, ours)
        for theirs, ours in self.prefixes:
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        # A model that was saved without its head, as an embedding model is, lacks this prefix.
        if f"model.{name}".startswith((self.embedding, self.layers, self.final_norm)):
            return f"model.{name}"
        return name


@dataclass(frozen=True, repr=False)
class DecoderConfig(_Fields):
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
    _: KW_ONLY
    has_output_gate: bool = False  # each query head is followed by the gates of its output
    residual_scale: float = 1.0  # of each sublayer's output
    recurrent: Recurrent | None = None
    layers_without_attention: tuple[int, ...] = ()  # and with no state either
    layers_without_mlp: tuple[int, ...] = ()
    layers_without_rope: tuple[int, ...] = ()  # they have no head norms either
    has_interleaved_rope: bool = False  # it rotates neighbours together, and not the two halves
    has_norm_across_heads: bool = False  # one over all of a token's queries, and one over its keys
    has_value_norm: bool = False  # with the head norms. It has no weight.
    has_sink_logits: bool = False  # each head has one in its softmax, which stands for no value
    has_chunked_windows: bool = False
    query_scaling: QueryScaling | None = None
    global_heads: Heads | None = None  # for the layers with no window, if theirs differ
    kv_lenders: tuple[int, ...] = ()  # for each of the last layers, the one whose KV it borrows
    has_wide_borrowers: bool = False  # whose MLPs have twice the intermediate size
    per_layer_size: int = 0  # of the embedding that a token has for each layer
    has_layer_scalar: bool = False  # which multiplies the residual after each layer
    blanked_ids: tuple[int, ...] = ()  # placeholders that it embeds as token 0, even with no media
    num_deepstack: int = 0  # how many layers, from the first, add an image's features to its tokens
    bidirectional_layers: tuple[int, ...] = ()  # where an image's tokens see each other

    @property
    def attention_layers(self) -> list[int]:
        """Those that have KV, or borrow it."""
        others = self.layers_without_attention + (self.recurrent.layers if self.recurrent else ())
        return [layer for layer in range(self.num_layers) if layer not in others]

    @property
    def dense_layers(self) -> list[int]:
        """Those that have an MLP, and not experts."""
        e = self.experts
        others = self.layers_without_mlp + (e.layers if e and not e.are_beside_mlp else ())
        return [layer for layer in range(self.num_layers) if layer not in others]

    @property
    def all_heads(self) -> list[Heads]:
        """Each kind that its layers have."""
        return list(dict.fromkeys(map(self.heads_of, range(self.num_layers))))

    @property
    def num_angles(self) -> int:
        """The pairs of a head's elements that RoPE turns."""
        fraction = self.rope.fraction if self.rope and self.rope.kind != "proportional" else 1
        return int(self.head_size * fraction) // 2

    @property
    def max_scaled_positions(self) -> int:
        """The longest sequence. Dynamic and YaRN configs often state the length before scaling."""
        if self.rope is None or self.rope.kind not in ("dynamic", "yarn"):
            return self.max_positions
        return max(self.max_positions, int(self.rope.factor * self.rope.original_positions))

    @property
    def default_seq_len(self) -> int:
        """No longer than that at which LongRoPE still gives short sequences its short factors."""
        ropes = (rope for rope in (self.rope, self.local_rope) if rope and rope.kind == "longrope")
        return min(
            self.max_positions, LONGEST_DEFAULT, *(rope.original_positions for rope in ropes)
        )

    def check(self) -> None:
        """Raise a `ValueError` for sizes that contradict each other."""
        kv_counts = [heads.num_kv_heads for heads in self.all_heads]
        if min(self.num_layers, self.num_heads, *kv_counts) < 1:
            raise ValueError("it must have layers and heads.")
        if self.hidden_size < 1:
            raise ValueError(f"its hidden_size is {self.hidden_size}.")
        for rope in filter(None, (self.rope, self.local_rope)):
            if not rope.theta > 0:
                raise ValueError(f"its rope_theta is {rope.theta}.")
        for count in kv_counts:
            if self.num_heads % count:
                raise ValueError(f"{self.num_heads} heads cannot share {count} KV heads.")
        if self.query_scaling and self.query_scaling.period < 1:
            raise ValueError(f"its queries grow every {self.query_scaling.period} positions.")
        if min(self.windows, default=0) < 0:
            raise ValueError("its sliding_window is negative.")
        if self.rope_sections and sum(self.rope_sections) != self.num_angles:
            raise ValueError(f"its mrope_section does not add up to {self.num_angles}.")
        if not self.attention_layers:
            raise ValueError("its layer_types has no attention layer, and at least one is needed.")
        for part in filter(None, (self.experts, self.recurrent)):
            part.check()

    def window_of(self, layer: int) -> Window:
        size = self._window_size(layer)
        is_limit = 0 < size < self.max_scaled_positions
        return Window(size, is_chunked=self.has_chunked_windows) if is_limit else NO_WINDOW

    def heads_of(self, layer: int) -> Heads:
        if self.global_heads and not self._window_size(layer):
            return self.global_heads
        return Heads(self.num_kv_heads, self.head_size)

    def qkv_of(self, layer: int) -> list[tuple[int, int]]:
        """The heads and their size, for each matrix that it has of queries, keys and values."""
        num_kv_heads, size, keys_are_values = self.heads_of(layer)
        count = 0 if self.borrows_kv(layer) else 2 - keys_are_values
        queries = self.num_heads, 2 * size if self.has_output_gate else size
        return [queries, *[(num_kv_heads, size)] * count]

    def kv_layer_of(self, layer: int) -> int:
        """The layer whose KV it attends to."""
        return self.kv_lenders[layer - self.num_layers] if self.borrows_kv(layer) else layer

    def borrows_kv(self, layer: int) -> bool:
        return layer >= self.num_layers - len(self.kv_lenders)

    def intermediate_size_of(self, layer: int) -> int:
        is_wide = self.has_wide_borrowers and self.borrows_kv(layer)
        return 2 * self.intermediate_size if is_wide else self.intermediate_size

    def rope_of(self, layer: int) -> Rope | None:
        if layer in self.layers_without_rope:
            return None
        return self.local_rope if self.local_rope and self._window_size(layer) else self.rope

    def attention_scale_of(self, layer: int) -> float:
        scale = self.attention_scale or self.head_size**-0.5
        return scale / (layer + 1) if self.divides_scale_by_depth else scale

    def _window_size(self, layer: int) -> int:
        return self.windows[layer % len(self.windows)] if self.windows else 0
