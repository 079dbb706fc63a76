"""What keeps a stream's second token from waiting: waits for pulls, and memory taken ahead."""

import asyncio
import contextlib
import ctypes
import mmap
from unittest import mock

import pytest
from engines import new_request
from fake_model import FakeEngine, expected_output, pulled_request

from splitserve.engine import thread as thread_module
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.kv_cache.prefault import Prefaulter
from splitserve.engine.thread import EngineThread
from splitserve.engine.types.kv_connector import KvConnector, LoadState
from splitserve.kernels.memory import allocate


def due_request(engine, start):
    state, source = pulled_request(engine, list(range(start, start + 11)), 5)
    source.is_late = False
    state.request.connector.is_due = lambda: (
        source.state is LoadState.RUNNING and not source.is_late
    )
    engine.add(state)
    return state, source


def streaming_engine():
    engine = FakeEngine()
    engine.add(new_request([7, 8, 9], 20))
    engine.run(2)
    return engine


@pytest.mark.parametrize("is_late", [False, True])
def test_a_step_waits_for_a_pull_only_while_that_is_due(is_late):
    engine = streaming_engine()
    state, source = due_request(engine, 100)
    assert [engine.step(), engine.step(), engine.scheduler.awaits_pull] == [False, False, True]
    if is_late:
        source.is_late = True
    else:
        source.write()
    assert (engine.step(), engine.scheduler.awaits_pull) == (True, False)
    assert engine.chunk_sizes()[-1] == ([1] if is_late else [1, 1])
    source.write()
    engine.run()
    assert engine.output_of(state) == expected_output(state.request.prompt, 5)
    engine.assert_clean()


def test_a_run_of_pulls_holds_up_a_step_only_once():
    engine = streaming_engine()
    _, first = due_request(engine, 100)
    assert not engine.step()
    due_request(engine, 200)
    first.write()
    assert engine.step()


@contextlib.asynccontextmanager
async def running(thread):
    task = asyncio.create_task(thread.run())
    async with asyncio.timeout(20):
        yield
    task.cancel()


@pytest.mark.parametrize("is_pulled", [True, False])
def test_a_context_server_pauses_until_its_lease_is_pulled_or_time_is_up(is_pulled, monkeypatch):
    monkeypatch.setattr(thread_module, "_MOST_FOR_PULLS", 1e9 if is_pulled else 1)
    engine = FakeEngine("max_num_tokens=8")
    thread, outputs = EngineThread(engine), asyncio.Queue()
    thread.lender = mock.Mock()

    async def hand_off():
        for start in (100, 200):
            prompt = list(range(start, start + 8))
            state = new_request(prompt, 5, connector=KvConnector(hands_off=True))
            thread.submit(state, outputs.put_nowait)
        async with running(thread):
            first = await outputs.get()
            if is_pulled:
                assert await thread.ask(lambda: engine.scheduler.totals.num_steps) == 1
                thread.end_lease(first.leased_blocks, 0)
            assert (await outputs.get()).leased_blocks

    asyncio.run(hand_off())


def test_spare_work_is_done_while_the_engine_is_idle_but_not_paused_nor_beside_a_busy_worker():
    thread, pieces = EngineThread(FakeEngine()), [1, 2, 3]
    thread.spare_work = lambda: bool(pieces and pieces.pop())

    async def idle():
        thread.set_paused(True)
        async with running(thread):
            await asyncio.sleep(5 * thread_module._IDLE_AFTER_S)
            assert len(pieces) == 3
            thread.lender = mock.Mock(are_all_idle=lambda: False)
            thread.set_paused(False)
            await asyncio.sleep(5 * thread_module._IDLE_AFTER_S)
            assert len(pieces) == 3
            thread.lender.are_all_idle = lambda: True
            while pieces:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    asyncio.run(idle())


@pytest.mark.platform("linux")
def test_a_pool_is_taken_ahead_as_far_as_it_has_been_used_and_no_byte_changes():
    pool, memory = BlockPool(20), allocate(20 << 20).view(20, -1)
    prefaulter = Prefaulter([pool], [memory])

    def resident_blocks():
        while prefaulter.take_piece():
            pass
        pages = ctypes.create_string_buffer(memory.nbytes // mmap.PAGESIZE)
        span = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
        assert ctypes.CDLL(None).mincore(*span, pages) == 0
        return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE >> 20

    assert resident_blocks() == 0
    memory[blocks := [pool.allocate() for _ in range(3)]] = 7
    assert resident_blocks() == 6
    assert (memory[:3] == 7).all() and not memory[3:6].any()
    pool.release(blocks)
    for _ in range(12):
        memory[pool.allocate()] = 1
    assert resident_blocks() == 20
