"""From chunks to records, and from records to figures. Times here are made up."""

import itertools

import pytest
from foreign_server import chunk, sse
from hypothesis import given
from hypothesis import strategies as st

from splitserve.loadtest.experiment import goodput_caveats, run_caveats
from splitserve.loadtest.load.limits import Slo, find_goodput
from splitserve.loadtest.load.records import RequestFailed, RequestRecord, Run
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import Workload, synthetic_workload
from splitserve.loadtest.plan import Search
from splitserve.loadtest.targets.openai_stream import StreamReader


def read(*pieces):
    """The nth piece arrives at n seconds."""
    reader = StreamReader(record := RequestRecord(0, max_tokens=9))
    for time_s, piece in enumerate(pieces, start=1):
        reader.feed(piece, time_s)
    reader.finish(99)
    return record


def served(ttft_s, gaps_s=(), scheduled_s=0.0, **fields):
    times_s = list(itertools.accumulate([scheduled_s + ttft_s, *gaps_s]))
    fields |= {"token_times_s": times_s, "ended_s": times_s[-1], "outcome": "completed"}
    return RequestRecord(scheduled_s, len(times_s), num_output_tokens=len(times_s), **fields)


def test_tokens_of_one_chunk_arrive_together_and_count_even_without_text():
    pieces = chunk("", token_ids=[7]), chunk("abc", token_ids=[1, 2, 3]), chunk("", "length")
    record = read(*map(sse, pieces))
    assert (record.ttft_s, record.gaps_s, record.num_output_tokens) == (1, [1, 0, 0], 4)


def test_without_ids_a_chunk_with_text_is_a_token_and_usage_supplies_the_rest():
    opening = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    thought = {"choices": [{"delta": {"content": None, "reasoning_content": "hm"}}]}
    usage = {"prompt_tokens": 6, "completion_tokens": 4, "prompt_tokens_details": None}
    pieces = opening, thought, chunk(""), chunk("é€", "stop"), {"choices": [], "usage": usage}
    record = read(*map(sse, pieces))
    assert record.token_times_s == [2, 4, 4, 4]
    assert (record.num_prompt_tokens, record.cached_tokens) == (6, None)


@given(st.lists(st.integers(0, 300), max_size=8))
def test_a_stream_can_be_split_anywhere(cuts):
    events = sse(chunk("é\n"), chunk("data: x"), chunk("", "length")).replace(
        b"\\u00e9", "é".encode()
    )
    data = b": ping\r\n\r\n" + events.replace(b"\n\n", b"\r\n\r\n") + b"data:[DONE]"
    pieces = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(data)])]
    assert read(*pieces).num_output_tokens == 2


@pytest.mark.parametrize(
    ("ending", "outcome", "message"),
    [
        (b"", "cut_short", "after 1 of 9 tokens"),
        (b"data: [DONE]\n\n", "cut_short", "no finish reason"),
        (sse(chunk("", "abort")), "cut_short", "'abort'"),
        (sse({"error": {"message": "A worker\ndied."}}), "failed", "A worker died."),
        (sse({"object": "error", "message": "No room."}), "failed", "No room."),
        (b'error: {"message": "No slot."}\n\n', "cut_short", "no finish reason"),
        (b"data: <html>\n\n", "failed", "Not a completion's chunk"),
        (sse({"choices": [7]}), "failed", "Not a completion's chunk"),
    ],
)
def test_a_stream_that_does_not_finish_is_not_completed(ending, outcome, message):
    with pytest.raises(RequestFailed, match=message) as caught:
        read(sse(chunk()), ending)
    assert caught.value.outcome == outcome


def test_the_gap_limit_is_on_each_requests_own_99th_percentile():
    limits = Slo(ttft_ms=500, itl_ms=300)
    assert limits.are_met_by(served(0.5))
    assert not limits.are_met_by(served(0.501))
    assert limits.are_met_by(served(0.1, [0.25] * 99 + [5]))
    assert not limits.are_met_by(served(0.1, [0.25] * 98 + [5]))


