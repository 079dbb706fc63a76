"""The API, admin and cluster keys. They never go into settings, flags or logs."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from grpc import StatusCode

from ..tenancy.tenants import EVERYONE, MAX_WEIGHT, MIN_WEIGHT, Tenant
from ..utils.errors import RequestError, SetupError

Kind = Literal["API", "admin", "cluster"]

_WELL_FORMED = re.compile(r"[!-~]{1,4096}")
_COMMENT = re.compile(r"(^|\s)#+(\s.*|$)")
# A key may have commas, so one separates only where an option follows it.
_OPTION = re.compile(r"[\s,;]+(tenant|weight)\s*[=:]\s*", re.IGNORECASE)
_NAME = re.compile(r"\w[\w.@-]{0,63}")


@dataclass(frozen=True)
class Key:
    """One kind of key, falsy if it is not set. Every value is accepted, which allows rotation."""

    kind: Kind
    values: tuple[str, ...] = field(default=(), repr=False)
    tenants: Mapping[str, Tenant] = field(default_factory=dict, repr=False)  # by value

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def first(self) -> str | None:
        """The value to send when calling another server."""
        return self.values[0] if self.values else None

    def including(self, other: "Key") -> "Key":
        """A key that accepts the values of both. A shared value keeps this key's tenant."""
        theirs = {v: tenant for v, tenant in other.tenants.items() if v not in self.values}
        return Key(self.kind, self.values + other.values, {**theirs, **self.tenants})

    def admits(self, authorization: bytes) -> bool:
        """Whether this header has the key, as `Bearer KEY` or bare, or there is no key."""
        return self._find(authorization) is not None

    def check(self, authorization: bytes) -> Tenant:
        """Returns the caller's tenant, or raises. Only API keys have tenants."""
        if (tenant := self._find(authorization)) is None:
            is_given = authorization.strip()
            problem = "That is not it" if is_given else "Send it as `authorization: Bearer KEY`"
            message = f"This needs the {self.kind} key. {problem}."
            raise RequestError(StatusCode.UNAUTHENTICATED, message, reason="invalid_api_key")
        return tenant

    def _find(self, authorization: bytes) -> Tenant | None:
        if not self.values:
            return EVERYONE
        given = re.sub(rb"(?i)^bearer +", b"", authorization.strip())
        return self._by_digest.get(_digest(given))

    @functools.cached_property
    def _by_digest(self) -> dict[str, Tenant]:
        """Hashing makes a look-up's time independent of the keys' text and number."""
        return {_digest(v.encode()): self.tenants.get(v, EVERYONE) for v in self.values}


def variable_of(kind: Kind) -> str:
    return f"SPLITSERVE_{kind.upper()}_KEY"


def read_key(kind: Kind) -> Key:
    """Read a key from its variable, or from the file that its `_FILE` variable names."""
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
    key = _parse(kind, text, name)
    if (text or path) and not key:
        raise SetupError(f"{name} holds no key.")
    return key


def is_well_formed(value: str) -> bool:
    return _WELL_FORMED.fullmatch(value) is not None


def _parse(kind: Kind, text: str, source: str) -> Key:
    """One value to a line. Errors give a line's number, and none of its text."""
    names: dict[str, str] = {}
    weights: dict[str, float] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := _COMMENT.sub("", line).strip()):
            continue
        try:
            value, name, weight = _parse_line(kind, line)
            if names.setdefault(value, name) != name:
                raise ValueError("its key is another tenant's too")
            if weight is not None and weights.setdefault(name, weight) != weight:
                raise ValueError("its tenant has another weight on an earlier line")
        except ValueError as problem:
            raise SetupError(f"Line {number} of {source} is refused: {problem}.") from None
    tenants = {value: Tenant(name, weights.get(name, 1.0)) for value, name in names.items()}
    return Key(kind, tuple(names), tenants if kind == "API" else {})


def _parse_line(kind: Kind, line: str) -> tuple[str, str, float | None]:
    """`KEY tenant=NAME weight=NUMBER`, of which only the key is needed."""
    value, *rest = _OPTION.split(line)
    options = {k.lower(): v.strip("\"',;") for k, v in zip(rest[::2], rest[1::2], strict=True)}
    if not is_well_formed(value):
        more = ", and only tenant=NAME and weight=NUMBER may follow it" * (kind == "API")
        raise ValueError(f"a key must be up to 4,096 ASCII characters, with no spaces{more}")
    if _OPTION.match(f" {value}"):
        raise ValueError("the key must come first, as in KEY tenant=NAME")
    if options and kind != "API":
        raise ValueError("only an API key has a tenant or a weight")
    if 2 * len(options) != len(rest):
        raise ValueError("it gives tenant or weight twice")
    name = options.get("tenant", f"key-{_digest(value.encode())[:16]}")
    if not _NAME.fullmatch(name):
        raise ValueError("tenant must be 1 to 64 letters, digits and any of _ . @ -")
    if name == value:
        raise ValueError("tenant must not be the key, since logs and metrics show it")
    return value, name, _parse_weight(options["weight"]) if "weight" in options else None


def _parse_weight(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not MIN_WEIGHT <= float(text) <= MAX_WEIGHT:
        raise ValueError(f"weight must be a number from {MIN_WEIGHT} to {MAX_WEIGHT}")
    return float(text)


def _digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()
