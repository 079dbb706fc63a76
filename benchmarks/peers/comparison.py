"""Measures the figures that the chosen rows need, for one model."""

import contextlib
import multiprocessing
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.workload import Workload

from . import llama_cpp_peer, speed
from .contenders import (
    DEFAULT,
    INT4,
    INT8,
    MIXED,
    PEERS,
    Q4_0,
    SMALL_CHUNKS,
    Contender,
    Server,
    Servers,
)
from .goodput import GoodputSearch, Unloaded
from .prose import python_reference, spread_excerpts, workload_of
from .rows import MEMORY_BASE, RELEASED_START_S, START_BASE, Figure
from .sizes import LONG_PROMPT, NUM_CLIENTS, PERPLEXITY_WINDOW, Sizes

_FIGURES = {
    "start": ("Second start", "s"),
    "memory": ("Memory after one request, with the KV that a peer reserves", "GB"),
    "hand-off": ("Hand-off gap, after a short question", "later gaps"),
    "long hand-off": ("Hand-off gap, after a passage", "later gaps"),
    "stream": ("One stream", "tokens/s"),
    "prefill": ("Prefill of 1,500", "tokens/s"),
    "clients": ("16 clients", "tokens/s"),
    "gap": ("p99 gap beside long prompts", "ms"),
    "int4": ("One stream in 4 bits", "tokens/s"),
    "goodput": ("Goodput", "requests/s"),
    "perplexity": ("Perplexity of Python's reference", ""),
}


@dataclass(frozen=True)
class Race:
    key: str
    rivals: list[Contender]
    num_rounds: int
    draw: Callable[[], Workload]  # a round's requests, which every server gets
    measure: Callable[[Server, Workload], float]


