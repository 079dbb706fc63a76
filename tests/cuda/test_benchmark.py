"""benchmarks/gpu.py at toy sizes. The kit's rehearsal runs its `serving` part."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from on_gpu import layers, products, steps
from on_gpu.attention import BLOCK, random_pool
from on_gpu.card import Card
from on_gpu.llama import TOY_LLAMA
from report import Targets
from shapes import random_model

from splitserve.engine.types.runner_output import Draft
from splitserve.kernels.cuda.backend import TritonKernels

pytestmark = pytest.mark.platform("interpreter")  # `make bench-gpu` runs it for real
TARGETS = {
    "steps": [
        "Decode attention, 2 x 32",
        "Attention for 5 tokens over 32",
        "Prompt attention, 1 x 32, against FlashAttention 2",
        "Decode step, 1 x 2",
        "Decode step, 2 x 2",
        "Host time at batch 3",
        "Prefill of 4 tokens",
        "1 decodes with a chunk of 3",
        "One sequence with 4 drafts",
        "One stream with int8 weights",
    ],
    "transformers": ["One stream, against compiled generate", "2 streams, against generate_batch"],
}


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    def run(part):
        script, path = Path(__file__).parents[2] / "benchmarks" / "gpu.py", tmp_path / "figures"
        monkeypatch.setattr(sys, "argv", [str(script), part, "--dry-run", f"--json={path}"])
        return runpy.run_path(str(script))["main"](), json.loads(path.read_text())

    return run


@pytest.mark.parametrize("part", TARGETS)
def test_a_dry_run_reports_on_every_target_and_judges_none(dry_run, part):
    status, found = dry_run(part)
    assert (status, found["problems"]) == (0, [])
    with_targets = {name: figure for name, figure in found["figures"].items() if "target" in figure}
    assert list(with_targets) == TARGETS[part]
    assert all(figure["value"] > 0 and figure["met"] is None for figure in with_targets.values())


def test_a_step_that_lacks_its_drafts_is_not_timed_as_if_it_had_them(monkeypatch):
    monkeypatch.setattr(steps, "_always_guess", lambda _, lengths: [Draft([], []) for _ in lengths])
    card = Card(is_toy=True)
    model = random_model(TOY_LLAMA, card.kernels, card.dtype)
    kv = random_pool(card, model.cache_groups(BLOCK)[0], 64)
    with pytest.raises(RuntimeError, match="had 1 tokens each, and not 5"):
        steps.Steps(model, kv, 1, num_steps=1, num_drafts=4).decode(1, 2)


def test_wrong_results_fail_and_an_error_loses_only_its_own_figures(dry_run, monkeypatch):
    def spoil(name, spoiled):
        right = getattr(TritonKernels, name)
        monkeypatch.setattr(TritonKernels, name, lambda *given: spoiled(right(*given)))

    spoil("attention", lambda out: 1.1 * out)
    spoil("latent_attention", lambda out: out.fill_(torch.nan))
    spoil("linear", lambda out: out.roll(1))
    monkeypatch.setattr(TritonKernels, "mix_experts", lambda *given: 1 / 0)
    status, found = dry_run("layers")
    assert status == 1
    assert [problem.partition(" differs from torch")[0] for problem in found["problems"]] == [
        "Qwen3-30B-A3B: experts: ZeroDivisionError: division by zero",
        "DeepSeek-V3: MLA prefill",
        "DeepSeek-V3: FP8 product",
        "DeepSeek-V3: experts: ZeroDivisionError: division by zero",
        "Qwen3-30B-A3B: prompt attention",
    ]
    assert "DeepSeek-V3: FP8 product, against scaled_mm" in found["not_run"]


def test_scaled_mm_gets_the_layouts_that_it_takes_on_hopper():
    """It has no such kernel for a CPU, so no dry run calls it."""
    card, (rows, columns) = Card(is_toy=True), layers.SIZES.deepseek_output
    card.device, num_tokens = torch.device("meta"), layers.SIZES.prompt_length
    x, matrix = card.random(num_tokens, columns), products.random_fp8(card, rows, columns)
    left, right, left_scales, _, right_scales, _ = given = products.scaled_mm_arguments(x, matrix)
    assert F.scaled_mm(*given).shape == (num_tokens, rows)
    num_groups = columns // 128
    assert num_groups % 4 == 0
    assert (left.stride(), right.stride()) == ((columns, 1), (1, columns))
    assert (left_scales.shape, left_scales.stride()) == ((num_tokens, num_groups), (1, num_tokens))
    assert (right_scales.shape, right_scales.stride()) == (
        (num_groups, rows // 128),
        (1, num_groups),
    )


def test_a_missed_target_is_counted_unless_the_sizes_are_toys():
    for are_judged in (True, False):
        targets = Targets(are_judged=are_judged)
        targets.at_most("time", 2.0, 1, "s")
        targets.at_least("speed", 2.0, 1, "GB/s")
        assert targets.num_missed == are_judged
