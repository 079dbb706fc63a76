"""`/perf_metrics`, and through it the record that every request leaves."""

import json

from fleets import TRANSPORT, context_only, make_request, wait_until

from splitserve.v1 import inference_pb2 as pb


def latest(fleet, count=1):
    status, entries = fleet.http(f"/perf_metrics?limit={count}")
    assert (status, len(entries)) == (200, count)
    return entries


def test_an_entry_has_what_the_client_was_told_and_no_text(tiny_fleet):
    extra = {"return_perf_metrics": True, "ignore_eos": True}
    raw = tiny_fleet.openai.completions.with_raw_response.create(
        model="tiny", prompt="a private matter", max_tokens=5, extra_body=extra
    )
    reply = raw.parse()
    (entry,) = latest(tiny_fleet)
    assert entry == reply.perf_metrics | {
        "request_id": raw.headers["x-request-id"],
        "prompt_index": 0,
        "tenant": None,
        "outcome": "length",
        "error": None,
        "prompt_tokens": reply.usage.prompt_tokens,
        "output_tokens": 5,
        "cached_tokens": reply.usage.prompt_tokens_details.cached_tokens,
    }
    assert entry["transport"] == TRANSPORT
    everything = tiny_fleet.http("/perf_metrics")[1]
    assert everything[-1] == entry  # reading did not consume it
    assert "private" not in json.dumps(everything)


def test_every_way_of_ending_leaves_an_entry(tiny_fleet):
    first = tiny_fleet.generate(make_request([1, 2, 3], 1)).output_token_ids[0]
    tiny_fleet.generate(make_request([1, 2, 3], 9, stop_words=[{"token_ids": [first]}]))
    tiny_fleet.generate(make_request([1, 2, 3], None, allotted_time_ms=1))
    params = tiny_fleet.generate(context_only(make_request([1, 2, 3], 9))).context_phase_params
    tiny_fleet.inference.Abort(pb.AbortRequest(request_id=params.req_id))
    grammar = {"type": "regex", "regex": "("}
    assert tiny_fleet.http("/v1/completions", {"prompt": [1], "response_format": grammar})[0] == 400
    stream = tiny_fleet.inference.Generate(make_request([1, 2, 3], None, streaming=True))
    request_id = str(next(stream).request_id)
    stream.cancel()
    wait_until(lambda: latest(tiny_fleet)[0]["request_id"] == request_id)

    entries = latest(tiny_fleet, 6)
    outcomes = ["length", "stop", "timeout", "handed_off", "error", "cancelled"]
    assert [entry["outcome"] for entry in entries] == outcomes
    assert all(entry["arrival_time"] < entry["last_token_time"] for entry in entries)
    assert (entries[4]["first_token_time"], entries[4]["output_tokens"]) == (None, 0)
    assert entries[5]["output_tokens"] > 0
    tiny_fleet.wait_until_clean()


def test_the_prompts_of_a_list_share_an_id(tiny_fleet):
    tiny_fleet.complete(prompt=[[1], [2, 3]], max_tokens=2)
    entries = latest(tiny_fleet, 2)
    assert len({entry["request_id"] for entry in entries}) == 1
    assert {(e["prompt_index"], e["prompt_tokens"]) for e in entries} == {(0, 1), (1, 2)}


def test_a_bad_limit_is_refused_by_name(tiny_fleet):
    assert latest(tiny_fleet, 0) == []
    for limit in ("-1", "x", "", "1.5", "9" * 5000):
        status, reply = tiny_fleet.http(f"/perf_metrics?limit={limit}")
        assert (status, reply["error"]["param"]) == (400, "limit")
