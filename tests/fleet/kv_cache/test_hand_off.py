"""The two phases driven by hand, on workers with small pools. Leases expire on a virtual clock."""

import queue
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from fleets import (
    TRANSPORT,
    Router,
    Worker,
    answer,
    concurrently,
    context_only,
    generation_only,
    make_request,
    wait_until,
)
from grpc_health.v1 import health_pb2, health_pb2_grpc
from lease_clock import LeaseClock
from tiny import random_prompt

from splitserve.core.utils.hashing import hash_prompt
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1 import kv_transfer_pb2 as kv
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

LEASE_S = 0.25  # on the virtual clock. Heartbeats come every third of it, in real time.
POOL = "kv_cache_config.max_tokens=512"


def timeout(seconds):
    return f"cache_transceiver_config.kv_transfer_timeout_ms={seconds * 1000:.0f}"


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return LeaseClock(tmp_path_factory.mktemp("clock"))


@pytest.fixture(scope="module")
def pair(tiny_model, clock):
    with (
        Worker("context", tiny_model, POOL, timeout(LEASE_S), env=clock.environment()) as context,
        Worker("generation", tiny_model, POOL, timeout(5), "freeze_timeout_s=60") as generation,
    ):
        yield context.ready(), generation.ready()


@pytest.fixture
def context(pair, clock):
    yield pair[0]
    clock.advance(LEASE_S)
    pair[0].wait_until_clean()


@pytest.fixture
def generation(pair):
    yield pair[1]
    pair[1].wait_until_clean()


def hand_off(context, seed, max_tokens=20):
    """A request, and the generation-only request that continues it."""
    sampling = pb.SamplingConfig(temperature=1, seed=seed)
    request = make_request(random_prompt(100, seed), max_tokens, sampling_config=sampling)
    return request, generation_only(
        request, context.generate(context_only(request)).context_phase_params
    )


def state_of(request):
    return kv.DataTransceiverState.FromString(request.context_phase_params.opaque_state)


def open_claim(source, state):
    """The stream, and the queue of its later messages, which None ends."""
    fields = {name: getattr(state, name) for name in ("lease_id", "prompt_hash", "cache_state")}
    (outbox := queue.Queue()).put(kv.ClaimRequest(open=kv.ClaimOpen(**fields)))
    return KvTransferStub(source.channel).Claim(iter(outbox.get, None)), outbox


