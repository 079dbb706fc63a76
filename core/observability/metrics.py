"""Metrics as protobuf messages, which a worker can send to a router, and as Prometheus text."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import prometheus_client
from grpc import StatusCode
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.utils import floatToGoString

from splitserve.v1 import metrics_pb2 as pb

from ..utils.errors import RequestError

Values = float | tuple[str, Mapping[str, float]]
"""One value, or a label's name and a value for each of its label values."""
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Source = tuple[Mapping[str, str], Iterable[pb.Metric]]
"""Labels, and the metrics to add them to."""

_TYPES = {
    pb.METRIC_TYPE_COUNTER: "counter",
    pb.METRIC_TYPE_GAUGE: "gauge",
    pb.METRIC_TYPE_HISTOGRAM: "histogram",
}


class Histogram:
    """Single-threaded. prometheus-client's would take locks and scan buckets for every token."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """Record `count` equal observations that add up to `total`."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self._sum += total

    def metric(self, name: str, text: str) -> pb.Metric:
        series = [pb.MetricSeries(value=self._sum, bucket_counts=self._counts)]
        kind = pb.METRIC_TYPE_HISTOGRAM
        return pb.Metric(name=name, help=text, type=kind, series=series, bucket_bounds=self._bounds)


def decades(steps: Sequence[float], lowest: float, highest: float) -> list[float]:
    """Bucket bounds: these steps, times each power of ten."""
    bounds = (float(f"{step}e{power}") for power, step in itertools.product(range(-6, 6), steps))
    return [bound for bound in bounds if lowest <= bound <= highest]


def counter(name: str, text: str, values: Values) -> pb.Metric:
    return pb.Metric(name=name, help=text, type=pb.METRIC_TYPE_COUNTER, series=_series(values))


def gauge(name: str, text: str, values: Values) -> pb.Metric:
    return pb.Metric(name=name, help=text, type=pb.METRIC_TYPE_GAUGE, series=_series(values))


def _series(values: Values) -> list[pb.MetricSeries]:
    if not isinstance(values, tuple):
        return [pb.MetricSeries(value=values)]
    label, by_label = values
    return [pb.MetricSeries(labels={label: key}, value=value) for key, value in by_label.items()]


def write_metrics(sources: Iterable[Source]) -> bytes:
    """The text of a scrape, including this process's own `process_*` metrics."""
    return prometheus_client.generate_latest(_Collector(sources))


def metrics_are_off() -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, "There are no metrics: enable_metrics is false.")


@dataclass(frozen=True)
class _Collector:
    sources: Iterable[Source]

    def collect(self) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for labels, metrics in self.sources:
            for metric in metrics:
                if metric.name not in families:
                    name, kind = metric.name.removesuffix("_total"), _TYPES.get(metric.type)
                    families[metric.name] = Family(name, metric.help, kind or "unknown")
                for series in metric.series:
                    _add(families[metric.name], metric, series, {**labels, **series.labels})
        yield from families.values()
        yield from prometheus_client.PROCESS_COLLECTOR.collect()


def _add(
    family: Family, metric: pb.Metric, series: pb.MetricSeries, labels: dict[str, str]
) -> None:
    if metric.type != pb.METRIC_TYPE_HISTOGRAM:
        family.add_sample(metric.name, labels, series.value)
        return
    bounds = [*map(floatToGoString, metric.bucket_bounds), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(series.bucket_counts), strict=True):
        family.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{metric.name}_count", labels, sum(series.bucket_counts))
    family.add_sample(f"{metric.name}_sum", labels, series.value)
