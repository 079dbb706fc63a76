"""Metrics as protobuf messages, which a worker can send to a router, and as Prometheus text."""

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

import prometheus_client
from grpc import StatusCode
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
    """The text of a scrape, including this process's own `process_*` metrics.

    prometheus-client would sort and escape a worker's labels again for each of its samples.
    """
    families: dict[str, list[str]] = {}
    for labels, metrics in sources:
        shared = _pairs(labels)
        for metric in metrics:
            if (lines := families.get(name := metric.name)) is None:
                text = metric.help.replace("\\", r"\\").replace("\n", r"\n")
                kind = _TYPES.get(metric.type, "untyped")
                lines = families[name] = [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"]
            for series in metric.series:
                lines += _samples(metric, series, shared + _pairs(series.labels))
    text = "".join(itertools.chain.from_iterable(families.values()))
    return text.encode() + prometheus_client.generate_latest(prometheus_client.PROCESS_COLLECTOR)


def metrics_are_off() -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, "There are no metrics: enable_metrics is false.")


def _samples(metric: pb.Metric, series: pb.MetricSeries, pairs: list[str]) -> Iterator[str]:
    pairs.sort()
    name, labels = metric.name, f"{{{','.join(pairs)}}}" if pairs else ""
    if metric.type != pb.METRIC_TYPE_HISTOGRAM:
        yield f"{name}{labels} {_number(series.value)}\n"
        return
    cut, counts = bisect_left(pairs, "le="), series.bucket_counts[:]
    before, after = "".join(f"{p}," for p in pairs[:cut]), "".join(f",{p}" for p in pairs[cut:])
    bounds = map(_number, [*metric.bucket_bounds[:], math.inf])
    for bound, count in zip(bounds, itertools.accumulate(counts), strict=True):
        yield f'{name}_bucket{{{before}le="{bound}"{after}}} {_number(count)}\n'
    yield f"{name}_count{labels} {_number(sum(counts))}\n"
    yield f"{name}_sum{labels} {_number(series.value)}\n"


def _pairs(labels: Mapping[str, str]) -> list[str]:
    return [_pair(name, labels[name]) for name in labels]


@functools.lru_cache(1024)
def _pair(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'


_number = functools.lru_cache(1024)(floatToGoString)
