"""OpenVINO GenAI's continuous batching behind `/v1/completions`, on a Unix socket.

It runs in OpenVINO's own environment. It takes and gives only token ids, so the peer is spared
the tokenizing and detokenizing that splitserve does.
"""

import asyncio
import contextlib
import itertools
import json
import os
import sys
import threading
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
    num_left: int
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def send_updates(self) -> None:
        while self.handle.can_read():
            if ids := [t for output in self.handle.read().values() for t in output.generated_ids]:
                self.num_left -= len(ids)
                choice = {"token_ids": ids, "finish_reason": None if self.num_left else "length"}
                with contextlib.suppress(ConnectionError):
                    await self.response.write(
                        b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode()
                    )
        if not self.num_left:
            self.has_ended.set()


class Server:
    """One thread steps and serves in turn, so that nothing ever waits for the GIL."""

    def __init__(self, folder: str, chunk_size: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = chunk_size
        scheduler.max_num_seqs = min(chunk_size, 256)
        scheduler.cache_size = 1  # GB
        scheduler.enable_prefix_caching = False  # no prompt comes twice
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._streams: set[Stream] = set()
        self._has_work = asyncio.Event()
        self._ids = itertools.count()

    async def serve(self, socket_path: str) -> None:
        app = web.Application()
        app.router.add_post("/v1/completions", self._complete)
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

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
        config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
        handle = self._pipeline.add_request(next(self._ids), prompt, config)
        self._streams.add(stream := Stream(handle, response, body["max_tokens"]))
        self._has_work.set()
        try:
            await stream.has_ended.wait()
        finally:
            self._streams.remove(stream)
            handle.cancel()
        return response


def exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    folder, chunk_size, socket_path = sys.argv[1:]
    threading.Thread(target=exit_with_parent, daemon=True).start()
    asyncio.run(Server(folder, int(chunk_size)).serve(socket_path))
