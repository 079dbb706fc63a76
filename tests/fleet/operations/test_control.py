"""Pauses, released memory and new weights, under requests. `old` and `new` are two checkpoints."""

import base64
import contextlib
import itertools
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import grpc
import psutil
import pytest
import tiny
import torch
import torch.distributed as dist
from engines import load, make_engine, new_request, run_requests
from fleets import (
    HOST,
    TRANSPORT,
    Router,
    Worker,
    answer,
    context_only,
    generation_only,
    make_request,
    wait_until,
)
from ports import free_port
from safetensors.torch import load_file, save
from tiny import random_prompt

from splitserve.core.protocol.results import join_sequences
from splitserve.v1 import admin_pb2
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.weights_pb2 import UpdateRequest
from splitserve.v1.weights_pb2_grpc import WeightsStub

ROLES = ("context", "generation")
UP = "model.layers.1.mlp.up_proj.weight"
PROMPT = random_prompt(70, 1)
SETS = ("kv_cache_config.max_tokens=4096", "kv_cache_config.host_cache_size=1MiB")


class Checkpoint:
    def __init__(self, folder):
        self.folder = folder
        self.data = (folder / "model.safetensors").read_bytes()
        self.weights = load_file(folder / "model.safetensors")
        self._model = load(folder)
        self.digest = self._model.digest.hex()

    def answer(self, prompt=PROMPT, max_tokens=8):
        """From an engine that has never had other weights, or any other request."""
        state = new_request(list(prompt), max_tokens, wants_log_probs=True)
        return run_requests(make_engine(self._model), [state])[0]


class Rig:
    def __init__(self, stack, model, env):
        self._stack, self._model, self._env = stack, model, env
        self._ports = {role: free_port(HOST) for role in ROLES}
        self.workers = {role: self._start(role) for role in ROLES}
        self.router = self._router()
        self.other_router = self._router("--set=drain_timeout_s=0.2")
        self.beside = stack.enter_context(ThreadPoolExecutor(16))

    def restart(self, *roles):
        for role in roles:
            self.workers[role].process.kill()
            self.workers[role].process.wait()
            self.workers[role] = self._start(role)

    def try_admin(self, call, body=None, **fields):
        status, reply = self.router.http(f"/admin/{call}", fields if body is None else body)
        assert status == (200 if reply["ok"] else 502), reply
        return reply

    def admin(self, call, body=None, **fields):
        reply = self.try_admin(call, body, **fields)
        assert reply["ok"], reply
        return reply["workers"]

    def column(self, name, router=None):
        return [worker[name] for worker in (router or self.router).workers()]

    def ask(self, prompt=PROMPT, server=None):
        """The tokens and log-probs, and the transport."""
        result = (server or self.router).generate(make_request(prompt, 8))
        return answer(result)[:2], result.perf_metrics.transport

    def stream(self, prompt=PROMPT, max_tokens=100, server=None, **fields):
        """One that is under way."""
        fields |= {"streaming": True, "logits_post_processor_name": "unhurried"}
        call = (server or self.router).inference.Generate(
            make_request(prompt, max_tokens, **fields), timeout=120
        )
        results = [next(call).result]
        while not results[-1].output_offset:
            results.append(next(call).result)
        rest = self.beside.submit(lambda: results.extend(response.result for response in call))
        return results, rest

    def _start(self, role):
        worker = Worker(role, self._model, *SETS, env=self._env, port=self._ports[role])
        return self._stack.enter_context(worker)

    def _router(self, *flags):
        fleets = [f"--{role}={HOST}:{port}" for role, port in self._ports.items()]
        router = Router("router", *fleets, "--set=max_weights_upload_bytes=1MiB", *flags)
        return self._stack.enter_context(router)


@pytest.fixture(scope="module")
def old(tiny_model):
    return Checkpoint(tiny_model)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Checkpoint(
        tiny.write_model(tmp_path_factory.mktemp("new"), seed=1, dtype=torch.bfloat16)
    )


@pytest.fixture(scope="module")
def shared_rig(tiny_model, with_plugins):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, tiny_model, with_plugins)


@pytest.fixture
def rig(shared_rig, old):
    shared_rig.router.ready()
    if set(shared_rig.column("weights_digest")) != {old.digest}:
        shared_rig.admin("update_weights_from_tensor", old.data)
    shared_rig.other_router.ready()
    yield shared_rig
    shared_rig.admin("resume_memory")
    shared_rig.admin("resume")
    shared_rig.router.wait_until_clean()


