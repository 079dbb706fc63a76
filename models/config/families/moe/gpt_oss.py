"""gpt-oss: sink logits in attention, and experts with biases and a clamped SwiGLU."""

from ...decoder_config import DecoderConfig, Experts, MixtureNames, Names
from ...hf_config import Family, HfConfig, like_llama, read_biases, read_windows


def _gpt_oss(hf: HfConfig) -> DecoderConfig:
    if hf.swiglu_limit <= 0:
        raise ValueError(f"its swiglu_limit is {hf.swiglu_limit}.")
    sizes = hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok
    experts = Experts(
        *(tuple(range(hf.num_hidden_layers)), *sizes),
        has_linear_bias=True,
        clamped_swiglu=(float(hf.swiglu_alpha), float(hf.swiglu_limit)),
    )
    return like_llama(
        hf,
        **read_biases(hf),
        windows=read_windows(hf),
        activation="silu",
        has_sink_logits=True,
        experts=experts,
        names=Names(mixture=MixtureNames(router="{}.router")),
    )


FAMILIES = {
    "gpt_oss": Family(_gpt_oss, "gpt-oss", overflows_float16=True, unused_keys=("hidden_act",))
}
