"""Adapters that peft writes, and what peft says that they should answer."""

import json
import re
import shutil
import warnings

import numpy as np
import peft
import pytest
import torch
from engines import new_request, worker_settings
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitserve.core.adapters.adapter import make_adapter
from splitserve.core.adapters.embeddings import Embeddings
from splitserve.core.config.limits import Limits
from splitserve.core.utils.tensors import from_tensor
from splitserve.engine.types.request import AdapterInput
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.peft import read_adapter
from splitserve.worker.requests.adapters import describe_limits

MODULE_IDS = {"q": 1, "k": 2, "v": 3, "o": 4, "up": 5, "down": 6, "gate": 7}
MODULE_IDS |= {"embed_tokens": 100, "lm_head": 101}
EVERYWHERE = {"target_modules": r".*(_proj|embed_tokens|lm_head)"}


def _base(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def write_lora(base, folder, seed=0, save_embedding_layers="auto", **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_base(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
        for name, weight in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:  # they start as zeros
                weight.data.normal_(0, 0.2)
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def write_prompt(base, folder, length=5, seed=0):
    torch.manual_seed(seed)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length)
    peft.get_peft_model(_base(base), config).save_pretrained(folder)
    return folder


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def as_inline(folder, task_id):
    """TensorRT-LLM's two tensors, for a Llama's LoRA."""
    tensors = load_file(folder / "adapter_model.safetensors")
    options, rows, config = json.loads((folder / "adapter_config.json").read_text()), [], []
    for name, down in tensors.items():
        if match := re.search(r"(?:\.(\d+)\.\w+)?\.(\w+)\.lora_(embedding_)?A", name):
            up = tensors[name.replace("_A", "_B")] * options["lora_alpha"] / len(down)
            rows.append(torch.cat([down.flatten(), up.flatten()]).numpy())
            config.append(
                [MODULE_IDS[match[2].removesuffix("_proj")], int(match[1] or 0), len(down)]
            )
    width = max(map(len, rows))
    weights = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
    return {"task_id": task_id, "weights": weights, "config": config}


def read(base, model, folder, *sets):
    config = worker_settings(*sets).lora_config
    return read_adapter(str(folder), [find_checkpoint(str(base))], model.config, config).weights


def request_with(base, model, folder, prompt, max_tokens=6, **fields):
    if folder is not None:
        own, vocab_size = describe_limits(model, worker_settings()), model.config.vocab_size
        rest = own.max_lora_rank, tuple(own.lora_targets), True
        limits = Limits(
            vocab_size, model.config.hidden_size, frozenset(), 0, 0, 0, frozenset(), *rest
        )
        adapter = make_adapter("test", weights := read(base, model, folder), limits)
        if weights.updates:
            fields["adapter"] = AdapterInput(adapter.digest, lora=adapter)
        else:
            embeddings = Embeddings(vocab_size, from_tensor(weights.prompt_embeddings))
            fields["adapter"] = AdapterInput(adapter.digest, embeddings=embeddings)
            prompt = [vocab_size + i for i in range(len(embeddings.rows))] + prompt
    return new_request(prompt, max_tokens, wants_log_probs=True, **fields)


@torch.inference_mode()
def assert_as_peft(base, adapter, prompt, token_ids, log_probs):
    """Of a greedy answer. `prompt` is tokens, or embeddings. `adapter` may be None."""
    model, output = _base(base), torch.tensor([token_ids[:-1]], dtype=torch.long)
    if adapter is not None:
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(model, adapter)
    if isinstance(prompt, list):
        logits = model(input_ids=torch.tensor([[*prompt, *token_ids[:-1]]])).logits
    else:
        embedded = model.get_input_embeddings()(output)  # with any LoRA of its own
        logits = model(inputs_embeds=torch.cat([torch.tensor(prompt)[None], embedded], 1)).logits
    expected = logits[0, -len(token_ids) :].log_softmax(-1).max(-1)
    assert list(token_ids) == expected.indices.tolist()
    assert list(log_probs) == pytest.approx(expected.values.tolist(), abs=1e-3)


def write_near_copy(base, folder, noise=0.03):
    """A draft model that is right much of the time."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    shaken = {name: x + noise * x.std() * torch.randn_like(x) for name, x in tensors.items()}
    save_file(shaken, folder / "model.safetensors", {"format": "pt"})
    return folder
