"""What requests can ask for, in float32, with transformers as the oracle."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from engines import NATIVE_KERNELS, load, make_engine

from splitserve.client.options import make_request
from splitserve.core.utils.tensors import from_tensor
from splitserve.engine.sampling import prompt_outputs
from splitserve.engine.types.sequence import RequestState
from splitserve.v1 import inference_pb2 as pb
from splitserve.worker.requests.engine_request import make_engine_request

PROMPT = tiny.random_prompt(45, seed=3)
LENGTH = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("float32"))


@pytest.fixture(scope="module")
def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module", params=[*NATIVE_KERNELS[-1:], "reference"])
def ours(folder, request):
    """Small steps that overlap, and a cache that earlier tests have warmed."""
    model = load(folder, request.param)
    return make_engine(model, "max_num_tokens=19", "disable_overlap_scheduler=false")


def run(engine, prompt=PROMPT, ends=(tiny.EOS,), **options):
    """The request's state, and one output for each sequence."""
    request = make_request(prompt, {"max_tokens": LENGTH} | options)
    info = pb.ModelInfo(vocab_size=tiny.VOCAB_SIZE, eos_token_ids=ends)
    state = RequestState(make_engine_request(request, 0, info, {}))
    engine.add_request(state)
    while engine.step():
        pass
    engine.remove_request(state)
    outputs = {}
    for output in engine.scheduler.take_outputs():
        if output.sequence_index in outputs:
            output.prepend(outputs[output.sequence_index])
        outputs[output.sequence_index] = output
    return state, list(outputs.values())


def tokens(engine, **options):
    return run(engine, **options)[1][0].token_ids


def generate(model, prompt=PROMPT, **options):
    options = {"max_new_tokens": LENGTH, "do_sample": False, "pad_token_id": 299} | options
    return model.generate(torch.tensor([prompt]), return_dict_in_generate=True, **options)


def their_tokens(model, **options):
    return generate(model, **options).sequences[0, len(PROMPT) :].tolist()


def openai_penalties(presence, frequency, start):
    def process(ids, scores):
        counts = ids[0, start:].bincount(minlength=tiny.VOCAB_SIZE)
        return scores - frequency * counts - presence * (counts > 0)

    return [process]


def test_each_processor_gives_the_tokens_of_transformers(ours, theirs):
    plain = their_tokens(theirs)
    assert tokens(ours) == plain
    words = [[plain[9]], plain[2:4], [PROMPT[-2], PROMPT[-1], 7]]
    loop = {5: 30.0, 6: 30.0, 7: 30.0}
    their_loop = [[[token_id], bias] for token_id, bias in loop.items()]
    dense = np.random.default_rng(0).normal(size=tiny.VOCAB_SIZE).astype(np.float32)
    ignoring = transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=30)
    cases = [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        ({"repetition_penalty": 3, "prompt_ignore_length": 30}, {"logits_processor": [ignoring]}),
        ({"presence_penalty": -3}, {"logits_processor": openai_penalties(-3, 0, len(PROMPT))}),
        (
            {"presence_penalty": -4, "frequency_penalty": 1.5, "prompt_ignore_length": 10},
            {"logits_processor": openai_penalties(-4, 1.5, 10)},
        ),
        ({"bad_words": words}, {"bad_words_ids": words}),
        ({"bad_words": [[PROMPT[-1], plain[0]]]}, {"bad_words_ids": [[PROMPT[-1], plain[0]]]}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        (
            {"no_repeat_ngram_size": 3, "logit_bias": loop, "repetition_penalty": 1.1},
            {"no_repeat_ngram_size": 3, "sequence_bias": their_loop, "repetition_penalty": 1.1},
        ),
        ({"embedding_bias": dense}, {"logits_processor": [lambda _, s: s + torch.tensor(dense)]}),
        (
            {"min_tokens": 6, "logit_bias": {tiny.EOS: 50}},
            {"min_new_tokens": 6, "sequence_bias": [[[tiny.EOS], 50.0]]},
        ),
    ]
    for options, their_options in cases:
        expected = their_tokens(theirs, **their_options)
        assert tokens(ours, **options) == expected != plain, options


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(("early", "their_early"), [(0, False), (1, True), (2, "never")])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0, -1.0])
def test_beam_search_finds_the_same_sequences_and_scores(
    ours, theirs, width, early, their_early, length_penalty
):
    first = their_tokens(theirs)[0]
    ends = [*range(0, 300, 23), *[first] * (width == 5)]  # so that beams end all along the way
    shared = {"length_penalty": length_penalty, "repetition_penalty": 1.0 + 0.3 * early}
    expected = generate(
        theirs,
        num_beams=width,
        num_return_sequences=width,
        early_stopping=their_early,
        eos_token_id=ends,
        output_scores=True,
        **shared,
    )
    _, outputs = run(ours, ends=ends, beam_width=width, early_stopping=early, **shared)
    lengths = (expected.beam_indices >= 0).sum(dim=1)
    rows = zip(expected.sequences[:, len(PROMPT) :].tolist(), lengths, strict=True)
    assert [output.token_ids for output in outputs] == [row[:length] for row, length in rows]
    scores = [output.beam_score for output in outputs]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)


