"""A worker's pool as other workers see it."""

from splitserve.v1.kv_transfer_pb2 import (
    ATTENTION_TYPE_DEFAULT,
    ATTENTION_TYPE_MLA,
    KV_LAYOUT_PACKED,
    AgentState,
    CacheGroupState,
    CacheState,
    CommState,
    RankState,
)

from ...core.config.parallel import WHOLE, Shard
from ...kernels.interface import Kernels
from ...kernels.paged_kv import CacheGroup, PagedKv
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
        draft_digest: bytes = b"",
        shard: Shard = WHOLE,
        num_layers: int | None = None,
    ) -> None:
        """`kv` is this rank's share. `cache_state` describes the KV of all the worker's ranks.

        `num_layers` is needed if the model's last layers store nothing.
        """
        self.rank = shard.rank
        self.worker_id = worker_id
        self.groups = [each.group for each in kv]
        layers = {layer for group in self.groups if not group.is_draft for layer in group.layers}
        stages = shard.layout.stages(num_layers or max(layers) + 1)
        self.cache_state = CacheState(
            weights_digest=weights_digest,
            config_digest=config_digest,
            draft_digest=draft_digest,
            groups=map(_describe, self.groups),
            tensor_parallel_size=shard.layout.tensor_size,
            pipeline_parallel_size=shard.layout.pipeline_size,
            layers_per_stage=map(len, stages),
            attention_dp_size=shard.layout.num_dp_ranks,
        )
        self.forms = [BlockForm(each.spec.layout, each.spec.tokens_per_block) for each in kv]
        self.regions: list[Region] = [group.blocks for group in kv]
        self.staging = Staging(kv, kernels, max_tokens_in_buffer)
        self.is_on_host = kernels.device.type == "cpu" and kernels.kv_layout == KV_LAYOUT_PACKED
        """Whether Python may touch its bytes. Triton's interpreter takes the path of a GPU."""

    def comm_state(self, *addresses: str) -> CommState:
        """How to reach this worker's ranks, given their addresses in order."""
        agents = (
            AgentState(name=rank_name(self.worker_id, rank), connection_info=address)
            for rank, address in enumerate(addresses)
        )
        return CommState(self_idx=0, ranks=[RankState(agent_state=agent) for agent in agents])


def rank_name(worker_id: str, rank: int) -> str:
    return f"{worker_id}/{rank}" if rank else worker_id


def _describe(group: CacheGroup) -> CacheGroupState:
    spec = group.spec
    return CacheGroupState(
        kind=spec.kind,
        layers=group.layers,
        num_kv_heads_per_layer=[spec.total_num_kv_heads or spec.num_kv_heads] * len(group.layers),
        size_per_head=spec.head_size,
        tokens_per_block=spec.tokens_per_block,
        dtype=str(spec.dtype).removeprefix("torch."),
        layout=spec.layout,
        kv_factor=spec.kv_factor,
        attention_type=ATTENTION_TYPE_MLA if spec.kv_factor == 1 else ATTENTION_TYPE_DEFAULT,
        is_draft=group.is_draft,
        window=spec.window.size,
        num_sink_tokens=spec.window.num_sinks,
    )
