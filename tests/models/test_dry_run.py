"""What cannot run is refused by its config and its code alone, and nothing else is."""

import fake_hub
import pytest
import tiny
import transformers
from model_types import trial

from splitserve.core.config.window import Window
from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.loader.dry_run import check_runnable
from splitserve.models.loader.load import load_model
from splitserve.models.transformers_backend import model as backend


def only_config(folder, model_type, **keys):
    """Of a published size, which would take gigabytes."""
    transformers.AutoConfig.for_model(model_type, **keys).save_pretrained(folder)
    return Checkpoint("model", folder)


@pytest.mark.parametrize(
    ("model_type", "keys", "reason"),
    [
        ("mamba2", {}, "its linear_attention layers keep state"),
        ("rwkv", {"num_hidden_layers": 2}, "none of its layers calls"),
        ("falcon", {"num_hidden_layers": 2, "alibi": True}, "changes the mask of its attention"),
        ("roberta", {"num_hidden_layers": 2, "is_decoder": True}, "position ids that count from 0"),
        ("minicpm3", {"num_hidden_layers": 2}, "96 elements a head, and values 64"),
        ("aya_vision", {"architectures": ["AyaVisionForConditionalGeneration"]}, r"\(cohere2\)"),
        ("vit", {}, "no causal language model for vit"),
        ("llama", {"hidden_act": "tanh"}, "hidden_act is tanh"),
    ],
)
def test_a_refusal_needs_no_weights(tmp_path, model_type, keys, reason):
    checkpoint = only_config(tmp_path, model_type, **keys)
    with pytest.raises(SetupError, match=reason):
        check_runnable(checkpoint)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SetupError, match=reason):
        load_model(find_checkpoint(str(tmp_path)), kernels=None)


@pytest.mark.system
def test_a_download_stops_before_the_weights_of_a_model_that_cannot_run(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "model", "falcon", alibi=True)
    with fake_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("us/falcon", {path.name: path for path in folder.iterdir()})
        with pytest.raises(SetupError, match=r"^us/falcon has no .* changes the mask .* bias\.$"):
            find_checkpoint("us/falcon")
    assert "config.json" in hub.downloaded
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("model_type", ["cohere2", "ctrl", "olmoe", "opt"])
def test_a_model_that_fits_gets_through_every_check(tmp_path, model_type, monkeypatch):
    ends = []
    monkeypatch.setattr(backend, "check_positions", lambda *_: ends.append(model_type))
    check_runnable(only_config(tmp_path, model_type, num_hidden_layers=4))
    assert ends


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("qwen3_next", "native"), ("arcee", "transformers"), ("mpt", "refused")],
)
def test_the_survey_tells_how_a_type_runs(model_type, kind):
    assert trial.try_type(model_type).kind == kind


def test_the_survey_notices_a_model_that_differs(monkeypatch):
    def load_with_a_window(*arguments):
        return load_model(*arguments).with_windows(lambda layer: Window(60))

    monkeypatch.setattr(trial, "load_model", load_with_a_window)
    assert trial.try_type("llama").kind == "differs"
