import operator
import re
from pathlib import Path

import pytest

from splitserve.core.config import settings as models
from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError

TENSORRT_LLM = """
hostname: localhost
port: 8000
model: some/model
backend: pytorch
free_gpu_memory_fraction: 0.25
disable_overlap_scheduler: True
cuda_graph_config: null
context_servers:
  num_instances: 2
  tensor_parallel_size: 1
  backend: pytorch
  router:
    type: round_robin
  kv_cache_config:
    free_gpu_memory_fraction: 0.2
    enable_block_reuse: False
  cache_transceiver_config:
    backend: MPI
    max_tokens_in_buffer: 2048
  urls:
    - "localhost:8001"
    - "localhost:8002"
generation_servers:
  num_instances: 1
  cache_transceiver_config:
    backend: UCX
  urls: ["localhost:8003"]
"""


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=None, sets=(), encoding="utf-8"):
        (tmp_path / "settings.yaml").write_bytes(text.encode(encoding))
        return load_settings([tmp_path / "settings.yaml"], flags, sets)

    return load


def test_a_tensorrt_llm_config_loads_with_one_warning_for_each_key_with_no_effect(load, caplog):
    settings = load(TENSORRT_LLM)
    context, generation = settings.workers["context"], settings.workers["generation"]
    assert settings.fleets["context"].urls == ("localhost:8001", "localhost:8002")
    assert settings.fleets["context"].router.type == "round_robin"
    assert context.model == generation.model == "some/model"
    assert not context.kv_cache_config.enable_block_reuse
    assert generation.kv_cache_config.enable_block_reuse
    assert context.cache_transceiver_config.backend == "DEFAULT"
    assert generation.cache_transceiver_config.backend == "UCX"
    assert caplog.text.count("setting backend has no effect") == 1
    assert "is MPI" in caplog.text


def test_tensorrt_llms_three_files_load_as_its_guide_lays_them_out(load):
    worker = "cache_transceiver_config: {backend: NIXL, transceiver_runtime: auto}\n"
    context = load(f"{worker}disable_overlap_scheduler: True").workers["context"]
    assert (
        context.cache_transceiver_config
        == load(worker).workers["generation"].cache_transceiver_config
    )
    front = """
        {hostname: localhost, port: 8000, backend: pytorch, server_keep_alive_timeout: 3600,
         max_retries: 1, perf_metrics_max_requests: 0, schedule_style: generation_first,
         conditional_disagg_config: {max_local_prefill_length: 100},
         context_servers: {num_instances: 2, urls: ["localhost:8001", "localhost:8002"]},
         generation_servers: {num_instances: 1, urls: ["localhost:8003"]}, %s}
    """
    assert load(front % "").router.schedule_style == "generation_first"
    for pair, hint in [
        ("internal_request_auth_key: hunter2", "SPLITSERVE_CLUSTER_KEY"),
        ("disagg_cluster: {cluster_uri: 'etcd://a:1', password: hunter2}", "urls_file"),
    ]:
        with pytest.raises(SetupError, match=hint) as refusal:
            load(front % pair)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(TENSORRT_LLM.replace("\n", "\r\n"), encoding=encoding) == load(TENSORRT_LLM)


def test_set_wins_over_flags_which_win_over_the_file(load):
    text = (
        "max_batch_size: 1\nmax_seq_len: 10\ncontext_servers: {max_batch_size: 2, max_seq_len: 20}"
    )

    def sizes(**layers):
        return [worker.max_batch_size for worker in load(text, **layers).workers.values()]

    assert sizes(flags={"max_batch_size": None}) == [2, 1, 1, 1]
    assert sizes(flags={"max_batch_size": 3}) == [3, 3, 3, 3]
    sets = ["mixed_servers.max_batch_size=5", "max_batch_size=4"]
    assert sizes(flags={"max_batch_size": 3}, sets=sets) == [4, 4, 5, 4]
    assert load(text, sets=sets).workers["context"].max_seq_len == 20


