"""Ports that no other test can choose while a server is loading, and has yet to bind its own."""

import contextlib
import itertools
import os
import random

from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.network import available_port

# Above those that splitserve chooses for itself, and below those of outgoing connections.
_ALL = range(30_000, 32_768)
_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN = _ALL[_INDEX :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
_candidates = itertools.cycle(random.SystemRandom().sample(_OWN, len(_OWN)))


def free_port(host):
    for candidate in itertools.islice(_candidates, len(_OWN)):
        with contextlib.suppress(SetupError):
            return available_port(host, candidate)
    raise AssertionError(f"No port of {_OWN} is free.")
