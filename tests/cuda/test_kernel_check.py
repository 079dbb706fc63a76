"""A worker stops at a wrong kernel, and starts with the setting that it names."""

import gc
import logging
import re
import weakref

import pytest
import torch
from checked_start import around_launches, checkpoint, kernels_in_the_source, start
from gpu import HAS_FP8, ON_GPU

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.worker.kernel_check.run import check_kernels

# Rows that belong to another rank's experts are left unwritten, and numpy computes with them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

INT8, INT8_KV = "quantization=int8", "kv_cache_config.dtype=int8"
LORA, DETERMINISTIC = "enable_lora=true", "deterministic=true"
GPTQ, FP8 = "mixtral in gptq, desc_act", "llama in fp8, by block"
# For each kernel: where it writes, what the error calls it, and a worker that launches it.
KERNELS = {
    "_activate": ("out", "activations", "llama"),
    "_add": ("total", "adding", "gpt2"),
    "_add_choices": ("out", "experts with", "mixtral"),
    "_add_norm": ("out", "norms", "llama"),
    "_add_splits": ("out", "products with 64 x 1024 int8", "wide llama", INT8),
    "_attend_to_latent_split": ("log_totals", "decode latent attention", "deepseek_v3"),
    "_attend_to_split": ("log_totals", "decode attention", "llama"),
    "_causal_conv": ("out", "convolutions", "lfm2"),
    "_embed_codes": ("out", "embeddings in 6-bit coded", "k-quants"),
    "_expand": ("out", "LoRAs", "llama", LORA),
    "_gate": ("out", "gates", "lfm2"),
    "_gated_norm": ("out", "gated norms", "qwen3_next"),
    "_grouped_matmul": ("out", "experts with", "mixtral"),
    "_latent_cache_write": ("layer", "rotating and storing latents", "deepseek_v3"),
    "_log_probs": ("out", "log-probs", "llama"),
    "_matmul": ("out", "products with 128 x 64 float16", "llama", DETERMINISTIC),
    "_mean_squares": ("out", "squares across heads", "olmo2"),
    "_merge_splits": ("out", "decode attention", "llama"),
    "_move_blocks": ("staging", "moving blocks to staging", "llama"),
    "_narrow_to_fp8": ("out", "products with 128 x 64 FP8", FP8),
    "_norm_across_heads": ("qkv", "norms across heads", "olmo2"),
    "_ragged_attention": ("out", "prefill attention", "llama"),
    "_ragged_latent_attention": ("out", "prefill latent attention", "deepseek_v3"),
    "_reorder": ("out", "products with 128 x 64 four-bit", GPTQ),
    "_rescale": ("x", "scaling", "gemma2", "dtype=float32"),
    "_rotary_cache_write": ("layer", "rotating and storing KV", "llama"),
    "_route": ("weights", "choosing experts", "mixtral"),
    "_sample": ("token_ids", "sampling", "llama"),
    "_scan": ("states", "recurrent scans", "qwen3_next"),
    "_shrink": ("inner", "LoRAs", "llama", LORA),
    "_sort_choices": ("counts", "experts with", "mixtral"),
    "_span_attention": ("out", "attention over spans", "whisper"),
    "_take_rows": ("out", "embeddings", "llama"),
}


def spoiling(name, output, spoil, only=lambda arguments: True):
    """`spoil` gets the last 16 elements that each launch has written, and what they were before."""

    def around(kernel, arguments, launch):
        if kernel.__name__ != name or not only(arguments):
            launch()
            return
        tensor = arguments[output]
        bits = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
        before = bits.clone()
        launch()
        if ON_GPU:
            torch.cuda.synchronize()  # staging is the host's
        at = tuple((bits != before).nonzero()[-16:].T)
        values = (x[at].view(tensor.dtype).float() for x in (bits, before))
        bits[at] = spoil(*values).to(tensor.dtype).view(bits.dtype)

    return around_launches(around)


def halve(values, before):
    return values / 2


def refusal(name, *sets):
    with pytest.raises(SetupError) as raised:
        start(checkpoint(name), *sets)
    return str(raised.value)


def hints_in(message):
    named = re.search(r"\. Set (.*) to avoid it", message)[1]
    return [each.replace(": ", "=") for each in named.split(" and ")]


def test_a_fault_is_planted_in_every_kernel():
    assert set(KERNELS) == kernels_in_the_source()


@pytest.mark.parametrize("name", [name for name in KERNELS if HAS_FP8 or "fp8" not in name])
def test_a_few_wrong_elements_from_any_kernel_stop_the_worker(name):
    output, words, *worker = KERNELS[name]
    with spoiling(name, output, halve):
        message = refusal(*worker)
    card = torch.cuda.get_device_name() if ON_GPU else "CPU"
    assert message.startswith(f"The kernel for {words}")
    assert re.search(
        rf"is wrong on this {re.escape(card)}: (it is [\d.]+% off|\d+ of|it gives)", message
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda values, before: values.roll(1), "off the reference"),
        (lambda values, before: values * 1.1, "off the reference"),
        (lambda values, before: values * torch.nan, "NaN"),
        (lambda values, before: before, "is wrong"),
    ],
    ids=["misplaced", "a tenth off", "NaN", "unwritten"],
)
def test_each_kind_of_fault_is_seen_in_the_last_row_of_the_tallest_tile(spoil, words):
    with spoiling("_matmul", "out", spoil, lambda given: given["num_rows"] > 128):
        assert words in refusal("llama", INT8)


