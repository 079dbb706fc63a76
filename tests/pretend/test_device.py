"""A fault of each kind is planted, and the pretend device finds it. Its fixed twin passes."""

import asyncio
import contextlib
import threading

import pytest
import torch
import triton
import triton.language as tl
from fleets import wait_until
from pretend_cuda.card import Fault
from pretend_cuda.install import pretend_cuda
from pretend_cuda.memory import CONTEXT_BYTES

GIB = 1 << 30


@triton.jit
def _copy(source, destination, first, count):
    at = first + tl.arange(0, 32)
    tl.store(destination + at, tl.load(source + at, at < first + count), at < first + count)


def copy(source, destination, first=0, count=16):
    _copy[(1,)](source, destination, first, count)


def ones(size=64):
    return torch.ones(size, device="cuda")


@contextlib.contextmanager
def finds(card, words):
    with pytest.raises(Fault, match=words):
        yield
    card.faults.clear()


def captured(function, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
        out = function()
    return graph, out


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_results_lie_where_their_inputs_do(card, mode):
    with mode():
        x = ones()
        results = [x + 1, x[3:], x.new_zeros(2), x.to(torch.int8), torch.zeros_like(x), x.sort()[1]]
        results += [torch.nn.functional.rms_norm(x, [64]), torch.tensor([1], device=x.device)]
        assert {(y.device, y.is_cuda, y.is_cpu) for y in results} == {(x.device, True, False)}
        on_host = [x.cpu(), torch.ones(2), torch.empty_like(x, device="cpu", pin_memory=True)]
        assert [(y.is_cpu, y.is_pinned()) for y in on_host] == [(True, False)] * 2 + [(True, True)]


def test_a_new_thread_sees_the_device(card):
    x, seen = ones(), []
    (thread := threading.Thread(target=lambda: seen.append((x + x).is_cuda))).start()
    thread.join()
    assert seen == [True]


def test_host_and_device_mix_only_in_copies_scalars_and_indices(card):
    x = ones()
    assert (x * torch.tensor(2.0))[torch.tensor([1])].copy_(torch.ones(1)).tolist() == [1]
    with finds(card, "add mixes"):
        x + torch.ones(64)
    with finds(card, "index mixes"):
        torch.ones(2)[x.long()]
    with finds(card, "numpy cannot"):
        x.numpy()


def test_a_kernel_takes_pinned_memory_but_not_pageable(card):
    copy(torch.ones(64).pin_memory(), ones())
    with finds(card, "_copy is given pageable"):
        copy(torch.ones(64), ones())


def test_a_kernel_stays_inside_its_arguments(card):
    copy(ones(16), ones())
    with finds(card, "reads outside"):
        copy(ones(16), ones(), count=32)


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x.all()),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "a list of indices": lambda x: x[[1, 2]],
    "a copy to the host": lambda x: x.cpu(),
    "a blocking copy": lambda x: x.copy_(torch.ones(64).pin_memory()),
    "a pageable copy": lambda x: x.copy_(torch.ones(64), non_blocking=True),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
    "the device": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_counted_and_refused_in_a_capture_or_on_the_event_loop(card, wait):
    async def on_loop():
        wait(x)

    x = ones()
    x.copy_(torch.ones(64).pin_memory(), non_blocking=True)[x.long()]
    assert card.counts["waits"] == 0
    wait(x)
    assert card.counts["waits"] == 1
    with finds(card, "inside a capture"):
        captured(lambda: wait(x))
    with finds(card, "on the event loop"):
        asyncio.run(on_loop())


def test_a_capture_runs_nothing_and_a_replay_has_its_scalars_frozen(card):
    def step():
        x.add_(1)
        copy(2 * x, out := torch.zeros_like(x), count=lengths[0])
        return out

    x, lengths = ones(), [2]
    graph, out = captured(step)
    assert x[0].item() == 1
    assert out.isnan().all()
    lengths[0] = 3
    for expected in (4, 6):
        graph.replay()
        assert out[:3].tolist() == [expected, expected, 0]


def test_a_replay_overwrites_the_results_of_graphs_in_its_pool(card):
    x = ones()
    first, out = captured(lambda: x + 1)
    second, _ = captured(lambda: x + 2, first.pool())
    first.replay()
    assert out[0].item() == 2
    second.replay()
    assert out.isnan().all()


@pytest.mark.parametrize("spoil", [list.clear, lambda held: held[0].untyped_storage().resize_(512)])
def test_a_replay_needs_its_inputs_where_they_were(card, spoil):
    held = [ones()]
    graph, _ = captured(lambda: held[0] + 1)
    graph.replay()
    spoil(held)
    with finds(card, "freed or resized"):
        graph.replay()


ORDERS = {
    "an event": lambda side: side.wait_event(torch.cuda.default_stream().record_event()),
    "the host": lambda side: torch.cuda.default_stream().synchronize(),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_two_streams_need_a_wait_between_them_if_one_writes_what_the_other_touches(card, order):
    source, pool, side = ones(), ones(), torch.cuda.Stream()
    torch.cuda.synchronize()
    copy(source, pool, first=16)
    with torch.cuda.stream(side):
        copy(source, pool, first=32)  # another block
        pool[:16].zero_()
        with finds(card, "No wait orders sum on stream .* after _copy on the default stream"):
            pool[16:32].sum()
        with finds(card, "No wait orders zero_"):
            source[16:32].zero_()
        order(side)
        assert pool[16:32].sum().item() == 16


def test_the_host_waits_before_it_reads_what_a_stream_writes(card):
    pinned = torch.empty(64, pin_memory=True).copy_(ones(), non_blocking=True)
    with finds(card, "No wait orders tolist on the host"):
        pinned.tolist()
    torch.cuda.current_stream().record_event().synchronize()
    assert pinned.tolist() == [1] * 64


def test_memory_is_not_freed_while_another_stream_uses_it(card):
    x = ones()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.zero_()
    del x
    assert card.faults.pop().startswith("Memory is freed under zero_")


def test_a_held_stream_blocks_only_those_that_wait_for_it(card):
    with (side := torch.cuda.Stream()).held():
        with torch.cuda.stream(side):
            x = ones()
        assert ones().sum().item() == 64
        (thread := threading.Thread(target=torch.cuda.synchronize)).start()
        wait_until(lambda: side.num_waiters)
    thread.join()
    assert x.sum().item() == 64


def test_freed_bytes_stay_reserved_for_their_stream_until_the_cache_is_emptied():
    def use(num_gib):
        torch.empty(num_gib * GIB, dtype=torch.uint8, device="cuda")

    with pretend_cuda(80 * GIB + CONTEXT_BYTES, has_data=False):
        use(50)
        use(60)
        assert torch.cuda.mem_get_info()[0] == 20 * GIB
        with torch.cuda.stream(torch.cuda.Stream()):
            use(20)
            with pytest.raises(torch.OutOfMemoryError):
                use(21)
        graph, _ = captured(lambda: use(30))
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == 50 * GIB
        del graph
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == 80 * GIB


def test_a_fault_that_the_code_swallows_still_fails_the_test():
    swallowing = contextlib.suppress(Exception)
    with pytest.raises(AssertionError, match="numpy cannot"), pretend_cuda(), swallowing:
        ones().numpy()
