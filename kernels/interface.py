"""The fused ops that a model is made of, and the data that they take.

Activations are contiguous `[token, width]` tensors whose dtype is the backend's own business.
Indices are int32. An argument of `[token, head, size]` may be a view of some columns of one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KvLayout

from .low_rank import LowRankBatch
from .paged_kv import CacheGroup, PagedKv
from .quantization import SCALE_FIELDS, Coding, QuantizedMatrix

Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "relu2", "sigmoid", "identity"]

PADDING = -1
"""The position of a token that only fills up a captured batch. It stores no KV, and reads none."""

NO_STATE = -1
"""In place of a block: the state before a sequence's first token, or one that is not to be kept."""

BIAS_SLACK = 16  # a whole vector is read, even for a span's last key
L2_NORM_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys


@dataclass(frozen=True)
class Linear:
    """A weight matrix and its bias, in whatever form the backend that packed them reads best."""

    weight: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    scales: Tensor | None = None  # float32, one for each output, if the weight is int8


@dataclass(frozen=True, kw_only=True)
class QuantizedLinear(Linear):
    """A `QuantizedMatrix`, packed. Each of its tensors is in the backend's own form."""

    dtype: torch.dtype  # the model's
    coding: Coding | None  # None for FP8
    group_size: int
    block_size: int
    input_order: Tensor | None
    zeros: Tensor | None = None
    mins: Tensor | None = None
    factors: Tensor | None = None
    min_factors: Tensor | None = None
    description: Any = None  # the backend's own. It is no tensor, so a release leaves it in place.

    @classmethod
    def of(
        cls,
        matrix: QuantizedMatrix,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None,
        input_order: Tensor | None,
        pack_scales: Callable[[Tensor], Tensor],
    ) -> "QuantizedLinear":
        by_row, (out_features, in_features) = matrix.by_row(), matrix.values.shape
        return cls(
            *(weight, bias, out_features, in_features),
            dtype=dtype,
            coding=None if matrix.is_fp8 else matrix.coding,
            group_size=matrix.group_size,
            block_size=matrix.block_size,
            input_order=input_order,
            **{name: pack_scales(by_row[name]) for name in SCALE_FIELDS if name in by_row},
        )

    def matrix(
        self, values: Tensor, unpack_scales: Callable[[Tensor], Tensor] = lambda x: x
    ) -> QuantizedMatrix:
        """The reverse of `of`."""
        own: dict[str, Any] = {"coding": self.coding} if self.coding else {}
        own |= {k: unpack_scales(x) for k in SCALE_FIELDS if (x := getattr(self, k)) is not None}
        own |= {"group_size": self.group_size, "block_size": self.block_size}
        return QuantizedMatrix(values, input_order=self.input_order, **own)


@dataclass(frozen=True, kw_only=True)
class JoinedLinear(Linear):
    """Matrices of different kinds with one input, whose outputs follow each other.

    Only `linear` takes it. Its own `weight` is the first part's.
    """

    parts: tuple[Linear, ...]


@dataclass(frozen=True)
class LinearStack:
    """Matrices of one shape and kind, that one kernel chooses among. Only experts have biases."""

    members: Sequence[Linear]
    """Use these in place of the ones that were stacked. Writing to one changes the stack."""
    table: Tensor | None = None  # the backend's own


@dataclass(frozen=True)
class Routing:
    """How an MoE router chooses experts. Of equal experts or groups, the lowest id wins."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # float32 [expert]: it sways the choice, but not the weights
    num_groups: int = 1  # of neighbouring experts
    top_groups: int = 1  # an expert in any other group stands at -inf in the choice
    experts_per_group_score: int = 1  # a group scores the sum of its best 1 or 2
    normalizes: bool = True  # so that the chosen scores add up to 1
    scale: float = 1.0  # and then they are multiplied by this
    expert_scales: Tensor | None = None  # float32 [expert]: and each by its expert's


class ClampedSwiglu(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `abs(up)` too."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class LatentRotary:
    """The RoPE and the norm that `latent_cache_write` applies."""

    num_heads: int
    angles: Tensor  # as wide as the rotated tail of a latent, and of a query head
    is_interleaved: bool  # it rotates neighbours together, and not the two halves
    norm_weight: Tensor  # for the rest of the latent
    eps: float


@dataclass(frozen=True)
class HeadNorm:
    """RMS norms of queries and keys before RoPE. Each spans as many elements as its weight."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weights
    norms_values: bool = False  # each head of them, with no weight

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.query_weight), len(self.key_weight)


