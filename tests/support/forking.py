"""Starts splitserve commands by forking a template: a process that has imported their libraries.

A worker takes 3 s of CPU time to start from nothing and 0.5 s from a template, and a run of the
tests starts hundreds. Each fork is still a process of its own, which imports splitserve itself and
enters by `main`. The workers of a forked `up` and the ranks of a forked worker are forked too, so
they are not its children and have the template's command line. A test that looks at either, or at
what imports print, passes `forks=False` to the helpers in fleets.py.
"""

import asyncio
import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

_COMMON = ("splitserve.cli.main", "uvicorn.protocols.http.httptools_impl", "uvloop")
_ROUTER = (
    *_COMMON,
    "pydantic.v1",
    "splitserve.cli.serve.up",
    "transformers.tokenization_utils_tokenizers",
)
_WORKER = (
    *_COMMON,
    "splitserve.cli.serve.worker",
    "splitserve.entrypoints.worker.main",
    "splitserve.worker.rpc.metrics_server",
    "transformers.models.auto.configuration_auto",
    "transformers.models.llama.configuration_llama",
)
_ROLES = ("context", "generation", "mixed", "encoder")
_MODULES_OF = dict.fromkeys(("router", "up"), _ROUTER) | dict.fromkeys((*_ROLES, "doctor"), _WORKER)
_READ_AFTER_IMPORTS = ("PYTHONPATH", "PYTEST_", "SPLITSERVE_", "UCX_", "OTEL_", "HANG_WHILE")
_CHILD_PREFIX = [sys.executable, "-P", "-m", "splitserve.cli"]  # how splitserve starts itself
_LONGEST_MESSAGE_BYTES = 1 << 17

_lock = threading.Lock()


def can_start(subcommand):
    return sys.platform == "linux" and subcommand in _MODULES_OF


def start(command, env, cwd, stdout, stderr):
    """Like `subprocess.Popen`, with the output going to open files and no input."""
    variables = _import_time_variables(env)
    files = {"stdout": stdout.fileno(), "stderr": stderr.fileno()}
    with _lock:
        template = _template(_MODULES_OF[command[1]], variables)
        if command[1] != "router":
            files["worker_template"] = _template(_WORKER, variables).fileno()
    return Forked(template, command, env, cwd, files)


def _import_time_variables(env):
    """A library may read any of these as it is imported, so each set has its own templates."""
    return frozenset(pair for pair in env.items() if not pair[0].startswith(_READ_AFTER_IMPORTS))


