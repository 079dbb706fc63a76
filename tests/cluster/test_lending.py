"""Idle cores are lent and taken back, and nothing that a borrower does can keep one."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from fleets import cores_by_thread, wait_until
from hypothesis import given
from hypothesis import strategies as st

from splitserve.cluster import lending
from splitserve.cluster.lending import CoreLender, deal_cores, share_core_table
from splitserve.cluster.local import Placement
from splitserve.core.config.loading import load_settings
from splitserve.kernels.selection import select_kernels

pytestmark = pytest.mark.unit


def placements(*all_sets):
    return [Placement("mixed", load_settings(sets=sets).workers["mixed"], {}) for sets in all_sets]


def lenders(*cores):
    workers = share_core_table(placements(*([f"pinned_cores={own}"] for own in cores)))
    return [CoreLender(*json.loads(worker.environment[lending.VARIABLE])) for worker in workers]


def borrowed_by(lender):
    return [core for core, user in lender.borrowable().items() if user.value == lender.index]


def test_a_worker_sees_how_long_the_others_have_computed(monkeypatch):
    small, large = lenders([0], [1, 2, 3])
    monkeypatch.setattr(lending, "time", clock := SimpleNamespace())
    for now_ms, is_busy in ((100, True), (300, True), (500, False), (900, True)):
        clock.monotonic_ns = lambda now_ms=now_ms: now_ms * 10**6
        large.set_busy(is_busy)
        assert small.are_all_idle() != is_busy
    assert (small.others_busy_s(), large.others_busy_s()) == (pytest.approx(0.4 * 3 / 4), 0)


@given(owners=st.lists(st.integers(0, 5), min_size=1), busy=st.sets(st.integers(0, 5), min_size=1))
def test_the_busy_keep_their_cores_and_share_the_rest_evenly(owners, busy):
    users = deal_cores(owners, sorted(busy))
    assert all(user == owner for user, owner in zip(users, owners, strict=True) if owner in busy)
    gains = [users.count(worker) - owners.count(worker) for worker in busy]
    assert sum(gains) == sum(owner not in busy for owner in owners)
    assert max(gains) - min(gains) <= 1


def test_a_core_changes_hands_as_soon_as_its_owner_starts_or_stops():
    context, generation = lenders([4, 5], [6])
    generation.set_busy(True)
    assert borrowed_by(generation) == [4, 5]
    with context.busy():
        assert borrowed_by(generation) == borrowed_by(context) == []
        generation.set_busy(False)
        assert borrowed_by(context) == [6]
    assert borrowed_by(context) == []


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_a_worker_that_stops_in_a_step_holds_nothing(monkeypatch, number):
    stopping, other, _ = lenders([0], [1], [2, 3])
    monkeypatch.setattr(lending, "_TRUSTED_NS", 0)
    with subprocess.Popen(["sleep", "60"]) as process:
        stopping._table.pids[0] = process.pid
        stopping.set_busy(True)
        other.set_busy(True)
        assert borrowed_by(other) == [3]  # a long step alone is no sign of death
        process.send_signal(number)
        wait_until(lambda: psutil.Process(process.pid).status() in ("stopped", "zombie"))
        other.set_busy(True)
        process.kill()
    assert borrowed_by(other) == [0, 2, 3]


@pytest.mark.parametrize(
    "second",
    [
        [],
        ["pinned_cores=[0]"],
        ["pinned_cores=[1]", "lend_cores=false"],
        ["pinned_cores=[1, 2]", "tensor_parallel_size=2"],
    ],
)
def test_only_single_ranks_with_cores_of_their_own_lend(second):
    workers = share_core_table(placements(["pinned_cores=[0]"], second))
    assert [lending.VARIABLE in worker.environment for worker in workers] == [False, False]


def test_a_thread_on_a_borrowed_core_works_only_while_it_is_lent_and_changes_no_bit():
    kernels, user = select_kernels("auto", 1), ctypes.c_int64(0)
    layer, x = kernels.pack(torch.randn(2048, 1024)), torch.randn(200, 1024)
    expected, core = kernels.linear(x, layer), max(os.sched_getaffinity(0))
    before = cores_by_thread(os.getpid())

    def others_cpu_s():
        start_s = time.process_time() - time.thread_time()
        for _ in range(5):
            assert torch.equal(kernels.linear(x, layer), expected)
        return time.process_time() - time.thread_time() - start_s

    kernels.borrow_cores(1, {core: user}, worker=1)
    try:
        wait_until(lambda: others_cpu_s() < 0.001)
        user.value = 1
        wait_until(lambda: others_cpu_s() > 0.003)
        user.value = 0
        wait_until(lambda: others_cpu_s() < 0.001)
    finally:
        select_kernels("auto", 1)
        for thread_id in cores_by_thread(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread_id, before.get(thread_id, os.sched_getaffinity(0)))
