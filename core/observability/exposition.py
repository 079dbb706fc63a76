"""Metrics in Prometheus's text format."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import prometheus_client
from grpc import StatusCode
from prometheus_client import metrics_core
from prometheus_client.utils import floatToGoString

from splitserve.v1 import metrics_pb2 as pb

from ..utils.errors import RequestError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Source = tuple[Mapping[str, str], Iterable[pb.Metric]]
"""Labels, and the metrics that get them."""

_TYPES = {
    pb.METRIC_TYPE_COUNTER: "counter",
    pb.METRIC_TYPE_GAUGE: "gauge",
    pb.METRIC_TYPE_HISTOGRAM: "histogram",
}


def write_metrics(sources: Iterable[Source]) -> bytes:
    """With this process's own `process_*`."""
    return prometheus_client.generate_latest(_Collector(sources))


def metrics_are_off() -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, "There are no metrics: enable_metrics is false.")


@dataclass(frozen=True)
class _Collector:
    sources: Iterable[Source]

    def collect(self) -> Iterator[metrics_core.Metric]:
        families: dict[str, metrics_core.Metric] = {}
        for labels, metrics in self.sources:
            for metric in metrics:
                if metric.name not in families:
                    families[metric.name] = _family_of(metric)
                for series in metric.series:
                    _add(families[metric.name], metric, series, {**labels, **series.labels})
        yield from families.values()
        yield from prometheus_client.PROCESS_COLLECTOR.collect()


def _family_of(metric: pb.Metric) -> metrics_core.Metric:
    kind = _TYPES.get(metric.type, "unknown")
    return metrics_core.Metric(metric.name.removesuffix("_total"), metric.help, kind)


def _add(
    family: metrics_core.Metric, metric: pb.Metric, series: pb.MetricSeries, labels: dict[str, str]
) -> None:
    if metric.type != pb.METRIC_TYPE_HISTOGRAM:
        family.add_sample(metric.name, labels, series.value)
        return
    bounds = [*map(floatToGoString, metric.bucket_bounds), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(series.bucket_counts), strict=True):
        family.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{metric.name}_count", labels, sum(series.bucket_counts))
    family.add_sample(f"{metric.name}_sum", labels, series.value)
