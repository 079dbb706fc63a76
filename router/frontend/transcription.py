"""Transcribes audio of any length as concurrent requests, one for each window."""

import functools
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import CANCELLED, LENGTH, TIMED_OUT, OutputConfig, Request, Result
from splitserve.v1.media_pb2 import Media, MediaInfo

from ...core.config.limits import MAX_BIAS, MAX_NAMED_TOKENS
from ...core.multimodal.audio import Samples, cut_into_windows, read_audio
from ...core.protocol.results import finish_name, join_results
from ...core.serving.backend import run_list
from ...core.utils.errors import invalid
from ...core.utils.tensors import to_tensor
from .router import Router

_MAX_PROMPT_CHARACTERS = 4096
_MIN_HALVED_S = 10  # nobody says a decoder's worth of tokens in less
_HALF = 0.55  # of a window, with room to cut at a pause
_LOOP_TOKENS = 16


class Transcription:
    def __init__(self, router: Router, request_id: int) -> None:
        info = router.limits().media
        if info is None or not info.HasField("speech"):
            raise invalid("model", f"is {router.registry.model.name}, which takes no sound")
        self.windows: list[Samples] = []
        self.rate = info.speech.sampling_rate
        self._router = router
        self._request_id = request_id
        self._info: MediaInfo = info

    def language_code(self, language: str) -> str:
        """Accepts a language's code, or its name as a reply gives it."""
        names, language = self._info.speech.language_names, language.lower()
        return next((code for code, name in names.items() if name == language), language)

    def language_name(self, code: str) -> str:
        return self._info.speech.language_names.get(code, code)

    def frame_at(self, sample_index: int) -> int:
        """Of the spectrogram, whose frames are 10 ms apart in Whisper's."""
        return sample_index * self._info.speech.num_frames // self._info.speech.window_samples

    def check(self, task: str, language: str | None) -> None:
        speech = self._info.speech
        if language is not None and language not in (known := speech.language_ids or ["en"]):
            problem = f"is {language[:32]!r}, and must be one of {', '.join(sorted(known))}"
            raise invalid("language", problem)
        if task != "transcribe" and task not in speech.task_ids:
            raise invalid("model", f"cannot {task}")

    async def read(self, data: bytes) -> None:
        media, speech = self._router.media, self._info.speech
        limit = media.config.max_audio_s, "media_config.max_audio_s"
        samples = await media.run_in_thread(lambda: read_audio(data, "file", self.rate, *limit))
        self.windows = await media.run_in_thread(lambda: cut_into_windows(samples, speech))

    async def detect_language(self, shared: Request) -> str:
        """The checkpoint's default, or else detected in the first window, whose KV is reused."""
        if self._info.speech.default_language:
            return self._info.speech.default_language
        names = {token_id: name for name, token_id in self._info.speech.language_ids.items()}
        if not names:
            return "en"
        request = self._one_step(shared, self.windows[0], self._info.decoder_start_ids[:1])
        request.logit_bias.update(dict.fromkeys(names, MAX_BIAS))
        async with aclosing(run_list(self._router, self._request_id, [request])) as results:
            token_ids = [each async for _, result in results for each in result.output_token_ids]
        if not token_ids:
            raise invalid("language", "could not be told: the request was cut short")
        return names.get(token_ids[0], "en")

    def requests(self, shared: Request, task: str, language: str, prompt: str) -> list[Request]:
        speech, start = self._info.speech, self._info.decoder_start_ids[:]
        if speech.language_ids:
            start[1:3] = speech.language_ids[language], speech.task_ids[task]
        start[:0] = self._previous_text(prompt)
        return list(map(functools.partial(self._request, shared, start=start), self.windows))

    async def run(self, requests: list[Request]) -> AsyncGenerator[tuple[int, Result]]:
        """Yield each result with its window's index. Raises if one was cut short."""
        async with aclosing(run_list(self._router, self._request_id, requests)) as results:
            async for index, result in results:
                if result.finish_reason in (CANCELLED, TIMED_OUT):
                    reason = finish_name(result.finish_reason)
                    raise invalid("file", f"was not transcribed whole: {reason}", reason=reason)
                yield index, result

    async def run_whole(
        self, shared: Request, task: str, language: str, prompt: str
    ) -> list[Result]:
        """One result a window. If any must be halved, all rerun, to share one weight version."""
        while True:
            parts = [list[Result]() for _ in self.windows]
            async for index, result in self.run(self.requests(shared, task, language, prompt)):
                parts[index].append(result)
            results, windows = list(map(join_results, parts)), list[Samples]()
            for index, window in enumerate(self.windows):
                if self.has_lost_speech(index, results[index]):
                    windows += cut_into_windows(window, self._info.speech, int(_HALF * len(window)))
                else:
                    windows.append(window)
            if len(windows) == len(self.windows):
                return results
            self.windows = windows

    def has_lost_speech(self, index: int, result: Result) -> bool:
        """Some scripts take more tokens for a window than the decoder has positions."""
        is_long = len(self.windows[index]) >= _MIN_HALVED_S * self.rate
        return result.finish_reason == LENGTH and is_long and not _is_looping(result)

    def scoring(self) -> OutputConfig:
        """What `mean_log_prob` needs of each window's results."""
        return OutputConfig(return_log_probs=True, log_prob_token_ids=self._suppressed_ids())

    def mean_log_prob(self, result: Result) -> float:
        """As Whisper has it: with the end token, and among the tokens that were not suppressed."""
        named_ids, always, total = self._suppressed_ids(), set(self._info.suppressed_ids), 0.0
        for index, details in enumerate(result.log_prob_details):
            named = zip(named_ids, details.named_log_probs, strict=True)
            own = result.log_probs[index]
            left = 1 - sum(math.exp(each) for key, each in named if not index or key in always)
            total -= max(own, math.log(left)) if left > 0 else own
        return (total + sum(result.log_probs)) / len(result.log_probs)

    async def no_speech_probs(self, shared: Request, prompt: str) -> list[float]:
        """For each window, the chance of the token that says so, right after the start token."""
        if not (speech := self._info.speech).HasField("no_speech_id"):
            return [0.0] * len(self.windows)  # the model has no such token
        start, probs = [*self._previous_text(prompt), self._info.decoder_start_ids[0]], {}
        requests = [self._one_step(shared, window, start) for window in self.windows]
        for request in requests:
            request.output_config.log_prob_token_ids.append(speech.no_speech_id)
        async with aclosing(self.run(requests)) as results:
            async for index, result in results:
                for details in result.log_prob_details:
                    probs[index] = math.exp(details.named_log_probs[0])
        return [probs[index] for index in range(len(requests))]

    def _suppressed_ids(self) -> list[int]:
        token_ids = dict.fromkeys([*self._info.suppressed_first_ids, *self._info.suppressed_ids])
        return list(token_ids)[-MAX_NAMED_TOKENS:]

    def _previous_text(self, prompt: str) -> list[int]:
        """It may have up to half of the decoder's positions, as in training."""
        if not prompt.strip():
            return []
        speech, tokenizer = self._info.speech, self._router.registry.model.tokenizer
        if not speech.HasField("previous_text_id"):
            raise invalid("prompt", "cannot be used with this model")
        encoded = tokenizer.encode(f" {prompt.strip()[-_MAX_PROMPT_CHARACTERS:]}", False)
        plain = [token_id for token_id in encoded if token_id not in tokenizer.special_ids]
        most = max(1, (self._router.limits().max_seq_len - speech.num_positions) // 2 - 1)
        return [speech.previous_text_id, *plain[-most:]]

    def _request(self, shared: Request, window: Samples, start: list[int]) -> Request:
        request = Request(input_token_ids=start, media=[Media(samples=to_tensor(window))])
        request.MergeFrom(shared)
        return request

    def _one_step(self, shared: Request, window: Samples, start: list[int]) -> Request:
        request = self._request(shared, window, start)
        request.max_tokens = 1
        request.ClearField("sampling_config")
        request.ClearField("output_config")
        return request


def _is_looping(result: Result) -> bool:
    """Whisper may repeat itself to the end, as it does on music."""
    token_ids = result.output_token_ids[:]
    tail = token_ids[-_LOOP_TOKENS:]
    return sum(token_ids[i : i + len(tail)] == tail for i in range(len(token_ids))) > 2
