"""A pytest plugin under which no test is skipped silently.

`@pytest.mark.requires("helm")` fails a test if the program is missing, and says how to install it.
`--without helm` leaves such tests out, and the summary lists them. `@pytest.mark.platform("linux")`
skips a test on a machine where installing something would not help. Any other skip is a failure.
"""

import functools
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")


class Requirement(NamedTuple):
    is_met: Callable[[], object]
    install_command: str


def _on_path(*programs):
    return lambda: all(map(shutil.which, programs))


def _has_chromium():
    return any(map(shutil.which, CHROMIUM_NAMES)) and shutil.which("chromedriver")


@functools.cache
def _can_make_hosts():
    """Whether a process can have its own network and pids, with a link that can be slowed."""
    if not _on_path("unshare", "nsenter", "ip", "tc")():
        return False
    flags = ["--net", "--pid", "--fork", "--mount-proc", *["--map-root-user"] * bool(os.geteuid())]
    trial = "ip link add name near type veth peer name far"
    trial += " && tc qdisc add dev near root tbf rate 4mbit burst 16kb latency 100ms"
    return subprocess.run(["unshare", *flags, "sh", "-c", trial], check=False).returncode == 0


def _has_two_cores():
    from splitserve.core.utils import machine

    return len(machine.own_cores()) > 1


_APT, _CONDA = "apt-get install", "micromamba install -c conda-forge"
REQUIREMENTS = {
    "chromium": Requirement(_has_chromium, f"{_APT} chromium chromium-driver"),
    "curl": Requirement(_on_path("curl"), f"{_APT} curl"),
    "git": Requirement(_on_path("git"), f"{_APT} git"),
    "grpcurl": Requirement(_on_path("grpcurl"), f"{_CONDA} grpcurl"),
    "helm": Requirement(_on_path("helm"), f"{_CONDA} kubernetes-helm"),
    "kubernetes": Requirement(
        _on_path("kube-apiserver", "etcd"), f"{_CONDA} kubernetes-server etcd"
    ),
    "namespaces": Requirement(
        _can_make_hosts, f"{_APT} iproute2 util-linux, on a Linux that allows network namespaces"
    ),
    "prometheus": Requirement(_on_path("prometheus", "promtool"), f"{_APT} prometheus"),
}
PLATFORMS = {
    "linux": lambda: sys.platform == "linux",
    "ipv6": socket.has_dualstack_ipv6,
    "two_cores": _has_two_cores,
    "cuda": lambda: bool(os.environ.get("SPLITSERVE_TEST_GPU")),  # which the `gpu` tier implies
    "interpreter": lambda: not os.environ.get("SPLITSERVE_TEST_GPU"),  # Triton's
}
_SKIP_IS_ALLOWED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--without",
        action="append",
        default=[],
        choices=sorted(REQUIREMENTS),
        help="Leave out the tests that require this. It can be repeated.",
    )


def pytest_configure(config):
    for line in (
        f"requires(*names): fails unless these are installed: any of {', '.join(REQUIREMENTS)}",
        f"platform(*names): is skipped except on these: any of {', '.join(PLATFORMS)}",
    ):
        config.addinivalue_line("markers", line)


def _names(item, marker):
    return [name for mark in item.iter_markers(marker) for name in mark.args]


@pytest.hookimpl(tryfirst=True)  # before any fixture starts
def pytest_runtest_setup(item):
    platforms = _names(item, "platform") + ["cuda"] * bool(item.get_closest_marker("gpu"))
    required = {name: REQUIREMENTS[name] for name in _names(item, "requires")}
    reasons = [f"the platform is not {name}" for name in platforms if not PLATFORMS[name]()]
    reasons += [f"--without {name}" for name in required if name in item.config.option.without]
    if reasons:
        item.stash[_SKIP_IS_ALLOWED] = True
        pytest.skip(reasons[0])
    for name, requirement in required.items():
        if not requirement.is_met():
            pytest.fail(
                f"This test requires {name}: {requirement.install_command}. "
                f"To leave it out, pass --without {name}.",
                pytrace=False,
            )


def _skip_reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        hint = "Only the `requires` and `platform` markers may skip a test."
        report.outcome, report.longrepr = "failed", f"Skipped: {_skip_reason(report)}\n{hint}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if _SKIP_IS_ALLOWED in item.stash else _fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    counts = Counter((_skip_reason(report), report.nodeid.partition("::")[0]) for report in skipped)
    if counts:
        terminalreporter.section("left out")
    for (reason, file), count in sorted(counts.items()):
        terminalreporter.line(f"{reason}: {count} in {file}")
