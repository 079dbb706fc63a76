"""`splitserve chat`."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from .common.http_client import Refused, call_router

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(url: str, system: str | None, options: dict[str, Any]) -> None:
    with call_router(url, "/v1/models") as response:
        model = json.load(response)["data"][0]["id"]
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        print(f"Chatting with {model}. /clear starts over, Ctrl-C stops a reply, Ctrl-D quits.")
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "/clear":
            messages = list(opening)
        elif line:
            turn = {"role": "user", "content": line}
            try:
                reply = _print_reply(url, options | {"messages": [*messages, turn], "stream": True})
                messages += [turn, {"role": "assistant", "content": reply}]
            except Refused as refusal:
                print(f"Error: {refusal}", file=sys.stderr)


def _print_reply(url: str, body: dict[str, Any]) -> str:
    reply = ""
    with contextlib.suppress(KeyboardInterrupt):
        for text in _stream(url, body):
            reply += text
            print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)  # no terminal commands
    print()
    return reply


def _stream(url: str, body: dict[str, Any]) -> Iterator[str]:
    with call_router(url, "/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise Refused(chunk["error"]["message"])
                yield chunk["choices"][0]["delta"]["content"]
