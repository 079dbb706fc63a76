"""Recording requests for `splitserve bench` to replay. docs/observability.md has the format."""

import asyncio
import contextlib
import hmac
import json
import logging
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.json_format import MessageToDict

from splitserve.v1.inference_pb2 import Request

from ..tenancy.tenants import salt_of
from ..utils.errors import first_line
from ..utils.messages import fields_of
from .records import RequestRecord

logger = logging.getLogger(__name__)

VERSION_KEY, VERSION = "splitserve_dump", 1
MAX_QUEUED_BYTES = 32 << 20

# An allow-list, so that a new secret field of `Request` is never dumped by accident.
_SETTINGS = frozenset(
    """
    max_tokens sampling_config best_of end_id ignore_eos stop stop_words bad_words logit_bias
    guided_decoding_params logits_post_processor_name priority
    """.split()  # noqa: SIM905
)
_QUEUE_ENTRY_BYTES = 2048  # besides its request
_CLOSING_S = 5
_SCOPE_KEY = secrets.token_bytes(32)  # never written, so no guess at a salt can be checked


class Dump:
    """The dump files of one server since dumping began. Only its own thread touches the disk."""

    def __init__(self, folder: Path, server: str, requests_per_file: int, max_bytes: int) -> None:
        self.folder = folder
        self.requests_per_file = requests_per_file
        self.num_written = 0
        self.num_dropped = 0
        self.problem = ""
        """Why dumping has stopped, if it has."""
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._prefix = f"{server}-{started}-{secrets.token_hex(4)}"
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "dump")
        self._file: BinaryIO | None = None
        self._num_files = self._num_in_file = self._written_bytes = 0
        self._given_bytes = self._taken_bytes = 0  # each is changed by one thread

    def add(self, record: RequestRecord) -> None:
        if self.problem:
            return
        request = record.request.SerializeToString()
        size_bytes, queued_bytes = len(request), self._given_bytes - self._taken_bytes
        if queued_bytes and queued_bytes + size_bytes > MAX_QUEUED_BYTES:
            self.num_dropped += 1
            return
        self._given_bytes += size_bytes + _QUEUE_ENTRY_BYTES
        facts = {
            VERSION_KEY: VERSION,
            "request_id": str(record.request_id),
            "arrival_time": record.metrics.arrival_time,
            "outcome": record.outcome,
            "output_tokens": record.num_output_tokens,
        }
        self._thread.submit(self._take, facts, request)

    async def close(self) -> None:
        """Wait until all is written, or until `_CLOSING_S` has passed on a slow disk."""
        closed = asyncio.wrap_future(self._thread.submit(self._close_file))
        self._thread.shutdown(wait=False)
        await asyncio.wait([closed], timeout=_CLOSING_S)

    def _take(self, facts: dict[str, Any], request: bytes) -> None:
        try:
            if not self.problem:
                self._write(json.dumps(facts | _describe(request), separators=(",", ":")) + "\n")
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else first_line(error)
            self._disable(f"it cannot be written: {cause}")
        finally:
            self._taken_bytes += len(request) + _QUEUE_ENTRY_BYTES

    def _write(self, line: str) -> None:
        if self._written_bytes + len(line) > self._max_bytes:
            self._disable(f"it has reached dump_requests_max_bytes ({self._max_bytes})")
            return
        if self._file is None or self._num_in_file >= self.requests_per_file:
            self._close_file()
            self._num_files, self._num_in_file = self._num_files + 1, 0
            path = self.folder / f"{self._prefix}-{self._num_files:06}.jsonl"
            self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        self._file.write(line.encode())
        self._file.flush()
        self._written_bytes += len(line)
        self._num_in_file += 1
        self.num_written += 1

    def _disable(self, problem: str) -> None:
        self._close_file()
        logger.warning("The dump in %s is off, because %s.", self.folder, problem)
        self.problem = problem

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # a write that has failed is tried again here
                file.close()


def _describe(data: bytes) -> dict[str, Any]:
    request = Request.FromString(data)
    settings = Request(**fields_of(request, _SETTINGS))
    salt = salt_of(request).encode()
    return {
        "cache_scope": hmac.digest(_SCOPE_KEY, salt, "sha256")[:8].hex() if salt else None,
        "settings": MessageToDict(settings, preserving_proto_field_name=True),
        "input_token_ids": request.input_token_ids[:],
    }
