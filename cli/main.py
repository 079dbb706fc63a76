"""The commands and their flags. The work is imported only when one runs, so `--help` is instant."""

import inspect
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .bench.options import BenchOptions
from .common import options as opt
from .common.runtime import prepare_process, take_settings
from .plan.options import PlanOptions

if TYPE_CHECKING:
    from ..core.config.settings import Role

app = typer.Typer(
    help="Serves language models with prefill and decode on separate fleets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short
)


_RAY = opt.RayOptions("")


def _count(fleet: str, default: str) -> Any:
    return typer.Option(min=0, help=f"How many {fleet} servers to run.", show_default=default)


def _insecure(text: str) -> Any:
    return typer.Option("--insecure", help=text)


def _addresses(fleet: str) -> Any:
    return typer.Option(metavar="HOST:PORT", help=f"Add one of the {fleet} servers. Repeatable.")


@app.command()
@opt.with_worker_flags
def up(
    flags: dict[str, Any],
    model: opt.Model = None,
    context: Annotated[int | None, _count("context", "1")] = None,
    generation: Annotated[int | None, _count("generation", "1")] = None,
    mixed: Annotated[int | None, _count("mixed", "0")] = None,
    encoder: Annotated[int | None, _count("encoder", "0")] = None,
    host: opt.RouterHost = None,
    port: opt.HttpPort = None,
    grpc_port: opt.GrpcPort = None,
    served_model_name: opt.ServedName = None,
    auto_balance: opt.AutoBalance = None,
    ttft_ms: opt.BalanceTtft = None,
    itl_ms: opt.BalanceItl = None,
    files: opt.Files = None,
    sets: opt.Sets = None,
    insecure: Annotated[
        bool, _insecure("Listen beyond loopback with no API key. Send keys over Ray with no TLS.")
    ] = False,
    ray: opt.RayAddress = None,
    routers: opt.Routers = None,
    ray_name: opt.RayName = _RAY.name,
    ray_timeout: opt.RayTimeout = _RAY.timeout_s,
) -> None:
    """Start a router and its workers, on this machine or on a Ray cluster."""
    from ..cluster.supervisor import SupervisorChannel
    from ..core.utils.errors import SetupError
    from ..core.utils.heap import without_collections

    SupervisorChannel.inherit()  # a fleet that `bench` started ends with it
    flags |= _router_flags(host, port, grpc_port, served_model_name, auto_balance, ttft_ms, itl_ms)
    flags |= _fleet_flags("num_instances", context, generation, mixed, encoder)
    settings = take_settings(files, flags | {"model": model}, sets)
    options = opt.RayOptions(ray or "", ray_name, ray_timeout)
    if ray is not None:
        from .serve.on_ray import run_ray_fleet

        run_ray_fleet(settings, options, routers or 1, insecure)
    elif routers is not None or options != _RAY:
        raise SetupError("--routers, --ray-name and --ray-timeout need --ray.")
    else:
        with without_collections():
            from .serve.up import run_fleet

        run_fleet(settings, insecure)


@app.command()
def scale(
    ray: opt.RayAddress = "auto",
    context: Annotated[int | None, _count("context", "as it is")] = None,
    generation: Annotated[int | None, _count("generation", "as it is")] = None,
    mixed: Annotated[int | None, _count("mixed", "as it is")] = None,
    encoder: Annotated[int | None, _count("encoder", "as it is")] = None,
    routers: opt.Routers = None,
    ray_name: opt.RayName = _RAY.name,
    ray_timeout: opt.RayTimeout = _RAY.timeout_s,
) -> None:
    """Resize a fleet that `up --ray` runs, while it serves, and print its sizes."""
    from .serve.on_ray import run_scale

    sizes = {"context": context, "generation": generation, "mixed": mixed, "encoder": encoder}
    run_scale(opt.RayOptions(ray or "", ray_name, ray_timeout), sizes | {"routers": routers})


