"""A config from the cache is the one that transformers would give, and needs no transformers."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

import pytest
import variants

from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import Checkpoint
from splitserve.models.config.parsing import parse_config
from splitserve.models.loader import config_cache
from splitserve.models.loader.config_cache import cached_config

LOAD = """
import sys
import splitserve.entrypoints.worker.main
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import load_model
load_model(find_checkpoint(sys.argv[1]), select_kernels("auto", 1), cache_size_bytes=1 << 30)
print("transformers" in sys.modules)
"""


pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def checkpoint(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    return Checkpoint("model", tmp_path)


@pytest.fixture
def parsed(monkeypatch):
    """The checkpoints whose configs this process has parsed."""
    found = []
    monkeypatch.setattr(config_cache, "parse_config", lambda c: found.append(c) or parse_config(c))
    return found


def edit(checkpoint, **changes):
    text = json.dumps(checkpoint.read_json("config.json") | changes)
    (checkpoint.folder / "config.json").write_text(text)


def test_a_worker_never_imports_transformers_for_a_native_model(tiny_model):
    command = [sys.executable, "-P", "-c", LOAD, tiny_model]
    assert subprocess.check_output(command, text=True) == "False\n"


def test_every_family_parses_to_the_same_digits_without_torch(parsed, cache):
    folders = list(map(variants.folder_of, variants.FAMILIES | variants.HYBRIDS))
    subprocess.run([sys.executable, "-P", "-m", config_cache.__name__, *folders], check=True)
    for checkpoint in (Checkpoint("model", folder) for folder in folders):
        assert repr(cached_config(checkpoint)) == repr(parse_config(checkpoint))
    assert not parsed
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}


@pytest.mark.parametrize("change", ["config", "transformers", "source", "damage", "owner"])
def test_an_entry_that_may_be_wrong_is_not_used(checkpoint, cache, monkeypatch, parsed, change):
    parse_config(checkpoint)  # with transformers imported, no other process is started
    assert cached_config(checkpoint) == cached_config(checkpoint)
    assert len(parsed) == 1
    if change == "config":
        edit(checkpoint, rms_norm_eps=0.25)
    elif change == "transformers":
        monkeypatch.setattr(importlib.metadata, "version", lambda name: "another release")
    elif change == "source":
        monkeypatch.setattr(config_cache, "source_digest", lambda: "another release")
    elif change == "damage":
        (path,) = cache.iterdir()
        path.write_text(path.read_text().replace("is_gated=True", "is_gated=None"))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cached_config(checkpoint) == parse_config(checkpoint)
    assert len(parsed) == 2


def test_a_bad_config_is_refused_in_the_same_words(checkpoint):
    edit(checkpoint, hidden_act="tanh")
    with pytest.raises(SetupError, match="hidden_act is tanh"):
        cached_config(checkpoint)


def test_it_parses_as_before_if_the_folder_cannot_be_used(checkpoint, cache):
    cache.touch()
    assert cached_config(checkpoint) == parse_config(checkpoint)
