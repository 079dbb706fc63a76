"""MiniMax M2: norms across all heads of queries or keys, and a sigmoid router with a bias."""

from ...decoder_config import DecoderConfig, Experts, MixtureNames, Names
from ...hf_config import Family, HfConfig, like_llama, read_rope

_MINIMAX = Names(
    mlp="block_sparse_moe",
    gate_up=("w1", "w3"),
    down="w2",
    renames=((".mlp.", ".block_sparse_moe."),),
    mixture=MixtureNames(router_bias="{}.e_score_correction_bias"),
)


def _minimax_m2(hf: HfConfig) -> DecoderConfig:
    sizes = hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok
    return like_llama(
        hf,
        rope=read_rope(hf, hf.rope_parameters, may_be_partial=True),
        has_norm_across_heads=True,
        experts=Experts(
            tuple(range(hf.num_hidden_layers)), *sizes, has_bias=True, scoring="sigmoid"
        ),
        names=_MINIMAX,
    )


FAMILIES = {"minimax_m2": Family(_minimax_m2)}
