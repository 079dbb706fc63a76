"""A checkpoint's tensors, and the files beside its config, are followed or refused by name."""

import asyncio
import json
import shutil
from unittest import mock

import huggingface_hub
import media
import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from engines import load, make_engine, run_requests
from fleets import Router, Worker
from safetensors.torch import load_file, save_file
from shards import Ranks

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.serving.embedding import embed
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.engine.types.sequence import RequestState
from splitserve.models.config import generation_config
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.config.pooling import read_pooling
from splitserve.models.encoders.selection import open_encoder
from splitserve.models.loader.new_weights import NewWeights
from splitserve.router.frontend.transcription import Transcription
from splitserve.v1.inference_pb2 import POOLING_LAST, POOLING_MEAN, EmbedRequest, Request
from splitserve.worker.requests.engine_request import make_engine_request
from splitserve.worker.state.info import describe_model

LAYER = "model.layers.1"


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "llama")


def store(folder, tensors):
    file = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(file) | tensors).items()}, file)
    return folder


def write_json(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))
    return folder


def describe(folder):
    return describe_model(find_checkpoint(str(folder)), load(folder))


@pytest.mark.parametrize("model_type", ["llama", "ernie4_5"])
class TestTensors:
    def test_float8_that_config_json_does_not_declare_is_refused(self, tmp_path, model_type):
        stored = load_file(tiny.write_model(tmp_path, model_type) / "model.safetensors")
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            stored[f"{name}_scale"] = scale = stored[name].abs().max() / 448
            stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        with pytest.raises(SetupError, match=r"_proj.weight .*is stored as float8_e4m3fn"):
            load(store(tmp_path, stored))

    @pytest.mark.parametrize(
        "name",
        [
            f"{LAYER}.mlp.up_proj.weight_scale",
            f"{LAYER}.self_attn.q_proj.bias",
            f"{LAYER}.self_attn.q_norm.weight",
            "model.norm.bias",
            "lm_head.bias",
        ],
    )
    def test_one_that_a_served_module_leaves_unused_is_refused(self, tmp_path, model_type, name):
        with pytest.raises(SetupError, match=f"stores {name}, but"):
            load(store(tiny.write_model(tmp_path, model_type), {name: torch.ones(64)}))

    def test_those_that_change_no_answer_change_no_digest(self, tmp_path, model_type):
        digest = load(tiny.write_model(tmp_path, model_type)).digest
        names = ["v_head.summary.weight", "model.layers.2.eh_proj.weight"]
        names += [f"{LAYER}.self_attn.{end}" for end in ("rotary_emb.inv_freq", "k_proj.k_scale")]
        names += [f"{LAYER}.mlp.up_proj.{kind}_scale" for kind in ("input", "activation")]
        tensors = dict.fromkeys(names, torch.ones(8)) | {
            f"{LAYER}.mlp.up_proj.bias": torch.zeros(9)
        }
        assert load(store(tmp_path, tensors)).digest == digest


def test_ranks_and_new_weights_refuse_an_unused_tensor_too(tmp_path):
    name = f"{LAYER}.block_sparse_moe.experts.3.w1.weight_scale"
    model = load(variants.write(tmp_path, "mixtral"))
    store(tmp_path, {name: torch.ones(1)})
    with pytest.raises(SetupError, match=name):
        Ranks(tmp_path, ParallelConfig(2, 2))
    with pytest.raises(SetupError, match=name):
        NewWeights(model).add_checkpoint(find_checkpoint(str(tmp_path)))


@pytest.mark.parametrize("name", ["encoder.final_layer_norm.bias", "decoder.embed_tokens.weight"])
def test_an_encoder_decoder_refuses_a_tensor_that_it_would_drop(tmp_path, name):
    store(media.write_t5(tmp_path), {name: torch.ones(tiny.VOCAB_SIZE, 48)})
    with pytest.raises(SetupError, match=name):
        open_encoder(find_checkpoint(str(tmp_path)), load(tmp_path)).load()


def test_an_adapter_beside_the_weights_is_refused(llama):
    with pytest.raises(SetupError, match=r"has an adapter_config.json"):
        find_checkpoint(str(write_json(llama, "adapter_config.json", {})))


@pytest.mark.parametrize(
    ("file", "token", "expected"),
    [
        ("tokenizer_config.json", "<eos>", [0, tiny.EOS]),
        ("tokenizer_config.json", {"content": "#"}, [0, 2]),
        ("tokenizer_config.json", "!", [0]),
        ("tokenizer_config.json", None, [0]),
        ("special_tokens_map.json", "#", [0, 2]),
    ],
)
def test_the_tokenizers_end_token_ends_a_reply_too(llama, file, token, expected):
    write_json(llama, "generation_config.json", {"eos_token_id": 0})
    assert describe(write_json(llama, file, {"eos_token": token})).eos_token_ids == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"], [0, 2, 5]),
        (["<turn|>", "<|tool_response>"], [0]),
    ],
    ids=["Gemma 4", "another model"],
)
def test_a_reply_ends_where_gemma_4_waits_for_a_tools_answer(tmp_path, tokens, expected):
    added = [{"id": index, "content": text} for index, text in enumerate(tokens, start=1)]
    write_json(tmp_path, "tokenizer.json", {"added_tokens": added})
    write_json(tmp_path, "config.json", {})
    write_json(tmp_path, "generation_config.json", {"eos_token_id": 0})
    assert generation_config.end_token_ids(Checkpoint("gemma", tmp_path), 10) == expected


