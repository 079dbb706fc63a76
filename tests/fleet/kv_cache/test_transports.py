"""Which backend a pair of workers takes, and that the answer is right on each."""

import contextlib
import re
import socket
from pathlib import Path

import pytest
from fleets import (
    HOST,
    Router,
    Worker,
    answer,
    context_only,
    generation_only,
    make_request,
    run_command,
    wait_until,
)
from tiny import random_prompt

pytestmark = pytest.mark.platform("linux")


def hiding(tmp_path_factory, *packages):
    folder = tmp_path_factory.mktemp("site")
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    (folder / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def without_nixl(tmp_path_factory):
    return hiding(tmp_path_factory, "nixl_cu12", "nixl_cu13")


@pytest.fixture(scope="module")
def without_ucx(tmp_path_factory):
    return hiding(tmp_path_factory, "nixl_cu12", "nixl_cu13", "ucxx")


@pytest.fixture(scope="module")
def workers(tiny_model, without_nixl, without_ucx):
    tcp, backend = {"UCX_TLS": "tcp"}, "cache_transceiver_config.backend"
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker("mixed", tiny_model, *sets, env=env))
            for name, sets, env in [
                ("plain", [], None),
                ("tcp", [], tcp),
                ("tcp too", [], tcp),
                ("tcp, UCX only", [f"{backend}=UCX"], tcp),
                ("NIXL only", [f"{backend}=NIXL"], None),
                ("GRPC only", [f"{backend}=GRPC"], None),
                ("no NIXL", [], without_nixl),
                ("no UCX", [], without_ucx),
            ]
        }
        yield {name: worker.ready() for name, worker in workers.items()}


@pytest.mark.parametrize(
    ("source", "destination", "transport", "logged"),
    [
        ("plain", "NIXL only", "nixl", "over NIXL: reads are one-sided"),
        ("tcp", "tcp too", "ucxx", "over UCXX, because UCX has no one-sided path"),
        ("tcp", "plain", "ucxx", "over UCXX, because UCX has no one-sided path"),
        ("plain", "tcp", "ucxx", "over UCXX, because UCX has no one-sided path"),
        ("tcp", "tcp, UCX only", "ucxx", "over UCXX, because UCX has no one-sided path"),
        ("no UCX", "tcp, UCX only", "recompute", "on the owner's side, ucxx is not installed"),
        ("tcp", "NIXL only", "recompute", "UCX has no one-sided path"),
        ("plain", "GRPC only", "grpc", "because cache_transceiver_config.backend is GRPC"),
        ("plain", "no NIXL", "ucxx", "over UCXX, because NIXL is not installed"),
        ("no NIXL", "plain", "ucxx", "on the owner's side, NIXL is not installed"),
        ("plain", "no UCX", "grpc", "and ucxx is not installed"),
        ("no UCX", "plain", "grpc", "on the owner's side, ucxx is not installed"),
        ("NIXL only", "GRPC only", "recompute", "the owner's backend excludes GRPC"),
    ],
)
def test_a_pair_takes_the_first_safe_backend_and_says_why(
    workers, oracle, source, destination, transport, logged
):
    seed = sum(f"{source}{destination}{destination}".encode())
    source, destination = workers[source], workers[destination]
    for length in (70, 700):
        request = make_request(random_prompt(length, seed + length), 20)
        params = source.generate(context_only(request)).context_phase_params
        result = destination.generate(generation_only(request, params))
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == transport
        assert result.perf_metrics.num_recomputed_prompt_tokens == length * (
            transport == "recompute"
        )
    assert logged in destination.log
    source.wait_until_clean()
    destination.wait_until_clean()


def route(workers, sources, destinations):
    flags = [f"--context={workers[name].address}" for name in sources]
    flags += [f"--generation={workers[name].address}" for name in destinations]
    return Router("router", *flags)


