"""The encoders whose output a decoder cross-attends to."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo, SourceText, Speech

from ...core.config.server import MediaConfig
from ...core.utils.tensors import elements_of, from_tensor, to_tensor, with_elements
from ..weights.reader import Weights
from .encoder import Encoder


class TextEncoder(Encoder):
    """T5's encoder."""

    def _describe(self) -> MediaInfo:
        start = self._checkpoint.generation_config().get("decoder_start_token_id")
        return MediaInfo(
            placeholder_id=self._config.vocab_size,
            text=SourceText(),
            decoder_start_ids=[self._hf.pad_token_id if start is None else start],
        )

    def _build(self) -> nn.Module:
        from transformers.models.t5.modeling_t5 import T5Stack

        config = copy.deepcopy(self._hf)
        config.is_decoder = config.use_cache = False
        return T5Stack(config)

    def _largest_input(self, config: MediaConfig) -> Media:
        return Media(token_ids=with_elements("int32", [0] * self._max_rows))

    def _read(self, weights: Weights, names: dict[str, str], key: str, shape: Size) -> Tensor:
        key = "shared.weight" if key == "embed_tokens.weight" else key
        return super()._read(weights, names, key, shape)

    def _encode(self, module: Any, media: Media) -> Tensor:
        token_ids = torch.tensor(elements_of(media.token_ids), device=self._device)
        return module(token_ids[None], return_dict=True).last_hidden_state[0]


class SpeechEncoder(Encoder):
    """Whisper's encoder."""

    def _describe(self) -> MediaInfo:
        from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        self._extractor: Any = WhisperFeatureExtractor.from_pretrained(self._checkpoint.folder)
        defaults = self._checkpoint.generation_config()
        no_timestamps_id = defaults.get("no_timestamps_token_id")
        speech = Speech(
            sampling_rate=self._extractor.sampling_rate,
            window_samples=self._extractor.n_samples,
            num_mel_bins=self._extractor.feature_size,
            num_frames=self._extractor.nb_max_frames,
            num_positions=self._hf.max_source_positions,
            language_ids={k.strip("<|>"): v for k, v in defaults.get("lang_to_id", {}).items()},
            task_ids=defaults.get("task_to_id"),
            previous_text_id=defaults.get("prev_sot_token_id"),
            language_names=LANGUAGES,
            no_speech_id=no_timestamps_id and no_timestamps_id - 1,  # no config names it
        )
        speech.default_language = self._default_language(defaults, speech)
        start = [
            self._hf.decoder_start_token_id,
            speech.language_ids.get(speech.default_language or "en"),
            speech.task_ids.get("transcribe"),
            no_timestamps_id,
        ]
        return MediaInfo(
            placeholder_id=self._config.vocab_size,
            speech=speech,
            decoder_start_ids=[each for each in start if each is not None],
            suppressed_ids=defaults.get("suppress_tokens"),
            suppressed_first_ids=defaults.get("begin_suppress_tokens"),
        )

    def _default_language(self, defaults: dict[str, Any], speech: Speech) -> str:
        """A tuned model often states one, and may have lost the skill of telling it."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if not speech.language_ids:
            return ""
        if stated := defaults.get("language"):
            name = str(stated).lower().strip("<|>")
            if (code := TO_LANGUAGE_CODE.get(name, name)) not in speech.language_ids:
                raise ValueError(f"its language is {stated!r:.40}, which lang_to_id lacks.")
            return code
        if "task" in defaults:  # transformers then ignores the older way to state both
            return ""
        forced = defaults.get("forced_decoder_ids", getattr(self._hf, "forced_decoder_ids", None))
        codes = {token_id: code for code, token_id in speech.language_ids.items()}
        return codes.get(dict(forced or ()).get(1, -1), "")

    def _build(self) -> nn.Module:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        return WhisperEncoder(self._hf)

    def _largest_input(self, config: MediaConfig) -> Media:
        shape = self.info.speech.num_mel_bins, self.info.speech.num_frames  # that of every window
        return Media(features=to_tensor(np.zeros(shape, np.float32)))

    def _encode(self, module: Any, media: Media) -> Tensor:
        if media.HasField("features"):
            features = from_tensor(media.features)[None]
        else:
            samples, rate = from_tensor(media.samples).copy(), self.info.speech.sampling_rate
            features = self._extractor(samples, sampling_rate=rate)["input_features"]
        return module(self._floats(features), return_dict=True).last_hidden_state[0]