def assert_refused(call, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code() == code
    assert words in caught.value.details()


def test_a_stock_client_drives_both_phases_through_reflection(context, generation, oracle):
    example = Path(__file__).parents[3] / "docs" / "examples" / "two_phases.py"
    assert "import splitserve" not in example.read_text()
    assert "from splitserve" not in example.read_text()
    command = [sys.executable, example, context.address, generation.address]
    output = subprocess.check_output(command, text=True)
    tokens = list(oracle.generate(make_request([1, 2, 3, 4], 8, ignore_eos=False)).output_token_ids)
    assert output.splitlines() == [f"first token: {tokens[:1]}", f"over {TRANSPORT}: {tokens}"]


def test_workers_report_their_health(context):
    for service in (
        "",
        "splitserve.v1.Inference",
        "splitserve.v1.KvTransfer",
        "splitserve.v1.Worker",
    ):
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(context.channel).Check(request)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_the_params_describe_the_context_server_and_its_cache(context):
    request, rest = hand_off(context, seed=1)
    state = state_of(rest)
    agent, (group,) = state.comm_state.ranks[0].agent_state, state.cache_state.groups
    assert (agent.name, agent.connection_info) == (context.info.id, context.address)
    assert (group.num_kv_heads_per_layer, group.size_per_head, group.dtype) == (
        [2, 2],
        16,
        "bfloat16",
    )
    assert (state.seed, state.prompt_hash) == (1, hash_prompt(request.input_token_ids))


def test_a_lease_that_nobody_pulls_ends_on_the_clock(context, clock):
    hand_off(context, seed=2)
    assert context.load.blocks.leased == 4
    clock.advance(LEASE_S)
    context.wait_until_clean()


def test_params_used_after_expiry_and_reuse_of_the_pool_are_recomputed(
    context, generation, oracle, clock
):
    request, rest = hand_off(context, seed=3)
    clock.advance(LEASE_S)
    context.wait_until_clean()
    context.generate(make_request(random_prompt(510, seed=4), 1))  # overwrites every block
    num_recomputes = generation.load.num_recomputes
    (response,) = generation.inference.Generate(rest)
    result = response.result
    assert answer(result) == answer(oracle.generate(request))
    assert result.perf_metrics.transport == "recompute"
    assert result.perf_metrics.num_recomputed_prompt_tokens == 100
    assert generation.load.num_recomputes == num_recomputes + 1
    line = f"[request {response.request_id}] Recomputing the prompt: the lease has expired"
    assert line in generation.log


def test_params_used_twice_pull_once(context, generation, oracle):
    request, rest = hand_off(context, seed=5)
    results = concurrently(generation.generate, [rest, rest])
    assert list(map(answer, results)) == [answer(oracle.generate(request))] * 2
    assert {result.perf_metrics.transport for result in results} == {TRANSPORT, "recompute"}


def test_params_used_with_another_prompt_are_refused_before_and_after_expiry(context, generation):
    _, rest = hand_off(context, seed=6)
    other = generation_only(make_request(random_prompt(100, seed=7), 20), rest.context_phase_params)
    refusal = (grpc.StatusCode.INVALID_ARGUMENT, "made for another prompt")
    assert_refused(lambda: generation.generate(other), *refusal)

    forged, state = pb.Request(), state_of(rest)  # only the source can tell that this is wrong
    forged.CopyFrom(other)
    state.prompt_hash = hash_prompt(other.input_token_ids)
    forged.context_phase_params.opaque_state = state.SerializeToString()
    assert_refused(lambda: generation.generate(forged), *refusal)

    assert generation.generate(rest).perf_metrics.transport == TRANSPORT  # the lease is unharmed
    context.wait_until_clean()
    assert_refused(lambda: generation.generate(other), *refusal)


def test_params_from_another_model_are_refused(context, generation):
    _, rest = hand_off(context, seed=8, max_tokens=1)
    state = state_of(rest)
    state.cache_state.weights_digest = b"other"
    rest.context_phase_params.opaque_state = state.SerializeToString()
    assert_refused(
        lambda: generation.generate(rest), grpc.StatusCode.INVALID_ARGUMENT, "different models"
    )


def test_a_request_that_its_first_token_ended_has_no_lease_but_params_that_work(
    context, generation, oracle
):
    request, rest = hand_off(context, seed=9, max_tokens=1)
    num_recomputes = generation.load.num_recomputes
    assert context.load.blocks.leased == 0
    assert answer(generation.generate(rest)) == answer(oracle.generate(request))
    assert generation.load.num_recomputes == num_recomputes


def test_a_frozen_context_server_holds_up_only_its_own_request_until_the_deadline(
    context, generation, oracle
):
    request, rest = hand_off(context, seed=10)
    with context.frozen():
        call = generation.inference.Generate(rest)
        wait_until(lambda: generation.load.num_waiting == 1)
        assert len(generation.generate(make_request([1, 2], 50)).output_token_ids) == 50
        assert generation.load.num_waiting == 1
        (response,) = call
    assert answer(response.result) == answer(oracle.generate(request))
    assert response.result.perf_metrics.transport == "recompute"
    assert "no KV within kv_transfer_timeout_ms (5000)" in generation.log
    assert generation.generate(hand_off(context, seed=11)[1]).perf_metrics.transport == TRANSPORT


def test_heartbeats_hold_a_lease_while_the_destination_waits_for_blocks(
    context, generation, oracle, clock
):
    filler = make_request(random_prompt(500, seed=12), 2)
    filler = generation_only(filler, generation.generate(context_only(filler)).context_phase_params)
    claim, outbox = open_claim(generation, state_of(filler))  # or it would give way
    next(claim)
    request, rest = hand_off(context, seed=13)
    call = generation.inference.Generate(rest)
    for _ in range(5):
        clock.advance(LEASE_S / 2)
        wait_until(lambda: clock.last_renewal() == clock.time())
    assert (generation.load.num_waiting, context.load.blocks.leased) == (1, 4)
    outbox.put(None)  # which lets the filler's lease go
    (response,) = call
    assert response.result.perf_metrics.transport == TRANSPORT
    assert answer(response.result) == answer(oracle.generate(request))


def test_a_claim_reads_only_its_own_blocks_and_is_not_confirmed_after_expiry(context, clock):
    state, stub = state_of(hand_off(context, seed=14)[1]), KvTransferStub(context.channel)

    def read(block_id):
        piece = kv.BlockPiece(block_id=block_id, size_bytes=64)
        return [r.data for r in stub.Read(kv.ReadRequest(lease_id=state.lease_id, pieces=[piece]))]

    assert_refused(lambda: read(0), grpc.StatusCode.NOT_FOUND, "lease")  # it is not claimed yet
    claim, outbox = open_claim(context, state)
    leased = next(claim).blocks.groups[0].block_ids
    assert list(map(len, read(leased[0]))) == [64]
    not_leased = min(set(range(16)) - set(leased))
    assert_refused(lambda: read(not_leased), grpc.StatusCode.INVALID_ARGUMENT, "not leased")

    clock.advance(LEASE_S)  # with no heartbeats
    context.wait_until_clean()
    assert_refused(lambda: read(leased[0]), grpc.StatusCode.NOT_FOUND, "expired")
    outbox.put(kv.ClaimRequest(done=kv.ClaimDone()))
    outbox.put(None)
    assert_refused(lambda: next(claim), grpc.StatusCode.NOT_FOUND, "expired")


def test_a_generation_pool_far_too_small_for_eight_long_outputs(context, generation, oracle):
    sampling = pb.SamplingConfig(temperature=1, seed=0)
    requests = [
        make_request(random_prompt(40, 20 + i), 400, sampling_config=sampling) for i in range(8)
    ]
    with Router(
        "router", "--context", context.address, "--generation", generation.address
    ) as router:
        results = concurrently(router.ready().generate, requests)
        router.wait_until_clean()
        too_long = make_request([1], 512)
        assert_refused(
            lambda: router.generate(too_long), grpc.StatusCode.INVALID_ARGUMENT, "limit is 511"
        )
    assert list(map(answer, results)) == [answer(oracle.generate(request)) for request in requests]
    assert sum(result.perf_metrics.num_preemptions for result in results) > 0


def test_a_worker_takes_back_its_own_lease_with_no_block_to_spare(generation, oracle):
    request = make_request(random_prompt(490, seed=77), 10)
    params = generation.generate(context_only(request)).context_phase_params
    behind = generation.inference.Generate(make_request(random_prompt(300, seed=78), 1))
    wait_until(lambda: generation.load.num_waiting)
    result = generation.generate(generation_only(request, params))
    assert answer(result) == answer(oracle.generate(request))
    metrics = result.perf_metrics
    assert (metrics.transport, metrics.num_recomputed_prompt_tokens) == ("local", 0)
    assert len(list(behind)) == 1


def test_a_step_too_small_for_a_prompt_does_not_keep_it_from_being_pulled(context, tiny_model):
    with Worker("generation", tiny_model, "enable_chunked_prefill=no", "max_num_tokens=8") as small:
        small.ready()
        request, rest = hand_off(context, seed=79)
        assert small.generate(rest).perf_metrics.transport == TRANSPORT
        assert_refused(
            lambda: small.generate(request), grpc.StatusCode.INVALID_ARGUMENT, "max_num_tokens"
        )
