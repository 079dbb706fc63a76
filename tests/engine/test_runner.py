"""What passes from the scheduler to a real runner, and what the runner keeps of it."""

import dataclasses
import gc
import operator
import weakref

import adapters
import msgspec
import numpy as np
import pytest
from engines import load, make_engine, new_request
from tiny import VOCAB_SIZE, random_prompt

from splitserve.core.adapters.adapter import Adapter
from splitserve.core.adapters.embeddings import Embeddings
from splitserve.distributed.connection import encode, read_step
from splitserve.engine.types.logits_processor import LogitsProcessor
from splitserve.engine.types.request import AdapterInput, BeamParams, PromptOutputOptions
from splitserve.engine.types.sampler_output import OutputOptions
from splitserve.engine.types.scheduler_output import (
    Chunk,
    ChunkStates,
    Encoded,
    SamplingParams,
    SchedulerOutput,
    VirtualTokens,
)

OVERLAP = "disable_overlap_scheduler=false"
NGRAM = "speculative_config={decoding_type: NGram, adaptive_draft_len: false}"
DRAFT_MODEL = (
    "speculative_config={decoding_type: DraftTarget, speculative_model: draft, "
    "adaptive_draft_len: false}"
)
SMALL_POOL = ("kv_cache_config.max_tokens=96", "kv_cache_config.tokens_per_block=16")


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


class Tracked(LogitsProcessor):
    """It changes no logit. Its forks are in `alive` for as long as anything refers to them."""

    def __init__(self, alive):
        self.alive, self.length = alive, None

    def process(self, token_ids, update):
        self.length = len(token_ids)

    def fork(self):
        self.alive.add(fork := Tracked(self.alive))
        return fork


def run(engine):
    while engine.step():
        pass


# Steps are plain data


