"""What is timed on one server in one turn. A chunk of a stream may carry several tokens."""

import asyncio
import itertools
import statistics
import time

import uvloop

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.records import RequestFailed, RequestRecord, percentile
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import RequestSpec, Workload
from splitserve.loadtest.targets.http_target import HttpTarget

from .contenders import Server, run_clients, settle
from .sizes import LONG_PROMPT, NUM_CLIENTS

NUM_STREAMS = 4


def decode_rate(record: RequestRecord) -> float:
    """Tokens a second after the first chunk, so a hand-off counts and the prefill does not."""
    times_s = record.token_times_s
    return (record.num_output_tokens - times_s.count(times_s[0])) / (times_s[-1] - times_s[0])


def first_gap_ratio(record: RequestRecord) -> float:
    """The gap between the first two chunks, over the median gap between later ones."""
    first_s, *later_s = record.chunk_gaps_s
    return first_s / statistics.median(later_s)


def gaps_during(records: list[RequestRecord], start_s: float, end_s: float) -> list[float]:
    pairs = (pair for record in records for pair in itertools.pairwise(record.token_times_s))
    return sorted(b - a for a, b in pairs if b > max(a, start_s) and a < end_s)


def one_stream(server: Server, questions: Workload) -> float:
    """The first question that the model answers at some length. The others are spares."""
    for spec in questions.requests:
        (record,) = run_clients(server.natural, Workload((spec,)), may_end_early=True).records
        if record.num_output_tokens >= spec.max_tokens // 2 and record.chunk_gaps_s:
            return decode_rate(record)
    raise SetupError(f"All of {len(questions)} answers were too short to be timed.")


def prefill(server: Server, prompt: Workload) -> float:
    return LONG_PROMPT / run_clients(server.target, prompt).records[0].ttft_s


def many_clients(server: Server, workload: Workload) -> float:
    return summarize(run_clients(server.target, workload, NUM_CLIENTS)).output_tokens_per_s


def hand_off_gap(server: Server, question: Workload) -> float:
    (record,) = run_clients(server.target, question).records
    if len(record.chunk_gaps_s) < 2:
        raise SetupError("An answer came in fewer than three chunks, so it has no later gaps.")
    return first_gap_ratio(record)


def gap_beside_prompts(server: Server, workload: Workload) -> float:
    """The p99 gap in ms of the first requests' streams, while the rest are sent one by one."""
    try:
        gaps_s = uvloop.run(_disturb(server.target, workload))
    except RequestFailed as error:
        raise SetupError(f"A request beside the streams failed: {error}") from None
    settle(server)
    return 1000 * percentile(gaps_s, 99)


async def _disturb(target: HttpTarget, workload: Workload) -> list[float]:
    def body(spec: RequestSpec) -> bytes:
        return target.encode(spec.prompt.render(0, as_text=False), spec.max_tokens, None)

    async def until_all_have_a_chunk_after(time_s: float) -> None:
        while not all(r.token_times_s and r.token_times_s[-1] > time_s for r in records):
            ended, _ = await asyncio.wait(streams, timeout=0.02)
            for stream in ended:
                stream.result()
                raise SetupError("A stream ended before the long prompts did.")

    clock, specs = time.perf_counter, workload.requests
    records = [RequestRecord(0, spec.max_tokens) for spec in specs[:NUM_STREAMS]]
    async with target.connect() as send:
        streams = [
            asyncio.ensure_future(send(body(spec), record, clock))
            for spec, record in zip(specs, records, strict=False)
        ]
        try:
            for _ in range(3):  # past their own prefill and hand-off
                await until_all_have_a_chunk_after(clock())
            start_s = clock()
            for spec in specs[NUM_STREAMS:]:
                await send(body(spec), RequestRecord(0, spec.max_tokens), clock)
            await until_all_have_a_chunk_after(end_s := clock())
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.wait(streams)
    return gaps_during(records, start_s, end_s)
