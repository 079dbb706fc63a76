"""Importing the libraries of the optional `media` extra."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode

from ..utils.errors import RequestError

HOW_TO_INSTALL = 'Install the extra: pip install "splitserve[media]"'


@contextlib.contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"The server cannot read media files without {error.name}. {HOW_TO_INSTALL}"
        raise RequestError(StatusCode.FAILED_PRECONDITION, message) from None
