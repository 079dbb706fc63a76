"""Reading a data URL, or fetching from a host that the operator has allowed."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from urllib.parse import unquote_to_bytes

from splitserve.v1.media_pb2 import Media

from ..config.limits import MAX_REQUEST_BYTES
from ..config.server import MediaConfig
from ..utils.errors import RequestError, invalid

RunInThread = Callable[[Callable[[], bytes]], Awaitable[bytes]]
"""Runs work on a thread."""

_LOW_DETAIL_EDGE = 512
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_SETTING = "media_config.allowed_hosts"


def image_at(url: str, detail: str | None) -> Media:
    """The `Media` for OpenAI's `image_url`."""
    return Media(url=url, longest_edge=_LOW_DETAIL_EDGE if detail == "low" else 0)


async def read_url(
    url: str, param: str, config: MediaConfig, max_bytes: int, run_in_thread: RunInThread
) -> bytes:
    if url[:5].lower() == "data:":
        return await run_in_thread(lambda: _decode(url, param))
    import aiohttp  # takes 0.1 s, and most servers never need it

    try:
        async with asyncio.timeout(config.fetch_timeout_s):
            return await _fetch(url, param, config, max_bytes)
    except TimeoutError:
        limit = f"media_config.fetch_timeout_s ({config.fetch_timeout_s:g})"
        raise invalid(param, f"could not be fetched within {limit}") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise invalid(param, f"could not be fetched: {type(error).__name__}") from None


def over_the_limit(param: str) -> RequestError:
    return invalid(param, f"takes the request's media over {MAX_REQUEST_BYTES >> 20} MiB")


def _decode(url: str, param: str) -> bytes:
    header, has_data, text = url.partition(",")
    try:
        data = unquote_to_bytes(text)
        if header.lower().endswith(";base64"):
            data = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError:
        has_data = False
    if not has_data:
        raise invalid(param, "is not a valid data URL, such as data:image/png;base64,iVBOR...")
    return data  # pyright: ignore[reportPossiblyUnboundVariable]


async def _fetch(given: str, param: str, config: MediaConfig, max_bytes: int) -> bytes:
    """The host is checked on the same URL object that is fetched, so no two parsers can differ."""
    import aiohttp
    from yarl import URL

    url, verb, allowed = URL(given), "is on", {host.lower() for host in config.allowed_hosts}
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        for _ in range(1 + _MAX_REDIRECTS):
            if url.scheme not in ("http", "https") or not url.host:
                raise invalid(
                    param, "must be a data URL, or lead to http or https. No file is read"
                )
            host = str(url.host_subcomponent)
            names = {f"{host}:{url.port}", *([host] if url.is_default_port() else [])}
            if not names & allowed:
                problem = f"{verb} {min(names)[:200]}, which is not in {_SETTING}"
                raise invalid(param, f"{problem}. Send a data URL")
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "location" in response.headers:
                    url, verb = url.join(URL(response.headers["location"])), "redirects to"
                    continue
                if response.status != 200:
                    raise invalid(param, f"could not be fetched: status {response.status}")
                data = bytearray()
                async for piece in response.content.iter_chunked(1 << 16):
                    data += piece
                    if max(len(data), response.content_length or 0) > max_bytes:
                        raise over_the_limit(param)
                return bytes(data)
    raise invalid(param, f"redirects more than {_MAX_REDIRECTS} times")
