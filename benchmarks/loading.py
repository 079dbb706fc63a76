"""A rank's peak resident memory while it loads. Exits with 1 if that is over 1.3 times its shard.

Each rank loads in a fresh process on Linux. The runtime's memory, which is taken off, is what that
process holds once it has loaded a model of next to no size, and read the real one's config.
"""

import argparse
import functools
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch
from report import Targets, describe_machine

from splitserve.core.config.parallel import ParallelConfig, Shard
from splitserve.core.config.settings import DEFAULT_MODEL, Quantization
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import check_layout, load_model

MAX_SEQ_LEN = 1024
LAYOUTS = {
    "whole": ParallelConfig(),
    "TP3": ParallelConfig(3),
    "TP4": ParallelConfig(4),
    "PP4": ParallelConfig(pipeline_size=4),
    "TP2 x PP2": ParallelConfig(2, 2),
    "TP4, EP4": ParallelConfig(4, expert_size=4),
}
# Qwen3-30B-A3B's widths, with fewer layers, experts and tokens.
MIXTURE = {
    "vocab_size": 32768,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 16,
    "moe_intermediate_size": 768,
}
NEXT_TO_NOTHING = MIXTURE | {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1}


def write_mixture(folder: Path, sizes: dict[str, int]) -> str:
    import transformers  # only here, so that no rank has its modeling code

    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    model = model.bfloat16().to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(folder)
    return str(folder)


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def measure(
    model: str, small: str, shard: Shard, quantization: Quantization | None
) -> tuple[int, int]:
    """How far its memory rose above the runtime's, and the bytes of the weights that it keeps."""
    load = functools.partial(load_model, max_seq_len=MAX_SEQ_LEN, quantization=quantization)
    load(find_checkpoint(small), select_kernels("auto", 1, "cpu"))
    checkpoint, kernels = find_checkpoint(model), select_kernels("auto", 1, "cpu")
    check_layout(checkpoint, shard.layout)  # transformers imports code to read some configs
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    runtime = resident_bytes("VmRSS")
    loaded = load(checkpoint, kernels, shard=shard, sum_over_ranks=torch.clone)  # it never sums
    return resident_bytes("VmHWM") - runtime, sum(x.nbytes for x in loaded.parameters.tensors())


def run(
    models: dict[str, str], small: str, quantization: Quantization | None, targets: Targets
) -> None:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["splitserve.models.loader.load"])
    with processes.Pool(1, maxtasksperchild=1) as pool:
        for name, model in models.items():
            for label, layout in LAYOUTS.items():
                try:
                    check_layout(find_checkpoint(model), layout)
                except SetupError:
                    continue
                tasks = [(model, small, shard, quantization) for shard in layout.shards()]
                ranks = pool.starmap(measure, tasks, chunksize=1)
                peak, shard = max(ranks, key=lambda rank: rank[0] / rank[1])
                title = f"{name}, {label}: {peak >> 20} of {shard >> 20} MiB"
                targets.at_most(title, peak / shard, 1.3, "x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="By default, SmolLM2 and a mixture of experts.")
    parser.add_argument("--quantization", choices=["int8"])
    arguments, targets = parser.parse_args(), Targets()
    print(describe_machine())
    print("For each layout, the rank whose peak is highest beside its shard.")
    with tempfile.TemporaryDirectory() as folder:
        small = write_mixture(Path(folder, "small"), NEXT_TO_NOTHING)
        if arguments.model:
            models = {Path(arguments.model).name: arguments.model}
        else:
            models = {"SmolLM2": DEFAULT_MODEL, "MoE": write_mixture(Path(folder, "moe"), MIXTURE)}
        run(models, small, arguments.quantization, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
