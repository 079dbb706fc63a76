"""The families that have an encoder, as far as their decoders go. Imports no torch."""

from dataclasses import replace
from typing import Any

from .decoder_config import CrossConfig, DecoderConfig, Names
from .hf_config import HfConfig, expect, like_llama, read_activation, read_windows

_T5_POSITIONS = 2048  # of input and output together. Its own are relative, and have no end.

_T5 = Names(
    embedding="shared",
    final_norm="decoder.final_layer_norm",
    layers="decoder.block",
    attention_norm="layer.0.layer_norm",
    qkv=tuple(f"layer.0.SelfAttention.{name}" for name in "qkv"),
    output="layer.0.SelfAttention.o",
    mlp_norm="layer.2.layer_norm",
    mlp="layer.2.DenseReluDense",
    gate_up=("wi_0", "wi_1"),
    down="wo",
)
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
)


def _beside_a_tower(hf: HfConfig, **differences: Any) -> DecoderConfig:
    return like_llama(hf.text_config, ties_embeddings=hf.tie_word_embeddings, **differences)


def idefics3(hf: HfConfig) -> DecoderConfig:
    expect(text := hf.text_config, "model_type", "llama")
    return _beside_a_tower(
        hf,
        has_qkv_bias=text.attention_bias,
        has_output_bias=text.attention_bias,
        has_mlp_bias=text.mlp_bias,
        names=Names(prefixes=(("model.text_model.", "model."),)),
        encoder_weights=("model.vision_model.", "model.connector."),
    )


def qwen2_vl(hf: HfConfig) -> DecoderConfig:
    return _beside_a_tower(
        hf,
        windows=read_windows(hf.text_config),
        has_qkv_bias=True,
        rope_sections=tuple(hf.text_config.rope_parameters.get("mrope_section", (16, 24, 24))),
        names=Names(prefixes=(("model.language_model.", "model."), ("model.visual.", "visual."))),
        encoder_weights=("visual.",),
    )


def t5(hf: HfConfig) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.d_model,
        intermediate_size=hf.d_ff,
        num_layers=hf.num_decoder_layers,
        num_heads=hf.num_heads,
        num_kv_heads=hf.num_heads,
        head_size=hf.d_kv,
        max_positions=_T5_POSITIONS,
        norm_eps=hf.layer_norm_epsilon,
        ties_embeddings=True,  # unless it has a head of its own
        rope=None,
        activation=read_activation(hf, "dense_act_fn"),
        is_gated=hf.is_gated_act,
        attention_scale=1.0,
        logit_scale=hf.d_model**-0.5 if hf.scale_decoder_outputs else 1.0,
        cross=CrossConfig(
            "layer.1.layer_norm",
            tuple(f"layer.1.EncDecAttention.{name}" for name in "qkvo"),
            distance_bias="decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            num_buckets=hf.relative_attention_num_buckets,
            max_distance=hf.relative_attention_max_distance,
        ),
        names=_T5 if hf.is_gated_act else replace(_T5, gate_up=("wi",)),
        encoder_weights=("encoder.",),
    )


def whisper(hf: HfConfig) -> DecoderConfig:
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
        names=replace(_WHISPER, without_bias=("k_proj",)),
        encoder_weights=("model.encoder.",),
    )
