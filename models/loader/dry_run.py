"""Refusing a model by its config and its code, before its weights are downloaded.

As a program it takes a name, a folder and a `max_seq_len` or 0, and prints any refusal.
"""

import sys
from pathlib import Path

from ...core.utils.errors import SetupError
from ..config.checkpoint import REFUSED_STATUS, Checkpoint
from ..config.parsing import parse_config
from ..config.supported import check_supported


def check_runnable(checkpoint: Checkpoint, max_seq_len: int | None = None) -> None:
    check_supported(checkpoint.name, checkpoint.read_config_json())
    if parse_config(checkpoint) is None:
        from ..transformers_backend.model import check_outline  # it takes seconds

        check_outline(checkpoint, max_seq_len)


if __name__ == "__main__":
    name, folder, length = sys.argv[1:]
    try:
        check_runnable(Checkpoint(name, Path(folder)), int(length) or None)
    except SetupError as error:
        print(error)
        sys.exit(REFUSED_STATUS)