@app.command()
def roll(
    model: Annotated[str, typer.Argument(help="The new checkpoint: a name or a path.")],
    revision: Annotated[str | None, typer.Option(help="Its branch, tag or commit.")] = None,
    ray: opt.RayAddress = "auto",
    ray_name: opt.RayName = _RAY.name,
    ray_timeout: opt.RayTimeout = _RAY.timeout_s,
) -> None:
    """Move a fleet that `up --ray` runs to another checkpoint, a worker at a time, as it serves."""
    from .serve.on_ray import run_roll

    run_roll(opt.RayOptions(ray or "", ray_name, ray_timeout), model, revision)


def _add_worker_command(role: "Role", default_port: int, summary: str) -> None:
    @app.command(role, help=summary)
    @opt.with_worker_flags
    def worker(
        flags: dict[str, Any],
        model: opt.Model = None,
        host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
        port: Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port.")] = default_port,
        advertise_host: Annotated[
            str | None, typer.Option(help="The name that other workers reach this one by.")
        ] = None,
        metrics_port: Annotated[
            int | None, typer.Option(help="The HTTP port of /metrics.", show_default="a free one")
        ] = None,
        probe_port: Annotated[
            int | None,
            typer.Option(min=1, max=65535, help="Open this port once a router accepts the worker."),
        ] = None,
        insecure: Annotated[
            bool, _insecure("Need no cluster key, even beyond loopback or with an API key.")
        ] = False,
        rank: Annotated[
            int, typer.Option(min=0, help="If the worker spans hosts, this host's first rank.")
        ] = 0,
        leader: Annotated[
            str | None, typer.Option(metavar="HOST:PORT", help="The rendezvous address of rank 0.")
        ] = None,
        files: opt.Files = None,
        sets: opt.Sets = None,
    ) -> None:
        from ..core.utils.network import ListenAddress
        from .serve.worker import refuse_router_settings, run_worker

        refuse_router_settings(sets or ())
        flags |= {"model": model, "metrics_port": metrics_port}
        settings = take_settings(files, flags, sets, role)
        endpoint = ListenAddress(host, port, advertise_host)
        run_worker(role, settings.workers[role], endpoint, insecure, rank, leader, probe_port)


_add_worker_command("context", 8100, "Start one context (prefill) server.")
_add_worker_command("generation", 8200, "Start one generation (decode) server.")
_add_worker_command("mixed", 8300, "Start one worker for both phases.")
_add_worker_command("encoder", 8400, "Start one worker that only runs the model's encoder.")


