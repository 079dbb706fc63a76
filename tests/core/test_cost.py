"""What a reply may cost, and how the open ones share their budget."""

import asyncio
import contextlib
import gc
import weakref
from collections import Counter
from types import SimpleNamespace

import grpc
import pytest

from splitserve.core.config.limits import Limits
from splitserve.core.protocol.cost import estimate_cost
from splitserve.core.protocol.results import (
    MAX_RESULT_BYTES,
    ResultCollector,
    join_results,
    join_sequences,
)
from splitserve.core.serving.backend import run_list, start
from splitserve.core.serving.embedding import embed
from splitserve.core.serving.inflight_limiter import InflightLimiter
from splitserve.core.serving.output_queue import OutputBacklog, OutputQueue
from splitserve.core.serving.reply_budget import current_reply
from splitserve.core.serving.request_context import RequestContext, RequestContexts
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.core.utils.errors import RequestError
from splitserve.core.utils.heap import MemoryReclaimer
from splitserve.core.utils.tensors import to_tensor
from splitserve.v1 import inference_pb2 as pb

MIB = 1 << 20
LLAMA_70B = Limits(128_256, 8192, frozenset(), 131_072, 131_072, 16, frozenset())
A, B, HEAVY = Tenant("a"), Tenant("b"), Tenant("heavy", 3)


def request(length=1, max_tokens=None, n=1, streaming=False, best_of=0, **outputs):
    return pb.Request(
        input_token_ids=[1] * length,
        max_tokens=max_tokens,
        streaming=streaming,
        best_of=best_of,
        sampling_config=pb.SamplingConfig(num_return_sequences=n),
        output_config=pb.OutputConfig(**outputs),
    )


def scored(length, num_top):
    """As `echo` with `logprobs` asks."""
    tops = {"top_log_probs": num_top, "prompt_top_log_probs": num_top}
    return request(length, 1, include_input_in_output=True, **tops)


def logits(size_mib):
    return request(size_mib * MIB // (4 * LLAMA_70B.vocab_size), 1, return_context_logits=True)


@contextlib.contextmanager
def inside(limiter, tenant):
    """A call's reply, and the function that counts its body."""
    token = current_tenant.set(tenant)
    with contextlib.ExitStack() as stack:
        stack.callback(current_reply.set, None)
        count_bytes = stack.enter_context(limiter.enter())
        current_tenant.reset(token)
        yield current_reply.get(), count_bytes


@pytest.fixture
def limiter(monkeypatch):
    monkeypatch.setattr(MemoryReclaimer, "add", lambda *_: None)  # it needs an event loop
    limiter = InflightLimiter(384 * MIB, 256 * MIB)
    yield limiter
    assert (limiter.replies.shares.total, limiter.replies.large, limiter.replies.growing) == (
        0,
        set(),
        {},
    )


@pytest.fixture
def admit(limiter):
    """Gives a reply that stays open until the test ends."""

    def admit(tenant, *requests):
        reply, _ = stack.enter_context(inside(limiter, tenant))
        reply.admit(estimate_cost(requests, LLAMA_70B), requests[0].streaming)
        return reply

    with contextlib.ExitStack() as stack:
        yield admit


@contextlib.contextmanager
def refused(limit):
    with pytest.raises(RequestError, match=limit) as caught:
        yield
    assert caught.value.status == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("requests", "param"),
    [
        ([request(1, 8000, 128, top_log_probs=20)], "top_log_probs"),
        ([request(1, 8000, top_log_probs=20)] * 128, "top_log_probs"),
        ([request(1, 8000, best_of=128, top_log_probs=20)], "top_log_probs"),
        ([request(1, 8000, 32, log_prob_token_ids=range(128))], "log_prob_token_ids"),
        ([request(1, 30_000, 128, return_log_probs=True)] * 16, "return_log_probs"),
        ([request(8000, 1, 128, prompt_top_log_probs=20)], "prompt_top_log_probs"),
        ([logits(100)] * 3, "return_context_logits"),
        ([request(1, 9, 64, streaming=True, return_generation_logits=True)], "generation_logits"),
        ([request(1, 9000, additional_model_outputs=[{}])], "additional_model_outputs"),
    ],
)
def test_too_large_a_reply_is_refused_by_its_field_and_the_limit(requests, param):
    with pytest.raises(
        RequestError, match=rf"{param} would return up to \d+ MiB.* is 256"
    ) as caught:
        estimate_cost(requests, LLAMA_70B)
    assert caught.value.status == grpc.StatusCode.INVALID_ARGUMENT


