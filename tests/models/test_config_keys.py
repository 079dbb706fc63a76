"""Changing any one key of a native family's config gives transformers' logits, or a refusal."""

import collections
import copy
import dataclasses
import importlib
import inspect
import json
import re
import shutil
import zlib
from unittest import mock

import media
import pytest
import tiny
import torch
import transformers
import variants
from encoder_engines import Served, cases_for
from engines import load, logits_after
from transformers import AutoModelForCausalLM, cache_utils, masking_utils, modeling_rope_utils
from transformers.initialization import no_init_weights

from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.engine.runner.graphs import GraphSizes
from splitserve.engine.runner.model_runner import ModelRunner
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.config.families import FAMILIES
from splitserve.models.config.parsing import decoder_config, read_config
from splitserve.models.config.wrappers.rule import is_native

PROMPT = tiny.random_prompt(variants.WINDOW + 8, seed=0)
KNOWN = [name for name, family in FAMILIES.items() if not family.known_as]  # to transformers
TEXT_ONLY = {
    "gemma3": variants.write_gemma3,
    "qwen3_5": variants.write_qwen3_5,
    "qwen3_5_moe": lambda folder: variants.write_qwen3_5(folder, "qwen3_5_moe_text"),
}
WRITERS = TEXT_ONLY | {
    "idefics3": media.write_idefics3,
    "qwen2_vl": media.write_qwen2_vl,
    "t5": media.write_t5,
    "whisper": media.write_whisper,
}
# For keys whose own value suggests no other.
OTHER_VALUES = {
    "architectures": [["OtherForCausalLM"]],
    "dtype": ["float16"],
    "is_causal": [False, True],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "sliding_window": [7],
    "attention_chunk_size": [7],
    "head_dim": [8],
    "partial_rotary_factor": [0.5],
    "mlp_only_layers": [[1]],
    "topk_method": ["greedy"],
    "feed_forward_proj": ["gelu", "gated-silu"],
    "id2label": [{"0": "yes"}],
    "label2id": [{"yes": 0}],
    "problem_type": ["regression"],
    "rope_type": ["linear", "dynamic", "default"],
    "mrope_section": [[4, 2, 2]],
    "suppress_tokens": [[3]],
    "begin_suppress_tokens": [[3]],
    **{key: ["relu", "gelu", "mish"] for key in ("hidden_act", "hidden_activation")},
    **{key: ["gelu", "mish"] for key in ("mlp_hidden_act", "mamba_hidden_act")},
    "position_embedding_type": ["rope"],
    "activation_function": ["relu", "gelu_fast", "mish"],
}
ROPE_KEYS = {
    "mscale",
    "mscale_all_dim",
    "truncate",
    *modeling_rope_utils.RopeParameters.__annotations__,
}


def other_values(key, value, num_layers):
    if key == "layer_types":
        kinds = ["sliding_attention", "full_attention"] * num_layers
        return [kinds[:num_layers], kinds[1 : num_layers + 1]]
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2 or value + 1]
        case float():
            return [0.3 if value < 0.1 else value / 2]
        case str():
            return ["other"]
        case list():
            return [value[::-1]]
    return [True, 3, 0.5]  # transformers takes only those of the key's type


def keys_of(config):
    """Those that its class declares, and any that transformers' code reads."""
    modeling = type(config).__module__.replace("configuration_", "modeling_")
    modules = importlib.import_module(modeling), cache_utils, masking_utils, modeling_rope_utils
    code = "".join(map(inspect.getsource, modules))
    looked_up = re.findall(r'attr\([\w.]*config, "([a-z]\w+)"', code)
    declared = [field.name for field in dataclasses.fields(config)]
    others = {"per_layer_config", "partial_rotary_factor", "unheard_of"}
    return {*declared, *looked_up, *others} - {*config.sub_configs, "rope_parameters"}


