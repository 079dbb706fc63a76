"""Whisper's decoder. Its encoder is in models/encoders/."""

from ..decoder_config import CrossConfig, DecoderConfig, Names
from ..hf_config import Family, HfConfig, expect, read_activation

_WHISPER = Names(
    embedding="model.decoder.embed_tokens",
    positions="model.decoder.embed_positions",
    final_norm="model.decoder.layer_norm",
    head="proj_out",
    layers="model.decoder.layers",
    attention_norm="self_attn_layer_norm",
    output="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp="",
    gate_up=("fc1",),
    down="fc2",
    without_bias=("k_proj",),
)


def _whisper(hf: HfConfig) -> DecoderConfig:
    expect(hf, "scale_embedding", False)
    return DecoderConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.d_model,
        intermediate_size=hf.decoder_ffn_dim,
        num_layers=hf.decoder_layers,
        num_heads=hf.decoder_attention_heads,
        num_kv_heads=hf.decoder_attention_heads,
        head_size=hf.d_model // hf.decoder_attention_heads,
        max_positions=hf.max_source_positions + hf.max_target_positions,
        norm_eps=1e-5,
        ties_embeddings=hf.tie_word_embeddings,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
        has_mlp_bias=True,
        has_layer_norm=True,
        activation=read_activation(hf, "activation_function"),
        is_gated=False,
        cross=CrossConfig(
            "encoder_attn_layer_norm",
            tuple(f"encoder_attn.{name}_proj" for name in ("q", "k", "v", "out")),
            fixed_length=hf.max_source_positions,
        ),
        names=_WHISPER,
        encoder_weights=("model.encoder.",),
    )


FAMILIES = {"whisper": Family(_whisper, "Whisper", can_be_quantized=False)}
