"""Recording what a machine is, and saying what it lacks."""

import os
import platform
import subprocess
from collections.abc import Iterable
from importlib import metadata

from report import Targets

from .manifest import Manifest
from .packages import EXPECTED, NOT_NEEDED, normalized
from .paths import KIT

_RECORDED = ("torch", "triton", "transformers", "numpy")
_TOO_LARGE_TO_CARRY = {"torch", "triton"}


def survey(targets: Targets, is_rehearsal: bool) -> None:
    targets.note("Python", platform.python_version())
    targets.note("Cores", len(os.sched_getaffinity(0)))
    carried = [wheel.name.partition("-")[0] for wheel in sorted(KIT.glob("wheels/*.whl"))]
    if lacking := unmet_requirements(["splitserve", *carried], EXPECTED):
        hint = "Install that there"
        if portable := sorted(set(lacking) - _TOO_LARGE_TO_CARRY):
            hint += f', or carry it: make gpu-kit KIT_ALSO="{" ".join(portable)}"'
        targets.fail(f"This machine lacks {'; '.join(lacking.values())}. {hint}.")
    for name in _RECORDED:
        targets.note(name, _version(name) or "missing")

    import torch
    from on_gpu.card import Card

    from splitserve.kernels.cpu.native import usable_instruction_sets

    with targets.attempt("The kit's CPU kernels, which need glibc 2.34"):
        targets.note("CPU kernels", usable_instruction_sets()[-1])
    cuda, built_for = torch.version.cuda, Manifest.read(KIT).cuda
    targets.note("CUDA", cuda or "none")
    if cuda and (major := cuda.partition(".")[0]) != str(built_for):
        targets.fail(
            f"torch is built for CUDA {cuda}, and the kit's NIXL for CUDA {built_for}. "
            f"Build it again with `make gpu-kit KIT_CUDA={major}`."
        )
    card = Card(is_rehearsal)
    targets.note("Card", card.name)
    card.measure_limits(targets)
    if not is_rehearsal:
        properties = torch.cuda.get_device_properties(0)
        targets.note("Compute capability", f"{properties.major}.{properties.minor}")
        targets.note("Multiprocessors", properties.multi_processor_count)
        targets.note("GPU memory", properties.total_memory / 2**30, "GiB")
        query = "nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0"
        targets.note("Driver", subprocess.getoutput(query))


def unmet_requirements(needy: Iterable[str], also: Iterable[str]) -> dict[str, str]:
    """By name, those of the `needy` packages, and any of the others that is missing."""
    unmet = {name: name for name in also if _version(name) is None}
    if "packaging" in unmet:
        return unmet
    from packaging.requirements import Requirement

    for package in needy:
        for requirement in map(Requirement, metadata.requires(package) or ()):
            name, marker = normalized(requirement.name), requirement.marker
            # The kit has only the build of NIXL that suits this machine's torch.
            is_left_out = name.startswith("nixl-cu") or name in NOT_NEEDED
            if is_left_out or (marker and not marker.evaluate({"extra": ""})):
                continue
            found = _version(name)
            if found is None or not requirement.specifier.contains(found, prereleases=True):
                unmet[name] = f"{name}{requirement.specifier}" + (
                    f" (it has {found})" * bool(found)
                )
    return unmet


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
