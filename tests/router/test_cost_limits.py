"""The limits on what lists and replies hold, through a real router and its workers."""

from unittest import mock

import pytest
import tiny
from fleets import answer, make_request, wait_until
from inner_fleet import PROMPT, InnerFleet, Weights

from splitserve.core.protocol import cost
from splitserve.core.protocol.results import join_sequences
from splitserve.core.serving import connections, reply_budget
from splitserve.core.utils.errors import overloaded
from splitserve.router.frontend import router as frontend
from splitserve.router.registry.remote_worker import Cause, RemoteWorker


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cost")
    weights = Weights(tiny.write_tokenizer(tiny.write_model(folder / "model")))
    with InnerFleet(folder) as fleet:
        workers = [fleet.worker(role, weights) for role in ("context", "generation")]
        yield fleet.router(workers).wait_for("ready", "ready")


@pytest.mark.parametrize(
    ("route", "param", "fields"),
    [
        ("/v1/embeddings", "input", {"cache_salt": "x" * 100_000, "pooling": "last"}),
        ("/v1/completions", "prompt", {"stop_words": [[1] * 64] * 256}),
        ("/generate", "text", {"sampling_params": {"regex": "a" * 1_000_000}}),
    ],
)
def test_a_list_gets_no_copies_of_a_huge_field(router, route, param, fields):
    status, reply = router.http(route, {param: ["a"] * 2048} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert "the limit is 64 MiB in all" in reply["error"]["message"]


def test_replies_that_outgrow_the_budget_wait_and_lose_nothing(router, monkeypatch):
    def request(seed):
        sampling = {"num_return_sequences": 2, "temperature": 1, "seed": seed}
        outputs = {"return_log_probs": True}
        return make_request(PROMPT, 120, sampling_config=sampling, output_config=outputs)

    def answers(call):
        return [answer(each)[:2] for each in join_sequences([each.result for each in call])]

    def interrupt(worker, request_id, cause):
        causes.append(cause)
        real(worker, request_id, cause)

    expected = [answers(router.inference.Generate(request(seed))) for seed in range(3)]
    causes, real, budget = [], RemoteWorker.interrupt, router.router.limiter.replies
    monkeypatch.setattr(RemoteWorker, "interrupt", interrupt)
    monkeypatch.setattr(frontend, "ROUND_MS", 0)  # or a quick answer may arrive whole
    monkeypatch.setattr(budget, "max_bytes", 400)  # each reply comes to 1,920
    for module in (cost, reply_budget):
        monkeypatch.setattr(module, "SMALL_REPLY_BYTES", 100)
    router.admin("pause")
    calls = [router.inference.Generate(request(seed), timeout=60) for seed in range(3)]
    wait_until(lambda: router.router.num_queued == 3)
    router.admin("resume")
    assert list(map(answers, calls)) == expected
    assert set(causes) == {Cause.SUSPENDED}
    wait_until(lambda: not budget.shares.total)


def test_calls_that_free_connections_pass_their_limit(router):
    with mock.patch.object(connections, "check_share", side_effect=overloaded("Full.")):
        assert router.http("/open_session", {})[0] == 429
        assert router.http("/abort_request", {"rid": "a"})[0] == 200
        assert router.http("/close_session", {"session_id": "a"})[0] == 404
        router.admin("resume")
