"""Two tenants on one 1P1D fleet: what each can see of the other, and do to it."""

import itertools
import json
import re
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
from fleets import Router, make_request, wait_until
from tiny import random_prompt

from splitserve.v1.cache_pb2 import WatchCacheRequest

KEYS = """
a-5ecret tenant=alpha
a-next-5ecret tenant=alpha
b-5ecret tenant=beta
bare-5ecret
"""
SLOW = {"logits_post_processor_name": "slow", "max_tokens": 3000, "ignore_eos": True}
CONTEXT_ONLY = {"max_tokens": 2, "disaggregated_params": {"request_type": "context_only"}}
seeds = itertools.count(23_000)


@pytest.fixture(scope="module")
def running(tiny_model, with_plugins):
    sets = (
        "kv_cache_config.max_tokens=4096",
        "max_batch_size=4",
        "max_queued_requests=8",
        "max_sessions=4",
        "lora_config.max_cpu_loras=4",
        "perf_metrics_max_requests=20",
        "enable_iter_req_stats=true",
        "log_requests=true",
        "cache_transceiver_config.kv_transfer_timeout_ms=600000",
    )
    env = with_plugins | {"SPLITSERVE_API_KEY": KEYS, "SPLITSERVE_ADMIN_KEY": "admin-5ecret"}
    with Router("up", tiny_model, *(f"--set={pair}" for pair in sets), env=env) as router:
        names = ("a", "a-next", "b", "bare", "admin")
        holders = {name.replace("-", "_"): router.using(f"{name}-5ecret") for name in names}
        holders["admin"].ready()
        yield SimpleNamespace(**holders)
        assert "5ecret" not in router.log


@pytest.fixture
def fleet(running):
    yield running
    running.admin.wait_until_clean()


def fresh(length):
    return random_prompt(length, next(seeds))


def num_cached(router, prompt, **body):
    usage = router.complete(prompt=prompt, **{"max_tokens": 2} | body)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def get_text(router, url):
    request = urllib.request.Request(url, headers={"authorization": router.key})
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def lease(router, prompt):
    (choice,) = router.complete(prompt=prompt, ignore_eos=True, **CONTEXT_ONLY)["choices"]
    return choice["disaggregated_params"] | {"request_type": "generation_only"}


def num_leased(fleet):
    return fleet.admin.workers("context")[0]["blocks"]["leased"]


# Leaks


@pytest.mark.parametrize("salt", ["", "shared"])
def test_a_cache_entry_is_its_tenants_under_any_of_its_keys(fleet, salt):
    prompt, holders = fresh(100), (fleet.a, fleet.b, fleet.bare, fleet.a_next)
    assert [num_cached(each, prompt, cache_salt=salt) for each in holders] == [0, 0, 0, 96]
    assert num_cached(fleet.a, prompt, cache_salt="a user behind a gateway") == 0
    for holder, count in ((fleet.a, 96), (fleet.bare, 96)):
        result = holder.client.generate(prompt, max_tokens=1, cache_salt=salt).result()
        assert result.cached_tokens == count


@pytest.mark.parametrize("guesser", ["a_next", "b"])
def test_nothing_that_a_client_can_read_tells_a_right_digit_from_a_wrong_one(fleet, guesser):
    holder, start = getattr(fleet, guesser), f"{next(seeds)} " * 6 + "My PIN is "

    def totals():
        fleet.admin.wait_until_clean()
        counts = [w["num_computed_prompt_tokens"] for w in holder.workers()]
        counts += [w["blocks"]["cached"] for w in holder.workers()]
        metrics = get_text(holder, f"{holder.url}/metrics")
        return counts + [float(n) for n in re.findall(r"_tokens_total\S* ([\d.]+)\n", metrics)]

    def clues(guess):
        before = totals()
        body = {"max_tokens": 2, "ignore_eos": True, "return_perf_metrics": True}
        reply = holder.complete(prompt=start + guess, **body)
        rises = [after - earlier for after, earlier in zip(totals(), before, strict=True)]
        sizes = {k: v for k, v in reply["perf_metrics"].items() if re.search("num_|size|rate", k)}
        step = holder.http("/iteration_stats?num_latest=1")[1][0]["inflight_batching_stats"]
        return reply["usage"], rises, sizes, step

    fleet.a.complete(prompt=f"{start}493817.", max_tokens=2)
    holder.complete(prompt=f"{start}none", max_tokens=2)
    assert clues("4x") == clues("5x")
    assert clues("49") == clues("48")


