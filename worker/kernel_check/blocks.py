"""The check of moving blocks between a pool and staging."""

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED

from ...kernels.memory import allocate_staging
from ...kernels.paged_kv import LAYOUTS, CacheGroup, PagedKv
from .attention import without_eight_bits
from .checker import REFERENCE, Trial, compare_exactly, ints

_LARGE_BLOCK_BYTES = 32 << 20


def move_blocks(trial: Trial, group: CacheGroup) -> None:
    """Two blocks, or one large one, go to staging and come back to other places in each layout."""
    kernels, size, mend = trial.kernels, group.block_size_bytes, without_eight_bits(group)
    count = 2 if size < _LARGE_BLOCK_BYTES else 1
    sources, destinations = ints(count, 0)[:count], ints(0, 1)[:count]
    pattern = trial.randint(120, 65521).byte()  # a prime number of bytes, which spell no NaN
    blocks = pattern.repeat((count + 1) * size // len(pattern) + 1)[: (count + 1) * size]
    theirs = PagedKv(group, blocks.view(-1, size))
    with trial.of("moving blocks to staging", mend):
        ours = PagedKv(group, trial.upload(theirs.blocks))
        staging = allocate_staging(count * size, kernels.device).view(count, size).zero_()
        kernels.gather_blocks(ours, trial.upload(sources), staging)
        compare_exactly(ours.blocks, theirs.blocks, "bytes")  # which also waits for the kernel
        compare_exactly(staging, theirs.blocks[sources], "bytes")
    for layout in LAYOUTS if group.spec.kv_factor == 2 else [group.spec.layout]:
        name = "packed" if layout == KV_LAYOUT_PACKED else "token-major"
        with trial.of(f"moving {name} blocks from staging", mend):
            kernels.scatter_blocks(ours, trial.upload(destinations), staging, layout)
            REFERENCE.scatter_blocks(theirs, destinations, staging, layout)
            compare_exactly(ours.blocks, theirs.blocks, "bytes")
