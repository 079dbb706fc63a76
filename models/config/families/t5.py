"""T5's decoder. Its encoder is in models/encoders/."""

from dataclasses import replace

from ..decoder_config import CrossConfig, DecoderConfig, Names
from ..hf_config import (
    Family,
    HfConfig,
    read_activation,
)

_T5_POSITIONS = 2048  # for input and output together; T5's relative positions set no limit
_UNUSED_KEYS = ("is_decoder", "num_layers", "tie_word_embeddings")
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


def _t5(hf: HfConfig) -> DecoderConfig:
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


FAMILIES = {
    "t5": Family(
        _t5, "T5", can_be_quantized=False, overflows_float16=True, unused_keys=_UNUSED_KEYS
    )
}
