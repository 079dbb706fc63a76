"""One stage, in the kit's venv. Its arguments are the stage's name, and a file for its figures."""

import contextlib
import faulthandler
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from report import Targets

from splitserve.core.utils.gpus import visible_gpus

from .paths import ROOT, VENV

_TESTS, _FLEETS = "tests/cuda", "tests/cuda/test_fleet.py"
_KERNELS = "attention empty_batch experts latents low_rank ops products sampling"
_KERNEL_TESTS = [f"{_TESTS}/test_{name}.py" for name in _KERNELS.split()]
_GPU_BYTES_FOR_A_WORKER = 5 << 30  # a CUDA context, and the largest test's pool
IS_REHEARSAL = not os.environ.get("SPLITSERVE_TEST_GPU")


def install(targets: Targets) -> None:
    from .survey import survey

    survey(targets, IS_REHEARSAL)


def smoke(targets: Targets) -> None:
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([VENV / "bin" / "splitserve", "doctor"], **output) as doctor:
        wanted = "(equal_transformers and llama) or a_graph_gives_the_bits"
        _run_tests(targets, f"{_TESTS}/test_engine.py", "-k", wanted)
        print(text := doctor.communicate()[0])
    read_doctor(targets, text, doctor.returncode)


def read_doctor(targets: Targets, text: str, status: int) -> None:
    """`doctor` is content with any transport."""
    findings = dict(re.findall(r"^(device|kernels|NIXL|GRPC) +(.*)", text, re.MULTILINE))
    for subject, finding in findings.items():
        targets.note(f"doctor: {subject}", finding)
    if not re.search(r"^NIXL +pulled ", text, re.MULTILINE):
        targets.fail(f"doctor's NIXL pull failed: {findings.get('NIXL', 'it was never tried')}")
    elif status:
        targets.fail(f"doctor ended with status {status}.")


def kernels(targets: Targets) -> None:
    few = ["-k", "sums_scales_and_caps or ties_go_to_the_lowest_id"] if IS_REHEARSAL else []
    # Those of single kernels go first, in case the deadline comes before the end.
    others = {str(path) for path in Path(_TESTS).rglob("test_*.py")} - {*_KERNEL_TESTS, _FLEETS}
    _run_tests(targets, *_KERNEL_TESTS, *sorted(others), *_in_parallel(), *few)


def fleets(targets: Targets) -> None:
    _run_tests(targets, _FLEETS, *(["-k", "release_and_resume"] if IS_REHEARSAL else []))


def sanitizer(targets: Targets) -> None:
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if tool is None or IS_REHEARSAL:
        reason = "it needs a GPU" if tool else "it is not installed. It comes with the CUDA toolkit"
        targets.skip("compute-sanitizer", reason)
        targets.fail(f"compute-sanitizer was not run: {reason}.")
    else:
        sanitize(targets, tool, [*_KERNEL_TESTS, *_in_parallel()])


def sanitize(targets: Targets, tool: str, pytest_arguments: list[str]) -> None:
    command = [tool, "--tool", "memcheck", "--target-processes", "all", "--error-exitcode", "99"]
    command += ["--report-api-errors", "no"]  # libraries probe the driver with calls that may fail
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *pytest_arguments]
    # In torch's cache, a stray access would land in another tensor's memory, and go unseen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    status = subprocess.run(command, env=environment, check=False).returncode
    targets.note("Exit status", status)
    if status:
        finding = "it found bad memory accesses" if status == 99 else "the tests did not pass"
        targets.fail(f"Under compute-sanitizer, {finding}. The log has the details.")


def _benchmark(part: str, targets: Targets) -> None:
    import gpu

    with contextlib.ExitStack() as stack:
        if IS_REHEARSAL:  # it halves the interpreter's time
            support = runpy.run_path("tests/support/interpreter.py")
            stack.enter_context(support["quick_interpreter"]())
        gpu.measure(part, targets, IS_REHEARSAL)


def _run_tests(targets: Targets, *arguments: str) -> None:
    from .pytest_plugin import run_tests

    run_tests(targets, ["-m", "not release", *arguments])  # that tier downloads models


def _in_parallel() -> list[str]:
    """Compiling takes most of the time, and a process compiles one kernel at a time."""
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    num_workers = 1
    if not IS_REHEARSAL:
        import torch

        num_that_fit = torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_FOR_A_WORKER
        num_workers = max(1, min(10, len(os.sched_getaffinity(0)), num_that_fit))
    # A signal cannot interrupt a wait for the GPU. The thread ends the worker, which is replaced.
    return [f"--numprocesses={num_workers}", "--maxschedchunk=1", "--timeout-method=thread"]


def main(name: str, figures_file: str) -> int:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # at the deadline: where is it stuck?
    os.chdir(ROOT)
    targets = Targets(Path(figures_file), are_judged=not IS_REHEARSAL)
    checks = {each.__name__: each for each in (install, smoke, kernels, fleets, sanitizer)}
    with targets.attempt(name):
        if name != "install" and not IS_REHEARSAL and not visible_gpus():
            targets.fail("It could not start, because no NVIDIA GPU is visible.")
        elif name in checks:
            checks[name](targets)
        else:
            _benchmark(name, targets)
    return int(bool(targets.problems))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
