"""Keeping start-up short. The interpreter would take minutes over a default worker's warm-up."""

import contextlib
from unittest import mock

from splitserve.engine import build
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
    warm_runners, run_step, forward = build._warm_runners, warm_up.run_step, ModelRunner.forward

    def warm_any_runners(model, kv, *others):
        with _skipping_kernels(len(kv[0].blocks) == 1):  # the trial, before the pool is sized
            return warm_runners(model, kv, *others)

    def made_up_step(runner, step):
        with _skipping_kernels(sum(len(chunk.token_ids) for chunk in step.chunks) > _MOST_TOKENS):
            return run_step(runner, step)

    def any_forward(runner, step):
        only_captures = all(c.position == PADDING and c.samples for c in step.chunks)
        num_captures = process.card.counts["captures"]
        with _skipping_kernels(only_captures):
            outputs = forward(runner, step)
        if step.num_tokens and process.card.counts["captures"] > num_captures:
            note_fault("A request's step waits for a capture")
        return outputs

    with (
        mock.patch.object(build, "_warm_runners", warm_any_runners),
        mock.patch.object(warm_up, "run_step", made_up_step),
        mock.patch.object(ModelRunner, "forward", any_forward),
    ):
        yield
