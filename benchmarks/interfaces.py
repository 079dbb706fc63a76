"""What each feature costs through each interface, with models that cost next to nothing.

Figures are milliseconds of CPU time for one request: the router's under each interface, and the
client's own under "Python". "Workers" is the median over the interfaces. "Held" is the longest that
the router kept a call to /health waiting, through the worst of them. Prompts repeat, as an agent's
do, so the workers have them cached. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import pydoc_data.topics
import re
import statistics
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import transformers
from free_model import WIDTH, write_free_model
from report import Targets, describe_machine
from safetensors.numpy import save_file

from splitserve.client import Client
from splitserve.client.options import make_request
from splitserve.loadtest.fleet import Fleet, start_fleet
from splitserve.v1.inference_pb2 import EmbedRequest
from splitserve.v1.inference_pb2_grpc import InferenceStub

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import media

Json = dict[str, Any]
Call = Callable[[], object]

PROSE = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
CELL_S, MIN_REQUESTS, HELD_ROUNDS, PING_S = 0.3, 3, 3, 0.001
MAX_HELD_MS = 50
NEW = "@new@"  # stands for a number that differs in each request


def chat(num_messages: int, length: int) -> list[Json]:
    texts = [PROSE[i * length :][:length] for i in range(num_messages - 1)] + [f"And {NEW}?"]
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def schema(num_fields: int, name: str = "field") -> Json:
    kinds = itertools.cycle([{"type": "string"}, {"type": "integer"}, {"enum": ["a", "b", "c"]}])
    fields = {
        f"{name}_{i}": next(kinds) | {"description": PROSE[40 * i :][:40]}
        for i in range(num_fields)
    }
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def tools(count: int, **more: bool) -> list[Json]:
    return [
        {"name": f"tool_{i}", "description": PROSE[150 * i :][:150], "parameters": schema(4)} | more
        for i in range(count)
    ]


def image(width: int, height: int) -> list[Json]:
    picture = np.array(media.picture(width, height)) // 2
    grainy = picture + np.random.default_rng(0).integers(32, size=picture.shape, dtype=np.uint8)
    url = media.data_url(media.file_of(media.Image.fromarray(grainy), "JPEG", quality=90))
    return [{"role": "user", "content": [media.image_part(url)]}]


def sound(seconds: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, media.RATE, 0, "NONE", ""))
        writer.writeframes((2**15 * media.tune(seconds)).astype("<i2").tobytes())
    return file.getvalue()


def text_cases() -> dict[str, Json]:
    """Each is the Python client's options. A prompt is one message, where there must be one."""
    long, scored = {"max_tokens": 1000}, {"max_tokens": 1000, "logprobs": 20}
    return {
        "Short request": {},
        "1,000 tokens": long,
        "1,000 tokens, streamed": long | {"streaming": True},
        "Prompt of 100 kB": {"prompt": PROSE[:100_000] + NEW},
        "Chat of 11 messages": {"messages": chat(11, 200)},
        "Chat of 501 messages": {"messages": chat(501, 200)},
        "5 tools": {"tools": tools(5)},
        "200 tools": {"tools": tools(200)},
        "200 strict tools": {"tools": tools(200, strict=True)},
        "Schema of 5 fields": {"json_schema": schema(5)},
        "Schema of 500 fields": {"json_schema": schema(500)},
        "New schema of 500 fields": {"json_schema": schema(500, NEW)},
        "Top 5 log-probs of 16 tokens": {"logprobs": 5},
        "Top 20 log-probs of 1,000 tokens": scored,
        "The same log-probs, streamed": scored | {"streaming": True},
        "Top 20 log-probs of a 4 kB prompt": {"prompt": PROSE[:4000], "prompt_logprobs": 20},
        "n = 4": {"n": 4},
        "n = 128": {"n": 128},
        "4 beams": {"beam_width": 4},
        "16 beams of 200 tokens": {"beam_width": 16, "max_tokens": 200},
        "LoRA": {"adapter": "tuned"},
        "1 embedding": {"inputs": [PROSE[:200]]},
        "2,048 embeddings": {"inputs": [PROSE[100 * i :][:200] for i in range(2048)]},
    }


def image_cases() -> dict[str, Json]:
    sizes = (224, 224), (2000, 1500)
    return {f"Image of {w} x {h}": {"messages": image(w, h), "max_tokens": 1} for w, h in sizes}


def speech_cases() -> dict[str, Json]:
    return {f"Speech of {seconds} s": {"sound": sound(seconds)} for seconds in (1, 30)}


def write_text_model(folder: Path) -> Path:
    """With the whole vocabulary, which real text needs, and a LoRA."""
    (lora := folder / "tuned").mkdir()
    name, shapes = "base_model.model.model.layers.0.mlp.up_proj", {"A": (4, WIDTH), "B": (WIDTH, 4)}
    weights = {f"{name}.lora_{x}.weight": np.ones(shape, "f") for x, shape in shapes.items()}
    save_file(weights, lora / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["up_proj"]}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    return write_free_model(folder, vocab_size=49152, max_positions=65536)


