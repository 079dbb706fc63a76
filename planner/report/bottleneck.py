"""What gives way first, in words."""

from collections.abc import Iterator

from ...core.config.settings import Role
from ..result import Candidate, Usage


def describe_bottleneck(candidate: Candidate) -> str:
    if (point := candidate.breaking_point) is None:
        return "None was found: the workload is too short to overload it. Give it more --requests."
    is_late = point.num_late_starts >= point.num_long_gaps
    if not candidate.goodput:
        return f"{'--ttft-ms' if is_late else '--itl-ms'} is missed even at a very low rate."
    if is_late:  # requests wait for whatever is fullest
        return max(cause for pair in point.usage.items() for cause in _waits(*pair))[1]
    if count := sum(usage.num_preemptions for usage in point.usage.values()):
        return f"KV room. Streams stall as they lose their blocks, which happens {count} times."
    if candidate.is_split:
        return (
            "Decode. As the generation servers' batches grow, gaps outlast --itl-ms. The one that "
            "spans the hand-off does first."
        )
    return "Prompts that hold streams up. A step with a chunk in it outlasts --itl-ms."


def _waits(role: Role, usage: Usage) -> Iterator[tuple[float, str]]:
    """Each thing that a request can wait for in this fleet, and how much of it is taken."""
    late = "on average, and first tokens are late."
    if role != "generation":
        share = min(1.0, usage.prefill_share)
        yield share, f"Prefill. The {role} servers compute prompts {share:.0%} of the time {late}"
    if role != "context":
        share = usage.batch_share
        yield share, f"max_batch_size on the {role} servers. Batches are {share:.0%} full {late}"
        share = usage.kv_share
        yield share, f"KV room on the {role} servers. Pools are {share:.0%} full {late}"
