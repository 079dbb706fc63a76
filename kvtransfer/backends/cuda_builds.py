"""Choosing the builds of NIXL and ucxx whose CUDA major version matches torch's.

UCX tells GPU memory from the host's with hooks that link to its own build's CUDA runtime, and the
only runtime in the process is torch's. Without them it takes all memory for the host's, unless its
cache of memory types is off and it asks the driver instead.
"""

import importlib.util
import os

import torch

from ...core.utils.gpus import visible_gpus

NIXL_VERSION = "1.5.1"
_MAJORS = (12, 13)


def wanted_major() -> int:
    """The CUDA major version nearest to torch's. With a CPU-only torch, any build would do."""
    own = _torchs_major() or _MAJORS[0]
    return min(_MAJORS, key=lambda major: abs(major - own))


def installed_nixl_major() -> int | None:
    """The build to load. The builds' libraries have the same names, so a process takes only one."""
    majors = sorted(_MAJORS, key=lambda major: major != wanted_major())
    return next((major for major in majors if importlib.util.find_spec(f"nixl_cu{major}")), None)


def nixl_mismatch() -> str:
    """Empty unless the build that is loaded is for another CUDA than torch is."""
    if _torchs_major() is None or (major := installed_nixl_major()) in (None, wanted_major()):
        return ""
    return f"NIXL is built for CUDA {major} and torch for CUDA {torch.version.cuda}"


def how_to_install_nixl() -> str:
    return f"pip install nixl-cu{wanted_major()}=={NIXL_VERSION}"


def how_to_install_ucxx() -> str:
    """The other build needs CUDA bindings that torch's requirements rule out."""
    return f"pip install 'splitserve[{'ucxx' if wanted_major() == 12 else 'ucxx-cu13'}]'"


def turn_off_memtype_cache() -> None:
    """Call before any copy of UCX is loaded, which reads this once. The user's choice stands."""
    if torch.version.cuda is not None and visible_gpus():
        os.environ.setdefault("UCX_MEMTYPE_CACHE", "n")


def _torchs_major() -> int | None:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