def typed(value):
    """In a form that equals another only if all types, shapes and values are the same."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), [typed(getattr(value, f.name)) for f in dataclasses.fields(value)]
    return type(value), list(map(typed, value)) if isinstance(value, list | tuple) else value


def as_received(step):
    data = encode(step=step)
    assert int.from_bytes(data[:8], "little") == len(data) - 8
    return read_step(msgspec.msgpack.decode(data[8:])["step"])


def never_set(records):
    names = (field.name for field in dataclasses.fields(records[0]))
    return {name for name in names if not any(getattr(record, name) for record in records)}


def test_every_step_reaches_another_rank_unchanged(model, tiny_model, tmp_path, monkeypatch):
    weights = adapters.read(tiny_model, model, adapters.write_lora(tiny_model, tmp_path))
    lora = Adapter(weights.SerializeToString())
    rows = np.random.default_rng(0).normal(size=(3, model.config.hidden_size)).astype(np.float32)
    table = AdapterInput(embeddings=Embeddings(VOCAB_SIZE, rows), has_inline_embeddings=True)
    sampling = SamplingParams(0.7, 20, 0.9, seed=2**64 - 1, min_p=0.01)
    states = [
        new_request(random_prompt(21, 0), 6, beams=BeamParams([3], 2)),
        new_request([1, 2], 6, sampling, 2, logits_processors=[Tracked(set())]),
        new_request([3, 4], 6, adapter=AdapterInput(lora.digest, lora), wants_log_probs=True),
        new_request([5, VOCAB_SIZE + 2, 6, VOCAB_SIZE], 6, adapter=table),
        new_request(random_prompt(40, 1), 2, prompt_outputs=PromptOutputOptions(OutputOptions(1))),
        new_request([7, 8], 6, position_ids=[10, 20]),
        new_request(list(range(VOCAB_SIZE)), 6),  # whatever it samples, lookup has a draft
    ]
    engine, pairs = make_engine(model, "max_num_tokens=24", NGRAM), []
    forward = engine.runner.forward

    def record(step):
        pairs.append((step, typed(step), typed(as_received(step))))
        return forward(step)

    monkeypatch.setattr(engine.runner, "forward", record)
    for state in states:
        engine.add_request(state)
    run(engine)
    assert [state.failure for state in states] == [None] * len(states)
    assert len(pairs) == engine.scheduler.totals.num_steps
    for _, sent, received in pairs:
        assert received == sent

    steps = [step for step, *_ in pairs]
    chunks = [chunk for step in steps for chunk in step.chunks]
    assert never_set(steps) == {"is_eager"}
    assert never_set(chunks) - {"lora_slot"} == {"encoded", "states"}  # the next test has those
    assert {chunk.lora_slot for chunk in chunks} == {None, 0}


def test_a_step_with_media_and_states_reaches_another_rank_unchanged():
    rows = np.arange(24, dtype=np.float32).reshape(4, 6)[::2, ::2]  # not contiguous
    chunks = [
        Chunk(0, 0, [0, 0], True, virtual=VirtualTokens([0, 1], rows, [[0, 0, 0], [0, 0, 1]])),
        Chunk(1, 3, [5], True, encoded=Encoded(3, np.array([[True, False, True]]))),
        Chunk(2, 3, [5], False, encoded=Encoded(3, None)),
        Chunk(3, 31, [5, 6], True, states=ChunkStates(4, {32: 7, 33: 4}, True)),
    ]
    step = SchedulerOutput(chunks, is_eager=True)
    assert typed(as_received(step)) == typed(step)


# The runner's own state


@pytest.mark.parametrize("num_steps", [0, 1, 4, 1000])
@pytest.mark.parametrize(
    "setting",
    [OVERLAP, "pipeline_parallel_size=2", NGRAM, DRAFT_MODEL],
    ids=["overlap", "stages", "lookup", "draft model"],
)
def test_nothing_is_kept_of_a_request_that_is_removed_at_any_time(model, setting, num_steps):
    model = model.with_draft(model) if setting == DRAFT_MODEL else model
    engine, alive = make_engine(model, "max_num_tokens=32", setting), weakref.WeakSet()
    kinds = [
        {},
        {"num_sequences": 2},
        {"beams": BeamParams([3, 2], 2)},
        {"prompt_outputs": PromptOutputOptions(OutputOptions(1))},
    ]
    states = [
        new_request(random_prompt(20, index), 8, logits_processors=[Tracked(alive)], **kind)
        for index, kind in enumerate(kinds)
    ]
    alive.update(state.request for state in states)
    for state in states:
        engine.add_request(state)
    for _ in range(num_steps):
        engine.step()
    assert (len(alive) > len(states)) == bool(num_steps)
    while states:
        engine.remove_request(state := states.pop())
        assert state.failure is None
    run(engine)
    engine.scheduler.take_outputs()
    del state
    gc.collect()
    assert not list(alive)


@pytest.mark.parametrize("widths", [[4], [4, 4, 2]], ids=["steady", "narrowing"])
@pytest.mark.parametrize("sets", [(), (OVERLAP,), SMALL_POOL], ids=["plain", "overlap", "cramped"])
def test_a_beam_search_keeps_two_generations_of_sequences_at_most(model, sets, widths):
    engine, alive = make_engine(model, *sets), weakref.WeakSet()
    fields = {"beams": BeamParams(widths, 1), "logits_processors": [Tracked(alive)]}
    engine.add_request(state := new_request(random_prompt(20, 0), 40, **fields))
    generations, counts = [], []
    while engine.step():
        generations.append({processor.length for processor in alive} - {None})
        counts.append(len(alive))
    assert (state.failure, max(generations[-1])) == (None, 20 + 39)
    assert max(map(len, generations)) == 2
    assert max(counts) == 2 * max(widths)


@pytest.mark.parametrize("budget", [5, 64], ids=["split over steps", "together"])
def test_beams_get_the_same_scores_beside_any_other_lines(model, budget):
    kinds = [
        {"beams": BeamParams([3], 3), "wants_log_probs": True},
        {"beams": BeamParams([3], 3), "logits_processors": [Tracked(set())]},
        {"num_sequences": 2},
        {"beams": BeamParams([2, 4], 4), "token_outputs": OutputOptions(2)},
    ]

    def answers(indices):
        engine = make_engine(model, f"max_num_tokens={budget}")
        states = [new_request(random_prompt(4, i), 5, **kinds[i]) for i in indices]
        for state in states:
            engine.add_request(state)
        run(engine)
        outputs = engine.scheduler.take_outputs()
        parts = ([output for output in outputs if output.state is state] for state in states)
        read = operator.attrgetter("token_ids", "log_probs", "details", "beam_score")
        by_index = operator.attrgetter("sequence_index")
        return [list(map(read, sorted(own, key=by_index))) for own in parts]

    together = answers(range(4))
    assert together == [answers([index])[0] for index in range(4)]
    for _, log_probs, _, score in together[0]:
        assert score == pytest.approx(sum(log_probs) / 5)