def test_a_refusal_says_when_no_max_tokens_is_the_cause():
    with pytest.raises(RequestError, match="with no max_tokens"):
        estimate_cost([request(n=8, top_log_probs=20)], LLAMA_70B)


@pytest.mark.parametrize(
    ("requests", "num_at_once"),
    [
        pytest.param([scored(4096, 1)] * 64, 24, id="lm-eval"),
        pytest.param([scored(2048, 10)] * 512, 1, id="lm-eval, a long list"),
        pytest.param([scored(131_071, 10)], 8, id="lm-eval, a whole context"),
        pytest.param([request(2000, 32_768, 64, top_log_probs=5)], 512, id="RL"),
        pytest.param([request(2000, None, 64, top_log_probs=0)], 512, id="RL, no limit"),
        pytest.param([request(100, None, top_log_probs=20)], 512, id="a chat of 128k"),
        pytest.param([request(8, 0, pooling=pb.POOLING_MEAN)] * 2048, 4, id="embeddings"),
    ],
)
def test_real_use_is_admitted(limiter, admit, requests, num_at_once):
    replies = [admit(A, *requests) for _ in range(num_at_once)]
    assert limiter.num_inflight == len(replies)
    assert limiter.replies.shares.total <= limiter.replies.max_bytes


def test_the_excess_is_refused_until_a_reply_has_gone(limiter, admit):
    with inside(limiter, B) as (reply, _):
        reply.admit(estimate_cost([logits(200)], LLAMA_70B), False)
        with refused(r"max_open_reply_bytes \(268435456\)"):
            admit(B, logits(100))
    admit(B, logits(100))


def test_one_tenant_may_take_it_all_and_others_still_get_their_shares_by_weight(admit):
    admit(B, logits(250))
    with refused("max_open_reply_bytes"):
        admit(A, logits(150))  # its share is a half
    admit(HEAVY, logits(150))  # and this one's three quarters
    admit(A, logits(50))
    with refused("max_open_reply_bytes"):
        admit(B, logits(1))


def test_small_replies_pass_a_spent_budget(admit):
    admit(B, logits(256))
    for each in (request(100_000), request(streaming=True, top_log_probs=20), scored(1000, 1)):
        assert admit(B, each).is_small
    admit(B, request(top_log_probs=20))


def test_chats_with_a_high_estimate_that_hold_little_leave_the_whole_budget(admit):
    for _ in range(500):
        admit(B, request(100, top_log_probs=20)).grow(100_000)
    admit(B, logits(256))


def test_a_reply_that_is_alone_may_be_larger_than_the_budget(limiter, admit):
    limiter.replies.max_bytes = MIB
    admit(B, logits(200))
    with refused("max_open_reply_bytes"):
        admit(B, logits(1))


def test_a_stream_of_wide_steps_reserves_whole_steps(admit):
    wide = request(1, 4, 100, streaming=True, return_generation_logits=True)  # 49 MiB a step
    admit(B, wide)
    admit(B, wide)
    with refused("max_open_reply_bytes"):
        admit(B, wide)


def step(size_bytes):
    return pb.Response(result=pb.Result(output_token_ids=[1], text="a" * size_bytes))


@pytest.mark.parametrize(("taken_mib", "backlog_mib"), [(0, 4), (200, 1)])
def test_an_unread_stream_stops_sooner_when_the_budget_is_short(admit, taken_mib, backlog_mib):
    admit(B, logits(taken_mib))
    reply = admit(B, request(1, 500, streaming=True, return_generation_logits=True))
    output_queue = OutputQueue(OutputBacklog(reply))
    while not output_queue.is_full:
        output_queue.put(step(100_000))
    assert reply.backlog_bytes // MIB == backlog_mib


def test_results_that_a_reader_has_fetched_and_not_reached_still_count(admit):
    async def read_one():
        async with contextlib.aclosing(output_queue.results()) as results:
            await anext(results)
            assert reply.backlog_bytes // MIB == 2

    reply = admit(B, request(1, 500, streaming=True, return_generation_logits=True))
    output_queue = OutputQueue(OutputBacklog(reply))
    for _ in range(3):
        output_queue.put(step(MIB))
    asyncio.run(read_one())


