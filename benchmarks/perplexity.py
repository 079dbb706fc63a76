"""What 8 bits cost in perplexity, against bfloat16. Exits with 1 if that is over 2 %.

The text is cut into windows that share no context. Every position but a window's first counts, and
reads the keys and values before it from the cache, as they are stored.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from peers.prose import python_reference
from report import Targets
from tokenizers import Tokenizer
from torch import Tensor

from splitserve.core.config.settings import DEFAULT_MODEL, Quantization
from splitserve.core.utils import machine
from splitserve.kernels.interface import PagedBatch
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.layers.model import Inputs, Model
from splitserve.models.loader.load import load_model

WINDOW_TOKENS = 1024
FORMATS: dict[str, tuple[Quantization | None, str]] = {
    "bfloat16": (None, "auto"),
    "int8 weights": ("int8", "auto"),
    "int8 KV": (None, "int8"),
    "int8 weights and KV": ("int8", "int8"),
}


def log_probs(model: Model, kv_dtype: str, token_ids: list[int]) -> Tensor:
    """Of each token after the first, given those before it."""
    device, length = model.kernels.device, len(token_ids)
    groups = model.cache_groups(32, kv_dtype)
    pools = [PagedKv.allocate(group, -(-length // 32), device) for group in groups]
    ids, ends = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in (token_ids, [0, length])
    )
    positions = torch.arange(length, dtype=torch.int32, device=device)
    rows = torch.zeros_like(ids)
    batches = [PagedBatch(kv, positions[None], positions, rows, ends) for kv in pools]
    logits = model.logits(model.forward(Inputs(ids, positions, batches, positions[:-1])))
    return model.kernels.log_probs(logits, ids[1:])


def perplexity(
    checkpoint: Checkpoint,
    quantization: Quantization | None,
    kv_dtype: str,
    windows: list[list[int]],
    num_skipped: int = 0,
    dtype: str = "bfloat16",
) -> float:
    kernels = select_kernels("auto", machine.num_cores(), "auto")
    model = load_model(checkpoint, kernels, dtype, quantization=quantization)
    scores = torch.cat([log_probs(model, kv_dtype, window)[num_skipped:] for window in windows])
    return math.exp(-scores.double().mean())


def encode(checkpoint: Checkpoint, text: str) -> list[int]:
    return Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids


def of_second_halves(
    checkpoint: Checkpoint,
    quantization: Quantization | None,
    text: str,
    length: int,
    count: int,
    dtype: str = "bfloat16",
) -> float:
    """Of the text's first windows, which are the positions that llama-perplexity scores."""
    ids = encode(checkpoint, text)
    windows = [ids[i : i + length] for i in range(0, len(ids) - length + 1, length)][:count]
    return perplexity(checkpoint, quantization, "auto", windows, length // 2, dtype)


def measure(name: str, text: str, num_windows: int) -> dict[str, float]:
    """Each format's perplexity, on windows spread evenly over the text."""
    checkpoint = find_checkpoint(name)
    ids = encode(checkpoint, text)
    stride = max(WINDOW_TOKENS, len(ids) // num_windows)
    windows = [ids[i : i + WINDOW_TOKENS] for i in range(0, len(ids) - 1, stride)][:num_windows]
    return {label: perplexity(checkpoint, *each, windows) for label, each in FORMATS.items()}


def run(model: str, targets: Targets, text: str | None = None, num_windows: int = 8) -> None:
    (_, exact), *others = measure(model, text or python_reference(), num_windows).items()
    for label, value in others:
        name = f"Perplexity, {label}: {value:.3f} over {exact:.3f}"
        targets.at_most(name, 100 * (value / exact - 1), 2, "%")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="UTF-8. The default is Python's own reference.")
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else None
    targets = Targets()
    run(arguments.model, targets, text, arguments.windows)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
