"""How many messages pass between a router and its workers."""

import weakref
from unittest import mock

import pytest
from fleets import answer, make_request, wait_until
from inner_fleet import PROMPT

from splitserve.core.protocol.results import join_results
from splitserve.core.utils.heap import without_collections
from splitserve.router.dispatch.routed_request import RoutedRequest
from splitserve.router.frontend import router as frontend
from splitserve.router.http.sglang import generate
from splitserve.router.registry import connection
from splitserve.router.registry.remote_worker import RemoteWorker


@pytest.fixture
def updates():
    """Every message that the router gets."""
    spy = {"autospec": True, "side_effect": RemoteWorker.apply_update}
    with mock.patch.object(RemoteWorker, "apply_update", **spy) as apply_update:
        yield lambda: [call.args[1] for call in apply_update.call_args_list]


@pytest.mark.parametrize("fields", [{}, {"streaming": True}, {"stop": ["never said"]}])
def test_tokens_travel_together_if_nobody_waits_for_them(router, old, updates, fields, monkeypatch):
    monkeypatch.setattr(frontend, "ROUND_MS", 60_000)
    responses = router.inference.Generate(make_request(PROMPT, 20, **fields), timeout=60)
    assert answer(join_results([each.result for each in responses]))[:2] == old.answer(20)
    results = [response for update in updates() for response in update.responses]
    assert len(results) > 3 if fields else len(results) <= 3


def test_workers_keep_to_the_heartbeat_that_the_router_asks_for(fleet, pair, updates, monkeypatch):
    monkeypatch.setattr(connection, "heartbeat_ms", lambda num_workers, timeout_s: 60_000)
    router = fleet.router(pair).wait_for("ready", "ready")
    assert router.ask()[1] == "grpc"
    ticks, before = [], len(updates())
    fleet.loop.call_soon_threadsafe(pair[0].worker.health.watchers.add, lambda: ticks.append(1))
    wait_until(lambda: len(ticks) > 4)
    assert all(update.ListFields() for update in updates()[before:])
    assert not any(worker.is_unresponsive for worker in router.router.registry.workers)


def test_a_request_that_has_ended_is_freed_without_a_collection(router, monkeypatch):
    ended, close = [], RoutedRequest.close
    monkeypatch.setattr(RoutedRequest, "close", lambda r: ended.append(weakref.ref(r)) or close(r))
    with without_collections():
        router.ask()
        wait_until(lambda: ended and not any(each() for each in ended))


def test_generate_streams_the_same_log_probs_past_those_that_it_keeps(router, monkeypatch):
    monkeypatch.setattr(generate, "MAX_BACKLOG_BYTES", 0)
    params = {"seed": 1, "max_new_tokens": 9, "ignore_eos": True}
    body = {"text": "a", "sampling_params": params, "return_logprob": True}
    _, whole = router.http("/generate", body)
    _, (first, *_, last) = router.http("/generate", body | {"stream": True})
    scored = [reply["meta_info"]["output_token_logprobs"] for reply in (first, last, whole)]
    assert scored[:2] == [scored[2][:1], scored[2]]
