"""Whether one worker's KV is of use to another."""

from splitserve.v1.kv_transfer_pb2 import CacheState


def find_mismatch(a: CacheState, b: CacheState) -> str | None:
    """What keeps the two from exchanging KV, as a phrase. None if nothing does."""
    for ours, theirs in zip(a.groups, b.groups, strict=False):
        if ours.dtype != theirs.dtype:
            return f"different dtypes ({ours.dtype} and {theirs.dtype})"
    if a.weights_digest != b.weights_digest:
        return "different models (the weights or the config differ)"
    for ours, theirs in zip(a.groups, b.groups, strict=False):
        if ours.tokens_per_block != theirs.tokens_per_block:
            sizes = f"{ours.tokens_per_block} and {theirs.tokens_per_block}"
            return f"different kv_cache_config.tokens_per_block ({sizes})"
    return None if list(a.groups) == list(b.groups) else "different KV layouts"
