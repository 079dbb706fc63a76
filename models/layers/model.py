"""What an engine needs of a model, or of one rank's shard of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ...core.config.window import Window
from ...kernels.interface import Kernels, KeySpans, PagedBatch
from ...kernels.low_rank import LowRankBatch
from ...kernels.paged_kv import CacheGroup
from ..weights.lora import Site
from ..weights.parameters import Parameters

SumOverRanks = Callable[[Tensor], Tensor]
"""An all-reduce over the ranks of a stage. All of them get the same bits."""


@dataclass(frozen=True)
class Inputs:
    """One step's tokens."""

    token_ids: Tensor
    position_ids: Tensor  # `PADDING` for a token that only fills up the batch
    batches: Sequence[PagedBatch]  # one for each cache group
    logits_indices: Tensor  # the tokens whose final hidden states are needed
    own: slice | None = None
    """Under attention DP, the tokens that this rank attends for, and that its batches describe."""
    residual: Tensor | None = None
    """The output of the previous pipeline stage."""
    loras: tuple[LowRankBatch, LowRankBatch] | None = None
    """If any token has a LoRA: those of all tokens, and those at `logits_indices`."""
    embeddings: tuple[Tensor, Tensor] | None = None
    """If there are virtual tokens: their indices, and their float32 embeddings on the host."""
    angles: Tensor | None = None
    """For M-RoPE: a row of angles for each token, which `position_ids` index."""
    spans: tuple[KeySpans, KeySpans] | None = None
    """In an encoder-decoder: the keys of the decoder's own tokens, and those of the encoder's."""
    max_mlp_tokens: int | None = None
    """Under attention DP, how many of all ranks' tokens an MLP takes at once."""
    lora_rows: tuple[Tensor, Tensor] | None = None
    """With `loras`: the embedding's matrices A, as a row for each slot and id, and each token's."""
    deepstack: Sequence[Tensor] = ()
    """With `embeddings`: what each of the first layers adds to those tokens, on the host."""
    last_keys: Tensor | None = None
    """As `PagedBatch.last_keys`, if the step has an image whose tokens see each other."""


class Dimensions(NamedTuple):
    """The sizes of the whole model, whatever the shard."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_kv_heads: int


class Model(Protocol):
    @property
    def kernels(self) -> Kernels: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def max_seq_len(self) -> int: ...

    @property
    def dimensions(self) -> Dimensions: ...

    @property
    def parameters(self) -> Parameters: ...

    @property
    def digest(self) -> bytes:
        """A digest of all that shapes its KV: weights, config, dtype and quantization."""
        ...

    @property
    def can_be_captured(self) -> bool:
        """Whether `forward` suits `Kernels.capture`, apart from its sums over ranks."""
        ...

    @property
    def windows(self) -> Sequence[Window]:
        """The attention window of each layer of the whole model."""
        ...

    @property
    def expert_loads(self) -> dict[int, Tensor]:
        """For each of its layers that has experts, how many tokens have chosen each expert."""
        ...

    @property
    def lora_sites(self) -> Sequence[Site]:
        """The matrices of this shard that a LoRA can change."""
        ...

    @property
    def draft(self) -> "Model | None":
        """A draft model for speculative decoding, whose KV is kept beside this one's."""
        ...

    @property
    def self_draft(self) -> "Model | None":
        """A copy of this model with fewer bits, which drafts on this one's KV."""
        ...

    def with_draft(self, draft: "Model") -> Self: ...

    def with_windows(self, window_of: Callable[[int], Window]) -> Self:
        """A model with the same weights, and layer i within `window_of(i)` if that is narrower."""
        ...

    def cache_groups(self, tokens_per_block: int, dtype_name: str = "auto") -> list[CacheGroup]:
        """The layers, grouped by the `CacheSpec` that each has on this rank."""
        ...

    def forward(self, inputs: Inputs) -> Tensor:
        """Store every token's KV, and return the final hidden states at `logits_indices`.

        Any stage but the last returns every token's residual, in float32.
        """
        ...

    def logits(self, hidden_states: Tensor, loras: LowRankBatch | None = None) -> Tensor:
        """The logits of this shard's part of the vocabulary."""
        ...
