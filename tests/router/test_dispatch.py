"""What each attempt sends to its workers, through a real router."""

from typing import get_args

import pytest
import tiny
from fleets import answer, make_request
from inner_fleet import PROMPT, InnerFleet, Weights

from splitserve.core.config.loading import load_settings
from splitserve.core.config.settings import RoutingPolicy
from splitserve.core.protocol.requests import is_generation_first, phases_of
from splitserve.core.protocol.results import join_sequences
from splitserve.core.serving.backend import run_list
from splitserve.core.serving.request_context import RequestContext
from splitserve.core.utils.errors import SetupError
from splitserve.router.dispatch.policies.base import Policy, policy_class
from splitserve.router.registry.remote_worker import Cause, RemoteWorker


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dispatch")
    weights = Weights(tiny.write_tokenizer(tiny.write_model(folder / "model")))
    with InnerFleet(folder) as fleet:
        yield fleet, [fleet.worker(role, weights) for role in ("context", "generation")], weights


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_prepared_request_is_unchanged_by_a_split_run_a_retry_and_a_resume(
    fleet, style, monkeypatch
):
    fleet, workers, weights = fleet
    router = fleet.router(workers, f"schedule_style={style}").wait_for("ready", "ready").router
    request = make_request(
        PROMPT, 8, streaming=True, logits_post_processor_name="crawl", allotted_time_ms=600_000
    )
    sent, real_submit = [], RemoteWorker.submit

    def submit(worker, command, output_queue):
        (routed,) = router.routed_requests
        watched = (request, routed._original, command.request)
        sent.append((command, [(each, each.SerializeToString()) for each in watched]))
        real_submit(worker, command, output_queue)
        if worker.role == "context" and routed.is_new:
            worker.interrupt(command.request_id, Cause.LOST)

    async def run():
        await router.prepare(request)
        prepared, results = request.SerializeToString(), []
        async for result in router.run(RequestContext(1000), request):
            if not results:
                (routed,) = router.routed_requests
                routed.worker.interrupt(routed.attempt_id, Cause.MOVED)
                fleet.hurry.set()
            results.append(result)
        return prepared, results

    fleet.hurry.clear()
    monkeypatch.setattr(RemoteWorker, "submit", submit)
    prepared, results = fleet.run(run())
    assert answer(*join_sequences(results))[:2] == weights.answer()
    phases = {
        "context_first": ["context", "context", "generation", "mixed"],
        "generation_first": ["generation", "context", "generation", "context", "mixed"],
    }
    assert [phases_of(command.request) for command, _ in sent] == phases[style]
    assert is_generation_first(sent[0][0].request) == (style == "generation_first")
    assert len({command.request_id for command, _ in sent}) == 3
    assert sent[-1][0].request.resume[0].output_token_ids
    assert request.SerializeToString() == prepared
    for _, snapshots in sent:
        assert all(each.SerializeToString() == data for each, data in snapshots)


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_late_release_spares_the_next_request_of_the_same_call(fleet, style, monkeypatch):
    """A transcription runs several lists under one id, and a lease is released after a while."""
    fleet, workers, weights = fleet
    router = fleet.router(workers, f"schedule_style={style}").wait_for("ready", "ready").router
    sent, real_submit = [], RemoteWorker.submit

    def submit(worker, command, output_queue):
        real_submit(worker, command, output_queue)
        if worker.role == "context":
            for request_id in sent:
                worker.release(request_id, abort=True)
            assert worker.has(command.request_id)
            sent.append(command.request_id)

    async def run():
        return [result async for _, result in run_list(router, 1000, [make_request(PROMPT, 8)])]

    monkeypatch.setattr(RemoteWorker, "submit", submit)
    for _ in range(2):
        assert answer(*join_sequences(fleet.run(run())))[:2] == weights.answer()
    assert len(sent) == 2


@pytest.mark.parametrize("name", get_args(RoutingPolicy))
def test_every_listed_routing_policy_has_its_class(name):
    assert issubclass(policy_class(name), Policy)


def test_an_unknown_routing_policy_is_refused_with_the_known_names():
    with pytest.raises(SetupError, match=r"router\.type cannot be 'fastest'.*'round_robin'"):
        load_settings(sets=["router.type=fastest"])
