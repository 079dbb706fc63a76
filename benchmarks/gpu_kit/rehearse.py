"""`make rehearse-gpu-kit`: builds the kit and runs it on a stand-in for the GPU machine.

That has a copy of the source, a kit for this Python, only the packages that the kit counts on, no
GPU and no network. The kit in .gpu-kit is not touched.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from . import plan
from .build import build, source_files
from .manifest import KitError, this_python
from .packages import EXPECTED, THEIR_NEEDS, normalized
from .paths import KIT, ROOT

_RESULTS = KIT / "rehearsal"
# A new network namespace has only loopback, which starts down.
_THEN_RUN = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def rehearse(stages: list[str]) -> int:
    plan.choose(stages)
    shutil.rmtree(_RESULTS, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as folder:
        source, python = Path(folder, "source"), make_stand_in(Path(folder, "machine"))
        for path in source_files():
            (copy := source / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        build(source / KIT.name, this_python(), _cuda_of_torch(), also=[])

        command = [source / KIT.name / "run", _RESULTS, *stages, "--rehearsal"]
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"
        return subprocess.call([*without_network(), *command], env=environment)


def make_stand_in(folder: Path) -> Path:
    """A venv with links to some of this one's packages. Returns its interpreter."""
    venv.create(folder, symlinks=True)
    site = folder / f"lib/python{this_python()}/site-packages"
    for package in metadata.distributions():
        if normalized(package.name) in (*EXPECTED, *THEIR_NEEDS):
            lines = (package.read_text("RECORD") or "").splitlines()
            for top in {line.split(",")[0].split("/")[0] for line in lines} - {"..", "__pycache__"}:
                if not (site / top).is_symlink():
                    (site / top).symlink_to(str(package.locate_file(top)))
    return folder / "bin" / "python"


def without_network() -> list[str]:
    """What to put before a command. It is nothing where no namespace can be made."""
    for flags in (["--net"], ["--net", "--map-root-user"]):
        prefix = ["unshare", *flags, *_THEN_RUN]
        if shutil.which("unshare") and not subprocess.call(
            [*prefix, "true"], stderr=subprocess.DEVNULL
        ):
            return prefix
    print("No network namespace can be made here, so only pip and the hub are kept offline.")
    return []


def _cuda_of_torch() -> int:
    """A torch for the CPU goes with either build of NIXL."""
    needs = metadata.requires("torch") or []
    return 12 if any("-cu12" in requirement for requirement in needs) else 13


if __name__ == "__main__":
    try:
        sys.exit(rehearse(sys.argv[1:]))
    except KitError as error:
        sys.exit(f"Error: {error}")
