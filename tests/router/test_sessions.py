"""What bounds sessions, with made-up results."""

import asyncio
import tracemalloc
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors

from splitserve.core.config.limits import MAX_SESSION_BYTES
from splitserve.core.config.settings import RouterSettings
from splitserve.core.serving.request_context import RequestContext
from splitserve.core.utils.errors import RequestError, overloaded
from splitserve.router.frontend.sessions import Sessions
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.v1.inference_pb2 import OpenSessionRequest, Request, Result

LIMITS = SimpleNamespace(max_seq_len=8192)
NO_TOKENIZER = SimpleNamespace(backend=None)
BOS, A, OUTPUT = 0, 1, 9


def opened(**settings):
    sessions = Sessions(RouterSettings(**settings))
    sessions.open(OpenSessionRequest(session_id="s"))
    return sessions


async def one_token(delay_s=0, error=None):
    await asyncio.sleep(delay_s)
    if error:
        raise error
    yield Result(output_token_ids=[OUTPUT], is_sequence_final=True, is_final=True)


async def say(sessions, name, token_ids, results=None, tokenizer=NO_TOKENIZER, **place):
    """Returns the whole prompt."""
    place = {"id": "s"} | place
    request = Request(input_token_ids=token_ids, max_tokens=1, label=name, session_params=place)
    sessions.complete_prompt(request, tokenizer)
    async for _ in sessions.record(RequestContext(1), request, LIMITS, results or one_token()):
        pass
    return request.input_token_ids[:]


def test_past_max_sessions_one_must_close_first():
    async def main():
        sessions = opened(max_sessions=1)
        with pytest.raises(RequestError, match=r"max_sessions \(1\)") as caught:
            sessions.open(OpenSessionRequest())
        assert caught.value.status == StatusCode.RESOURCE_EXHAUSTED
        sessions.close("s")
        assert len(sessions.open(OpenSessionRequest())) == 32

    asyncio.run(main())


def test_a_session_expires_only_while_it_is_idle():
    async def main():
        sessions = opened(session_timeout_s=0.02, max_sessions=1)
        await say(sessions, "a", [A], one_token(delay_s=0.06))
        assert await say(sessions, "b", [A], rid="a") == [A, OUTPUT, A]
        await asyncio.sleep(0.06)
        with pytest.raises(RequestError, match="session_timeout_s") as caught:
            await say(sessions, "c", [A])
        assert caught.value.status == StatusCode.NOT_FOUND
        sessions.open(OpenSessionRequest())

    asyncio.run(main())


def test_a_closed_session_leaves_a_new_one_of_its_name_alone():
    async def main():
        sessions = Sessions(RouterSettings())
        sessions.open(OpenSessionRequest(session_id="s", timeout_s=0.01))
        running = asyncio.create_task(say(sessions, "a", [A], one_token(delay_s=0.02)))
        await asyncio.sleep(0)
        sessions.close("s")
        sessions.open(OpenSessionRequest(session_id="s"))
        await running
        await asyncio.sleep(0.03)
        with pytest.raises(RequestError, match="no request of this session"):
            await say(sessions, "b", [A], rid="a")

    asyncio.run(main())


def test_a_conversation_is_held_once_and_may_be_deeper_than_the_stack():
    async def main():
        sessions = opened()
        await say(sessions, "0", [A] * 1000)
        for index in range(1100):  # whole copies would take over 4 MiB
            prompt = await say(sessions, str(index + 1), [], rid=str(index))
        assert prompt == [A] * 1000 + [OUTPUT] * 1100
        assert await say(sessions, "new", [A], replace=True) == [A]

    asyncio.run(main())


def test_a_full_session_is_near_its_limit_in_real_memory_and_replace_makes_room():
    async def fill(sessions):
        for index in range(10_000):
            await say(sessions, str(index), [A] * 4)

    async def main():
        sessions = opened()
        tracemalloc.start()
        try:
            with pytest.raises(RequestError, match=f"the limit is {MAX_SESSION_BYTES}"):
                await fill(sessions)
            size_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert size_bytes < 1.1 * MAX_SESSION_BYTES, size_bytes
        await say(sessions, "new", [A], replace=True)

    asyncio.run(main())


def test_a_name_means_its_latest_turn_that_was_answered():
    async def main():
        sessions = opened()
        await say(sessions, "a", [1])
        await say(sessions, "a", [2], rid="a")
        with pytest.raises(RequestError, match="Busy"):
            await say(sessions, "a", [3], one_token(error=overloaded("Busy.")), rid="a")
        assert await say(sessions, "b", [4], rid="a") == [1, OUTPUT, 2, OUTPUT, 4]

    asyncio.run(main())


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_later_turn_loses_the_bos_that_the_tokenizer_adds(adds_bos):
    backend = Backend(models.WordLevel({"<s>": BOS, "a": A}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer = Tokenizer({"tokenizer.json": backend.to_str().encode()}, None)

    async def main():
        sessions = opened()
        await say(sessions, "a", [BOS, A], tokenizer=tokenizer)
        return await say(sessions, "b", [BOS, A], tokenizer=tokenizer, rid="a")

    assert asyncio.run(main()) == [BOS, A, OUTPUT, *([] if adds_bos else [BOS]), A]
