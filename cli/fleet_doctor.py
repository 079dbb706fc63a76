"""`splitserve doctor --url`."""

import json
from typing import Any

from .common.hints import advice_for_staging, mend_for_failure, mend_for_slow
from .common.http_client import call_router


def run_fleet_doctor(url: str) -> bool:
    """Returns whether every pair can pull."""
    with call_router(url, "/admin/check_pulls", {}) as response:
        report = json.load(response)
    pairs = report["pairs"]
    names = [f"{_name(pair['owner'])} -> {_name(pair['reader'])}" for pair in pairs]
    width, given = max(map(len, names), default=0), set[str]()
    for name, pair in zip(names, pairs, strict=True):
        if pair["problem"]:
            print(f"{name:<{width}}  FAILED  {pair['problem']}")
            advice = mend_for_failure(pair["problem"])
        else:
            print(f"{name:<{width}}  {pair['transport']:<6}  {_speed(pair)}")
            reason = pair["reason"]
            advice = reason and f"Not one-sided, because {reason}. {mend_for_slow(reason)}"
            if staging := pair["host_staging"]:
                advice = advice_for_staging(staging["cause"], staging["mend"], reason or "")
        if advice:
            print(f"  -> {'As above.' if advice in given else advice}")
            given.add(advice)
    if not pairs:
        print("No two workers of this fleet can hand a request from one to the other.")
    return report["ok"]


def _name(worker: dict[str, Any]) -> str:
    return worker["id"] or worker["address"]


def _speed(pair: dict[str, Any]) -> str:
    size_bytes, duration_s = pair["size_bytes"], pair["duration_s"]
    if not size_bytes or duration_s <= 0:
        return "not measured, since the reader had the KV already"
    return f"{size_bytes / 1e6:.1f} MB at {size_bytes / duration_s / 1e9:.2f} GB/s"