def whole(stream):
    results, rest = stream
    rest.result()
    (result,) = join_sequences(results)
    return result


def is_held(future):
    time.sleep(0.15)
    return not future.done()


def test_kept_requests_stand_still_new_ones_wait_and_all_end_as_they_would_have(rig, old):
    direct = rig.workers["generation"]
    streams = [rig.stream(server=server) for server in (rig.router, rig.other_router, direct)]
    assert [w["state"] for w in rig.admin("pause", mode="keep")] == ["paused"] * 2
    assert rig.column("state") == ["paused"] * 2
    status, reply = rig.router.http("/health")
    assert (status, "paused" in reply["error"]["message"]) == (503, True)
    assert not any(blocks["in_use"] + blocks["leased"] for blocks in rig.column("blocks"))

    wait_until(lambda: rig.column("state", rig.other_router) == ["paused"] * 2)
    later = [rig.beside.submit(rig.ask, server=s) for s in (rig.router, rig.other_router, direct)]
    assert is_held(later[0])
    counts = [len(results) for results, _ in streams]
    assert all(map(is_held, later[1:]))
    assert counts == [len(results) for results, _ in streams]

    rig.admin("resume")
    assert later[0].result() == (old.answer(), TRANSPORT)
    assert [future.result()[0] for future in later[1:]] == [old.answer()] * 2
    for stream in streams:
        assert answer(whole(stream))[:2] == old.answer(max_tokens=100)


def test_a_pause_aborts_requests_or_waits_for_them(rig, old):
    servers = (rig.router, rig.other_router, rig.workers["context"])
    streams = [rig.stream(max_tokens=2000, server=server) for server in servers]
    rig.admin("pause", mode="abort")
    for result in map(whole, streams):
        assert result.finish_reason == pb.CANCELLED
        assert answer(result)[:2] == old.answer(max_tokens=len(result.output_token_ids))

    rig.admin("resume")
    rig.other_router.ready()
    streams = [rig.stream(max_tokens=40, server=server) for server in servers]
    rig.admin("pause", mode="wait")
    assert [answer(whole(stream))[:2] for stream in streams] == [old.answer(max_tokens=40)] * 3


def test_a_held_request_still_times_out_and_can_be_aborted(rig):
    rig.admin("pause")
    for server in (rig.router, rig.workers["context"]):
        result = server.generate(make_request(PROMPT, 8, allotted_time_ms=50))
        assert (result.finish_reason, result.output_token_ids) == (pb.TIMED_OUT, [])
        held = rig.beside.submit(server.generate, make_request(PROMPT, 8, client_id=5))
        wait_until(lambda s=server: s.inference.Abort(pb.AbortRequest(client_id=5)).num_aborted)
        assert held.result().finish_reason == pb.CANCELLED


def test_the_rest_serve_while_one_is_paused_and_any_router_can_resume(rig, old):
    (outcome,) = rig.admin("pause", worker=rig.workers["generation"].address)
    assert (outcome["state"], rig.column("state")) == ("paused", ["ready", "paused"])
    assert rig.ask() == (old.answer(), "local")
    rig.admin("pause")
    held = rig.beside.submit(rig.ask)
    assert is_held(held)
    assert rig.other_router.http("/admin/resume", {})[1]["ok"]
    assert held.result() == (old.answer(), TRANSPORT)


def test_a_resume_cancels_a_pause_that_has_reached_only_some_workers(rig):
    stream = rig.stream(max_tokens=2000, server=rig.workers["generation"], client_id=6)
    pause = rig.beside.submit(rig.router.http, "/admin/pause", {"mode": "wait"})
    wait_until(lambda: rig.column("state") == ["ready", "paused"])
    rig.admin("resume")
    assert "resumed meanwhile" in pause.result()[1]["error"]["message"]
    assert (rig.column("state"), rig.router.http("/health")[0]) == (["ready"] * 2, 200)
    rig.workers["generation"].inference.Abort(pb.AbortRequest(client_id=6))
    whole(stream)


