"""The one model that a router serves, whichever version of its weights a worker has."""

import asyncio
from dataclasses import dataclass, field

from splitserve.v1.worker_pb2 import GetTokenizerRequest, WorkerInfo
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.adapters.catalog import Catalog
from ...core.config.settings import RouterSettings
from ...core.utils.errors import SetupError
from ..text.tokenizer import Tokenizer, read_chat_template

_TOKENIZER_TIMEOUT_S = 30
_MOST_VERDICTS = 1024
_DEFAULTS = {
    "default_sampling_config": "sampling defaults (generation_config.json)",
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
    """Its other checkpoints' names. Routers that start during a roll may take either as theirs."""

    @property
    def usual_input(self) -> str:
        """`speech`, `chat`, `text` or `tokens`."""
        if self.first_worker.model.media.HasField("speech"):
            return "speech"
        has_text = self.tokenizer.backend is not None
        return "chat" if self.tokenizer.has_chat_template else "text" if has_text else "tokens"


class ModelReader:
    """A request is tokenized, and given its defaults, before its worker is chosen.

    So all workers must agree on those, or some would be sent prompts that were made for others.
    """

    def __init__(self, settings: RouterSettings) -> None:
        self._chat_template = read_chat_template(settings.chat_template)
        self._parsers = settings.tool_parser, settings.reasoning_parser
        self._verdicts: dict[bytes | str, str | None] = {}

    async def read_tokenizer(self, info: WorkerInfo, stub: WorkerStub) -> Tokenizer:
        chunks: dict[str, list[bytes]] = {}
        async for chunk in stub.GetTokenizer(GetTokenizerRequest(), timeout=_TOKENIZER_TIMEOUT_S):
            chunks.setdefault(chunk.name, []).append(chunk.data)
        files = {name: b"".join(parts) for name, parts in chunks.items()}
        takes_images = info.model.media.WhichOneof("input") in ("tiling", "patching")
        return await asyncio.to_thread(
            Tokenizer, files, self._chat_template, takes_images, *self._parsers
        )

    async def find_mismatch(
        self, model: ServedModel, info: WorkerInfo, stub: WorkerStub
    ) -> str | None:
        """As a phrase. Files that were only saved anew make none."""
        ours, theirs = model.first_worker.model, info.model
        if set(ours.eos_token_ids) != set(theirs.eos_token_ids):
            return "different end tokens (eos_token_id)"
        for name, words in _DEFAULTS.items():
            if getattr(ours, name) != getattr(theirs, name):
                return f"different {words}"
        if info.tokenizer_digest == model.first_worker.tokenizer_digest:
            return None
        if (key := info.tokenizer_digest or info.id) not in self._verdicts:
            if len(self._verdicts) == _MOST_VERDICTS:
                self._verdicts.clear()
            try:
                other = await self.read_tokenizer(info, stub)
                self._verdicts[key] = await asyncio.to_thread(model.tokenizer.find_mismatch, other)
            except SetupError as error:
                self._verdicts[key] = f"different tokenizers ({str(error).removesuffix('.')})"
        return self._verdicts[key]