def test_gaps_are_between_chunks_and_the_time_per_token_is_over_tokens():
    record = served(1, [0.5, 0, 0, 0] * 49 + [2, 0, 0, 0])
    run = Run([record], 1, duration_s=30)
    summary = summarize(run)
    assert (summary.gap_ms.count, summary.gap_ms.p50) == (50, 500)
    assert summary.request_p99_gap_ms.max == 2000  # which the 150 zeros would have hidden
    assert summary.tpot_ms.mean == 26_500 / 200
    assert Slo(tpot_ms=133).are_met_by(record)
    assert not Slo(tpot_ms=132).are_met_by(record)
    assert summarize(Run([served(1)], 1, duration_s=1)).tpot_ms is None
    (caveat,) = run_caveats(run, summary, Workload(()))
    assert caveat.startswith("A streamed chunk had 3.9 tokens")
    assert "repeats itself" in list(run_caveats(run, summary, synthetic_workload(2, 1, 1)))[-1]


def test_a_summary_can_be_checked_by_hand():
    pull = {"kv_cache_transfer_start": 8, "kv_cache_transfer_end": 8.5, "transport": "nixl"}
    records = [
        served(1, [3, 1], scheduled_s=1, sent_s=1.75, num_prompt_tokens=30, perf_metrics=pull),
        served(2, [1], num_prompt_tokens=10, cached_tokens=8),
        RequestRecord(0, 5, token_times_s=[0.1], outcome="cut_short"),
        RequestRecord(0, 5, outcome="refused"),
    ]
    summary = summarize(Run(records, 4, duration_s=10), Slo(ttft_ms=1500))
    assert (summary.completed, summary.failed, summary.share_met) == (2, 2, 0.25)
    assert (summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (4, 0.5)
    assert (summary.ttft_ms.p50, summary.ttft_ms.max) == (1000, 2000)  # the late send counts
    assert (summary.gap_ms.count, summary.hand_off_gap_ms.mean) == (3, 2000)
    assert (summary.transfer_ms.max, summary.transports) == (500, {"nixl": 1})
    assert (summary.cached_tokens, summary.send_delay_ms.max) == (8, 750)


@given(st.floats(0.01, 100), st.floats(0.01, 100), st.floats(0.01, 0.5))
def test_the_search_brackets_the_true_goodput(truth, start, precision):
    def probe(rate):
        return 0.9 if rate <= truth else 0.89

    found = find_goodput(probe, start, max_probes=30, precision=precision)
    assert found.rate <= truth < found.bad_rate <= found.rate * (1 + precision)


def test_a_search_from_a_good_guess_takes_short_strides():
    found = find_goodput(lambda rate: rate <= 11.5, 10, precision=0.11, stride=1.21)
    assert [probe.rate for probe in found.probes] == pytest.approx([10, 12.1, 11])


@pytest.mark.parametrize(
    ("truth", "options", "num_requests", "duration_s", "caveat"),
    [
        (5, {}, 100, 20, None),
        (1000, {"max_probes": 3}, 100, 6, "only a lower bound"),
        (0, {"min_rate": 1}, 100, 20, "No rate met the limits, down to 1.00"),
        (5, {"max_probes": 2}, 100, 20, "between 4.00 and 8.00"),
        (5, {}, 10, 2, "With 10 requests, chance decides"),
        (5, {}, 100, 50, "before a backlog could show"),
    ],
)
def test_a_goodput_that_cannot_be_trusted_says_so(truth, options, num_requests, duration_s, caveat):
    goodput = find_goodput(lambda rate: rate <= truth, 4, **options)
    run = Run([served(1)] * num_requests, num_requests, duration_s)
    caveats = list(goodput_caveats(goodput, run, Search(4, 8, 0.1)))
    assert [caveat in each for each in caveats] == ([True] if caveat else [])
