"""A worker ends with any of its ranks, and its streams go on elsewhere."""

import os
import signal

import pytest
import tiny
import torch
from fleets import HOST, Router, Server, Worker, make_request, wait_until
from ports import free_port
from rank_groups import is_gone

PAIR = ("pipeline_parallel_size=2", "freeze_timeout_s=3", "kv_cache_config.max_tokens=4096")


def stream(server, request, meanwhile=lambda: None):
    responses, tokens = server.inference.Generate(request, timeout=300), []
    for response in responses:
        if not tokens:
            meanwhile()
        tokens += zip(response.result.output_token_ids, response.result.log_probs, strict=True)
    return tokens, response.result.perf_metrics


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_a_rank_with_the_same_bits(tiny_model, oracle, fault):
    """Stages change no bit, so the worker that takes over can have one."""
    request = make_request(tiny.random_prompt(40, seed=fault), 3000, streaming=True)
    with (
        Worker("mixed", tiny_model, *PAIR) as doomed,
        Router("router", "--mixed", doomed.address, "--mixed", oracle.address,
               "--set=router.type=round_robin") as fleet,
    ):  # fmt: skip
        _, follower = doomed.ready().info.rank_pids
        tokens, metrics = stream(fleet.ready(), request, lambda: os.kill(follower, fault))
        assert (tokens, metrics.migrations) == (stream(oracle, request)[0], 1)
        assert doomed.process.wait(20) == 1
        wait_until(lambda: is_gone(follower))
        cause = "has died" if fault == signal.SIGKILL else "has been silent for 3 s"
        assert f"Rank 1 {cause}" in doomed.log


def test_ranks_that_are_started_apart_meet_and_end_together(tiny_model, oracle, tmp_path):
    """They are on one machine, but nothing passes between them except over the network."""
    request = make_request(tiny.random_prompt(40, seed=0), 5)
    sets = [f"--set={pair}" for pair in (*PAIR, "ranks_per_host=1")]
    command = ["mixed", f"--leader={HOST}:{free_port(HOST)}", *sets]

    def start(*flags):
        port = free_port(HOST)
        return Server([*command, "--port", port, *flags], port)

    with start(tiny_model) as leader:
        with start(tiny.write_model(tmp_path, seed=1, dtype=torch.bfloat16), "--rank=1") as odd_one:
            assert odd_one.process.wait(300) == 1
            assert "Rank 1 was turned away: its checkpoint is" in odd_one.log
        with start(tiny_model, "--rank=1") as follower:
            result = leader.wait_for_log(" serves ").generate(request)
            assert result.log_probs == oracle.generate(request).log_probs
            leader.process.kill()
            assert follower.process.wait(20) == 1
            assert "Rank 0 has ended" in follower.log
