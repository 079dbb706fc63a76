"""Ctrl-C while a command is still importing."""

import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
MODULE, FUNCTION = PROJECT["scripts"]["splitserve"].split(":")
STARTS = {
    "script": f"from {MODULE} import {FUNCTION}; sys.exit({FUNCTION}())",
    "module": "import runpy; runpy.run_module('splitserve.cli', run_name='__main__')",
}
PRESS_CTRL_C = """
import signal, sys

class Keyboard:
    def find_spec(self, name, *place):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.{handler})
sys.meta_path.insert(0, Keyboard())
"""


def run(start, module, *arguments, handler="default_int_handler"):
    code = PRESS_CTRL_C.format(module=module, handler=handler) + STARTS[start]
    command = [sys.executable, "-P", "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    "module", ["typer", "splitserve.cli.common.runtime", "splitserve.cli.serve.up"]
)
def test_it_exits_with_130_and_says_nothing(start, module):
    done = run(start, module, "up", "--context=0")
    assert (done.returncode, done.stderr.strip()) == (128 + signal.SIGINT, "")


def test_a_background_job_goes_on_ignoring_it():
    done = run("script", "typer", "--help", handler="SIG_IGN")
    assert (done.returncode, "Usage" in done.stdout) == (0, True)
