"""OpenVINO GenAI's continuous batching behind `/v1/completions`, on a Unix socket.

It runs in OpenVINO's own environment. It takes and gives only token ids, so the peer is spared
the tokenizing and detokenizing that splitserve does.
"""

import asyncio
import contextlib
import itertools
import json
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web

_LOOP_TURNS = 10  # enough to take a new connection as far as its handler


@dataclass(eq=False)
class Stream:
    handle: Any
    response: web.StreamResponse
    max_tokens: int
    num_tokens: int = 0
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def send_updates(self) -> None:
        while self.handle.can_read():
            if ids := [t for output in self.handle.read().values() for t in output.generated_ids]:
                self.num_tokens += len(ids)
                await self._send({"choices": [{"token_ids": ids}]})
        if self.handle.get_status() != genai.GenerationStatus.RUNNING:
            reason = "length" if self.num_tokens == self.max_tokens else "stop"
            usage = {"completion_tokens": self.num_tokens}
            await self._send({"choices": [{"finish_reason": reason}], "usage": usage})
            self.has_ended.set()

    async def _send(self, chunk: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):
            await self.response.write(b"data: %s\n\n" % json.dumps(chunk).encode())


class Server:
    """One thread steps and serves in turn, so that nothing ever waits for the GIL."""

    def __init__(self, folder: str, chunk_size: int, kv_gib: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = chunk_size
        scheduler.max_num_seqs = min(chunk_size, 256)
        scheduler.cache_size = kv_gib
        scheduler.enable_prefix_caching = False  # no prompt comes twice
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._streams: set[Stream] = set()
        self._has_work = asyncio.Event()
        self._ids = itertools.count()

    async def serve(self, socket_path: str) -> None:
        app = web.Application()
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/health", self._health)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.UnixSite(runner, socket_path).start()
        while await self._has_work.wait():
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
                for stream in list(self._streams):
                    await stream.send_updates()
                for _ in range(_LOOP_TURNS):
                    await asyncio.sleep(0)
            self._has_work.clear()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
        config = self._pipeline.get_config()  # which knows the tokens that end an answer
        config.max_new_tokens, config.ignore_eos = body["max_tokens"], body["ignore_eos"]
        config.do_sample, config.temperature = True, body["temperature"]
        config.rng_seed = request_id = next(self._ids)
        handle = self._pipeline.add_request(request_id, prompt, config)
        self._streams.add(stream := Stream(handle, response, body["max_tokens"]))
        self._has_work.set()
        try:
            await stream.has_ended.wait()
        finally:
            self._streams.remove(stream)
            handle.cancel()
        return response


if __name__ == "__main__":
    folder, chunk_size, kv_gib, socket_path = sys.argv[1:]
    asyncio.run(Server(folder, int(chunk_size), int(kv_gib)).serve(socket_path))
