"""With this folder and tests/support on PYTHONPATH, workers and `doctor` get a pretend device."""

import contextlib
import sys

_USERS = {"context", "generation", "mixed", "encoder", "doctor", "--multiprocessing-fork"}
_until_exit = contextlib.ExitStack()

if _USERS.intersection(sys.argv[1:2]):
    from pretend_cuda.install import pretend_cuda
    from pretend_cuda.start_up import quick_start_up

    _until_exit.enter_context(pretend_cuda())
    _until_exit.enter_context(quick_start_up())

    from splitserve.entrypoints.worker import trial_pull

    del trial_pull._BLOCKS[1:]  # or `doctor` would have the interpreter stage 94 MB, for minutes
