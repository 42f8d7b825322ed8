"""`rotate --certificates`: one server loads its TLS files again."""

import ipaddress
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from remedis.core.errors import CommandError, Failure, FileAccessError, TransientError
from remedis.core.results import Change, Finding
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Summary, Tally
from remedis.framework.steps import Action, Actions
from remedis.server.certificate import certificates_in, end_of, path_of, served_certificate, tls_port

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

_SETTING = "tls-cert-file"
# The private key stays on its machine. One with a passphrase is left for the server to check.
_PUBLIC_KEY = 'openssl pkey -in "$1" -passin pass: -pubout -outform DER 2>/dev/null || true'


@dataclass
class Reload(Action):
    """Has the server read all its TLS files again. Open connections stay as they are."""

    idempotent: ClassVar[bool] = True

    served: "Certificate"
    expected: "Certificate | None"  # None where the file cannot be read

    def effects(self) -> Sequence[Effect]:
        """Return the change of certificate, or nothing if the server serves the one in its file already."""
        return () if self.expected == self.served else self._change_to(self.expected)

    def plan_items(self) -> Sequence[bytes]:
        return [f"certificate {self.expected.serial_number:x}".encode()] if self.expected else []

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Reload the TLS files. Raise Failure if the server refuses them, or serves a wrong or expired certificate."""
        server = context.server
        try:
            server.call("CONFIG", "SET", _SETTING, (server.setting(_SETTING) or "").encode(errors="surrogateescape"))
        except CommandError as refusal:
            if refusal.forbidden:
                raise
            raise Failure(
                "the server refuses its TLS files, and keeps the old certificate. Its log has the reason: "
                "often the key is not the certificate's, or its user may not read a file"
            ) from None
        try:
            now = served_certificate(server)
        except TransientError:
            raise
        except Failure as failure:
            raise Failure(
                f"the server has loaded its files, and now {str(failure).rstrip('.')}. If the files are wrong, put "
                f"the old ones back, and restart it or send it CONFIG SET {_SETTING} with the same path"
            ) from None
        if now != self.served:
            yield from self._change_to(now)
        if not now or self.expected not in (None, now):
            raise Failure("it does not serve the certificate in its file; a proxy in front of it may have its own")
        if now.not_valid_after_utc < datetime.now(UTC):
            raise Failure(f"the certificate that it serves ran out on {end_of(now)}; renew its file")
        yield Summary(f"serves {'the same' if now == self.served else 'a new'} certificate, valid until {end_of(now)}")

    def _change_to(self, new: "Certificate | None") -> list[Effect]:
        """Return the change and the count for loading the new certificate."""
        after = f"valid until {end_of(new)}" if new else "the one in its file"
        return [Change("certificate", f"valid until {end_of(self.served)}", after), Tally(certificates=1)]


def plan_reload(context: PlanContext) -> Actions:
    """Yield the step that reloads the TLS files. Raise Failure if their path is hidden or the certificate is unfit.

    A server without TLS gets no step. Yield a note if the files cannot be checked beforehand.
    """
    server = context.server
    shows_config = server.setting("port") is not None  # a build without TLS may lack tls-port
    if shows_config and not (server.endpoint.tls or tls_port(server)):
        yield Summary("it has no TLS")
        return
    if not (path := path_of(server, _SETTING)) or not (served := served_certificate(server)):
        raise Failure(f"it shows no {_SETTING}: it hides CONFIG, or something in front of it does the TLS")
    expected = None
    try:
        if not (context.host.file_access and context.machine.runs(server.about)):
            raise FileAccessError("ansible_connection does not lead to its machine")
        expected = _checked(context, path, served)
    except FileAccessError as error:
        yield Finding("files-not-checked", "info", path, f"is not checked before the server loads it: {error}")
    # Also where the certificate is the same, since no connection shows which CAs the server has loaded.
    yield Reload(served, expected).as_step()


def _checked(context: PlanContext, path: str, served: "Certificate") -> "Certificate":
    """Return the certificate in the file. Raise Failure if its dates, its key, its names or its CA make it unfit.

    `served` is the certificate that the server has now, which the new one is to replace.
    Where the server links to others by TLS, its tls-client-cert-file is checked too.
    """
    chain = certificates_in(context.machine, path)
    if fault := next(_faults(context, chain, served), None):
        raise Failure(f"not loaded, since the certificate in {path} {fault}")
    if _links_by_tls(context) and (as_client := path_of(context.server, "tls-client-cert-file")):
        shown = certificates_in(context.machine, as_client)  # the server loads this file too
        if fault := next(_faults_as_client(context, shown), None):
            raise Failure(f"not loaded, since the certificate in {as_client} {fault}")
    return chain[0]


def _faults(context: PlanContext, chain: Sequence["Certificate"], served: "Certificate") -> Iterator[str]:
    """Yield each reason not to load `chain[0]` in place of the certificate `served`: its dates, key, names or CA."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    server = context.server
    new = chain[0]
    yield from _faults_of_dates(new)
    if context.host.file_access and (key_file := path_of(server, "tls-key-file")):
        public_key = context.host.file_access.shell(context.session.network).run(_PUBLIC_KEY, key_file)
        if public_key not in (b"", new.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)):
            yield f"does not belong to the key in {key_file}"
    if tls := server.endpoint.tls:
        names = [name for name in tls.server_names if _holds(served, name)]
        if names and not any(_holds(new, name) for name in names):
            yield f"lacks the name {names[0]}"
        if tls.ca and not _is_signed(chain, x509.load_pem_x509_certificates(Path(tls.ca).read_bytes())):
            yield "is not signed by a CA in redis_tls_ca. Give the new CA to all clients first"
    if _links_by_tls(context):
        yield from _faults_for_peers(context, chain, served)


