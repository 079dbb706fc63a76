"""An exception in a step of a real model fails only the request that caused it."""

import pytest
import variants
from engines import load, make_engine, new_request, run_requests
from tiny import VOCAB_SIZE, random_prompt

from splitserve.engine.types.logits_processor import LogitsProcessor
from splitserve.engine.types.request import PromptOutputOptions
from splitserve.engine.types.sampler_output import OutputOptions
from splitserve.engine.types.scheduler_output import SamplingParams


class Buggy(LogitsProcessor):
    def process(self, token_ids, update):
        raise KeyError(token_ids)


class OutOfRange(LogitsProcessor):
    """Its update fails only when the whole batch's is applied."""

    def process(self, token_ids, update):
        if len(token_ids) > 5:
            update.banned_cells.append(1000 * VOCAB_SIZE)


def bystanders():
    return [
        new_request(random_prompt(40, 0), 8, SamplingParams(1.0, seed=1), wants_log_probs=True),
        new_request(random_prompt(150, 1), 8, prompt_outputs=PromptOutputOptions(OutputOptions(1))),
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
    [
        {"logits_processors": [Buggy()]},
        {"logits_processors": [OutOfRange()]},
        {"position_ids": [0, 1, 2**40]},
    ],
    ids=["in a logits processor", "in sampling", "in the forward pass"],
)
@pytest.mark.parametrize("has_states", [False, True])
def test_the_others_get_what_they_would_have_had(tiny_model, caplog, fault, depth, has_states):
    sets, folder = (
        ("max_num_tokens=32", depth),
        variants.folder_of("lfm2") if has_states else tiny_model,
    )
    model, calm, states = load(folder), bystanders(), bystanders()
    expected = run_requests(make_engine(model, *sets), calm)
    engine, culprit = make_engine(model, *sets), new_request([1, 2, 3], 8, **fault)
    assert run_requests(engine, [states[0], culprit, states[1]])[::2] == expected
    assert states[1].prompt_result == calm[1].prompt_result is not None
    assert [state.failure for state in states] == [None, None]
    assert "The server failed on this request" in culprit.failure.message
    assert "[1, 2, 3]" not in caplog.text
    left = engine.scheduler.load()
    assert left.blocks.in_use == left.states.in_use == engine.heartbeat.num_tokens == 0


def test_a_broken_device_fails_the_engine_and_blames_no_request(tiny_model, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("an illegal memory access")

    engine, state = make_engine(load(tiny_model)), new_request([1, 2, 3], 8)
    for method in ("forward", "check_device"):
        monkeypatch.setattr(engine.runner, method, fail)
    with pytest.raises(RuntimeError, match="illegal"):
        run_requests(engine, [state])
    assert state.failure is None
