"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import functools
import itertools
import math
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Literal

from pydantic import ConfigDict, PrivateAttr
from starlette.responses import PlainTextResponse
from starlette.types import Scope

from splitserve.v1.inference_pb2 import END_ID, Request, Result, SamplingConfig

from ....core.protocol.results import join_results
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ...frontend.transcription import Transcription
from ..common.endpoint import Answer, Route
from ..common.extra_fields import check_extra_fields, unsupported
from ..common.generation import adapter_named
from ..common.parsing import ApiModel, Int32, Json, Uint64, parse_fields
from ..common.reading import CountBytes, Upload, read_form
from ..common.writing import event

_UNSUPPORTED = ("include", "known_speaker_names", "timestamp_granularities")


class AudioBody(ApiModel):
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
            raise unsupported(name)
    body = parse_fields(AudioBody, {name: each[-1] for name, each in fields.items() if each[-1]})
    body._file = file
    return body


async def _answer(task: str, router: Router, request_id: int, body: AudioBody) -> Answer:
    work, prompt = Transcription(router, request_id), body.prompt or ""
    language = body.language and work.language_code(body.language)
    adapter = adapter_named(body.model, router.registry.model)
    check_extra_fields(body)
    work.check(task, language)
    sampling = SamplingConfig(
        num_return_sequences=1, **body.given("temperature", "seed", "beam_width")
    )
    shared = Request(
        sampling_config=sampling, lora_config=adapter, **body.given("cache_salt", "priority")
    )
    if is_verbose := body.response_format == "verbose_json" and not body.stream:
        shared.output_config.CopyFrom(work.scoring())
    await work.read(body._file)
    language = language or await work.detect_language(shared)
    if body.stream:
        return _events(_in_order(work, work.requests(shared, task, language, prompt)))
    results = await work.run_whole(shared, task, language, prompt)
    text = "".join(result.text for result in results).strip()
    if body.response_format == "text":
        return PlainTextResponse(f"{text}\n", headers={"x-content-type-options": "nosniff"})
    duration_s = sum(map(len, work.windows)) / work.rate
    reply: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(duration_s)}}
    if is_verbose:
        name = work.language_name("en" if task == "translate" else language)  # of the output
        silences = await work.no_speech_probs(shared, prompt)
        reply |= {"task": task, "language": name, "duration": duration_s}
        reply["segments"] = list(_segments(work, results, silences, body.temperature or 0.0))
    return reply


def _segments(
    work: Transcription, results: list[Result], no_speech_probs: list[float], temperature: float
) -> Iterator[Json]:
    edges = itertools.pairwise(itertools.accumulate(map(len, work.windows), initial=0))
    for index, (start, end) in enumerate(edges):
        result = results[index]
        data = result.text.strip().encode()
        yield {
            "id": index,
            "seek": work.frame_at(start),
            "start": start / work.rate,
            "end": end / work.rate,
            "text": result.text,
            "tokens": result.output_token_ids[: -1 if result.finish_reason == END_ID else None],
            "temperature": temperature,
            "avg_logprob": work.mean_log_prob(result),
            "compression_ratio": len(data) / len(zlib.compress(data)),
            "no_speech_prob": no_speech_probs[index],
        }


async def _in_order(work: Transcription, requests: list[Request]) -> AsyncGenerator[str]:
    """Yield each window's text as soon as all earlier text is known."""
    parts, current, num_sent = [list[Result]() for _ in work.windows], 0, 0
    async with aclosing(work.run(requests)) as results:
        async for index, result in results:
            parts[index].append(result)
            if result.is_final and work.has_lost_speech(index, join_results(parts[index])):
                problem = "cannot be streamed, since a window's text is too long for the decoder"
                raise invalid("file", f"{problem}. Send it without stream", reason="length")
            while current < len(parts) and (fresh := parts[current][num_sent:]):
                if delta := "".join(each.text for each in fresh):
                    yield delta
                num_sent += len(fresh)
                if fresh[-1].is_final:
                    current, num_sent = current + 1, 0


async def _events(deltas: AsyncGenerator[str]) -> AsyncGenerator[str]:
    sent = list[str]()
    async with aclosing(deltas):
        async for delta in deltas:
            if delta := delta if sent else delta.lstrip():
                sent.append(delta)
                yield event({"type": "transcript.text.delta", "delta": delta})
    yield event({"type": "transcript.text.done", "text": "".join(sent).strip()})


def _route(task: str) -> Route[AudioBody]:
    names = {"media": "file", "media[0]": "file", "input_token_ids": "prompt"}
    answer = functools.partial(_answer, task)
    return Route(AudioBody, answer, lambda body: names, generates=True, read=_read)


ROUTES = {
    "/v1/audio/transcriptions": _route("transcribe"),
    "/v1/audio/translations": _route("translate"),
}
