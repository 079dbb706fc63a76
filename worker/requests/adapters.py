"""A worker's adapters: read from folders, or given by routers, and added to requests."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from splitserve.v1.adapters_pb2 import AdapterEntry, AdapterLimits, AdapterPiece
from splitserve.v1.worker_pb2 import LoadedAdapter, WorkerInfo

from ...core.adapters.adapter import Adapter, check_adapter, join_pieces, make_adapter, not_found
from ...core.adapters.embeddings import Embeddings
from ...core.adapters.store import AdapterStore, unknown_adapter
from ...core.config.limits import limits_of
from ...core.config.settings import WorkerSettings
from ...core.utils.errors import RequestError, SetupError, invalid, unavailable
from ...core.utils.tensors import from_tensor
from ...engine.types.request import EngineRequest
from ...models.config.checkpoint import Checkpoint, find_checkpoint
from ...models.config.hub import Repo
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ...models.loader.peft import read_adapter
from ...models.weights.lora import lora_targets, vocabulary_targets

logger = logging.getLogger(__name__)

AskRouter = Callable[[bytes], None]
"""Requests the adapter with this digest from a router."""


def describe_limits(model: Model, settings: WorkerSettings) -> AdapterLimits:
    if not isinstance(model, Decoder) or model.config.cross:
        return AdapterLimits()
    in_layers = [target for each in lora_targets(model.config).values() for target in each]
    return AdapterLimits(
        max_lora_rank=settings.lora_config.max_lora_rank * settings.enable_lora,
        lora_targets=[*in_layers, *vocabulary_targets(model.config).values()],
        takes_embeddings=not model.config.per_layer_size,  # which come from token ids
    )


class WorkerAdapters:
    def __init__(
        self, info: WorkerInfo, checkpoint: Checkpoint, model: Model, settings: WorkerSettings
    ) -> None:
        """Loads the adapters of `lora_dir`, and keeps `info` up to date."""
        self.store = AdapterStore(settings.lora_config, self._announce)
        self.on_change: Callable[[], None] = lambda: None
        self._info = info
        self._checkpoint = checkpoint
        self._decoder_config = model.config if isinstance(model, Decoder) else None
        self._config = settings.lora_config
        self._limits = limits_of((info, "mixed"))
        self._timeout_ms = settings.cache_transceiver_config.kv_transfer_timeout_ms
        self._paths: dict[bytes, str] = {}  # by digest
        self._reading = asyncio.Lock()
        self._waiters: dict[asyncio.Future[Adapter], tuple[bytes, AskRouter]] = {}
        for given in self._config.lora_dir:
            self._load_at_start(given)

    async def load(self, name: str, path: str, version: int) -> AdapterEntry:
        self.store.catalog.check_new_name(name, self._info.model.name)
        if not path:
            raise invalid("lora_path", "is required")
        async with self._reading:
            adapter, entry = await asyncio.to_thread(self._read, path)
        entry.name, entry.version = name, version or self.store.catalog.next_version(name)
        self._add(adapter, entry, path)
        return entry

    def unload(self, name: str, version: int) -> AdapterEntry:
        """A version comes from a router, and then the name need not be known here."""
        catalog = self.store.catalog
        if not name or not (version or catalog.find(name)):
            raise unknown_adapter(name, catalog)
        self.store.update(
            entry := AdapterEntry(name=name, version=version or catalog.next_version(name))
        )
        return entry

    async def restore(self, loaded: LoadedAdapter, must_read: bool) -> None:
        """Register one of the fleet's adapters. Without `must_read`, it is read on first use."""
        entry = loaded.entry
        if must_read:
            try:
                async with self._reading:
                    await self._cache_from(loaded.path, entry.digest)
            except RequestError as error:
                cause = error.message.removeprefix("lora_path is refused. ").removesuffix(".")
                problem = f"The adapter {entry.name!r} cannot be read again: {cause}."
                hint = "Put its folder back, load it anew, or unload it."
                raise RequestError(error.status, f"{problem} {hint}") from None
        self.store.update(entry)
        if entry.digest:
            self._paths[entry.digest] = loaded.path

    def add_if_cached(self, entry: AdapterEntry, request: EngineRequest) -> EngineRequest | None:
        self.store.update(entry)
        adapter = self.store.get(entry.digest)
        return adapter and self._with_adapter(request, entry, adapter)

    async def add_to(
        self, entry: AdapterEntry, ask: AskRouter | None, request: EngineRequest
    ) -> EngineRequest:
        return self._with_adapter(request, entry, await self.find(entry.digest, ask))

    async def find(self, digest: bytes, ask: AskRouter | None = None) -> Adapter:
        """Look in the cache, then in the adapter's folder, and then ask a router."""
        if digest in self._paths and self.store.get(digest) is None:
            await self._read_again(digest)
        if (adapter := self.store.get(digest)) is not None:
            return adapter
        if ask is None:
            raise not_found("lora_config names an adapter that is no longer cached. Send it again.")
        if (digest, ask) not in self._waiters.values():
            ask(digest)
        self._waiters[waiter := asyncio.Future()] = digest, ask
        try:
            return await asyncio.wait_for(waiter, self._timeout_ms / 1000)
        except TimeoutError:
            limit = f"kv_transfer_timeout_ms ({self._timeout_ms})"
            raise unavailable(f"The adapter did not reach its worker within {limit}.") from None
        finally:
            del self._waiters[waiter]

    async def receive(self, pieces: AsyncIterator[AdapterPiece]) -> None:
        """Take in an adapter that was requested from a router."""
        first = await anext(pieces, AdapterPiece())
        try:
            if first.problem:
                raise not_found(first.problem)
            data = await join_pieces(pieces, self.store.max_bytes, first.data)
            outcome = self.store.put(await asyncio.to_thread(self._check, first.digest, data))
        except RequestError as error:
            outcome = error
        for waiter, (digest, _) in self._waiters.items():
            if digest == first.digest and not waiter.done():
                if isinstance(outcome, Adapter):
                    waiter.set_result(outcome)
                else:
                    waiter.set_exception(outcome)

    def _with_adapter(
        self, request: EngineRequest, entry: AdapterEntry, adapter: Adapter
    ) -> EngineRequest:
        if not entry.num_virtual_tokens:
            return replace(request, adapter=request.adapter._replace(lora=adapter))
        rows = from_tensor(adapter.weights().prompt_embeddings)
        table = Embeddings(self._limits.vocab_size, rows)
        return replace(request, adapter=request.adapter._replace(embeddings=table))

    def _check(self, digest: bytes, data: bytes) -> Adapter:
        if (adapter := Adapter(data)).digest != digest:
            raise unavailable("The adapter was cut short on its way to a worker.")
        check_adapter(adapter, self._limits)
        return adapter

    def _load_at_start(self, given: str) -> None:
        """Its version is its files' mtime, so that a restart undoes no later load or unload."""
        name, has_name, path = given.partition("=")
        if not has_name:
            path = given
            name = Path(given).absolute().name if Path(given).expanduser().is_dir() else given
        try:
            self.store.catalog.check_new_name(name, self._info.model.name)
            if self.store.catalog.find(name) is not None:
                raise SetupError(f"lora_config.lora_dir has two named {name!r}. Write NAME=PATH.")
            adapter, entry = self._read(path)
        except RequestError as error:
            raise SetupError(f"lora_config.lora_dir: {error.message.rstrip('.')}.") from None
        entry.name = name
        self._add(adapter, entry, path)

    def _read(self, path: str, is_served: bool = False) -> tuple[Adapter, AdapterEntry]:
        if self._decoder_config is None:
            raise invalid("lora_path", "cannot be used, because the model has no native family")
        if self._decoder_config.cross:
            raise invalid("lora_path", "cannot be used, because the model is an encoder-decoder")
        try:
            saved = read_adapter(path, self._bases(), self._decoder_config, self._config, is_served)
        except SetupError as error:
            raise invalid("lora_path", f"is refused. {error}") from None
        adapter = make_adapter("lora_path", saved.weights, self._limits)
        length = next(iter(saved.weights.prompt_embeddings.shape), 0)
        entry = AdapterEntry(
            digest=adapter.digest, version=saved.changed_ns, num_virtual_tokens=length
        )
        return adapter, entry

    def _bases(self) -> list[Checkpoint]:
        """The checkpoint of the fleet's last update, if any, and the one that it started on."""
        if model_path := self._info.weights_version.model_path:
            with contextlib.suppress(SetupError):
                repo = Repo(model_path, download_dir=self._checkpoint.download_dir)
                return [find_checkpoint(repo, may_download=False), self._checkpoint]
        return [self._checkpoint]

    async def _read_again(self, digest: bytes) -> None:
        async with self._reading:
            if self.store.get(digest) is None and (path := self._paths.get(digest)):
                try:
                    await self._cache_from(path, digest)
                except RequestError:
                    logger.warning("%s is not the adapter that was loaded from it any more.", path)
                    self._paths.pop(digest, None)

    async def _cache_from(self, path: str, digest: bytes) -> None:
        adapter, _ = await asyncio.to_thread(self._read, path, True)
        if adapter.digest != digest:
            raise not_found(f"{path} has other weights by now.")
        self.store.put(adapter)

    def _add(self, adapter: Adapter, entry: AdapterEntry, path: str) -> None:
        self.store.update(entry)
        self.store.put(adapter)
        named = self.store.catalog.named_digests()
        paths = self._paths | {adapter.digest: path}
        self._paths = {digest: each for digest, each in paths.items() if digest in named}
        logger.info(
            "The adapter %r is %s, with digest %s.", entry.name, path, adapter.digest.hex()[:12]
        )

    def _announce(self) -> None:
        del self._info.adapter_entries[:]
        self._info.adapter_entries.extend(self.store.catalog)
        self._info.adapter_digests[:] = self.store.digests()
        self.on_change()
