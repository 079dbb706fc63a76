"""What a checkpoint's files say about choosing tokens and ending a reply."""

from typing import Any

from ...core.utils.errors import SetupError
from .checkpoint import Checkpoint

SAMPLING_KEYS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
"""The keys that become a request's defaults."""

NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("bad_words_ids", "constraints", "force_words_ids", "sequence_bias")),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "token_healing", "watermarking_config")),
    **dict.fromkeys(("condition_on_prev_tokens", "no_speech_threshold")),
    **dict.fromkeys(("compression_ratio_threshold", "logprob_threshold")),
}
"""With any other value, transformers chooses other tokens. `None` is any empty one."""

_REPLY_ENDS = {
    "<|channel|>": ("<|return|>", "<|call|>"),
    "<|turn>": ("<turn|>", "<|tool_response>"),
}
"""Harmony's and Gemma 4's end tokens, by another token that only that format has."""


def check_generation_config(checkpoint: Checkpoint) -> None:
    is_speech = _is_speech(checkpoint)
    for key, value in checkpoint.generation_config().items():
        if key not in NEUTRAL_VALUES or (is_speech and key == "begin_suppress_tokens"):
            continue
        if key == "stop_strings" and None not in _stop_token_ids(checkpoint):
            continue
        is_set = value is not None if key.endswith("_id") else bool(value)
        if is_set and value != NEUTRAL_VALUES[key]:
            raise SetupError(
                f"The generation config of {checkpoint.name} sets {key} to {value!r:.80}, which is "
                "not supported as a default. To serve it without, delete the key in a copy."
            )


def suppressed_ids(checkpoint: Checkpoint) -> list[int]:
    """The tokens that are never chosen. A speech model's encoder describes its own."""
    given = checkpoint.generation_config().get("suppress_tokens")
    if not given or _is_speech(checkpoint):
        return []
    if not isinstance(given, list) or not all(type(each) is int and each >= 0 for each in given):
        raise ValueError(f"suppress_tokens is {given!r:.80}, and not a list of token ids.")
    return sorted(set(given))


def end_token_ids(checkpoint: Checkpoint, vocab_size: int) -> list[int]:
    """The configs' end tokens, and the tokenizer's, which is often the only one to end a turn."""
    stated = checkpoint.generation_config()["eos_token_id"]
    ids: list[int] = [stated] if isinstance(stated, int) else list(stated or ())
    for other in (
        _tokenizer_eos(checkpoint),
        *_stop_token_ids(checkpoint),
        *_format_ends(checkpoint),
    ):
        if other is not None and other not in ids and other < vocab_size:
            ids.append(other)
    return ids


def _is_speech(checkpoint: Checkpoint) -> bool:
    return checkpoint.read_json("config.json").get("model_type") == "whisper"


def _stop_token_ids(checkpoint: Checkpoint) -> list[int | None]:
    """Some models name their end tokens in `stop_strings`. `None` stands for ordinary text."""
    if not (given := checkpoint.generation_config().get("stop_strings")):
        return []
    _, added = checkpoint.vocabulary()
    return [added.get(str(text)) for text in (given if isinstance(given, list) else [given])]


def _format_ends(checkpoint: Checkpoint) -> list[int]:
    """Some configs lack the token that ends a call, so the model would make up the answer too."""
    _, added = checkpoint.vocabulary()
    known = (ends for sign, ends in _REPLY_ENDS.items() if {sign, *ends} <= added.keys())
    return [added[text] for ends in known for text in ends]


def _tokenizer_eos(checkpoint: Checkpoint) -> int | None:
    config = checkpoint.read_json_if_any("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # transformers then lets the older file win
        config |= checkpoint.read_json_if_any("special_tokens_map.json")
    token = config.get("eos_token")
    if not (text := token.get("content") if isinstance(token, dict) else token):
        return None
    vocab, added = checkpoint.vocabulary()
    return added.get(text, vocab.get(text))
