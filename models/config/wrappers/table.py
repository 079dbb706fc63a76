"""The wrappers that are served, and how each differs from the plainest.

No config shows whether a wrapper's code changes its text model's arithmetic. So a test compares
each of these with transformers, and any other is refused.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..decoder_config import DecoderConfig
from ..hf_config import HfConfig
from . import images

Prefixes = tuple[tuple[str, str], ...]

_TEXT_WEIGHT = re.compile(
    r"(model\.)?(language|text)_model\.|llm\.|lm_head\.|(model\.)+(layers|embed_tokens|norm)\."
)
WHY_REFUSED = {
    "paligemma": "its prompt's tokens attend in both directions",
    "hyperclovax_vision_v2": "it scales the logits in a way of its own",
    **dict.fromkeys(("cosmos3_omni", "nemo_speechlm"), "it renames that model's weights"),
    **dict.fromkeys(
        ("blip-2", "instructblip", "instructblipvideo"), "every prompt starts with an image"
    ),
}


class Wrapper(NamedTuple):
    prefixes: Prefixes = (("language_model.", ""), ("model.language_model.", "model."))
    head_fields: tuple[str, ...] = ()  # the text model's changes to logits that its head has too
    has_own_head: bool = True  # or it uses the text model's
    blanked_keys: tuple[str, ...] = ()  # of the token ids that it embeds as token 0
    tower: tuple[str, ...] = ()  # how the names of its vision tower's weights start, if served
    read_images: Callable[[HfConfig, DecoderConfig], DecoderConfig] = lambda hf, text: text
    """Adds what images change in the decoder."""

    @property
    def stored_tower(self) -> tuple[str, ...]:
        """As `tower`, for names that `prefixes` has not been applied to."""
        return (*self.tower, *(theirs for theirs, ours in self.prefixes if ours in self.tower))


def is_text_weight(name: str) -> bool:
    """Whether a wrapper's tensor, by its stored name, belongs to the text model."""
    return bool(_TEXT_WEIGHT.match(name))


def _with_prefix(stored: str, unwrapped: str) -> Wrapper:
    return Wrapper(((stored, unwrapped), *Wrapper().prefixes))


def _either(*modules: str) -> tuple[str, ...]:
    return tuple(f"{prefix}{module}." for module in modules for prefix in ("", "model."))


_PLAIN = """
    audioflamingo3 deepseek_vl deepseek_vl_hybrid exaone4_5 fast_vlm fun_asr_nano glmasr got_ocr2
    internvl janus lfm2_vl lfm3_vl lighton_ocr llava llava_next_video llava_onevision minicpm_ocr
    minicpmv4_6 minicpmv4_7 moss_transcribe_diarize musicflamingo omniasr ovis2 perception_lm
    pp_chart2table qwen2_5_vl qwen2_audio qwen3_asr vibevoice_asr video_llama_3 video_llava
    vipllava voxtral
"""
_TEXT_MODEL = Wrapper(prefixes=(("model.text_model.", "model."),))
_QWEN3_VL = Wrapper(tower=_either("visual"), read_images=images.qwen3_vl)
_GEMMA4 = Wrapper(
    head_fields=("logit_soft_cap",),
    blanked_keys=("image_token_id", "video_token_id", "audio_token_id"),
    read_images=images.gemma4,
)
_LLAVAS_TOWER = _either("vision_tower", "multi_modal_projector")

WRAPPERS: dict[str, Wrapper] = {
    **dict.fromkeys(_PLAIN.split(), Wrapper()),
    **dict.fromkeys(("idefics2", "smolvlm"), _TEXT_MODEL),
    **dict.fromkeys(("llama4", "nemotron_h_omni"), Wrapper(has_own_head=False)),
    **dict.fromkeys(
        ("granite_speech", "granite_speech_plus"),
        Wrapper(head_fields=("logit_scale",), blanked_keys=("audio_token_id",)),
    ),
    "llava_onevision1_5": _with_prefix("model.model.", "model."),
    "ovis2_5": _with_prefix("llm.", ""),
    # For this one and Kimi K2.5, transformers saves the text's layers under the tower's name.
    "qianfan_ocr": _with_prefix("language_model.model.encoder.layers.", "model.layers."),
    "llava_next": Wrapper(head_fields=("logit_scale",)),
    "gemma4_unified": _GEMMA4,
    # These take images too.
    "gemma3": Wrapper(tower=_LLAVAS_TOWER, read_images=images.gemma3),
    "gemma4": _GEMMA4._replace(tower=_either("vision_tower", "embed_vision")),
    "idefics3": _TEXT_MODEL._replace(tower=("model.vision_model.", "model.connector.")),
    "kimi_k25": _with_prefix("language_model.model.blocks.", "model.layers.")._replace(
        blanked_keys=("image_token_id", "video_token_id"),
        tower=_either("vision_tower", "mm_projector"),
    ),
    "mistral3": Wrapper(tower=_LLAVAS_TOWER),
    "qwen2_vl": Wrapper(
        prefixes=(("model.language_model.", "model."), ("model.visual.", "visual.")),
        tower=("visual.",),
        read_images=images.qwen2_vl,
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN3_VL),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN3_VL._replace(read_images=images.qwen3_5)),
}
"""By `model_type`."""
