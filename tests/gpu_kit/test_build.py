"""What goes into a kit. `make rehearse-gpu-kit` builds a whole one, and runs it."""

import shutil
import subprocess
import tomllib
import zipfile

import pytest
from gpu_kit import build, nixl_wheel, packages, rehearse
from gpu_kit.manifest import KitError
from gpu_kit.paths import ROOT
from packaging.requirements import Requirement


def write(path, size_bytes=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size_bytes)
    return path


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("heavy", ["new/wheels/b.whl", "source.py", "kit/rehearsal/log.txt"])
def test_a_kit_is_refused_if_with_the_source_it_reaches_60_mib(tmp_path, heavy):
    kit, new, source = tmp_path / "kit", tmp_path / "new", [tmp_path / "source.py"]
    for name in ("new/run", "new/manifest.json", "new/wheels/b.whl", "source.py"):
        write(tmp_path / name)
    for name in ("manifest.json", "wheels/a.whl", "rehearsal/log.txt"):
        write(kit / name)
    before = files_in(kit)

    write(tmp_path / heavy, (60 << 20) - 4)
    with pytest.raises(KitError, match=r"must stay under 60\.0 MiB together"):
        build.replace_kit(kit, new, source)
    assert files_in(kit) == before

    write(tmp_path / heavy, (60 << 20) - 5)
    assert build.replace_kit(kit, new, source) == (60 << 20) - 1
    assert files_in(kit) == {"run", "manifest.json", "wheels/b.whl", "rehearsal/log.txt"}


@pytest.mark.requires("git")
def test_git_and_docker_ignore_the_kit():
    subprocess.run(["git", "check-ignore", "--quiet", ".gpu-kit/run"], cwd=ROOT, check=True)
    assert ".gpu-kit" in (ROOT / ".dockerignore").read_text().split()


def test_versions_are_the_lock_files_and_nixl_is_the_build_asked_for(tmp_path):
    (tmp_path / "requirements.lock").write_text("# a==0\nnixl-cu12==1.2\nPydantic_Core==3.4\n")
    wanted = ["pydantic-core", "pydantic_core"]
    assert packages.pinned(tmp_path, wanted, 13) == ["nixl-cu13==1.2", "pydantic-core==3.4"]
    with pytest.raises(KitError, match=r"requirements\.lock has no version of a\."):
        packages.pinned(tmp_path, ["a"], 13)


def test_every_dependency_is_carried_or_expected_of_the_machine():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {packages.normalized(Requirement(each).name) for each in project["dependencies"]}
    others = names - {*packages.CARRIED, *packages.EXPECTED, *packages.NOT_NEEDED}
    assert others and all(name.startswith("nixl") for name in others)


@pytest.fixture
def nixl_files(tmp_path):
    """Real libraries, which link to one another as NIXL's do."""
    folder = tmp_path / "libraries"
    folder.mkdir()

    def library(name, *needed):
        command = ["cc", "-shared", "-nostdlib", "-xc", "/dev/null", "-o", name, "-L."]
        command += [f"-Wl,-soname,{name},--no-as-needed", *(f"-l:{each}" for each in needed)]
        subprocess.run(command, cwd=folder, check=True)
        return (folder / name).read_bytes()

    kept = {
        "nixl_cu13.libs/libgrpc.so.48": library("libgrpc.so.48"),
        ".libs/libnixl.so": library("libnixl.so", "libgrpc.so.48"),
        "nixl_cu13/_bindings.so": library("_bindings.so", "libnixl.so"),
        "nixl_cu13/__init__.py": b"",
        "nixl_cu13.libs/libucp.so": library("libucp.so"),
        ".libs/plugins/libplugin_UCX.so": library("libplugin_UCX.so", "libucp.so", "libnixl.so"),
        "nixl_cu13-1.dist-info/METADATA": b"Name: nixl-cu13",
    }
    for name in ("libuct_cuda.so.0", "libucm_cuda.so.0", "libuct_cma.so.0"):
        kept[f"nixl_cu13.libs/ucx/{name}"] = library(name)
    dropped = {
        "nixl_cu13.libs/libaws.so": library("libaws.so"),
        ".libs/plugins/libplugin_OBJ.so": library("libplugin_OBJ.so", "libaws.so", "libnixl.so"),
        "nixl_ep_cu13/__init__.py": b"",
    }
    return kept, dropped


def write_wheel(path, files):
    record = "nixl_cu13-1.dist-info/RECORD"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
        wheel.writestr(record, "".join(f"{name},,\n" for name in (*files, record)))
    return path


def test_nixl_keeps_its_ucx_parts_and_all_that_they_link_to(tmp_path, nixl_files):
    kept, dropped = nixl_files
    nixl_wheel.trim(write_wheel(tmp_path / "whole", kept | dropped), tmp_path / "trimmed")
    with zipfile.ZipFile(tmp_path / "trimmed") as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    record = files["nixl_cu13-1.dist-info/RECORD"].decode()
    assert files == kept | {"nixl_cu13-1.dist-info/RECORD": record.encode()}
    assert sorted(record.split(",,\n")[:-1]) == sorted(files)

    del kept["nixl_cu13.libs/ucx/libuct_cuda.so.0"]  # which no rehearsal would miss
    with pytest.raises(KitError, match="libuct_cuda"):
        nixl_wheel.trim(write_wheel(tmp_path / "whole", kept), tmp_path / "trimmed")


def test_the_stand_in_has_torch_but_nothing_that_the_kit_should_bring(tmp_path):
    code = "from importlib.metadata import distributions as d; print(*(p.name for p in d()))"
    python = rehearse.make_stand_in(tmp_path)
    names = subprocess.check_output([python, "-I", "-c", code], text=True).split()
    names = set(map(packages.normalized, names))
    assert names >= set(packages.EXPECTED)
    assert names.isdisjoint([*packages.CARRIED, "nixl-cu12", "nixl-cu13", "splitserve", "av"])


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_with_a_kit_and_no_venv_the_gpu_targets_install_nothing_from_a_network(tmp_path, target):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in ("pyproject.toml", "setup.py", "requirements.lock"):
        write(tmp_path / name)

    def commands():
        return subprocess.check_output(["make", "--dry-run", target], cwd=tmp_path, text=True)

    assert "pip" in commands() and ".gpu-kit/run" not in commands()
    write(tmp_path / ".gpu-kit/run")
    assert ".gpu-kit/run" in commands() and "pip" not in commands()
