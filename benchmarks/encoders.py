"""Models with encoders at 8 clients, against transformers, and what a repeated image saves.

Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from report import Targets, describe_machine

from splitserve.client import Client
from splitserve.core.utils import machine
from splitserve.loadtest.fleet import start_fleet
from splitserve.v1.media_pb2 import Media

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NUM_CLIENTS = 8
FLEETS = ("1M", "1P1D")
_QUESTION = {"type": "text", "text": "Describe this image."}
_seeds = itertools.count()  # no input comes twice, so nothing is cached


class Workload(NamedTuple):
    model: str
    num_output_tokens: int
    make_input: Callable[[], Any]
    ours: Callable[[Any], tuple[Any, dict[str, Any]]]  # a prompt and options
    theirs: Callable[[Any, list[Any]], dict[str, Any]]  # from a processor and a batch


def _image() -> bytes:
    coarse = np.random.default_rng(next(_seeds)).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _chat(image: bytes, longest_edge: int = 512) -> tuple[Any, dict[str, Any]]:
    messages = [{"role": "user", "content": [{"type": "image"}, _QUESTION]}]
    return messages, {"media": [Media(data=image, longest_edge=longest_edge)]}


def _their_chats(processor: Any, images: list[bytes]) -> dict[str, Any]:
    text = processor.apply_chat_template(_chat(b"")[0], add_generation_prompt=True)
    opened = [[Image.open(io.BytesIO(each))] for each in images]
    options = {"size": {"longest_edge": 512}, "return_tensors": "pt"}
    return processor(text=[text] * len(images), images=opened, **options)


WORKLOADS = {
    "smolvlm": Workload(SMOLVLM, 128, _image, _chat, _their_chats),
    "t5": Workload(
        "google/flan-t5-small",
        128,
        lambda: np.random.default_rng(next(_seeds)).integers(3, 32000, 256).tolist(),
        lambda token_ids: (token_ids, {}),
        lambda _, batch: {"input_ids": torch.tensor(batch)},
    ),
    "whisper": Workload(
        "openai/whisper-tiny",
        96,
        lambda: np.random.default_rng(next(_seeds)).normal(0, 0.1, 480_000).astype(np.float32),
        lambda samples: ([], {"media": [samples]}),
        lambda processor, batch: processor(batch, sampling_rate=16000, return_tensors="pt"),
    ),
}


@contextlib.contextmanager
def _client(spec: str, model: str) -> Iterator[Client]:
    with start_fleet(spec, model, ()) as fleet, Client(fleet.grpc_address) as client:
        yield client


def _serve(client: Client, work: Workload, batch: list[Any], num_tokens: int) -> None:
    results = [
        client.generate(prompt, max_tokens=num_tokens, ignore_eos=True, **options)
        for prompt, options in map(work.ours, batch)
    ]
    assert all(each.result().usage.completion_tokens == num_tokens for each in results)


def _peer(work: Workload) -> Callable[[list[Any], int], None]:
    """One batch of all clients, in float32, which is the faster on a CPU without bfloat16."""
    kind = getattr(
        transformers, transformers.AutoConfig.from_pretrained(work.model).architectures[0]
    )
    model = kind.from_pretrained(work.model, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(work.model)

    def generate(batch: list[Any], num_tokens: int) -> None:
        options = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        transformers.GenerationMixin.generate(model, **work.theirs(processor, batch), **options)

    return generate


def _race(name: str, clients: dict[str, Client], num_rounds: int, targets: Targets) -> None:
    work = WORKLOADS[name]
    contenders = {"transformers": _peer(work)}
    for spec, client in clients.items():
        contenders[spec] = lambda batch, count, own=client: _serve(own, work, batch, count)
    speeds: dict[str, list[float]] = {each: [] for each in contenders}
    for run in contenders.values():
        run([work.make_input()], 2)
    for _, (contender, run) in itertools.product(range(num_rounds), contenders.items()):
        batch, start_s = [work.make_input() for _ in range(NUM_CLIENTS)], time.perf_counter()
        run(batch, work.num_output_tokens)
        num_tokens = NUM_CLIENTS * work.num_output_tokens
        speeds[contender].append(num_tokens / (time.perf_counter() - start_s))
    print(", ".join(f"{k} {statistics.median(v):.1f}" for k, v in speeds.items()), "tokens/s")
    ratios = {s: np.median(np.divide(speeds[s], speeds["transformers"])) for s in clients}
    targets.at_least(f"{name}, a mixed worker", float(ratios["1M"]), 2, "x")
    targets.at_least(f"{name}, 1P1D", float(ratios["1P1D"]), 2, "x")


def _repeat_an_image(client: Client, targets: Targets) -> None:
    def first_token_s(prompt: Any, options: dict[str, Any]) -> float:
        start_s = time.perf_counter()
        next(iter(result := client.generate(prompt, max_tokens=2, **options)))
        elapsed_s = time.perf_counter() - start_s
        result.result()
        return elapsed_s

    for title, longest_edge in (("one tile", 512), ("13 tiles", 0)):
        request = _chat(_image(), longest_edge)
        cold_s, *again_s = (first_token_s(*request) for _ in range(4))
        print(
            f"An image of {title}: {cold_s:.2f} s cold, and {statistics.median(again_s):.3f} again"
        )
        targets.at_most(f"Again, {title}", 100 * statistics.median(again_s) / cold_s, 10, "%")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options, targets = parser.parse_args(), Targets()
    print(describe_machine())
    torch.set_num_threads(machine.num_cores())
    transformers.logging.set_verbosity_error()
    for name in options.models:
        with contextlib.ExitStack() as stack:
            model = WORKLOADS[name].model
            clients = {spec: stack.enter_context(_client(spec, model)) for spec in FLEETS}
            _race(name, clients, options.rounds, targets)
            if model == SMOLVLM:
                _repeat_an_image(clients["1P1D"], targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
