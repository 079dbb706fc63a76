"""Where a model's files come from: revisions, other tokenizers, `download_dir` and `REPO:QUANT`."""

import shutil

import fake_hub
import gguf_files
import pytest
import tiny
from engines import worker_settings
from fleets import Router
from published import K_QUANTS, STORED

from splitserve.cli.serve.worker import checkpoint_for
from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import find_checkpoint, find_config
from splitserve.models.config.draft import find_draft
from splitserve.models.config.generation_config import end_token_ids
from splitserve.planner.prompts import _load_tokenizer

LLAMA = gguf_files.STORED / "llama.gguf"
PARTS = {f"Q4_K_M/{path.name}": path for path in sorted(K_QUANTS.parent.glob("llama-Q4_K_M-*"))}


def files_in(folder):
    return {path.name: path for path in folder.iterdir()}


def find(*sets):
    return checkpoint_for(worker_settings(*sets))


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """Without the dry run, which takes a second. test_dry_run.py has that."""
    monkeypatch.setattr("splitserve.models.config.checkpoint._dry_run", lambda *_: None)
    other = tiny.edit_config(shutil.copytree(tiny_model, tmp_path / "other"), rms_norm_eps=0.5)
    (other / "chat_template.jinja").write_text("another")
    # That is a process of its own for each download.
    monkeypatch.setattr("splitserve.models.config.checkpoint._dry_run", lambda *_: None)
    with fake_hub.serving(monkeypatch, tmp_path / "hub") as hub:
        hub.publish("us/tiny", files_in(tiny_model))
        hub.publish("us/tiny", files_in(other), "v2")
        others = dict.fromkeys(
            ("llama-BF16.gguf", "mmproj-BF16.gguf", "a-F16.gguf", "b.f16.gguf"), LLAMA
        )
        hub.publish("us/tiny-GGUF", PARTS | others)
        yield hub


def test_each_revision_is_downloaded_once_and_then_needs_no_network(hub):
    def norm_eps():
        found = (find("model=us/tiny", f"revision={name}") for name in ("null", "v2"))
        return [checkpoint.read_json("config.json")["rms_norm_eps"] for checkpoint in found]

    assert norm_eps() == [1e-6, 0.5]
    hub.num_requests = 0
    assert norm_eps() == [1e-6, 0.5]
    assert hub.num_requests == 0


def test_download_dir_gets_the_model_its_tokenizer_and_its_draft(hub, tmp_path):
    sets = ["model=us/tiny", "tokenizer_revision=v2", f"download_dir={tmp_path / 'own'}"]
    sets += [
        "speculative_config={decoding_type: DraftTarget, speculative_model: us/tiny, revision: v2}"
    ]
    checkpoint = find(*sets)
    draft = find_draft(checkpoint, worker_settings(*sets))
    for folder in (checkpoint.folder, checkpoint.tokenizer_folder, draft.folder):
        assert folder.is_relative_to(tmp_path / "own")
    assert not (tmp_path / "hub").exists()
    assert [x.read_json("config.json")["rms_norm_eps"] for x in (checkpoint, draft)] == [1e-6, 0.5]
    assert checkpoint.path_of("chat_template.jinja").read_text() == "another"


def test_another_tokenizer_brings_its_files_and_its_end_token_but_no_weights(hub, tmp_path):
    model = tiny.write_model(tmp_path / "bare", eos_token_id=0)
    checkpoint = find(f"model={model}", "tokenizer=us/tiny")
    assert end_token_ids(checkpoint, tiny.VOCAB_SIZE) == [0, tiny.EOS]
    assert "tokenizer.json" in {path.name for path in checkpoint.tokenizer_files()}
    assert "model.safetensors" not in hub.downloaded