@dataclass(frozen=True)
class RotaryOptions:
    is_interleaved: bool = False  # it rotates neighbours together, and not the two halves
    query_scales: Tensor | None = None  # float32: a factor for each line of the angles
    stores: bool = True  # or the layer borrows KV, and its own keys and values are not read


PLAIN_ROTARY = RotaryOptions()


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each `group_size` elements of a row, times the activation of their gates."""

    weight: Tensor  # float32. It repeats along the row.
    group_size: int
    eps: float
    activation: Activation
    gates_first: bool = False  # the norm is that of the gated elements


@dataclass(frozen=True)
class Conv:
    """A causal convolution of each channel by itself, over two to four tokens."""

    weight: Tensor  # float32 [channel, token], the oldest token first
    bias: Tensor | None
    activation: Activation
    offset: int  # where a head's state has its last inputs, as [token, channel]


@dataclass(frozen=True)
class Scan:
    """How a token changes each value head's matrix S, which is `[key_size, value_size]`.

    With `step = softplus(step + step_bias)`, S first decays by `exp(-exp(log_rate) * step)`. Then:

        delta rule    S += outer(k, sigmoid(beta) * (v - k @ S))    y = q @ S / sqrt(key_size)
        Mamba-2       S += outer(k, step * v)                       y = q @ S + skip * v

    The delta rule gives q and k a length of 1 first. A head's state starts with the matrices of
    its value heads, which share its q and k.
    """

    key_size: int
    value_size: int
    log_rates: Tensor  # float32 [value head]
    step_bias: Tensor  # float32: one for each value head, or for each row of each S
    skips: Tensor | None = None  # float32 [value head], for Mamba-2


@dataclass(frozen=True)
class StateBlocks:
    """Which recurrent states a step starts from, and which it keeps.

    A sequence may write over its own source. No other sequence reads a block that one writes.
    """

    sources: Tensor  # [sequence]: the block with the state before its first token of the step
    destinations: Tensor  # [token]: the block that gets the state after it


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """One step's tokens, flat and ragged, and where their KV lives in one cache group."""

    kv: PagedKv
    block_tables: Tensor  # [row, block]: a running sequence owns a row
    positions: Tensor  # [token]
    token_rows: Tensor  # [token]
    query_starts: Tensor  # [sequence + 1]: sequence i has the tokens from entry i to entry i + 1
    num_decodes: int = 0  # at least this many sequences, from the first, have one token each
    position_ids: Tensor | None = None  # [token]: what to rotate by, if not by `positions`
    states: StateBlocks | None = None  # a recurrent group has these, and its tables mean nothing
    last_keys: Tensor | None = None
    """`[token]`: the last key that `attention` lets it see, if that may be after its own.

    They lie within its chunk, and never fall there. A window still counts back from its position.
    """

    @property
    def rotations(self) -> Tensor:
        return self.positions if self.position_ids is None else self.position_ids


@dataclass(frozen=True)
class KeySpans:
    """The keys that each token sees, in place of a causal mask. A chunk has one first key."""

    firsts: Tensor  # [token]
    lasts: Tensor  # [token], nondecreasing in a chunk. One below `firsts` hides all keys.
    bias: Tensor | None = None
    """float32 `[head or 1, width]`, for the scaled scores. A line has `BIAS_SLACK` to spare."""
    bias_starts: Tensor | None = None  # [token]: the column of that for its key 0

    @property
    def bias_stride(self) -> int:
        return self.bias.shape[1] if self.bias is not None and len(self.bias) > 1 else 0


