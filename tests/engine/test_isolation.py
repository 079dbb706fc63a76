"""An exception in a step of a real model fails only the job that caused it."""

import pytest
from engines import load, make_engine, run_requests
from tiny import VOCAB_SIZE, random_prompt

from splitserve.engine.types.logits_processor import LogitsProcessor
from splitserve.engine.types.prompt_outputs import PromptOutputs
from splitserve.engine.types.request import Job, SamplingParams
from splitserve.engine.types.sampler_output import OutputOptions


class Buggy(LogitsProcessor):
    def edit(self, token_ids, edits):
        raise KeyError(token_ids)


class OutOfRange(LogitsProcessor):
    """Its edit fails only when the whole batch's are made."""

    def edit(self, token_ids, edits):
        if len(token_ids) > 5:
            edits.banned_cells.append(1000 * VOCAB_SIZE)


def bystanders():
    return [
        Job(random_prompt(40, 0), 8, SamplingParams(1.0, seed=1), wants_log_probs=True),
        Job(random_prompt(150, 1), 8, prompt_outputs=PromptOutputs(150, scoring=OutputOptions(1))),
    ]


@pytest.mark.parametrize(
    "depth",
    [
        "disable_overlap_scheduler=true",
        "disable_overlap_scheduler=false",
        "pipeline_parallel_size=3",
    ],
)
@pytest.mark.parametrize(
    "fault",
    [{"shapers": [Buggy()]}, {"shapers": [OutOfRange()]}, {"position_ids": [0, 1, 2**40]}],
    ids=["in a shaper", "in sampling", "in the forward pass"],
)
def test_the_others_get_what_they_would_have_had(tiny_model, caplog, fault, depth):
    sets = ("max_num_tokens=32", depth)
    model, calm, jobs = load(tiny_model), bystanders(), bystanders()
    expected = run_requests(make_engine(model, *sets), calm)
    engine, culprit = make_engine(model, *sets), Job([1, 2, 3], 8, **fault)
    assert run_requests(engine, [jobs[0], culprit, jobs[1]])[::2] == expected
    assert jobs[1].prompt_outputs.result == calm[1].prompt_outputs.result
    assert [job.failure for job in jobs] == [None, None]
    assert "The server failed on this request" in culprit.failure.message
    assert "[1, 2, 3]" not in caplog.text
    assert engine.scheduler.load().blocks.in_use == engine.pulse.num_tokens == 0


def test_a_broken_device_fails_the_engine_and_blames_no_job(tiny_model, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("an illegal memory access")

    engine, job = make_engine(load(tiny_model)), Job([1, 2, 3], 8)
    for method in ("forward", "check_device"):
        monkeypatch.setattr(engine.runner, method, fail)
    with pytest.raises(RuntimeError, match="illegal"):
        run_requests(engine, [job])
    assert job.failure is None
