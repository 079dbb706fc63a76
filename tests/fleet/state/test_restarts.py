"""A server that restarts comes back in its fleet's present state, or gets no traffic."""

import asyncio
import json
import shutil

import adapters
import grpc
import pytest
from fleets import HOST, Router, answer, make_request, wait_until
from inner_fleet import PROMPT

from splitserve.core.config.settings import WorkerSettings
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.utils.errors import RequestError, SetupError
from splitserve.router.registry import state_file
from splitserve.v1 import admin_pb2 as pb
from splitserve.worker.admin.weights.sources import WeightSources

POET = {"lora_config": {"name": "poet"}}


@pytest.fixture(scope="module")
def poet(old, tmp_path_factory):
    return adapters.write_lora(old.folder, tmp_path_factory.mktemp("poet"), 1)


def restart_all(fleet, pair, weights, *sets):
    fleet.kill_all()
    pair[:] = [fleet.restart(worker, weights) for worker in pair]
    return fleet.router(pair, *sets)


def file_of(fleet, router):
    """Once its writes in the background are over."""
    fleet.run(router.router.registry.fleet_state.store())
    (path,) = (fleet.folder / "fleet-state").glob("*.json")
    return path


def wait_for_problem(router, words):
    wait_until(lambda: all(words in str(problem) for problem in router.column("problem")), 60)
    assert set(router.column("state")) == {"down"}
    assert router.http("/v1/completions", {"prompt": [1]})[0] == 503


def test_a_call_in_which_a_worker_fails_is_no_success(pair, router):
    for call, body in (
        ("update_weights_from_disk", {"model_path": "/missing"}),
        ("update_weights_from_tensor", b"\0" * 16),
        ("get_weights_by_name", {"name": "missing"}),
    ):
        reply = router.admin(call, body, status=502)
        assert (reply["ok"], [bool(w["error"]) for w in reply["workers"]]) == (False, [True] * 2)
    pair[1].kill()
    router.wait_for("ready", "down")
    for call in ("flush_cache", "pause", "resume", "get_internal_state", "configure_logging"):
        reply = router.admin(call, status=502)
        assert [bool(worker["error"]) for worker in reply["workers"]] == [False, True]
    with pytest.raises(grpc.RpcError, match=r"1 of 2 workers failed.*It is down") as failure:
        router.stub.FlushCache(pb.FlushCacheRequest())
    assert failure.value.code() == grpc.StatusCode.ABORTED
    data = dict(failure.value.trailing_metadata())["splitserve-response-bin"]
    outcomes = pb.FlushCacheResponse.FromString(data).workers
    assert [outcome.HasField("error") for outcome in outcomes] == [False, True]

    router.stub.ReleaseMemory(pb.ReleaseMemoryRequest(worker=pair[0].address))
    with pytest.raises(grpc.RpcError, match=r"1 of 1 workers failed.*resume_memory first"):
        pair[0].stub.Resume(pb.ResumeRequest())
    (outcome,) = router.admin("resume", status=502, worker=pair[0].address)["workers"]
    assert outcome["error"] == "Its memory is released. Call resume_memory first."


def test_a_drain_must_say_whose_it_is_and_so_must_the_resume_that_ends_it(pair, router):
    for body in (b"", {"exit": True}, {"all": False}, {"all": True, "worker": pair[0].address}):
        assert router.admin("drain", body, status=400)["error"]["param"] == "worker"
    with pytest.raises(grpc.RpcError, match="worker is required, or else all"):
        router.stub.Drain(pb.DrainRequest())
    assert router.column("state") == ["ready", "ready"]
    router.admin("drain", all=True)
    router.admin("resume", worker=pair[0].address)
    router.admin("pause")
    router.admin("resume")
    router.wait_for("ready", "draining")
    assert [each.worker.health.is_draining for each in pair] == [False, True]


@pytest.mark.parametrize(
    ("stop", "state", "start"),
    [("pause", "paused", "resume"), ("release_memory", "sleeping", "resume_memory")],
)
def test_a_worker_comes_back_stopped_through_a_router_that_never_saw_the_call(
    fleet, pair, router, old, stop, state, start
):
    router.admin(stop)
    router.kill()
    pair[1] = fleet.restart(pair[1], old)
    other = fleet.router(pair)
    wait_until(lambda: "paused" in str(other.http("/health")[1]), 60)
    held = fleet.beside.submit(other.ask)
    other.wait_for(state, state)
    assert (other.http("/health")[0], other.http("/ready")) == (503, (200, {"status": "paused"}))
    wait_until(lambda: other.router.num_queued == 1)

    # Now only the router knows, and another can end it.
    pair[:] = [fleet.restart(worker, old) for worker in pair]
    wait_until(lambda: other.column("id") == [each.worker.info.id for each in pair], 60)
    wait_until(lambda: other.column("problem") == [None, None], 60)
    other.wait_for(state, state)
    assert not held.done()
    fleet.router(pair).wait_for(state, state).admin(start)
    assert held.result()[0] == old.answer()


