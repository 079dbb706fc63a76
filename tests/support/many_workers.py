"""Real workers for many models in one process, which spares each the seconds that imports take.

Its arguments are a role, and then a model and a port for each worker. `MORE_SETS` in the
environment has more settings, with spaces between them.
"""

import asyncio
import os
import sys

from splitserve.core.config.loading import load_settings
from splitserve.core.utils.network import ListenAddress
from splitserve.entrypoints.worker.main import load_worker
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.worker.state.access import read_access

HOST = "127.0.0.1"
SETS = [
    "dtype=float32",
    "num_threads=1",
    "max_num_tokens=64",  # so that a prompt comes in chunks, and windows let blocks go
    "kv_cache_config.max_tokens=512",
    "cache_transceiver_config.max_tokens_in_buffer=256",
]


def load(role, model, port):
    settings = load_settings(sets=[*SETS, *os.environ.get("MORE_SETS", "").split()]).workers[role]
    place = ListenAddress(HOST, int(port)), read_access(settings, HOST, insecure=False)
    return load_worker(role, find_checkpoint(model), settings, *place, lambda fraction: None)


async def serve(servers):
    print("All are loaded.", flush=True)
    await asyncio.gather(*(server.serve() for server in servers))


if __name__ == "__main__":
    import transformers  # noqa: F401 (or each config would be parsed by a process of its own)

    role, *pairs = sys.argv[1:]
    asyncio.run(serve([load(role, *pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)]))
