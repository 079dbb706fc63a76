"""Options that several commands share. Flags take TensorRT-LLM's spellings too."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

Model = Annotated[
    str | None,
    typer.Argument(
        help="The model, as a Hugging Face name, a folder, a GGUF file or REPO:QUANT.",
        show_default="HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
]
Files = Annotated[
    list[Path] | None,
    typer.Option(
        "-c",
        "--config",
        "--config_file",
        "--extra_llm_api_options",
        help="Read settings from this YAML file. Repeatable.",
    ),
]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="PATH=VALUE", help="Set one setting, over any file or flag. Repeatable."
    ),
]
RouterHost = Annotated[
    str | None,
    typer.Option(help="Listen here. :: means all of IPv6 and IPv4.", show_default="127.0.0.1"),
]
HttpPort = Annotated[int | None, typer.Option(help="The HTTP port.", show_default="8000")]
GrpcPort = Annotated[int | None, typer.Option(help="The gRPC port.", show_default="8001")]
ServedName = Annotated[
    str | None, typer.Option(help="The name by which clients ask for the model.")
]
AutoBalance = Annotated[
    bool | None, typer.Option("--auto-balance", help="Move workers between fleets as load shifts.")
]
BalanceTtft = Annotated[
    float | None,
    typer.Option(help="The time to first token that auto-balance aims at.", show_default="2000"),
]
BalanceItl = Annotated[
    float | None,
    typer.Option(help="The gap between tokens that auto-balance aims at.", show_default="100"),
]
Url = Annotated[str, typer.Option(help="The router's HTTP address.")]

RayAddress = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The Ray cluster's head, as HOST:PORT or auto."),
]
RayName = Annotated[str, typer.Option(help="The fleet's name on the Ray cluster.")]
RayTimeout = Annotated[
    float, typer.Option(min=1, help="How many seconds to wait for the cluster and its resources.")
]
Routers = Annotated[int | None, typer.Option(min=1, help="How many routers to run on Ray.")]


class RayOptions(NamedTuple):
    address: str
    name: str = "default"
    timeout_s: float = 60


OTLP_ENDPOINT = "otlp_config.otlp_traces_endpoint"
_OTLP_HELP = "Send traces to this OpenTelemetry collector."
OtlpEndpoint = Annotated[
    str | None, typer.Option("--otlp-traces-endpoint", "--otlp_traces_endpoint", help=_OTLP_HELP)
]

# Setting: its type and help. One with no help is there for TensorRT-LLM's command lines.
_WORKER_FLAGS: dict[str, tuple[type, str, *tuple[str, ...]]] = {
    "revision": (str, "The model's branch, tag or commit on Hugging Face.", "--hf_revision"),
    "tokenizer": (str, "Take the tokenizer from this Hugging Face name or folder instead."),
    "tokenizer_revision": (str, "The tokenizer's branch, tag or commit on Hugging Face."),
    "download_dir": (str, "Keep downloads in this folder, and not in Hugging Face's cache."),
    "dtype": (str, "The type to compute in: auto, bfloat16, float16 or float32."),
    "quantization": (str, "With int8 or int4, the weights take less memory and decode faster."),
    "device": (str, "The device to run on: auto, cpu or cuda."),
    "kernels": (
        str,
        "The kernels to use: auto, reference, triton, or a CPU path such as cpu-avx2.",
    ),
    "num_threads": (int, "How many threads each worker computes with."),
    "max_batch_size": (int, "The most sequences that run at once."),
    "max_num_tokens": (int, "The most tokens in one step. Longer prompts are chunked."),
    "max_seq_len": (int, "The most tokens in a sequence, prompt and output together."),
    "kv_cache_config.free_gpu_memory_fraction": (
        float,
        "How much of the GPU's free memory the KV pool takes.",
        "--kv_cache_free_gpu_memory_fraction",
    ),
    OTLP_ENDPOINT: (str, _OTLP_HELP),
    "backend": (str, ""),
    "gpus_per_node": (int, ""),
    "max_beam_width": (int, "The most beams that a request may ask for."),
    "num_postprocess_workers": (int, ""),
    "tensor_parallel_size": (int, "How many ranks split each layer.", "--tp_size"),
    "pipeline_parallel_size": (int, "How many pipeline stages split the layers.", "--pp_size"),
    "moe_expert_parallel_size": (int, "How many ways the experts are split.", "--ep_size"),
    "enable_attention_dp": (bool, "Split attention among ranks by request, not by head."),
    "enable_lora": (bool, "Reserve GPU memory for LoRA adapters."),
    "ranks_per_host": (int, "How many ranks each host runs, if a worker spans hosts."),
    "trust_remote_code": (bool, ""),
}


def with_worker_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags above. It receives them as `flags`, by their settings' paths."""
    names = {path: path.rpartition(".")[2] for path in _WORKER_FLAGS}
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.name != "flags"]
    for path, (kind, text, *aliases) in _WORKER_FLAGS.items():
        spellings = dict.fromkeys(
            [f"--{names[path].replace('_', '-')}", f"--{names[path]}", *aliases]
        )
        option = typer.Option(*spellings, help=text, hidden=not text)
        annotation: Any = Annotated[kind | None, option]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(names[path], keyword, default=None, annotation=annotation)
        )

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        flags = {path: arguments.pop(name) for path, name in names.items()}
        command(flags=flags, **arguments)

    wrapper.__signature__ = signature.replace(parameters=parameters)  # pyright: ignore[reportAttributeAccessIssue]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