def test_a_quant_is_found_by_the_end_of_its_name_and_then_needs_no_network(hub):
    checkpoint = find("model=us/tiny-GGUF:q4_k_m")
    assert hub.downloaded == list(PARTS)
    assert checkpoint.name == "us/tiny-GGUF:q4_k_m"
    assert checkpoint.sample() == find_checkpoint(str(K_QUANTS)).sample()
    assert [x.name for x in find("model=us/tiny-GGUF:BF16").gguf_files] == ["llama-BF16.gguf"]
    hub.num_requests = 0
    assert find("model=us/tiny-GGUF:q4_k_m") == checkpoint
    assert hub.num_requests == 0
    checkpoint.gguf_files[1].unlink()  # as if the download had been cut short
    assert find("model=us/tiny-GGUF:q4_k_m").gguf_files[1].is_file()


def test_a_plan_reads_only_the_config_and_the_tokenizer(hub):
    assert 5 < find_config("us/tiny-GGUF:Q4_K_M").packing().bits_per_weight < 6
    for sets in (
        ["model=us/tiny-GGUF:Q4_K_M"],
        ["model=us/tiny", "revision=v2"],
        ["tokenizer=us/tiny"],
    ):
        assert _load_tokenizer(worker_settings(*sets), None).has_chat_template
    assert not [name for name in hub.downloaded if name.endswith((".gguf", ".safetensors"))]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["model=us/tiny", "revision=v3"], "it has no revision v3"),
        (["model=us/tiny-GGUF:BF16", "revision=v3"], "it has no revision v3"),
        (["model=us/none:Q8_0"], "no such model"),
        (["model=us/tiny-GGUF"], "Name a GGUF repository as REPO:QUANT"),
        (["model=us/tiny:Q8_0"], "has no GGUF files"),
        (
            ["model=us/tiny-GGUF:Q8_0"],
            "ends in Q8_0. It has llama-Q4_K_M, a-F16, b.f16, llama-BF16.",
        ),
        (["model=us/tiny-GGUF:F16"], "several GGUF files .* It has a-F16, b.f16."),
        (["model=us/tiny-GGUF:Q4_K_M", "quantization=int8"], "quantized already"),
        (["model=us/mamba:BF16"], "architecture mamba"),
        (["model=us/tiny", "tokenizer=us/none"], "Cannot find the tokenizer us/none"),
        (["model=us/tiny", f"tokenizer={STORED / 'W8A8'}"], "has no tokenizer.json"),
        (["model=us/tiny", f"tokenizer={LLAMA}"], "is a file"),
        ([f"model={STORED / 'W8A8'}", "tokenizer=us/tiny"], "has 256 tokens, but .* only 64"),
        ([f"model={LLAMA}", "revision=v2"], "revision is v2, but .* is a path"),
        (["speculative_config.revision=v2"], "speculative_model, which is not set"),
    ],
)
def test_a_mistake_is_named_before_any_weights_are_downloaded(hub, tmp_path, sets, message):
    mamba = gguf_files.write(tmp_path / "mamba.gguf", {"general.architecture": "mamba"}, {})
    hub.publish("us/mamba", {"mamba-BF16.gguf": mamba})
    with pytest.raises(SetupError, match=message):
        find(*sets)
    assert not [name for name in hub.downloaded if name.endswith((".gguf", ".safetensors"))]


@pytest.mark.e2e
def test_a_router_gets_the_tokenizer_that_its_worker_was_given(hub, tmp_path):
    """The worker finds both in `download_dir`, with no network."""
    flags = {"tokenizer": "us/tiny", "tokenizer_revision": "v2", "download_dir": tmp_path / "own"}
    find(f"model={(model := 'us/tiny-GGUF:Q4_K_M')}", *(f"{k}={x}" for k, x in flags.items()))
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with Router("up", model, "--mixed=1", *given, env={"HF_HUB_OFFLINE": "1"}) as router:
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        _, chat = router.ready().http("/v1/chat/completions", body)
    assert (chat["model"], chat["usage"]["prompt_tokens"]) == (model, len("another"))