def test_widths_and_diversity_follow_a_search_written_out_by_hand(ours, theirs):
    def search(widths, rate):
        beams = [(0.0, [])]
        for width in widths:
            candidates = []
            for place, (score, ids) in enumerate(beams):
                line = theirs(torch.tensor([PROMPT + ids])).logits[0, -1].log_softmax(-1).tolist()
                candidates += [
                    (score + p + rate * place, score + p, [*ids, t]) for t, p in enumerate(line)
                ]
            beams = [candidate[1:] for candidate in sorted(candidates, reverse=True)[:width]]
        return [ids for _, ids in sorted(beams, reverse=True)]

    found = []
    for rate in (0, 1.5):
        options = {"beam_width_array": [2, 5, 3], "beam_search_diversity_rate": rate}
        found.append([o.token_ids for o in run(ours, ends=(), max_tokens=5, **options)[1]])
        assert found[-1] == search([2, 5, 3, 3, 3], rate)
    assert found[0] != found[1]


@pytest.mark.parametrize("options", [{}, {"n": 2, "temperature": 1}, {"beam_width": 2}], ids=str)
def test_log_probs_logits_and_hidden_states_are_the_models_own(ours, theirs, options):
    wants = {"logprobs": 3, "prompt_logprobs": 2, "logprob_token_ids": [9, 200]}
    wants |= {f"return_{x}": True for x in ("context_logits", "generation_logits", "hidden_states")}
    state, outputs = run(ours, repetition_penalty=1.5, **wants, **options)
    prompt = state.prompt_result
    for output in outputs:
        ids = PROMPT + output.token_ids
        expected = theirs(torch.tensor([ids[:-1]]), output_hidden_states=True)
        for actual, tensor in (
            ([*prompt.context_logits, *(d.logits for d in output.details[1:])], expected.logits),
            (
                [*prompt.context_hidden_states, *(d.hidden_state for d in output.details[1:])],
                expected.hidden_states[-1],
            ),
        ):
            np.testing.assert_allclose([from_tensor(t) for t in actual], tensor[0], atol=2e-4)
        first = from_tensor(output.details[0].logits)
        np.testing.assert_allclose(first, expected.logits[0, len(PROMPT) - 1], atol=2e-4)

        log_probs = [*prompt.prompt_log_probs, *output.log_probs]
        details = [*prompt.prompt_log_prob_details, *(d.log_probs for d in output.details)]
        lines = expected.logits[0].log_softmax(-1)
        for at, (line, log_prob, each) in enumerate(zip(lines, log_probs, details, strict=True), 1):
            top = line.topk(2 if at < len(PROMPT) else 3)
            assert each.top_token_ids == top.indices.tolist()
            assert each.rank == 1 + (line > line[ids[at]]).sum()
            assert [log_prob, *each.top_log_probs, *each.named_log_probs] == pytest.approx(
                line[[ids[at], *top.indices.tolist(), 9, 200]].tolist(), abs=2e-4
            )


