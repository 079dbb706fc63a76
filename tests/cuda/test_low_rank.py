"""LoRAs, virtual tokens and drafts on the Triton backend."""

import numpy as np
import tiny
import torch
from engines import load, make_engine, new_request, run_requests
from gpu import DEVICE, REFERENCE, assert_close, each_dtype, ints, randn, triton_kernels

from splitserve.core.adapters.embeddings import Embeddings
from splitserve.engine.types.request import AdapterInput
from splitserve.kernels.low_rank import NO_SLOT, LowRank, LowRankBatch, LowRankSlots


@each_dtype
def test_each_token_gets_its_own_lora_whatever_its_batch(dtype):
    torch.manual_seed(0)
    slots = LowRankSlots((2, 3, 1000), 20, dtype, torch.device(DEVICE))

    def part(rank, first, count):
        return LowRank(torch.randn(rank, 150) / 12, torch.randn(rank, count) / 4, 0.5, first)

    slots.fill(0, [(1, part(20, 0, 140)), (1, part(1, 147, 23)), (1, part(3, 140, 7))])
    slots.fill(2, [(0, part(2, 0, 170)), (1, part(16, 147, 23))])
    token_slots = ints([0, 2, NO_SLOT, 1, *[2] * 14, 0])
    x, start = randn(19, 150, dtype=dtype), randn(19, 170, dtype=dtype)
    out, expected, kernels = start.clone(), start.float(), triton_kernels()
    kernels.add_low_rank(out, x, LowRankBatch(slots, token_slots), 1)
    expected = expected.clone()
    REFERENCE.add_low_rank(expected, x, LowRankBatch(slots, token_slots), 1)
    assert_close(out, expected, dtype)
    assert torch.equal(out[2:4], start[2:4])
    assert not torch.equal(out[:2], start[:2])
    alone = start[18:].clone()
    kernels.add_low_rank(alone, x[18:].clone(), LowRankBatch(slots, token_slots[18:].clone()), 1)
    assert torch.equal(alone, out[18:])


def test_virtual_tokens_and_a_draft_model_change_no_deterministic_bit(tmp_path):
    model = load(tiny.write_model(tmp_path, num_hidden_layers=1), triton_kernels(True))
    rows = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)

    def run(engine):
        own = AdapterInput(embeddings=Embeddings(tiny.VOCAB_SIZE, rows), has_inline_embeddings=True)
        state = new_request([1, 301, 300, 2], 4, wants_log_probs=True, adapter=own)
        return run_requests(engine, [state, new_request([5, 6], 4, wants_log_probs=True)])

    config = "{decoding_type: DraftTarget, speculative_model: draft, adaptive_draft_len: false}"
    engine = make_engine(model.with_draft(model), f"speculative_config={config}")
    answers = run(engine)
    assert answers == run(make_engine(model))
    assert engine.scheduler.totals.num_accepted_tokens >= 2
    assert answers[0][0] == run(make_engine(load(tmp_path, "reference")))[0][0]
