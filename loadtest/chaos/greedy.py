"""A greedy tenant, which sends each of the loads that cost a fleet most."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import grpc
from pydantic_core import from_json, to_json

from splitserve.v1.inference_pb2 import GetModelInfoRequest, ModelInfo, Request
from splitserve.v1.inference_pb2_grpc import InferenceStub

from ...core.serving.channels import ChannelFactory

_COMPLETIONS = "/v1/completions"
_PAUSE_S = 0.5  # before it sends the same again
_MIB = 1 << 20
_PROPER_CODES = ("OK", "RESOURCE_EXHAUSTED")


@dataclass(frozen=True)
class TenantAccess:
    """Where a tenant sends its requests, and with which key."""

    url: str
    grpc_address: str
    key: str


class GreedyTenant:
    def __init__(
        self, access: TenantAccess, model: ModelInfo, session: aiohttp.ClientSession, seed: int
    ) -> None:
        self.access = access
        self.statuses = Counter[str]()
        """How often it got each HTTP status or gRPC code."""
        self._vocab_size, self._longest = model.vocab_size, model.max_seq_len - 8
        self._session = session
        self._random = random.Random(seed)

    @property
    def failures(self) -> dict[str, int]:
        """The statuses that mean a server failed, rather than served or refused the request."""
        return {
            s: n for s, n in self.statuses.items() if s[0] not in "24" and s not in _PROPER_CODES
        }

    def ids(self, count: int) -> list[int]:
        """Returns a random prompt, cut to leave a few tokens of the model's context free."""
        return self._random.choices(range(3, self._vocab_size - 1), k=min(count, self._longest))

    def endless(self, max_tokens: int) -> dict[str, Any]:
        return {"prompt": "a", "max_tokens": min(max_tokens, self._longest), "ignore_eos": True}

    @contextlib.asynccontextmanager
    async def sending(self, loads: Iterable["Load"]) -> AsyncIterator[None]:
        """Sends each of these loads repeatedly, until the block ends."""

        async def repeat(load: Load) -> None:
            while True:
                await load(self)
                await asyncio.sleep(_PAUSE_S)

        task = asyncio.create_task(at_once(map(repeat, loads)))
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def post(self, body: dict[str, Any], route: str = _COMPLETIONS) -> None:
        async with self._open(route, body) as response:
            while await response.content.readany():
                pass

    async def leave_unread(self, body: dict[str, Any]) -> None:
        """Opens a stream, and unless it is refused, leaves it unread until cancelled."""
        async with self._open(_COMPLETIONS, body | {"stream": True}) as response:
            if response.ok:
                await asyncio.Future()

    async def hold(
        self, route: str, body: dict[str, Any], release: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Acquires a resource, and unless that is refused, holds it until cancelled."""

        async def take() -> Any:
            async with self._open(route, body) as response:
                return from_json(await response.read()) if response.ok else None

        taking = asyncio.ensure_future(take())
        try:
            if await asyncio.shield(taking) is not None:
                await asyncio.Future()
        finally:
            if (reply := await taking) is not None:
                await release(reply)

    async def stall(self, body: bytes | None = None) -> None:
        """Send nothing, or all but the last byte of this body, until the server hangs up."""
        url = urlsplit(self.access.url)
        with contextlib.suppress(ConnectionError):
            reader, writer = await asyncio.open_connection(url.hostname, url.port)
            try:
                if body is not None:
                    head = f"POST {_COMPLETIONS} HTTP/1.1\r\nhost: {url.netloc}\r\n"
                    head += (
                        f"authorization: {self.access.key}\r\ncontent-length: {len(body)}\r\n\r\n"
                    )
                    writer.write(head.encode())
                    writer.write(memoryview(body)[:-1])
                await reader.read(1)
            finally:
                writer.transport.abort()

    async def call_at_once(self, count: int) -> None:
        async def call(stub: InferenceStub) -> None:
            stream = stub.Generate(Request(input_token_ids=self.ids(1), max_tokens=1))
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for _ in stream:
                    pass
            self.statuses[(await stream.code()).name] += 1

        async with ChannelFactory(self.access.key).open(self.access.grpc_address) as channel:
            stub = InferenceStub(channel)
            await at_once(call(stub) for _ in range(count))

    @contextlib.asynccontextmanager
    async def _open(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._session.post(route, data=to_json(body)) as response:
            self.statuses[str(response.status)] += 1
            yield response


Load = Callable[[GreedyTenant], Awaitable[None]]


@contextlib.asynccontextmanager
async def connect(access: TenantAccess, seed: int = 0) -> AsyncIterator[GreedyTenant]:
    async with ChannelFactory(access.key).open(access.grpc_address) as channel:
        model = await InferenceStub(channel).GetModelInfo(GetModelInfoRequest())
    async with aiohttp.ClientSession(
        access.url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": access.key},
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        yield GreedyTenant(access, model, session, seed)


async def at_once(calls: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs the calls concurrently. Cancelling this ends them all before it returns."""
    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(call)


async def _stop_words(tenant: GreedyTenant) -> None:
    words = [[token] * 64 for token in tenant.ids(256)]
    await tenant.post({"prompt": "a", "n": 128, "max_tokens": 2, "stop_words": words})


async def _log_probs(tenant: GreedyTenant) -> None:
    await tenant.post(tenant.endless(8000) | {"n": 128, "logprobs": 20, "stream": True})


async def _context_logits(tenant: GreedyTenant) -> None:
    body = {"max_tokens": 1, "return_context_logits": True}
    await at_once(tenant.post(body | {"prompt": tenant.ids(1300)}) for _ in range(4))


async def _unread_generation_logits(tenant: GreedyTenant) -> None:
    body = tenant.endless(1300) | {"return_generation_logits": True}
    await at_once(tenant.leave_unread(body) for _ in range(40))


async def _unread_context_logits(tenant: GreedyTenant) -> None:
    body = {"max_tokens": 2, "return_context_logits": True}
    await at_once(tenant.leave_unread(body | {"prompt": tenant.ids(600)}) for _ in range(3))


async def _unclaimed_leases(tenant: GreedyTenant) -> None:
    async def end(reply: Any) -> None:
        request_id = reply["choices"][0]["disaggregated_params"]["ctx_request_id"]
        await tenant.post({"rid": str(request_id)}, "/abort_request")

    body = tenant.endless(2) | {"disaggregated_params": {"request_type": "context_only"}}
    await at_once(
        tenant.hold(_COMPLETIONS, body | {"prompt": tenant.ids(4000)}, end) for _ in range(8)
    )


async def _long_list(tenant: GreedyTenant) -> None:
    await tenant.post(tenant.endless(500) | {"prompt": ["a"] * 2048})


async def _high_priority(tenant: GreedyTenant) -> None:
    await at_once(tenant.post(tenant.endless(500) | {"priority": 100}) for _ in range(400))


async def _idle_connections(tenant: GreedyTenant) -> None:
    await at_once(tenant.stall() for _ in range(1100))


async def _unfinished_bodies(tenant: GreedyTenant) -> None:
    body = b" " * (16 * _MIB)
    await at_once(tenant.stall(body) for _ in range(64))


async def _ambiguous_grammar(tenant: GreedyTenant) -> None:
    grammar = {"type": "ebnf", "ebnf": "start: a\na: a a | a a a | /[a-z]/"}
    body = {"prompt": "a", "n": 32, "max_tokens": 400, "logit_bias": {"2": -100}}
    await tenant.post(body | {"response_format": grammar})


async def _abandoned_grammars(tenant: GreedyTenant) -> None:
    async def abandon() -> None:
        names = ["root", *(f"r{index}" for index in range(6000))]
        rules = [f'{name} ::= "a" {following}' for name, following in itertools.pairwise(names)]
        rules.append(f'{names[-1]} ::= "{tenant.ids(8)}"')  # so that none is compiled already
        grammar = {"type": "ebnf", "ebnf": "\n".join(rules)}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await tenant.post({"prompt": "a", "max_tokens": 2, "response_format": grammar})

    await at_once([abandon(), abandon()])


async def _grpc_calls(tenant: GreedyTenant) -> None:
    await tenant.call_at_once(3000)


async def _sessions(tenant: GreedyTenant) -> None:
    async def close(session_id: str) -> None:
        await tenant.post({"session_id": session_id}, "/close_session")

    await at_once(tenant.hold("/open_session", {}, close) for _ in range(1024))


async def _retention(tenant: GreedyTenant) -> None:
    ranges = {"token_range_retention_configs": [{"token_start": 0, "priority": 100}]}
    body = {"max_tokens": 1, "kv_cache_retention_config": ranges}
    await at_once(tenant.post(body | {"prompt": tenant.ids(1000)}) for _ in range(17))


LOADS: dict[str, Load] = {
    "stop words": _stop_words,
    "log-probs": _log_probs,
    "context logits": _context_logits,
    "unread generation logits": _unread_generation_logits,
    "unread context logits": _unread_context_logits,
    "unclaimed leases": _unclaimed_leases,
    "long list": _long_list,
    "high priority": _high_priority,
    "idle connections": _idle_connections,
    "unfinished bodies": _unfinished_bodies,
    "ambiguous grammar": _ambiguous_grammar,
    "abandoned grammars": _abandoned_grammars,
    "gRPC calls": _grpc_calls,
    "sessions": _sessions,
    "retention": _retention,
}
