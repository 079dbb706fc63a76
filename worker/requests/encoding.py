"""Runs a worker's multimodal encoder on a thread of its own, and caches the embeddings."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import Media

from ...core.multimodal.transfer import media_needed
from ...core.tenancy.shared_threads import SharedThreads
from ...core.tenancy.tenant_cache import TenantCache
from ...core.tenancy.tenants import Tenant, salt_of, tenant_of
from ...core.utils.errors import SetupError, failed_precondition, invalid
from ...core.utils.tensors import from_tensor
from ...engine.types.multimodal import MultimodalInput

if TYPE_CHECKING:
    from ...models.encoders.encoder import Encoder

Rows = NDArray[np.float32]
FetchMedia = Callable[[int], Awaitable[Media]]
"""Gets one of a request's media from its router, by its index."""

_Key = tuple[str, bytes]  # a salt and a hash


class Encoding:
    def __init__(self, encoder: "Encoder", capacity_bytes: int, tokenizer_file: Path) -> None:
        self.num_encoded = 0
        self.busy: Callable[[], AbstractContextManager[object]] = nullcontext
        """Around its arithmetic, so that the worker's cores are not lent meanwhile."""
        self._encoder = encoder
        self._tokenizer_file = tokenizer_file
        # An encoder runs one input at a time, and memory is set aside for only one.
        self._thread = SharedThreads(1, "encoding", has_spare=False)
        self._cache = TenantCache[Rows](capacity_bytes)

    async def fill(
        self, media: MultimodalInput, index: int, request: Request, fetch: FetchMedia | None = None
    ) -> None:
        """Add one embedding to `media`. Without `fetch`, the request itself has the input."""
        key = salt_of(request), request.multimodal_input.multimodal_hashes[index]
        if (rows := self._cache.get(tenant := tenant_of(request), key)) is None:
            if not (fetch or request.media):
                raise media_needed()
            given = await fetch(index) if fetch else request.media[index]
            if given.HasField("embedding"):
                self._store(tenant, key, rows := from_tensor(given.embedding))
            else:
                rows = await self._thread.run(tenant, lambda: self._encode(tenant, key, given))
        if len(rows) != (num_slots := len(media.places[index])):
            problem = f"has {num_slots} placeholders for an embedding of {len(rows)} rows"
            raise invalid("multimodal_input", problem)
        media.rows[index] = rows

    def flush(self) -> None:
        self._cache.clear()

    def tokenize(self, text: str) -> list[int]:
        """For the separators between an image's tiles, if no router has inserted them."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        if not self._tokenizer_file.is_file():
            raise invalid("media", "cannot be used, because the model has no tokenizer.json")
        return tokenizers.Tokenizer.from_file(str(self._tokenizer_file))

    def _encode(self, tenant: Tenant, key: _Key, media: Media) -> Rows:
        if (rows := self._cache.get(tenant, key)) is None:  # it may have been queued twice
            try:
                with self.busy():
                    self._store(tenant, key, rows := self._encoder.encode(media))
            except SetupError as error:
                raise failed_precondition(str(error)) from None
            self.num_encoded += 1
        return rows

    def _store(self, tenant: Tenant, key: _Key, rows: Rows) -> None:
        self._cache.put(tenant, key, rows, max(1, rows.nbytes))
