"""Reading a request's body or multipart form within its limits, or refusing it unread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ....core.config.limits import MAX_BODY_BYTES, MAX_REQUEST_BYTES
from ....core.utils.errors import RequestError, first_line, importing_media_extra, invalid
from .errors import error_response
from .writing import wait_for_turn

CountBytes = Callable[[int], None]

_SILENCE_S = 30
_LINGER_S = 2
_BLOCK_BYTES = 64 << 10
_LARGE_BYTES = 256 << 10
_MAX_FIELDS = 64


class Upload:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.stated_bytes = int(dict(scope["headers"]).get(b"content-length", 0))
        self._scope = scope
        self._receive = receive
        self._has_more = True
        self._size_bytes = 0

    async def read(self, count_bytes: CountBytes) -> bytes:
        """Collects the body in blocks, since a buffer that keeps growing fragments the heap."""
        blocks, last = list[bytes](), bytearray()
        check_body_size(self.stated_bytes)
        try:
            async for chunk in self.counted(count_bytes, MAX_BODY_BYTES):
                if len(last) + len(chunk) < _BLOCK_BYTES:
                    last += chunk
                else:
                    blocks += [bytes(last), chunk]
                    last.clear()
            return b"".join([*blocks, last])
        finally:
            blocks.clear()  # an error's traceback would keep them

    async def counted(self, count_bytes: CountBytes, max_bytes: int) -> AsyncGenerator[bytes]:
        async for chunk in self.pieces():
            check_body_size(self._size_bytes, max_bytes)
            count_bytes(len(chunk))
            yield chunk

    async def pieces(self) -> AsyncIterator[bytes]:
        while self._has_more:
            try:
                async with asyncio.timeout(_SILENCE_S):
                    chunk = await self._next_chunk()
            except TimeoutError:
                message = f"No more of the body came for {_SILENCE_S} s."
                raise RequestError(StatusCode.DEADLINE_EXCEEDED, message) from None
            yield chunk

    async def refuse(self, error: RequestError, send: Send) -> None:
        """Send the error, then drain the body briefly: an early close would reset the reply."""
        reply = error_response(error, self._scope)
        start = {"status": reply.status_code, "headers": reply.raw_headers}
        await send({"type": "http.response.start"} | start)
        await send({"type": "http.response.body", "body": reply.body, "more_body": True})
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_LINGER_S):
                while self._has_more:
                    await self._next_chunk()
        await send({"type": "http.response.body"})

    async def _next_chunk(self) -> bytes:
        if self._size_bytes > _LARGE_BYTES:  # the server reads on only once it is asked to
            await wait_for_turn()
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._size_bytes += len(chunk := message.get("body", b""))
        return chunk


def check_body_size(size_bytes: int, max_bytes: int = MAX_BODY_BYTES) -> None:
    if size_bytes > max_bytes:
        message = f"The body is over the limit of {max_bytes >> 20} MiB."
        raise RequestError(StatusCode.OUT_OF_RANGE, message)


async def read_form(
    scope: Scope, upload: Upload, count_bytes: CountBytes, file_field: str
) -> tuple[dict[str, list[str]], bytes]:
    """Returns the values of the other fields, and the file, which stays in memory."""
    with importing_media_extra():
        import python_multipart  # noqa: F401  # starlette would only assert that it is there

    check_body_size(upload.stated_bytes, MAX_REQUEST_BYTES)
    headers = Headers(scope=scope)
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise _malformed("its content-type is another")
    pieces = upload.counted(count_bytes, MAX_REQUEST_BYTES)
    parser = MultiPartParser(headers, pieces, max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = MAX_REQUEST_BYTES  # so that nothing is written to disk
    try:
        form = await parser.parse()
    except (MultiPartException, LookupError, ValueError) as error:
        raise _malformed(getattr(error, "message", None) or first_line(error)) from None
    try:
        if isinstance(file := form.get(file_field), str | None):
            raise invalid(file_field, "is required, as a file with a name")
        names = form.keys() - {file_field}
        return {name: list(map(str, form.getlist(name))) for name in names}, await file.read()
    finally:
        await form.close()


def _malformed(cause: str) -> RequestError:
    message = f"The body must be multipart/form-data, but {cause[:200].rstrip('.')}."
    return RequestError(StatusCode.INVALID_ARGUMENT, message)