def test_a_client_cannot_say_whose_its_request_is(fleet):
    request = make_request([1], 1, tenant={"name": "alpha", "weight": 1})
    with pytest.raises(grpc.RpcError, match="tenant is for the router to set"):
        list(fleet.b.inference.Generate(request, metadata=[("authorization", fleet.b.key)]))


def test_a_key_sees_only_its_own_requests_and_blocks_and_the_admin_sees_all(fleet):
    def seen_by(holder):
        recent = {entry["tenant"] for entry in holder.http("/perf_metrics")[1]}
        steps = holder.http("/iteration_stats")[1]
        listed = {each["tenant"] for step in steps for each in step["request_stats"]}
        metrics = set(re.findall(r'tenant="(.*?)"', get_text(holder, f"{holder.url}/metrics")))
        url = holder.workers()[0]["metrics_url"].replace("/metrics", "/perf_metrics")
        return recent, listed, metrics, {x["tenant"] for x in json.loads(get_text(holder, url))}

    def hashes(holder):
        events = holder.http("/kv_cache_events", {})[1]
        over_http = {each for event in events for each in event["data"].get("block_hashes", ())}
        request, key = WatchCacheRequest(once=True), [("authorization", holder.key)]
        events = [e for r in holder.inference.WatchCache(request, metadata=key) for e in r.events]
        assert over_http == {each for event in events for each in event.stored.block_hashes}
        return over_http

    fleet.admin.http("/admin/flush_cache", {})
    num_cached(fleet.a, fresh(70))
    fleet.b.complete(prompt=[[1]] * 20, max_tokens=1)  # as many as /perf_metrics keeps
    num_cached(fleet.b, fresh(100))
    fleet.admin.wait_until_clean()
    assert seen_by(fleet.a_next) == ({"alpha"},) * 4
    assert seen_by(fleet.b) == ({"beta"},) * 4
    assert all(names >= {"alpha", "beta"} for names in seen_by(fleet.admin))
    assert [len(hashes(each)) for each in (fleet.a, fleet.b, fleet.bare)] == [2, 3, 0]
    assert hashes(fleet.admin) == hashes(fleet.a) | hashes(fleet.b)
    key = [("authorization", fleet.b.key)]
    with pytest.raises(grpc.RpcError, match="tenant must be the API key's own"):
        next(fleet.b.inference.WatchCache(WatchCacheRequest(tenant="alpha"), metadata=key))
    assert "5ecret" not in get_text(fleet.admin, f"{fleet.admin.url}/metrics")
    assert re.search(r"Ended\..*tenant=\W?alpha", fleet.admin.log)


@pytest.mark.parametrize("by", ["label", "client_id", "request_id"])
def test_only_its_own_tenant_can_abort_a_request(fleet, by):
    result = fleet.a.client.generate([1], label="job-1", client_id=7, **SLOW)
    bodies = {"label": {"rid": "job-1"}, "client_id": {"client_id": 7}}
    body = bodies.get(by, {"rid": str(result.request_id)})
    assert fleet.b.http("/abort_request", body)[1] == {"num_aborted": 0}
    assert fleet.a_next.http("/abort_request", body)[1] == {"num_aborted": 1}
    assert result.result().outputs[0].finish_reason == "cancelled"


def test_only_its_own_tenant_can_end_a_lease_or_use_it(fleet):
    params = lease(fleet.a, prompt := fresh(64))
    wait_until(lambda: num_leased(fleet) == 2)
    fleet.b.http("/abort_request", {"rid": str(params["ctx_request_id"])})
    body = {"prompt": prompt, "max_tokens": 2, "disaggregated_params": params}
    assert fleet.b.http("/v1/completions", body)[0] == 400
    num_cached(fleet.b, [1])  # which goes to the context server after those
    wait_until(lambda: num_leased(fleet) <= 2)
    assert num_leased(fleet) == 2
    fleet.a.http("/abort_request", {"rid": str(params["ctx_request_id"])})


