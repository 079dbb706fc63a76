"""What a kit was built for, and from which sources."""

import hashlib
import json
import platform
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

_SOURCES = {"the C++ kernels": "kernels/cpu/csrc/*", "requirements.lock": "requirements.lock"}


class KitError(Exception):
    """Its message says what is wrong, and what to do."""


@dataclass(frozen=True)
class Manifest:
    python: str  # such as 3.12
    cuda: int  # the major version
    machine: str
    digests: dict[str, str]

    @classmethod
    def of(cls, root: Path, python: str, cuda: int) -> Self:
        return cls(python, cuda, platform.machine(), _digests(root))

    @classmethod
    def read(cls, kit: Path) -> Self:
        try:
            return cls(**json.loads((kit / "manifest.json").read_text()))
        except (OSError, ValueError, TypeError):
            raise KitError(f"{kit} holds no whole kit. Run `make gpu-kit`.") from None

    def write(self, kit: Path) -> None:
        (kit / "manifest.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    def changed_sources(self, root: Path) -> list[str]:
        return [name for name, digest in _digests(root).items() if self.digests.get(name) != digest]

    def check_platform(self) -> None:
        if (sys.platform, platform.machine()) != ("linux", self.machine):
            raise KitError(
                f"The kit is for Linux on {self.machine}, and this is {sys.platform} on "
                f"{platform.machine()}. Build it on a machine like this one."
            )
        if self.python != this_python():
            raise KitError(
                f"The kit is for Python {self.python}, and {sys.executable} is {this_python()}. "
                f"Run it with the Python that has torch (`python{self.python} .gpu-kit/run`), or "
                f"build it again with `make gpu-kit KIT_PYTHON={this_python()}`."
            )


def this_python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _digests(root: Path) -> dict[str, str]:
    return {
        name: hashlib.sha256(b"".join(map(Path.read_bytes, sorted(root.glob(pattern))))).hexdigest()
        for name, pattern in _SOURCES.items()
    }