def _only(case: Json, *names: str, **renamed: str) -> Json:
    own = dict(zip(names, names, strict=True)) | renamed
    return {own[name]: value for name, value in case.items() if name in own}


def _messages(case: Json, image_part: Callable[[str], Json] = media.image_part) -> list[Json]:
    match messages := case.get("messages") or [{"role": "user", "content": case["prompt"]}]:
        case [{"content": [{"image_url": {"url": url}}]}]:
            return [{"role": "user", "content": [image_part(url)]}]
    return messages


def _common_fields(case: Json) -> Json:
    return _only(case, "temperature", streaming="stream", adapter="model")


def _completion_fields(case: Json) -> Json:
    body = _common_fields(case) | _only(case, "max_tokens", "n", "beam_width", "prompt_logprobs")
    if "json_schema" in case:
        form = {"type": "json_schema", "json_schema": {"schema": case["json_schema"]}}
        body["response_format"] = form
    return body


def completions_body(case: Json) -> Json:
    return _completion_fields(case) | _only(case, "prompt", "logprobs")


def chat_body(case: Json) -> Json:
    body = _completion_fields(case) | _only(case, logprobs="top_logprobs")
    body["tools"] = [{"type": "function", "function": tool} for tool in case.get("tools", ())]
    return body | {"messages": _messages(case), "logprobs": "logprobs" in case}


def responses_body(case: Json) -> Json:
    body = _common_fields(case) | _only(case, max_tokens="max_output_tokens")
    body["tools"] = [{"type": "function", **tool} for tool in case.get("tools", ())]
    if "json_schema" in case:
        body["text"] = {"format": {"type": "json_schema", "schema": case["json_schema"]}}
    return body | {"input": _messages(case, lambda url: {"type": "input_image", "image_url": url})}


def messages_body(case: Json) -> Json:
    def image_block(url: str) -> Json:
        return {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}

    body = _common_fields(case) | _only(case, "max_tokens")
    names = "name", "description", "strict"
    body["tools"] = [_only(t, *names, parameters="input_schema") for t in case.get("tools", ())]
    if "json_schema" in case:
        body["output_format"] = {"type": "json_schema", "schema": case["json_schema"]}
    return body | {"messages": _messages(case, image_block)}


def generate_body(case: Json) -> Json:
    body = _only(case, prompt="text", streaming="stream", adapter="lora_path")
    body |= _only(case, logprobs="top_logprobs_num") | {"return_logprob": "logprobs" in case}
    names = "temperature", "max_tokens", "n", "beam_width", "json_schema", "prompt_logprobs"
    return body | {"sampling_params": _only(case, *names)}


_NO_CHAT, _NO_CHOICES = {"messages", "tools"}, {"logprobs", "prompt_logprobs", "n", "beam_width"}
ROUTES = {  # and the options that each lacks
    "Completions": ("/v1/completions", completions_body, _NO_CHAT),
    "Chat": ("/v1/chat/completions", chat_body, set()),
    "Responses": ("/v1/responses", responses_body, _NO_CHOICES),
    "Messages": ("/v1/messages", messages_body, _NO_CHOICES),
    "/generate": ("/generate", generate_body, _NO_CHAT),
}
COLUMNS = (*ROUTES, "Own route", "gRPC", "Python", "Workers", "Held")


class Cost(NamedTuple):
    router_ms: float
    workers_ms: float
    client_ms: float
    held_ms: float