def test_only_the_prompt_before_the_first_scored_token_comes_from_the_cache(ours):
    prompt = tiny.random_prompt(100, seed=8)
    whole = run(ours, prompt, max_tokens=0, prompt_logprobs=0)[0]
    part = run(ours, prompt, max_tokens=0, prompt_logprobs=0, prompt_log_probs_start=65)[0]
    assert part.stats.num_cached_tokens == 64
    scores = [state.prompt_result.prompt_log_probs[-35:] for state in (whole, part)]
    assert len(part.prompt_result.prompt_log_probs) == 35
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_scoring_a_long_prompt_holds_few_lines_of_logits(folder, monkeypatch):
    model, heights = load(folder), []
    linear = model.kernels.linear

    def measure(x, layer):
        heights.append(len(x) if layer is model.head else 0)
        return linear(x, layer)

    monkeypatch.setattr(model.kernels, "linear", measure)
    engine = make_engine(model, "max_num_tokens=4000")
    state, _ = run(engine, tiny.random_prompt(3000, seed=1), max_tokens=0, prompt_logprobs=5)
    assert len(state.prompt_result.prompt_log_probs) == 2999
    assert max(heights) == prompt_outputs.MAX_LINES < 100


@pytest.mark.parametrize("pooling", [pb.POOLING_LAST, pb.POOLING_MEAN])
def test_pooling(ours, theirs, pooling):
    states = theirs.model(torch.tensor([PROMPT])).last_hidden_state[0]
    pooled = run(ours, max_tokens=0, pooling=pooling)[0].prompt_result.pooled_hidden_state
    expected = states.mean(0) if pooling == pb.POOLING_MEAN else states[-1]
    np.testing.assert_allclose(pooled, expected, atol=2e-4)


def test_position_ids_turn_the_keys_and_keep_their_blocks_apart(ours, theirs):
    positions = [*range(20), *range(500, 550, 2)]
    plain, ids = tokens(ours), list(PROMPT)
    for step in range(LENGTH):
        at = torch.tensor([positions + list(range(549, 549 + step))])
        logits = theirs(torch.tensor([ids]), position_ids=at, attention_mask=torch.ones_like(at))
        ids.append(int(logits.logits[0, -1].argmax()))
    assert tokens(ours, ends=(), position_ids=positions) == ids[len(PROMPT) :] != plain
    assert tokens(ours) == plain


def chi_square_p(seen, probabilities):
    assert seen[probabilities == 0].sum() == 0
    expected = probabilities.double() * seen.sum()
    is_common = expected >= 5
    seen, expected = (
        torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (seen, expected)
    )
    statistic = ((seen - expected) ** 2 / expected)[expected > 0].sum()
    return torch.special.gammaincc(((expected > 0).sum() - 1) / 2, statistic / 2)


def test_sampled_pairs_follow_the_exact_distribution(ours, theirs):
    """The second token's top-p has decayed, unless the first reset it."""
    options = {"temperature": 0.9, "top_k": 12, "min_p": 0.05, "repetition_penalty": 1.3}

    def distribution(ids, top_p):
        out = generate(
            theirs,
            ids,
            do_sample=True,
            max_new_tokens=1,
            output_scores=True,
            top_p=top_p,
            **options,
        )
        return out.scores[0][0].softmax(-1)

    first = distribution(PROMPT, 0.95)
    reset = int(first.argmax())
    exact = torch.zeros(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE)
    for token_id in first.nonzero()[:, 0].tolist():
        top_p = 0.95 if token_id == reset else 0.6
        exact[token_id] = first[token_id] * distribution([*PROMPT, token_id], top_p)

    decay = {"top_p": 0.95, "top_p_decay": 0.5, "top_p_min": 0.6, "top_p_reset_ids": reset}
    seen = torch.zeros_like(exact)
    for seed in range(20):
        for output in run(ours, ends=(), max_tokens=2, n=128, seed=seed, **options, **decay)[1]:
            seen[tuple(output.token_ids)] += 1
    assert chi_square_p(seen.flatten(), exact.flatten()) > 1e-3
    assert chi_square_p(seen.flatten(), (exact**1.3 / (exact**1.3).sum()).flatten()) < 1e-3