def _links_by_tls(context: PlanContext) -> bool:
    """Return whether the server uses TLS on its links to other servers."""
    return "yes" in (context.server.setting("tls-replication"), context.server.setting("tls-cluster"))


def _faults_of_dates(certificate: "Certificate") -> Iterator[str]:
    """Yield a reason if the certificate has run out, or is not valid yet."""
    now = datetime.now(UTC)
    if certificate.not_valid_after_utc < now:
        yield f"ran out on {end_of(certificate)}"
    if certificate.not_valid_before_utc > now:
        yield f"is not valid before {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"


def _faults_as_client(context: PlanContext, chain: Sequence["Certificate"]) -> Iterator[str]:
    """Yield each reason why the other servers would refuse the certificate in tls-client-cert-file."""
    yield from _faults_of_dates(chain[0])
    yield from _faults_for_peers(context, chain, chain[0])


def _faults_for_peers(context: PlanContext, chain: Sequence["Certificate"], served: "Certificate") -> Iterator[str]:
    """Yield each reason why the other servers would refuse the new certificate."""
    server = context.server
    ca_file = None if server.setting("tls-ca-cert-dir") else path_of(server, "tls-ca-cert-file")
    if ca_file and not _is_signed(chain, certificates_in(context.machine, ca_file)):
        yield f"is not signed by a CA in {ca_file}, so the other servers would refuse it"
    if not server.setting("tls-client-cert-file") and _fits_a_client(served) and not _fits_a_client(chain[0]):
        yield "is for servers only, and the server also shows it as a client of the other servers"


def _holds(certificate: "Certificate", name: str) -> bool:
    """Return whether a certificate is valid for this host name or IP address."""
    from cryptography import x509

    with suppress(x509.ExtensionNotFound):
        held = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        with suppress(ValueError):
            return ipaddress.ip_address(name) in held.get_values_for_type(x509.IPAddress)
        names = {each.lower() for each in held.get_values_for_type(x509.DNSName)}
        return bool(names & {name.lower(), re.sub(r"^[^.]+", "*", name.lower())})
    return any(each.value == name for each in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))


def _is_signed(chain: Sequence["Certificate"], authorities: Sequence["Certificate"]) -> bool:
    """Return whether signatures lead from the first certificate, through any of the others, to an authority."""
    first, *others = chain
    if first in authorities or any(_has_signed(authority, first) for authority in authorities):
        return True
    signer = next((other for other in others if _has_signed(other, first)), None)
    return signer is not None and _is_signed([signer, *(other for other in others if other != signer)], authorities)


def _has_signed(issuer: "Certificate", certificate: "Certificate") -> bool:
    """Return whether this issuer has signed the certificate."""
    from cryptography.exceptions import InvalidSignature

    with suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(issuer)
        return True
    return False


def _fits_a_client(certificate: "Certificate") -> bool:
    """Return whether the certificate's extended key usage, if it has one, allows client authentication."""
    from cryptography import x509

    with suppress(x509.ExtensionNotFound):
        uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        return x509.OID_CLIENT_AUTH in uses
    return True
