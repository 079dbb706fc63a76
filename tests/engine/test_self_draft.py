"""A model drafts from a copy of itself on its own KV, and by default only where that pays."""

from dataclasses import replace

import pytest
import tiny
import variants
from engines import load, make_engine, new_request, run_requests, worker_settings

from splitserve.cluster.local import share_out
from splitserve.core.config.loading import load_settings
from splitserve.core.utils import machine
from splitserve.core.utils.errors import SetupError
from splitserve.engine.spec_decode import costs
from splitserve.engine.spec_decode.costs import Curve, StepCosts
from splitserve.engine.spec_decode.lengths import AdaptiveLengths
from splitserve.engine.spec_decode.self_draft import SelfDrafter
from splitserve.engine.types.kv_connector import KvConnector
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.runner import RunnerRequest, RunnerSequence
from splitserve.engine.types.scheduler_output import (
    NewRow,
    SamplingParams,
    SchedulerOutput,
    TableUpdate,
)
from splitserve.entrypoints.worker import default_drafter
from splitserve.models.config.checkpoint import find_checkpoint

FIXED = "speculative_config={decoding_type: SelfDraft, max_draft_len: 3, adaptive_draft_len: false}"


def sampled_requests():
    return [
        new_request(tiny.random_prompt(n, n), 40, SamplingParams(1.0, seed=n), wants_log_probs=True)
        for n in (1, 30, 47)
    ]


@pytest.mark.parametrize("family", variants.DISTINCT)
def test_a_family_drafts_for_itself_and_changes_no_bit(family):
    model, copy = (load(variants.folder_of(family), quantization=q) for q in (None, "int8"))
    engine = make_engine(replace(model, self_draft=copy), FIXED)
    expected = run_requests(make_engine(model), sampled_requests())
    assert run_requests(engine, sampled_requests()) == expected
    assert engine.scheduler.totals.num_accepted_tokens > 30


@pytest.mark.parametrize(
    "limit",
    [
        "kv_cache_config.max_tokens=192",
        "kv_cache_config.max_attention_window=[24]",
        "kv_cache_config.dtype=int8",
    ],
)
@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_no_answer_reads_the_kv_of_a_wrong_copy(tiny_model, tmp_path, limit, policy):
    model = load(tiny_model)
    wrong = load(tiny.write_model(tmp_path / "wrong", seed=1, dtype=model.dtype))
    sets = limit, f"scheduler_config.capacity_scheduler_policy={policy}", "max_num_tokens=48"

    def two_turns(engine):
        """The second goes on from the first's answers, in its cached blocks."""
        prompts, turns = [tiny.random_prompt(n, n) for n in (1, 30, 47)], []
        for options in ({}, {"num_sequences": 2}):
            sampling = SamplingParams(1.0, seed=0)
            states = [
                new_request(p, 21, sampling, wants_log_probs=True, **options) for p in prompts
            ]
            turns.append(run_requests(engine, states))
            prompts = [state.sequences[0].token_ids for state in states]
        return turns

    engine = make_engine(replace(model, self_draft=wrong), FIXED, *sets)
    assert two_turns(engine) == two_turns(make_engine(model, *sets))
    assert sum(step.stats.num_draft_tokens for step in engine.finished) > 50
    assert policy == "MAX_UTILIZATION" or not engine.scheduler.totals.num_preemptions


def test_a_draft_model_that_may_draft_nothing_is_refused():
    config = "{decoding_type: DraftTarget, speculative_model: m, max_draft_len: 0}"
    with pytest.raises(SetupError, match="loaded for nothing"):
        worker_settings(f"speculative_config={config}")


def test_tokens_are_given_out_before_the_next_draft_is_made(tiny_model):
    model = load(tiny_model)
    engine, steps = make_engine(replace(model, self_draft=model), FIXED), []
    drafter = engine.runner.speculator.drafters[-1]
    run, drafter._run = drafter._run, lambda chunks: steps.append(chunks) or run(chunks)
    engine.add_request(state := new_request([1, 2, 3], 9))
    engine.step()
    assert engine.scheduler.take_outputs()[0].token_ids
    assert not steps
    engine.scheduler.drop_sequence(state, 0)  # its blocks may now be another's
    engine.step()
    assert not steps


