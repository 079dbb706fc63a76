"""What a pool or a tier knows of the KV in a block, and how it tells of changes."""

import enum
from typing import NamedTuple

from ....core.tenancy.tenants import EVERYONE, Tenant
from ...types.retention import DEFAULT_PRIORITY, Priority


class Level(enum.IntEnum):
    POOL = 0
    HOST = 1
    DISK = 2


class Entry(NamedTuple):
    hash: bytes
    parent: bytes = b""  # the hash of the block before it, if it has one and that is known
    priority: Priority = DEFAULT_PRIORITY
    last_use: float = 0.0  # on the monotonic clock
    is_full: bool = True
    tenant: Tenant = EVERYONE  # which a file does not say


class Change(NamedTuple):
    """A level now has a full block, with this priority, or has it no longer."""

    level: Level
    entry: Entry
    is_present: bool


Changes = list[Change | None]
"""None says that every level has been emptied."""
