"""TensorRT-LLM's settings: each is followed, has no effect, or is refused by name."""

import re

import pytest

from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError

DEFAULTS = """
checkpoint_format: HF
cp_config: {}
enable_min_latency: false
encode_only: false
force_dynamic_quantization: false
generation_config: auto
layer_wise_benchmarks_config: {calibration_mode: NONE}
model_kwargs: null
multimodal_config: {encoder_cache_max_bytes: 0, video_pruning_rate: null}
reasoning_parser: auto
skip_tokenizer_init: false
telemetry_config: {disabled: true}
tokenizer_mode: auto
cuda_graph_config: {mode: decode}
scheduler_config: {waiting_queue_policy: fcfs, use_python_scheduler: false}
cache_transceiver_config: {kv_transfer_poll_interval_ms: 5000}
kv_cache_config: {use_kv_cache_manager_v2: auto, mamba_ssm_cache_dtype: auto, disk_cache_path: null}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "settings.yaml").write_text(text)
        return load_settings([path])

    return load


def test_values_that_ask_for_what_happens_anyway_change_nothing(load):
    assert load(DEFAULTS).model_dump() == load("").model_dump()


@pytest.mark.parametrize(
    "pair",
    [
        "checkpoint_format=mistral",
        "custom_tokenizer=deepseek_v32",
        "enable_mla_skip_correction=true",
        "encode_only=true",
        "force_dynamic_quantization=true",
        "generation_config=trtllm",
        "kv_cache_compression_config={algorithm: triattention}",
        "model_kwargs={num_hidden_layers: 2}",
        "multimodal_config.video_pruning_rate=0.5",
        "skip_tokenizer_init=true",
        "speculative_config.advanced_sampling_mode=no_topk",
        "tokenizer_mode=slow",
    ],
)
def test_a_setting_that_would_change_an_answer_is_refused_by_name(pair):
    with pytest.raises(SetupError, match=f"^{re.escape(pair.split('=')[0])}: .* not supported"):
        load_settings(sets=[pair])


def test_a_refusal_repeats_no_environment(load):
    with pytest.raises(SetupError, match="env_overrides") as refusal:
        load("env_overrides: {HF_TOKEN: hunter2}")
    assert "hunter2" not in str(refusal.value)


def test_a_key_that_is_in_no_table_is_an_error(load):
    with pytest.raises(SetupError, match=r"Unknown setting multimodal_config"):
        load("multimodal_config: {encoder_cache_max_bytes: 0, max_pixels: 9}")


@pytest.mark.parametrize(
    "keys",
    [
        "disk_cache_path: /a, cold_tier_offload_min_priority: 7, secondary_offload_min_priority: ~",
        "disk_cache_dir: /a, secondary_offload_min_priority: 7, cold_tier_offload_min_priority: ~",
    ],
)
def test_other_names_for_our_settings_are_followed(load, keys):
    draft = "speculative_config: {decoding_type: Draft_Target, speculative_model_dir: m}"
    worker = load(f"kv_cache_config: {{{keys}}}\n{draft}").workers["mixed"]
    cache, speculation = worker.kv_cache_config, worker.speculative_config
    assert (cache.disk_cache_dir, cache.secondary_offload_min_priority) == ("/a", 7)
    assert (speculation.decoding_type, speculation.speculative_model) == ("DraftTarget", "m")
