"""What holds the winner back, and why each loser lost, in words."""

from collections.abc import Iterator

from ...core.config.settings import Role
from ...loadtest.load.summary import rounded
from ..problem import Candidate, Miss, Usage

_FEW_MISSED = 0.01  # a share that is not worth naming beside a larger one


def describe_shortfall(candidate: Candidate) -> str | None:
    """Says which limits a loser misses, and by how much."""
    if (point := candidate.shortfall) is None:
        return None
    misses = sorted(point.misses.items(), key=lambda pair: -pair[1].share_missed)
    misses[1:] = [pair for pair in misses[1:] if pair[1].share_missed >= _FEW_MISSED]
    sentences = [_describe_miss(*pair) for pair in misses]
    if point.unserved_share:
        served = rounded(point.rate * (1 - point.unserved_share))
        sentences.append(f"it completes only {served} a second, so waits outgrow any --ttft-ms")
    if not sentences:
        return None
    start = f"{'At' if candidate.goodput else 'Even at'} {rounded(point.rate)} requests/s"
    text = f"{start}, {'; '.join(sentences)}."
    if (gaps := dict(misses[:1]).get("itl_ms")) and gaps.hand_off_share > 0.5:  # the worst miss
        text += (
            f" For {gaps.hand_off_share:.0%} of those that miss --itl-ms, the cause is the "
            "hand-off gap, which a short answer's p99 includes. --tpot-ms limits the mean instead."
        )
    return text


def _describe_miss(name: str, miss: Miss) -> str:
    start = f"{miss.share_missed:.0%} miss {_flag(name)} {miss.limit_ms:g}"
    if miss.p90_ms <= miss.limit_ms:
        return f"{start}, by up to {rounded(miss.max_ms - miss.limit_ms)} ms"
    excess_ms = miss.p90_ms - miss.limit_ms
    return f"{start}: the p90 is {rounded(miss.p90_ms)} ms, which is {rounded(excess_ms)} over"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe_bottleneck(candidate: Candidate) -> str:
    if (point := candidate.breaking_point) is None:
        return "None was found, at any rate that was tried."
    name = max(point.misses, key=lambda name: point.misses[name].share_missed, default="ttft_ms")
    if not candidate.goodput:
        return f"{_flag(name)} is missed even at a very low rate."
    if name == "ttft_ms" or point.unserved_share:  # requests wait for whatever is fullest
        return max(cause for pair in point.usage.items() for cause in _waits(*pair))[1]
    if count := sum(usage.num_preemptions for usage in point.usage.values()):
        return f"KV room. Streams stall as they lose their blocks, which happens {count} times."
    if name == "tpot_ms":
        cause = "batches grow" if candidate.is_split else "batches grow and take in more prompts"
        return f"Decode. As {cause}, the mean step outlasts --tpot-ms."
    if candidate.is_split:
        return (
            "Decode. As the generation servers' batches grow, gaps outlast --itl-ms. The one that "
            "spans the hand-off does first."
        )
    return "Prompts that hold streams up. A step with a chunk in it outlasts --itl-ms."


def _waits(role: Role, usage: Usage) -> Iterator[tuple[float, str]]:
    """Yields each resource that a request can wait for in this fleet, with its utilization."""
    late = "on average, and first tokens are late."
    if role != "generation":
        share = min(1.0, usage.prefill_share)
        yield share, f"Prefill. The {role} servers compute prompts {share:.0%} of the time {late}"
    if role != "context":
        share, setting = usage.batch_share, usage.batch_setting
        yield share, f"{setting} on the {role} servers. Batches are {share:.0%} full {late}"
        share = usage.kv_share
        yield share, f"KV room on the {role} servers. Pools are {share:.0%} full {late}"
