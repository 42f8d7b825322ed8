"""The TLS certificate that a server has loaded, which need not be the one in its file."""

import socket
import ssl
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from remedis.core.errors import Failure, FileAccessError
from remedis.server.connection import ReadOnlyServer
from remedis.server.machine import ReadOnlyMachine

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


def tls_port(server: ReadOnlyServer) -> int:
    """Return the port on which a server speaks TLS, or 0."""
    return int(server.setting("tls-port") or 0)


def served_certificate(server: ReadOnlyServer) -> "Certificate | None":
    """Open a new TLS connection, and return the certificate that the server shows, or None if it has no TLS.

    If remedis reaches the server without TLS, this connects to its tls-port. Raise Failure if the handshake fails.
    """
    if server.endpoint.tls:
        with closing(server.session.network.open(server.endpoint)) as wire:
            shown = wire.socket.getpeercert(binary_form=True) if isinstance(wire.socket, ssl.SSLSocket) else None
    else:
        shown = _shown_on(server, port) if (port := tls_port(server)) else None
    if not shown:
        return None
    from cryptography import x509

    return x509.load_der_x509_certificate(shown)


def _shown_on(server: ReadOnlyServer, port: int) -> bytes | None:
    """Return the DER certificate that the server presents on another port. Raise Failure if TLS fails there.

    The certificate is not verified, since no login or command is sent.
    """
    network = server.session.network
    endpoint = replace(server.endpoint, port=port, socket=None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    try:
        if endpoint.tunnel:
            plain = network.ssh.tunnel(endpoint.tunnel, endpoint)
        else:
            plain = socket.create_connection((endpoint.host, port), network.timeout)
        plain.settimeout(network.timeout)
        with plain, context.wrap_socket(plain) as secured:
            return secured.getpeercert(binary_form=True)
    except OSError as error:
        raise Failure(f"cannot see the certificate on {endpoint.address}: {error.strerror or error}") from None


def path_of(server: ReadOnlyServer, setting: str) -> str | None:
    """Return the file path in a server's setting, with its `dir` in front if the path is relative.

    Return None if the server lacks or hides the setting, and '' if the setting is empty.
    """
    path = server.setting(setting)
    return path if not path or path.startswith("/") else f"{server.setting('dir')}/{path}"


def certificates_in(machine: ReadOnlyMachine, path: str) -> "list[Certificate]":
    """Return the certificates in a PEM file. A server's own comes first, and then those that have signed it.

    Raise Failure if the file has none, or a damaged one.
    """
    from cryptography import x509

    try:
        return x509.load_pem_x509_certificates(machine.read(path))
    except ValueError:
        raise Failure(f"{path} holds no certificate in PEM format, or a damaged one") from None


def certificate_on_disk(server: ReadOnlyServer, machine: ReadOnlyMachine) -> "Certificate | None":
    """Return the first certificate in the server's tls-cert-file, or None if that is unset or unreadable.

    It is also None if the server is not a process of this machine. A damaged file raises Failure.
    """
    with suppress(FileAccessError):
        if machine.runs(server.about) and (path := path_of(server, "tls-cert-file")):
            return certificates_in(machine, path)[0]
    return None


def end_of(certificate: "Certificate") -> str:
    """Return when a certificate expires, as text such as '2030-01-31 12:00 UTC'."""
    return f"{certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
