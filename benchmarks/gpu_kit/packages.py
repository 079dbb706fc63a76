"""Which packages the kit carries, and which it counts on the GPU machine to have."""

import re
from pathlib import Path

from .manifest import KitError

# With NIXL and setuptools. A machine may have some, but too old for the others.
CARRIED = """
    annotated-types anyio cachetools charset-normalizer fastapi grpcio grpcio-health-checking
    grpcio-reflection h11 httpcore2 httptools httpx2 idna jiter llguidance msgspec openai
    opentelemetry-api protobuf pydantic pydantic-core python-multipart sniffio starlette truststore
    typing-extensions typing-inspection uvicorn xxhash
    """.split()  # noqa: SIM905

# What splitserve and tests/cuda import, and then what those do. The rehearsal can see no others.
EXPECTED = """
    aiohttp annotated-doc click huggingface-hub hypothesis jinja2 numpy packaging pillow pip
    prometheus-client psutil pytest pytest-timeout pytest-xdist pyyaml regex rich safetensors
    sortedcontainers tokenizers torch transformers triton typer uvloop
    """.split()  # noqa: SIM905
THEIR_NEEDS = """
    aiohappyeyeballs aiosignal attrs certifi colorama execnet filelock frozenlist fsspec hf-xet
    httpcore httpx iniconfig kernels markdown-it-py markupsafe mdurl mpmath multidict networkx
    pluggy propcache pygments shellingham sympy tomlkit tqdm yarl
    """.split()  # noqa: SIM905

# These are imported only to read traces and draw charts, and no stage does either.
NOT_NEEDED = ("babel", "matplotlib", "python-dateutil")


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def pinned(root: Path, names: list[str], cuda: int) -> list[str]:
    """Requirements for these packages and NIXL, at the versions in the lock file."""
    lines = (root / "requirements.lock").read_text()
    versions = {normalized(n): v for n, v in re.findall(r"^([\w.-]+)==(\S+)", lines, re.MULTILINE)}
    # NIXL's builds share their version, and the lock file need not have all of them.
    nixl_version = next(v for name, v in versions.items() if name.startswith("nixl-cu"))
    wanted = list(dict.fromkeys(map(normalized, names)))
    if unknown := [name for name in wanted if name not in versions]:
        raise KitError(f"requirements.lock has no version of {', '.join(unknown)}.")
    return [f"nixl-cu{cuda}=={nixl_version}", *(f"{name}=={versions[name]}" for name in wanted)]
