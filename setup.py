"""Finds the packages and builds the CPU kernels. Everything else is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

# The folders install under one namespace, because `kernels` and `proto` are other people's
# import names. For the same reason neither has an __init__.py: it would shadow their packages.
FOLDERS = ["kernels", *(path.parent.name for path in Path().glob("*/__init__.py"))]
PACKAGE_DIR = {f"splitserve.{name}": name for name in FOLDERS}
PACKAGE_DIR["splitserve.v1"] = "proto/splitserve/v1"
SUB_PACKAGES = find_namespace_packages(
    include=[f"{name}.*" for name in FOLDERS], exclude=["*.__pycache__", "*.csrc", "*.static"]
)

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni", "bf16")]
# Contraction would let one expression round differently in two places. See csrc/simd.h.
COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

instruction_sets: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    instruction_sets |= {"avx2": AVX2, "avx512bf16": AVX2 + AVX512}


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("kernels/cpu/csrc").glob(pattern))


class BuildSideBySide(build_ext):
    """The libraries share their sources, so each needs its own folder of object files."""

    def build_extensions(self) -> None:
        self.parallel = len(self.extensions)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    packages=[*PACKAGE_DIR, *(f"splitserve.{name}" for name in SUB_PACKAGES)],
    package_dir=PACKAGE_DIR,
    cmdclass={"build_ext": BuildSideBySide},
    ext_modules=[
        Extension(
            f"splitserve.kernels.cpu._cpu_{name}",
            sources=sources("*.cpp"),
            depends=sources("*.h"),
            extra_compile_args=[*COMMON, *flags, "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # with no compiler the install succeeds, on the reference kernels
        )
        for name, flags in instruction_sets.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
