"""TLS files, loaded and checked at start-up, since gRPC would fail late and not say why."""

import os
import ssl
from pathlib import Path

import grpc

from ..utils.errors import SetupError, first_line

File = str | Path
TlsFiles = tuple[File | None, File | None, File | None]
"""A client's CA file, certificate file and key file."""


def client_tls_files() -> TlsFiles:
    ca, cert, key = (os.environ.get(f"SPLITSERVE_TLS_{n}_FILE") for n in ("CA", "CERT", "KEY"))
    return ca or None, cert or None, key or None


def server_credentials(
    cert_file: File, key_file: File, client_ca_file: File | None
) -> grpc.ServerCredentials:
    """With `client_ca_file`, clients need a certificate signed by that CA."""
    clients = _read_authority(client_ca_file)
    return grpc.ssl_server_credentials([_read_pair(cert_file, key_file)], clients, bool(clients))


def channel_credentials(
    ca_file: File | None, cert_file: File | None, key_file: File | None
) -> grpc.ChannelCredentials:
    """With no `ca_file`, the public authorities are trusted."""
    pair = _read_pair(cert_file, key_file or cert_file) if cert_file else (None, None)
    return grpc.ssl_channel_credentials(_read_authority(ca_file), *pair)


def client_context(
    ca_file: File | None, cert_file: File | None, key_file: File | None
) -> ssl.SSLContext:
    """Like `channel_credentials`, for HTTP."""
    _read_authority(ca_file)
    context = ssl.create_default_context(cafile=ca_file)
    if cert_file:
        _read_pair(cert_file, key_file or cert_file)
        context.load_cert_chain(cert_file, key_file)
    return context


def _read_pair(cert_file: File, key_file: File) -> tuple[bytes, bytes]:
    pair = _read(key_file), _read(cert_file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError as error:
        raise SetupError(
            f"{cert_file} and {key_file} are not a PEM certificate and its key, with no "
            f"passphrase ({error.reason or first_line(error)})."
        ) from None
    return pair


def _read_authority(ca_file: File | None) -> bytes | None:
    if ca_file is None:
        return None
    data = _read(ca_file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except ssl.SSLError:
        raise SetupError(f"{ca_file} has no PEM certificate.") from None
    return data


def _read(path: File) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
