"""Attention and whole steps on Llama-3-8B's shapes, against the card's own limits."""

from dataclasses import dataclass, replace

from report import Targets
from shapes import SHAPES, random_model

from splitserve.kernels.paged_kv import PagedKv
from splitserve.models.config.decoder_config import DecoderConfig
from splitserve.models.layers.decoder import Decoder

from .attention import BLOCK, Attention, random_pool
from .card import Card, Limits
from .steps import Steps

LLAMA = replace(SHAPES["Llama-3-8B"], max_positions=16384)
TOY_LLAMA = replace(
    LLAMA,
    vocab_size=300,
    hidden_size=32,
    intermediate_size=32,
    num_layers=1,
    num_heads=2,
    num_kv_heads=1,
    head_size=16,
    max_positions=256,
)
_NUM_DRAFTS = 4
_LAYER_BYTES = 1.05e9  # its weights, and its part of the pool
_OTHER_BYTES = 7e9  # the vocabulary's two matrices, graphs, and the fullest step


@dataclass(frozen=True)
class Sizes:
    """Each pair is (sequences, tokens in each)."""

    decodes: tuple[tuple[int, int], ...] = ((256, 512), (16, 8192))
    prompts: tuple[tuple[int, int], ...] = ((8, 1024), (1, 8192))
    longest_context: int = 32768
    long_batch: tuple[int, int] = (64, 2048)
    full_batch: tuple[int, int] = (256, 384)
    mixed_batch: tuple[int, int] = (32, 384)
    chunk_length: int = 64
    prefill_length: int = 8192
    pool_tokens: int = 147456  # the long batch, with room to grow
    num_steps: int = 50


TOY_SIZES = Sizes(((2, 32),), ((1, 32),), 32, (2, 2), (3, 2), (1, 2), 3, 4, 256, 1)


def measure(card: Card, targets: Targets) -> None:
    limits = card.measure_limits(targets)
    config, sizes = (TOY_LLAMA, TOY_SIZES) if card.is_toy else (_that_fits(card), Sizes())
    targets.note("Layers", config.num_layers)
    model = random_model(config, card.kernels, card.dtype)
    (group,) = model.cache_groups(BLOCK)
    kv = random_pool(card, group, sizes.pool_tokens)
    bench = Bench(card, kv, sizes, limits, targets)

    bench.measure_attention(config)
    plain_s = bench.measure_steps(model)
    with targets.attempt("Drafts"):
        bench.measure_drafts(model, plain_s)
    del model
    card.free_bytes()  # the card need not hold both models
    with targets.attempt("int8 weights"):
        bench.measure_int8(random_model(config, card.kernels, card.dtype, "int8"), plain_s)


def _that_fits(card: Card) -> DecoderConfig:
    num_layers = int((card.free_bytes() - _OTHER_BYTES) / _LAYER_BYTES)
    return replace(LLAMA, num_layers=max(1, min(LLAMA.num_layers, num_layers)))


