"""Estimates from a config, measurements, and profiles in files."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from engines import new_request
from fake_model import RECURRENT, FakeEngine
from foreign_server import ForeignServer
from made_up_costs import COSTS, WORKER
from published_shapes import hf_config

from splitserve.core.config.loading import load_settings
from splitserve.core.config.settings import DECODING_ROLES, WorkerSettings
from splitserve.core.config.window import NO_WINDOW
from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.models.config.checkpoint import Checkpoint
from splitserve.models.config.parsing import decoder_config
from splitserve.planner.costs.estimate import estimate_costs, sizes_of
from splitserve.planner.costs.hardware import GPUS
from splitserve.planner.costs.measure import CostProbe, Measurer, _pair_s
from splitserve.planner.costs.model import read_profile, render_profile

LLAMA_70B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
FORMAT_1 = """{"splitserve_profile": 1, "model": "m", "hardware": "h", "device": "cpu",
"source": "measured", "notes": [], "layouts": [{"by_tokens": {"counts": [1, 3], "seconds": [1, 2]},
"by_sampled_rows": {"counts": [1, 2], "seconds": [0, 0]}, "key_s": 0.5, "pair_s": 0.25,
"by_pulled_tokens": {"counts": [1, 2], "seconds": [0, 0]}, "kv_tokens": 9, "max_seq_len": 9,
"request_s": 0, "jitters_s": [-0.1, 0.1], "tensor_parallel_size": 1, "pipeline_parallel_size": 1,
"num_threads": 2, "window": 0, "windowed_share": 0}]}"""


@pytest.mark.parametrize(
    "hf",
    [
        transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8),
        transformers.MixtralConfig(num_hidden_layers=2),
        transformers.DeepseekV3Config(num_hidden_layers=4),
        *map(hf_config, ["LFM2-8B-A1B", "Qwen3.5-0.8B", "Granite-4.0-H-Micro"]),
        *map(hf_config, ["Nemotron-3-Nano-30B-A3B", "Gemma-4-E2B", "Gemma-4-26B-A4B"]),
    ],
    ids=lambda hf: hf.model_type,
)
def test_the_weights_are_counted_as_transformers_builds_them(hf, tmp_path):
    hf.save_pretrained(tmp_path)
    sizes = sizes_of(decoder_config(Checkpoint("model", tmp_path), hf))
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(hf).num_parameters()
    total = sizes.shared + sizes.experts + sizes.head + sizes.embedding
    assert total == pytest.approx(expected, rel=1e-3)


def test_an_estimate_has_only_layouts_that_hold_the_model_and_none_beats_the_data_sheet(tmp_path):
    LLAMA_70B.save_pretrained(tmp_path)
    given = WorkerSettings(model=str(tmp_path))
    layouts = estimate_costs(given, GPUS["h100-sxm"], 16).layouts
    assert [each.name for each in layouts] == ["tp2", "tp4", "tp8", "tp8pp2"]
    assert layouts[1].kv_tokens == pytest.approx((4 * 77e9 - 141.1e9) * 0.9 / 327_680, rel=0.01)
    reading_s = 137e9 / (4 * 3350e9)
    assert reading_s < layouts[1].step_s(1, 1, 0, 0) < 2 * reading_s
    halved = given.model_copy(update={"quantization": "int8"})
    assert estimate_costs(halved, GPUS["h200-sxm"], 1).layouts[0].name == "tp1"
    with pytest.raises(SetupError, match="no room for KV on 1 of"):
        estimate_costs(given, GPUS["h100-sxm"], 1)


def test_an_estimate_counts_a_hybrids_states_and_only_its_attention_layers_kv(tmp_path):
    hf_config("Qwen3.5-35B-A3B").save_pretrained(tmp_path)
    given = WorkerSettings(model=str(tmp_path))
    (costs,) = estimate_costs(given, GPUS["h200-sxm"], 1).layouts
    state_bytes, token_bytes = 30 * 32 * 128 * 128 * 4, 10 * 2 * 2 * 256 * 2
    assert costs.kv_tokens == pytest.approx((138e9 - 69.3e9) * 0.9 / 2 / token_bytes, rel=0.02)
    assert costs.num_states == pytest.approx(costs.kv_tokens * token_bytes / state_bytes, rel=0.05)
    assert costs.by_pulled_tokens.seconds[0] == pytest.approx(2e-3 + state_bytes / 25e9, rel=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_back_and_so_does_one_of_format_1(tmp_path, encoding):
    (path := tmp_path / "profile.json").write_text(render_profile(COSTS), encoding)
    assert read_profile(path) == replace(COSTS, source="profile")
    path.write_text(FORMAT_1, encoding)
    assert read_profile(path).layouts[0].step_s(5, 1, num_keys=2, num_pairs=4) == 3 + 1 + 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FORMAT_1[:-9], "not a whole profile"),
        (json.dumps({"splitserve_profile": 2}), "has format 2"),
        (FORMAT_1.replace('"key_s": 0.5', '"key_s": "x"'), "layouts.0.key_s"),
        (FORMAT_1.replace("[1, 3]", "[3, 3]"), "rising counts"),
        (FORMAT_1.replace("0.25", "NaN"), "times from 0"),
    ],
    ids=["cut", "newer", "type", "counts", "nan"],
)
def test_a_bad_profile_is_refused_by_its_fault(tmp_path, text, words):
    (path := tmp_path / "profile.json").write_text(text)
    with pytest.raises(SetupError, match=words):
        read_profile(path)


def test_new_content_is_timed_in_blocks_that_were_used_before():
    flushes, workload = [], synthetic_workload(1, 1, 1)
    with ForeignServer() as server:
        prober = CostProbe([HttpTarget(server.url)], lambda: flushes.append(len(server.bodies)))
        server.bodies.clear()
        for seed in (1, 1, 2):
            prober.send(workload.with_new_content(seed), 1)
    assert flushes == [0, 2]


def test_a_hybrids_attention_is_timed_after_a_prefix_that_hits_whole():
    engine = FakeEngine(windows=[NO_WINDOW, RECURRENT], num_blocks=[200, 40])

    class TokenCounter:
        """A token takes a second, and attention is free."""

        def prefills_s(self, workload):
            times_s = {}
            for spec in workload.requests:
                prompt = spec.prompt.render(workload.content_seed, as_text=False)
                engine.add(state := new_request(prompt, 1))
                engine.run()
                times_s[len(prompt)] = state.stats.num_context_tokens
            return times_s

    (prober := TokenCounter()).prefills_s(cached := synthetic_workload(2, 64, 1))
    assert _pair_s(prober, WORKER, cached, 16) == 0


def test_measuring_never_opens_the_users_disk_cache(tmp_path):
    sets = [f"{role}_servers.kv_cache_config.disk_cache_dir={tmp_path}" for role in DECODING_ROLES]
    sets.append("mixed_servers.kv_cache_config.disk_cache_size=1GB")
    measurer = Measurer(load_settings(sets=sets).workers["mixed"], (), sets)
    workers = load_settings(sets=measurer._sets_for(WORKER, reuses_blocks=True)).workers
    assert {workers[role].kv_cache_config.disk_cache_dir for role in DECODING_ROLES} == {None}
