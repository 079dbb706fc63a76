"""The flags of `splitserve plan`. Those of the workload are `bench`'s, and mean the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ..bench.options import TpotMs, WorkloadOptions, flag_of
from ..common.options import Files, Model, Sets

MOST_DEVICES = 100_000
DEFAULT_ITL_MS = 100


@dataclass(frozen=True)
class PlanOptions(WorkloadOptions):
    model: Model = None
    devices: Annotated[
        int | None,
        flag_of(
            "N", "How many GPUs, or CPU cores, to use.", "this machine's", min=1, max=MOST_DEVICES
        ),
    ] = None
    rate: Annotated[
        float | None,
        flag_of("X", "Find the fewest devices that serve this many requests a second."),
    ] = None
    ttft_ms: Annotated[float, flag_of("X", "The limit on time to first token.", True)] = 2000
    itl_ms: Annotated[
        float | None,
        flag_of(
            "X",
            "The limit on each request's p99 gap between tokens.",
            f"{DEFAULT_ITL_MS}, unless --tpot-ms is given",
        ),
    ] = None
    tpot_ms: TpotMs = None
    requests: Annotated[
        int | None, flag_of("N", "How many requests to simulate.", "2000", min=20, max=1_000_000)
    ] = None

    # The costs. With neither of the first two, they are measured here.
    hardware: Annotated[
        str | None, flag_of("GPU", "Estimate costs from this GPU's data sheet, as in h100-sxm.")
    ] = None
    profile: Annotated[Path | None, flag_of("FILE", "Read costs that were saved before.")] = None
    save_profile: Annotated[Path | None, flag_of("FILE", "Save the costs here.")] = None

    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write the winner's config here."),
    ] = None
    plot: Annotated[Path | None, flag_of("FILE", "Write the plot here, as SVG.")] = None
    json: Annotated[Path | None, flag_of("FILE", "Write the results here, as JSON.")] = None
    files: Files = None
    sets: Sets = None