def test_a_step_that_a_handed_over_request_may_join_has_no_drafts(tiny_model):
    model = load(tiny_model)
    engine = make_engine(replace(model, self_draft=model), FIXED)
    engine.add_request(new_request([1, 2, 3], 30))
    for index in range(4):
        if index == 2:
            engine.add_request(new_request([4], 1, connector=KvConnector(is_due=lambda: False)))
        engine.step()
    assert [step.stats.num_drafts for step in engine.finished] == [0, 1, 0, 1]


def scripted(margins, length=10, num_blocks=8):
    """A drafter whose copy always says 7, and a sequence."""
    margins, request = iter(margins), EngineRequest([1] * length, 1000)
    drafter = SelfDrafter(lambda chunks: [(7, next(margins))], lambda count: 0.35, [16])
    tables = [TableUpdate(0, 0, 0, [0] * num_blocks)]
    drafter.follow(SchedulerOutput([], [NewRow(0, SamplingParams(), 0)], tables))
    return drafter, RunnerSequence(RunnerRequest(request), request, 0, 0, [1] * length)


def test_a_draft_ends_at_a_near_tie_and_at_the_end_of_its_blocks():
    drafter, sequence = scripted([5, 5, 0.01, 5, 5])
    assert drafter.propose({sequence: 5})[0].token_ids == [7] * 3
    drafter, sequence = scripted([5] * 5, length=15, num_blocks=1)
    assert drafter.propose({sequence: 5})[0].token_ids == [7] * 2  # it writes to 14 and 15


def test_a_draft_ends_when_a_borrowed_core_is_taken_back():
    drafter, sequence = scripted([5] * 5)
    drafter._cores.now = iter([1, 1, 1, 0.5]).__next__
    assert drafter.propose({sequence: 5})[0].token_ids == [7] * 2


def test_it_steps_aside_for_large_batches_long_contexts_and_wrong_drafts():
    curve = Curve([1, 8, 16], [1.0, 1.1, 2.2])
    lengths = AdaptiveLengths(StepCosts(curve, curve, lambda length: length / 1000))

    def chosen(drafter, sequence, count=1):
        return lengths.choose(drafter, [sequence] * count, count, 16)[1]

    def pass_time(drafter, duration_s, others_busy_s):
        since, busy_s = drafter._cores._last
        drafter._cores._last = since - duration_s, busy_s - others_busy_s
        drafter.follow(SchedulerOutput())

    drafter, sequence = scripted([5] * 1000)
    assert chosen(drafter, sequence) == 5
    drafter._cores.now = lambda: 0.5
    assert chosen(drafter, sequence) == 0
    pass_time(drafter, 3, others_busy_s=1.5)
    drafter._cores.now = lambda: 1.0
    assert chosen(drafter, sequence) == 0  # for a while after the cores are back
    pass_time(drafter, 60, others_busy_s=0.1)
    assert chosen(drafter, sequence) == 5
    assert chosen(drafter, sequence, count=32) == 0
    assert chosen(*scripted([], length=20_000)) == 0
    for _ in range(20):
        drafter.propose({sequence: 1})
        sequence.token_ids.append(8)
    assert chosen(drafter, sequence) == 0


def test_a_disturbed_timing_raises_no_other_counts_cost():
    curve = costs._time(lambda count: {3: 5.0, 12: 1.5}.get(count, 1.0), most=12)
    assert [curve(count) for count in (1, 3, 8, 12)] == pytest.approx([1, 1, 1, 1.5], abs=0.01)
    assert costs.copy_step_s(StepCosts(curve, curve), 0.5, 12) == pytest.approx(0.54 + 0.5)


def chosen_for(folder, *sets, **options):
    settings, checkpoint = worker_settings(*sets), find_checkpoint(str(folder))
    model = load(folder, quantization=settings.quantization, **options)
    model, settings = default_drafter.with_drafter(checkpoint, model, settings, lambda part: None)
    kind = settings.speculative_config.decoding_type
    assert (model.self_draft is not None) == (kind == "SelfDraft")
    return kind


