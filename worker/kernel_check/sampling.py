"""Checks of the ops that choose experts and tokens. Rounding may break a near tie either way."""

from dataclasses import replace

import torch
from torch import Tensor

from ...engine.runner.row_state import sampling_table
from ...engine.types.request import SamplingParams
from ...kernels.interface import PADDING, Routing
from ...kernels.memory import CPU
from .checker import REFERENCE, TOLERANCES, Checker, compare, compare_exactly, ints

_NEAR = 1e-3  # between two logits: far more than float32's rounding moves them
_NUM_LIKELY = 24
# Each filter keeps about three of the likely tokens, and no cut falls near a token's edge.
_SAMPLINGS = (
    SamplingParams(0.0),
    SamplingParams(1.0),
    SamplingParams(0.7, top_k=3),
    SamplingParams(1.0, top_p=0.25),
    SamplingParams(1.0, min_p=0.85),
    SamplingParams(2.0, top_k=16, top_p=0.2),
)


def route(
    check: Checker, logits: Tensor, routing: Routing, load: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Check routing. It counts in a `load` of its own."""
    if routing.bias is not None:
        routing = replace(routing, bias=0.1 * check.randn(len(load)))
    if routing.expert_scales is not None:
        routing = replace(routing, expert_scales=check.randn(len(load)).exp())
    logits = _near_ties_last(check, check.randn(32, len(load)).to(logits.dtype), routing)[:4]
    positions = None if positions is None else ints(0, PADDING, 1, 2)
    load = check.randint(9, len(load)).long()
    with check.of("choosing experts"):
        ours = check.upload(logits), check.upload(routing), check.upload(load)
        expert_ids, weights = check.kernels.route(*ours, check.upload(positions))
        expected_ids, expected_weights = REFERENCE.route(logits, routing, load, positions)
        compare_exactly(expert_ids, expected_ids, "experts")
        compare(weights, expected_weights, TOLERANCES[weights.dtype])
        compare_exactly(ours[2], load, "experts' loads")
    return expert_ids, weights


def check_sampling(check: Checker, vocab_size: int, dtype: torch.dtype) -> None:
    """A few tokens from all over the vocabulary are about as likely, and the rest hardly at all."""
    samplings = [(replace(each, seed=seed), 0) for seed, each in enumerate(_SAMPLINGS)]
    table, count = sampling_table(samplings, CPU), min(_NUM_LIKELY, vocab_size)
    rows, positions = ints(*reversed(range(len(samplings)))), check.randint(4096, len(samplings))
    order = check.randn(len(rows), count).argsort()
    likely = torch.linspace(0, vocab_size - 1, count).long()[order]
    logits = check.randn(len(rows), vocab_size) - 30
    logits = logits.scatter_(1, likely, (torch.arange(count) / -16).expand_as(likely)).to(dtype)
    with check.of("sampling"):
        inputs = check.upload(logits), check.upload(table), check.upload(rows)
        token_ids = check.kernels.sample(*inputs, check.upload(positions)).cpu()
        # With a small head start, a token that lost the reference's race only by rounding wins it.
        logits = logits.float()
        logits[range(len(rows)), token_ids.clamp(0, vocab_size - 1)] += _NEAR
        compare_exactly(token_ids, REFERENCE.sample(logits, table, rows, positions), "tokens")


def check_log_probs(check: Checker, vocab_size: int, dtype: torch.dtype) -> None:
    """Check both rows, then the second alone, as for a beam: unaligned, it has its own kernel."""
    logits, token_ids = (3 * check.randn(2, vocab_size)).to(dtype), check.randint(vocab_size, 2, 3)
    with check.of("log-probs"):
        ours, expected = check.upload(logits), REFERENCE.log_probs(logits.float(), token_ids)
        for lines in (slice(2), slice(1, 2)):
            out = check.kernels.log_probs(ours[lines], check.upload(token_ids[lines]))
            compare(out, expected[lines], TOLERANCES[out.dtype])


def _near_ties_last(check: Checker, logits: Tensor, routing: Routing) -> Tensor:
    """First come the lines whose choices stay the same under a nudge in either direction."""
    nudge, load = _NEAR * check.randn(*logits.shape), torch.zeros(logits.shape[1], dtype=torch.long)
    up, down = (REFERENCE.route(logits + x, routing, load, None)[0] for x in (nudge, -nudge))
    return logits[(up != down).sum(dim=1).argsort(stable=True)]