@functools.cache
def _template(modules, variables):
    """The socket of a process to fork, which ends with this one."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, *modules]
        process = subprocess.Popen(command, stdin=theirs, env=dict(variables))
    atexit.register(process.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)  # forks hold copies of it
    return ours


class Forked:
    """As much of `subprocess.Popen` as the tests and splitserve use."""

    def __init__(self, template, command, env, cwd, files, new_session=False):
        """`files` has a file descriptor for each stream, and for each variable that names one."""
        self.args, self.returncode = command, None
        self._lock = threading.Lock()
        self._status, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = {"argv": command, "env": env, "cwd": cwd, "new_session": new_session}
        message = json.dumps(request | {"files": list(files)}, default=str).encode()
        with theirs:
            socket.send_fds(template, [message], [theirs.fileno(), *files.values()])
        self.pid = int(self._status.recv(32))

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_ended(0):
                self.returncode = int(self._status.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None and not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._status.close()

    def _has_ended(self, timeout_s):
        watch = select.poll()
        watch.register(self._status, select.POLLIN)
        return bool(watch.poll(None if timeout_s is None else 1000 * timeout_s))


class _AsyncForked:
    """As much of `asyncio.subprocess.Process` as splitserve uses."""

    def __init__(self, process, stdout):
        self._process, self.stdout = process, stdout

    def __getattr__(self, name):
        return getattr(self._process, name)

    async def wait(self):
        return await asyncio.to_thread(self._process.wait)


def _fork_own_workers(template):
    """From here on, the workers and ranks that this process starts come from the template."""
    from splitserve.cluster.supervisor import VARIABLE

    variables = _import_time_variables(os.environ)
    create_subprocess_exec = asyncio.create_subprocess_exec

    def can_fork(command, options):
        head = list(command[: len(_CHILD_PREFIX) + 1]) if isinstance(command, list | tuple) else []
        is_worker = head[:-1] == _CHILD_PREFIX and head[-1] in _ROLES
        return is_worker and _import_time_variables(options["env"]) == variables

    def fork(command, options, stdout, stderr):
        env, files = options["env"], {"stdout": stdout, "stderr": stderr}
        files |= {"worker_template": template.fileno(), VARIABLE: int(env[VARIABLE])}
        argv, cwd = ["splitserve", *command[len(_CHILD_PREFIX) :]], options.get("cwd") or Path.cwd()
        return Forked(template, argv, env, cwd, files, options["start_new_session"])

    class Popen(subprocess.Popen):
        def __new__(cls, args, *others, **options):
            if can_fork(args, options) and "stdout" not in options:
                return fork(args, options, stdout=1, stderr=2)
            return super().__new__(cls)

    async def create_subprocess(*command, **options):
        if not can_fork(command, options):
            return await create_subprocess_exec(*command, **options)
        read_end, write_end = os.pipe()
        process = await asyncio.to_thread(fork, command, options, write_end, write_end)
        os.close(write_end)
        protocol = asyncio.StreamReaderProtocol(stdout := asyncio.StreamReader())
        pipe = os.fdopen(read_end, "rb", buffering=0)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
        return _AsyncForked(process, stdout)

    subprocess.Popen, asyncio.create_subprocess_exec = Popen, create_subprocess


def _import_libraries(modules):
    """Returns the variables that splitserve sets for them."""
    from splitserve.cli.common.runtime import prepare_process

    before = set(os.environ)
    prepare_process()
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    # Our modules draw such things as port numbers when imported, which forks must not share.
    for name in [name for name in sys.modules if name.partition(".")[0] == "splitserve"]:
        del sys.modules[name]
    sys.modules["logging"].root.handlers.clear()
    gc.freeze()
    gc.enable()
    return {name: os.environ[name] for name in set(os.environ) - before}


def _fork_on_request():
    """Returns only in a fork, with its request and its file descriptors by name."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, _LONGEST_MESSAGE_BYTES, 8)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not message:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            status, *files = descriptors
            if pid := os.fork():
                for descriptor in files:
                    os.close(descriptor)
                _report_exit(pid, status)
            os.close(status)
            request = json.loads(message)
            return request, dict(zip(request["files"], files, strict=True))
        for descriptor in descriptors:
            os.close(descriptor)


def _report_exit(pid, status):
    """Only a parent learns how a process ended, so each fork has one that passes it on.

    It exits with the process that asked for the fork, for ranks that die with their parent.
    """

    def exit_when_closed():
        with contextlib.suppress(OSError):
            os.read(status, 1)
        os._exit(0)

    with contextlib.suppress(OSError, KeyboardInterrupt):
        os.write(status, b"%d" % pid)
        threading.Thread(target=exit_when_closed, daemon=True).start()
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run_command(request, files, own_variables):
    if request["new_session"]:
        os.setsid()
    for descriptor in files.values():
        os.set_inheritable(descriptor, False)
    for number, stream in enumerate(("stdout", "stderr"), start=1):
        os.dup2(files[stream], number)
        os.close(files.pop(stream))
    template = files.pop("worker_template", None)
    sys.argv = request["argv"]
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(own_variables | request["env"] | {k: str(fd) for k, fd in files.items()})
    if template is not None:
        _fork_own_workers(socket.socket(fileno=template))
    if path := os.environ.get("PYTHONPATH"):
        sys.path[:0] = path.split(os.pathsep)
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    importlib.import_module("splitserve.cli.__main__").main()


if __name__ == "__main__":
    own_variables = _import_libraries(sys.argv[1:])
    _run_command(*_fork_on_request(), own_variables)
