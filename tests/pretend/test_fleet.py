"""Real processes, each with a pretend device of its own. A fault in any of them fails its test."""

import contextlib
import os
from pathlib import Path

import media
import pytest
import tiny
import variants
from fleets import Router, Worker, concurrently, make_request, run_command
from on_gpu.serving import checks_s
from rank_groups import assert_greedy, hand_off

from splitserve.v1 import admin_pb2
from splitserve.v1.admin_pb2_grpc import AdminStub

SUPPORT = Path(tiny.__file__).parent
ENV = {"PYTHONPATH": os.pathsep.join(map(str, [SUPPORT / "pretend_cuda" / "site", SUPPORT]))}
SMALL = ("max_batch_size=2", "max_num_tokens=16", "kv_cache_config.max_tokens=512")


def assert_split(folder, fleet, *lengths):
    prompts = [tiny.random_prompt(length, seed=length) for length in lengths]
    results = concurrently(fleet.generate, [make_request(prompt, 4) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result)
        assert result.perf_metrics.transport == "nixl"
        assert result.perf_metrics.num_recomputed_prompt_tokens == 0
    fleet.wait_until_clean()


def admin(fleet, call, **body):
    status, reply = fleet.http(f"/admin/{call}", body)
    assert (status, reply["ok"]) == (200, True), reply


@pytest.fixture(scope="module")
def fleet(llama):
    """1P1D, with no setting but the model."""
    with Router("up", llama, env=ENV) as fleet:
        yield fleet.ready()


def test_a_default_fleet_gives_the_tokens_of_transformers_through_a_nixl_pull(fleet, llama):
    assert [worker["kernels"] for worker in fleet.workers()] == ["triton"] * 2
    assert_split(llama, fleet, 3, 9, 35)
    checks = sorted(
        line.split(" INFO ")[1] for line in fleet.log.splitlines() if " checks " in line
    )
    assert len(checks) == 4
    assert checks_s("\n".join(checks[1:3])) > 0  # of the graphs, and of the kernels


def test_it_serves_after_its_memory_is_released_and_its_weights_change(fleet, tmp_path):
    admin(fleet, "release_memory")
    admin(fleet, "resume_memory", tags=["weights"])
    admin(fleet, "update_weights_from_disk", model_path=str(tiny.write_model(tmp_path, seed=1)))
    admin(fleet, "resume_memory")
    assert_split(tmp_path, fleet, 5, 6)


def test_a_pull_straight_after_a_resume_is_ordered_after_the_zeroing(llama):
    """With no graphs to record, nothing else makes the reader wait."""
    with (
        Worker("context", llama, *SMALL, "device=cpu") as owner,
        Worker("generation", llama, *SMALL, "cuda_graph_config=null", env=ENV) as reader,
    ):
        calls, prompt = AdminStub(reader.ready().channel), tiny.random_prompt(5, seed=0)
        calls.ReleaseMemory(admin_pb2.ReleaseMemoryRequest(tags=["kv_cache"]))
        calls.ResumeMemory(admin_pb2.ResumeMemoryRequest())
        result = hand_off(owner.ready(), reader, make_request(prompt, 2))
    assert result.perf_metrics.transport == "nixl"
    assert_greedy(llama, prompt, result)


def test_an_image_is_encoded_and_its_blocks_are_pulled_as_they_fill(tmp_path):
    folder, image = media.write_qwen2_vl(tmp_path), media.picture(60, 90)
    sets = [f"--set={pair}" for pair in (*SMALL, "media_config.longest_edge=112")]
    sets += ["--set=schedule_style=generation_first", "--set=kv_cache_config.tokens_per_block=16"]
    with Router("up", folder, *sets, env=ENV) as fleet:
        options = {"max_tokens": 2, "return_perf_metrics": True}
        reply = fleet.ready().complete(messages=media.chat("?", image), **options)
    assert reply["perf_metrics"]["transport"] == "nixl"
    expected, _ = media.greedy(folder, media.vision_inputs(folder, "?", [image]), 2)
    assert reply["choices"][0]["token_ids"] == expected


def test_doctor_pulls_over_each_transport():
    run = run_command("doctor", env=ENV)
    assert "cuda, 1 visible (pretend CUDA device" in run.stdout
    assert run.stdout.count("between two processes") == 3
    assert "Traceback" not in run.stdout + run.stderr


TENSOR = ["tensor_parallel_size=2"]
ATTENTION_DP = [*TENSOR, "enable_attention_dp=true", "moe_expert_parallel_size=2"]


@pytest.mark.parametrize(
    "layouts",
    [
        (TENSOR, ["pipeline_parallel_size=2"]),
        pytest.param((ATTENTION_DP, [*TENSOR, "deterministic=true"]), marks=pytest.mark.release),
    ],
    ids=["tensor to pipeline", "attention DP to tensor"],
)
def test_ranks_pull_between_layouts(layouts):
    folder, prompt = variants.folder_of("mixtral"), tiny.random_prompt(18, seed=0)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker("mixed", folder, *SMALL, "dtype=float32", *sets, env=ENV))
            for sets in layouts
        ]
        result = hand_off(*(worker.ready() for worker in workers), make_request(prompt, 3))
    assert result.perf_metrics.transport == "nixl"
    assert_greedy(folder, prompt, result)