def test_an_update_whose_wait_times_out_is_not_applied(rig, old, new, tiny_model, with_plugins):
    """Whether it is a router that waits, or a worker."""
    request = admin_pb2.UpdateWeightsFromDiskRequest(
        model_path=str(new.folder), mode=admin_pb2.PAUSE_MODE_WAIT
    )

    @contextlib.contextmanager
    def busy(server):
        stream = rig.stream(max_tokens=2000, server=server, client_id=6)
        yield AdminStub(server.channel)
        server.inference.Abort(pb.AbortRequest(client_id=6))
        tokens, log_probs, _ = answer(whole(stream))
        assert (tokens, log_probs) == old.answer(max_tokens=len(tokens))

    with (
        Worker("mixed", tiny_model, *SETS, "drain_timeout_s=0.2", env=with_plugins) as worker,
        busy(worker.ready()) as admin,
        pytest.raises(grpc.RpcError, match="not applied: requests were still running"),
    ):
        admin.UpdateWeightsFromDisk(request)
    with busy(rig.other_router) as admin, pytest.raises(grpc.RpcError) as failure:
        admin.UpdateWeightsFromDisk(request)
    data = dict(failure.value.trailing_metadata())["splitserve-response-bin"]
    outcomes = admin_pb2.UpdateWeightsFromDiskResponse.FromString(data).workers
    assert ["drain_timeout_s" in outcome.error.message for outcome in outcomes] == [True] * 2
    assert rig.column("weights_digest") == [old.digest] * 2


def test_no_kv_crosses_an_update(rig, old, new):
    """Not in a running request, the cache, its host tier or a lease."""
    for seed in range(3):  # which push the prompt out of the pool
        assert rig.ask()[0] == old.answer()
        rig.ask(random_prompt(2000, seed))
    request = make_request(PROMPT, 8)
    params = rig.router.generate(context_only(request)).context_phase_params
    beams = make_request(PROMPT, 60, logits_post_processor_name="unhurried")
    beams.sampling_config.beam_width = 2
    search, stream = rig.beside.submit(rig.router.results, beams), rig.stream(max_tokens=300)

    rig.admin("pause", mode="keep")
    outcomes = rig.admin("update_weights_from_disk", model_path=str(new.folder))
    assert [(w["state"], w["weights_digest"]) for w in outcomes] == [("paused", new.digest)] * 2
    assert [blocks["cached"] for blocks in rig.column("blocks")] == [0, 0]
    rig.admin("resume")

    tokens, log_probs, _ = answer(whole(stream))
    old_tokens, old_log_probs = old.answer(max_tokens=300)
    count = next(index for index in range(300) if log_probs[index] != old_log_probs[index])
    assert tokens[:count] == old_tokens[:count] != []
    assert (tokens[count:], log_probs[count:]) == new.answer(PROMPT + tokens[:count], 300 - count)
    assert [len(beam.output_token_ids) for beam in search.result()] == [60, 60]
    late = rig.router.generate(generation_only(request, params))
    assert late.perf_metrics.transport == "recompute"
    assert late.output_token_ids[1:] == new.answer([*PROMPT, *params.first_gen_tokens], 7)[0]
    assert rig.ask() == rig.ask(server=rig.other_router) == (new.answer(), TRANSPORT)
    assert rig.router.generate(request).cached_tokens > 0


def test_some_weights_come_as_bytes_over_http_and_grpc_and_can_be_read(rig, old, new):
    def read(name, **fields):
        return [
            torch.tensor(w["weight"]) for w in rig.admin("get_weights_by_name", name=name, **fields)
        ]

    encoded = base64.b64encode(save({UP: new.weights[UP]})).decode()
    rig.admin("update_weights_from_tensor", data=encoded, mode="wait")
    assert all(torch.equal(weight, new.weights[UP].float()) for weight in read(UP))
    norm = read("model.norm.weight", offset=3, truncate_size=2)[0]
    assert torch.equal(norm, old.weights["model.norm.weight"][3:5].float())
    assert rig.ask()[0] not in (old.answer(), new.answer())

    data = save({name: weight for name, weight in new.weights.items() if name != UP})
    pieces = [data[start : start + 50_000] for start in range(0, len(data), 50_000)]
    messages = (admin_pb2.UpdateWeightsFromTensorRequest(data=piece) for piece in pieces)
    outcomes = AdminStub(rig.router.channel).UpdateWeightsFromTensor(messages).workers
    assert [outcome.weights_digest.hex() for outcome in outcomes] == [new.digest] * 2
    assert rig.ask() == (new.answer(), TRANSPORT)


