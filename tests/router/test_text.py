"""Detokenizing and stop strings, however the text is cut up."""

import functools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from splitserve.client.options import make_request
from splitserve.router.text import tokenizer as ours
from splitserve.router.text.detokenizer import Detokenizer, StopStrings
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.v1.inference_pb2 import Result


def sentencepiece_style():
    """As Llama 2's: unknown characters become bytes, and a leading space is dropped."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def stream(decode, prompt, token_ids):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@settings(max_examples=200)
@given(prompt=st.text("ab é語🦜", min_size=1), text=st.text("ab \né語🦜"))
@example(prompt="a", text=" a a")
@example(prompt="語", text="語" * 100)
def test_streamed_text_is_the_text_that_was_encoded(real_tokenizer, kind, prompt, text):
    tokenizer = real_tokenizer.backend_tokenizer if kind == "byte-level" else sentencepiece_style()
    prompt_ids = tokenizer.encode(prompt).ids
    token_ids = (
        tokenizer.encode(text).ids
        if kind == "byte-level"
        else tokenizer.encode(prompt + "b" + text).ids[len(prompt_ids) :]
    )
    expected = tokenizer.decode(prompt_ids + token_ids)[len(tokenizer.decode(prompt_ids)) :]
    assert expected.endswith(text)
    assert "".join(stream(tokenizer.decode, prompt_ids, token_ids)) == expected


@settings(max_examples=200)
@given(st.lists(st.integers(100, 270), max_size=120))
def test_any_bytes_stream_as_they_decode(real_tokenizer, token_ids):
    decode = real_tokenizer.backend_tokenizer.decode
    assert "".join(stream(decode, [100], token_ids)) == decode(token_ids)


def test_a_long_run_of_invalid_bytes_is_not_decoded_over_and_over(real_tokenizer):
    lengths = []

    def decode(token_ids):
        lengths.append(len(token_ids))
        return real_tokenizer.backend_tokenizer.decode(token_ids)

    parrot = real_tokenizer.encode("🦜")
    for count in range(990, 1030):  # wherever the bound falls, the character after it is whole
        assert (
            "".join(stream(decode, [100], parrot[-1:] * count + parrot)) == "\ufffd" * count + "🦜"
        )
    assert max(lengths) < 40


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=10),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    keeps_match=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_to_be_completed(pieces, stops, keeps_match):
    text = expected = "".join(pieces)
    match = None
    for end in range(len(text) + 1):
        if match := max(
            (stop for stop in stops if text[:end].endswith(stop)), key=len, default=None
        ):
            expected = text[: end if keeps_match else end - len(match)]
            break

    scanner, sent = StopStrings(stops, keeps_match), ""
    for piece in pieces:
        sent += scanner.add(piece)
        if scanner.match:
            break
    assert (sent + scanner.flush(), scanner.match) == (expected, match)


def test_only_what_could_start_a_stop_string_is_held_back():
    scanner = StopStrings(["END"], keeps_match=False)
    assert [scanner.add(piece) for piece in ("an E", "N", "E", "!")] == ["an ", "", "EN", "E!"]


def test_one_bad_byte_is_one_replacement_character_with_byte_fallback():
    pieces = stream(sentencepiece_style().decode, [257], [*"😀".encode(), 0xF0])
    assert "".join(pieces) == "😀\ufffd"


@pytest.mark.parametrize(
    ("prompt", "options", "start"),
    [
        ([{"role": "user", "content": "b"}], {}, ""),
        ([{"role": "assistant", "content": "b"}], {"continue_final_message": True}, " "),
        ("b", {}, " "),
        ("b", {"starts_text": True}, ""),
    ],
)
def test_only_a_chats_reply_loses_its_first_space_with_sentencepiece(prompt, options, start):
    tokenizer = ours.Tokenizer({"tokenizer.json": sentencepiece_style().to_str().encode()}, None)
    request = make_request(prompt, options)
    request.input_token_ids[:] = tokenizer.encode("[/INST]", False)
    result = Result(output_token_ids=tokenizer.encode("a a", False))
    SequenceText(TextRules(request, tokenizer), "0").complete(result)
    assert result.text == f"{start}a a"


ADDED = {
    "plain": [],
    "longer": [AddedToken("<s>a", normalized=False)],
    "eats spaces after": [AddedToken("<b>", rstrip=True, normalized=False)],
    "eats spaces before": [AddedToken("<s>b", lstrip=True, normalized=False)],
    "overlaps": [AddedToken("a<", normalized=False)],
}


@functools.cache
def with_turns(added, marks_first_word):
    backend = sentencepiece_style()
    if marks_first_word:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(["<s>", *ADDED[added]])
    return ours.Tokenizer({"tokenizer.json": backend.to_str().encode()}, "<s>{{ messages }}")


@pytest.mark.parametrize("added", ADDED)
@given(st.lists(st.sampled_from(["<s>", "<b>", "<", "a", "b", " ", "é"])), st.booleans())
@example(["a", "<s>", " ", "<s>", "b", "<b>", " ", "<s>", "a"], True)
@settings(deadline=None, max_examples=40)
def test_a_chats_pieces_have_the_tokens_of_the_whole(added, words, marks_first_word):
    tokenizer, text = with_turns(added, marks_first_word), "".join(words)
    pieces = list(tokenizer.split(text, min_length=1))
    token_ids = [token_id for piece in pieces for token_id in tokenizer.encode(piece, False)]
    assert token_ids == tokenizer.encode(text, False)
    is_unsafe = added in ("eats spaces before", "overlaps")
    assert len(pieces) == 1 + (0 if is_unsafe else text.count("<s>", 1))
