"""The rendezvous: ranks connect to rank 0, which checks that they have the same settings."""

import contextlib
import functools
import hmac
import logging
import operator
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

_JOIN_TIMEOUT_S = 600  # for ranks on other hosts, which may be started minutes apart
_LOG_INTERVAL_S = 30
_HANDSHAKE_TIMEOUT_S = 10
_MAX_HANDSHAKE_BYTES = 1 << 16
_SHARED_SETTINGS = """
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


def shared_config(settings: WorkerSettings, kernels: str, checkpoint: Checkpoint) -> Message:
    """What all ranks must have in common. They load different shards, so weights are sampled."""
    config: Message = {"kernels": kernels, "checkpoint": checkpoint.sample()}
    values: Any = settings.model_dump(mode="json")
    for path in _SHARED_SETTINGS:
        config[path] = functools.reduce(operator.getitem, path.split("."), values)
    return config


def gather(
    listener: socket.socket, num_ranks: int, config: Message, key: Key, check: Callable[[], None]
) -> list[RankConnection]:
    """Rank 0's side: a connection to each other rank. `check` raises if one cannot join."""
    connections: dict[int, RankConnection] = {}
    start = logged = time.monotonic()
    listener.settimeout(0.2)
    while missing := [rank for rank in range(1, num_ranks) if rank not in connections]:
        check()
        if (now := time.monotonic()) - start > _JOIN_TIMEOUT_S:
            raise SetupError(f"Ranks {missing} did not join within {_JOIN_TIMEOUT_S} s.")
        if now - logged > _LOG_INTERVAL_S:
            logger.info("Waiting for ranks %s to join.", missing)
            logged = now
        with contextlib.suppress(TimeoutError):
            connection = RankConnection(listener.accept()[0])
            if (rank := _handshake(connection, missing, config, key)) is not None:
                connections[rank] = connection
    return [connections[rank] for rank in sorted(connections)]


def _handshake(
    connection: RankConnection, missing: list[int], config: Message, key: Key
) -> int | None:
    """Returns the rank. A caller that does not belong is refused, and the wait goes on."""
    with contextlib.suppress(OSError):
        connection.socket.settimeout(_HANDSHAKE_TIMEOUT_S)
        connection.send(nonce=(nonce := secrets.token_hex(16)))
        hello = connection.receive(_MAX_HANDSHAKE_BYTES)
        if not (problem := _find_problem(hello, nonce, missing, config, key)):
            connection.socket.settimeout(None)
            return hello["rank"]
        logger.warning("A rank was turned away: %s.", problem)
        connection.send(problem=problem)
    connection.close()
    return None


def _find_problem(hello: Message, nonce: str, missing: list[int], config: Message, key: Key) -> str:
    proof, theirs = str(hello.get("proof")).encode(errors="replace"), hello.get("config")
    if key and not any(hmac.compare_digest(proof, prove(k, nonce).encode()) for k in key.values):
        return f"it does not have rank 0's {variable_of('cluster')}"
    for name, value in config.items():
        if (given := theirs.get(name) if isinstance(theirs, dict) else None) != value:
            return f"its {name} is {given!r:.100}, and rank 0's is {value!r}"
    if (rank := hello.get("rank")) not in missing:
        return f"it is rank {rank!r:.20}, and only ranks {missing} are missing"
    return ""


def join(leader: str, rank: int, config: Message, key: Key) -> tuple[RankConnection, Message]:
    """Another rank's side. Returns once all have joined, with rank 0's first message."""
    connection = RankConnection(_connect(leader))
    try:
        nonce = str(connection.receive(_MAX_HANDSHAKE_BYTES).get("nonce"))
        connection.send(rank=rank, config=config, proof=prove(key.first or "", nonce))
        welcome = connection.receive()
    except OSError:
        raise SetupError(f"Rank 0 at {leader} went away before all ranks had joined.") from None
    if problem := welcome.get("problem"):
        raise SetupError(f"Rank {rank} was turned away: {problem}.")
    return connection, welcome


def _connect(leader: str) -> socket.socket:
    start = logged = time.monotonic()
    while True:
        try:
            connection = socket.create_connection(split_address(leader), _HANDSHAKE_TIMEOUT_S)
        except OSError as error:
            cause = error.strerror or error
            if (now := time.monotonic()) - start > _JOIN_TIMEOUT_S:
                raise SetupError(f"Cannot reach rank 0 at {leader}: {cause}.") from None
            if now - logged > _LOG_INTERVAL_S:
                logger.info("Waiting for rank 0 at %s: %s.", leader, cause)
                logged = now
            time.sleep(0.2)
        else:
            connection.settimeout(None)
            return connection
