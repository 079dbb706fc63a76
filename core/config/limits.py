"""How large a request may be. docs/generation.md states these."""

from dataclasses import dataclass

from splitserve.v1.adapters_pb2 import LoraTarget
from splitserve.v1.media_pb2 import MediaInfo
from splitserve.v1.worker_pb2 import WorkerInfo

from .settings import Role

MAX_SEQUENCES = 128  # `num_return_sequences` and `best_of`
MAX_PROMPTS = 2048  # in a list, counting each once for each of its sequences
MAX_TOP_LOG_PROBS = 20
MAX_NAMED_TOKENS = 128
MAX_WORDS = 256  # stop words, and bad words
MAX_WORD_TOKENS = 64
MAX_STOP_STRINGS = 64
MAX_STRING_LENGTH = 1024  # of a stop string, a bad word, a label, a salt or a session's id
MAX_NGRAM_SIZE = 64
MAX_BIAS = 100
MAX_GRAMMAR_BYTES = 256 << 10
MAX_BODY_BYTES = 16 << 20
MAX_VALUES = 1 << 21  # in a body or message, since parsing stalls every stream
MAX_PARTS = 1 << 17  # strings and messages among those, which parse more slowly
MAX_REQUEST_BYTES = 32 << 20
MAX_LIST_BYTES = 64 << 20  # of a list's requests, each with a copy of the fields that they share
MAX_MESSAGE_BYTES = 64 << 20  # of gRPC
MAX_REPLY_BYTES = 256 << 20  # for a whole list, as `cost.estimate_cost` counts
SMALL_REPLY_BYTES = 256 << 10  # a reply this small is admitted even over budget
MAX_BACKLOG_BYTES = 4 << 20  # how far a stream's reader may fall behind
MIN_BACKLOG_BYTES = 1 << 20  # the same, when the reply budget is running out
MAX_TOKENIZED = 1 << 22  # characters
MAX_DETOKENIZED = 1 << 18
MAX_MESSAGES = 10_000
MAX_RETENTION_RANGES = 64
MAX_RETENTION_PRIORITY = 100
MAX_ADAPTER_NAMES = 1024
MAX_ADAPTER_NAME_LENGTH = 256
MAX_SESSION_BYTES = 2 << 20
SESSION_CONTEXTS = 4  # a session may hold this many whole contexts, if that is more
MAX_CACHE_WATCHES = 64  # on a router, where each has a connection to every worker


@dataclass(frozen=True)
class Limits:
    """The limits that depend on the model and the workers."""

    vocab_size: int
    hidden_size: int
    eos_token_ids: frozenset[int]
    max_prompt_len: int
    max_seq_len: int
    max_beam_width: int
    processor_names: frozenset[str]
    max_lora_rank: int = 0
    lora_targets: tuple[LoraTarget, ...] = ()
    takes_embeddings: bool = False
    media: MediaInfo | None = None
    lacks_head: bool = False
    why_no_images: str = ""

    @property
    def encoder_width(self) -> int:
        """Of a row of the encoder's output."""
        return self.hidden_size * (1 + (self.media.num_deepstack if self.media else 0))


def limits_of(*workers: tuple[WorkerInfo, Role]) -> Limits:
    """The limits that all of these workers can meet, each in its role.

    A context server needs no room for the output, and a generation server pulls the prompt. An
    encoder server needs no KV pool.
    """
    models = [info.model for info, _ in workers]
    decode_lens = [w.max_decode_len for w, role in workers if role in ("generation", "mixed")]
    seq_lens = [model.max_seq_len for model in models] + decode_lens
    prompt_lens = [w.max_prompt_len for w, role in workers if role in ("context", "mixed")]
    names = [frozenset(model.logits_post_processor_names) for model in models]
    return Limits(
        vocab_size=models[0].vocab_size,
        hidden_size=models[0].hidden_size,
        eos_token_ids=frozenset(models[0].eos_token_ids),
        max_prompt_len=min(prompt_lens or seq_lens),
        max_seq_len=min(seq_lens),
        max_beam_width=min(model.max_beam_width for model in models),
        processor_names=frozenset.intersection(*names),
        max_lora_rank=min(model.adapter_limits.max_lora_rank for model in models),
        lora_targets=tuple(models[0].adapter_limits.lora_targets),
        takes_embeddings=models[0].adapter_limits.takes_embeddings,
        media=models[0].media if models[0].HasField("media") else None,
        lacks_head=models[0].lacks_head,
        why_no_images=models[0].why_no_images,
    )