def test_doctor_times_each_pair_of_a_fleet_and_status_flags_the_slow_and_the_failed(workers):
    sources, destinations = ["plain", "tcp"], ["NIXL only", "no NIXL", "GRPC only"]
    ids = {name: worker.info.id for name, worker in workers.items()}
    with route(workers, sources, destinations) as router:
        doctor = run_command("doctor", "--url", router.ready().url)
        status = run_command("status", "--url", router.url)
        router.wait_until_clean()
        destination = router.workers("generation")[0]
    lines = doctor.stdout.splitlines()
    rows = {(w[0], w[2]): i for i, line in enumerate(lines) if (w := line.split())[1] == "->"}
    assert list(rows) == [
        (ids[source], ids[destination]) for source in sources for destination in destinations
    ]
    paths = [lines[row].split()[3] for row in rows.values()]
    assert paths == ["nixl", "ucxx", "grpc", "FAILED", "ucxx", "grpc"]
    assert sum(line.endswith(" GB/s") for line in lines) == 5
    assert "pip install nixl" in lines[rows[ids["plain"], ids["no NIXL"]] + 1]
    failed = rows[ids["tcp"], ids["NIXL only"]]
    assert "UCX has no one-sided path" in lines[failed]
    assert "backend to DEFAULT" in lines[failed + 1]
    assert doctor.returncode == 1

    both = ", ".join(sorted(ids[name] for name in sources))
    assert f"Slow path: {ids['no NIXL']} pulls from {both} over ucxx, because NIXL" in status.stdout
    slow = re.search(f"Slow path: {ids['GRPC only']} pulls from (.*) over grpc", status.stdout)
    tried_earlier = {ids["NIXL only"]}  # by another test
    assert set(slow[1].split(", ")) - tried_earlier == {ids[name] for name in sources}
    assert f"Recomputes: {ids['NIXL only']} has computed" in status.stdout
    assert f"from {ids['tcp']}. The latest: UCX has no one-sided path" in status.stdout
    assert f"Slow path: {ids['NIXL only']}" not in status.stdout
    assert status.returncode == 0
    paths = {path["owner"]: path for path in destination["kv_paths"]}
    assert (paths[ids["plain"]]["transport"], paths[ids["plain"]]["reason"]) == ("nixl", None)
    assert paths[ids["tcp"]]["transport"] is None
    assert paths[ids["tcp"]]["num_failed_pulls"] >= 1
    assert destination["host_cache"] is destination["disk_cache"] is None


def test_doctor_pairs_mixed_workers_both_ways_and_fails_those_that_are_down(workers):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        absent = f"{HOST}:{closed.getsockname()[1]}"
        mixed = [f"--mixed={workers[name].address}" for name in ("tcp", "tcp too")]
        with Router("router", *mixed, f"--generation={absent}") as router:
            router.wait_for_log("The router is at")
            wait_until(lambda: all(w["state"] == "ready" for w in router.workers("mixed")))
            status, report = router.http("/admin/check_pulls", {})
    one, other = workers["tcp"].address, workers["tcp too"].address
    pairs = {(p["owner"]["address"], p["reader"]["address"]): p for p in report["pairs"]}
    assert (status, report["ok"], len(pairs)) == (502, False, 4)
    assert pairs[one, other]["transport"] == pairs[other, one]["transport"] == "ucxx"
    assert pairs[one, other]["size_bytes"] > 0
    assert pairs[one, absent]["problem"].startswith(f"{absent} is down")


def test_doctor_passes_a_healthy_fleet_and_leaves_it_clean(tiny_fleet):
    run = run_command("doctor", "--url", tiny_fleet.url)
    (line,) = run.stdout.splitlines()
    assert (run.returncode, line.split()[3], line.split()[-1]) == (0, "nixl", "GB/s")
    tiny_fleet.wait_until_clean()


def test_a_worker_without_nixl_says_so_at_start_up(workers):
    assert "so KV moves over UCXX" in workers["no NIXL"].log.split(" serves ")[0]
    assert "so KV moves over GRPC" in workers["no UCX"].log.split(" serves ")[0]


def test_a_fleet_on_one_host_never_loads_ucxx(tiny_fleet):
    result = tiny_fleet.generate(make_request(random_prompt(70, seed=52), 3))
    assert result.perf_metrics.transport == "nixl"
    for worker in tiny_fleet.workers():
        maps = Path(f"/proc/{worker['pid']}/maps").read_text()
        assert "libnixl" in maps
        assert "libucxx" not in maps


@pytest.mark.parametrize(("backend", "package"), [("NIXL", "NIXL"), ("UCXX", "ucxx")])
def test_asking_for_a_backend_without_it_is_an_error(tiny_model, without_ucx, backend, package):
    setting = f"cache_transceiver_config.backend={backend}"
    run = run_command("context", tiny_model, "--port", 0, "--set", setting, env=without_ucx)
    assert run.returncode == 1
    assert f"backend is {backend}, but {package} is not installed" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("has_ucx", [True, False])
def test_doctor_measures_pulls_or_names_the_hint(without_ucx, has_ucx):
    run = run_command("doctor", env=None if has_ucx else without_ucx)
    findings = dict(line.split(maxsplit=1) for line in run.stdout.splitlines())
    assert run.returncode == 0
    assert findings["kernels"].startswith("cpu-")
    assert findings["GRPC"].endswith("GB/s")
    assert ("GB/s" if has_ucx else "pip install nixl") in findings["NIXL"]
    assert ("GB/s" if has_ucx else "splitserve[ucxx]") in findings["UCXX"]
