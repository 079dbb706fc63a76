"""GPT-2."""

from ..decoder_config import DecoderConfig, Names
from ..hf_config import Family, HfConfig, read_activation

_GPT2 = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("c_fc",),
    down="c_proj",
    are_transposed=True,
    prefixes=(("transformer.", ""),),
)


def _gpt2(hf: HfConfig) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.n_embd,
        intermediate_size=hf.n_inner or 4 * hf.n_embd,
        num_layers=hf.n_layer,
        num_heads=hf.n_head,
        num_kv_heads=hf.n_head,
        head_size=hf.n_embd // hf.n_head,
        max_positions=hf.n_positions,
        norm_eps=hf.layer_norm_epsilon,
        ties_embeddings=hf.tie_word_embeddings,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
        has_mlp_bias=True,
        has_layer_norm=True,
        activation=read_activation(hf, "activation_function"),
        is_gated=False,
        attention_scale=None if hf.scale_attn_weights else 1.0,
        divides_scale_by_depth=hf.scale_attn_by_inverse_layer_idx,
        names=_GPT2,
    )


FAMILIES = {"gpt2": Family(_gpt2, "GPT-2", can_be_quantized=False)}
