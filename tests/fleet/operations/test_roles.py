"""Workers that change fleets, by hand and by the balancer, and fleets whose workers change."""

import contextlib
import time

import grpc
import pytest
from fleets import Router, Worker, make_request, run_command, wait_until
from traffic import Traffic, check_answers, checked_traffic

from splitserve.v1.admin_pb2 import SetRoleRequest
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.worker_pb2 import WORKER_ROLE_CONTEXT, WORKER_ROLE_GENERATION

ROLES = ("context", "context", "generation", "generation")
SETS = ("max_batch_size=4", "kv_cache_config.max_tokens=65536")


@pytest.fixture(scope="module")
def running_workers(tiny_model):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Worker(role, tiny_model, *SETS)) for role in ROLES]
        yield [worker.ready() for worker in started]


@pytest.fixture
def workers(running_workers):
    yield running_workers
    for role, worker in zip(ROLES, running_workers, strict=True):
        first = WORKER_ROLE_CONTEXT if role == "context" else WORKER_ROLE_GENERATION
        AdminStub(worker.channel).SetRole(SetRoleRequest(role=first))


def router_for(workers, *flags):
    listed = [f"--{role}={worker.address}" for role, worker in zip(ROLES, workers, strict=True)]
    return Router("router", *listed, *flags)


def addresses(router, role):
    return {worker["address"] for worker in router.workers(role)}


def num_on_duty(router, role):
    own = addresses(router, role)
    return sum((w["address"] in own) != w["is_lent"] for w in router.workers())


def servers_of(router):
    metrics = router.generate(make_request([time.time_ns() % 251] * 8, 3)).perf_metrics
    return metrics.context_server, metrics.generation_server


def test_a_worker_changes_fleets_for_every_router_and_no_request_is_lost(workers, oracle):
    moved = workers[0]
    with router_for(workers) as first, router_for(workers) as second:
        first.ready(), second.ready()
        with checked_traffic(oracle, second.generate) as traffic:
            for role in ("generation", "mixed", "context", "generation"):
                status, reply = first.http(
                    "/admin/set_role", {"worker": moved.info.id, "role": role}
                )
                assert (status, reply["ok"]) == (200, True)
                assert moved.address in addresses(first, role)
                wait_until(lambda role=role: moved.address in addresses(second, role))
                traffic.wait_for_more()
        assert {servers_of(second)[0] for _ in range(6)} == {workers[1].info.id}
        wait_until(lambda: servers_of(second)[1] == moved.info.id)
        table = run_command("status", "--url", first.url).stdout
        assert [moved.info.id, "generation"] in [line.split()[:2] for line in table.splitlines()]
        assert moved.log.count(" serves ") == 1  # it was not reloaded

        # The last context server is lent out, and still does its own fleet's work.
        loan = {"worker": workers[1].address, "role": "context", "is_lent": True}
        assert first.http("/admin/set_role", loan)[1]["ok"]
        assert num_on_duty(first, "context") == 0
        assert {servers_of(first)[0] for _ in range(6)} == {workers[1].info.id}

        for body, status, words in [
            ({"role": "mixed"}, 400, "worker"),
            ({"worker": "nobody", "role": "mixed"}, 404, "nobody"),
            ({"worker": moved.address, "role": "prefill"}, 400, "role"),
            ({"worker": moved.address, "role": "mixed", "is_lent": True}, 400, "is_lent"),
        ]:
            got, reply = first.http("/admin/set_role", body)
            assert got == status
            assert words in reply["error"]["message"]
        with pytest.raises(grpc.RpcError, match="worker is required"):
            AdminStub(first.channel).SetRole(SetRoleRequest(role=WORKER_ROLE_CONTEXT))


def test_the_balancer_follows_a_swing_and_one_of_two_routers_does_it(workers, oracle):
    flags = ["--auto-balance", "--ttft-ms=200"]
    flags += ["--set=auto_balance_config={interval_s: 0.25, hold_s: 1}"]
    with router_for(workers, *flags).ready() as first, router_for(workers, *flags) as second:
        second.ready()
        with Traffic(second.generate, shape=(3000, 2), num_clients=10) as traffic:
            wait_until(lambda: len(second.workers("context")) == 3, 60)
            traffic.shape = (4, 500)
            wait_until(lambda: len(second.workers("generation")) == 3, 60)
        check_answers(oracle, traffic.answers, most=8)
        assert [r.http("/cluster_info")[1]["is_balancer"] for r in (first, second)] == [True, False]
        assert "is now in the context fleet" in first.log
        assert " fleet. Prefill" not in second.log
        first.process.terminate()
        wait_until(lambda: second.http("/cluster_info")[1]["is_balancer"])


def test_balancing_needs_two_fleets():
    done = run_command(
        "router", "--mixed=127.0.0.1:1", "--auto-balance", "--port=0", "--grpc-port=0"
    )
    assert done.returncode == 1
    assert "--auto-balance needs context and generation servers" in done.stderr


def test_a_file_of_workers_is_followed_under_load(workers, oracle, tmp_path):
    path = tmp_path / "generation"

    def write(text):
        (draft := tmp_path / "draft").write_text(text)
        draft.replace(path)

    def problems():
        return " ".join(router.http("/cluster_info")[1]["listing_problems"])

    by_name = workers[0].address.replace("127.0.0.1", "localhost")
    flags = [f"--context={by_name}", f"--set=generation_servers.urls_file={path}"]
    with Router("router", *flags) as router:
        router.wait_for_log("Cannot read")
        write(f"{workers[2].address}  # the first\n")
        wait_until(lambda: len(router.workers()) == 2)
        assert router.ready().workers("context")[0]["url"] == by_name
        with checked_traffic(oracle, router.generate, shape=(40, 200)):
            write(f"{workers[3].address}\n")
            wait_until(lambda: addresses(router, "generation") == {workers[3].address})
            write("no port\n")
            wait_until(lambda: "line 1 is not HOST:PORT" in problems())
            assert servers_of(router)[1] == workers[3].info.id
            write(f"{workers[2].address}\n{workers[3].address}\n")
            wait_until(lambda: servers_of(router)[1] == workers[2].info.id)
            assert not problems()
        workers[2].wait_until_clean()
