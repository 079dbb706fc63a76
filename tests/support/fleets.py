"""Real splitserve processes, and clients for them."""

import contextlib
import copy
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forking
import grpc
import openai
import psutil
from ports import free_port

from splitserve.client import Client
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.v1.worker_pb2 import GetInfoRequest, GetLoadRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

SPLITSERVE = str(Path(sys.executable).with_name("splitserve"))
HOST = "127.0.0.1"
HAS_NIXL = sys.platform == "linux"
TRANSPORT = "nixl" if HAS_NIXL else "grpc"


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def cores_by_thread(pid):
    cores = {}
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            cores[thread.id] = os.sched_getaffinity(thread.id)
    return cores


def concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def run_command(*arguments, stdin="", env=None, timeout_s=180, forks=True):
    command, env = [SPLITSERVE, *map(str, arguments)], os.environ | (env or {})
    if stdin or not (forks and forking.can_start(command[1])):
        options = {"input": stdin, "capture_output": True, "text": True, "timeout": timeout_s}
        return subprocess.run(command, env=env, check=False, **options)
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "stdout"), Path(folder, "stderr")
        with out.open("a") as stdout, err.open("a") as stderr:
            process = forking.start(command, env, Path.cwd(), stdout, stderr)
        try:
            status = process.wait(timeout_s)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, status, out.read_text(), err.read_text())


def make_request(token_ids, max_tokens, **fields):
    """With log-probs, so that equal results mean equal bits, and with metrics."""
    output = pb.OutputConfig(return_log_probs=True, return_perf_metrics=True)
    fields = {"ignore_eos": True, "output_config": output} | fields
    return pb.Request(input_token_ids=token_ids, max_tokens=max_tokens, **fields)


def in_whole_blocks(num_tokens):
    """As `cached_tokens` counts them."""
    return num_tokens - num_tokens % 32


def answer(result):
    return list(result.output_token_ids), list(result.log_probs), result.cum_log_prob


def context_only(request):
    return _copy(request, request_type=pb.REQUEST_TYPE_CONTEXT_ONLY)


def generation_only(request, params):
    return _copy(request, request_type=pb.REQUEST_TYPE_GENERATION_ONLY, context_phase_params=params)


def _copy(request, **fields):
    merged = pb.Request(**fields)
    merged.MergeFrom(request)
    return merged


def _start(command, env, cwd, log, forks):
    if forks and command[0] == SPLITSERVE and forking.can_start(command[1]):
        return forking.start(command, env, cwd, log, log)
    return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=env, cwd=cwd)


class Server:
    """A running command, with a gRPC port. forking.py says when to pass `forks=False`."""

    num_killed_workers = 0  # by the test. Any other restart is a crash.

    def __init__(self, arguments, grpc_port, env=None, command=SPLITSERVE, site=None, forks=True):
        self.address = f"{site.host if site else HOST}:{grpc_port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [*(site.launcher if site else ()), command, *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = _start(command, os.environ | (env or {}), self._folder.name, log, forks)
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 200)]
        self.channel = grpc.insecure_channel(self.address, options)
        self.inference = InferenceStub(self.channel)
        self.client = Client(self.address)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()
        self.client.close()
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        log = self.log
        print(log)
        self._folder.cleanup()
        assert "Traceback" not in log
        assert "raised here" not in log
        assert log.count("Restarting it") == self.num_killed_workers

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        def has_logged():
            is_running = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or is_running, self.log
            return match

        wait_until(has_logged, 300)
        return self

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def generate(self, request):
        (response,) = self.inference.Generate(request, wait_for_ready=True, timeout=300)
        return response.result

    def results(self, request, timeout=300):
        responses = self.inference.Generate(request, wait_for_ready=True, timeout=timeout)
        return [response.result for response in responses]


class Worker(Server):
    def __init__(self, role, model, *sets, env=None, port=None, site=None):
        port = port or free_port(HOST)
        arguments = [role, model, "--port", port, "--num-threads", 1]
        if site:  # in a network namespace that has no way out
            arguments += ["--host", site.host, "--insecure"]
        super().__init__([*arguments, *(f"--set={pair}" for pair in sets)], port, env, site=site)
        self._worker = WorkerStub(self.channel)

    def ready(self):
        return self.wait_for_log(" serves ")

    @property
    def info(self):
        return self._worker.GetInfo(GetInfoRequest(), wait_for_ready=True)

    @property
    def load(self):
        return self._worker.GetLoad(GetLoadRequest(), wait_for_ready=True)

    def wait_until_clean(self):
        def is_clean(load):
            return all(each.free + each.cached == each.total for each in (load.blocks, load.states))

        wait_until(lambda: is_clean(self.load))


class Router(Server):
    """`splitserve router` or `splitserve up`."""

    key = None  # that `http` sends

    def __init__(self, *arguments, **options):
        port, grpc_port = free_port(HOST), free_port(HOST)
        self.url = f"http://{HOST}:{port}"
        self.port = port
        self._is_up = arguments[0] == "up"
        super().__init__(
            [*arguments, "--port", port, "--grpc-port", grpc_port], grpc_port, **options
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def using(self, key):
        """The same router, for the holder of this key."""
        other = copy.copy(self)
        other.key, other.client = key, Client(self.address, api_key=key)
        return other

    def ready(self):
        self.wait_for_log("splitserve is ready" if self._is_up else "The router is at")
        wait_until(lambda: all(worker["state"] == "ready" for worker in self.workers()), 120)
        return self

    def http(self, route, body=None):
        """The status, and the JSON or the list of events."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        request = urllib.request.Request(self.url + route, data, headers)
        try:
            response = urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            assert response.headers["x-request-id"]
            text = response.read().decode()
        if "text/event-stream" not in response.headers["content-type"]:
            return response.status, json.loads(text)
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return response.status, [json.loads(event.removeprefix("data: ")) for event in events]

    def complete(self, **body):
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        status, reply = self.http(route, {"temperature": 0, "return_token_ids": True} | body)
        assert status == 200, reply
        return reply

    def workers(self, role=""):
        fleets = self.http("/cluster_info")[1]["current_workers"]
        return [w for name, workers in fleets.items() if name.startswith(role) for w in workers]

    def wait_until_clean(self):
        def is_clean(worker):
            blocks = worker["blocks"]
            assert sum(blocks.values()) == 2 * blocks["total"]
            busy = blocks["in_use"], blocks["leased"], worker["num_running"], worker["num_waiting"]
            states = worker["states"] or {}
            busy += states.get("in_use"), states.get("leased")
            return worker["state"] == "ready" and not any(busy)

        wait_until(lambda: all(map(is_clean, self.workers())))
