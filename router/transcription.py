"""A recording of any length as requests, one for each window, which run side by side."""

import functools
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Request, SamplingConfig
from splitserve.v1.media_pb2 import Media, MediaInfo

from ..core.backend import run_list
from ..core.errors import invalid
from ..core.limits import MAX_BIAS
from ..core.media.audio import Samples, cut_into_windows, read_audio
from ..core.tensors import to_tensor
from .pipeline import Router

_MOST_PROMPT_CHARACTERS = 4096


class Transcription:
    def __init__(self, router: Router, request_id: int) -> None:
        info = router.limits().media
        if info is None or not info.HasField("speech"):
            raise invalid("model", f"is {router.members.model.name}, which takes no sound")
        self.windows: list[Samples] = []
        self.rate = info.speech.sampling_rate
        self._router = router
        self._request_id = request_id
        self._info: MediaInfo = info

    def check(self, task: str, language: str | None) -> None:
        speech = self._info.speech
        if language is not None and language not in (known := speech.language_ids or ["en"]):
            problem = f"is {language[:32]!r}, and must be one of {', '.join(sorted(known))}"
            raise invalid("language", problem)
        if task != "transcribe" and task not in speech.task_ids:
            raise invalid("model", f"cannot {task}")

    async def read(self, data: bytes) -> None:
        intake = self._router.media
        limit = intake.config.max_audio_s, "media_config.max_audio_s"
        samples = await intake.aside(lambda: read_audio(data, "file", self.rate, *limit))
        self.windows = await intake.aside(lambda: cut_into_windows(samples, self._info.speech))

    async def detect_language(self, shared: Request) -> str:
        """By the first window, whose KV then serves again for its text."""
        names = {token_id: name for name, token_id in self._info.speech.language_ids.items()}
        if not names:
            return "en"
        request = self._request(shared, self.windows[0], self._info.decoder_start_ids[:1])
        request.MergeFrom(Request(max_tokens=1, logit_bias=dict.fromkeys(names, MAX_BIAS)))
        request.sampling_config.CopyFrom(SamplingConfig())
        async with aclosing(run_list(self._router, self._request_id, [request])) as results:
            token_ids = [each async for _, result in results for each in result.output_token_ids]
        if not token_ids:
            raise invalid("language", "could not be told: the request was cut short")
        return names.get(token_ids[0], "en")

    def requests(self, shared: Request, task: str, language: str, prompt: str) -> list[Request]:
        speech, start = self._info.speech, self._info.decoder_start_ids[:]
        if speech.language_ids:
            start[1:3] = speech.language_ids[language], speech.task_ids[task]
        if prompt.strip():
            start[:0] = self._previous_text(prompt)
        return list(map(functools.partial(self._request, shared, start=start), self.windows))

    def _previous_text(self, prompt: str) -> list[int]:
        """It may have up to half of the decoder's positions, as in training."""
        speech, tokenizer = self._info.speech, self._router.members.model.tokenizer
        if not speech.HasField("previous_text_id"):
            raise invalid("prompt", "cannot be used with this model")
        encoded = tokenizer.encode(f" {prompt.strip()[-_MOST_PROMPT_CHARACTERS:]}", False)
        plain = [token_id for token_id in encoded if token_id not in tokenizer.special_ids]
        most = max(1, (self._router.limits().max_seq_len - speech.num_positions) // 2 - 1)
        return [speech.previous_text_id, *plain[-most:]]

    def _request(self, shared: Request, window: Samples, start: list[int]) -> Request:
        request = Request(input_token_ids=start, media=[Media(samples=to_tensor(window))])
        request.MergeFrom(shared)
        return request
