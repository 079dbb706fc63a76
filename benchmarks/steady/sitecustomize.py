"""On a worker's PYTHONPATH, this has each step take a set time, however fast the machine is."""

import sys
import time

_STEP_S, _TOKEN_S = 0.01, 0.0005  # near those of 135M on one Zen 5 core

if {"context", "generation", "mixed"} & set(sys.orig_argv):
    from splitserve.engine.runner.model_runner import ModelRunner
    from splitserve.engine.types.runner import Forward
    from splitserve.engine.types.scheduler_output import SchedulerOutput

    _forward = ModelRunner.forward

    def forward(self: ModelRunner, step: SchedulerOutput) -> Forward:
        end = time.monotonic() + _STEP_S + _TOKEN_S * step.num_tokens
        result = _forward(self, step)
        time.sleep(max(0.0, end - time.monotonic()))
        return result

    ModelRunner.forward = forward
