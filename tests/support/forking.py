"""Commands started by forking a process that has imported their libraries already.

Imports are most of a server's start, and a run of the tests starts well over a hundred.
Each is still a process of its own, which imports splitserve itself and enters by `main`. The
workers of `up`, `run_command` and the packaging tests start from nothing, as a user's do.
"""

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

_BOTH = ("splitserve.cli.main", "uvicorn.protocols.http.httptools_impl", "uvloop")
_ROUTER = (*_BOTH, "splitserve.cli.serve.up", "transformers.tokenization_utils_tokenizers")
_WORKER = (
    *_BOTH,
    "splitserve.cli.serve.worker",
    "splitserve.entrypoints.worker.main",
    "splitserve.worker.rpc.metrics_server",
    "transformers.models.auto.configuration_auto",
    "transformers.models.llama.configuration_llama",
)
_READ_AFTER_IMPORTS = ("PYTHONPATH", "PYTEST_", "SPLITSERVE_", "UCX_", "OTEL_", "HANG_WHILE")
_LONGEST_MESSAGE_BYTES = 1 << 17

_lock = threading.Lock()


def start(command, env, cwd, output):
    """Like `subprocess.Popen`, with stdout and stderr going to one file."""
    modules = _ROUTER if command[1] in ("router", "up") else _WORKER
    # A library may read any other variable as it is imported, so each set has its own template.
    early = frozenset(pair for pair in env.items() if not pair[0].startswith(_READ_AFTER_IMPORTS))
    request = json.dumps([command, env, cwd], default=str).encode()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with _lock, theirs:
        socket.send_fds(_template(modules, early), [request], [theirs.fileno(), output.fileno()])
    return Forked(command, ours)


@functools.cache
def _template(modules, env):
    """The socket of a process to fork, which ends with this one."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, *modules]
        process = subprocess.Popen(command, stdin=theirs, env=dict(env))
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, news):
        self.args, self.returncode = command, None
        self._news = news
        self._lock = threading.Lock()
        self.pid = int(news.recv(32))

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_ended(0):
                self.returncode = int(self._news.recv(32))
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
        self._news.close()

    def _has_ended(self, timeout_s):
        watch = select.poll()
        watch.register(self._news, select.POLLIN)
        return bool(watch.poll(None if timeout_s is None else 1000 * timeout_s))


def _import_libraries(modules):
    from splitserve.cli.common.runtime import prepare_process

    before = set(os.environ)
    prepare_process()  # the libraries read its variables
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
    """Returns only in a fork, with its request."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, _LONGEST_MESSAGE_BYTES, 2)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            os._exit(0)
        news, output = descriptors
        if os.fork() == 0:  # only a parent learns how a process ended, so each gets one to tell
            requests.close()
            if pid := os.fork():
                with contextlib.suppress(OSError, KeyboardInterrupt):
                    os.write(news, b"%d" % pid)
                    os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(news)
            os.close(output)
            return json.loads(request)
        os.close(news)
        os.close(output)


if __name__ == "__main__":
    own_variables = _import_libraries(sys.argv[1:])
    sys.argv, env, cwd = _fork_on_request()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(own_variables | env)
    if path := env.get("PYTHONPATH"):
        sys.path[:0] = path.split(os.pathsep)
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    importlib.import_module("splitserve.cli.main").main()
