"""A worker's pool as other workers see it."""

import itertools

from splitserve.v1.kv_transfer_pb2 import (
    ATTENTION_TYPE_DEFAULT,
    ATTENTION_TYPE_MLA,
    KV_LAYOUT_PACKED,
    AgentState,
    CacheState,
    CommState,
    RankState,
)

from ...core.config.parallel import Shard
from ...kernels.interface import Kernels
from ...kernels.paged_kv import CacheGroup, PagedKv
from ...models.layers.model import Model
from .plan import Region
from .staging import BlockForm, Staging


class LocalPool:
    def __init__(
        self,
        worker_id: str,
        kv: list[PagedKv],
        kernels: Kernels,
        weights_digest: bytes,
        max_tokens_in_buffer: int,
        config_digest: bytes = b"",
    ) -> None:
        """As it is made it describes a whole worker's KV. See `place` for a rank among others."""
        self.rank = 0
        self.worker_id = worker_id
        self.groups = [each.group for each in kv]
        self.cache_state = _describe(self.groups)
        self.cache_state.weights_digest = weights_digest
        self.cache_state.config_digest = config_digest
        self.forms = [BlockForm(group.layout, group.tokens_per_block) for group in self.groups]
        self.regions: list[Region] = [group.blocks for group in kv]
        self.staging = Staging(kv, kernels, max_tokens_in_buffer)
        self.is_on_host = kernels.device.type == "cpu" and kernels.kv_layout == KV_LAYOUT_PACKED
        """Whether Python may touch its bytes. Triton's interpreter takes the path of a GPU."""

    def place(self, shard: Shard, model: Model) -> None:
        """Describe the KV of all of this model's ranks, of which this pool has one's share."""
        state, layout, num_layers = self.cache_state, shard.layout, model.dimensions.num_layers
        self.rank = shard.rank
        state.tensor_parallel_size = layout.tensor_size
        state.pipeline_parallel_size = layout.pipeline_size
        state.layers_per_stage[:] = map(len, layout.stages(num_layers))
        state.attention_dp_size = layout.num_dp_ranks
        for group, own in zip(state.groups, self.groups, strict=True):
            owner = model.draft if model.draft and own.is_draft else model
            group.layers[:] = (i for i, window in enumerate(owner.windows) if window == own.window)
            group.num_kv_heads_per_layer[:] = [owner.dimensions.num_kv_heads] * len(group.layers)
        state.draft_digest = model.draft.parameters.config_digest if model.draft else b""

    def comm_state(self, *addresses: str) -> CommState:
        """Of ranks at these addresses, in order."""
        agents = (
            AgentState(name=rank_name(self.worker_id, rank), connection_info=address)
            for rank, address in enumerate(addresses)
        )
        return CommState(self_idx=0, ranks=[RankState(agent_state=agent) for agent in agents])


def rank_name(worker_id: str, rank: int) -> str:
    return f"{worker_id}/{rank}" if rank else worker_id


def _describe(groups: list[CacheGroup]) -> CacheState:
    num_layers = sum(group.num_layers for group in groups)
    state, layers = CacheState(layers_per_stage=[num_layers]), iter(range(num_layers))
    state.tensor_parallel_size = state.pipeline_parallel_size = state.attention_dp_size = 1
    for group in groups:
        state.groups.add(
            layers=itertools.islice(layers, group.num_layers),
            num_kv_heads_per_layer=[group.num_kv_heads] * group.num_layers,
            size_per_head=group.head_size,
            tokens_per_block=group.tokens_per_block,
            dtype=str(group.dtype).removeprefix("torch."),
            layout=group.layout,
            kv_factor=group.kv_factor,
            attention_type=ATTENTION_TYPE_MLA if group.kv_factor == 1 else ATTENTION_TYPE_DEFAULT,
            is_draft=group.is_draft,
            window=group.window.size,
            num_sink_tokens=group.window.num_sinks,
        )
    return state
