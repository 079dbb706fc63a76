"""The flags of `splitserve bench`. None means not given, so that misplaced ones can be refused."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.options import DEFAULT_URL, Files, Sets


class TooLong(StrEnum):
    clip = "clip"
    skip = "skip"
    send = "send"


def flag_of(metavar: str, text: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default, **more)


TpotMs = Annotated[
    float | None, flag_of("X", "The limit on each request's mean time per output token.")
]


@dataclass(frozen=True)
class WorkloadOptions:
    """The flags that `bench` and `plan` share."""

    input_length: Annotated[
        str | None, flag_of("N[-N]", "The tokens in a prompt, or a range such as 128-2048.", "128")
    ] = None
    output_length: Annotated[str | None, flag_of("N[-N]", "The tokens in an output.", "32")] = None
    prefix_length: Annotated[
        int | None, flag_of("N", "How many of a prompt's first tokens are a shared prefix.", min=1)
    ] = None
    prefixes: Annotated[int | None, flag_of("N", "How many prefixes there are.", "1", min=1)] = None
    burstiness: Annotated[
        float | None, flag_of("X", "Arrivals' gamma shape: 1 is Poisson, less is burstier.", "1")
    ] = None
    seed: Annotated[int | None, flag_of("N", "The seed of lengths and arrival times.", "0")] = None
    trace: Annotated[
        Path | None, flag_of("PATH", "Replay an Azure, Mooncake or BurstGPT trace, or a dump.")
    ] = None
    prompts: Annotated[
        Path | None, flag_of("FILE", "Send a file's prompts: JSON, ShareGPT or an OpenAI batch.")
    ] = None
    columns: Annotated[
        str | None,
        flag_of(
            "KEY=COLUMN,...",
            "Read any table. With --trace, the keys are input, output and time. With --prompts, "
            "they are prompt, and output or reply.",
        ),
    ] = None
    length_scale: Annotated[float | None, flag_of("X", "Multiply a trace's lengths.", "1")] = None


@dataclass(frozen=True)
class BenchOptions(WorkloadOptions):
    model: Annotated[
        str | None,
        typer.Argument(help="The model that --fleets serve, or the name to ask --url for."),
    ] = None

    # The server
    url: Annotated[
        str | None,
        flag_of("ADDRESS", "Test this OpenAI-compatible server, or grpc://HOST:PORT.", DEFAULT_URL),
    ] = None
    fleets: Annotated[
        str | None,
        flag_of("LIST", "Start and compare these fleets, as in 1P1D,2M,1M:max_num_tokens=64."),
    ] = None
    grpc: Annotated[bool, typer.Option("--grpc", help="Drive --fleets over gRPC.")] = False
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False
    text: Annotated[bool, typer.Option("--text", help="Send words, not token ids.")] = False
    api_key: Annotated[str | None, flag_of("KEY", "The key for --url.", "$SPLITSERVE_API_KEY")] = (
        None
    )
    extra_body: Annotated[
        str | None, flag_of("JSON", "Add these fields to every HTTP request. A null removes one.")
    ] = None

    # What to send
    requests: Annotated[
        int | None, flag_of("N", "How many requests each run has.", "by the load", min=1)
    ] = None
    time_scale: Annotated[
        float | None, flag_of("X", "Multiply a trace's times. 0.5 is twice as fast.", "1")
    ] = None
    too_long: Annotated[
        TooLong | None,
        typer.Option(help="What to do with requests over the context.", show_default="clip"),
    ] = None
    context_length: Annotated[
        int | None, flag_of("N", "The context length, if the server does not report it.", min=2)
    ] = None

    # When to send it
    concurrency: Annotated[
        str | None,
        flag_of("N,...", "Run a closed loop with each of these numbers of clients.", "4"),
    ] = None
    rate: Annotated[
        str | None,
        flag_of("X,...", "Run an open loop at each of these rates, in requests a second."),
    ] = None
    warm_up: Annotated[int, flag_of("N", "How many warm-up requests to send.", True, min=0)] = 2
    timeout_s: Annotated[float, flag_of("X", "The seconds that a request may take.", True)] = 600

    # How to judge it
    ttft_ms: Annotated[float | None, flag_of("X", "The limit on time to first token.")] = None
    itl_ms: Annotated[
        float | None, flag_of("X", "The limit on each request's p99 gap between tokens.")
    ] = None
    tpot_ms: TpotMs = None
    goodput: Annotated[
        bool,
        typer.Option("--goodput", help="Search for the highest rate at which 90% meet the limits."),
    ] = False
    max_probes: Annotated[
        int | None, flag_of("N", "The most rates that the search tries.", "8", min=1)
    ] = None
    precision: Annotated[
        float | None, flag_of("X", "End the search at this precision. 0.1 means 10%.", "0.1")
    ] = None
    json: Annotated[Path | None, flag_of("FILE", "Write every measurement here.")] = None
    html: Annotated[Path | None, flag_of("FILE", "Write an HTML report here.")] = None

    # For --fleets, with the workers' flags
    files: Files = None
    sets: Sets = None
