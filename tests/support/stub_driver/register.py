"""register.py FOLDER CASES: makes a `NixlAgent` on the stub driver's memory, for each case.

NIXL can be loaded only once, so each case has a fork. It may have:

    cuda        the CUDA version that torch is built for, or null
    hidden      packages that are not installed
    env         the user's variables
    protection  the access rights of the device's memory, which are none on a real GPU
    ucxx        whether ucxx is loaded first
"""

import ctypes
import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

from splitserve.kvtransfer.backends import ucxx_socket
from splitserve.kvtransfer.backends.cuda_builds import nixl_mismatch
from splitserve.kvtransfer.backends.nixl_agent import NixlAgent
from splitserve.kvtransfer.layout.transport import TransferError

SHAPE = (4, 1 << 20)


class DeviceRegion:
    """As much of a tensor as an agent looks at."""

    is_cuda, shape, device = True, SHAPE, SimpleNamespace(index=0)

    def __init__(self, protection):
        allocate = ctypes.CDLL("libcuda.so.1").stub_allocate
        allocate.restype = ctypes.c_void_p
        self._address = allocate(ctypes.c_size_t(SHAPE[0] * SHAPE[1]), protection)

    def __len__(self):
        return SHAPE[0]

    def data_ptr(self):
        return self._address


def register(folder, cuda, hidden=(), env=(), protection=0, ucxx=False):
    os.environ.update(env)
    sys.modules.update(dict.fromkeys(hidden))
    torch.version.cuda, torch.cuda.set_device = cuda, lambda device: None
    if cuda is not None:  # as importing such a torch would
        runtime = folder / "runtimes" / f"libcudart.so.{cuda.partition('.')[0]}"
        ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    region, problem = DeviceRegion(protection), None
    if ucxx:
        ucxx_socket._bindings()
    try:
        NixlAgent("agent", [region], has_progress_thread=False).describe()
    except TransferError as error:
        problem = str(error)
    return {
        "problem": problem,
        "mismatch": nixl_mismatch(),
        "builds": [name for name in ("nixl_cu12", "nixl_cu13") if sys.modules.get(name)],
        "env": {key: value for key, value in os.environ.items() if key.startswith("UCX_")},
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, case in json.loads(sys.argv[2]).items():
        if os.fork() == 0:
            try:
                (folder / f"{name}.json").write_text(json.dumps(register(folder, **case)))
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            sys.exit(f"The case {name!r} ended with status {status}.")
