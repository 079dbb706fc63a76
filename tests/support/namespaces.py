"""Whether this machine lets a test make hosts of its own."""

import subprocess

import pytest

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.chaos.network import check_namespaces

OWN_PIDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
"""Killing it kills all that runs under it, as a power cut would. Its mounts are its own."""


def skip_unless_hosts_can_be_made(then="true"):
    """`then` is a further shell command that must work, where `near` is a link."""
    try:
        unshare = [*check_namespaces(), *OWN_PIDS]
    except SetupError as error:
        pytest.skip(str(error))
    trial = f"ip link add name near type veth peer name far && {then}"
    if subprocess.run([*unshare, "sh", "-c", trial], check=False).returncode:
        pytest.skip(f"this machine cannot do `{trial}` in namespaces")