def test_a_session_exists_only_for_its_tenant_and_each_has_a_share_of_them(fleet):
    def say(holder, text, rid, **place):
        body = {"text": text, "rid": rid, "session_params": {"id": "s"} | place}
        return holder.http("/generate", body | {"sampling_params": {"max_new_tokens": 1}})

    def open_session(holder, name):
        return holder.http("/open_session", {"session_id": name})[0]

    assert open_session(fleet.a, "s") == say(fleet.a, "My PIN is 493817.", "t1")[0] == 200
    go_on = {"text": "", "session_params": {"id": "s", "rid": "t1"}}
    assert fleet.b.http("/generate", go_on)[0] == 404
    assert fleet.b.http("/close_session", {"session_id": "s"})[0] == 404
    assert [open_session(fleet.b, name) for name in "stuv"] == [200, 200, 200, 429]
    assert fleet.b.http("/generate", go_on)[0] == 404
    assert [open_session(fleet.a, name) for name in "tu"] == [200, 429]
    assert fleet.a_next.http("/generate", go_on)[0] == 200


def test_task_ids_and_the_room_for_them_are_each_tenants_own(fleet):
    def ask(holder, task_id, value=None):
        lora = {"task_id": task_id}
        if value is not None:
            lora |= {"config": [[1, 0, 1]], "weights": [[value] * 128]}
        body = {"prompt": [5, 6, 7], "max_tokens": 1, "logprobs": 0, "temperature": 0}
        status, reply = holder.http("/v1/completions", body | {"lora_config": lora})
        return reply["choices"][0]["logprobs"]["token_logprobs"] if status == 200 else status

    own = ask(fleet.a, 7, 0.5)
    assert ask(fleet.b, 7) == 404
    assert ask(fleet.b, 7, 0.0) not in (own, 404)
    for task_id in range(100, 106):  # more than a server has room for
        ask(fleet.b, task_id, task_id / 1000)
    assert ask(fleet.a_next, 7) == own
    wait_until(lambda: fleet.a.workers()[0]["adapters"] == [7])
    assert fleet.bare.workers()[0]["adapters"] == []


# Fairness


def test_a_tenant_is_served_while_another_fills_the_batch_and_the_queue(fleet):
    hogs = [fleet.b.client.generate([1], priority=100, **SLOW) for _ in range(4)]
    wait_until(lambda: fleet.admin.workers("generation")[0]["num_running"] == 4)
    hogs += [fleet.b.client.generate([1], priority=100, **SLOW) for _ in range(8)]
    wait_until(lambda: fleet.admin.http("/cluster_info")[1]["num_queued"] == 8)
    assert fleet.b.http("/v1/completions", {"prompt": [1]})[0] == 429
    for _ in range(3):
        reply = fleet.a.complete(prompt=fresh(10), max_tokens=4, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 4
    assert fleet.admin.http("/cluster_info")[1]["num_queued"] == 8
    refusals = 'splitserve_tenant_refusals_total{reason="overloaded",tenant="beta"}'
    assert refusals in get_text(fleet.admin, f"{fleet.admin.url}/metrics")
    for hog in hogs:
        hog.abort()


def test_unclaimed_leases_are_evicted_and_their_params_still_work(fleet):
    prompts = [fresh(1000) for _ in range(3)]
    taken = [lease(fleet.b, prompt) for prompt in prompts]
    assert fleet.b.http("/v1/completions", {"prompt": fresh(1000)} | CONTEXT_ONLY)[0] == 429
    own = lease(fleet.a, fresh(100))
    num_cached(fleet.a, fresh(1250))
    wait_until(lambda: num_leased(fleet) == 2 * 32 + 4)
    fleet.a.http("/abort_request", {"rid": str(own["ctx_request_id"])})
    body, transports = {"max_tokens": 2, "ignore_eos": True, "return_perf_metrics": True}, []
    for prompt, params in zip(prompts, taken, strict=True):
        reply = fleet.b.complete(prompt=prompt, disaggregated_params=params, **body)
        whole = fleet.b.complete(prompt=prompt, **body)
        assert reply["choices"][0]["token_ids"] == whole["choices"][0]["token_ids"]
        transports.append(reply["perf_metrics"]["transport"])
    assert transports[0] == "recompute" != transports[2]
