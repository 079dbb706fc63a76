"""The three secrets, and checking a caller's. They never go into settings, flags or logs."""

import hmac
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from grpc import StatusCode

from .errors import RequestError, SetupError

Kind = Literal["API", "admin", "cluster"]

_WELL_FORMED = re.compile(r"[!-~]{1,4096}")


@dataclass(frozen=True)
class Key:
    """False if there is none. With several values, as while one replaces another, all are good."""

    kind: Kind
    values: tuple[str, ...] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def first(self) -> str | None:
        """The one to present."""
        return self.values[0] if self.values else None

    def including(self, other: "Key") -> "Key":
        return Key(self.kind, self.values + other.values)

    def admits(self, authorization: bytes) -> bool:
        """Whether this header has the key, as `Bearer KEY` or bare, or there is no key."""
        given = re.sub(rb"(?i)^bearer +", b"", authorization.strip())
        return not self.values or any(hmac.compare_digest(given, v.encode()) for v in self.values)

    def check(self, authorization: bytes) -> None:
        if not self.admits(authorization):
            is_given = authorization.strip()
            problem = "That is not it" if is_given else "Send it as `authorization: Bearer KEY`"
            message = f"This needs the {self.kind} key. {problem}."
            raise RequestError(StatusCode.UNAUTHENTICATED, message, reason="invalid_api_key")


def variable_of(kind: Kind) -> str:
    return f"SPLITSERVE_{kind.upper()}_KEY"


def read_key(kind: Kind) -> Key:
    """From its variable, or from the file that the variable with `_FILE` names. One to a line."""
    name = variable_of(kind)
    text, path = os.environ.get(name, ""), os.environ.get(f"{name}_FILE")
    if text and path:
        raise SetupError(f"{name} and {name}_FILE are both set. Unset one.")
    if path:
        name += "_FILE"
        try:
            text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:  # not its value, which may be the key by mistake
            raise SetupError(f"Cannot read the file in {name}: {error.strerror}.") from None
    values = tuple(filter(None, map(str.strip, text.splitlines())))
    if (text or path) and not values:
        raise SetupError(f"{name} holds no key.")
    if not all(map(is_well_formed, values)):
        raise SetupError(f"A key in {name} must be up to 4,096 ASCII characters, with no spaces.")
    return Key(kind, values)


def is_well_formed(value: str) -> bool:
    return _WELL_FORMED.fullmatch(value) is not None
