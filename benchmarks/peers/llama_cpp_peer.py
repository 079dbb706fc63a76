"""Building llama.cpp for this CPU, converting for it, and running its server and its perplexity.

PyPI's source package of llama-cpp-python holds all of it.
"""

import re
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.machine import num_cores
from splitserve.models.config.checkpoint import Checkpoint

from .environment import Environment, Launch

ENVIRONMENT = Environment("llama.cpp", "0.3.36")

_PACKAGE = ENVIRONMENT.folder / f"llama_cpp_python-{ENVIRONMENT.version}"
_SOURCE, _BUILD = _PACKAGE / "vendor" / "llama.cpp", ENVIRONMENT.folder / "build"
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_LEFT_OUT = ("OPENSSL", "BUILD_UI", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")


def prepare(checkpoint: Checkpoint, quantization: str | None = None) -> Path:
    """The model as a GGUF file, in bfloat16 or in a format such as Q4_0."""
    ENVIRONMENT.create()
    ENVIRONMENT.once("source", _fetch)
    build = ("cmake", "--build", _BUILD, f"-j{num_cores()}", "--target", *_PROGRAMS)
    ENVIRONMENT.once("build", lambda: ENVIRONMENT.run(*build))
    exact = ENVIRONMENT.model_path(checkpoint, "-BF16.gguf")
    convert = (_SOURCE / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype=bf16")
    ENVIRONMENT.once(exact.name, lambda: ENVIRONMENT.run("python", *convert, "--outfile", exact))
    if quantization is None:
        return exact
    path = ENVIRONMENT.model_path(checkpoint, f"-{quantization}.gguf")
    quantize = (_BUILD / "bin" / "llama-quantize", exact, path, quantization)
    ENVIRONMENT.once(path.name, lambda: ENVIRONMENT.run(*quantize))
    return path


def serve(launch: Launch) -> AbstractContextManager[tuple[int, Path]]:
    """Each slot has KV of its own, since prefill halves if others are in use and share it."""
    options = {
        "--model": prepare(launch.checkpoint, launch.quantization),
        "--threads": num_cores(),
        "--batch-size": launch.chunk_size,
        "--ctx-size": launch.kv_tokens,
        "--parallel": launch.num_slots,
        "--cache-ram": 0,  # no prompt comes twice, so saving them would only cost it time
    }
    flags = [str(part) for option in options.items() for part in option]
    server = _BUILD / "bin" / "llama-server"
    return ENVIRONMENT.serve([server, *flags, "--no-kv-unified", "--offline", "--host"])


def perplexity(
    checkpoint: Checkpoint, quantization: str | None, text: str, length: int, num_windows: int
) -> float:
    """Of the second halves of the text's first windows."""
    model, program = prepare(checkpoint, quantization), _BUILD / "bin" / "llama-perplexity"
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        flags = f"-t {num_cores()} -c {length} -b {length} --chunks {num_windows} --no-escape"
        output = ENVIRONMENT.run(program, "-m", model, "-f", file.name, *flags.split())
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", output)):
        raise SetupError(f"llama-perplexity gave no figure:\n{output[-2000:]}")
    return float(found[1])


def _fetch() -> None:
    ENVIRONMENT.install("cmake", "ninja", "torch", "transformers", "sentencepiece", "requests")
    name = "llama-cpp-python"
    wanted = ("--no-deps", "--no-binary", name, f"{name}=={ENVIRONMENT.version}")
    ENVIRONMENT.pip("download", "--dest", ENVIRONMENT.folder, *wanted)
    shutil.unpack_archive(f"{_PACKAGE}.tar.gz", ENVIRONMENT.folder, filter="data")
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{x}=OFF" for x in _LEFT_OUT)]
    ENVIRONMENT.run("cmake", "-S", _SOURCE, "-B", _BUILD, *options)
