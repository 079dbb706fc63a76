"""The native ops on a recurrent state, against the reference."""

import pytest
import torch
from native_ops import REFERENCE, assert_close, each_path
from scans import KINDS, Recurrence, check_against, check_that_chunks_change_no_bit

from splitserve.kernels.interface import NO_STATE
from splitserve.kernels.selection import select_kernels

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_path
@each_kind
def test_results_and_states_are_the_references(name, kind):
    ours = Recurrence(kind, select_kernels(name, 2))
    check_against(ours, Recurrence(kind, REFERENCE), assert_close)


@each_path
@each_kind
def test_chunks_batches_and_a_stored_state_change_no_bit(name, kind):
    check_that_chunks_change_no_bit(Recurrence(kind, select_kernels(name, 2)))


@each_path
@pytest.mark.parametrize("step", [-100, -12, 30, 1000])
def test_very_short_and_very_long_steps_keep_their_digits(name, step):
    results = []
    for kernels in (select_kernels(name, 1), REFERENCE):
        op = Recurrence("mamba", kernels)
        op.tokens[..., -6:] = step
        op.run((range(1), NO_STATE, {0: 0}))
        results.append(op.states[0])
    torch.testing.assert_close(*results, atol=1e-30, rtol=1e-5)