@pytest.mark.parametrize(
    ("sets", "kind"),
    [
        ([], "SelfDraft"),
        (["speculative_config.decoding_type=AUTO"], "SelfDraft"),
        (["speculative_config.decoding_type=NGram"], "NGram"),
        (["quantization=int8"], "NGram"),
        (["speculative_config=null"], None),
        (["speculative_config.max_draft_len=0"], None),
        (["disable_overlap_scheduler=false"], None),
    ],
)
def test_the_default_for_a_model_of_some_size(tiny_model, monkeypatch, sets, kind):
    monkeypatch.setattr(default_drafter, "_SMALLEST_BYTES", 0)
    assert chosen_for(tiny_model, *sets) == kind


def test_the_default_steps_aside_for_a_tiny_model_or_short_memory(tiny_model, monkeypatch):
    assert chosen_for(tiny_model) is None
    monkeypatch.setattr(default_drafter, "_SMALLEST_BYTES", 0)
    assert chosen_for(tiny_model, kernels="reference") is None
    monkeypatch.setattr(machine, "memory_bytes", lambda: 2 * load(tiny_model).parameters.size_bytes)
    assert chosen_for(tiny_model) == "NGram"


@pytest.mark.parametrize(
    ("cache_size", "memory", "available", "kind"),  # in sizes of the model, whose copy takes half
    [
        (9, 3, 9, "SelfDraft"),  # four workers share both
        (1.2, 3, 9, "NGram"),  # each has its own copy
        (1.2, 5.1, 9, "SelfDraft"),
        (0, 9, 9, "NGram"),  # each has its own of both
        (0, 10.1, 0.6, "SelfDraft"),
        (9, 9, 0.4, "NGram"),
    ],
)
def test_the_default_counts_the_memory_of_all_workers(
    tiny_model, tmp_path, monkeypatch, cache_size, memory, available, kind
):
    monkeypatch.setenv("SPLITSERVE_WEIGHT_CACHE", str(tmp_path))
    size_bytes = load(tiny_model).parameters.size_bytes
    monkeypatch.setattr(default_drafter, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(machine, "memory_bytes", lambda: memory * size_bytes)
    monkeypatch.setattr(machine, "available_bytes", lambda: available * size_bytes)
    counts = {"context": 2, "generation": 2, "mixed": 0, "encoder": 0}
    for name, value in share_out(load_settings(), counts, [])[0].environment.items():
        monkeypatch.setenv(name, value)
    limit = int(cache_size * size_bytes)
    assert chosen_for(tiny_model, f"weight_cache_size={limit}", cache_size_bytes=limit) == kind


@pytest.mark.parametrize(
    ("sets", "num_files"),
    [([], 1), ([FIXED], 1), (["speculative_config=null"], 0), (["quantization=int8"], 0)],
)
def test_a_waiting_worker_packs_the_copy_only_if_it_will_be_used(
    tiny_model, tmp_path, monkeypatch, sets, num_files
):
    monkeypatch.setenv("SPLITSERVE_WEIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(default_drafter, "_SMALLEST_BYTES", 0)
    checkpoint = find_checkpoint(str(tiny_model))
    default_drafter.pack_copy(checkpoint, worker_settings(*sets), load(tiny_model))
    packed = [path.stat().st_ino for path in tmp_path.iterdir()]
    chosen_for(tiny_model, *sets)
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == packed
    assert len(packed) == num_files


@pytest.mark.parametrize(
    ("sets", "kernels", "message"),
    [
        ([], "reference", "without the native CPU kernels"),
        (["quantization=int8"], "auto", "quantized already"),
        (["tensor_parallel_size=2"], "auto", "with several ranks"),
    ],
)
def test_self_draft_is_refused_by_name(tiny_model, sets, kernels, message):
    with pytest.raises(SetupError, match=f"SelfDraft cannot be used .*{message}"):
        chosen_for(tiny_model, FIXED, *sets, kernels=kernels)