@dataclass(frozen=True)
class Bench:
    card: Card
    kv: PagedKv
    sizes: Sizes
    limits: Limits
    targets: Targets

    def measure_attention(self, config: DecoderConfig) -> None:
        attention, targets = Attention(self.card, self.kv, config.num_heads), self.targets
        for count, length in self.sizes.decodes:
            with targets.attempt(name := f"Decode attention, {count} x {length}"):
                time_s = attention.seconds(count, length, 1)
                self._against_copy(name, self._kv_bytes(count * length), time_s, 85)
        length, few = self.sizes.longest_context, 1 + _NUM_DRAFTS
        with targets.attempt(name := f"Attention for {few} tokens over {length}"):
            ratio = attention.seconds(1, length, few) / attention.seconds(1, length, 1)
            targets.at_most(name, ratio, 1.5, "times one token's")
        for count, length in self.sizes.prompts:
            with targets.attempt(name := f"Prompt attention, {count} x {length}"):
                attention.measure_prompts(targets, name, count, length)

    def measure_steps(self, model: Decoder) -> float:
        """Returns the seconds of a step at batch 1."""
        sizes, targets = self.sizes, self.targets
        steps = Steps(model, self.kv, sizes.full_batch[0], sizes.num_steps)
        one_stream_s = self._decode(steps, model, 1, sizes.full_batch[1], 80)
        with targets.attempt("Decode step, long"):
            self._decode(steps, model, *sizes.long_batch, 75)

        count, length = sizes.full_batch
        with targets.attempt(name := f"Host time at batch {count}"):
            step = steps.decode(count, length)
            targets.note(f"Decode step, {count} x {length}: time", 1e3 * step.whole_s, "ms")
            targets.at_most(name, 100 * step.host_s / step.whole_s, 50, "% of the step")

        with targets.attempt(name := f"Prefill of {sizes.prefill_length} tokens"):
            time_s = self.card.seconds(steps.prefill(sizes.prefill_length))
            speed = _prefill_flops(model, sizes.prefill_length) / time_s
            targets.note(f"{name}: time", 1e3 * time_s, "ms")
            targets.at_least(
                name, 100 * speed / self.limits.flops_per_s, 65, "% of the matrix rate"
            )

        (count, length), chunk = sizes.mixed_batch, sizes.chunk_length
        with targets.attempt(name := f"{count} decodes with a chunk of {chunk}"):
            plain_s = steps.decode(count, length).whole_s
            self._against_plain(name, steps.decode(count, length, chunk).whole_s, plain_s)
        return one_stream_s

    def measure_drafts(self, model: Decoder, plain_s: float) -> None:
        steps = Steps(model, self.kv, 1, self.sizes.num_steps, _NUM_DRAFTS)
        time_s = steps.decode(1, self.sizes.full_batch[1]).whole_s
        self._against_plain(f"One sequence with {_NUM_DRAFTS} drafts", time_s, plain_s)

    def measure_int8(self, model: Decoder, plain_s: float) -> None:
        steps, name = Steps(model, self.kv, 1, self.sizes.num_steps), "One stream with int8 weights"
        time_s = steps.decode(1, self.sizes.full_batch[1]).whole_s
        self.targets.note(f"{name}: time", 1e3 * time_s, "ms")
        self.targets.at_least(name, plain_s / time_s, 1.6, "times bfloat16's speed")

    def _decode(self, steps: Steps, model: Decoder, count: int, length: int, goal: int) -> float:
        name, time_s = f"Decode step, {count} x {length}", steps.decode(count, length).whole_s
        weights_bytes = _layers_weights(model) + model.head.weight.numel()
        weights_bytes *= model.dtype.itemsize
        self.targets.note(f"{name}: time", 1e3 * time_s, "ms")
        self._against_copy(name, weights_bytes + self._kv_bytes(count * length), time_s, goal)
        return time_s

    def _kv_bytes(self, num_tokens: int) -> int:
        return num_tokens * self.kv.group.block_size_bytes // BLOCK

    def _against_copy(self, name: str, size_bytes: int, time_s: float, target: int) -> None:
        share = size_bytes / time_s / self.limits.bytes_per_s
        self.targets.at_least(name, 100 * share, target, "% of the copy's bandwidth")

    def _against_plain(self, name: str, time_s: float, plain_s: float) -> None:
        self.targets.note(f"{name}: time", 1e3 * time_s, "ms")
        self.targets.at_most(name, time_s / plain_s, 1.25, "times the plain step")


def _layers_weights(model: Decoder) -> int:
    config = model.config
    heads_width = 2 * (config.num_heads + config.num_kv_heads) * config.head_size
    return config.num_layers * config.hidden_size * (heads_width + 3 * config.intermediate_size)


def _prefill_flops(model: Decoder, length: int) -> int:
    """Attention has two products, each over half of the square."""
    config = model.config
    attention = config.num_layers * config.num_heads * config.head_size * length
    return 2 * length * (_layers_weights(model) + attention)
