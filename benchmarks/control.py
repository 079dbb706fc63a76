"""What the control calls cost the default fleet: memory given back, and how long streams stand.

Exits with 1 if a target is missed.
"""

import functools
import itertools
import json
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from footprint import call, exercise, fleet, pool_bytes
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.models.config.checkpoint import find_checkpoint

NUM_ROUNDS = 3
REQUEST = {"prompt": list(range(100)), "temperature": 0, "ignore_eos": True}


def admin(url: str, name: str, body: Any = None) -> float:
    """Returns how long it took."""
    data, start = body if isinstance(body, bytes) else json.dumps(body or {}).encode(), time.time()
    try:
        urllib.request.urlopen(f"{url}/admin/{name}", data).close()
    except urllib.error.HTTPError as error:
        sys.exit(f"{name} failed: {error.read().decode()}")
    return time.time() - start


def beside_a_stream(url: str, work: Callable[[], float]) -> tuple[float, float]:
    """How long the work took, and the longest gap in a stream meanwhile."""
    body = json.dumps(REQUEST | {"max_tokens": 4000, "stream": True}).encode()
    with (
        urllib.request.urlopen(f"{url}/v1/completions", body) as lines,
        ThreadPoolExecutor() as pool,
    ):
        times = [time.time() for _ in itertools.islice(lines, 20)][-1:]
        duration, num_after = pool.submit(work), 0
        while num_after < 20 and next(lines):
            times.append(time.time())
            num_after += duration.done()
    return duration.result(), max(b - a for a, b in itertools.pairwise(times))


def main() -> int:
    (path,) = find_checkpoint(DEFAULT_MODEL).weight_files()
    data, targets = path.read_bytes(), Targets()
    # With `keep`, since the default would wait for the stream to end.
    updates = {
        "disk": ("", {"model_path": DEFAULT_MODEL, "mode": "keep"}),
        "tensor": ("?mode=keep", data),
    }
    print(f"{DEFAULT_MODEL} on {describe_machine()}")
    with fleet() as (_, url):
        exercise(url)
        workers = sum(call(f"{url}/cluster_info")["current_workers"].values(), [])  # noqa: RUF017
        held = [len(data) + pool_bytes(worker) for worker in workers]

        def resident() -> list[int]:
            return [psutil.Process(worker["pid"]).memory_info().rss for worker in workers]

        def answer() -> Any:
            return call(f"{url}/v1/completions", REQUEST | {"logprobs": 1})["choices"]

        expected, awake = answer(), resident()
        release_s, asleep = admin(url, "release_memory"), resident()
        resume_s = admin(url, "resume_memory")
        print(f"release_memory: {release_s:.2f} s. resume_memory: {resume_s:.2f} s.")
        for source, (query, body) in updates.items():
            work = functools.partial(admin, url, f"update_weights_from_{source}{query}", body)
            rounds = [beside_a_stream(url, work) for _ in range(NUM_ROUNDS)]
            call_s, gap_s = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"update_weights_from_{source}: {call_s:.2f} s. A stream stood for {gap_s:.2f} s."
            )
        grown_bytes = max(after - before for before, after in zip(awake, resident(), strict=True))
        print(f"After all of that, a worker has at most {grown_bytes / 1e6:.0f} MB more.")
        if answer() != expected:
            sys.exit("The answer has changed.")

    shares = [(high - low) / size for high, low, size in zip(awake, asleep, held, strict=True)]
    targets.at_least("Memory given back, of weights + pool", 100 * min(shares), 90, "%")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
