"""Any server with OpenAI's completion routes."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from pydantic_core import to_json

from splitserve.v1.inference_pb2 import Request

from ...core.security.tls import client_context, client_tls_files
from ...core.utils.errors import SetupError, first_line
from ..load.prompts import Prompt, Segment, SyntheticPrompt
from ..load.records import RequestFailed, RequestRecord
from .dialect import WORDING_STATUSES, Dialect, body_fields, negotiate
from .openai_stream import StreamReader, error_message
from .target import Clock, Send

_HANDSHAKE_TIMEOUT_S = 120
_TRIAL_PROMPT = SyntheticPrompt((Segment("trial", 2),))
_HINTS = {
    401: "Give its key with --api-key.",
    403: "Give its key with --api-key.",
    404: "Check the URL and the model's name. If it only has chat, add --chat.",
    405: "Check the URL. If it only has chat, add --chat.",
}


class HttpTarget:
    """The constructor sends a few tiny requests, to learn the model and the accepted fields.

    `extra_body` goes over our own fields, and a None in it removes one. With `unix_socket`,
    connections go there, whatever host the URL names.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        chat: bool = False,
        text: bool = False,
        extra_body: Mapping[str, Any] | None = None,
        unix_socket: str | Path | None = None,
    ) -> None:
        self.model = model
        self.context_length: int | None = None
        self.notes: list[str] = []
        self._refused: list[str] = []  # of a dump's settings
        self._base = api_base(url)
        self._url = self._base + ("/chat/completions" if chat else "/completions")
        self._unix_socket = unix_socket
        self._tls = client_context(*client_tls_files()) if self._base.startswith("https:") else True
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._dialect = uvloop.run(self._handshake(chat, chat or text, extra_body or {}))
        self.needs_text = self._dialect.needs_text
        self.notes += self._dialect.losses()
        if self.needs_text and not (chat or text):
            self.notes.append("The server refuses token ids, so synthetic prompts go as text.")

    def try_settings(self, settings: Iterable[Request]) -> None:
        if self.needs_text:
            raise SetupError(f"{self._url} refuses token ids, and a dump has its prompts as those.")
        samples: dict[str, Any] = {}
        for each in settings:
            samples = body_fields(each) | samples
        if "min_tokens" in samples:
            samples["min_tokens"] = 1  # a trial is short
        self._refused = uvloop.run(self._find_refused(samples))
        if self._refused:
            self.notes.append(f"The server refuses {', '.join(self._refused)}, so none is sent.")
        if "cache_salt" in self._refused:
            self.notes.append("With no cache_salt, a run can find an earlier one's prompts cached.")

    def encode(self, prompt: Prompt, max_tokens: int, settings: Request | None) -> bytes:
        own = {} if settings is None else body_fields(settings)
        own = {name: value for name, value in own.items() if name not in self._refused}
        return to_json(self._dialect.body(prompt, max_tokens, own))

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        async with self._open_session() as session:
            yield functools.partial(self._send, session)

    def _open_session(self) -> aiohttp.ClientSession:
        # No limit on connections, which would turn an open loop into a closed one. None is reused:
        # llama.cpp closes one after a stream without notice, which would fail the next request.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        return aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(self._unix_socket), **options)
            if self._unix_socket
            else aiohttp.TCPConnector(ssl=self._tls, **options),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),
        )

    async def _send(
        self, session: aiohttp.ClientSession, body: bytes, record: RequestRecord, clock: Clock
    ) -> None:
        try:
            async with session.post(self._url, data=body) as response:
                if (status := response.status) != 200:
                    message = f"HTTP {status}: {error_message(await response.read())}"
                    is_refusal = status < 500 or status == 503
                    raise RequestFailed("refused" if is_refusal else "failed", message, status)
                if response.content_type in ("application/json", "text/html"):
                    reply = error_message(await response.read())
                    raise RequestFailed("failed", f"The reply is not a stream of events: {reply}")
                reader = StreamReader(record)
                while data := await response.content.readany():
                    reader.feed(data, clock())
                reader.finish(clock())
        except (aiohttp.ClientError, OSError) as error:
            outcome = "cut_short" if record.token_times_s else "failed"
            raise RequestFailed(outcome, first_line(error)) from None

    async def _handshake(self, chat: bool, text: bool, extra_body: Mapping[str, Any]) -> Dialect:
        async def attempt(dialect: Dialect) -> None:
            prompt = _TRIAL_PROMPT.render(0, dialect.needs_text)
            await self._send(session, to_json(dialect.body(prompt, 2)), RequestRecord(0, 2), float)

        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S), self._open_session() as session:
                await self._learn_model(session)
                wanted = Dialect(chat, text, {"model": self.model, **extra_body})
                return await negotiate(wanted, attempt)
        except RequestFailed as refusal:
            problem = f"{self._url} does not serve a trial request ({refusal})."
            raise SetupError(f"{problem} {_HINTS.get(refusal.status or 0, '')}".strip()) from None
        except TimeoutError:
            raise self._no_answer() from None
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, ValueError) as error:
            raise SetupError(
                f"Cannot call {self._base} ({first_line(error)}). "
                "Give http://HOST:PORT or grpc://HOST:PORT."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise SetupError(
                f"No server answers at {self._base} ({first_line(error)}). "
                "Start one with `splitserve up`, or use --fleets."
            ) from None

    async def _find_refused(self, samples: dict[str, Any]) -> list[str]:
        prompt, refused = _TRIAL_PROMPT.render(0, as_text=False), []
        async with self._open_session() as session:
            for name, value in samples.items():
                body = to_json(self._dialect.body(prompt, 2, {name: value}))
                try:
                    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                        await self._send(session, body, RequestRecord(0, 2), float)
                except RequestFailed as refusal:
                    refused += [name] * (refusal.status in WORDING_STATUSES)
                except TimeoutError:
                    raise self._no_answer() from None
        return refused

    def _no_answer(self) -> SetupError:
        return SetupError(f"{self._base} gave no answer in {_HANDSHAKE_TIMEOUT_S} s.")

    async def _learn_model(self, session: aiohttp.ClientSession) -> None:
        async with session.get(f"{self._base}/models") as response:
            try:
                cards = {c["id"]: c for c in (await response.json(content_type=None))["data"]}
            except (ValueError, LookupError, TypeError):
                return  # not every server has the route
        if self.model is None and len(cards) > 1:
            self.notes.append(f"The server lists {len(cards)} models, and this is its first.")
        self.model = self.model or next(iter(cards), None)
        card = cards.get(self.model, {})
        meta = card["meta"] if isinstance(card.get("meta"), dict) else {}  # llama.cpp's
        length = card.get("max_model_len") or meta.get("n_ctx")
        self.context_length = length if isinstance(length, int) else None


def api_base(url: str) -> str:
    """Returns the routes' base URL. `url` may lack its scheme or its /v1, or name a route."""
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    base = url.removesuffix("/completions").removesuffix("/chat")
    has_path = "/" in base.partition("://")[2]
    return base if has_path or base != url else f"{base}/v1"
