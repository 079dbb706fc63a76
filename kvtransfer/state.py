"""A worker's pool as other workers see it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.kv_transfer_pb2 import (
    KV_LAYOUT_PACKED,
    AgentState,
    CacheGroupState,
    CacheState,
    CommState,
    RankState,
)

from ..kernels.paged_kv import CacheGroup, PagedKv

Region = NDArray[np.uint8]
"""A cache group's memory, `[block, byte]`."""


@dataclass(frozen=True)
class LocalPool:
    worker_id: str
    cache_state: CacheState
    regions: list[Region]

    @classmethod
    def of(cls, worker_id: str, kv: list[PagedKv], weights_digest: bytes) -> Self:
        groups = [_describe(group.group) for group in kv]
        state = CacheState(weights_digest=weights_digest, groups=groups)
        return cls(worker_id, state, [group.blocks.numpy() for group in kv])

    def comm_state(self, address: str) -> CommState:
        agent = AgentState(name=self.worker_id, connection_info=address)
        return CommState(self_idx=0, ranks=[RankState(agent_state=agent)])


def _describe(group: CacheGroup) -> CacheGroupState:
    return CacheGroupState(
        num_kv_heads_per_layer=[group.num_kv_heads] * group.num_layers,
        size_per_head=group.head_size,
        tokens_per_block=group.tokens_per_block,
        dtype=str(group.dtype).removeprefix("torch."),
        layout=KV_LAYOUT_PACKED,
        kv_factor=2,
    )
