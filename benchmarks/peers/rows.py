"""The figures that were measured, and the table of targets that is read from them."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

PEER_NAMES = ("llama.cpp", "vLLM", "OpenVINO")
# What the default fleet of release 0.1.0 took on two Zen 5 cores.
RELEASED_START_S = {"SmolLM2-135M-Instruct": 8.0, "SmolLM2-1.7B-Instruct": 27.0}
START_BASE, MEMORY_BASE = "0.1.0 on Zen 5", "1.4 x the weights + 1 GB"

Bound = Literal["at least", "at most"]


@dataclass
class Figure:
    """One kind of work, and what each server made of it."""

    title: str
    unit: str
    rounds: dict[str, list[float]] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)  # ours over each other's
    notes: dict[str, str] = field(default_factory=dict)

    def add(self, rounds: Mapping[str, list[float]]) -> None:
        """Takes the rounds of servers that took turns. The first is ours."""
        (_, ours), *others = rounds.items()
        self.ratios |= {name: median_ratio(ours, theirs) for name, theirs in others}
        for name, values in rounds.items():
            self.rounds.setdefault(name, []).extend(values)

    def median(self, name: str) -> float | None:
        return statistics.median(self.rounds[name]) if name in self.rounds else None

    def show(self) -> None:
        print(f"\n{self.title}{self.unit and f', in {self.unit}'}")
        for name, values in self.rounds.items():
            spread = f"({min(values):.4g} to {max(values):.4g} in {len(values)} rounds)"
            note = self.notes.get(name, spread if values[1:] else "")
            print(f"  {name:<28}{self.median(name):>8.4g}  {note}".rstrip(), flush=True)


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, since neighbours in time saw the same machine."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


@dataclass(frozen=True)
class Check:
    ratio: float | None  # None if it was not measured
    against: str
    bound: Bound
    target: float
    is_whole: bool = True  # False if a peer that might be the best was left out

    @property
    def is_missed(self) -> bool:
        if self.ratio is None:
            return False
        return self.ratio < self.target if self.bound == "at least" else self.ratio > self.target


@dataclass(frozen=True)
class Row:
    work: str
    checks: tuple[Check, ...]

    @property
    def verdict(self) -> str:
        if any(check.is_missed for check in self.checks):
            return "MISSED"
        if all(check.ratio is None for check in self.checks):
            return "not measured"
        is_whole = all(check.ratio is not None and check.is_whole for check in self.checks)
        return "met" if is_whole else "incomplete"


def read_rows(figures: Mapping[str, Figure]) -> dict[str, Row]:
    """The ten targets, by the names that `--rows` takes."""

    def ratios(key: str) -> dict[str, float]:
        return figures[key].ratios if key in figures else {}

    def value(key: str, name: str) -> float | None:
        return figures[key].median(name) if key in figures else None

    def against(key: str, name: str, bound: Bound, target: float) -> Check:
        return Check(ratios(key).get(name), name, bound, target)

    def best_peer(key: str, bound: Bound, target: float) -> Check:
        peers = {name: ratio for name, ratio in ratios(key).items() if name in PEER_NAMES}
        hardest: Callable[..., str] = min if bound == "at least" else max
        name = hardest(peers, key=peers.__getitem__, default="the best peer")
        return Check(peers.get(name), name, bound, target, len(peers) == len(PEER_NAMES))

    def loss(name: str, exact: str) -> float | None:
        return _over(value("perplexity", name), value("perplexity", exact))

    int8_speed = _over(1, ratios("prefill").get("default, int8"))
    int4_loss = _over(loss("default, int4", "default"), loss("llama.cpp, Q4_0", "llama.cpp"))
    memory = _over(value("memory", "default"), value("memory", MEMORY_BASE))
    start = _over(value("start", "default"), value("start", START_BASE))
    hand_off = value("hand-off", "default")
    rows = {
        "stream": ("One stream, 16-bit answers", best_peer("stream", "at least", 2)),
        "prefill": (
            "Prefill of 1,500",
            against("prefill", "mixed", "at least", 0.95),
            best_peer("prefill", "at least", 1),
        ),
        "clients": (
            "16 clients",
            against("clients", "mixed", "at least", 0.95),
            best_peer("clients", "at least", 1.5),
        ),
        "gap": (
            "p99 gap beside long prompts",
            against("gap", "mixed, chunks of 32", "at most", 1),
            best_peer("gap", "at most", 1 / 8),
        ),
        "goodput": (
            "Goodput",
            against("goodput", "mixed", "at least", 1.3),
            best_peer("goodput", "at least", 2),
        ),
        "hand-off": ("Hand-off gap", Check(hand_off, "a later gap", "at most", 1.3)),
        "memory": ("Memory after one request", Check(memory, f"({MEMORY_BASE})", "at most", 1)),
        "start": ("Second start", Check(start, START_BASE, "at most", 0.5)),
        "int8": (
            "int8 prefill",
            Check(int8_speed, "bfloat16", "at least", 1.5),
            Check(loss("default, int8", "default"), "its perplexity", "at most", 1.02),
        ),
        "int4": (
            "int4, one stream",
            against("int4", "llama.cpp, Q4_0", "at least", 1.3),
            Check(int4_loss, "its perplexity", "at most", 1),
        ),
    }
    return {key: Row(work, tuple(checks)) for key, (work, *checks) in rows.items()}


def format_table(rows: Iterable[Row], are_judged: bool) -> str:
    def measured(check: Check) -> str:
        return f"{'?' if check.ratio is None else f'{check.ratio:.3f}'} x {check.against}"

    lines: list[tuple[str, ...]] = [("Work", "Measured", "Target", "Verdict")]
    for row in rows:
        targets = "; ".join(f"{check.bound} {check.target:g}" for check in row.checks)
        verdict = row.verdict if are_judged else "not judged"
        lines.append((row.work, "; ".join(map(measured, row.checks)), targets, verdict))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _over(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b
