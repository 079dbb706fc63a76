"""The one folder that a server writes profiles, dumps, released weights and state under."""

from pathlib import Path

from grpc import StatusCode

from .errors import RequestError, invalid


def make_folder(output_dir: str, name: str = "", param: str = "") -> Path:
    """`output_dir`, or a folder that a caller has named in `param`, which must be under it."""
    root = Path(output_dir).expanduser().resolve()
    try:
        folder = (root / name).resolve()  # links too
        if not folder.is_relative_to(root):
            raise invalid(param, f"is {name[:100]!r}, which is not under output_dir ({root})")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except ValueError:
        raise invalid(param, "is not a folder's name") from None
    except OSError as error:
        message = f"Cannot make a folder in output_dir ({root}): {error.strerror}."
        raise RequestError(StatusCode.FAILED_PRECONDITION, message) from None
    return folder
