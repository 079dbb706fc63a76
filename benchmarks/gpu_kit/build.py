"""`make gpu-kit`: fills .gpu-kit with all that a GPU machine with no network lacks."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from . import nixl_wheel
from .manifest import KitError, Manifest
from .packages import CARRIED, pinned
from .paths import KIT, ROOT

LIMIT_BYTES = 60 << 20  # of the kit and the source together, which are uploaded as one
_GLIBC_MINORS = range(17, 35)  # the CPU kernels need 2.34 anyway


def build(kit: Path, python: str, cuda: int, also: list[str]) -> int:
    """Returns the bytes of the upload. If it fails, the kit that was there stays as it was."""
    if sys.platform != "linux":
        raise KitError("The kit carries compiled kernels, so it must be built on Linux.")
    manifest = Manifest.of(ROOT, python, cuda)
    with tempfile.TemporaryDirectory() as folder:
        new = Path(folder)
        _copy_kernels(new / "kernels")
        _download(new / "wheels", manifest, also)
        shutil.copy(Path(__file__).with_name("run"), new)
        (new / "run").chmod(0o755)
        manifest.write(new)
        return replace_kit(kit, new, source_files())


def replace_kit(kit: Path, new: Path, source: list[Path]) -> int:
    """Other things in the kit's folder, such as a rehearsal's results, stay and are counted."""
    parts = {path.name for path in new.iterdir()}
    others = [path for path in kit.rglob("*") if path.relative_to(kit).parts[0] not in parts]
    sizes = [_size_bytes(paths) for paths in ([*new.rglob("*"), *others], source)]
    if sum(sizes) >= LIMIT_BYTES:
        raise KitError(
            f"The kit ({_mib(sizes[0])}) and the source ({_mib(sizes[1])}) must stay under "
            f"{_mib(LIMIT_BYTES)} together. Carry less, or have git ignore more."
        )
    (kit / "manifest.json").unlink(missing_ok=True)  # it comes last, so half a kit is none
    for folder in (path for path in new.iterdir() if path.is_dir()):
        shutil.rmtree(kit / folder.name, ignore_errors=True)
        shutil.copytree(folder, kit / folder.name)
    for name in ("run", "manifest.json"):
        shutil.copy(new / name, kit)
    return sum(sizes)


def source_files() -> list[Path]:
    """Those that git tracks, and those that it does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    except (OSError, subprocess.CalledProcessError):
        raise KitError("The kit must be built in a git checkout, with git installed.") from None
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def _copy_kernels(folder: Path) -> None:
    """They use no Python headers, so those of this checkout's install serve any version."""
    if not (libraries := list((ROOT / "kernels/cpu").glob("_cpu_*.so"))):
        raise KitError("The CPU kernels are not built. Install g++, and run `make clean gpu-kit`.")
    folder.mkdir()
    for library in libraries:
        shutil.copy(library, folder)


def _download(folder: Path, manifest: Manifest, also: list[str]) -> None:
    requirements = pinned(ROOT, [*CARRIED, *also], manifest.cuda)
    requirements += tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in reversed(_GLIBC_MINORS))]
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "download", "--quiet"]
    command += ["--no-deps", "--only-binary=:all:", "--implementation=cp", f"--dest={folder}"]
    command += [f"--python-version={manifest.python}"]
    command += [f"--platform={tag}_{manifest.machine}" for tag in tags]
    pip = subprocess.run([*command, *requirements], capture_output=True, text=True, check=False)
    if pip.returncode:
        errors = [line for line in pip.stderr.splitlines() if line.startswith("ERROR")]
        wanted = f"Python {manifest.python} and CUDA {manifest.cuda}"
        raise KitError("\n".join([f"pip could not get the wheels for {wanted}.", *errors]))
    (nixl,) = folder.glob("nixl_cu*.whl")
    nixl_wheel.trim(whole := nixl.rename(folder / "whole"), nixl)
    whole.unlink()


def _size_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-kit", description=__doc__)
    parser.add_argument("--python", required=True)
    parser.add_argument("--cuda", required=True)
    parser.add_argument("also", nargs="*")
    arguments = parser.parse_args()
    python, cuda = arguments.python, arguments.cuda
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python):
        raise KitError(f"KIT_PYTHON is {python!r}. Give a version from 3.11 on, such as 3.12.")
    if cuda not in ("12", "13"):
        raise KitError(f"KIT_CUDA is {cuda!r}. Give 12 or 13, as torch.version.cuda starts there.")
    size_bytes = build(KIT, python, int(cuda), arguments.also)
    print(
        f"{KIT.name} is ready for Python {python} and CUDA {cuda}: {_mib(size_bytes)} with the "
        f"source.\nCopy both to the GPU machine, and there run `{KIT.name}/run results`."
    )


if __name__ == "__main__":
    try:
        main()
    except KitError as error:
        sys.exit(f"Error: {error}")
