"""Who may call a router."""

from grpc import StatusCode

from ...core.config.settings import RouterSettings
from ...core.security.keys import read_key, variable_of
from ...core.security.origins import OriginCheck
from ...core.security.tls import server_credentials
from ...core.tenancy.tenants import current_tenant, visible_tenant
from ...core.utils.errors import RequestError, SetupError
from ...core.utils.network import is_loopback


class RouterAccess:
    """Each check takes a call's `authorization`, and raises a `RequestError` to refuse it."""

    def __init__(self, settings: RouterSettings) -> None:
        self.api_key, self.admin_key = read_key("API"), read_key("admin")
        self.tls = tls = settings.tls
        self.credentials = None
        if tls.cert_file is not None and tls.key_file is not None:
            self.credentials = server_credentials(tls.cert_file, tls.key_file, tls.client_ca_file)
        self.origins = _origin_check(settings)
        self._is_on_loopback = is_loopback(settings.hostname)

    def check_client(self, authorization: bytes) -> None:
        """From here on the call is its key's tenant's, and sees no other."""
        current_tenant.set(tenant := self.api_key.check(authorization))
        visible_tenant.set(tenant.name or None)

    def check_viewer(self, authorization: bytes) -> None:
        """Whoever may use the fleet or control it may see it. The admin sees every tenant."""
        if not (self.admin_key and self.admin_key.admits(authorization)):
            self.check_client(authorization)

    def check_admin(self, authorization: bytes) -> None:
        if not self.admin_key and not self._is_on_loopback:
            raise needs_admin_key("on a router that listens beyond loopback")
        if not self.admin_key and self.api_key:  # or any tenant could stop and read the others
            raise needs_admin_key("on a router that has an API key")
        self.admin_key.check(authorization)


def check_closed(settings: RouterSettings, insecure: bool) -> None:
    """Refuse a router that anyone on the network could use, unless that is asked for."""
    _origin_check(settings)
    host = settings.hostname
    if not (is_loopback(host) or read_key("API") or settings.tls.client_ca_file or insecure):
        raise SetupError(
            f"A router on {host} serves anyone who can reach it. Set {variable_of('API')} or "
            "tls.client_ca_file, or if the network is trusted, add --insecure."
        )


def _origin_check(settings: RouterSettings) -> OriginCheck:
    is_mutual = settings.tls.client_ca_file is not None
    own = [settings.hostname]
    return OriginCheck(own, settings.allowed_hosts, is_mutual, settings.cors_origins)


def needs_admin_key(where: str) -> RequestError:
    message = f"Admin calls {where} need an admin key. Start it with {variable_of('admin')}."
    return RequestError(StatusCode.PERMISSION_DENIED, message)
