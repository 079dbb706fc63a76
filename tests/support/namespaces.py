"""What the tests that make hosts out of namespaces share."""

OWN_PIDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
"""Killing it kills all that runs under it, as a power cut would. Its mounts are its own."""
