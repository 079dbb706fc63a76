"""A host for each worker, made of network namespaces on one bridge, and cuts between them.

All of it lies inside a namespace that has no way out, and goes when this process does.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...cluster.process import SPLITSERVE, Site
from ...core.utils.errors import SetupError

_OUTER = "SPLITSERVE_OUTER_NETWORK"
_BRIDGE, _SUBNET, _PORT = "bridge0", "10.77.0", 8100


def enter_own_network(arguments: Sequence[str], program: Sequence[str] = SPLITSERVE) -> None:
    """Start the program again, with these arguments, in a namespace. There, this returns."""
    network = str(Path("/proc/self/ns/net").readlink()) if sys.platform == "linux" else ""
    if os.environ.get(_OUTER, network) != network:
        _run("ip", "link", "set", "lo", "up")
        return
    command = [*check_namespaces(), *program, *arguments]
    os.execvpe(command[0], command, os.environ | {_OUTER: network})


def check_namespaces() -> list[str]:
    """Returns the command that makes a namespace. Raises `SetupError` if that is not allowed."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        raise SetupError(f"--partitions needs Linux, util-linux and iproute2: no {missing[0]}.")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    _run(*unshare, "true")
    return unshare


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[list[Site]]:
    """Call `enter_own_network` first. The router stays on the bridge itself."""
    _run("ip", "link", "add", "name", _BRIDGE, "up", "type", "bridge")
    _run("ip", "address", "add", f"{_SUBNET}.1/24", "dev", _BRIDGE)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_host(index)) for index in range(count)]


@contextlib.contextmanager
def cut_off(index: int) -> Iterator[None]:
    """Drops all of a host's packets, without telling either side."""
    _run("ip", "link", "set", "dev", _veth(index), "nomaster")
    try:
        yield
    finally:
        _run("ip", "link", "set", "dev", _veth(index), "master", _BRIDGE)


@contextlib.contextmanager
def cut_apart(indices: Sequence[int]) -> Iterator[None]:
    """Isolates these hosts from each other. The router still reaches them all."""

    def isolate(switch: str) -> None:
        for veth in map(_veth, indices):
            _run("ip", "link", "set", "dev", veth, "type", "bridge_slave", "isolated", switch)

    isolate("on")
    try:
        yield
    finally:
        isolate("off")


@contextlib.contextmanager
def _host(index: int) -> Iterator[Site]:
    hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()  # it is inside by now
        inside, host = ("nsenter", "--net", f"--target={holder.pid}"), f"{_SUBNET}.{index + 2}"
        far_end = ("peer", "name", "eth0", "netns", str(holder.pid))
        _run("ip", "link", "add", "name", _veth(index), "type", "veth", *far_end)
        _run("ip", "link", "set", "dev", _veth(index), "master", _BRIDGE, "up")
        _run(*inside, "ip", "address", "add", f"{host}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _run(*inside, "ip", "link", "set", "dev", device, "up")
        yield Site(host, _PORT, inside)


def _veth(index: int) -> str:
    return f"worker{index}"


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        problem = f"`{' '.join(command)}` failed: {done.stderr.strip()}"
        raise SetupError(f"--partitions needs root, or user namespaces. {problem}")
