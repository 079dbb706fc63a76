"""The entry point. It imports little until its handler for Ctrl-C is in place."""

import os
import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        import signal

        # Python drops a KeyboardInterrupt that lands in a finalizer, and imports run many.
        if (usual := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
            signal.signal(signal.SIGINT, lambda number, frame: os._exit(_INTERRUPTED))
        from .main import main as run_command

        signal.signal(signal.SIGINT, usual)
        run_command()
    except (KeyboardInterrupt, Exception) as error:
        cause: BaseException | None = error
        while cause is not None:  # a library that is being imported may wrap it
            if isinstance(cause, KeyboardInterrupt):
                sys.exit(_INTERRUPTED)
            cause = cause.__context__
        raise


if __name__ == "__main__":
    main()