def changes_to(config, path=()):
    """Each is the path to a key, and a new value."""
    num_layers = config.get_text_config().num_hidden_layers
    for key in sorted(keys_of(config)):
        stated = vars(config)[key] if key in vars(config) else getattr(config, key, None)
        for value in other_values(key, stated, num_layers):  # which may differ by layer
            yield (*path, key), value
    rope = getattr(config, "rope_parameters", None) or {}
    nested = [(kind,) for kind in rope if isinstance(rope[kind], dict)]
    for inner in nested or [()] * bool(rope):
        own = rope[inner[0]] if inner else rope
        for key in sorted(ROPE_KEYS | own.keys()):
            for value in other_values(key, own.get(key, key == "truncate" or 4.0), num_layers):
                yield (*path, "rope_parameters", *inner, key), value
    if "text_config" in config.sub_configs:
        yield from changes_to(config.text_config, ("text_config",))


def changed(config, path, value):
    config = inner = copy.deepcopy(config)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return config


class Walk:
    """One checkpoint, whose config.json is changed again and again."""

    def __init__(self, family, folder):
        self.folder = WRITERS.get(family, lambda f: variants.write(f, family))(folder)
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self._json = json.loads(self.config.to_json_string(use_diff=False))
        self._kind = getattr(transformers, self.config.architectures[0])
        self._weights = self._kind.from_pretrained(folder, dtype=torch.float32).state_dict()
        self._answers = {}
        self._prompt, self._options, self._inputs = (
            PROMPT,
            {},
            {"input_ids": torch.tensor([PROMPT])},
        )
        if family in WRITERS and family not in TEXT_ONLY:
            self._prompt, self._options, self._inputs = [*cases_for(family, folder)][1]

    def try_out(self, path, value):
        """`refused`, `same` if it has transformers' logits, or `no oracle` if that fails."""
        (self.folder / "config.json").write_text(json.dumps(changed(self._json, path, value)))
        try:
            ours = self._our_logits()
        except SetupError as error:
            reasons = rf"{path[-1]}|\.weight|bias\b|is not valid|rope cannot turn|longrope needs"
            reasons += r"|stores model\.layers"
            assert re.search(reasons, str(error)), (path, value)
            return "refused"
        except RequestError:  # the prompt's placeholder is no longer one
            assert path == ("image_token_id",)
            return "refused"
        try:
            theirs = self._their_logits()
        except Exception:
            return "no oracle"
        assert (ours - theirs).abs().max() < 2e-3 * theirs.std(), (path, value)
        return "same"

    def _our_logits(self):
        if self._options:
            served = Served(self.folder, "kv_cache_config.max_tokens=512", dtype="float32")
            served.encoder.load()
            state = served.request(self._prompt, 1, **self._options)
            with mock.patch.object(
                ModelRunner, "sample", autospec=True, side_effect=ModelRunner.sample
            ) as spy:
                served.run(state)
            return spy.call_args.args[2].logits[0]
        checkpoint = find_checkpoint(str(self.folder))
        hf = read_config(
            checkpoint
        )  # a Mistral with layer_types is a Ministral, which is not native
        config = decoder_config(checkpoint, hf) if is_native(hf.model_type) else repr(hf)
        if config not in self._answers:
            model = load(self.folder, dtype="float32", max_seq_len=len(PROMPT))
            (self._answers[config],) = logits_after(model, PROMPT, 1, GraphSizes((1,)))
        return self._answers[config]

    @torch.inference_mode()
    def _their_logits(self):
        config = transformers.AutoConfig.from_pretrained(self.folder, attn_implementation="eager")
        with no_init_weights():
            is_own_kind = config.model_type == self.config.model_type
            model = (self._kind if is_own_kind else AutoModelForCausalLM.from_config)(config).eval()
        assert not model.load_state_dict(self._weights, strict=False, assign=True).missing_keys
        return model(**self._inputs, return_dict=True).logits[0, -1]


def walk(family, folder, wants):
    checkpoint = Walk(family, folder)
    changes = [(path, value) for path, value in changes_to(checkpoint.config) if wants(path)]
    outcomes = collections.Counter(checkpoint.try_out(*change) for change in changes)
    assert outcomes["same"] > outcomes["no oracle"]
    assert outcomes["refused"]


