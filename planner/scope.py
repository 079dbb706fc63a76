"""The settings that a plan cannot take account of."""

from ..core.config.settings import Settings
from ..core.utils.errors import SetupError

_NOT_SIMULATED = "is in the config, but its effect is not simulated."


def check_scope(settings: Settings) -> list[str]:
    """Refuses those that would make a plan wrong. Returns a note on each that could only help."""
    workers, router = settings.workers.values(), settings.router
    refused = {
        "auto_balance_config": router.auto_balance_config.enable,
        "enable_attention_dp": any(worker.enable_attention_dp for worker in workers),
        "enable_chunked_prefill: false": not all(w.enable_chunked_prefill for w in workers),
        "encoder_servers": settings.fleets["encoder"].num_instances,
        "max_attention_window": any(w.kv_cache_config.max_attention_window for w in workers),
        "moe_expert_parallel_size": any(w.moe_expert_parallel_size for w in workers),
        "pinned_cores": any(worker.pinned_cores for worker in workers),
        "pp_partition": any(worker.pp_partition for worker in workers),
        "speculative_config": any(w.speculative_config.decoding_type for w in workers),
    }
    if name := next((name for name, is_set in refused.items() if is_set), None):
        raise SetupError(f"`plan` cannot be used with {name}. Add it to the config afterwards.")
    if len({(w.model, w.dtype, w.quantization, w.kv_cache_config.dtype) for w in workers}) > 1:
        raise SetupError("Give the model, its dtypes and its quantization for all fleets at once.")
    unseen = {
        "schedule_style": router.schedule_style != "context_first",
        "host_cache_size": any(worker.kv_cache_config.host_cache_size for worker in workers),
        "lora_dir": any(worker.lora_config.lora_dir for worker in workers),
        "disk_cache_dir": any(worker.kv_cache_config.disk_cache_dir for worker in workers),
    }
    return [f"{name} {_NOT_SIMULATED}" for name, is_set in unseen.items() if is_set]
