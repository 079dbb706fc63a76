"""Keeping start-up short. The interpreter would take minutes over a default worker's warm-up."""

import contextlib
from unittest import mock

from splitserve.engine import build as assembly
from splitserve.engine.runner import warm_up
from splitserve.engine.runner.model_runner import ModelRunner
from splitserve.kernels.interface import PADDING

from .card import note_fault, process, thread

_MOST_TOKENS = 2


@contextlib.contextmanager
def _skipping_kernels(skips):
    before, thread.skips_kernels = thread.skips_kernels, thread.skips_kernels or skips
    try:
        yield
    finally:
        thread.skips_kernels = before


@contextlib.contextmanager
def quick_start_up():
    """Most made-up steps are launched, captured and given memory, but not interpreted.

    What their kernels would write stays zeros. Every step of a request is interpreted, and none
    may capture a graph.
    """
    warm_runners, step, forward = assembly._warm_runners, warm_up.run_step, ModelRunner.forward

    def warm_any_runners(model, kv, *others):
        with _skipping_kernels(len(kv[0].blocks) == 1):  # the trial, before the pool is sized
            return warm_runners(model, kv, *others)

    def made_up_step(runner, plan):
        with _skipping_kernels(sum(len(chunk.token_ids) for chunk in plan.chunks) > _MOST_TOKENS):
            return step(runner, plan)

    def any_forward(runner, plan):
        only_records = all(c.position == PADDING and c.samples for c in plan.chunks)
        num_captures = process.card.counts["captures"]
        with _skipping_kernels(only_records):
            outputs = forward(runner, plan)
        if plan.num_tokens and process.card.counts["captures"] > num_captures:
            note_fault("A request's step waits for a capture")
        return outputs

    with (
        mock.patch.object(assembly, "_warm_runners", warm_any_runners),
        mock.patch.object(warm_up, "run_step", made_up_step),
        mock.patch.object(ModelRunner, "forward", any_forward),
    ):
        yield
