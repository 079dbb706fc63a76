"""Finds how few workers of given layouts serve a rate."""

import functools
import math
from collections.abc import Iterator, Sequence

from .option import Option
from .problem import Problem
from .trial import Cell

_MOST_ADDED = 3  # workers, beyond what the cells call for

_Counts = tuple[int, ...]


def fewest_workers(cells: Sequence[Cell], problem: Problem) -> list[Option]:
    """The smallest deployment that serves `problem.rate`, and then each with one worker fewer.

    If none is found, the last that was tried comes alone.
    """
    rate = problem.rate
    assert rate is not None

    def option(counts: _Counts) -> Option:
        return Option.scale_up(list(zip(cells, counts, strict=True)))

    @functools.cache
    def serves(counts: _Counts) -> bool:
        trial = (each := option(counts)).whole_trial(problem)
        return trial.probe(rate) if trial else each.candidate.goodput >= rate

    def with_one_fewer(counts: _Counts) -> Iterator[_Counts]:
        """The larger workers go first."""
        for index in sorted(range(len(cells)), key=lambda i: -cells[i].fleet.costs.num_devices):
            if counts[index] > 1:
                yield _changed(counts, index, -1)

    rates = [cell.rate_per_worker for cell in cells]
    counts = tuple(math.ceil(rate / each) if each else 1 for each in rates)
    for _ in range(_MOST_ADDED if all(rates) else 0):
        if not serves(counts):
            counts = _changed(counts, min(range(len(cells)), key=lambda i: counts[i] * rates[i]), 1)
    if not serves(counts):
        return [option(counts)]
    while smaller := next(filter(serves, with_one_fewer(counts)), None):
        counts = smaller
    return [option(each) for each in (counts, *with_one_fewer(counts))]


def _changed(counts: _Counts, index: int, by: int) -> _Counts:
    return (*counts[:index], counts[index] + by, *counts[index + 1 :])
