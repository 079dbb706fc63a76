"""A real engine thread, whose step is held up in one way or another."""

import asyncio
import threading

import pytest
from engines import new_request
from fake_model import FakeEngine

from splitserve.core.utils.errors import SetupError
from splitserve.engine.thread import EngineThread
from splitserve.v1.worker_pb2 import WORKER_STATE_READY, WORKER_STATE_STALLED
from splitserve.worker.state import health as health_module
from splitserve.worker.state.health import Health


def compute(is_over):
    while not is_over.is_set():
        pass


def sleep(is_over):
    is_over.wait()


async def watch(stage, delay, num_beats):
    """The state at each beat, and then the first once the step has ended."""
    engine, is_over = FakeEngine(), threading.Event()
    run_stage = getattr(engine.runner, stage)
    setattr(engine.runner, stage, lambda *arguments: delay(is_over) or run_stage(*arguments))
    thread, health = EngineThread(engine), Health(engine.heartbeat, 4 * health_module._TICK_S)
    states, outputs = asyncio.Queue(), asyncio.Queue()
    health.watchers.add(lambda: states.put_nowait(health.state))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each.run()) for each in (thread, health)]
        thread.submit(new_request([1, 2], 1), outputs.put_nowait)
        try:
            seen = [await states.get() for _ in range(num_beats)]
        finally:
            is_over.set()
        await outputs.get()
        seen += [await states.get() for _ in range(states.qsize() + 1)][-1:]
        for task in tasks:
            task.cancel()
    return seen


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(health_module, "_TICK_S", 0.03)


def test_a_long_forward_pass_is_no_freeze():
    assert set(asyncio.run(watch("forward", compute, 20))) == {WORKER_STATE_READY}


@pytest.mark.parametrize(("stage", "delay"), [("forward", sleep), ("sample", compute)])
def test_a_deadlock_or_an_endless_loop_is_one_until_it_ends(stage, delay):
    states = asyncio.run(watch(stage, delay, 20))
    assert states[-2:] == [WORKER_STATE_STALLED, WORKER_STATE_READY]


def test_a_worker_that_stays_stuck_exits():
    with pytest.raises(ExceptionGroup) as caught:
        asyncio.run(watch("forward", sleep, 100))
    assert caught.group_contains(SetupError, match="no progress")