def test_a_pause_that_was_ended_worker_by_worker_does_not_come_back(fleet, pair, router, old):
    router.admin("pause")
    router.admin("resume", worker=pair[0].address)
    assert router.wait_for("ready", "paused").ask()[0] == old.answer()
    fleet.restart(pair[1], old)
    router.wait_for("ready", "ready")


def test_restarted_servers_take_the_fleets_settings_and_logging(fleet, old):
    dumping = "dump_requests_folder=dump"
    pair = [fleet.worker(role, old, dumping) for role in ("context", "generation")]
    router = fleet.router(pair, dumping).wait_for("ready", "ready")
    settings = {"max_batch_size": 32, "max_num_tokens": 100, "max_retries": 1}
    router.admin("set_internal_state", settings=settings)
    router.admin("set_internal_state", settings={"max_batch_size": 5}, worker=pair[0].address)
    router.admin("set_internal_state", settings={"max_batch_size": 6}, check_only=True)
    router.admin("configure_logging", dump_requests_folder="")
    router.kill()
    pair[1] = fleet.restart(pair[1], old, dumping, "max_num_tokens=64")
    router = fleet.router(pair, dumping).wait_for("ready", "ready")
    state = router.admin("get_internal_state")
    in_force = [tuple(worker["in_force"].values()) for worker in state["workers"]]
    assert (in_force, state["router"]["settings"]["max_retries"]) == ([(5, 100), (32, 64)], 1)
    logs = router.admin("configure_logging")
    states = [logs["router"], *(worker["logging"] for worker in logs["workers"])]
    assert [each["dump_requests_folder"] for each in states] == [None] * 3


def test_weights_and_adapters_outlive_every_server_or_nothing_is_served(
    fleet, pair, router, old, new, poet, tmp_path
):
    checkpoint = shutil.copytree(new.folder, tmp_path / "new")
    adapter = shutil.copytree(poet, tmp_path / "poet")
    router.admin("update_weights_from_disk", model_path=str(checkpoint))
    router.admin("load_lora_adapter", lora_name="poet", lora_path=str(adapter))
    adapted, _ = router.ask(**POET)
    router = restart_all(fleet, pair, old).wait_for("ready", "ready")
    assert (router.ask()[0], router.ask(**POET)[0]) == (new.answer(), adapted)
    assert adapted != new.answer()

    shutil.rmtree(checkpoint), shutil.rmtree(adapter)
    router = restart_all(fleet, pair, old)
    wait_for_problem(router, "The adapter 'poet' cannot be read again")
    router.admin("unload_lora_adapter", lora_name="poet")
    wait_for_problem(router, f"or stop the fleet and delete {file_of(fleet, router)}")
    router.admin("update_weights_from_disk", model_path=str(old.folder))
    assert router.wait_for("ready", "ready").ask()[0] == old.answer()


@pytest.mark.release
def test_up_comes_back_as_it_was_left_unless_it_is_given_other_weights(
    old, new, third, poet, tmp_path
):
    def up(weights):
        sets = f"--set=output_dir={tmp_path}", "--set=fleet_name=poets"
        return Router("up", weights.folder, *sets)

    def ask(server, **fields):
        return answer(server.ready().generate(make_request(PROMPT, 8, **fields)))[:2]

    with up(old) as server:
        for call, body in (
            ("update_weights_from_disk", {"model_path": str(new.folder)}),
            ("load_lora_adapter", {"lora_name": "poet", "lora_path": str(poet)}),
        ):
            assert server.ready().http(f"/admin/{call}", body)[0] == 200
        adapted = ask(server, **POET)
    with up(third) as server:
        assert (ask(server), len(server.http("/v1/models")[1]["data"])) == (third.answer(), 1)
    with up(old) as server:
        assert (ask(server), ask(server, **POET)) == (new.answer(), adapted)
        assert f"adapters from {tmp_path}/fleet-state/" in server.log


