"""Speech whose text is longer than the decoder. A script stands in for the model."""

import asyncio
from unittest import mock

import numpy as np
import pytest

from splitserve.core.utils.errors import RequestError
from splitserve.core.utils.tensors import from_tensor
from splitserve.router.http.openai import audio
from splitserve.v1.inference_pb2 import END_ID, LENGTH, Result
from splitserve.v1.media_pb2 import MediaInfo, Speech

RATE, ROOM, SECONDS = 16000, 444, 40
SPEECH = Speech(sampling_rate=RATE, window_samples=30 * RATE, num_frames=3000)


def transcribe(tokens_a_second, loops=False, **fields):
    """Each sample's level is its time, and each token names the moment at which it is said."""
    samples = np.arange(SECONDS * RATE, dtype=np.float32) / (SECONDS * RATE)

    async def run_list(router, request_id, requests):
        for index, request in enumerate(requests):
            levels = from_tensor(request.media[0].samples)
            times = np.rint(levels.astype(float) * SECONDS * RATE).astype(int)
            said = [
                t * tokens_a_second // RATE for t in times if t % (RATE // tokens_a_second) == 0
            ]
            token_ids = [7] * ROOM if loops else said[:ROOM]
            result = Result(output_token_ids=token_ids, is_final=True)
            result.text = "".join(f" {each}" for each in token_ids)
            result.finish_reason = LENGTH if len(token_ids) == ROOM else END_ID
            yield index, result

    async def answer():
        reply = await audio._answer("transcribe", router, 1, body)
        return [each async for each in reply] if body.stream else reply["text"].split()

    async def run_in_thread(work):
        return work()

    router = mock.Mock(**{"limits.return_value.media": MediaInfo(speech=SPEECH)})
    router.media.run_in_thread, router.media.config.max_audio_s = run_in_thread, 60
    body = audio.AudioBody(**fields)
    with (
        mock.patch("splitserve.router.frontend.transcription.run_list", run_list),
        mock.patch("splitserve.router.frontend.transcription.read_audio", return_value=samples),
    ):
        return asyncio.run(answer())


@pytest.mark.parametrize("tokens_a_second", [5, 20, 40])
def test_dense_speech_is_transcribed_whole(tokens_a_second):
    assert transcribe(tokens_a_second) == [str(i) for i in range(SECONDS * tokens_a_second)]


def test_a_stream_that_would_lose_speech_says_so():
    assert "transcript.text.done" in transcribe(5, stream=True)[-1]
    with pytest.raises(RequestError, match="Send it without stream"):
        transcribe(20, stream=True)


def test_a_window_that_the_model_fills_with_one_phrase_is_left_as_it_is():
    assert transcribe(5, loops=True) == ["7"] * 2 * ROOM
