"""TensorRT-LLM's settings that have another name here, no effect, or no support.

A setting that cannot change an answer gets a warning. One that could is an error, unless its value
asks for the default behaviour.
"""

import logging
from typing import Any

from ...utils.errors import SetupError

logger = logging.getLogger(__name__)


def _paths(section: str, keys: str) -> set[str]:
    return {f"{section}.{key}".removeprefix(".") for key in keys.split()}


_NO_EFFECT = frozenset().union(
    _paths(
        "",
        """
        allow_request_chat_template allreduce_strategy attention_dp_config attn_backend
        autotuner_enabled backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
        batch_wait_timeout_ms checkpoint_io_policy cuda_graph_batch_sizes cuda_graph_max_batch_size
        cuda_graph_padding_enabled disable_flashinfer_sampling enable_autotuner
        enable_early_first_token_response enable_encoder_decoder_mixed_cuda_graph
        enable_energy_metrics enable_in_graph_sampling enable_iter_perf_stats
        enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_low_latency_host_dispatch
        enable_min_latency enable_resource_governor enable_speculative_beam_history_d2h
        encoder_cuda_graph_config encoder_max_batch_size encoder_max_num_tokens
        garbage_collection_gen0_threshold gather_generation_logits gen_strip_message_history
        gen_tokids_ctxbytes gms_config gpus_per_node guided_decoding_backend
        iter_stats_max_iterations max_stats_len mla_skip_correction_threshold moe_backend
        moe_config mx_config node_id num_postprocess_workers num_serve_frontends num_workers
        nvfp4_gemm_config orchestrator_type peft_cache_config perf_metrics_output_dir
        postprocess_tokenizer_dir prefill_capture_num_tokens prefill_cuda_graph_backend
        prometheus_metrics_config ray_placement_config ray_worker_nsight_options
        reorder_policy_config request_stats_max_iterations return_perf_metrics
        sampler_force_async_worker sampler_type server_keep_alive_timeout sleep_config
        stream_interval telemetry_config torch_compile_config trust_remote_code use_cuda_graph
        use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm use_fine_grained_sync
        """,
    ),
    _paths(
        "cache_transceiver_config",
        """
        enable_pipelined_transfer kv_cache_bounce_size_mb kv_transfer_poll_interval_ms
        kv_transfer_sender_future_timeout_ms max_num_tokens transceiver_runtime
        """,
    ),
    _paths("cuda_graph_config", "max_num_token max_seq_len mode num_tokens seq_lens"),
    _paths(
        "kv_cache_config",
        """
        attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
        cross_kv_cache_fraction disk_io_threads disk_keep_copy_after_restore disk_prefetch_num_reqs
        disk_protected_copy_fraction disk_write_through enable_kv_pool_rebalance
        enable_swa_scratch_reuse fp8_context_mla_kv_len_cap host_cache_bind_to_gpu_numa_node
        iteration_stats_interval kv_cache_event_hash_algo kv_events_config
        kv_pool_rebalance_check_interval kv_pool_rebalance_cooldown_secs
        kv_pool_rebalance_min_sampled_kv_caches kv_pool_rebalance_moving_average_decay
        kv_pool_rebalance_ratio_threshold kv_pool_rebalance_target_ratio_update_interval
        mamba_ssm_cache_dtype mamba_ssm_philox_rounds mamba_ssm_stochastic_rounding
        mamba_state_cache_interval mamba_state_config max_gpu_total_bytes max_util_for_resume
        mixed_precision_first_n mixed_precision_last_n onboard_blocks pool_ratio
        use_kv_cache_manager_v2 use_uvm
        """,
    ),
    _paths(
        "lora_config",
        """
        cuda_graph_specialize_lora lora_target_modules overlap_lora_and_base
        trtllm_modules_to_hf_modules
        """,
    ),
    _paths(
        "multimodal_config",
        "encoder_cache_max_bytes encoder_scheduling_policy encoder_side_stream_max_ahead",
    ),
    _paths("router", "max_batch_size tokens_per_block use_tokens"),
    _paths(
        "scheduler_config",
        "enable_prefix_aware_scheduling use_python_scheduler waiting_queue_policy",
    ),
    _paths(
        "speculative_config",
        """
        acceptance_rate_threshold acceptance_rate_window_size allow_advanced_sampling
        draft_len_schedule enable_penalty is_keep_all is_public_pool is_use_oldest max_concurrency
        max_matching_ngram_size max_total_draft_tokens
        """,
    ),
)

