"""`splitserve context`, `generation` and `mixed`."""

import atexit
import contextlib
import functools
import gc
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...cluster.process import LocalRanks, die_with_parent
from ...cluster.supervisor import SupervisorChannel, fail
from ...core.config.settings import Role, RouterSettings, WorkerSettings
from ...core.observability.tracing import make_tracer
from ...core.utils.errors import SetupError
from ...core.utils.network import ListenAddress, available_port, is_host, listen
from ...distributed import hosts
from ...distributed.rendezvous import Rendezvous
from ...models.config.checkpoint import Checkpoint, find_checkpoint, model_of, tokenizer_of
from ...models.config.draft import find_draft
from ...worker.state.access import WorkerAccess, read_access
from ..common.progress import LoadProgress
from ..common.runtime import run_until_signal

_PROBE_FLAG = "--probe-port"


def refuse_router_settings(sets: Iterable[str]) -> None:
    """Refuses router settings in `--set`. Only a config file can be shared with a router."""
    routers_own = RouterSettings.model_fields.keys() - WorkerSettings.model_fields.keys()
    for path in (pair.partition("=")[0].strip() for pair in sets):
        if path.partition(".")[0] in routers_own:
            raise SetupError(f"{path} is a router's setting. A worker takes --host and --port.")


def checkpoint_for(settings: WorkerSettings) -> Checkpoint:
    """Finds the checkpoint, and refuses what the settings rule out before weights are fetched."""
    found = find_checkpoint(
        model_of(settings),
        quantization=settings.quantization,
        tensor_size=settings.tensor_parallel_size,
        tokenizer=tokenizer_of(settings),
        max_seq_len=settings.max_seq_len,
    )
    find_draft(found, settings)
    return found


def run_worker(
    role: Role,
    settings: WorkerSettings,
    endpoint: ListenAddress,
    insecure: bool,
    rank: int = 0,
    leader: str | None = None,
    probe_port: int | None = None,
) -> None:
    supervisor = SupervisorChannel.inherit()
    try:
        hosts.check_rank_flags(settings, rank, leader, is_started_by_hand=supervisor is None)
        access = read_access(settings, endpoint.host, insecure, endpoint.advertise_host)
        if endpoint.advertise_host and not is_host(endpoint.advertise_host):
            problem = f"takes a name or an IP address alone, not {endpoint.advertise_host!r}"
            raise SetupError(f"--advertise-host {problem}.")
        endpoint = endpoint._replace(port=available_port(endpoint.host, endpoint.port))
        launch = _Launch(role, settings, endpoint, insecure, access, supervisor)
        if rank and leader:
            _follow(launch, rank, leader)
        else:
            _lead(launch, leader, probe_port)
    except SetupError as error:
        if settings.layout.num_ranks > 1:  # a thread inside gloo would make Python's teardown abort
            atexit.register(os._exit, 1)
        fail(error, supervisor)
    os._exit(0)  # a pull that is stuck on a frozen peer must not hold up the exit


class _Launch(NamedTuple):
    role: Role
    settings: WorkerSettings
    endpoint: ListenAddress
    insecure: bool
    access: WorkerAccess
    supervisor: SupervisorChannel | None

    def start_local_ranks(self, rank: int, leader: str) -> LocalRanks:
        flags = [f"--leader={leader}", f"--host={self.endpoint.host}"]
        flags += ["--insecure"] * self.insecure
        if self.endpoint.advertise_host:
            flags.append(f"--advertise-host={self.endpoint.advertise_host}")
        local = hosts.ranks_on_host(self.settings, rank)
        own = local if rank == local.start else range(0)
        return LocalRanks(self.role, self.settings, own, flags)

    def abandon(self, ranks: LocalRanks, cause: str) -> None:
        """End at once, as a `SetupError` would have ended it."""
        ranks.kill()
        with contextlib.suppress(OSError):
            if self.supervisor is None:
                print(f"Error: {cause}", file=sys.stderr, flush=True)
            else:
                self.supervisor.send(error=cause)
        os._exit(1)


