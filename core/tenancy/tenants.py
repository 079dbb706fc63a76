"""The tenant of the current call, which the key check sets in a context variable."""

from contextvars import ContextVar
from typing import NamedTuple

from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest

from ..utils.errors import invalid

MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000


class Tenant(NamedTuple):
    name: str = ""
    weight: float = 1.0


EVERYONE = Tenant()
"""The one tenant of a server with no API key."""

current_tenant = ContextVar("current_tenant", default=EVERYONE)
visible_tenant = ContextVar[str | None]("visible_tenant", default=None)
"""The only tenant whose data this call may see. None if it may see all."""


def tenant_of(request: Request) -> Tenant:
    """The tenant of a prepared request, on a router or a worker."""
    if not request.HasField("tenant"):
        return EVERYONE
    return Tenant(request.tenant.name, request.tenant.weight)


def is_visible(name: str) -> bool:
    return visible_tenant.get() in (None, name)


def tenant_asked_for(request: WatchCacheRequest | WatchIterationStatsRequest) -> str | None:
    """The name of the tenant that a watch is limited to. None if it covers all."""
    named, own = request.tenant if request.HasField("tenant") else None, visible_tenant.get()
    if None not in (named, own) and named != own:
        raise invalid("tenant", "must be the API key's own. The admin key may name any")
    return named if own is None else own


def salt_of(request: Request) -> str:
    """The salt that separates a prepared request's cache entries: its tenant and `cache_salt`."""
    name, salt = request.tenant.name, request.cache_salt
    looks_like_tenant = salt.startswith("\0")
    return f"\0{name}\0{salt}" if name or looks_like_tenant else salt
