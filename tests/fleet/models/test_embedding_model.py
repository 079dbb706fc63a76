"""A model of sentence-transformers' with no LM head, as Qwen3-Embedding-8B is."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from engines import load
from fleets import Router, Worker

from splitserve.core.utils.errors import SetupError

MODULES = [{"path": "", "type": "sentence_transformers.models.Transformer"}]


def test_it_embeds_as_transformers_does_and_refuses_whatever_needs_logits(tmp_path):
    whole = variants.write(tmp_path / "whole", "qwen3", tie_word_embeddings=False)
    theirs = transformers.AutoModel.from_pretrained(whole, dtype=torch.float32)
    theirs.save_pretrained(folder := tmp_path / "headless")
    with pytest.raises(SetupError, match=r"lack lm_head\.weight"):
        load(folder)
    (tiny.write_tokenizer(folder) / "modules.json").write_text(json.dumps(MODULES))

    prompt = tiny.random_prompt(50, seed=0)
    with (
        Worker("mixed", folder) as worker,
        Router("router", f"--mixed={worker.ready().address}") as router,
    ):
        _, reply = router.ready().http("/v1/embeddings", {"input": prompt, "normalize": False})
        assert router.http("/health_generate")[0] == 200
        for asked in ({}, {"max_tokens": 0, "echo": True, "logprobs": 1}):
            status, refusal = router.http("/v1/completions", {"prompt": prompt} | asked)
            assert status == 400
            assert "the model has no LM head" in refusal["error"]["message"]
    with torch.inference_mode():
        expected = theirs(torch.tensor([prompt])).last_hidden_state[0, -1]
    np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-4)
