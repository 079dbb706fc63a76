"""Installed outside the checkout, `splitserve up` serves."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

import pytest
from fleets import TRANSPORT, Router

pytestmark = pytest.mark.requires("git")

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Snapshot"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def quick_compiler(tmp_path_factory):
    """The real one, but with no optimizing, and run only for what no earlier build compiled."""
    folder = tmp_path_factory.mktemp("objects")
    if (from_ci := Path(sys.prefix, "objects")).is_dir():
        shutil.copytree(from_ci, folder, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTIMIZE", "-O0")
        for variable, compiler in (("CC", "cc"), ("CXX", "c++")):
            patch.setenv(variable, shlex.join([str(ROOT / ".ci/compile"), str(folder), compiler]))
        yield


def serve(folder, requirement, model, env=None):
    """Install into a new environment, which borrows this one's dependencies, and use it."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-cache-dir",
        "--no-deps",
    ]
    run(*pip, requirement, env=os.environ | (env or {}))
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import splitserve.core as m; print(m.__file__)", cwd=folder)
    assert Path(where).is_relative_to(site)
    assert (site / "splitserve" / "kernels" / "cuda" / "backend.py").is_file()
    assert (site / "splitserve" / "v1" / "inference.proto").is_file()

    with Router("up", model, command=folder / "bin" / "splitserve") as fleet:
        reply = fleet.ready().complete(prompt="Hello", ignore_eos=True, return_perf_metrics=True)
        assert reply["usage"]["completion_tokens"] == 16
        assert reply["perf_metrics"]["transport"] == TRANSPORT
        with urllib.request.urlopen(fleet.url) as page:
            assert b"function drawPlots" in page.read()
        return fleet.workers()[0]["kernels"], fleet.log


def test_from_a_wheel_built_from_the_source_distribution(repository, tmp_path, tiny_model, oracle):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert serve(tmp_path / "env", wheel, tiny_model)[0] == oracle.info.kernels != "reference"


def test_from_a_git_url(repository, tmp_path, tiny_model, oracle):
    assert serve(tmp_path, f"git+{repository.as_uri()}", tiny_model)[0] == oracle.info.kernels


@pytest.mark.release
def test_with_no_compiler_it_serves_on_the_slow_path_and_says_so(repository, tmp_path, tiny_model):
    no_compiler = dict.fromkeys(("CC", "CXX"), str(tmp_path / "no-compiler"))
    kernels, log = serve(tmp_path, f"git+{repository.as_uri()}", tiny_model, no_compiler)
    assert kernels == "reference"
    assert "on the slow path" in log
    assert "Install a C++17 compiler" in log
