"""The one model that a router serves, whichever version of its weights a worker has."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from cachetools import LRUCache

from splitserve.v1.worker_pb2 import GetTokenizerRequest, WorkerInfo
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.adapters.store import Catalog
from ...core.config.settings import RouterSettings
from ...core.multimodal.grids import takes_images
from ...core.protocol.cache_state import find_mismatch
from ...core.utils.errors import SetupError
from ..text.tokenizer import Tokenizer, read_chat_template

logger = logging.getLogger(__name__)

_TOKENIZER_TIMEOUT_S = 30
_DEFAULTS = {
    "default_sampling_config": "sampling defaults (generation_config.json)",
    "suppressed_ids": "suppressed tokens (generation_config.json)",
    "default_pooling": "default poolings (modules.json)",
}


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    first_worker: WorkerInfo  # which every other must agree with
    created: int
    adapters: Catalog = field(default_factory=Catalog)
    aliases: set[str] = field(default_factory=set)
    """The names of its other checkpoints. In a rolling update, routers may differ in `name`."""

    @property
    def usual_input(self) -> str:
        """`speech`, `chat`, `text` or `tokens`."""
        if self.first_worker.model.media.HasField("speech"):
            return "speech"
        has_text = self.tokenizer.backend is not None
        return "chat" if self.tokenizer.has_chat_template else "text" if has_text else "tokens"


class ModelValidator:
    """Takes the model from the first worker, and checks each later worker against it.

    A request is tokenized and given its defaults before its worker is chosen, so all workers must
    agree on those.
    """

    def __init__(self, settings: RouterSettings, adapters: Catalog) -> None:
        self.model: ServedModel | None = None
        self._name, self._adapters = settings.served_model_name, adapters
        self._chat_template = read_chat_template(settings.chat_template)
        self._parsers = settings.tool_parser, settings.reasoning_parser
        self._verdicts = LRUCache[bytes | str, str | None](maxsize=1024)
        self._lock = asyncio.Lock()

    async def find_mismatch(
        self, info: WorkerInfo, address: str, stub: WorkerStub, may_roll: bool
    ) -> str | None:
        """Say why a worker cannot serve beside the first. If `may_roll`, its weights may differ."""
        async with self._lock:
            model = self.model = self.model or await self._read_model(info, stub)
            first = model.first_worker
            may_differ = may_roll or first.checkpoint_digest == info.checkpoint_digest
            mismatch = find_mismatch(
                first.cache_state, info.cache_state, allows_versions=may_differ
            ) or await self._find_text_mismatch(model, info, stub)
        pair = f"{first.id} ({first.model.name}) and {info.id} ({info.model.name}, at {address})"
        return mismatch and f"{pair} have {mismatch}"

    def note_checkpoint(self, info: WorkerInfo, others: Iterable[WorkerInfo]) -> None:
        known = {each.checkpoint_digest for each in others}
        if known and info.checkpoint_digest not in known:
            logger.warning(
                "%s has started on other weights than the rest, from %s. Until the roll is over, "
                "each request is answered by one version or the other.",
                *(info.id, info.model.name),
            )
        if self.model and self._name is None:
            self.model.aliases.add(info.model.name)

    async def _read_model(self, info: WorkerInfo, stub: WorkerStub) -> ServedModel:
        tokenizer = await self._read_tokenizer(info, stub)
        gc.freeze()  # a full collection over transformers' objects would stall every stream
        name = self._name or info.model.name
        return ServedModel(name, tokenizer, info, int(time.time()), self._adapters)

    async def _read_tokenizer(self, info: WorkerInfo, stub: WorkerStub) -> Tokenizer:
        chunks: dict[str, list[bytes]] = {}
        async for chunk in stub.GetTokenizer(GetTokenizerRequest(), timeout=_TOKENIZER_TIMEOUT_S):
            chunks.setdefault(chunk.name, []).append(chunk.data)
        files = {name: b"".join(parts) for name, parts in chunks.items()}
        return await asyncio.to_thread(
            Tokenizer, files, self._chat_template, takes_images(info.model.media), *self._parsers
        )

    async def _find_text_mismatch(
        self, model: ServedModel, info: WorkerInfo, stub: WorkerStub
    ) -> str | None:
        """Tokenizer files that differ only in how they were saved are no mismatch."""
        ours, theirs = model.first_worker.model, info.model
        if set(ours.eos_token_ids) != set(theirs.eos_token_ids):
            return "different end tokens (eos_token_id)"
        for name, words in _DEFAULTS.items():
            if getattr(ours, name) != getattr(theirs, name):
                return f"different {words}"
        if info.tokenizer_digest == model.first_worker.tokenizer_digest:
            return None
        if (key := info.tokenizer_digest or info.id) not in self._verdicts:
            try:
                other = await self._read_tokenizer(info, stub)
                self._verdicts[key] = await asyncio.to_thread(model.tokenizer.find_mismatch, other)
            except SetupError as error:
                self._verdicts[key] = f"different tokenizers ({str(error).removesuffix('.')})"
        return self._verdicts[key]
