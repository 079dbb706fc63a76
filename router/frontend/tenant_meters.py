"""What each tenant has used. A caller sees the series of those that it may see."""

from collections import Counter
from collections.abc import Iterable, Mapping

from splitserve.v1.metrics_pb2 import METRIC_TYPE_COUNTER, METRIC_TYPE_GAUGE, Metric, MetricType

from ...core.observability.records import RequestRecord
from ...core.tenancy.tenants import is_visible
from ..dispatch.routed_request import RoutedRequest

_Counts = Mapping[tuple[str, str], int]
"""By a tenant's name, and the value of one more label."""


class TenantMeters:
    def __init__(self) -> None:
        self._requests = Counter[tuple[str, str]]()
        self._tokens = Counter[tuple[str, str]]()

    def add(self, record: RequestRecord) -> None:
        """An `Observer`."""
        if name := record.request.tenant.name:
            self._requests[name, record.outcome] += 1
            self._tokens[name, "prompt"] += len(record.request.input_token_ids)
            self._tokens[name, "cached"] += record.cached_tokens
            self._tokens[name, "output"] += record.num_output_tokens

    def collect(self, routed_requests: Iterable[RoutedRequest], refusals: _Counts) -> list[Metric]:
        states = Counter(
            (each.request.tenant.name, "dispatched" if each.worker else "queued")
            for each in routed_requests
        )
        metrics = [
            _metric("requests_total", "Its requests that have ended.", "outcome", self._requests),
            _metric("tokens_total", "The tokens of those.", "kind", self._tokens),
            _metric("refusals_total", "Its calls that were turned away.", "reason", refusals),
            _metric("open_requests", "Those under way.", "state", states, METRIC_TYPE_GAUGE),
        ]
        return [metric for metric in metrics if metric.series]


def _metric(
    name: str, text: str, label: str, counts: _Counts, kind: MetricType = METRIC_TYPE_COUNTER
) -> Metric:
    metric = Metric(name=f"splitserve_tenant_{name}", help=text, type=kind)
    for (tenant, value), count in counts.items():
        if tenant and is_visible(tenant):
            metric.series.add(labels={"tenant": tenant, label: value}, value=count)
    return metric
