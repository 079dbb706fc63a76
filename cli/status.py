"""`splitserve status`."""

import json
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from .common.http_client import call_router
from .fleet_doctor import STAGED

_BLOCK_STATES = ("in_use", "leased", "cached", "free")
_SLOW, _RECOMPUTES = "Slow path:", "Recomputes:"


def show_status(url: str) -> bool:
    with call_router(url, "/cluster_info") as response:
        info = json.load(response)
    table = Table("worker", "role", "address", "state", "kernels", box=None, pad_edge=False)
    for name in ("running", "waiting", *_BLOCK_STATES):
        table.add_column(name.replace("_", " "), justify="right")
    problems = list(info["listing_problems"])
    ids = {worker["id"] for workers in info["current_workers"].values() for worker in workers}
    for fleet, workers in info["current_workers"].items():
        for worker in workers:
            role = fleet.removesuffix("_servers")
            name = worker["id"] or role
            counts = [worker["num_running"], worker["num_waiting"]]
            counts += [worker["blocks"][state] for state in _BLOCK_STATES]
            words = [name, f"{role}, lent" if worker["is_lent"] else role, worker["address"]]
            words += [worker["state"], worker["kernels"] or ""]
            table.add_row(*words, *map(str, counts))
            if worker["problem"]:
                problems.append(f"{name} at {worker['address']} is down: {worker['problem']}.")
            problems += (*_slow_paths(worker, ids), *_recomputes(worker), *_tier_problems(worker))
    problems += map(_host_staging, info["host_staging"])
    if any(line.startswith((_SLOW, _RECOMPUTES, STAGED)) for line in problems):
        problems.append(
            f"`splitserve doctor --url {url}` times each pair, and says what to change."
        )
    console = Console(markup=False, highlight=False, width=max(Console().width, 120))
    console.print(table)
    for line in (*problems, f"The fleet is {'ready' if info['is_ready'] else 'not ready'}."):
        console.print(line, soft_wrap=True)
    return info["is_ready"]


def _slow_paths(worker: dict[str, Any], fleet_ids: set[str]) -> Iterator[str]:
    """Yields a line for each cause of a slow path, with the sources that are still in the fleet."""
    sources: dict[tuple[str, str], list[str]] = {}
    for path in worker["kv_paths"]:
        if path["reason"] and path["owner"] in fleet_ids:
            sources.setdefault((path["transport"], path["reason"]), []).append(path["owner"])
    for (transport, reason), names in sources.items():
        route = f"{worker['id']} pulls from {', '.join(sorted(names))} over {transport}"
        yield f"{_SLOW} {route}, because {reason}."


def _host_staging(group: dict[str, Any]) -> str:
    sources: dict[str, list[str]] = {}
    for pair in group["pairs"]:
        sources.setdefault(pair["reader"], []).append(pair["owner"])
    routes = (
        f"{destination} pulls from {', '.join(sorted(own))}" for destination, own in sources.items()
    )
    return f"{STAGED}: {'; '.join(routes)}, because {group['cause']}. {group['mend']}"


def _recomputes(worker: dict[str, Any]) -> Iterator[str]:
    if count := worker["num_recomputes"]:
        prompts = "1 prompt" if count == 1 else f"{count} prompts"
        yield f"{_RECOMPUTES} {worker['id']} has computed {prompts} that it failed to pull."
        for path in worker["kv_paths"]:
            if count := path["num_failed_pulls"]:
                yield f"  {count} from {path['owner']}. The latest: {path['last_failure']}."


def _tier_problems(worker: dict[str, Any]) -> Iterator[str]:
    for kind in ("host", "disk"):
        if (tier := worker[f"{kind}_cache"]) and tier["problem"]:
            problem = tier["problem"].removesuffix(".")
            yield f"The {kind} cache of {worker['id']} has a problem: {problem}."
