"""Everything that was measured, for programs. docs/benchmarking.md explains the keys."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from ..load.limits import Goodput, Slo
from ..load.records import RequestRecord
from ..plan import Findings, Result

FORMAT_VERSION = 1  # goes up when a key is removed or changes its meaning

Json = dict[str, Any]


def render_json(findings: Findings) -> str:
    plan, results = findings.plan, findings.results
    report = {
        "format_version": FORMAT_VERSION,
        "splitserve_version": version("splitserve"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "is_complete": findings.is_complete,
        "completed": sum(result.summary.completed for result in results),
        "failed": sum(result.summary.failed for result in results),
        "workload": {"source": plan.source, "num_requests": len(findings.workload)},
        "limits": plan.limits and asdict(plan.limits),
        "notes": findings.notes,
        "results": [_result(result, findings) for result in results],
    }
    return json.dumps(report, allow_nan=False) + "\n"


def _result(result: Result, findings: Findings) -> Json:
    workers = findings.workers.get(result.server, [])
    return {
        "server": result.server,
        "model": result.model,
        "workers": [{"id": worker["id"], "kernels": worker["kernels"]} for worker in workers],
        **asdict(result.load),
        **asdict(result.summary),
        "goodput": result.goodput and _goodput(result.goodput),
        "notes": result.notes,
        "requests": [_request(record, findings.plan.limits) for record in result.run.records],
    }


def _goodput(goodput: Goodput) -> Json:
    probes = [probe._asdict() for probe in goodput.probes]
    return {"rate": goodput.rate, "bad_rate": goodput.bad_rate, "probes": probes}


def _request(record: RequestRecord, limits: Slo | None) -> Json:
    fields = {name: getattr(record, name) for name in record.__slots__}
    fields["token_times_s"] = [round(time_s, 6) for time_s in record.token_times_s]
    return fields | {"met_limits": limits and limits.are_met_by(record)}