def test_nested_settings_merge(load):
    text = "kv_cache_config: {max_tokens: 99}"
    settings = load(text, sets=["context_servers.kv_cache_config.tokens_per_block=64"])
    cache = settings.workers["context"].kv_cache_config
    assert (cache.max_tokens, cache.tokens_per_block) == (99, 64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_cache_config: {max_token: 1}", "Did you mean kv_cache_config.max_tokens?"),
        ("tokens_per_block: 16", "Did you mean kv_cache_config.tokens_per_block?"),
        ("context_server: {}", "Did you mean context_servers?"),
        ("mixed_servers: {dtyp: auto}", "Did you mean mixed_servers.dtype?"),
        ("kv_cache_config.max_tokens: 1", "nest keys by indenting"),
        (
            "max_batch_size: 0",
            "max_batch_size cannot be 0: Input should be greater than or equal to 1",
        ),
        ("kv_cache_config: {tokens_per_block: 24}", "power of two from 16 to 1024"),
        ("kv_cache_config: {sink_token_length: 4}", "needs a larger max_attention_window"),
        ("kv_cache_config: {max_attention_window: [9, 0]}", "max_attention_window cannot be 0"),
        ("kv_cache_config: {disk_cache_size: 1GB}", "disk_cache_size needs disk_cache_dir"),
        ("kv_cache_config: {host_cache_size: lots}", "host_cache_size cannot be 'lots'"),
        ("kv_cache_config: {host_cache_size: -1}", "host_cache_size cannot be -1"),
        ("schedule_style: fastest", "'context_first' or 'generation_first'"),
        ("kv_cache_config: 5", "kv_cache_config cannot be 5"),
        ("context_servers: [a]", "context_servers must hold settings"),
        ("kv_cache_config: {dtype: nvfp4}", "kv_cache_config.dtype cannot be 'nvfp4'"),
        ("quantization: awq", "quantization cannot be 'awq': Input should be 'int8'"),
        ("speculative_config: {decoding_type: MTP}", "speculative_config"),
        ("port: 1\n\thostname: a", "on line 2"),
        ("max_seq_len: 512\nmax_seq_len: 1024", "key max_seq_len of line 1 comes again, on line 2"),
        ("tls: {}\nport: 1\n'tls': {}", "key tls of line 1 comes again, on line 3"),
        ("mixed_servers:\n  dtype: auto\n  dtype: auto", "key dtype of line 2 comes again"),
        ("lora_config: {host_cache_size: 0}", "host_cache_size cannot be 0"),
        ("- a list", "must hold `key: value` lines"),
    ],
)
def test_a_bad_setting_is_named(load, text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        load(text)


def test_a_key_may_come_again_in_another_section_or_over_a_merge(load):
    text = "context_servers: &a {dtype: float16, max_seq_len: 9}\n"
    mixed = load(text + "mixed_servers: {<<: *a, dtype: float32}").workers["mixed"]
    assert (mixed.dtype, mixed.max_seq_len) == ("float32", 9)
    with pytest.raises(SetupError, match="key dtype of line 1 comes again"):
        load(sets=["kv_cache_config={dtype: int8, dtype: auto}"])


@pytest.mark.parametrize(
    ("path", "no_unit", "least"),
    [
        ("lora_config.host_cache_size", 4, 1025),
        ("lora_config.host_cache_size", 1024, 1025),
        ("media_config.cache_size", 256, 0),
        ("max_open_request_bytes", 1, 129),
        ("max_weights_upload_bytes", 16, 0),
        ("dump_requests_max_bytes", 2, 129),
    ],
)
def test_a_size_that_lacks_its_unit_is_refused(load, path, no_unit, least):
    def size(value):
        settings = load(sets=[f"{path}={value}"])
        return operator.attrgetter(path)(settings.workers["mixed"])

    with pytest.raises(SetupError, match=f"{path} cannot be {no_unit}: .* {no_unit}GiB"):
        size(no_unit)
    assert (size(least), size(f"{no_unit}GiB")) == (least, no_unit * 2**30)


def test_windows_repeat_over_the_layers_and_sizes_take_units(load):
    text = "kv_cache_config: {max_attention_window: [8, 64], host_cache_size: 1.5 KiB}"
    config = load(text).workers["mixed"].kv_cache_config
    assert [config.window_of(layer).size for layer in range(3)] == [8, 64, 8]
    assert config.host_cache_size == 1536


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    sections = [s for s in models.Section.__subclasses__() if s is not models.Settings]
    names = {name for section in sections for name in section.model_fields}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", page)} == set()


def test_null_brings_back_the_default():
    settings = load_settings(
        flags={"max_seq_len": 9, "port": 9}, sets=["max_seq_len=", "port=null"]
    )
    assert (settings.workers["mixed"].max_seq_len, settings.router.port) == (None, 8000)


def test_gpu_settings_take_tensorrt_llms_forms(tmp_path):
    (path := tmp_path / "gpu.yaml").write_text(
        """
        free_gpu_memory_fraction: 0.25
        cuda_graph_config: {batch_sizes: [1, 8], max_batch_size: 0}
        context_servers:
          cuda_graph_config: null
          kv_cache_config: {free_gpu_memory_fraction: 0.5}
        """
    )
    context, generation, *_ = load_settings([path]).workers.values()
    assert (context.cuda_graph_config, generation.cuda_graph_config.batch_sizes) == (None, (1, 8))
    fractions = [w.kv_cache_config.free_gpu_memory_fraction for w in (context, generation)]
    assert fractions == [0.5, 0.25]
