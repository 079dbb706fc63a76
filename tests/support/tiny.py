"""Tiny random checkpoints, written by transformers."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 300
EOS = 256
SIZES = dict(  # noqa: C408
    vocab_size=VOCAB_SIZE,
    hidden_size=64,
    intermediate_size=100,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    eos_token_id=EOS,
    bos_token_id=None,
    initializer_range=0.3,  # sharp attention, so that wrong KV changes the tokens
)
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def write_model(folder, model_type="llama", seed=0, dtype=torch.float32, shard="1GB", **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | config))
    model = vary(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def vary(model):
    """Change the initial values that would hide a bug."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # so that a state lasts for tens or hundreds of tokens
            tensor.uniform_(-5, -2)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-2, 1)
        elif name.endswith("sinks"):  # so that each takes a good part of its head's weight
            tensor.uniform_(2, 5)
        elif name.endswith("_proj_bias"):  # of all experts
            tensor.normal_(std=0.3)
        elif tensor.dim() == 3 and tensor.shape[1] == 1:  # a convolution
            tensor.normal_(std=0.5)
        elif tensor.dim() == 1:  # norms start as ones and biases as zeros
            tensor += 0.3 * torch.randn_like(tensor)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def write_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def random_prompt(length, seed):
    return torch.randint(0, EOS, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
