"""A multipart form with one file, read within limits and kept in memory."""

from collections.abc import AsyncGenerator

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Scope

from ....core.config.limits import MAX_REQUEST_BYTES
from ....core.multimodal.extras import importing_extra
from ....core.utils.errors import RequestError, first_line, invalid
from .endpoint import CountBytes
from .reading import Upload, check_body_size

_MOST_FIELDS = 64


async def read_form(
    scope: Scope, upload: Upload, count_bytes: CountBytes, file_field: str
) -> tuple[dict[str, list[str]], bytes]:
    """The values of each other field, and the file."""
    with importing_extra():
        import python_multipart  # noqa: F401  # starlette would only assert that it is there

    async def pieces() -> AsyncGenerator[bytes]:
        size_bytes = 0
        async for piece in upload.pieces():
            check_body_size(size_bytes := size_bytes + len(piece), MAX_REQUEST_BYTES)
            count_bytes(len(piece))
            yield piece

    check_body_size(upload.stated_bytes, MAX_REQUEST_BYTES)
    headers = Headers(scope=scope)
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise _malformed("its content-type is another")
    parser = MultiPartParser(headers, pieces(), max_files=1, max_fields=_MOST_FIELDS)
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
