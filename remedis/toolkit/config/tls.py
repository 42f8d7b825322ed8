"""A server's TLS files as they are on disk, and why it should not load them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from remedis.framework.context import PlanContext
from remedis.server.certificate import certificates_in, end_of
from remedis.server.connection import ReadOnlyServer
from remedis.server.machine import ReadOnlyMachine
from remedis.server.trust import holds, is_signed, leads_to_a_root
from remedis.toolkit.config.files import ConfigFiles

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

# Returns a setting's value, or None.
Setting = Callable[[str], str | None]


@dataclass(frozen=True)
class Shown:
    """A certificate that a server shows to the other end of a connection."""

    path: str
    key_file: str
    chain: Sequence["Certificate"]  # itself first, and then those that the server can send along

    def __str__(self) -> str:
        """Return "the certificate in PATH", for use in a message."""
        return f"the certificate in {self.path}"

    @property
    def certificate(self) -> "Certificate":
        """The server's own certificate, which is the first of the chain."""
        return self.chain[0]


@dataclass(frozen=True)
class TlsFiles:
    """The certificates and CAs that a server would have if it loaded its files now."""

    as_server: Shown
    as_client: Shown  # `as_server` itself, unless it has a tls-client-cert-file
    ca_file: str
    authorities: Sequence["Certificate"] | None  # None where they are not known, as with a tls-ca-cert-dir
    links_by_tls: bool  # to other servers
    auth_clients: str  # yes, no or optional
    has_tls_bus: bool  # the cluster bus always demands a client certificate

    @classmethod
    def read(cls, machine: ReadOnlyMachine, setting: Setting) -> "TlsFiles":
        """Read the files that the settings name. Raise FileAccessError if one is unreadable, or Failure if damaged."""

        def path(name: str) -> str:
            """Return the path in the setting `name`, with a relative one joined to `dir`, or '' if it is not set."""
            value = setting(name)
            return str(PurePosixPath(setting("dir") or "", value)) if value else ""

        def shown(kind: str) -> Shown:
            """Read the certificate in the setting KIND-cert-file, and return it with the CAs and its key's path.

            `kind` is "tls" or "tls-client".
            """
            file = path(f"{kind}-cert-file")
            # OpenSSL completes a chain from the CA file.
            return Shown(file, path(f"{kind}-key-file"), [*certificates_in(machine, file), *authorities])

        ca_file = path("tls-ca-cert-file")
        authorities = certificates_in(machine, ca_file) if ca_file else []
        as_server = shown("tls")
        return cls(
            as_server,
            shown("tls-client") if setting("tls-client-cert-file") else as_server,
            ca_file,
            authorities if ca_file and not setting("tls-ca-cert-dir") else None,
            links_by_tls=_links_by_tls(setting),
            auth_clients=setting("tls-auth-clients") or "yes",
            has_tls_bus=setting("tls-cluster") == "yes",
        )

    @property
    def shown(self) -> list[Shown]:
        """The certificate that the server shows to clients, and then its own client certificate if it has one."""
        return [self.as_server] if self.as_client is self.as_server else [self.as_server, self.as_client]

    def trusts(self, chain: Sequence["Certificate"]) -> bool:
        """Return whether this chain leads to a valid root among its CAs. It is True if its CAs are not known."""
        return self.authorities is None or leads_to_a_root(chain, self.authorities)


def settings_at_start(files: ConfigFiles, server: ReadOnlyServer) -> Setting:
    """Return a function that gives a setting as the server would have it after a restart."""

    def setting(name: str) -> str | None:
        """Return a setting's value by the command line and the files, or None if they do not name it.

        The live value stands in for a relative or missing `dir`, and where the command line cannot be read.
        """
        value = files.at_start(name)
        if name == "dir":
            return value if value and value.startswith("/") else server.setting(name)
        # A command line that cannot be read may well name it.
        return server.setting(name) if value is None and files.arguments is None else value

    return setting


def uses_tls(setting: Setting) -> bool:
    """Return whether a server with these settings loads a certificate."""
    return bool(setting("tls-cert-file")) and (setting("tls-port") not in (None, "0") or _links_by_tls(setting))


def _links_by_tls(setting: Setting) -> bool:
    """Return whether a server with these settings uses TLS on its links to other servers."""
    return "yes" in (setting("tls-replication"), setting("tls-cluster"))


def faults_of(context: PlanContext, files: TlsFiles, served: "Certificate | None") -> Iterator[str]:
    """Yield each reason why the context's server should not load these TLS files.

    A certificate may be expired, not valid yet, or not match its key. Or remedis could no longer connect, for a lost
    name or an untrusted CA. `served` is the certificate that the server has now, if that is known.
    """
    for shown in files.shown:
        if shown is files.as_server or files.links_by_tls:
            yield from _faults_of_dates(shown)
        yield from _faults_of_key(context.machine, shown)
    if not (tls := context.host.endpoint.tls):
        return
    names = [name for name in tls.server_names if served and holds(served, name)]
    if names and not any(holds(files.as_server.certificate, name) for name in names):
        yield f"{files.as_server} lacks the name {names[0]}"
    if tls.ca and not is_signed(files.as_server.chain, _own_certificates(tls.ca)):
        yield f"{files.as_server} is not signed by a CA in redis_tls_ca. Give the new CA to all clients first"
    if tls.cert and files.auth_clients != "no":
        sent_along = _own_certificates(tls.ca) if tls.ca else []
        if not files.trusts([*_own_certificates(tls.cert), *sent_along]):
            yield (
                f"no CA in {files.ca_file} has signed redis_tls_cert, so the server would refuse remedis and such "
                "clients. Keep their CA in that file until all have new certificates"
            )


def _faults_of_dates(shown: Shown) -> Iterator[str]:
    """Yield a reason if the certificate has run out, or is not valid yet."""
    now = datetime.now(UTC)
    if shown.certificate.not_valid_after_utc < now:
        yield f"{shown} ran out on {end_of(shown.certificate)}"
    if shown.certificate.not_valid_before_utc > now:
        yield f"{shown} is not valid before {shown.certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"


def _faults_of_key(machine: ReadOnlyMachine, shown: Shown) -> Iterator[str]:
    """Yield a reason if the key file is seen to hold no key, or another certificate's."""
    from cryptography.hazmat.primitives.serialization import load_der_public_key

    public_key = machine.public_key_of(shown.key_file)
    if public_key == b"":
        yield f"{shown.key_file} holds no private key, or a damaged one"
    elif public_key and load_der_public_key(public_key) != shown.certificate.public_key():
        yield f"{shown} does not belong to the key in {shown.key_file}"


def _own_certificates(path: str) -> "list[Certificate]":
    """Return the certificates in a PEM file of the machine that remedis runs on."""
    from cryptography import x509

    return x509.load_pem_x509_certificates(Path(path).read_bytes())
