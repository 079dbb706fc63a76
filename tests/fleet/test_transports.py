"""Which backend a pair of workers takes, and that the answer is right on each."""

import contextlib

import pytest
from fleets import (
    HAS_NIXL,
    Worker,
    answer,
    context_only,
    generation_only,
    make_request,
    run_command,
)
from tiny import random_prompt

pytestmark = pytest.mark.skipif(not HAS_NIXL, reason="NIXL is for Linux only")


@pytest.fixture(scope="module")
def without_nixl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    hide = "import sys; sys.modules['nixl_cu12'] = sys.modules['nixl_cu13'] = None"
    (folder / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def workers(tiny_model, without_nixl):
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
            ]
        }
        yield {name: worker.ready() for name, worker in workers.items()}


@pytest.mark.parametrize(
    ("owner", "reader", "transport", "logged"),
    [
        ("plain", "NIXL only", "nixl", "over NIXL: reads are one-sided"),
        ("tcp", "tcp too", "grpc", "over GRPC, because UCX has no one-sided path"),
        ("tcp", "plain", "grpc", "over GRPC, because UCX has no one-sided path"),
        ("plain", "tcp", "grpc", "over GRPC, because UCX has no one-sided path"),
        ("tcp", "tcp, UCX only", "recompute", "UCX has no one-sided path"),
        ("plain", "GRPC only", "grpc", "because cache_transceiver_config.backend is GRPC"),
        ("plain", "no NIXL", "grpc", "NIXL is not installed"),
        ("no NIXL", "plain", "grpc", "on the owner's side, NIXL is not installed"),
        ("NIXL only", "GRPC only", "recompute", "the owner's backend excludes GRPC"),
    ],
)
def test_a_pair_takes_the_first_safe_backend_and_says_why(
    workers, oracle, owner, reader, transport, logged
):
    seed = sum(f"{owner}{reader}{reader}".encode())
    owner, reader = workers[owner], workers[reader]
    for length in (70, 700):
        request = make_request(random_prompt(length, seed + length), 20)
        params = owner.generate(context_only(request)).context_phase_params
        result = reader.generate(generation_only(request, params))
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == transport
        assert result.perf_metrics.num_recomputed_prompt_tokens == length * (
            transport == "recompute"
        )
    assert logged in reader.log
    owner.wait_until_clean()
    reader.wait_until_clean()


def test_a_worker_without_nixl_says_so_at_start_up(workers):
    assert "so KV moves over GRPC" in workers["no NIXL"].log.split(" serves ")[0]


def test_asking_for_nixl_without_it_is_an_error(tiny_model, without_nixl):
    setting = "cache_transceiver_config.backend=NIXL"
    run = run_command("context", tiny_model, "--port", 0, "--set", setting, env=without_nixl)
    assert run.returncode == 1
    assert "backend is NIXL, but NIXL is not installed" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("has_nixl", [True, False])
def test_doctor_measures_pulls_or_names_the_mend(without_nixl, has_nixl):
    run = run_command("doctor", env=None if has_nixl else without_nixl)
    findings = dict(line.split(maxsplit=1) for line in run.stdout.splitlines())
    assert run.returncode == 0
    assert findings["kernels"].startswith("cpu-")
    assert findings["GRPC"].endswith("GB/s")
    assert ("GB/s" if has_nixl else "pip install nixl") in findings["NIXL"]
