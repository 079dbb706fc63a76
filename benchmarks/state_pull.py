"""How fast a recurrent state is pulled, against as many bytes of KV.

Both models are narrow, with random weights, but their states and KV heads have published sizes.
Exits with 1 if the target is missed.
"""

import random
import statistics
import sys
import tempfile
from typing import Any

import grpc
import transformers
from hand_off import run_phases
from report import Targets, describe_machine
from tokenizers import Tokenizer, models

from splitserve.loadtest.fleet import start_fleet
from splitserve.v1.inference_pb2_grpc import InferenceStub

_NUM_LAYERS, _NUM_PULLS, _VOCAB_SIZE = 19, 40, 1000
_NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": _VOCAB_SIZE}
_NARROW |= {"num_hidden_layers": _NUM_LAYERS, "num_attention_heads": 2, "head_dim": 256}
_NARROW |= {"num_key_value_heads": 2, "dtype": "bfloat16"}
_HYBRID = {  # as Qwen3.5-0.8B has them
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention"] * (_NUM_LAYERS - 1) + ["full_attention"],
    "linear_num_value_heads": 16,
}
# The pools are soon full, so that no pull is timed as it takes new pages.
_SETS = ["device=cpu", "kv_cache_config.max_tokens=2048", "kv_cache_config.max_states=4"]


def measure(config: dict[str, Any], prompt_length: int) -> float:
    """In bytes a second."""
    with tempfile.TemporaryDirectory() as folder:
        hf = transformers.AutoConfig.for_model(**_NARROW | config)
        transformers.AutoModelForCausalLM.from_config(hf).save_pretrained(folder)
        words = {str(index): index for index in range(_VOCAB_SIZE)}
        Tokenizer(models.WordLevel(words, "0")).save(f"{folder}/tokenizer.json")
        with (
            start_fleet("1P1D", folder, _SETS) as fleet,
            grpc.insecure_channel(fleet.grpc_address) as channel,
        ):
            prompts = (
                random.choices(range(_VOCAB_SIZE), k=prompt_length) for _ in range(_NUM_PULLS)
            )
            pulls = [run_phases(InferenceStub(channel), prompt)[1] for prompt in prompts]
    size_bytes = pulls[-1].kv_cache_size
    pull_s = statistics.median(p.kv_cache_transfer_end - p.kv_cache_transfer_start for p in pulls)
    print(f"{config['model_type']:<14}{size_bytes / 1e6:5.1f} MB in {1e3 * pull_s:5.2f} ms")
    return size_bytes / pull_s


def main() -> int:
    print(f"Pulls on {describe_machine()}")
    targets = Targets()
    kv, state = measure({"model_type": "llama"}, 512), measure(_HYBRID, 9)
    targets.at_least("A state's bytes a second, against KV's", state / kv, 1, "x")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