def test_stop_strings_that_are_added_tokens_end_a_reply_and_others_are_refused(llama):
    write_json(llama, "tokenizer_config.json", {})
    write_json(llama, "generation_config.json", {"eos_token_id": 0, "stop_strings": ["<eos>"]})
    assert describe(llama).eos_token_ids == [0, tiny.EOS]
    with pytest.raises(SetupError, match="sets stop_strings"):
        describe(write_json(llama, "generation_config.json", {"stop_strings": ["<eos>", "#"]}))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"language": "German", "task": "transcribe"}, "de"),
        ({"language": "<|de|>", "forced_decoder_ids": [[1, 2]]}, "de"),
        ({"language": "de"}, "de"),
        ({"forced_decoder_ids": [[1, 3], [2, 4]]}, "de"),
        ({"forced_decoder_ids": [[1, 3], [2, 4]], "task": "transcribe"}, ""),
        ({"forced_decoder_ids": [[1, None], [2, 4]]}, ""),
        ({"language": "hindi"}, None),
    ],
)
def test_a_tuned_whispers_language_is_the_default(tmp_path, keys, expected):
    tokens = {"lang_to_id": {"<|en|>": 2, "<|de|>": 3}, "task_to_id": {"transcribe": 4}}
    write_json(media.write_whisper(tmp_path), "generation_config.json", tokens | keys)
    checkpoint, model = find_checkpoint(str(tmp_path)), load(tmp_path)
    if expected is None:
        with pytest.raises(SetupError, match="language is 'hindi'"):
            open_encoder(checkpoint, model)
        return
    info = open_encoder(checkpoint, model).info
    assert info.speech.default_language == expected
    assert info.decoder_start_ids == [1, 3 if expected else 2, 4]
    if expected:  # with no request to tell it by
        router = mock.Mock(**{"limits.return_value.media": info})
        assert asyncio.run(Transcription(router, 1).detect_language(Request())) == expected


def test_an_older_model_has_its_sampling_defaults_in_config_json(llama):
    (tiny.edit_config(llama, repetition_penalty=1.5) / "generation_config.json").unlink()
    assert describe(llama).default_sampling_config.repetition_penalty == 1.5


def test_suppressed_tokens_are_never_chosen(llama):
    """Gemma 4's unified model has some."""
    engine, prompt = make_engine(load(llama)), tiny.random_prompt(9, 0)

    def reply(info):
        request = Request(input_token_ids=prompt, max_tokens=6, ignore_eos=True)
        state = RequestState(make_engine_request(request, 0, info, {}))
        return run_requests(engine, [state])[0][0]

    banned = reply(describe(llama))[:2]
    info = describe(write_json(llama, "generation_config.json", {"suppress_tokens": banned}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
    assert reply(info) == expected[0, len(prompt) :].tolist()
    assert set(banned).isdisjoint(reply(info))
    for bad in (0.5, [-1], ["a"]):
        with pytest.raises(SetupError, match="suppress_tokens"):
            describe(write_json(llama, "generation_config.json", {"suppress_tokens": bad}))


def test_each_key_of_a_generation_config_is_followed_the_requests_own_or_refused(llama):
    followed = {*generation_config.SAMPLING_KEYS, "eos_token_id", "decoder_start_token_id"}
    followed.add("suppress_tokens")
    left_to_requests = """
        do_sample num_return_sequences max_length max_new_tokens min_length min_new_tokens max_time
        forced_eos_token_id num_beams num_beam_groups diversity_penalty early_stopping
        length_penalty
    """
    how_transformers_runs = """
        _ assistant is_assistant num_assistant prompt_lookup max_matching target_lookbehind use_
        speculation cache max_cache_len compile disable_compile continuous low_memory prefill
        output_ return pad_ bos_ transformers_version renormalize_logits remove_invalid_values
    """
    keys = vars(transformers.GenerationConfig()).keys() - followed - {*left_to_requests.split()}
    keys |= {"condition_on_prev_tokens", "no_speech_threshold", "logprob_threshold"}  # Whisper's
    checkpoint = Checkpoint("llama", llama)
    for key in (key for key in keys if not key.startswith(tuple(how_transformers_runs.split()))):
        write_json(llama, "generation_config.json", {key: 0.5})
        with pytest.raises(SetupError, match=f"sets {key} to 0.5"):
            generation_config.check_generation_config(checkpoint)
    neutral = {"typical_p": 1.0, "bad_words_ids": [], "eta_cutoff": 0.0, "top_k": 7}
    assert describe(
        write_json(llama, "generation_config.json", neutral)
    ).default_sampling_config.top_k


def with_pooling(folder, config, last="Normalize"):
    paths = {"Transformer": "", "Pooling": "1_Pooling", last: f"2_{last}"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    return write_json(write_json(folder, "modules.json", modules), "1_Pooling/config.json", config)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, POOLING_MEAN),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, POOLING_LAST),
        ({"pooling_mode": "mean"}, POOLING_MEAN),
        ({"pooling_mode": ["lasttoken"]}, POOLING_LAST),
    ],
)
def test_pooling_is_read_in_either_spelling(tmp_path, config, expected):
    assert read_pooling(Checkpoint("model", with_pooling(tmp_path, config))) == expected


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "1_Pooling/config.json pools by max"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "mean_tokens and cls_token"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": ""}], "Dense"),
        ("modules.json", [{"type": "own.Pooling", "path": ""}], "own.Pooling"),
        ("modules.json", [3], "Cannot read modules.json"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        (
            "config_sentence_transformers.json",
            {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
            "default_prompt_name",
        ),
    ],
)
def test_a_step_of_embedding_that_we_lack_is_named(llama, file, content, words):
    write_json(with_pooling(llama, {}), file, content)
    assert words in describe(llama).why_no_default_pooling


