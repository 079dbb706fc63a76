"""What `up` prints once its fleet is ready."""

import json
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.config.settings import RouterSettings
from ...core.security.keys import read_key, variable_of
from ..common.options import DEFAULT_URL

_ready_logger = logging.getLogger("splitserve.ready")
_ready_logger.setLevel(logging.INFO)  # scripts wait for its line, at any `log_level`

_HELLO = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": ("chat/completions", _HELLO),
    "text": ("completions", {"prompt": "The capital of France is"}),
    "tokens": ("completions", {"prompt": [1, 2, 3]}),
    "speech": ("audio/transcriptions", {}),
}


def announce(
    settings: RouterSettings, model_name: str, usual_input: str, routers: Sequence[tuple[str, str]]
) -> None:
    """`routers` has each router's URL and gRPC address."""
    message, url = f"splitserve is ready, serving {model_name}", routers[0][0]
    if settings.log_format == "json":  # with no banner, which `2>&1` would mix in
        first, *others = ({"url": http, "grpc_address": grpc} for http, grpc in routers)
        fields = first | ({"other_routers": others} if others else {})
        _ready_logger.info("%s", message, extra={"fields": fields})
        return
    route, body = _EXAMPLES[usual_input]
    data = f"-d {shlex.quote(json.dumps(body))}" if body else "-F file=@speech.mp3"
    script = Path(sys.executable).with_name("splitserve")  # `make run` leaves it off the PATH
    program = "splitserve" if shutil.which("splitserve") else shlex.quote(str(script))
    url_flag = "" if url == DEFAULT_URL else f" --url {url}"
    hint = f"Try `{program} chat{url_flag}`, or" if usual_input == "chat" else "Try"
    print(
        f"\n{message}\n\n"
        f"  Page  {url}/\n"
        f"  HTTP  {'  '.join(f'{http}/v1' for http, _ in routers)}\n"
        f"  gRPC  {'  '.join(grpc for _, grpc in routers)}\n\n"
        f"{hint}:\n\n"
        f"  curl {url}/v1/{route}{_key_flag()} {data}\n",
        flush=True,
    )


def _key_flag() -> str:
    """curl's flag for the API key. It names the variable only if that holds just one key."""
    if not (key := read_key("API")):
        return ""
    name = variable_of("API")
    shown = f"${name}" if os.environ.get(name) == key.first else "YOUR_KEY"
    return f' -H "authorization: Bearer {shown}"'