@pytest.mark.parametrize("is_read", [True, False])
def test_an_output_queue_that_is_closed_early_gives_its_bytes_back(limiter, admit, is_read):
    async def read_one():
        async with contextlib.aclosing(output_queue.results()) as results:
            await anext(results)

    reply = admit(B, *[request(streaming=True)] * 2)
    output_queue = OutputQueue(OutputBacklog(reply))
    for _ in range(1000):
        output_queue.put(step(1000))
    asyncio.run(read_one()) if is_read else output_queue.close()
    output_queue.put(step(1000))
    assert (reply.backlog_bytes, limiter.replies.shares.total) == (0, 0)


@pytest.mark.parametrize(("ending", "expected"), [(pb.LENGTH, [3, 4]), (pb.CANCELLED, [])])
def test_a_prompts_parts_are_only_those_of_the_attempt_that_read_all_of_it(
    limiter, ending, expected
):
    async def run(request_context, _):
        for scores in ([1, 2], [3, 4]):  # the first attempt's worker is lost
            output_queue = OutputQueue(request_context.backlog)
            for score in scores:
                output_queue.put(pb.Response(result=pb.Result(prompt_log_probs=[score])))
        last = pb.Result(is_sequence_final=True, is_final=True, finish_reason=ending)
        output_queue.put(pb.Response(result=last))
        async for result in output_queue.results():
            yield result

    async def read():
        backend = SimpleNamespace(run=run, limits=lambda: LLAMA_70B)
        (results,) = start(backend, [RequestContext(1)], [scored(3, 0)])
        return [score async for result in results for score in result.prompt_log_probs]

    with inside(limiter, A):
        assert asyncio.run(read()) == expected


def test_what_large_calls_leave_in_cycles_is_collected():
    class Cycle:
        def __init__(self):
            self.itself = self

    async def call():
        with InflightLimiter().enter() as count_bytes:
            count_bytes(100 * MIB)
            left = weakref.ref(Cycle())
        assert left() is not None
        await asyncio.sleep(0.1)
        assert left() is None

    gc.disable()
    try:
        asyncio.run(call())
    finally:
        gc.enable()


