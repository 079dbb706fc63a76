"""Sending a workload: on a schedule (open loop), or from a number of clients (closed loop)."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import uvloop

from .load.limits import GOOD_SHARE, Slo
from .load.records import RequestFailed, RequestRecord, Run
from .load.workload import RequestSpec, Workload
from .targets.target import Send, Target

DEFAULT_TIMEOUT_S = 600.0

_WATCH_INTERVAL_S = 0.1

OnRecord = Callable[[RequestRecord], None]


def run_open_loop(
    target: Target,
    workload: Workload,
    *,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    give_up_on: Slo | None = None,
    skips_idle_time: bool = False,
    on_record: OnRecord = lambda record: None,
) -> Run:
    """Send each request at its time, however many are unanswered. See `Workload.at_rate`.

    With `give_up_on`, the run stops once too many have missed those limits for it to be good.
    With `skips_idle_time`, its clock jumps to the next request whenever none is unanswered,
    which changes no latency, and makes a low rate as quick to try as a high one.
    `on_record` is called as each request ends.
    """
    driver = _Driver(target, workload, timeout_s, give_up_on, on_record)

    async def dispatch(send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            for spec, body in driver.encoded:
                await driver.wait_until(spec.time_s, skips_idle_time)
                tasks.create_task(driver.request(send, spec, body, spec.time_s))

    return uvloop.run(driver.run(dispatch))


def run_closed_loop(
    target: Target,
    workload: Workload,
    concurrency: int,
    *,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    on_record: OnRecord = lambda record: None,
) -> Run:
    """Each of `concurrency` clients sends the next request when its last has ended."""
    driver = _Driver(target, workload, timeout_s, None, on_record)
    unsent = iter(driver.encoded)

    async def client(send: Send) -> None:
        for spec, body in unsent:
            await driver.request(send, spec, body, driver.clock())

    async def dispatch(send: Send) -> None:
        await asyncio.gather(*(client(send) for _ in range(min(concurrency, len(workload)))))

    return uvloop.run(driver.run(dispatch))


class _Driver:
    """Sends one run's requests, and keeps its clock and its records."""

    def __init__(
        self,
        target: Target,
        workload: Workload,
        timeout_s: float,
        give_up_on: Slo | None,
        on_record: OnRecord,
    ) -> None:
        seed, as_text = workload.content_seed, target.needs_text
        self.encoded = [
            (j, target.encode(j.prompt.render(seed, as_text), j.max_tokens, j.settings(seed)))
            for j in workload.requests
        ]
        self._target = target
        self._timeout_s = timeout_s
        self._limits = give_up_on
        self._on_record = on_record
        self._records: list[RequestRecord] = []
        self._running: dict[int, RequestRecord] = {}
        self._num_missed = 0  # of those that have ended
        self._start_s = 0.0

    def clock(self) -> float:
        return time.perf_counter() - self._start_s

    async def wait_until(self, time_s: float, skips_idle_time: bool) -> None:
        while (wait_s := time_s - self.clock()) > 0:
            # uvloop's timers can be 1 ms early.
            await asyncio.sleep(min(max(wait_s, 0.001), _WATCH_INTERVAL_S))
            if skips_idle_time and not self._running:
                self._start_s -= max(0, time_s - self.clock())

    async def run(self, dispatch: Callable[[Send], Awaitable[None]]) -> Run:
        async with self._target.connect() as send:
            self._start_s = time.perf_counter()
            sending = asyncio.ensure_future(dispatch(send))
            try:
                while not sending.done() and not self._cannot_meet_target():
                    await asyncio.wait([sending], timeout=_WATCH_INTERVAL_S)
                duration_s = self.clock()
            finally:
                sending.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await sending
        return Run(self._records, len(self.encoded), duration_s)

    async def request(self, send: Send, spec: RequestSpec, body: bytes, scheduled_s: float) -> None:
        record = RequestRecord(
            scheduled_s, spec.max_tokens, spec.prompt.num_tokens, sent_s=self.clock()
        )
        self._records.append(record)
        self._running[id(record)] = record
        try:
            async with asyncio.timeout(self._timeout_s):
                await send(body, record, self.clock)
            record.outcome = "completed"
        except RequestFailed as error:
            record.outcome, record.error = error.outcome, str(error)
        except TimeoutError:
            record.outcome, record.error = "timed_out", f"Not done after {self._timeout_s:g} s."
        finally:
            record.ended_s = self.clock()
            del self._running[id(record)]
        if self._limits and not self._limits.are_met_by(record):
            self._num_missed += 1
        self._on_record(record)

    def _cannot_meet_target(self) -> bool:
        if self._limits is None:
            return False
        now_s, num_planned = self.clock(), len(self.encoded)
        num_overdue = sum(self._limits.is_overdue(r, now_s) for r in self._running.values())
        return (num_planned - self._num_missed - num_overdue) / num_planned < GOOD_SHARE