def test_a_write_into_another_layers_kv_is_seen():
    def also_before_its_layer(kernel, arguments, launch):
        launch()
        if kernel.__name__ == "_rotary_cache_write":
            layer = arguments["layer"]
            layer.as_strided([1], [1], layer.storage_offset() - 1).fill_(1)

    with around_launches(also_before_its_layer):
        assert "other layers differ" in refusal("llama")


@pytest.mark.parametrize("layout", ["token-major", "packed"])
def test_a_wrong_move_from_staging_is_seen_in_either_layout(layout):
    def is_faulty(arguments):
        return not arguments["IS_GATHER"] and bool(arguments["PACK"]) == (layout == "packed")

    with spoiling("_move_blocks", "pool", halve, is_faulty):
        assert f"moving {layout} blocks from staging is wrong" in refusal("llama")


@pytest.mark.parametrize("setting", ["top_ks", "top_ps", "min_ps", "temperatures"])
def test_a_sampler_that_ignores_a_setting_is_seen(setting):
    def ignoring(kernel, arguments, launch):
        if kernel.__name__ == "_sample":
            arguments[setting].fill_(setting == "top_ps")
        launch()

    with around_launches(ignoring):
        assert "tokens differ" in refusal("llama")


@pytest.mark.parametrize(
    ("name", "dtype", "worker", "hints"),
    [
        ("_attend_to_split", None, ["llama"], [DETERMINISTIC]),
        ("_matmul", None, ["llama", DETERMINISTIC], ["deterministic=false"]),
        (
            "_matmul",
            None,
            ["llama", INT8, DETERMINISTIC],
            ["quantization=null", "deterministic=false"],
        ),
        ("_take_rows", torch.int8, ["transformers", INT8], ["quantization=null"]),
        ("_rotary_cache_write", torch.int8, ["llama", INT8_KV], ["kv_cache_config.dtype=auto"]),
        ("_shrink", None, ["llama", LORA], ["enable_lora=false"]),
        ("_add_norm", None, ["llama", DETERMINISTIC], ["kernels=reference", "deterministic=false"]),
        ("_reorder", None, [GPTQ], ["kernels=reference"]),
    ],
)
def test_the_setting_that_is_named_avoids_the_kernel(name, dtype, worker, hints):
    def is_faulty(arguments):
        return dtype is None or dtype in [getattr(x, "dtype", None) for x in arguments.values()]

    with spoiling(name, KERNELS[name][0], halve, is_faulty):
        assert hints_in(refusal(*worker)) == hints
        start(checkpoint(worker[0]), *worker[1:], *hints)


def test_a_transformers_model_is_not_told_to_be_deterministic_which_it_cannot_be():
    with spoiling("_merge_splits", "out", halve):
        assert hints_in(refusal("transformers")) == ["kernels=reference"]
        start(checkpoint("transformers"), "kernels=reference")


def test_a_wrong_product_of_the_librarys_is_avoided_by_our_own(monkeypatch):
    linear = TritonKernels.linear

    def spoilt(kernels, x, layer):
        return linear(kernels, x, layer) * (1 if kernels.is_batch_invariant else 1.1)

    monkeypatch.setattr(TritonKernels, "linear", spoilt)
    message = refusal("llama")
    assert "(cuBLAS) is wrong" in message
    start(checkpoint("llama"), *hints_in(message))


def test_a_draft_models_kernels_are_checked_too():
    draft = f"decoding_type: DraftTarget, speculative_model: {checkpoint('gpt2')}"
    with spoiling("_add", "total", halve):
        assert "adding is wrong" in refusal("llama", f"speculative_config={{{draft}}}")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            ValueError("no such instruction\nat line 3"),
            r"The kernel for decode attention fails on this .*: ValueError: no such instruction\. "
            r"Set deterministic: true to avoid it\.",
        ),
        (
            torch.OutOfMemoryError("CUDA out of memory."),
            r"The GPU ran out of memory while checking decode attention\. Use a smaller model, .*",
        ),
    ],
)
def test_a_kernel_that_raises_stops_the_worker_with_one_line(error, message):
    def raising(kernel, arguments, launch):
        if kernel.__name__ == "_attend_to_split":
            raise error
        launch()

    with around_launches(raising):
        assert re.fullmatch(message, refusal("llama"))


def test_it_leaves_nothing_changed_or_allocated_and_logs_one_line(caplog):
    model, settings = start(checkpoint(GPTQ), DETERMINISTIC)
    weights, inputs = [x.clone() for x in model.parameters.tensors()], []
    state, own = torch.get_rng_state(), {x.data_ptr() for x in model.parameters.tensors()}

    def noting(kernel, arguments, launch):
        for x in arguments.values():
            if isinstance(x, torch.Tensor) and x.data_ptr() not in own:
                inputs.append(weakref.ref(x if x._base is None else x._base))
        launch()

    caplog.clear()
    gc.disable()  # as it is while a worker loads
    try:
        with around_launches(noting), caplog.at_level(logging.INFO, "splitserve"):
            check_kernels(model, settings)
        assert inputs
        assert not [each() for each in inputs if each() is not None]
    finally:
        gc.enable()
    assert all(map(torch.equal, weights, model.parameters.tensors()))
    assert [int(load.sum()) for load in model.expert_loads.values()] == [0, 0]
    assert torch.equal(torch.get_rng_state(), state)
    (line,) = caplog.messages
    assert re.fullmatch(r"The kernels passed \d\d checks against the reference in [\d.]+ s.*", line)
