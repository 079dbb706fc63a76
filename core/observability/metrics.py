"""Metrics as plain data, which can travel from a worker to a router."""

import itertools
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from splitserve.v1.metrics_pb2 import (
    METRIC_TYPE_COUNTER,
    METRIC_TYPE_GAUGE,
    METRIC_TYPE_HISTOGRAM,
    Metric,
    MetricSeries,
)

Values = float | tuple[str, Mapping[str, float]]
"""One value, or a label's name and a value for each of the label's."""


class Histogram:
    """For one thread. prometheus-client's takes locks and scans its buckets, for every token."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """So many equal observations, which add up to `total`."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self._sum += total

    def metric(self, name: str, text: str) -> Metric:
        series = [MetricSeries(value=self._sum, bucket_counts=self._counts)]
        kind = METRIC_TYPE_HISTOGRAM
        return Metric(name=name, help=text, type=kind, series=series, bucket_bounds=self._bounds)


def decades(steps: Sequence[float], lowest: float, highest: float) -> list[float]:
    """Bucket bounds: these steps, times each power of ten."""
    bounds = (float(f"{step}e{power}") for power, step in itertools.product(range(-6, 6), steps))
    return [bound for bound in bounds if lowest <= bound <= highest]


def counter(name: str, text: str, values: Values) -> Metric:
    return Metric(name=name, help=text, type=METRIC_TYPE_COUNTER, series=_series(values))


def gauge(name: str, text: str, values: Values) -> Metric:
    return Metric(name=name, help=text, type=METRIC_TYPE_GAUGE, series=_series(values))


def _series(values: Values) -> list[MetricSeries]:
    if not isinstance(values, tuple):
        return [MetricSeries(value=values)]
    label, by_label = values
    return [MetricSeries(labels={label: key}, value=value) for key, value in by_label.items()]
