"""A recurrent state crosses between real workers whole, and only between like ones."""

import os
import signal

import grpc
import pytest
import tiny
import variants
from fleets import (
    TRANSPORT,
    Router,
    answer,
    concurrently,
    context_only,
    generation_only,
    make_request,
)
from rank_groups import assert_greedy, hand_off, workers_of

from splitserve.core.protocol.results import join_sequences
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.kv_transfer_pb2 import CACHE_KIND_RECURRENT, DataTransceiverState

FAMILY = "qwen3_5_text"


@pytest.fixture(scope="module")
def folder():
    return variants.folder_of(FAMILY)


@pytest.fixture(scope="class")
def workers(folder):
    """The second stage has states, but no KV."""
    with workers_of(
        folder,
        tp2=["tensor_parallel_size=2", "disable_overlap_scheduler=false"],
        pp2=["pipeline_parallel_size=2", "kv_cache_config.tokens_per_block=16"],
    ) as started:
        yield started


class TestLayouts:
    @pytest.mark.parametrize("pair", ["tp2 pp2", "pp2 tp2"])
    def test_each_of_many_prompts_gets_its_own_state(self, workers, folder, pair):
        context, generation = map(workers.get, pair.split())
        prompts = [tiny.random_prompt(n, seed=n + (pair < "q")) for n in (1, 2, 64, 75, 130)]
        for _ in range(2):  # the second time, pulls meet what is cached
            results = concurrently(
                lambda p: hand_off(context, generation, make_request(p, 9)), prompts
            )
            for prompt, result in zip(prompts, results, strict=True):
                assert_greedy(folder, prompt, result)
                assert result.perf_metrics.transport == TRANSPORT
        assert generation.load.num_recomputes == 0
        for worker in (context, generation):
            worker.wait_until_clean()

    @pytest.mark.parametrize(
        ("change", "cause"), [({"dtype": "bfloat16"}, "dtypes"), ({"size_per_head": 7}, "shapes")]
    )
    def test_a_state_of_another_form_is_refused(self, workers, change, cause):
        def change_state(params):
            state = DataTransceiverState.FromString(params.opaque_state)
            (group,) = (g for g in state.cache_state.groups if g.kind == CACHE_KIND_RECURRENT)
            group.MergeFrom(type(group)(**change))
            params.opaque_state = state.SerializeToString()
            return params

        request = make_request(tiny.random_prompt(20, 0), 4)
        params = workers["tp2"].generate(context_only(request)).context_phase_params
        with pytest.raises(grpc.RpcError, match=f"different (KV )?{cause}"):
            workers["pp2"].generate(generation_only(request, change_state(params)))
        workers["tp2"].inference.Abort(pb.AbortRequest(request_id=params.req_id))
        workers["tp2"].wait_until_clean()


def test_a_chat_is_routed_by_snapshots_pulled_early_and_survives_a_kill(folder):
    sets = [
        "dtype=float32",
        "schedule_style=generation_first",
        "max_num_tokens=64",
        "cache_transceiver_config.backend=GRPC",
        "conditional_disagg_config.max_local_prefill_length=40",
    ]
    with Router("up", folder, *(f"--set={each}" for each in sets)).ready() as fleet:
        prompt = tiny.random_prompt(300, 1)
        first = fleet.generate(make_request(prompt, 30))
        assert_greedy(folder, prompt, first)
        assert first.perf_metrics.transport == "grpc"

        prompt += [*first.output_token_ids, 1, 2, 3]
        second = fleet.generate(make_request(prompt, 4))
        assert_greedy(folder, prompt, second)
        assert (second.cached_tokens, second.perf_metrics.context_server) == (
            320,
            second.perf_metrics.generation_server,
        )
        fleet.wait_until_clean()

        request = make_request(prompt := tiny.random_prompt(90, 2), 20, streaming=True)
        expected = answer(*join_sequences(fleet.results(request)))[:2]
        (decoder,) = fleet.workers("generation")
        request.cache_salt = "again"
        os.kill(decoder["pid"], signal.SIGSTOP)
        call = fleet.inference.Generate(request, timeout=120)
        results = [next(call).result]
        os.kill(decoder["pid"], signal.SIGKILL)
        fleet.num_killed_workers += 1
        (result,) = join_sequences(results + [response.result for response in call])
        assert (answer(result)[:2], result.perf_metrics.migrations) == (expected, 1)