def test_one_worker_may_have_weights_of_its_own_and_shares_no_kv(rig, old, new):
    generation = rig.workers["generation"]
    rig.admin(f"update_weights_from_tensor?worker={generation.address}", new.data)
    assert rig.column("weights_digest") == [old.digest, new.digest]
    assert rig.ask() == (new.answer(), "local")

    request = make_request(PROMPT, 8)
    params = rig.workers["context"].generate(context_only(request)).context_phase_params
    with pytest.raises(grpc.RpcError, match="different versions of the weights"):
        generation.generate(generation_only(request, params))
    rig.workers["context"].inference.Abort(pb.AbortRequest(request_id=params.req_id))

    # An update of some weights builds on the fleet's, which that worker then fetches.
    reply = rig.try_admin("update_weights_from_tensor", save({UP: old.weights[UP]}))
    assert [bool(worker["error"]) for worker in reply["workers"]] == [False, True]
    wait_until(lambda: rig.column("weights_digest") == [old.digest] * 2)
    request = admin_pb2.UpdateWeightsFromDiskRequest(model_path=str(new.folder))
    AdminStub(generation.channel).UpdateWeightsFromDisk(request)
    assert rig.ask(server=generation)[0] == new.answer()


def test_an_update_of_some_weights_never_builds_on_a_workers_own(rig, old, new):
    rig.admin("update_weights_from_tensor", old.data)
    for worker in rig.workers.values():
        rig.admin(f"update_weights_from_tensor?worker={worker.address}", new.data)
    reply = rig.try_admin("update_weights_from_tensor", save({UP: old.weights[UP]}))
    assert ["must have them all" in worker["error"] for worker in reply["workers"]] == [True] * 2


def test_a_bad_update_changes_no_worker(rig, old, new, tmp_path):
    def refusals(call, body=None, **fields):
        reply = rig.try_admin(call, body, **fields)
        assert not reply["ok"]
        return " | ".join(worker["error"] for worker in reply["workers"])

    poisoned = new.weights | {UP: new.weights[UP] / 0}
    assert refusals("update_weights_from_tensor", save(poisoned)).count(f"{UP} has NaN") == 2
    assert "not a safetensors file" in refusals("update_weights_from_tensor", new.data[:-1])
    assert "no tensors" in refusals("update_weights_from_tensor", save({}))
    tiny.write_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    assert "num_layers is 1" in refusals("update_weights_from_disk", model_path=str(tmp_path))
    assert "Cannot find" in refusals("update_weights_from_disk", model_path="/no/such/folder")
    assert "Download it first" in refusals("update_weights_from_disk", model_path="some/model")
    broadcast = {"names": [UP], "dtypes": ["bfloat16"], "shapes": [[100, 64]], "group_name": "x"}
    assert "init_weights_update_group" in refusals("update_weights_from_distributed", broadcast)
    group = {"master_address": HOST, "master_port": free_port(HOST), "timeout_s": 0.1}
    assert "as rank 2 of 3" in refusals("init_weights_update_group", group)
    assert "Did you mean" in refusals("get_weights_by_name", name="up_proj")

    # One worker's refusal holds the other back.
    rig.admin("release_memory", worker=rig.workers["context"].address, tags=["weights"])
    both = refusals("update_weights_from_tensor", new.data)
    assert "weights are released" in both and "another worker could not" in both
    rig.admin("resume_memory")

    for call, body, status, words in (
        ("pause", {"mode": "retract"}, 400, "mode"),
        ("pause", {"worker": "nobody"}, 404, "nobody"),
        ("release_memory", {"tags": ["graphs"]}, 400, "graphs"),
        ("update_weights_from_disk", {}, 400, "model_path is required"),
        ("update_weights_from_tensor", b"", 400, "data is required"),
        ("update_weights_from_tensor", {"data": "é"}, 400, "base64"),
        ("update_weights_from_tensor?wroker=1", new.data, 400, "wroker"),
        ("update_weights_from_tensor", bytes(2 << 20), 413, "max_weights_upload_bytes"),
        ("init_weights_update_group", group | {"world_size": 2}, 400, "from 3 to"),
        ("update_weights_from_distributed", broadcast | {"dtypes": []}, 400, "dtypes has 0"),
    ):
        answered, reply = rig.router.http(f"/admin/{call}", body)
        assert (answered, words in reply["error"]["message"]) == (status, True), reply
    assert rig.column("weights_digest") == [old.digest] * 2
    assert rig.ask() == (old.answer(), TRANSPORT)


