"""A context and a generation server for each of many models, in two processes."""

import contextlib
import sys

import grpc
import many_workers
from fleets import HOST, Server
from ports import free_port

from splitserve.v1.inference_pb2_grpc import InferenceStub

ROLES = ("context", "generation")


@contextlib.contextmanager
def serving(folders, *sets):
    """Gives a function that sends a request to a role's worker, for a key of `folders`."""
    ports = {(role, name): free_port(HOST) for role in ROLES for name in folders}

    def start(role):
        pairs = [each for name, folder in folders.items() for each in (folder, ports[role, name])]
        arguments, env = [many_workers.__file__, role, *pairs], {"MORE_SETS": " ".join(sets)}
        return Server(arguments, pairs[-1], env, command=sys.executable)

    def generate(role, name, request):
        with grpc.insecure_channel(f"{HOST}:{ports[role, name]}") as channel:
            (response,) = InferenceStub(channel).Generate(request, wait_for_ready=True, timeout=120)
        return response.result

    with contextlib.ExitStack() as stack:
        for server in [stack.enter_context(start(role)) for role in ROLES]:
            server.wait_for_log("All are loaded")
        yield generate
