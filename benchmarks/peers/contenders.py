"""The servers that take turns. Each starts when it is first needed."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.machine import memory_bytes
from splitserve.loadtest.fleet import start_fleet
from splitserve.loadtest.load.records import Run
from splitserve.loadtest.load.workload import Workload
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.models.config.checkpoint import Checkpoint

from . import llama_cpp_peer, openvino_peer, vllm_peer
from .environment import Launch
from .limits import ModelCosts
from .prose import Prose, workload_of

PEERS = {peer.ENVIRONMENT.name: peer for peer in (llama_cpp_peer, vllm_peer, openvino_peer)}
TEMPERATURE = 0.7

_FLEETS = {"default": "1P1D", "mixed": "1M"}
_PEER_CHUNK_SIZE = 512  # as ours is by default
_PEER_KV_TOKENS = 9216


@dataclass(frozen=True)
class Contender:
    name: str  # one of our fleets, a peer or a URL
    chunk_size: int | None = None  # the most tokens in a step
    quantization: str | None = None
    num_slots: int = 5  # llama.cpp's
    drafts: bool = True  # ours, by default
    is_gguf: bool = False  # ours serves llama.cpp's file of that quantization

    def __str__(self) -> str:
        chunks = f"chunks of {self.chunk_size}" if self.chunk_size else None
        return ", ".join(filter(None, (self.name, self.quantization, chunks)))

    @property
    def is_url(self) -> bool:
        return "://" in self.name


DEFAULT, MIXED, SMALL_CHUNKS = Contender("default"), Contender("mixed"), Contender("mixed", 32)
INT8, INT4 = (Contender("default", quantization=name) for name in ("int8", "int4"))
Q4_0 = Contender("llama.cpp", quantization="Q4_0")


@dataclass
class Server:
    target: HttpTarget  # which gives every token that is asked for
    natural: HttpTarget  # which lets the model end its answer
    pid: int | None
    start_s: float
    memory_bytes: int = 0  # after one request
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.pid:
                return [root := psutil.Process(self.pid), *root.children(recursive=True)]
        return []

    def send_signal(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Servers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.prose = checkpoint, Prose(checkpoint)
        costs = ModelCosts.of(checkpoint)
        self._kv_gib = math.ceil(_PEER_KV_TOKENS * costs.kv_bytes / 2**30)
        each_bytes = 1.5 * costs.weight_bytes + 16384 * costs.kv_bytes + 2e9
        free_bytes = min(memory_bytes(), psutil.virtual_memory().available)
        self.capacity = max(2, int(free_bytes / each_bytes))  # how many may be up at once
        self._running: dict[Contender, Server] = {}  # the last one ran last

    @contextlib.contextmanager
    def turn(self, contender: Contender) -> Iterator[Server]:
        """A peer is stopped between its turns, since some spin. Our fleets sleep by themselves."""
        if contender not in self._running and len(self._running) >= self.capacity:
            self.stop(next(each for each in self._running if each != DEFAULT))
        server = self._running.pop(contender, None) or self._start(contender)
        self._running[contender] = server
        if contender.name in PEERS:
            server.send_signal(signal.SIGCONT)
        try:
            settle(server)
            yield server
        finally:
            if contender.name in PEERS:
                server.send_signal(signal.SIGSTOP)

    def stop(self, *contenders: Contender) -> None:
        for contender in contenders:
            if contender in self._running:
                self._running.pop(contender).stack.close()

    def stop_all(self) -> None:
        self.stop(*self._running)

    def _start(self, contender: Contender) -> Server:
        with contextlib.ExitStack() as stack:
            server = self._launch(contender, stack)
            run_clients(server.target, workload_of([self.prose.question_on_passage(230)], 16))
            server.memory_bytes = sum(each.memory_full_info().pss for each in server.processes())
            # The first batch and the first full chunk may compile, or allocate.
            chunk = self.prose.passage(max(16, contender.chunk_size or _PEER_CHUNK_SIZE))
            batch = workload_of([chunk, self.prose.question(), self.prose.question()], 4)
            run_clients(server.target, batch, len(batch))
            server.stack = stack.pop_all()
        return server

    def _launch(self, contender: Contender, stack: contextlib.ExitStack) -> Server:
        url, pid, socket, start_s = contender.name, None, None, time.perf_counter()
        if contender.name in PEERS:
            serving = self._peer_launched_before(contender)
            start_s = time.perf_counter()
            url, (pid, socket) = "http://localhost", stack.enter_context(serving)
        elif not contender.is_url:
            own = {"max_num_tokens": contender.chunk_size, "quantization": contender.quantization}
            model = self.checkpoint.folder
            if contender.is_gguf:
                model = llama_cpp_peer.prepare(self.checkpoint, own.pop("quantization"))
            sets = ["device=cpu", *(f"{key}={value}" for key, value in own.items() if value)]
            sets += [] if contender.drafts else ["speculative_config=null"]
            starting = start_fleet(_FLEETS[contender.name], model, sets)
            fleet = stack.enter_context(starting)
            url, pid = fleet.url, fleet.pid
        took_s = time.perf_counter() - start_s
        bodies = ({"temperature": TEMPERATURE, "ignore_eos": each} for each in (True, False))
        target, natural = (HttpTarget(url, extra_body=b, unix_socket=socket) for b in bodies)
        return Server(target, natural, pid, took_s)

    def _peer_launched_before(
        self, contender: Contender
    ) -> contextlib.AbstractContextManager[tuple[int, Path]]:
        """Installs and converts what is missing. A first launch compiles, so it is not timed."""
        peer, chunk_size = PEERS[contender.name], contender.chunk_size or _PEER_CHUNK_SIZE
        sizes = (chunk_size, _PEER_KV_TOKENS, self._kv_gib, contender.num_slots)
        launch = Launch(self.checkpoint, *sizes, contender.quantization)

        def launch_once() -> None:
            with peer.serve(launch):
                pass

        model = peer.ENVIRONMENT.model_path(self.checkpoint)
        peer.ENVIRONMENT.once(f"first-launch-{model.name}", launch_once)
        return peer.serve(launch)


def run_clients(
    target: HttpTarget, workload: Workload, num_clients: int = 1, may_end_early: bool = False
) -> Run:
    """A closed loop, in which anything but a full answer is an error."""
    run = run_closed_loop(target, workload, num_clients)
    for record in run.records:
        is_short = record.num_output_tokens != record.max_tokens and not may_end_early
        if is_short or not record.is_completed:
            cause = record.error or f"it gave {record.num_output_tokens}"
            raise SetupError(f"A request for {record.max_tokens} tokens failed: {cause}")
        if record.perf_metrics.get("transport") == "recompute":
            raise SetupError("A pull failed, so the generation server computed the prompt again.")
    return run


def settle(server: Server) -> None:
    """Afterwards, its weights are in memory, and requests that were given up on have left."""
    run_clients(server.target, workload_of([[100]], 2))
