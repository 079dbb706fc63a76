"""Settings that people bring, from TensorRT-LLM above all, and that do nothing here.

One that cannot change an answer gets a warning. One that would is an error, unless its value
asks for what happens anyway.
"""

import logging
from typing import Any

from .errors import SetupError

logger = logging.getLogger(__name__)

_NO_EFFECT = frozenset(
    """
    allow_request_chat_template allreduce_strategy attention_dp_config attn_backend
    autotuner_enabled backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
    batch_wait_timeout_ms cuda_graph_batch_sizes cuda_graph_max_batch_size
    cuda_graph_padding_enabled enable_autotuner enable_iter_perf_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp
    garbage_collection_gen0_threshold gen_strip_message_history gen_tokids_ctxbytes gpus_per_node
    guided_decoding_backend
    moe_backend moe_config node_id num_postprocess_workers num_workers
    perf_metrics_output_dir postprocess_tokenizer_dir
    return_perf_metrics sampler_type server_keep_alive_timeout stream_interval
    torch_compile_config trust_remote_code
    use_cuda_graph
    cache_transceiver_config.kv_transfer_sender_future_timeout_ms
    cache_transceiver_config.kv_cache_bounce_size_mb cache_transceiver_config.max_num_tokens
    cache_transceiver_config.transceiver_runtime
    kv_cache_config.copy_on_partial_reuse kv_cache_config.cross_kv_cache_fraction
    kv_cache_config.max_gpu_total_bytes kv_cache_config.onboard_blocks
    kv_cache_config.use_uvm router.max_batch_size router.tokens_per_block router.use_tokens
    lora_config.cuda_graph_specialize_lora lora_config.lora_target_modules
    lora_config.overlap_lora_and_base lora_config.trtllm_modules_to_hf_modules peft_cache_config
    speculative_config.acceptance_rate_threshold speculative_config.acceptance_rate_window_size
    speculative_config.allow_advanced_sampling speculative_config.draft_len_schedule
    speculative_config.is_keep_all speculative_config.is_public_pool
    speculative_config.is_use_oldest speculative_config.max_concurrency
    speculative_config.max_matching_ngram_size speculative_config.max_total_draft_tokens
    """.split()  # noqa: SIM905
)

# Each with the one value, besides null, that is accepted.
_UNSUPPORTED: dict[str, Any] = {
    "context_parallel_size": 1,
    "eagle_config": None,
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "lookahead_config": None,
    "lora_config.lora_ckpt_source": "hf",
    "lora_config.swap_gate_up_proj_lora_b_weight": True,
    "max_input_len": None,
    "quant_config": None,
    "revision": None,
    "sparse_attention_config": None,
    "speculative_config.use_rejection_sampling": False,
    "tokenizer": None,
}

# What to use instead. The value is not repeated, since it may hold a secret.
_REPLACED = {
    "disagg_cluster": "Give `urls` a name that resolves to the workers, or set urls_file.",
    "disagg_coordinator_url": "Routers need no coordinator: start more of them.",
    "internal_request_auth_key": "Put the secret in SPLITSERVE_CLUSTER_KEY, for every process.",
}

_OLDER_NAMES = {"speculative_config.speculative_model_dir": "speculative_model"}

_STAND_INS: dict[tuple[str, str], str] = {
    ("cache_transceiver_config.backend", "MPI"): "DEFAULT",
}

FOREIGN_KEYS = _NO_EFFECT | _UNSUPPORTED.keys() | _REPLACED.keys()


def drop_foreign_keys(
    settings: dict[str, Any], warned: set[str], prefix: str = ""
) -> dict[str, Any]:
    """`settings` without the keys above."""

    def warn(path: str, remark: str) -> None:
        if path not in warned:
            warned.add(path)
            logger.warning("The setting %s %s.", path, remark)

    kept = {}
    if not prefix and "free_gpu_memory_fraction" in settings:  # its place in disagg_config.yaml
        settings = dict(settings)
        moved = {"free_gpu_memory_fraction": settings.pop("free_gpu_memory_fraction")}
        if isinstance(section := settings.get("kv_cache_config") or {}, dict):
            settings["kv_cache_config"] = moved | section
    for key, value in settings.items():
        path = f"{prefix}{key}"
        if path in _OLDER_NAMES:
            kept[_OLDER_NAMES[path]] = value
        elif path in _NO_EFFECT:
            warn(path, "has no effect here")
        elif path in _REPLACED:
            if value:
                raise SetupError(f"The setting {path} is not used here. {_REPLACED[path]}")
        elif path in _UNSUPPORTED:
            if value not in (None, {}, _UNSUPPORTED[path]):
                raise SetupError(f"{path}: {value!r} is not supported yet. Remove the setting.")
        elif isinstance(value, dict):
            kept[key] = drop_foreign_keys(value, warned, f"{path}.")
        elif stand_in := _STAND_INS.get((path, str(value))):
            warn(path, f"is {value}, which is not available here; using {stand_in}")
            kept[key] = stand_in
        else:
            kept[key] = value
    return kept