@dataclass(frozen=True)
class SamplingTable:
    """Sampling settings, one entry for each row."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    noise_key: Tensor  # int64
    min_p: Tensor  # float32; 0 is off


class Kernels(Protocol):
    name: str
    device: torch.device
    kv_layout: KvLayout

    def check_model(self, dtype: torch.dtype, head_size: int) -> None:
        """Raise a `SetupError` if this backend cannot run such a model."""
        ...

    def check_cache(self, group: CacheGroup) -> None:
        """Raise a `SetupError` if this backend cannot keep such KV."""
        ...

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Linear:
        """Prepare an `[out, in]` matrix for `linear` and `embed`. The result owns its memory.

        An int8 matrix comes with `scales`, and stays int8.
        """
        ...

    def pack_quantized(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, bias: Tensor | None = None
    ) -> QuantizedLinear:
        """Prepare one for `linear` and `stack`, in a model of this dtype. It stays as small.

        Codes in groups of at most 32, with no zeros or input order, serve for `embed` too.
        """
        ...

    def stack(self, layers: Sequence[Linear]) -> LinearStack: ...

    def panels(self, layer: Linear) -> Tensor:
        """A view of a packed matrix, padding included, as `[panel, row, run, column]`."""
        ...

    def pack_norm(self, weight: Tensor) -> Tensor:
        """Prepare the weight or the bias of a norm. The result owns its memory."""
        ...

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        """Look up rows of a packed matrix, so that tied embeddings are stored once."""
        ...

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """A row may be `PADDING` only if `x` is a view with a spare row before it."""
        ...

    def put_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        """Replace these rows of a float32 `x`."""
        ...

    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    def add_low_rank(self, out: Tensor, x: Tensor, batch: LowRankBatch, site: int) -> None:
        """Add each token's LoRA update of `x` to `out`, the product with this site's matrix."""
        ...

    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        offset: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's RMS norm times `weight + offset`.

        With a `bias` it is a layer norm, which takes the mean off first. With no `x`, `residual`
        may be any activation. Otherwise it is float32, as `embed` returns it.
        """
        ...

    def add(self, total: Tensor, x: Tensor) -> None:
        """Add `x` to `total`, which is an activation or the residual, in place."""
        ...

    def rescale(self, x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
        """Multiply in place. With a cap, each y then becomes `soft_cap * tanh(y / soft_cap)`."""
        ...

    def mean_squares(self, qkv: Tensor, norm: HeadNorm, num_parts: int) -> Tensor:
        """Of each token's queries and of its keys, as float32 `[token, 2]`.

        They are divided by `num_parts`, so that those of as many ranks add up to the means.
        """
        ...

    def norm_across_heads(self, qkv: Tensor, means: Tensor, norm: HeadNorm) -> None:
        """Norm each token's queries and keys in place, given those means."""
        ...

    def rotary_cache_write(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        batch: PagedBatch,
        layer: int,
        options: RotaryOptions = PLAIN_ROTARY,
    ) -> None:
        """Rotate the queries in place, and store the rotated keys and the values.

        `angles` has a line for each position: cosines, then as many sines. They turn as many of
        a head's first elements as the line is wide, which may be none. Then `qkv` may lack queries.
        """
        ...

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        layer: int,
        scale: float,
        soft_cap: float = 0.0,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of the queries in `qkv` over their sequences' stored KV.

        Scores are scaled and capped as by `rescale`. `sink_logits` are float32 `[head]`: each is
        one more score in its head's softmax, which is neither scaled nor capped, and has no value.

        Each query sees only the keys in the cache group's window. What is hidden from a chunk's
        first token may hold anything, and a wholly hidden block's table entry may name any block.
        """
        ...

    def span_attention(
        self, queries: Tensor, spans: KeySpans, batch: PagedBatch, layer: int, scale: float
    ) -> Tensor:
        """Attention over `spans`, with no window. A row starts with a query for each KV head."""
        ...

    def latent_cache_write(
        self, queries: Tensor, latents: Tensor, rotary: LatentRotary, batch: PagedBatch, layer: int
    ) -> None:
        """Rotate each query head's tail in place, and store each latent, normed and rotated."""
        ...

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        num_heads: int,
        batch: PagedBatch,
        layer: int,
        scale: float,
    ) -> Tensor:
        """Causal attention, with no window, of all heads over the same stored latents.

        A head's query is its part of `absorbed`, followed by its tail in `queries`. A key is a
        whole latent, and a value is one without its tail. The result has the shape of `absorbed`.
        """
        ...

    def linear_by_head(self, x: Tensor, stack: LinearStack) -> Tensor:
        """`x` has a head for each matrix, which reads as many of its first elements as it takes.

        The matrices are plain or int8.
        """
        ...

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """If it is gated, the activation of a row's first half times its second half."""
        ...

    def concatenate(self, *parts: Tensor) -> Tensor:
        """One activation with all heads of each part in turn. Parts are `[token, head, size]`."""
        ...

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """`x` times the activation of `gates`, which are `[token, head, size]` both.

        The gates may have a size of 1.
        """
        ...

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        """`gates` are `[token, head, size]`, and a head has whole groups."""
        ...

    def causal_conv(self, x: Tensor, conv: Conv, batch: PagedBatch, layer: int) -> Tensor:
        """Convolve `[token, head, size]`, which has the state's heads, as `batch.states` says."""
        ...

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        rule: Scan,
        batch: PagedBatch,
        layer: int,
    ) -> Tensor:
        """Each token's y, going through the tokens in order as `batch.states` says.

        `steps` and `betas` are `[token, head, size]`. Only the delta rule has betas.
        """
        ...

    def route(
        self, logits: Tensor, routing: Routing, load: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, the best first, and their float32 weights, as `[token, top_k]`.

        It counts every choice in `load`, which is int64 `[expert]`, but for those of tokens whose
        position is `PADDING`.
        """
        ...

    def mix_experts(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        first_expert: int,
        activation: Activation | ClampedSwiglu = "silu",
        weighs_inputs: bool = False,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' MLPs, added in its order.

        They are gated if `gate_up` has twice as many outputs as `down` has inputs. With
        `weighs_inputs`, a weight multiplies its expert's input, and the stacks have no biases.

        The stacks start at `first_expert`, and an expert outside them adds nothing. The weights of
        one that no token chose are not read.
        """
        ...

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `function` as a graph, and return its replay. Inputs must change in place.

        It may compute only with the ops above, and capturing may run it. Replaying any graph may
        overwrite the results of all.
        """
        ...

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        """One token for each line of logits: temperature, then top-k, top-p and min-p.

        The noise is a function of (the row's key, position, token id). Ties go to the lowest id.
        """
        ...

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Each token's log-probability under its line. `token_ids` is `[line]` or `[line, k]`."""
        ...

    def rank(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        """Each token's rank in its line, from 1, and the line's `num_top` first tokens, in order.

        Of equal logits, the lower id ranks first.
        """
        ...

    def mask(self, logits: Tensor, lines: Tensor, masks: Tensor) -> None:
        """In each of these float32 lines, set to -inf the tokens whose bit is 0 in its mask.

        A mask is int32 words, and token i has bit i % 32 of word i // 32.
        """
        ...

    def gather_blocks(self, kv: PagedKv, block_ids: Tensor, staging: Tensor) -> None:
        """Copy blocks into the rows of `staging`, which are bytes in host memory."""
        ...

    def scatter_blocks(
        self, kv: PagedKv, block_ids: Tensor, staging: Tensor, layout: KvLayout
    ) -> None:
        """The reverse, from bytes that have any `layout`."""
        ...


def num_query_heads(qkv: Tensor, batch: PagedBatch) -> int:
    return qkv.shape[1] // batch.kv.spec.head_size - 2 * batch.kv.spec.num_kv_heads


def are_gated(gate_up: LinearStack, down: LinearStack) -> bool:
    return gate_up.members[0].out_features == 2 * down.members[0].in_features


def takes_pool_at_once(kernels: Kernels) -> bool:
    """A GPU does, and so does Triton's interpreter, which stands in for one."""
    return kernels.device.type != "cpu" or kernels.name == "triton"


def activation_dtype(kernels: Kernels, dtype: torch.dtype) -> torch.dtype:
    return dtype if kernels.name == "triton" else torch.float32
