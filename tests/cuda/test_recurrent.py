"""The ops on a recurrent state, against the reference."""

import pytest
import torch
from gpu import ON_GPU, REFERENCE, assert_close, each_dtype, triton_kernels
from scans import KINDS, Recurrence, check_against, check_that_chunks_change_no_bit

SIZES = {"key_size": 128, "value_size": 128} if ON_GPU else {"key_size": 5, "value_size": 6}
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_dtype
@each_kind
def test_results_and_states_are_the_references(kind, dtype):
    ours = Recurrence(kind, triton_kernels(), dtype, **SIZES)
    theirs = Recurrence(kind, REFERENCE, **SIZES)
    theirs.tokens = theirs.tokens.to(dtype)
    check_against(
        ours, theirs, lambda actual, expected: assert_close(actual, expected, actual.dtype)
    )


@pytest.mark.parametrize("kind", ["conv of 4", "kda"])
def test_a_head_may_take_several_programs(kind):
    sizes = {"key_size": 130, "value_size": 70 if kind.startswith("conv") else 20}
    ours, theirs = (Recurrence(kind, each, **sizes) for each in (triton_kernels(), REFERENCE))
    check_against(ours, theirs, lambda *both: assert_close(*both, torch.float32))


@each_kind
def test_chunks_batches_and_a_stored_state_change_no_bit(kind):
    check_that_chunks_change_no_bit(Recurrence(kind, triton_kernels(), torch.float16, **SIZES))
