"""torch's profiler around a real engine."""

import pytest
import torch
from engines import load, make_engine, new_request, run_requests
from profiles import events_in, marks_in, steps_in
from tiny import random_prompt

from splitserve.engine.stats import profile as profile_module
from splitserve.engine.stats.profile import Profile, ProfileOptions, prepare_profiler
from splitserve.engine.types.scheduler_output import SamplingParams


def make_requests():
    """Three steps of prompt, and five that decode."""
    return [new_request(random_prompt(40, 0), 6, SamplingParams(1.0, seed=1), wants_log_probs=True)]


@pytest.fixture(scope="module")
def model(tiny_model):
    prepare_profiler()
    return load(tiny_model)


@pytest.fixture
def run(model, tmp_path):
    """Whatever becomes of the profile, the answer is the same and torch's profiler is left off."""

    def run(*sets, folder=tmp_path, **options):
        engine = make_engine(model, "max_num_tokens=16", *sets)
        options = ProfileOptions(folder / "p", **options)
        profile = engine.observer = Profile(options, engine.scheduler.totals, engine.heartbeat)
        answer = run_requests(engine, make_requests())
        assert not torch.autograd._profiler_enabled()
        assert answer == run_requests(make_engine(model), make_requests())
        return profile

    return run


def files_of(profile):
    profile.stop()
    return profile.wait_for_files()


@pytest.mark.parametrize("piece_s", [0, 60])
def test_a_trace_has_every_step_until_it_is_stopped(run, monkeypatch, tmp_path, piece_s):
    monkeypatch.setattr(profile_module, "_PIECE_S", piece_s)
    profile = run()
    assert not profile.is_over
    (path,) = files_of(profile)
    assert list(tmp_path.iterdir()) == [path]
    assert steps_in(path) == list(range(1, 9))
    title = "step 1 (prefill): 16 tokens of 1 prompts, 0 decoding"
    assert marks_in(path)[:6] == ["schedule", title, "forward", "sample", "update", "schedule"]


def test_drafting_has_a_span_of_its_own(run):
    (path,) = files_of(run("speculative_config.decoding_type=NGram"))
    assert marks_in(path)[4:7] == ["update", "schedule", "draft"]


@pytest.mark.parametrize("overlaps", [False, True])
def test_it_ends_by_itself_after_a_count_of_steps(run, overlaps):
    options = {"with_stack": True, "record_shapes": True, "with_memory": True}
    profile = run(f"disable_overlap_scheduler={not overlaps}", start_step=3, num_steps=2, **options)
    assert profile.is_over
    (path,) = profile.wait_for_files()
    assert steps_in(path) == [3, 4]
    events = events_in(path)
    assert any("scheduler.py" in event["name"] for event in events)
    assert any("Input Dims" in event.get("args", {}) for event in events)
    assert any(event["name"] == "[memory]" for event in events)


def test_each_phase_has_a_trace_and_a_count_of_its_own(run):
    traces = {p.name: steps_in(p) for p in run(by_stage=True, num_steps=2).wait_for_files()}
    assert traces == {"p-prefill.trace.json.gz": [1, 2], "p-decode.trace.json.gz": [4, 5]}


def test_a_forgotten_profile_ends_at_its_limit(run, monkeypatch):
    monkeypatch.setattr(profile_module, "_PIECE_S", 0)
    monkeypatch.setattr(profile_module, "MAX_PROFILE_BYTES", 100)
    profile = run()
    assert profile.is_over
    assert "its limit" in profile.error.message
    assert [steps_in(path) for path in profile.wait_for_files()] == [[1]]


@pytest.mark.parametrize("name", ["profile", "record_function", "the folder"])
def test_a_failure_ends_only_the_profile(run, monkeypatch, tmp_path, name):
    def fail(*arguments, **options):
        raise RuntimeError("no more")

    monkeypatch.setattr(profile_module.profiler, name, fail, raising=False)
    profile = run(folder=tmp_path / "gone" if name == "the folder" else tmp_path)
    assert profile.is_over
    assert profile.error.message.startswith("The profiler failed")
    profile.wait_for_files()


def test_the_watchdog_is_not_kept_waiting_by_the_profiler(model, tmp_path, monkeypatch):
    engine, was_busy = make_engine(model), []
    export = profile_module.profiler.profile.export_chrome_trace

    def spy(piece, path):
        was_busy.append(engine.heartbeat.is_busy)
        export(piece, path)

    monkeypatch.setattr(profile_module.profiler.profile, "export_chrome_trace", spy)
    options, engine.heartbeat.is_busy = ProfileOptions(tmp_path / "p", num_steps=1), True
    engine.observer = Profile(options, engine.scheduler.totals, engine.heartbeat)
    run_requests(engine, make_requests())
    engine.observer.wait_for_files()
    assert (was_busy, engine.heartbeat.is_busy) == ([False], True)