@pytest.mark.e2e
def test_a_server_follows_the_checkpoints_pooling_and_its_tokenizers_end_token(llama):
    with_pooling(
        tiny.edit_config(llama, eos_token_id=0, dtype="float32"), {"pooling_mode_mean_tokens": True}
    )
    write_json(llama, "generation_config.json", {"eos_token_id": 0})
    prompt = tiny.random_prompt(40, seed=0)
    with (
        Worker("mixed", llama) as worker,
        Router("router", f"--mixed={worker.ready().address}") as router,
    ):
        _, reply = router.ready().http("/v1/embeddings", {"input": prompt, "normalize": False})
        over_grpc = router.client.embed([prompt], normalize=False)
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
        _, chat = router.http("/v1/chat/completions", body | {"logit_bias": {tiny.EOS: 100}})
    with torch.inference_mode():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        states = theirs.model(torch.tensor([prompt]))[0]
    for ours in (reply["data"][0]["embedding"], over_grpc[0]):
        np.testing.assert_allclose(ours, states[0].mean(0), atol=1e-4)
    assert (chat["usage"]["completion_tokens"], chat["choices"][0]["finish_reason"]) == (1, "stop")


def test_embeddings_that_we_cannot_make_are_refused_unless_a_pooling_is_asked_for(llama):
    info = describe(with_pooling(llama, {}, last="Dense"))
    backend = mock.Mock(**{"model_info.return_value": info})
    with pytest.raises(RequestError, match=r"pooling must be given.*models\.Dense"):
        asyncio.run(embed(backend, 1, EmbedRequest(inputs=[{"input_token_ids": [1]}])))


class TestCacheThatAnotherProgramLeft:
    COMMIT = "a" * 40

    @pytest.fixture
    def snapshot(self, tiny_model, tmp_path, monkeypatch):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        (folder := tmp_path / "models--us--tiny" / "snapshots" / self.COMMIT).mkdir(parents=True)
        (refs := folder.parents[1] / "refs").mkdir()
        (refs / "main").write_text(self.COMMIT)
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            shutil.copy(tiny_model / name, folder)
        return folder

    def test_what_it_lacks_is_fetched_once(self, snapshot, tiny_model, monkeypatch, caplog):
        def download(model, revision, cache_dir, allow_patterns):
            for path in (path for each in allow_patterns for path in tiny_model.glob(each)):
                shutil.copy(path, snapshot.parent / revision)
            listed = [mock.Mock(path=path.name) for path in tiny_model.iterdir()]
            tree = mock.Mock(return_value=listed)
            monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", tree, raising=False)
            return snapshot

        monkeypatch.setattr(huggingface_hub, "snapshot_download", hub := mock.Mock(wraps=download))
        for _ in range(2):
            assert find_checkpoint("us/tiny").folder == snapshot
        assert (snapshot / "chat_template.jinja").is_file()
        assert (snapshot / "generation_config.json").is_file()
        assert hub.call_count == 1
        assert "may lack" not in caplog.text

    def test_offline_the_files_that_it_may_lack_are_named(self, snapshot, tiny_model, caplog):
        with pytest.raises(SetupError, match=r"may lack .*tokenizer_config.*generation_config"):
            find_checkpoint("us/tiny")
        assert find_checkpoint(str(snapshot)).folder == snapshot

        shutil.copy(tiny_model / "tokenizer_config.json", snapshot)
        (absent := snapshot.parents[1] / ".no_exist" / self.COMMIT).mkdir(parents=True)
        (absent / "generation_config.json").touch()
        assert find_checkpoint("us/tiny").folder == snapshot
        assert "chat_template.jinja" in caplog.text
