"""`up --ray` and `scale`."""

import json
import subprocess
import sys

import pytest
import ray_nodes
from fleets import HOST, run_command
from ports import free_port
from rolls import check_roll, write_next_checkpoints
from traffic import check_answers

from splitserve.cluster.ray.resources import router_ports, worker_specs
from splitserve.cluster.ray.roles import settings_of
from splitserve.core.config.loading import load_settings

COUNTS = {"context": 1, "generation": 1, "mixed": 0}


@pytest.mark.release
@pytest.mark.requires("namespaces")
def test_a_fleet_scales_and_loses_a_node_and_no_request_fails(tiny_model, oracle, tmp_path):
    file = tmp_path / "answers.json"
    subprocess.run([sys.executable, ray_nodes.__file__, tiny_model, file], check=True)
    check_answers(oracle, json.loads(file.read_text()))


@pytest.mark.release
@pytest.mark.requires("namespaces")
def test_a_fleet_rolls_with_no_failed_or_mixed_answer(tiny_model, oracle, tmp_path):
    (new, other), file = write_next_checkpoints(tmp_path), tmp_path / "answers.json"
    subprocess.run([sys.executable, ray_nodes.__file__, tiny_model, file, new, other], check=True)
    check_roll(oracle, new, json.loads(file.read_text()))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ray", "CLOSED", "--ray-timeout=1"], "No Ray cluster answered at 127.0.0.1:"),
        (["--ray", "ray://head"], "--ray takes the HOST:PORT"),
        (["--routers=2"], "need --ray"),
    ],
)
def test_a_cluster_that_cannot_be_reached_is_named(flags, words):
    closed = f"{HOST}:{free_port(HOST)}"
    done = run_command("up", *(flag.replace("CLOSED", closed) for flag in flags))
    assert done.returncode == 1
    assert words in done.stderr


def test_a_workers_ranks_share_a_bundle_unless_it_spans_hosts():
    sets = ["context_servers.tensor_parallel_size=4", "generation_servers.tensor_parallel_size=16"]
    settings = load_settings(sets=[*sets, "generation_servers.ranks_per_host=8"])
    shapes = worker_specs(settings, COUNTS, [{"CPU": 64, "GPU": 8}] * 3)
    assert shapes["context"].bundles == [{"CPU": 4, "GPU": 4}]
    assert shapes["generation"].bundles == [{"CPU": 8, "GPU": 8}] * 2


def test_cpu_workers_leave_room_for_those_of_a_lost_node():
    shapes = worker_specs(load_settings(), COUNTS, [{"CPU": 8}, {"CPU": 8}, {}])
    assert shapes["context"].bundles == shapes["generation"].bundles == [{"CPU": 4}]
    assert shapes["context"].settings.device == "cpu"


def test_routers_that_share_a_node_have_ports_of_their_own():
    router = load_settings().router
    assert [router_ports(router, index) for index in (0, 1)] == [(8000, 8001), (8002, 8003)]


@pytest.mark.parametrize(("host", "stores"), [("127.0.0.1", [True, True]), ("'::'", [True, False])])
def test_only_routers_that_stay_on_ups_node_store_the_fleets_state(host, stores):
    settings = load_settings(sets=[f"hostname={host}"])
    assert [settings_of(settings, index).store_fleet_state for index in (0, 1)] == stores
