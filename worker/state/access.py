"""Who may call a worker, and how it calls others. No torch, so refusals come before loading."""

from dataclasses import dataclass

import grpc

from ...core.config.settings import WorkerSettings
from ...core.config.transports import check_encryption
from ...core.security.keys import Key, read_key, variable_of
from ...core.security.origins import OriginCheck
from ...core.security.tls import server_credentials
from ...core.serving.channels import ChannelFactory
from ...core.utils.errors import SetupError
from ...core.utils.network import is_loopback


@dataclass(frozen=True)
class WorkerAccess:
    cluster_key: Key
    admin_key: Key
    credentials: grpc.ServerCredentials | None
    channels: ChannelFactory
    origins: OriginCheck


def read_access(
    settings: WorkerSettings, host: str, insecure: bool, advertise_host: str | None = None
) -> WorkerAccess:
    key, variable, tls = read_key("cluster"), variable_of("cluster"), settings.cluster_tls
    if not key and not is_loopback(host) and not insecure:
        raise SetupError(
            f"A worker on {host} takes requests from, and shows its KV to, anyone who can reach "
            f"it. Set {variable}, or if the network is trusted, add --insecure."
        )
    if not key and read_key("API") and not insecure:
        raise SetupError(
            f"{variable_of('API')} guards only routers, so anyone on this machine could use this "
            f"worker as any tenant. Set {variable} here and on the routers, or add --insecure."
        )
    check_encryption(settings)
    credentials = None
    if tls.ca_file is not None:
        if tls.cert_file is None or tls.key_file is None:
            raise SetupError("On a worker, cluster_tls needs cert_file and key_file.")
        clients = tls.ca_file if tls.mutual else None
        credentials = server_credentials(tls.cert_file, tls.key_file, clients)
    admin_key = read_key("admin").including(key)  # a router passes admin calls on with its own
    is_mutual = tls.ca_file is not None and tls.mutual
    origins = OriginCheck([host, advertise_host or host], settings.allowed_hosts, is_mutual)
    return WorkerAccess(key, admin_key, credentials, ChannelFactory.for_cluster(tls), origins)
