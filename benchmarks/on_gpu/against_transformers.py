"""Whole generations by the engine and by transformers, from one checkpoint."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
from report import Targets
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from splitserve.core.config.settings import WorkerSettings
from splitserve.engine.build import allocate_kv, build_engine, with_defaults_for
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import load_model

from .card import Card
from .checkpoint import random_checkpoint

_THEIR_BLOCK = 256  # tokens, by default. A prompt and its output fill one.


class Sizes(NamedTuple):
    num_streams: int
    prompt_length: int
    output_length: int


def measure(card: Card, targets: Targets) -> None:
    sizes = Sizes(2, 2, 2) if card.is_toy else Sizes(64, 128, 128)
    choose = random.Random(0).choices
    prompts = [choose(range(256), k=sizes.prompt_length) for _ in range(sizes.num_streams)]
    with random_checkpoint(card) as folder:
        one_s, many_s = _time_engine(card, folder, [prompts[:1], prompts], sizes)
        card.free_bytes()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=card.dtype).to(card.device)

    def report(name: str, num_streams: int, ours_s: float, theirs_s: float, target: int) -> None:
        for who, time_s in (("splitserve", ours_s), ("transformers", theirs_s)):
            targets.note(f"{name}: {who}", num_streams * sizes.output_length / time_s, "tokens/s")
        targets.at_least(name, theirs_s / ours_s, target, "times its speed")

    with targets.attempt(name := "One stream, against compiled generate"):
        report(name, 1, one_s, _time_generate(card, model, prompts[0], sizes), 1)
    with targets.attempt(name := f"{sizes.num_streams} streams, against generate_batch"):
        report(name, len(prompts), many_s, _time_generate_batch(card, model, prompts, sizes), 2)


def _time_engine(
    card: Card, folder: Path, batches: list[list[list[int]]], sizes: Sizes
) -> list[float]:
    cache = {"enable_block_reuse": False, "max_tokens": 2 * sizes.num_streams * _THEIR_BLOCK}
    given = {"max_batch_size": sizes.num_streams, "kv_cache_config": cache}
    settings = with_defaults_for(card.kernels, WorkerSettings.model_validate(given))
    model = load_model(find_checkpoint(str(folder)), card.kernels)
    engine = build_engine(model, allocate_kv(model, settings), settings)

    def generate(prompts: list[list[int]]) -> None:
        states = [RequestState(EngineRequest(prompt, sizes.output_length)) for prompt in prompts]
        for state in states:
            engine.add_request(state)
        while engine.step():
            engine.scheduler.take_outputs()
        _check_lengths([s.sequences[0].num_output_tokens for s in states], len(prompts), sizes)

    return [card.seconds(lambda prompts=prompts: generate(prompts)) for prompts in batches]


def _time_generate(card: Card, model: Any, prompt: list[int], sizes: Sizes) -> float:
    """On a GPU, a static cache makes it compile its decode step, and replay that as a graph."""
    inputs = torch.tensor([prompt], device=card.device)
    config = GenerationConfig(max_new_tokens=sizes.output_length, cache_implementation="static")

    def generate() -> None:
        (tokens,) = model.generate(inputs, config, attention_mask=torch.ones_like(inputs))
        _check_lengths([len(tokens) - len(prompt)], 1, sizes)

    return card.seconds(generate)


def _time_generate_batch(card: Card, model: Any, prompts: list[list[int]], sizes: Sizes) -> float:
    """Its manager is kept, so that only the first call allocates a cache and records graphs."""
    config = GenerationConfig(max_new_tokens=sizes.output_length, eos_token_id=-1)
    batching = ContinuousBatchingConfig(
        num_blocks=2 * len(prompts),
        max_batch_tokens=len(prompts) * sizes.prompt_length,
        allow_block_sharing=False,
    )

    def generate() -> None:
        outputs = model.generate_batch(prompts, config, batching, persistent_manager=True)
        _check_lengths([len(o.generated_tokens) for o in outputs.values()], len(prompts), sizes)

    try:
        return card.seconds(generate)
    finally:
        model.destroy_cached_continuous_batching_manager()


def _check_lengths(lengths: list[int], num_streams: int, sizes: Sizes) -> None:
    """Each of the three logs an error, and returns early with what it has."""
    if lengths != [sizes.output_length] * num_streams:
        raise RuntimeError(f"the outputs have {lengths} tokens, and not {sizes.output_length} each")
