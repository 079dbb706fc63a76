"""A worker's start-up as far as the check of its kernels, and a way into every Triton launch."""

import ast
import atexit
import functools
import inspect
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import media
import tiny
import towers
import variants
from engines import worker_settings
from gpu import DEVICE, ON_GPU
from published import K_QUANTS, STORED, quantize

from splitserve.entrypoints.worker.rank_setup import init_kernels, load_shard
from splitserve.kernels.cuda.common import elementwise
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.worker.kernel_check.run import check_kernels

_STORED = {"k-quants": K_QUANTS, "nvfp4": STORED / "NVFP4"}
_WRITERS = {
    "wide llama": lambda folder: variants.write(folder, "llama", intermediate_size=1024),
    "t5": media.write_t5,
    "whisper": media.write_whisper,
    "qwen2_vl": media.write_qwen2_vl,
    "gemma4": lambda folder: towers.write(folder, "gemma4"),
    "transformers": lambda folder: tiny.write_model(
        folder, "opt", ffn_dim=100, word_embed_proj_dim=32
    ),
}


@functools.cache
def checkpoint(name):
    """A family, one of `_STORED` or `_WRITERS`, or `family in format`. Tests share it."""
    if name in variants.FAMILIES | variants.HYBRIDS:
        return variants.folder_of(name)
    if name in _STORED:
        return _STORED[name]
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    if name in _WRITERS:
        return _WRITERS[name](folder)
    family, form = name.split(" in ")
    source = variants.write(folder / "source", family, intermediate_size=96, num_hidden_layers=2)
    return quantize(source, folder, form)[0]


def start(folder, *sets, group=None):
    """The model and its settings. A worker in the interpreter does not check itself."""
    given = worker_settings("kernels=triton", f"device={DEVICE}", "dtype=float16", *sets)
    kernels, settings = init_kernels(given, rank=0)
    model = load_shard(find_checkpoint(str(folder)), kernels, settings, group)
    if kernels.name == "triton" and not ON_GPU:
        check_kernels(model, settings)
    return model, settings


def around_launches(function):
    """A patch that calls `function(kernel, arguments, launch)`, with the arguments by name."""
    kind = type(elementwise._add)  # compiled or interpreted
    run = kind.run

    def patched(kernel, *args, grid, warmup, **options):
        named = dict(zip(inspect.signature(kernel.fn).parameters, args, strict=False)) | options
        function(kernel, named, lambda: run(kernel, *args, grid=grid, warmup=warmup, **options))

    return mock.patch.object(kind, "run", patched)


def kernels_in_the_source():
    paths = Path(elementwise.__file__).parents[1].rglob("*.py")
    trees = (ast.parse(path.read_text()) for path in paths)
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {call.args[0].id for call in calls if getattr(call.func, "id", "") == "launch"}