@pytest.mark.parametrize("family", dict.fromkeys([*KNOWN, *WRITERS]))
def test_each_key_of_a_familys_own_gives_transformers_logits_or_is_refused(family, tmp_path):
    """The keys that it shares with Llama are Llama's to try, but for those that shape attention."""
    shared = keys_of(transformers.LlamaConfig()) - {"is_causal", "layer_types", "sliding_window"}
    shared |= ROPE_KEYS - {"rope_theta"}
    walk(family, tmp_path, lambda path: family == "llama" or path[-1] not in shared)


@pytest.mark.release
@pytest.mark.parametrize("family", dict.fromkeys([*KNOWN, *WRITERS]))
def test_each_key_gives_transformers_logits_or_is_refused(family, tmp_path):
    walk(family, tmp_path, lambda path: True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"is_causal": False}, "is_causal: False, which is not supported"),
        ({"transformers_weights": "other.safetensors"}, "has transformers_weights"),
    ],
)
def test_a_key_that_only_transformers_follows_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(SetupError, match=words):
        load(tiny.edit_config(tiny.write_model(tmp_path), **changes))


def test_a_key_that_a_later_transformers_adds_is_refused_unless_it_has_its_default(tmp_path):
    class Later(transformers.LlamaConfig):
        __module__ = transformers.LlamaConfig.__module__
        residual_scale: float = 1.0

    checkpoint = Checkpoint("later", tiny.write_model(tmp_path))
    assert decoder_config(checkpoint, Later()).num_layers == 32
    with pytest.raises(SetupError, match=r"has residual_scale: 0\.5"):
        decoder_config(checkpoint, Later(residual_scale=0.5))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "sliding_window": 4096}),
        ("qwen2", {"use_mrope": False, "unsloth_fixed": True, "gradient_checkpointing": True}),
        (
            "gemma2",
            {"cache_implementation": "hybrid", "hidden_act": "gelu", "sliding_window_size": 9},
        ),
        ("phi3", {"attention_bias": False, "auto_map": {"AutoConfig": "a.B"}, "is_causal": True}),
        ("deepseek_v3", {"ep_size": 1, "aux_loss_alpha": 0.001, "num_nextn_predict_layers": 1}),
        (
            "qwen3_5_text",
            {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
            | {"mtp_num_hidden_layers": 1, "full_attention_interval": 4},
        ),
        ("qwen3_next", {"use_sliding_window": False, "full_attention_interval": 4}),
        ("lfm2", {"conv_dim": 64, "block_use_swiglu": True, "num_heads": 4, "use_pos_enc": True}),
        (
            "nemotron_h",
            {"time_step_limit": [0.0, 1e30], "rope_theta": 10000, "partial_rotary_factor": 1.0}
            | {"norm_eps": 1e-5, "hybrid_override_pattern": "M-*EM-", "layers_block_type": None},
        ),
        (
            "granitemoehybrid",
            {"position_embedding_type": "nope", "normalization_function": "rmsnorm"}
            | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "rope_theta": 10000},
        ),
        (
            "kimi_linear",
            {"mla_use_nope": True, "head_dim": 72, "rope_theta": 10000.0, "layer_types": None}
            | {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3, 4]}},
        ),
    ],
)
def test_the_harmless_keys_of_published_configs_change_no_digest(tmp_path, family, keys):
    folder = shutil.copytree(variants.folder_of(family), tmp_path / family)
    assert load(tiny.edit_config(folder, **keys)).digest == load(variants.folder_of(family)).digest


def test_fields_that_a_model_does_not_use_leave_its_digest_alone():
    """Or its disk cache would miss, and older workers would refuse its KV."""
    checkpoint = find_checkpoint(str(variants.folder_of("deepseek_v3")))
    text = repr(decoder_config(checkpoint, read_config(checkpoint)))
    assert zlib.crc32(text.encode()) == 0x75A55498
