"""Large replies, which are written a little at a time."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.router.http.common.writing import (
    SLICE_BYTES,
    LargeJson,
    LongString,
    json_pieces,
    numbers,
    to_json,
)

TEXTS = st.text('a"\\é\n\u2028😀', max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


def lazily(value):
    if isinstance(value, dict):
        return lambda: {key: lazily(item) for key, item in value.items()}
    return map(lazily, value) if isinstance(value, list) else value


@given(VALUES)
def test_pieces_join_to_the_same_json(value):
    expected = json.dumps(value, separators=(",", ":"))
    assert "".join(json_pieces(value)) == "".join(json_pieces(lazily(value))) == expected
    assert to_json(lazily(value)) == expected


@pytest.mark.parametrize("number", [np.nan, -np.inf])
def test_a_tensors_number_never_becomes_null(number):
    with pytest.raises(ValueError, match="NaN or infinity"):
        numbers(np.array([1, number]))


def send_all(value, on_send=lambda: None):
    async def send(message):
        messages.append(message)
        on_send()

    messages = []
    asyncio.run(LargeJson(value)({"type": "http"}, None, send))
    return dict(messages[0]["headers"]), [message.get("body", b"") for message in messages[1:]]


def test_a_small_reply_has_its_length():
    headers, bodies = send_all({"a": iter([1, 2])})
    assert (headers[b"content-length"], bodies) == (b"11", [b'{"a":[1,2]}'])


def test_a_large_reply_is_made_only_as_it_is_sent():
    def pieces():
        for _ in range(100):
            made.append(SLICE_BYTES)
            yield "a" * SLICE_BYTES

    made, counts = [], []
    _, bodies = send_all({"data": LongString(pieces())}, lambda: counts.append(len(made)))
    assert json.loads(b"".join(bodies)) == {"data": "a" * sum(made)}
    assert all(num_made <= num_sent + 2 for num_sent, num_made in enumerate(counts))
