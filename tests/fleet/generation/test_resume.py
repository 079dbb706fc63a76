"""`resume`, as a client of its own uses it."""

import grpc
import pytest
from tiny import EOS, random_prompt

from splitserve.client.options import make_request
from splitserve.core.protocol.results import join_sequences
from splitserve.v1 import inference_pb2 as pb

OPTIONS = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 3, "streaming": True}
OPTIONS |= {"frequency_penalty": 1, "return_log_probs": True}
AMBIGUOUS = "start: a\na: a a | a a a | /[a-z]/"
each_server = pytest.mark.parametrize("server", ["tiny_fleet", "oracle"], indirect=True)


@pytest.fixture
def server(request):
    server = request.getfixturevalue(request.param)
    yield server
    server.wait_until_clean()


def run(server, **options):
    return server.results(make_request(random_prompt(50, 0), OPTIONS | options))


@each_server
@pytest.mark.parametrize("lengths", [[1], [39], [40], [0, 20, None], [14, 1, 40]], ids=str)
def test_each_sequence_resumes_where_it_stopped(server, lengths):
    wholes = join_sequences(run(server, n=len(lengths)))
    so_far = [
        pb.SequenceSoFar(
            output_token_ids=whole.output_token_ids[:length],
            cum_log_prob=sum(whole.log_probs[:length]),
            has_ended=length is None,
        )
        for whole, length in zip(wholes, lengths, strict=True)
    ]
    rests = join_sequences(run(server, n=len(lengths), resume=so_far))
    assert [r.sequence_index for r in rests] == [i for i, n in enumerate(lengths) if n is not None]
    assert rests[-1].usage == wholes[-1].usage
    for rest in rests:
        whole, length = wholes[rest.sequence_index], lengths[rest.sequence_index]
        assert (rest.output_offset, rest.finish_reason) == (length, pb.LENGTH)
        assert rest.output_token_ids == whole.output_token_ids[length:]
        assert rest.log_probs == whole.log_probs[length:]
        assert length == 40 or rest.cum_log_prob == whole.cum_log_prob


def test_text_that_was_held_back_comes_after_the_resume(tiny_fleet):
    options = {"regex": "abcéabcéabc!", "stop": ["abc!"], "ignore_eos": False}
    (whole,) = join_sequences(run(tiny_fleet, **options))
    assert whole.text == "abcéabcé"
    for length, text in ((2, "abcéabcé"), (4, "abcéabcé"), (5, "abcé"), (11, ""), (14, "")):
        so_far = pb.SequenceSoFar(output_token_ids=whole.output_token_ids[:length])
        (rest,) = join_sequences(run(tiny_fleet, resume=[so_far], **options))
        assert (rest.text, rest.stop_reason.text) == (text, "abc!")
        assert rest.output_token_ids == whole.output_token_ids[length:]


@each_server
@pytest.mark.parametrize(
    ("so_far", "options", "words"),
    [
        ([[1], [2]], {}, "resume has 2 entries, but there are 1 sequences"),
        ([[1] * 41], {}, "resume has 41 tokens, but max_tokens is 40"),
        ([[300]], {}, "resume has token id 300"),
        ([None], {}, "every sequence has ended"),
        (
            [[1], [2]],
            {"beam_width": 2, "temperature": None},
            "beam_width cannot be used with resume",
        ),
        ([[1]], {"request_type": "context_only"}, "request_type cannot be used with resume"),
        ([[EOS - 1]], {"regex": "a+", "ignore_eos": False}, "regex cannot be followed"),
        ([[64] * 2000], {"ebnf": AMBIGUOUS, "max_tokens": 4000, "ignore_eos": False}, "ambiguous"),
    ],
)
def test_a_resume_that_does_not_fit_is_refused(server, so_far, options, words):
    resume = [pb.SequenceSoFar(output_token_ids=ids, has_ended=ids is None) for ids in so_far]
    with pytest.raises(grpc.RpcError, match=words) as caught:
        run(server, resume=resume, **options)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
