"""What a wrapper's images change in its decoder."""

from dataclasses import replace

from ..decoder_config import DecoderConfig
from ..hf_config import HfConfig, expect


def without_images(config: DecoderConfig) -> DecoderConfig:
    """For text, M-RoPE's three positions are equal, as in plain RoPE."""
    return replace(
        config, encoder_weights=(), rope_sections=(), num_deepstack=0, bidirectional_layers=()
    )


def qwen2_vl(hf: HfConfig, text: DecoderConfig) -> DecoderConfig:
    sections = hf.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    return replace(text, rope_sections=tuple(sections))


def _interleaved(hf: HfConfig, text: DecoderConfig, default: tuple[int, ...]) -> DecoderConfig:
    """Time, row and column take turns at the angles. Time gets the turns of one that runs out."""
    counts, sections = hf.text_config.rope_parameters.get("mrope_section", default), list[int]()
    if len(counts) != 3:
        raise ValueError("its mrope_section must have three numbers.")
    for index in range(text.num_angles):
        turn, axis = divmod(index, 3)
        while not sections or (len(sections) - 1) % 3 != (axis if turn < counts[axis] else 0):
            sections.append(0)
        sections[-1] += 1
    return replace(text, rope_sections=tuple(sections))


def qwen3_vl(hf: HfConfig, text: DecoderConfig) -> DecoderConfig:
    tower = hf.vision_config
    count = len(set(tower.deepstack_visual_indexes).intersection(range(tower.depth)))
    if count >= text.num_layers:
        raise ValueError("its deepstack_visual_indexes must be fewer than its text's layers.")
    return replace(_interleaved(hf, text, (24, 20, 20)), num_deepstack=count)


def qwen3_5(hf: HfConfig, text: DecoderConfig) -> DecoderConfig:
    return _interleaved(hf, text, (11, 11, 10))


def gemma3(hf: HfConfig, text: DecoderConfig) -> DecoderConfig:
    return replace(text, bidirectional_layers=tuple(range(text.num_layers)))


def gemma4(hf: HfConfig, text: DecoderConfig) -> DecoderConfig:
    expect(hf.text_config, "pad_token_id", 0)  # which it embeds for any placeholder
    if hf.text_config.use_bidirectional_attention != "vision":
        return text
    kinds = enumerate(hf.text_config.layer_types)
    return replace(text, bidirectional_layers=tuple(i for i, x in kinds if x != "full_attention"))
