"""What the host does in each kind of step, at real shapes. A count that grows is a slower step.

A launch is a kernel, one of torch's ops, a copy or a graph's replay.
"""

import pytest
from engines import new_request
from pretend_cuda.engines import start_at_real_shapes
from pretend_cuda.install import pretend_cuda

from splitserve.engine.runner.inputs import InputBuilder
from splitserve.engine.runner.warm_up import _AllowAll
from splitserve.engine.types.sampler_output import OutputOptions

SETS = (
    "cuda_graph_config.batch_sizes=[32]",
    "max_batch_size=33",
    "kv_cache_config.max_tokens=9999",
)
FIRST_STREAM = {
    "drafts": {"draft_token_ids": [0] * 20},
    "masked and ranked": {
        "logits_processors": [_AllowAll()],
        "token_outputs": OutputOptions(num_top=5),
    },
}


def counts_of_steps(name, num_layers, kinds):
    """Of 32 streams, in a step that opens no block and starts no sequence."""
    found = {}
    with pretend_cuda(80 << 30, has_data=False) as card:
        engine = start_at_real_shapes(name, *SETS, num_layers=num_layers)
        for kind in kinds:
            own = (FIRST_STREAM.get(kind, {}), *[{}] * 31)
            streams = [new_request([1], 20, wants_log_probs=True, **each) for each in own]
            prompts = [new_request([2] * 3000, 1)] if kind == "mixed" else []
            for state in streams:
                engine.add_request(state)
            engine.step()
            engine.step()
            for state in prompts:
                engine.add_request(state)
            card.counts.clear()
            engine.step()
            found[kind] = tuple(card.counts[x] for x in ("replays", "launches", "copies", "waits"))
            for state in (*streams, *prompts):
                engine.remove_request(state)
            while engine.step():
                pass
    return found


# Replays, launches, copies to the device and waits. A mixed step also starts its prompt's row.
LLAMA = {
    "decode": (1, 18, 8, 1),
    "mixed": (0, 387, 16, 1),
    "drafts": (0, 373, 8, 2),
    "masked and ranked": (1, 55, 12, 2),
}


def test_llama_3_8b():
    assert counts_of_steps("Llama-3-8B", 32, LLAMA) == LLAMA


@pytest.mark.parametrize(
    ("name", "in_decode", "in_mixed"),
    [("Qwen3-32B", 18, 57), ("Qwen3-30B-A3B GPTQ", 19, 80), ("DeepSeek-V3 FP8", 18, 90)],
)
def test_two_layers_of_other_models(name, in_decode, in_mixed):
    """The second has a norm across heads added, which takes two launches in each layer."""
    budget = {"decode": (1, in_decode, 8, 1), "mixed": (0, in_mixed, 16, 1)}
    assert counts_of_steps(name, 2, budget) == budget


def test_a_stray_wait_breaks_the_budget(monkeypatch):
    insert = InputBuilder._insert_last_samples

    def insert_and_look(own, token_ids, token_rows):
        insert(own, token_ids, token_rows)
        assert token_ids.min() >= 0

    monkeypatch.setattr(InputBuilder, "_insert_last_samples", insert_and_look)
    *_, num_waits = counts_of_steps("Llama-3-8B", 2, ["decode"])["decode"]
    assert num_waits == LLAMA["decode"][-1] + 1
