"""Installing the kit and the project into a new venv, on top of this Python's own packages."""

import filecmp
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from report import Targets

from .manifest import KitError, Manifest, this_python
from .paths import KIT, PYTHON, ROOT, VENV

_STAMP = VENV / "installed"


def install() -> None:
    manifest = Manifest.read(KIT)
    manifest.check_platform()
    if missing := [name for name in ("torch", "pip") if not importlib.util.find_spec(name)]:
        raise KitError(
            f"{sys.executable} lacks {' and '.join(missing)}, which the kit cannot carry. "
            "Run it with a Python that has torch and pip: `/path/to/python .gpu-kit/run`."
        )
    venv.create(VENV, clear=True, symlinks=True)
    # If this Python is a venv too, then --system-site-packages would look past it.
    folders = [*filter(None, [site.ENABLE_USER_SITE and site.USER_SITE]), *site.getsitepackages()]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    (VENV / f"lib/python{this_python()}/site-packages/machine.pth").write_text("".join(lines))

    _pip_install(*sorted(map(str, (KIT / "wheels").glob("*.whl"))))
    # The kernels are optional, so with no compiler the install goes on without them.
    _pip_install("--no-build-isolation", "--editable", str(ROOT), CC="false", CXX="false")
    are_stale = "the C++ kernels" in manifest.changed_sources(ROOT)
    for library in (KIT / "kernels").iterdir():
        own = ROOT / "kernels/cpu" / library.name
        if not own.exists() or not (are_stale or filecmp.cmp(library, own, shallow=False)):
            own.unlink(missing_ok=True)  # a running server may have it mapped
            shutil.copy(library, own)
    _STAMP.write_text(_describe_inputs())


def _pip_install(*arguments: str, **environment: str) -> None:
    command = [str(PYTHON), "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    command += ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    command += ["--ignore-installed", *arguments]
    environment |= {"PIP_CONFIG_FILE": os.devnull}
    if subprocess.run(command, env=os.environ | environment, check=False).returncode:
        raise KitError("pip could not install the kit. The log has its reasons.")


def _describe_inputs() -> str:
    wheels = sorted(path.name for path in KIT.glob("wheels/*"))
    files = [path for path in (KIT / "manifest.json", ROOT / "pyproject.toml") if path.is_file()]
    kernels = [(ROOT / "kernels/cpu" / path.name).exists() for path in KIT.glob("kernels/*")]
    return repr((sys.prefix, str(ROOT), wheels, kernels, [path.read_text() for path in files]))


def main() -> None:
    """Every stage starts here, so none counts on another's having installed the kit."""
    try:
        if not _STAMP.is_file() or _STAMP.read_text() != _describe_inputs():
            install()
    except KitError as error:
        Targets(Path(sys.argv[2])).fail(str(error))
        sys.exit(1)
    os.execv(PYTHON, [PYTHON, "-m", "gpu_kit.stage", *sys.argv[1:]])


if __name__ == "__main__":
    main()
