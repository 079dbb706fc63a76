"""Ranks finding their rank 0, and checking that they were started alike."""

import contextlib
import hmac
import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.config.settings import WorkerSettings
from ..core.security.keys import Key, variable_of
from ..core.utils.errors import SetupError
from ..core.utils.network import split_address
from ..models.config.checkpoint import Checkpoint
from .connection import Message, RankConnection, prove

logger = logging.getLogger(__name__)

_PATIENCE_S = 600  # for ranks on other hosts, which may be started minutes apart
_REMINDER_S = 30
_GREETING_S = 10
_LONGEST_GREETING_BYTES = 1 << 16
_ALIKE = """
    tensor_parallel_size pipeline_parallel_size pp_partition moe_expert_parallel_size
    moe_tensor_parallel_size enable_attention_dp ranks_per_host dtype quantization deterministic
    max_batch_size max_num_tokens max_seq_len disable_overlap_scheduler cuda_graph_config
    kv_cache_config.tokens_per_block kv_cache_config.dtype kv_cache_config.max_attention_window
    kv_cache_config.sink_token_length cache_transceiver_config.backend enable_lora
    lora_config.max_loras lora_config.max_lora_rank speculative_config.decoding_type
""".split()  # noqa: SIM905


class Rendezvous(NamedTuple):
    listener: socket.socket
    check: Callable[[], None]
    """Raises if a rank that was started on this host has ended."""
    abandon: Callable[[str], None]
    """Ends the process with this error, from any thread."""


def terms_of(settings: WorkerSettings, kernels: str, checkpoint: Checkpoint) -> Message:
    """What all ranks must have in common. No two digest the same weight, hence the sample."""
    terms: Message = {"kernels": kernels, "checkpoint": checkpoint.sample()}
    for path in _ALIKE:
        value: Any = settings.model_dump(mode="json")
        for name in path.split("."):
            value = value[name]
        terms[path] = value
    return terms


def gather(
    listener: socket.socket, num_ranks: int, terms: Message, key: Key, check: Callable[[], None]
) -> list[RankConnection]:
    """Rank 0's side: a connection to each other rank. `check` raises if one cannot come."""
    connections: dict[int, RankConnection] = {}
    start = reminded = time.monotonic()
    listener.settimeout(0.2)
    while missing := [rank for rank in range(1, num_ranks) if rank not in connections]:
        check()
        if (now := time.monotonic()) - start > _PATIENCE_S:
            raise SetupError(f"Ranks {missing} did not join within {_PATIENCE_S} s.")
        if now - reminded > _REMINDER_S:
            logger.info("Waiting for ranks %s to join.", missing)
            reminded = now
        with contextlib.suppress(TimeoutError):
            connection = RankConnection(listener.accept()[0])
            if (rank := _greet(connection, missing, terms, key)) is not None:
                connections[rank] = connection
    return [connections[rank] for rank in sorted(connections)]


def _greet(connection: RankConnection, missing: list[int], terms: Message, key: Key) -> int | None:
    """A caller that does not belong is turned away, and the others wait on."""
    with contextlib.suppress(OSError):
        connection.socket.settimeout(_GREETING_S)
        connection.send(nonce=(nonce := secrets.token_hex(16)))
        hello = connection.receive(_LONGEST_GREETING_BYTES)
        if not (problem := _find_problem(hello, nonce, missing, terms, key)):
            connection.socket.settimeout(None)
            return hello["rank"]
        logger.warning("A rank was turned away: %s.", problem)
        connection.send(problem=problem)
    connection.close()
    return None


def _find_problem(hello: Message, nonce: str, missing: list[int], terms: Message, key: Key) -> str:
    proof, theirs = str(hello.get("proof")).encode(errors="replace"), hello.get("terms")
    if key and not any(hmac.compare_digest(proof, prove(k, nonce).encode()) for k in key.values):
        return f"it does not have rank 0's {variable_of('cluster')}"
    for name, value in terms.items():
        if (given := theirs.get(name) if isinstance(theirs, dict) else None) != value:
            return f"its {name} is {given!r:.100}, and rank 0's is {value!r}"
    if (rank := hello.get("rank")) not in missing:
        return f"it is rank {rank!r:.20}, and only ranks {missing} are missing"
    return ""


def join(leader: str, rank: int, terms: Message, key: Key) -> tuple[RankConnection, Message]:
    """Another rank's side. Returns once all have come, with what rank 0 then says."""
    connection = RankConnection(_connect(leader))
    try:
        nonce = str(connection.receive(_LONGEST_GREETING_BYTES).get("nonce"))
        connection.send(rank=rank, terms=terms, proof=prove(key.first or "", nonce))
        welcome = connection.receive()
    except OSError:
        raise SetupError(f"Rank 0 at {leader} went away before all ranks had joined.") from None
    if problem := welcome.get("problem"):
        raise SetupError(f"Rank {rank} was turned away: {problem}.")
    return connection, welcome


def _connect(leader: str) -> socket.socket:
    start = reminded = time.monotonic()
    while True:
        try:
            connection = socket.create_connection(split_address(leader), _GREETING_S)
        except OSError as error:
            cause = error.strerror or error
            if (now := time.monotonic()) - start > _PATIENCE_S:
                raise SetupError(f"Cannot reach rank 0 at {leader}: {cause}.") from None
            if now - reminded > _REMINDER_S:
                logger.info("Waiting for rank 0 at %s: %s.", leader, cause)
                reminded = now
            time.sleep(0.2)
        else:
            connection.settimeout(None)
            return connection