def test_a_named_group_outlives_a_refused_broadcast(rig, new, monkeypatch):
    """It is made as trainers for SGLang make theirs, beside a default group of their own."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(HOST, port, None, True, master_listen_fd=listener.detach())
    body = {"master_address": HOST, "master_port": port, "group_name": "rl"}
    joined = rig.beside.submit(rig.admin, "init_weights_update_group", body)
    group, _ = dist.distributed_c10d._new_process_group_helper(
        3, 0, [], "gloo", dist.PrefixStore("rl", store), "rl", timeout=timedelta(seconds=60)
    )
    joined.result()

    def broadcast(weights):
        body = {"names": list(weights), "shapes": [weight.shape for weight in weights.values()]}
        body |= {"dtypes": ["torch.bfloat16"] * len(weights), "group_name": "rl"}
        reply = rig.beside.submit(rig.try_admin, "update_weights_from_distributed", body)
        for weight in weights.values():
            group.broadcast([weight]).wait()
        return reply.result()

    assert (
        "no weight 'up'" in broadcast({"up": new.weights[UP]} | new.weights)["workers"][0]["error"]
    )
    assert broadcast(new.weights)["ok"]
    assert rig.ask() == (new.answer(), TRANSPORT)


def test_a_paused_worker_that_is_drained_gives_its_requests_back(rig, old):
    stream, generation = rig.stream(max_tokens=200), rig.workers["generation"].address
    rig.admin("pause", worker=generation)
    rig.admin("drain", worker=generation)
    assert answer(whole(stream))[:2] == old.answer(max_tokens=200)
    rig.admin("resume", worker=generation)


def test_a_router_that_dies_during_an_update_leaves_its_worker_serving(rig, old, new):
    worker, hang_up = rig.workers["generation"], threading.Event()

    def steps():
        yield UpdateRequest(model_path=str(new.folder))
        yield UpdateRequest(pause=admin_pb2.PAUSE_MODE_KEEP)
        hang_up.wait()

    call = WeightsStub(worker.channel).Update(steps())
    assert next(call) == next(call)
    wait_until(lambda: rig.column("state") == ["ready", "paused"])
    with pytest.raises(grpc.RpcError, match="busy with an update"):
        AdminStub(worker.channel).ReleaseMemory(admin_pb2.ReleaseMemoryRequest())
    call.cancel()
    hang_up.set()
    rig.router.ready()
    assert rig.ask() == (old.answer(), TRANSPORT)


@pytest.mark.parametrize("call", ["update_weights_from_tensor", "release_memory"])
def test_a_catch_up_gives_way_to_an_operator(rig, old, new, call):
    hang_up = threading.Event()

    def steps():
        yield UpdateRequest(model_path=str(new.folder), is_catch_up=True)
        hang_up.wait()

    stub = WeightsStub(rig.workers["generation"].channel)
    catch_up = stub.Update(steps(), timeout=120)
    try:
        next(catch_up)
        with pytest.raises(grpc.RpcError, match="busy with an update"):
            next(stub.Update(steps(), timeout=120))
        rig.admin(call, old.data if "update" in call else {})
        with pytest.raises(grpc.RpcError, match="busy with an update"):
            next(catch_up)
    finally:
        hang_up.set()
    assert rig.column("weights_digest") == [old.digest] * 2


def test_memory_goes_and_comes_back_in_parts_around_an_update(rig, old, new):
    stream = rig.stream()
    agents = [worker.info.comm_state for worker in rig.workers.values()]
    assert [worker["state"] for worker in rig.admin("release_memory")] == ["sleeping"] * 2
    assert "resume_memory first" in rig.try_admin("resume")["workers"][0]["error"]
    held = rig.beside.submit(rig.ask)
    rig.admin("resume_memory", tags=["weights"])
    assert rig.column("state") == ["sleeping"] * 2
    rig.admin("update_weights_from_tensor", new.data)
    assert is_held(held)
    rig.admin("resume_memory", tags=["kv_cache"])
    assert held.result() == (new.answer(), TRANSPORT)
    assert len(whole(stream).output_token_ids) == 100
    assert all(w.info.comm_state not in agents for w in rig.workers.values())

    # These weights are in no checkpoint. The worker that stays awake is connected to the old pool.
    context = rig.workers["context"].address
    rig.admin("pause", worker=context)
    rig.admin("release_memory", worker=context)
    assert rig.admin("resume_memory", worker=context)[0]["state"] == "paused"
    rig.admin("resume", worker=context)
    prompt = random_prompt(100, 9)
    assert rig.ask(prompt) == (new.answer(prompt), TRANSPORT)


def test_a_trainer_swaps_weights_under_load_and_restarted_workers_fetch_them(rig, old, tmp_path):
    is_done = threading.Event()

    def load_with(server, style):
        count = 0
        while not is_done.wait(0.02):
            request = make_request(random_prompt(100, count % 5), 30, **style)
            (result,) = join_sequences(server.results(request))
            assert len(result.output_token_ids) == 30
            count += 1
        return count

    styles = ({}, {"streaming": True, "logits_post_processor_name": "unhurried"})
    clients = itertools.product((rig.router, rig.other_router), styles)
    loads = [rig.beside.submit(load_with, *client) for client in clients]
    trainer = Path(__file__).parents[3] / "docs/examples/trainer.py"
    try:
        command = [sys.executable, trainer, old.folder, "--url", rig.router.url, "--save", tmp_path]
        subprocess.run(command, check=True, timeout=300)
    finally:
        is_done.set()
    assert all(future.result() > 3 for future in loads)
    trained = Checkpoint(tmp_path)
    assert trained.answer() != old.answer()
    assert rig.column("weights_digest") == [trained.digest] * 2
    assert rig.ask() == (trained.answer(), TRANSPORT)

    # It starts from the old checkpoint, and its one peer sleeps.
    rig.admin("release_memory", worker=rig.workers["context"].address, tags=["weights"])
    rig.restart("generation")
    wait_until(lambda: "could not fetch" in (rig.column("problem")[1] or ""), 120)
    held = rig.beside.submit(rig.ask)
    assert is_held(held)
    assert rig.column("state") == ["sleeping", "down"]
    rig.admin("resume_memory")
    assert held.result()[0] == trained.answer()
    rig.router.ready()
    assert rig.ask() == (trained.answer(), TRANSPORT)


def test_with_every_worker_restarted_the_checkpoint_is_the_source_if_it_is_the_same(rig, new):
    path = new.folder / "model.safetensors"
    rig.admin("update_weights_from_disk", model_path=str(new.folder))
    path.rename(kept := path.with_name("kept"))
    try:
        path.write_bytes(save(new.weights | {UP: -new.weights[UP]}))
        rig.admin("release_memory")
        rig.restart(*ROLES)
        ids = [worker.ready().info.id for worker in rig.workers.values()]
        wait_until(lambda: (rig.column("id"), rig.column("state")) == (ids, ["sleeping"] * 2), 120)
        assert "paused" in rig.router.http("/health")[1]["error"]["message"]
        rig.admin("resume_memory")
        wait_until(lambda: all("weights by now" in str(p) for p in rig.column("problem")), 120)
        assert "paused" not in rig.router.http("/health")[1]["error"]["message"]
        assert rig.router.http("/v1/completions", {"prompt": [1]})[0] == 503
        reply = rig.try_admin("update_weights_from_tensor", save({UP: new.weights[UP]}))
        assert "must have them all" in reply["workers"][0]["error"]
    finally:
        kept.replace(path)
    rig.router.ready()
    assert rig.ask() == (new.answer(), TRANSPORT)


def test_the_real_model_gives_its_weights_and_pool_back(real_fleet):
    weights_bytes, block_bytes = 134_515_008 * 2, 30 * 3 * 2 * 64 * 32 * 2
    weights_bytes *= 1.5  # with the copy that it drafts from
    request = make_request(random_prompt(2048, 77), 4)
    before, workers = real_fleet.generate(request), real_fleet.workers()

    def resident_bytes():
        return [psutil.Process(worker["pid"]).memory_info().rss for worker in workers]

    awake = resident_bytes()
    assert real_fleet.http("/admin/release_memory", {})[1]["ok"]
    asleep = resident_bytes()
    assert real_fleet.http("/admin/resume_memory", {})[1]["ok"]
    for high, low in zip(awake, asleep, strict=True):
        assert high - low >= 0.95 * (weights_bytes + 2048 // 32 * block_bytes)
    after = real_fleet.generate(request)
    assert (answer(after), after.cached_tokens) == (answer(before), 0)
    assert after.perf_metrics.transport == TRANSPORT