@app.command()
def router(
    context: Annotated[list[str] | None, _addresses("context")] = None,
    generation: Annotated[list[str] | None, _addresses("generation")] = None,
    mixed: Annotated[list[str] | None, _addresses("mixed")] = None,
    encoder: Annotated[list[str] | None, _addresses("encoder")] = None,
    host: opt.RouterHost = None,
    port: opt.HttpPort = None,
    grpc_port: opt.GrpcPort = None,
    served_model_name: opt.ServedName = None,
    auto_balance: opt.AutoBalance = None,
    ttft_ms: opt.BalanceTtft = None,
    itl_ms: opt.BalanceItl = None,
    otlp_traces_endpoint: opt.OtlpEndpoint = None,
    files: opt.Files = None,
    sets: opt.Sets = None,
    insecure: Annotated[bool, _insecure("Listen beyond loopback with no API key.")] = False,
    supervised: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Start one router, before or after its workers."""
    from ..cluster.supervisor import SupervisorChannel
    from .serve.router import run_router

    supervisor = SupervisorChannel.inherit()
    flags = _router_flags(host, port, grpc_port, served_model_name, auto_balance, ttft_ms, itl_ms)
    flags[opt.OTLP_ENDPOINT] = otlp_traces_endpoint
    flags |= _fleet_flags("urls", *(urls or None for urls in (context, generation, mixed, encoder)))
    run_router(take_settings(files, flags, sets), insecure, supervisor if supervised else None)


@app.command()
def chat(
    url: opt.Url = opt.DEFAULT_URL,
    system: Annotated[
        str | None, typer.Option(help="Start the chat with this system message.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="The temperature. 0 is greedy.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in a reply.")] = 512,
) -> None:
    """Chat with the served model."""
    from .chat import run_chat

    run_chat(url, system, {"temperature": temperature, "max_tokens": max_tokens})


@app.command()
def status(url: opt.Url = opt.DEFAULT_URL) -> None:
    """Show the fleet as a table. Exits with 1 unless it can serve."""
    from .status import show_status

    raise typer.Exit(0 if show_status(url) else 1)


def bench(flags: dict[str, Any], **options: Any) -> None:
    """Load-test a server, or compare fleets."""
    from .bench.command import run_bench

    raise typer.Exit(run_bench(BenchOptions(**options), flags))


bench.__signature__ = inspect.signature(BenchOptions)  # pyright: ignore[reportFunctionMemberAccess]
app.command()(opt.with_worker_flags(bench))


def plan(flags: dict[str, Any], **options: Any) -> None:
    """Find the best split, layout and chunk size for a workload, by simulating fleets."""
    from .plan.command import run_plan

    raise typer.Exit(run_plan(PlanOptions(**options), flags))


plan.__signature__ = inspect.signature(PlanOptions)  # pyright: ignore[reportFunctionMemberAccess]
app.command()(opt.with_worker_flags(plan))


@app.command()
def chaos(
    requests: Annotated[int, typer.Option(min=1, help="How many requests to send.")] = 10_000,
    faults: Annotated[int, typer.Option(min=0, help="How many kills, freezes and drains.")] = 100,
    partitions: Annotated[
        int, typer.Option(min=0, help="How many network cuts. They need network namespaces.")
    ] = 0,
    greedy: Annotated[int, typer.Option(min=0, help="How many rounds a greedy tenant joins.")] = 10,
    roll: Annotated[bool, typer.Option(help="End by rolling to another checkpoint.")] = True,
    roll_to: Annotated[
        str | None, typer.Option(help="The checkpoint to roll to, with a model of your own.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="How many clients send.")] = 16,
    seed: Annotated[int, typer.Option(help="The seed of the requests and the faults.")] = 0,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write results here.")] = None,
    log: Annotated[Path | None, typer.Option(help="Write the servers' log here.")] = None,
    sets: opt.Sets = None,
) -> None:
    """Start a 2P2D fleet on a tiny model, break it at random, and check every answer."""
    from .chaos import ChaosPlan, chaos

    plan = ChaosPlan(requests, faults, partitions, concurrency, seed, greedy, roll_to)
    raise typer.Exit(0 if chaos(plan, roll, sets or (), json_file, log) else 1)


@app.command()
def doctor(
    url: Annotated[
        str | None, typer.Option(help="Check this router's fleet instead. Takes the admin key.")
    ] = None,
) -> None:
    """Check this machine's device, kernels and transports, or time each pair of a fleet's pulls."""
    if url is not None:
        from .fleet_doctor import run_fleet_doctor

        raise typer.Exit(0 if run_fleet_doctor(url) else 1)
    from .doctor import run_doctor

    raise typer.Exit(0 if run_doctor() else 1)


def _router_flags(*values: object) -> dict[str, Any]:
    paths = ["hostname", "port", "grpc_port", "served_model_name"]
    paths += [f"auto_balance_config.{key}" for key in ("enable", "ttft_ms", "itl_ms")]
    return dict(zip(paths, values, strict=True))


def _fleet_flags(key: str, *values: object) -> dict[str, Any]:
    roles = ("context", "generation", "mixed", "encoder")
    return {f"{role}_servers.{key}": value for role, value in zip(roles, values, strict=True)}


def main() -> None:
    prepare_process()
    try:
        app(prog_name="splitserve")
    except Exception as error:
        from ..core.utils.errors import SetupError

        if not isinstance(error, SetupError):
            raise
        sys.exit(f"Error: {error}")
