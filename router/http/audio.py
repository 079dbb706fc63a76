"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import functools
import itertools
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from pydantic import ConfigDict, PrivateAttr
from starlette.types import Scope

from splitserve.v1.inference_pb2 import CANCELLED, TIMED_OUT, Request, SamplingConfig

from ...core.backend import run_list
from ...core.errors import invalid
from ...core.results import finish_name
from ..pipeline import Router
from ..transcription import Transcription
from .endpoint import Answer, CountBytes, PlainText, Route
from .extra_fields import log_ignored, refuse_unsupported
from .forms import read_form
from .generation import adapter_named
from .parsing import Int32, Json, Part, Uint64, parse_fields
from .reading import Upload
from .writing import event

_UNSUPPORTED = ("include", "known_speaker_names", "timestamp_granularities")


class AudioBody(Part):
    model_config = ConfigDict(strict=False)  # a form has only text

    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: bool = False
    temperature: float | None = None
    seed: Uint64 | None = None
    beam_width: Int32 | None = None
    cache_salt: str | None = None
    priority: float | None = None
    _file: bytes = PrivateAttr(b"")


async def _read(router: Router, scope: Scope, upload: Upload, count_bytes: CountBytes) -> AudioBody:
    fields, file = await read_form(scope, upload, count_bytes, "file")
    for name in _UNSUPPORTED:
        values = fields.pop(name, []) + fields.pop(f"{name}[]", [])
        if set(values) - {"segment"}:
            raise invalid(name, "is not supported here", reason="unsupported_parameter")
    body = parse_fields(AudioBody, {name: each[-1] for name, each in fields.items() if each[-1]})
    body._file = file
    return body


async def _answer(task: str, router: Router, request_id: int, body: AudioBody) -> Answer:
    work, language = Transcription(router, request_id), body.language and body.language.lower()
    adapter = adapter_named(body.model, router.members.model)
    refuse_unsupported(body)
    log_ignored(body)
    work.check(task, language)
    sampling = SamplingConfig(
        num_return_sequences=1, **body.given("temperature", "seed", "beam_width")
    )
    shared = Request(
        sampling_config=sampling, lora_config=adapter, **body.given("cache_salt", "priority")
    )
    await work.read(body._file)
    language = language or await work.detect_language(shared)
    requests = work.requests(shared, task, language, body.prompt or "")
    texts = [""] * len(requests)
    deltas = _in_order(router, request_id, requests, texts)
    ends = [end / work.rate for end in itertools.accumulate(map(len, work.windows))]
    usage = {"type": "duration", "seconds": math.ceil(ends[-1])}
    if body.stream:
        return _events(deltas, texts)
    async with aclosing(deltas):
        text = "".join([delta async for delta in deltas]).strip()
    if body.response_format == "text":
        return PlainText(f"{text}\n")
    reply: Json = {"text": text, "usage": usage}
    if body.response_format == "verbose_json":
        columns = zip(itertools.pairwise([0.0, *ends]), texts, strict=True)
        reply |= {"task": task, "language": language, "duration": ends[-1]}
        reply["segments"] = [
            {"id": index, "start": start, "end": end, "text": own}
            for index, ((start, end), own) in enumerate(columns)
        ]
    return reply


async def _in_order(
    router: Router, request_id: int, requests: list[Request], texts: list[str]
) -> AsyncGenerator[str]:
    """The text, as soon as all before it is known. It fills in each window's as well."""
    ended, current, num_sent = set[int](), 0, 0
    async with aclosing(run_list(router, request_id, requests)) as results:
        async for index, result in results:
            if result.finish_reason in (CANCELLED, TIMED_OUT):  # a gap must not pass for silence
                reason = finish_name(result.finish_reason)
                raise invalid("file", f"was not transcribed whole: {reason}", reason=reason)
            texts[index] += result.text
            if result.is_final:
                ended.add(index)
            while current < len(texts):
                delta, num_sent = texts[current][num_sent:], len(texts[current])
                if delta:
                    yield delta
                if current not in ended:
                    break
                current, num_sent = current + 1, 0


async def _events(deltas: AsyncGenerator[str], texts: list[str]) -> AsyncGenerator[str]:
    has_begun = False
    async with aclosing(deltas):
        async for delta in deltas:
            if delta := delta if has_begun else delta.lstrip():
                has_begun = True
                yield event({"type": "transcript.text.delta", "delta": delta})
    yield event({"type": "transcript.text.done", "text": "".join(texts).strip()})


def _route(task: str) -> Route[AudioBody]:
    names = {"media": "file", "media[0]": "file", "input_token_ids": "prompt"}
    answer = functools.partial(_answer, task)
    return Route(AudioBody, answer, lambda body: names, generates=True, read=_read)


AUDIO_ROUTES = {
    "/v1/audio/transcriptions": _route("transcribe"),
    "/v1/audio/translations": _route("translate"),
}