class Comparison:
    """A server that fails is reported and left out, and the others are still measured."""

    def __init__(
        self,
        servers: Servers,
        sizes: Sizes,
        rows: Collection[str],
        rivals: list[Contender],
        on_progress: Callable[[dict[str, Figure]], None],
    ) -> None:
        self.figures: dict[str, Figure] = {}
        self.failed: set[Contender] = set()
        self._servers, self._sizes, self._rows, self._rivals = servers, sizes, rows, rivals
        self._on_progress = on_progress

    def run(self) -> None:
        try:
            self._footprint()
            self._hand_off()
            self._hold(DEFAULT, self._races())
            self._goodput()
            self._servers.stop_all()
            if "int4" in self._rows:
                self._hold(INT4, [self._one_stream("int4", self._chosen(Q4_0))])
        finally:
            self._servers.stop_all()
        self._perplexity()

    def _footprint(self) -> None:
        """With no other fleet up, which would take a share of the pages that fleets share."""
        if not {"memory", "start"} & set(self._rows):
            return
        checkpoint = self._servers.checkpoint
        with self._attempt(DEFAULT):
            if "start" in self._rows:
                with self._servers.turn(DEFAULT) as server:
                    self._add("start", {"default, first launch": [server.start_s]})
                self._servers.stop_all()
            with self._servers.turn(DEFAULT) as server:
                self._note_footprint(DEFAULT, server)
        weight_bytes = sum(path.stat().st_size for path in checkpoint.weight_files())
        if "memory" in self._rows:
            self._add("memory", {MEMORY_BASE: [1.4 * weight_bytes / 1e9 + 1]})
        if "start" in self._rows and (took_s := RELEASED_START_S.get(Path(checkpoint.name).name)):
            self._add("start", {START_BASE: [took_s]})

    def _note_footprint(self, contender: Contender, server: Server) -> None:
        for key, value in (("start", server.start_s), ("memory", server.memory_bytes / 1e9)):
            if key in self._rows and str(contender) not in self._figure(key).rounds:
                self._add(key, {str(contender): [value]})

    def _hand_off(self) -> None:
        if "hand-off" in self._rows:
            prose, count = self._servers.prose, 2 * self._sizes.stream_rounds - 1

            def race(key: str, prompt: Callable[[], list[int]]) -> Race:
                return Race(key, [], count, lambda: workload_of([prompt()], 24), speed.hand_off_gap)

            short = race("hand-off", prose.question)
            self._hold(
                DEFAULT, [short, race("long hand-off", lambda: prose.question_on_passage(230))]
            )

    def _races(self) -> list[Race]:
        prose, sizes, rows, rivals = self._servers.prose, self._sizes, self._rows, self._rivals
        (length_in, length_out), count = sizes.client_lengths, sizes.requests_each

        def long_prompts(count: int, max_tokens: int) -> Workload:
            return workload_of([prose.passage(LONG_PROMPT) for _ in range(count)], max_tokens)

        def clients() -> Workload:
            prompts = [prose.question_on_passage(length_in) for _ in range(count * NUM_CLIENTS)]
            return workload_of(prompts, length_out)

        def streams_and_prompts() -> Workload:
            streams = workload_of([prose.question() for _ in range(speed.NUM_STREAMS)], 1500)
            return Workload(streams.requests + long_prompts(count, 2).requests)

        races = []
        if "stream" in rows or "goodput" in rows:
            races.append(self._one_stream("stream", rivals))
        needs_prefill = "prefill" in rows or "goodput" in rows
        if needs_prefill or "int8" in rows:
            own = [*(rivals if needs_prefill else ()), *([INT8] if "int8" in rows else ())]
            rounds = sizes.prefill_rounds
            races.append(Race("prefill", own, rounds, lambda: long_prompts(1, 1), speed.prefill))
        if "clients" in rows:
            own = [replace(r, num_slots=NUM_CLIENTS) if r.name == Q4_0.name else r for r in rivals]
            races.append(Race("clients", own, sizes.load_rounds, clients, speed.many_clients))
        if "gap" in rows:
            own = [SMALL_CHUNKS if rival == MIXED else rival for rival in rivals]
            measure = speed.gap_beside_prompts
            races.append(Race("gap", own, sizes.load_rounds, streams_and_prompts, measure))
        return races

    def _one_stream(self, key: str, rivals: list[Contender]) -> Race:
        def questions() -> Workload:
            prompts = [self._servers.prose.question() for _ in range(8)]
            return workload_of(prompts, self._sizes.stream_tokens)

        return Race(key, rivals, self._sizes.stream_rounds, questions, speed.one_stream)

    def _hold(self, ours: Contender, races: list[Race]) -> None:
        """Ours takes turns with as many rivals at a time as fit in memory."""
        rivals = list(dict.fromkeys(rival for race in races for rival in race.rivals))
        size = self._servers.capacity - 1
        for start in range(0, len(rivals) or 1, size):
            group = rivals[start : start + size]
            for race in races:
                present = [rival for rival in race.rivals if rival in group]
                if present or (start == 0 and not race.rivals):
                    self._take_turns(race, ours, present)
            self._servers.stop(*group)

    def _take_turns(self, race: Race, ours: Contender, rivals: list[Contender]) -> None:
        """Every other round runs backwards, so that a drifting machine favours nobody."""
        rounds: dict[Contender, list[float]] = {contender: [] for contender in (ours, *rivals)}
        for contender in rounds:  # so that no start comes between two turns
            if not self.failed.isdisjoint((ours, contender)):
                continue
            with self._attempt(contender), self._servers.turn(contender) as server:
                if contender.name in PEERS and contender.num_slots == DEFAULT.num_slots:
                    self._note_footprint(contender, server)
        for index in range(race.num_rounds):
            workload = race.draw()
            for contender in reversed(rounds) if index % 2 else rounds:
                if self.failed.isdisjoint((ours, contender)):
                    with self._attempt(contender), self._servers.turn(contender) as server:
                        rounds[contender].append(race.measure(server, workload))
        if ours not in self.failed:
            whole = {
                str(each): values for each, values in rounds.items() if each not in self.failed
            }
            self._add(race.key, whole)
            medians = (f"{name} {self.figures[race.key].median(name):.4g}" for name in whole)
            print(f"{_FIGURES[race.key][0]}: {'; '.join(medians)}", flush=True)

    def _goodput(self) -> None:
        """One server after another.

        A rival that passed at no rate is credited with the lowest that it tried. One that failed
        at none gets no ratio, since that would flatter us.
        """
        if "goodput" not in self._rows or DEFAULT in self.failed:
            return
        speeds = {}
        for contender in (DEFAULT, *self._rivals):
            decode, prefill = (
                self.figures[k].median(str(contender)) for k in ("stream", "prefill")
            )
            if decode and prefill:
                speeds[contender] = Unloaded(decode, prefill)
        peers = [own for each, own in speeds.items() if each.name in PEERS] or [speeds[DEFAULT]]
        best = Unloaded(max(own.decode for own in peers), max(own.prefill for own in peers))
        search = GoodputSearch(self._servers, self._sizes, best)
        limits = f"{search.limits.ttft_ms:.0f} ms to the first token, {search.limits.itl_ms:.1f} ms"
        print(f"Goodput, within {limits} between chunks:", flush=True)
        figure = self._figure("goodput")
        figure.title += f" within {limits} between chunks"
        for contender, own in speeds.items():
            with self._attempt(contender):
                tuned, found = search.run(contender, own)
                name, bad = str(contender), found.bad_rate
                ending = f"failed at {bad:.3g}" if bad else "never failed, so this is a lower bound"
                figure.notes[name] = f"({tuned}: {ending})"
                ours = figure.median(str(DEFAULT))
                if ours is not None and bad:
                    figure.ratios[name] = ours / (found.rate or found.probes[-1].rate)
                self._add("goodput", {name: [found.rate or 0.0]})

    def _perplexity(self) -> None:
        """On the same windows. The two tools' arithmetic differs, so each has its own baseline."""
        ours = [each for each in (INT8, INT4) if each.quantization in self._rows]
        ours = [each for each in ours if each not in self.failed]
        theirs = self._chosen(Contender(Q4_0.name), Q4_0) if INT4 in ours else []
        checkpoint, count = self._servers.checkpoint, self._sizes.num_windows
        text = spread_excerpts(python_reference(), count, 5 * PERPLEXITY_WINDOW)
        for contender in [DEFAULT, *ours, *theirs] if ours else []:
            arguments = (checkpoint, contender.quantization, text, PERPLEXITY_WINDOW, count)
            measure: Callable[..., float] = _our_perplexity
            if contender in theirs:
                measure = llama_cpp_peer.perplexity
            # Apart, since torch's pages in this process would lower the next fleet's PSS.
            spawning = multiprocessing.get_context("spawn")
            with self._attempt(contender), ProcessPoolExecutor(1, spawning) as pool:
                self._add(
                    "perplexity", {str(contender): [pool.submit(measure, *arguments).result()]}
                )

    def _chosen(self, *contenders: Contender) -> list[Contender]:
        return [each for each in contenders if Contender(each.name) in self._rivals]

    def _figure(self, key: str) -> Figure:
        return self.figures.setdefault(key, Figure(*_FIGURES[key]))

    def _add(self, key: str, rounds: dict[str, list[float]]) -> None:
        self._figure(key).add(rounds)
        self._on_progress(self.figures)

    @contextlib.contextmanager
    def _attempt(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            print(f"FAILED: {contender}: {error}", flush=True)
            self.failed.add(contender)
            self._servers.stop(contender)


def _our_perplexity(*arguments: Any) -> float:
    import perplexity  # and torch

    return perplexity.of_second_halves(*arguments)
