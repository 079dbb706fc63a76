"""What sampling features cost: 32 streams through HTTP, against greedy ones in the same run.

The variants take turns on one fleet. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from typing import Any

import aiohttp
import uvloop
from peers.rows import median_ratio
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.loadtest.fleet import start_fleet

NUM_STREAMS = 32
OUTPUT_LENGTH = 64

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["founder", "engineer", "designer"]},
        "skills": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "skills"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # so it outlasts the output
GREEDY = "Greedy"
VARIANTS: dict[str, dict[str, Any]] = {
    GREEDY: {"temperature": 0, "ignore_eos": True},
    "Top-p, penalties and 5 log-probs": {
        "temperature": 0.8,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.2,
        "logprobs": 5,
        "ignore_eos": True,
    },
    "A JSON schema": {
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
}


async def tokens_per_s(url: str, options: dict[str, Any]) -> float:
    """Prompts are short, so that prefill hides little. The client parses every event."""

    async def stream(session: aiohttp.ClientSession, index: int) -> None:
        body = {"prompt": f"Team {index}, in JSON:", "max_tokens": OUTPUT_LENGTH, "seed": index}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | options
        async with session.post(f"{url}/v1/completions", json=body) as response:
            events = [json.loads(x[6:]) async for x in response.content if x.startswith(b"data: {")]
        assert events[-1]["usage"]["completion_tokens"] == OUTPUT_LENGTH, events[-1]

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        await asyncio.gather(*(stream(session, index) for index in range(NUM_STREAMS)))
        return NUM_STREAMS * OUTPUT_LENGTH / (time.perf_counter() - start)


def measure(fleet_name: str, model: str, num_rounds: int, targets: Targets) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    with start_fleet(fleet_name, model, ["speculative_config=null"]) as fleet:
        uvloop.run(tokens_per_s(fleet.url, VARIANTS[GREEDY]))  # warm-up
        for index in range(num_rounds):
            for name in reversed(VARIANTS) if index % 2 else VARIANTS:
                speeds[name].append(uvloop.run(tokens_per_s(fleet.url, VARIANTS[name])))
    for name, own in speeds.items():
        print(f"{fleet_name}, {name}: {statistics.median(own):.0f} tokens/s")
        if name != GREEDY:
            share = 100 * median_ratio(own, speeds[GREEDY])
            targets.at_least(f"{name}, {fleet_name}", share, 90, "% of greedy")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*", default=["1P1D", "1M"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    print(f"{NUM_STREAMS} streams of {OUTPUT_LENGTH} tokens on {describe_machine()}")
    targets = Targets()
    for name in options.fleets:
        measure(name, options.model, options.rounds, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