# Each with the one value, besides null, that is accepted.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(
        _paths(
            "",
            """
            checkpoint_loader cp_config custom_tokenizer decoding_config dwdp_config eagle_config
            kv_cache_compression_config kv_connector_config lookahead_config max_input_len
            model_kwargs quant_config ray_worker_extension_cls sparse_attention_config
            """,
        )
    ),
    **dict.fromkeys(
        _paths(
            "",
            """
            disable_mm_encoder enable_mla_skip_correction encode_only force_dynamic_quantization
            mm_encoder_only skip_tokenizer_init
            """,
        ),
        False,
    ),
    "checkpoint_format": "HF",
    "context_parallel_size": 1,
    "generation_config": "auto",
    "kv_cache_dtype": "auto",
    "layer_wise_benchmarks_config.calibration_mode": "NONE",
    "load_format": "auto",
    "lora_config.lora_ckpt_source": "hf",
    "lora_config.swap_gate_up_proj_lora_b_weight": True,
    "moe_cluster_parallel_size": 1,
    "multimodal_config.video_pruning_rate": 0,
    "speculative_config.advanced_sampling_mode": "full",
    "speculative_config.use_rejection_sampling": False,
    "tokenizer_mode": "auto",
}

# What to use instead. The value is not repeated, since it may hold a secret.
_REPLACED = {
    "disagg_cluster": "Give `urls` a name that resolves to the workers, or set urls_file.",
    "disagg_coordinator_url": "Routers need no coordinator: start more of them.",
    "env_overrides": "Set the variables in the environment that the server starts in.",
    "internal_request_auth_key": "Put the secret in SPLITSERVE_CLUSTER_KEY, for every process.",
}

_OUR_NAMES = {
    "kv_cache_config.cold_tier_offload_min_priority": "secondary_offload_min_priority",
    "kv_cache_config.disk_cache_path": "disk_cache_dir",
    "speculative_config.speculative_model_dir": "speculative_model",
}

_OUR_VALUES: dict[tuple[str, str], str | None] = {
    ("reasoning_parser", "auto"): None,
    ("speculative_config.decoding_type", "AUTO"): None,
    ("speculative_config.decoding_type", "Draft_Target"): "DraftTarget",
    ("tool_parser", "auto"): None,
}

_SUBSTITUTES: dict[tuple[str, str], str] = {
    ("cache_transceiver_config.backend", "MPI"): "DEFAULT",
}

FOREIGN_KEYS = _NO_EFFECT | _UNSUPPORTED.keys() | _REPLACED.keys()


def drop_foreign_keys(
    settings: dict[str, Any], warned: set[str], prefix: str = ""
) -> dict[str, Any]:
    """Translate `settings` by the tables above. `warned` has the paths already warned about."""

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
        if path in _OUR_NAMES:
            kept[_OUR_NAMES[path]] = settings.get(_OUR_NAMES[path]) if value is None else value
        elif (path, str(value)) in _OUR_VALUES:
            kept[key] = _OUR_VALUES[path, str(value)]
        elif path in _NO_EFFECT:
            warn(path, "has no effect here")
        elif path in _REPLACED:
            if value:
                raise SetupError(f"The setting {path} is not used here. {_REPLACED[path]}")
        elif path in _UNSUPPORTED:
            if value not in (None, {}, _UNSUPPORTED[path]):
                raise SetupError(f"{path}: {value!r} is not supported yet. Remove the setting.")
        elif isinstance(value, dict):
            section = drop_foreign_keys(value, warned, f"{path}.")
            if section or not value:  # a section of dropped keys is dropped too
                kept[key] = section
        elif substitute := _SUBSTITUTES.get((path, str(value))):
            warn(path, f"is {value}, which is not available here; using {substitute}")
            kept[key] = substitute
        elif value is not None or key not in kept:  # its other name may have given it a value
            kept[key] = value
    return kept