def _lead(launch: _Launch, leader: str | None, probe_port: int | None) -> None:
    role, settings, endpoint, _, access, supervisor = launch
    tracer = make_tracer(settings.otlp_config, role)
    listener = _listen_for_scrapes(settings, endpoint)
    if probe_port == endpoint.port:
        raise SetupError(f"{_PROBE_FLAG} is {probe_port}, as is --port. Choose another.")
    if probe_port:
        available_port(endpoint.host, probe_port, _PROBE_FLAG)
    checkpoint = checkpoint_for(settings)
    with contextlib.ExitStack() as stack:
        rendezvous = None
        if settings.layout.num_ranks > 1:
            rank_listener, leader = hosts.open_rendezvous(settings, endpoint.host, leader)
            ranks = stack.enter_context(launch.start_local_ranks(0, leader))
            rendezvous = Rendezvous(
                rank_listener, ranks.check, functools.partial(launch.abandon, ranks)
            )
        with _progress(supervisor, f"Loading {checkpoint.name}") as report:
            gc.disable()  # collecting all through these imports would cost a second
            # Importing torch takes seconds, so refusals come first.
            from ...entrypoints.worker.main import load_worker
            from ...worker.rpc.metrics_server import MetricsServer
            from ...worker.rpc.startup_probe import open_once_accepted

            server = load_worker(role, checkpoint, settings, endpoint, access, report, rendezvous)
            gc.enable()

        def on_listening() -> None:
            if supervisor is not None:
                supervisor.send(is_listening=True)

        worker, services = server.worker, [server.serve(on_listening)]
        worker.monitor.tracer = tracer
        if listener:
            metrics = MetricsServer(worker, role, listener, endpoint, settings.cluster_tls, access)
            services.append(metrics.serve())
        if probe_port:
            services.append(open_once_accepted(worker, endpoint.host, probe_port, _PROBE_FLAG))
        try:
            run_until_signal(*services, drain=server.drain)
        finally:
            worker.monitor.close()
            _exit_soon()


def _follow(launch: _Launch, rank: int, leader: str) -> None:
    checkpoint = checkpoint_for(launch.settings)
    if rank != hosts.ranks_on_host(launch.settings, rank).start:
        die_with_parent()
    with launch.start_local_ranks(rank, leader) as ranks:
        has_joined = threading.Event()

        def watch() -> None:
            """Once all have joined, rank 0 notices a loss."""
            try:
                while not has_joined.wait(0.5):
                    ranks.check()
            except SetupError as error:
                launch.abandon(ranks, str(error))

        threading.Thread(target=watch, daemon=True).start()
        gc.disable()
        from ...entrypoints.worker.follower import FollowerServer

        server = FollowerServer(
            checkpoint, launch.settings, launch.endpoint, launch.access, rank, leader
        )
        gc.enable()
        has_joined.set()
        try:
            run_until_signal(server.serve(), drain=server.drain)
        finally:
            _exit_soon()


def _listen_for_scrapes(settings: WorkerSettings, endpoint: ListenAddress) -> socket.socket | None:
    if not settings.enable_metrics:
        return None
    if settings.metrics_port == endpoint.port:
        raise SetupError(f"metrics_port is {endpoint.port}, as is --port. Choose another.")
    return listen(endpoint.host, settings.metrics_port, "--metrics-port")


def _exit_soon() -> None:
    """Exits in two seconds: after a failure has been reported, and even if a thread is stuck."""
    timer = threading.Timer(2, os._exit, [1])
    timer.daemon = True
    timer.start()


@contextlib.contextmanager
def _progress(
    supervisor: SupervisorChannel | None, description: str
) -> Iterator[Callable[[float], None]]:
    if supervisor is None:
        with LoadProgress() as progress:
            yield progress.add_worker(description)
    else:
        yield lambda fraction: supervisor.send(progress=fraction)
        supervisor.send(has_loaded=True)
