"""Real workers and routers on a thread of the test's own process, where a restart costs little."""

import asyncio
import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fleets
import grpc
import torch
from engines import load, make_engine, new_request, run_requests
from fleets import HOST, answer, make_request, wait_until
from ports import free_port
from tiny import random_prompt

from splitserve.core.config.loading import load_settings
from splitserve.core.protocol.results import join_sequences
from splitserve.core.utils.network import ListenAddress
from splitserve.entrypoints.router import RouterPorts, serve_router
from splitserve.entrypoints.worker import main, rank_setup
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.router.frontend.router import Router
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.worker.state.access import read_access

PROMPT = random_prompt(40, 1)
LONG = 200  # tokens
_SETS = (
    "kv_cache_config.max_tokens=2048",
    "cache_transceiver_config.backend=GRPC",
    "num_threads=1",
    "freeze_timeout_s=60",
)


class Weights:
    def __init__(self, folder):
        self.folder = folder
        self._model = load(folder)
        self.digest = self._model.digest.hex()

    def answer(self, max_tokens=8):
        """From an engine that has never had other weights, or any other request."""
        state = new_request(list(PROMPT), max_tokens, wants_log_probs=True)
        return run_requests(make_engine(self._model), [state])[0]


class _Server:
    generate, results = fleets.Server.generate, fleets.Server.results

    def __init__(self, fleet, serve, port):
        async def start():
            return asyncio.create_task(serve())

        self.address, self._fleet = f"{HOST}:{port}", fleet
        self.task = fleet.run(start())
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 200)]
        self.channel = grpc.insecure_channel(self.address, options)
        self.inference, self.stub = InferenceStub(self.channel), AdminStub(self.channel)
        fleet.servers.append(self)

    def kill(self):
        async def cancel():
            self.task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self.task

        self._fleet.servers.remove(self)
        self.channel.close()
        self._fleet.run(cancel())

    def ask(self, **fields):
        """The tokens and log-probs, and the transport."""
        result = self.generate(make_request(PROMPT, 8, **fields))
        return answer(result)[:2], result.perf_metrics.transport


class InnerWorker(_Server):
    def __init__(self, fleet, role, folder, port, sets):
        settings = fleet.settings({"model": str(folder)}, sets).workers[role]
        access, self.role, self.port = read_access(settings, HOST, False), role, port
        arguments = find_checkpoint(str(folder)), settings, ListenAddress(HOST, port), access
        self.server = main.load_worker(role, *arguments, lambda fraction: None)
        self.worker = self.server.worker
        super().__init__(fleet, self.server.serve, port)

    def terminate(self):
        """As SIGTERM does. Returns once it is draining."""
        drain = asyncio.run_coroutine_threadsafe(self.server.drain(), self._fleet.loop)
        wait_until(lambda: self.worker.health.is_draining)
        drain.cancel()

    def wait_for_exit(self):
        wait_until(self.task.done, 60)
        self.kill()


class InnerRouter(_Server):
    http, workers, key = fleets.Router.http, fleets.Router.workers, None

    def __init__(self, fleet, workers, sets, start_up_s):
        flags = {"port": 0, "grpc_port": 0}
        for worker in workers:
            flags.setdefault(f"{worker.role}_servers.urls", []).append(worker.address)

        async def build():
            return Router(settings, start_up_s)

        settings = fleet.settings(flags, sets)
        self.router, ports = fleet.run(build()), RouterPorts(settings)
        self.url = ports.url
        super().__init__(fleet, lambda: serve_router(self.router, ports), ports.grpc_port)

    def column(self, name):
        return [worker[name] for worker in self.workers()]

    def wait_for(self, *states):
        wait_until(lambda: self.column("state") == list(states), 60)
        return self

    def admin(self, call, body=None, status=200, **fields):
        answered, reply = self.http(f"/admin/{call}", fields if body is None else body)
        assert answered == status, reply
        return reply

    def stream(self):
        """A future for the whole of an answer that is under way, and crawls until `hurry`."""
        self._fleet.hurry.clear()
        request = make_request(PROMPT, LONG, streaming=True, logits_post_processor_name="crawl")
        call = self.inference.Generate(request, timeout=120)
        results = [next(call).result]
        while not results[-1].output_offset:
            results.append(next(call).result)

        def finish():
            (result,) = join_sequences(results + [response.result for response in call])
            return answer(result)[:2]

        return self._fleet.beside.submit(finish)


class InnerFleet:
    def __init__(self, folder):
        self.folder, self.servers, self.hurry = folder, [], threading.Event()
        self.loop = asyncio.new_event_loop()

    def __enter__(self):
        def crawl(prompt, output, logits):
            if len(output) > 2:
                self.hurry.wait(0.25)

        self._stack = stack = contextlib.ExitStack()
        stack.enter_context(mock.patch.object(main, "load_processors", lambda: {"crawl": crawl}))
        # What a server does to its process at its start would outlast the test.
        stack.enter_context(mock.patch.object(rank_setup, "finish_start_up"))
        stack.enter_context(mock.patch.object(gc, "freeze"))
        stack.enter_context(mock.patch.object(gc, "collect"))  # which is slow with nothing frozen
        stack.enter_context(mock.patch.object(rank_setup, "keep_ucx_on_loopback"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        self.beside = stack.enter_context(ThreadPoolExecutor(8))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        async def end_tasks():
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.hurry.set()
        with self._stack:
            self.kill_all()
            self.run(end_tasks())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(120)

    def settings(self, flags, sets):
        return load_settings(flags=flags | {"output_dir": str(self.folder)}, sets=[*_SETS, *sets])

    def worker(self, role, weights, *sets, port=None):
        return InnerWorker(self, role, weights.folder, port or free_port(HOST), sets)

    def restart(self, worker, weights, *sets):
        if worker in self.servers:
            worker.kill()
        return self.worker(worker.role, weights, *sets, port=worker.port)

    def router(self, workers, *sets, start_up_s=0.0):
        return InnerRouter(self, workers, sets, start_up_s)

    def kill_all(self):
        for server in reversed(self.servers[:]):
            server.kill()