def test_stored_state_is_only_for_the_fleet_and_the_weights_that_it_came_from(
    fleet, old, new, third, tmp_path, caplog
):
    def serves(router):
        return router.wait_for("ready").ask()[0]

    workers = [fleet.worker("mixed", old)]
    router = fleet.router(workers)
    assert serves(router) == old.answer() and not list(tmp_path.iterdir())
    router.admin("update_weights_from_disk", model_path=str(new.folder))
    assert serves(fleet.router([fleet.worker("mixed", old)])) == old.answer()
    assert serves(restart_all(fleet, workers, third)) == third.answer()
    assert serves(restart_all(fleet, workers, old, "fleet_name=another")) == old.answer()
    assert f"another fleet's (worker {workers[0].address})" in caplog.text
    router = restart_all(fleet, workers, old)
    assert serves(router) == new.answer()

    path = file_of(fleet, router)
    stored = json.loads(path.read_text())
    for text, words in (
        (path.read_text()[:100], "is damaged"),
        (json.dumps(stored | {"state": {"weights": 3}}), "is damaged"),
        (json.dumps(stored | {"splitserve_fleet_state": 2}), "is in format 2, from a later"),
    ):
        path.write_text(text)
        with pytest.raises(SetupError, match=f"{path} {words}"):
            fleet.router(workers)


def test_a_file_does_not_undo_an_update_that_its_router_missed(
    fleet, pair, router, old, new, third
):
    for weights in (old, new):
        router.admin("update_weights_from_disk", model_path=str(weights.folder))
    fileless = restart_all(fleet, pair, old, "store_fleet_state=false").wait_for("ready", "ready")
    fileless.admin("update_weights_from_disk", model_path=str(third.folder))
    router = fleet.router(pair).wait_for("ready", "ready")
    assert router.ask()[0] == third.answer()
    file_of(fleet, router)
    assert restart_all(fleet, pair, old).wait_for("ready", "ready").ask()[0] == third.answer()


def test_a_change_that_cannot_be_stored_is_refused(fleet, pair, old, new, poet, tmp_path):
    (tmp_path / "fleet-state").write_text("")  # which stops root too, as no mode does
    router = fleet.router(pair).wait_for("ready", "ready")
    for call, body in (
        ("update_weights_from_disk", {"model_path": str(new.folder)}),
        ("load_lora_adapter", {"lora_name": "poet", "lora_path": str(poet)}),
    ):
        assert "Set output_dir" in router.admin(call, body, status=400)["error"]["message"]
    assert (router.column("weights_digest"), router.column("adapters")) == (
        [old.digest] * 2,
        [[], []],
    )
    router = fleet.router(pair, "store_fleet_state=false").wait_for("ready", "ready")
    router.admin("update_weights_from_disk", model_path=str(new.folder))


def test_a_worker_with_cluster_tls_takes_no_weights_in_the_clear():
    channels = ChannelFactory(credentials=grpc.ssl_channel_credentials())
    sources = WeightSources(None, WorkerSettings(), channels, HOST, None)
    with pytest.raises(RequestError, match=r"not encrypted.*cluster_tls.trusted_fabric"):
        asyncio.run(sources.join(pb.InitWeightsUpdateGroupRequest()))


def test_a_worker_of_an_older_release_is_down_and_keeps_no_newer_one_out(fleet, old):
    workers = [fleet.worker("mixed", old) for _ in range(2)]
    for worker in workers:
        worker.worker.info.ClearField("checkpoint_digest")
    router = fleet.router(workers)
    wait_for_problem(router, "older release")
    assert router.http("/health")[0] == 503
    upgraded = fleet.restart(workers[1], old)
    assert router.wait_for("down", "ready").ask()[0] == old.answer()
    wait_until(upgraded.worker.health.was_accepted.is_set)


def test_a_file_is_stale_once_the_fleet_has_served_without_it(
    fleet, old, new, third, tmp_path, monkeypatch
):
    def serves(*sets):
        router = fleet.router(workers, *sets).wait_for("ready")
        wait_until(workers[0].worker.health.was_accepted.is_set)
        return router.ask()[0]

    workers = [fleet.worker("mixed", old)]
    router = fleet.router(workers).wait_for("ready")
    router.admin("update_weights_from_disk", model_path=str(new.folder))
    path = file_of(fleet, router)
    router = restart_all(fleet, workers, third).wait_for("ready")
    workers[0] = fleet.restart(workers[0], old)
    wait_until(lambda: router.column("weights_digest") == [old.digest], 60)
    router.kill()
    assert serves() == old.answer() and not path.exists()

    path.with_suffix(".stale").rename(path)
    with monkeypatch.context() as patch:  # other routers have long served from this worker
        patch.setattr(state_file, "_TOGETHER_S", 0)
        assert serves() == old.answer() and not path.exists()
    path.with_suffix(".stale").rename(path)
    assert serves() == new.answer()  # they started just before this one


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(fleet, tmp_path):
    (tmp_path / "fleet-state").symlink_to("fleet-state")  # which stops root too, as no mode does
    with pytest.raises(SetupError, match=r"cannot look for.*output_dir.*store_fleet_state"):
        state_file.StateFile(fleet.settings({}, []), has_own_workers=True)