async def generate(limiter, tenant, stack, requests, num_tokens):
    """The reply, once each request has so many tokens or must wait. It stays open."""

    async def run(request_context, _):
        output_queue, result = (
            OutputQueue(request_context.backlog),
            pb.Result(output_token_ids=[1] * 100),
        )
        async with contextlib.aclosing(output_queue.results()) as results:
            for _ in range(num_tokens // 100):
                if not output_queue.must_wait:
                    output_queue.put(pb.Response(request_id=10**15, result=result))
                    yield await anext(results)

    reply, _ = stack.enter_context(inside(limiter, tenant))
    backend = SimpleNamespace(run=run, limits=lambda: LLAMA_70B)
    streams = start(backend, [RequestContext(1) for _ in requests], requests)
    yield reply
    for stream in streams:
        async for _ in stream:
            pass
    yield reply


def pile_up(limiter, stack, tenant, count, requests, num_tokens):
    """So many calls are admitted together, and then generate one after another."""

    async def run():
        calls = [generate(limiter, tenant, stack, requests, num_tokens) for _ in range(count)]
        for _ in range(2):
            replies = [await anext(call) for call in calls]
        return replies

    return asyncio.run(run())


def test_a_buffered_reply_is_charged_for_the_tokens_that_it_has(limiter):
    with contextlib.ExitStack() as stack:
        pile_up(limiter, stack, A, 1, [request(1, 8000, return_log_probs=True)] * 16, 4000)
        assert limiter.replies.shares[A] == 16 * 4000 * 8


def test_unread_log_probs_stay_near_the_budget_and_only_new_requests_are_refused(limiter):
    wide = [request(1, 8000, top_log_probs=20, log_prob_token_ids=range(128))]  # 18 MiB
    with contextlib.ExitStack() as stack:
        replies = pile_up(limiter, stack, B, 200, wide, 8000)
        assert limiter.replies.shares.total < 256 * MIB + 200 * MIB // 2
        assert (replies[0].must_wait, replies[-1].must_wait) == (False, True)
        with refused("max_open_reply_bytes"):
            pile_up(limiter, stack, B, 1, wide, 8000)
        assert not any(each.must_wait for each in pile_up(limiter, stack, A, 2, wide, 8000))


def listing_backend(limiter, prepare):
    async def run(*_):
        yield pb.Result(is_final=True)

    parts = {
        "limiter": limiter,
        "max_queued": 1024,
        "max_started_at_once": 32,
        "request_contexts": RequestContexts(),
        "limits": lambda: LLAMA_70B,
    }
    return SimpleNamespace(prepare=prepare, run=run, **parts)


def test_a_tenants_lists_count_while_they_are_prepared(limiter):
    async def prepare(_):
        prepared.append(current_tenant.get())

    async def send(tenant, count):
        current_tenant.set(tenant)
        return len([each async for each in run_list(backend, 1, [request()] * count)])

    async def run():
        calls = [send(B, 2048), send(B, 2048), send(B, 2), send(B, 1), send(A, 2)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return [getattr(each, "status", each) for each in outcomes], await send(B, 2)

    prepared, backend = [], listing_backend(limiter, prepare)
    full = grpc.StatusCode.RESOURCE_EXHAUSTED
    assert asyncio.run(run()) == ([2048, full, full, 1, 2], 2)
    assert prepared.count(B) == 2048 + 1 + 2


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_long_list_starts_and_ends_a_few_prompts_at_a_time(limiter, is_refused):
    passes, started, ended = [], {}, {}

    def count_passes():
        passes.append(asyncio.get_running_loop().call_soon(count_passes))

    async def run(context, _):
        started[context.request_id] = len(passes)
        try:
            if is_refused and context.is_first:
                raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, "It is full.")
            yield pb.Result()
            await asyncio.Event().wait()
        finally:
            ended[context.request_id] = len(passes)

    async def send():
        count_passes()
        async with contextlib.aclosing(run_list(backend, 0, [request()] * 128)) as results:
            with refused("It is full") if is_refused else contextlib.nullcontext():
                await anext(results)

    backend = listing_backend(limiter, lambda _: asyncio.sleep(0))
    backend.run = run
    asyncio.run(send())
    assert list(started) == sorted(ended) == list(range(32 if is_refused else 128))
    assert (
        max(Counter(started.values()).values())
        == max(Counter(ended.values()).values()) + is_refused
        == 32
    )
    assert is_refused or ended[127] < ended[0]


def test_inputs_to_embed_get_no_copies_of_a_huge_field(limiter):
    inputs = pb.EmbedRequest(inputs=[{"prompt": "a"}] * 2048, cache_salt="x" * 100_000, pooling=1)
    with pytest.raises(RequestError, match=r"inputs has 2048 entries.* 64 MiB"):
        asyncio.run(embed(listing_backend(limiter, None), 1, inputs))


def test_bodies_that_fill_the_limiter_leave_another_tenant_its_share(limiter):
    with contextlib.ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(inside(limiter, B))[1](16 * MIB)
        with inside(limiter, B) as (_, count_bytes), refused("max_open_request_bytes"):
            count_bytes(5000)
        with inside(limiter, A) as (_, count_bytes):
            count_bytes(192 * MIB)
            with refused("max_open_request_bytes"):
                count_bytes(1)


@pytest.mark.parametrize("width", [1, 50_000])
def test_collected_results_come_back_whole_in_parts_that_a_grpc_client_takes(width):
    def results():
        for offset in range(40):
            for index in (1, 0):
                result = pb.Result(sequence_index=index, output_offset=offset, text=f"{offset} ")
                result.output_token_ids.append(offset + index)
                result.generation_logits.append(to_tensor([offset] * width))
                result.is_sequence_final = offset == 39
                result.is_final = (offset, index) == (39, 0)
                result.cached_tokens = 32 * result.is_final
                yield result

    collector = ResultCollector(has_large_results=width > 1)
    for result in results():
        collector.add(result)
    by_index = [list(collector.parts(index, is_last=index == 1)) for index in collector.indices]
    assert max(part.ByteSize() for parts in by_index for part in parts) <= MAX_RESULT_BYTES
    assert list(map(join_results, by_index)) == join_sequences(list(results()))
