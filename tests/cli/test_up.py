import json
import os
import signal
import socket

import psutil
import pytest
import tiny
from fleets import HOST, TRANSPORT, Router, answer, make_request, run_command, wait_until

from splitserve.cluster.local import count_workers
from splitserve.core.config.loading import load_settings

BACKEND = "cache_transceiver_config.backend"
FREE_PORTS = ["--port", 0, "--grpc-port", 0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("asked", "counts"),
    [
        ({}, (1, 1, 0, 0)),
        ({"mixed": 2}, (0, 0, 2, 0)),
        ({"context": 3}, (3, 1, 0, 0)),
        ({"mixed": 1, "generation": 2}, (1, 2, 1, 0)),
        ({"encoder": 2}, (1, 1, 0, 2)),
    ],
)
def test_how_many_workers_are_started(asked, counts):
    settings = load_settings(
        flags={f"{role}_servers.num_instances": n for role, n in asked.items()}
    )
    assert tuple(count_workers(settings).values()) == counts


def test_up_restarts_a_dead_worker_and_leaves_none_behind_when_killed(tiny_model, oracle):
    request = make_request(tiny.random_prompt(70, seed=0), 10)
    with Router("up", tiny_model, forks=False) as fleet:
        assert fleet.ready().generate(request).perf_metrics.transport == TRANSPORT
        (old,) = fleet.workers("context")
        os.kill(old["pid"], signal.SIGKILL)
        fleet.num_killed_workers += 1
        fleet.wait_for_log("was killed by signal 9. Restarting it.")
        wait_until(lambda: fleet.workers("context")[0]["id"] != old["id"], 120)
        result = fleet.ready().generate(request)
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == TRANSPORT

        children = psutil.Process(fleet.process.pid).children(recursive=True)
        assert len(children) == 2
        fleet.process.kill()
        wait_until(lambda: all(map(is_gone, children)))


def test_a_model_with_no_tokenizer_is_served_in_token_ids_until_ctrl_c(tmp_path):
    tiny.write_model(tmp_path / "a: b #c", "qwen3", head_dim=16)
    (tmp_path / "a: b #c" / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    flags = "--mixed", 1, "--kernels", "reference"
    with Router("up", tmp_path / "a: b #c", *flags, forks=False) as fleet:
        assert [worker["kernels"] for worker in fleet.ready().workers()] == ["reference"]
        greedy = fleet.complete(prompt=[1, 2, 3])["choices"]
        assert fleet.complete(prompt=[1, 2, 3], temperature=None)["choices"] == greedy  # top_k is 1
        assert fleet.complete(prompt=[1, 2, 3], temperature=9, top_k=0)["choices"] != greedy
        status, reply = fleet.http("/v1/completions", {"prompt": "text"})
        assert (status, "no tokenizer" in reply["error"]["message"]) == (400, True)

        children = psutil.Process(fleet.process.pid).children()
        fleet.process.send_signal(signal.SIGINT)
        assert fleet.process.wait(20) == 0
        assert all(map(is_gone, children))


def assert_fails_with_one_message(run, words):
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    (message,) = [line for line in run.stderr.splitlines() if " INFO " not in line]
    assert message.startswith("Error: ")
    assert words in message


@pytest.mark.parametrize("command", ["up", "context"])
def test_a_model_that_cannot_be_served_gives_one_message(command, tmp_path):
    def start(model):
        ports = FREE_PORTS if command == "up" else FREE_PORTS[:2]
        return run_command(command, model, *ports, env={"HF_HUB_OFFLINE": "1"})

    assert_fails_with_one_message(start(tmp_path / "missing"), "Cannot find the model")
    assert_fails_with_one_message(start("nobody/no-such-model"), "Cannot find the model nobody/")
    (tmp_path / "config.json").write_text(
        '{"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}'
    )
    assert_fails_with_one_message(start(tmp_path), "unsupported architecture, GPT2ForToken")
    tiny.write_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").write_bytes(b"")  # only the workers find this out
    assert_fails_with_one_message(start(tmp_path), "Cannot read")


def test_a_port_in_use_gives_one_message(tiny_model):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, flag in [
            (["up", tiny_model, "--grpc-port", 0], "--port"),
            (["router", "--mixed", f"{HOST}:{port}", "--port", 0], "--grpc-port"),
            (["generation", tiny_model], "--port"),
            (["mixed", tiny_model, "--port", 0], "--probe-port"),
        ]:
            words = f"{HOST}:{port} is already in use. Choose another with {flag}."
            assert_fails_with_one_message(run_command(*arguments, flag, port), words)


def test_fleets_with_different_models_give_one_message(tiny_model, tmp_path):
    other = ["--set", f"generation_servers.model={tiny.write_model(tmp_path, seed=1)}"]
    run = run_command("up", tiny_model, "--dtype", "float32", *other, *FREE_PORTS, forks=False)
    run.stderr = "\n".join(line for line in run.stderr.splitlines() if "No tokenizer" not in line)
    assert_fails_with_one_message(run, "have different models")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["up", "--context", 0], "needs a context server and a generation server"),
        (["router"], "Give --context and --generation, or --mixed"),
        (["router", "--mixed", "nowhere"], "'nowhere' is not HOST:PORT"),
        (["up", "--set", "max_bach_size=3"], "Did you mean max_batch_size?"),
        (["up", "--device", "cuda", *FREE_PORTS], "device is cuda, but no NVIDIA GPU is visible"),
        (["mixed", "--port", 0, "--device", "cuda", "--kernels", "cpu-avx2"], "cannot run on"),
        (["context", "--tp_size", 2, "--ep_size", 3], "must divide tensor_parallel_size (2)"),
        (["context", "--extra_llm_api_options", "absent.yaml"], "Cannot read absent.yaml"),
        (["mixed", "absent-model", "--host", "0.0.0.0"], "add --insecure"),
        (["router", "--mixed", "127.0.0.1:1", "--host", "192.0.2.1"], "add --insecure"),
        (["up", "absent-model", "--host", "192.0.2.1"], "add --insecure"),
        (["up", "--ray", "ray://head", "--host", "192.0.2.1"], "add --insecure"),
        (["mixed", "--advertise-host", "a:1"], "takes a name or an IP address alone, not 'a:1'"),
        (["mixed", "--set", "port=9000"], "port is a router's setting"),
        (["up", f"--set={BACKEND}=NIXL", f"--set=context_servers.{BACKEND}=GRPC"], "no KV could"),
        (["up", f"--set={BACKEND}=UCXX", f"--set=context_servers.{BACKEND}=NIXL"], "no KV could"),
    ],
)
def test_a_bad_command_line_gives_one_message(arguments, words):
    assert_fails_with_one_message(run_command(*arguments), words)


@pytest.mark.parametrize("command", ["chat", "status"])
def test_a_client_command_with_no_router_gives_one_message(command):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        run = run_command(command, "--url", f"{HOST}:{closed.getsockname()[1]}")
    assert_fails_with_one_message(run, "No router answers")
