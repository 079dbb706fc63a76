"""Embeddings, tokenizing and model info, over HTTP and gRPC."""

import numpy as np
import pytest
from tiny import EOS, random_prompt

from splitserve.client import RequestError

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_are_the_same_everywhere_and_use_only_the_context_fleet(
    tiny_fleet, oracle, pooling
):
    inputs = [random_prompt(length, seed=length) for length in (1, 40, 700)]
    expected = oracle.client.embed(inputs, pooling)
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, rtol=1e-6)
    tiny_fleet.wait_until_clean()
    before = tiny_fleet.workers("generation")
    assert np.array_equal(tiny_fleet.client.embed(inputs, pooling), expected)
    for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 by default
        reply = tiny_fleet.openai.embeddings.create(
            model="tiny", input=inputs, extra_body={"pooling": pooling}, **form
        )
        assert [each.embedding for each in reply.data] == expected.tolist()
        assert reply.usage.prompt_tokens == 741
    tiny_fleet.wait_until_clean()
    assert tiny_fleet.workers("generation") == before


def test_an_embedding_is_the_last_hidden_state_cut_and_scaled(tiny_fleet):
    client = tiny_fleet.client
    state = (
        client.generate("abc", max_tokens=0, return_hidden_states=True)
        .result()
        .context_hidden_states[-1]
    )
    assert np.array_equal(client.embed(["abc"], normalize=False)[0], state)
    np.testing.assert_allclose(
        client.embed(["abc"], dimensions=8)[0], state[:8] / np.linalg.norm(state[:8]), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input"),
        ("/v1/embeddings", {"input": "a" * 5000}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_refusals(tiny_fleet, route, body, param):
    status, reply = tiny_fleet.http(route, body)
    assert (status, reply["error"]["param"]) == (400, param)


def test_tokenizing_gives_what_generating_uses(tiny_fleet):
    client, used = tiny_fleet.client, tiny_fleet.complete(messages=CHAT, max_tokens=5)
    token_ids = used["prompt_token_ids"]
    assert client.tokenize(CHAT) == token_ids
    reply = {
        "count": len(token_ids),
        "max_model_len": 4096,
        "tokens": token_ids,
        "token_strs": None,
    }
    assert tiny_fleet.http("/tokenize", {"messages": CHAT}) == (200, reply)
    assert (
        client.generate(CHAT, max_tokens=5).result().outputs[0].text
        == used["choices"][0]["message"]["content"]
    )

    text = "é<eos>" * 2000  # longer than the context
    token_ids = tiny_fleet.http("/tokenize", {"prompt": text})[1]["tokens"]
    assert token_ids == client.tokenize(text)
    assert tiny_fleet.http("/detokenize", {"tokens": token_ids})[1] == {"prompt": text}
    assert client.detokenize(token_ids) == text


def test_model_info_and_what_a_worker_leaves_to_the_router(tiny_fleet, oracle):
    info = tiny_fleet.client.model_info()
    assert (info.name, info.max_seq_len, info.hidden_size, info.eos_token_ids) == (
        "tiny",
        4096,
        64,
        [EOS],
    )
    assert (
        info.logits_post_processor_names == oracle.client.model_info().logits_post_processor_names
    )
    assert "even" in info.logits_post_processor_names
    with pytest.raises(RequestError, match="router"):
        oracle.client.tokenize("a")


def test_an_embedding_is_cached_under_its_salt(tiny_fleet):
    first, second = (random_prompt(70, seed) for seed in (7401, 7402))
    assert tiny_fleet.http("/v1/embeddings", {"input": first, "cache_salt": "a"})[0] == 200
    tiny_fleet.client.embed([second], cache_salt="a")
    for prompt in (first, second):
        replies = [
            tiny_fleet.complete(prompt=prompt, max_tokens=1, cache_salt=s) for s in ("", "a")
        ]
        plain, salted = (r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies)
        assert plain < 32 < salted