def cpu_time_s(pid: int) -> float:
    """Reads Linux's clock for that process, since psutil counts only whole ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


class Caller:
    """Calls one fleet through every interface."""

    def __init__(self, fleet: Fleet, stack: contextlib.ExitStack) -> None:
        self._fleet, self._numbers = fleet, itertools.count()
        self._http, self._pings = (
            stack.enter_context(contextlib.closing(http.client.HTTPConnection(host)))
            for host in [fleet.url.removeprefix("http://")] * 2
        )
        self._stub = InferenceStub(stack.enter_context(grpc.insecure_channel(fleet.grpc_address)))
        self._client = stack.enter_context(Client(fleet.grpc_address))
        self._thread = stack.enter_context(ThreadPoolExecutor(1))

    def calls(self, case: Json) -> dict[str, Call]:
        """One for each interface that has the feature, with new numbers in its input."""
        if data := case.get("sound"):
            head = b'--cut\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'
            form = head + data + b"\r\n--cut--", "multipart/form-data; boundary=cut"
            calls = {"Own route": lambda: self._post("/v1/audio/transcriptions", *form)}
            is_one_window = len(data) < 3 * media.RATE
            return calls | (self._rpcs((), {"media": [data]}) if is_one_window else {})
        if inputs := case.get("inputs"):
            request = EmbedRequest(inputs=[{"prompt": text} for text in inputs])
            return {
                "Own route": self._poster("/v1/embeddings", {"input": inputs}),
                "gRPC": lambda: self._stub.Embed(request),
                "Python": lambda: self._client.embed(inputs),
            }
        case = {"prompt": "Once upon a time", "max_tokens": 16, "streaming": False} | case
        case |= {} if "beam_width" in case else {"temperature": 0}
        case = json.loads(json.dumps(case).replace(NEW, f"x{next(self._numbers)}"))
        calls = {
            name: self._poster(path, make_body(case))
            for name, (path, make_body, lacks) in ROUTES.items()
            if not lacks & case.keys()
        }
        prompt = _messages(case) if _NO_CHAT & case.keys() else case["prompt"]
        options = {name: case[name] for name in case.keys() - {"prompt", "messages"}}
        return calls | self._rpcs(prompt, options)

    def cost(self, case: Json, interface: str) -> Cost:
        self.calls(case)[interface]()  # warm-up
        pids = [self._fleet.pid, *(worker["pid"] for worker in self._fleet.workers)]
        spent_s, deadline = list[tuple[float, float, float]](), time.monotonic() + CELL_S
        while len(spent_s) < MIN_REQUESTS or time.monotonic() < deadline:
            call = self.calls(case)[interface]
            before = np.array([time.process_time(), *map(cpu_time_s, pids)])
            call()
            own, router, *workers = [time.process_time(), *map(cpu_time_s, pids)] - before
            spent_s.append((router, sum(workers), own))
        rounds = HELD_ROUNDS if interface != "Python" else 0  # to the router, that is gRPC
        held_s = min((self._held_s(self.calls(case)[interface]) for _ in range(rounds)), default=0)
        return Cost(*1e3 * np.median(spent_s, axis=0), 1e3 * held_s)

    def _held_s(self, call: Call) -> float:
        """A wait counts only as far as the router was running, and not waiting for a core."""
        running, held_s = self._thread.submit(call), 0.0
        while not running.done():
            start_s, cpu_s = time.monotonic(), cpu_time_s(self._fleet.pid)
            self._pings.request("GET", "/health")
            self._pings.getresponse().read()
            wait_s = min(time.monotonic() - start_s, cpu_time_s(self._fleet.pid) - cpu_s)
            held_s = max(held_s, wait_s)
            time.sleep(PING_S)
        running.result()
        return held_s

    def _rpcs(self, prompt: Any, options: Json) -> dict[str, Call]:
        request = make_request(prompt, options)
        return {
            "gRPC": lambda: list(self._stub.Generate(request)),
            "Python": lambda: self._client.generate(prompt, **options).result(),
        }

    def _poster(self, path: str, body: Json) -> Call:
        data = json.dumps(body).encode()
        return lambda: self._post(path, data, "application/json")

    def _post(self, path: str, data: bytes, content_type: str) -> None:
        self._http.request("POST", path, data, {"content-type": content_type})
        response = self._http.getresponse()
        text = response.read()
        assert response.status == 200 and b'"error":{' not in text[-2000:], text[-2000:]


def measure_row(caller: Caller, case: Json) -> dict[str, float]:
    costs = {interface: caller.cost(case, interface) for interface in caller.calls(case)}
    row = {name: c.client_ms if name == "Python" else c.router_ms for name, c in costs.items()}
    row["Workers"] = statistics.median(cost.workers_ms for cost in costs.values())
    return row | {"Held": max(cost.held_ms for cost in costs.values())}


def print_row(name: str, cells: list[str]) -> None:
    padded = (cell.rjust(len(column)) for cell, column in zip(cells, COLUMNS, strict=True))
    print(f"| {name:<33} | {' | '.join(padded)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a pattern for the rows to measure")
    pattern, rows = re.compile(parser.parse_args().filter, re.IGNORECASE), {}
    transformers.logging.disable_progress_bar()
    print(describe_machine())
    print_row("CPU ms for one request", list(COLUMNS))
    for write_model, make_cases in (
        (write_text_model, text_cases),
        (media.write_qwen2_vl, image_cases),
        (media.write_whisper, speech_cases),
    ):
        if not (cases := {n: case for n, case in make_cases().items() if pattern.search(n)}):
            continue
        with contextlib.ExitStack() as stack:
            folder = write_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            sets = ["device=cpu", "kv_cache_config.max_tokens=131072", "max_beam_width=16"]
            sets += [f"lora_config.lora_dir=[tuned={path}]" for path in folder.glob("tuned")]
            caller = Caller(stack.enter_context(start_fleet("1P1D", folder, sets)), stack)
            for name, case in cases.items():
                row = rows[name] = measure_row(caller, case)
                figures = (row.get(column) for column in COLUMNS)
                print_row(name, ["" if x is None else f"{x:.{int(x < 10)}f}" for x in figures])
    if not rows:
        parser.error(f"no row matches {pattern.pattern}")
    targets = Targets()
    targets.at_most("The longest hold", max(r["Held"] for r in rows.values()), MAX_HELD_MS, "ms")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
