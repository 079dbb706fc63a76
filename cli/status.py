"""`splitserve status`."""

import json

from rich.console import Console
from rich.table import Table

from .http_client import call_router

_BLOCK_STATES = ("in_use", "leased", "cached", "free")


def show_status(url: str) -> bool:
    with call_router(url, "/cluster_info") as response:
        info = json.load(response)
    table = Table("worker", "address", "state", "kernels", box=None, pad_edge=False)
    for name in ("running", "waiting", *_BLOCK_STATES):
        table.add_column(name.replace("_", " "), justify="right")
    problems = []
    for fleet, workers in info["current_workers"].items():
        for worker in workers:
            name = worker["id"] or fleet.removesuffix("_servers")
            counts = [worker["num_running"], worker["num_waiting"]]
            counts += [worker["blocks"][state] for state in _BLOCK_STATES]
            words = [name, worker["address"], worker["state"], worker["kernels"] or ""]
            table.add_row(*words, *map(str, counts))
            if worker["problem"]:
                problems.append(f"{name} at {worker['address']} is down: {worker['problem']}.")
    console = Console(markup=False, highlight=False, width=max(Console().width, 120))
    console.print(table)
    for line in (
        *problems,
        "The fleet is ready." if info["is_ready"] else "The fleet is not ready.",
    ):
        console.print(line, soft_wrap=True)
    return info["is_ready"]
