"""`rotate --certificates`: one server loads its TLS files again."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING, ClassVar

from remedis.core.errors import CommandError, Failure, FileAccessError
from remedis.core.results import Change, Finding
from remedis.core.text import first_few
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Summary, Tally
from remedis.framework.steps import Action, Actions
from remedis.server.certificate import end_of, path_of, served_certificate, tls_port
from remedis.server.session import Session
from remedis.server.trust import fits_a_client, holds, names_in
from remedis.toolkit.config.tls import TlsFiles, faults_of
from remedis.toolkit.groups.tls_links import check_links

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

_SETTING = "tls-cert-file"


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
        """Return one item with the serial number of the certificate in the file, or none if that cannot be read."""
        return [f"certificate {self.expected.serial_number:x}".encode()] if self.expected else []

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Reload the TLS files. Raise Failure if the server refuses them, or serves a wrong or expired certificate.

        It sets tls-cert-file to its present value, and then connects anew. It yields any change, and a summary.
        """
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
            # Under TLS 1.3, a client learns only at its first request that its own certificate is refused.
            with closing(Session(context.session.network)) as fresh:
                fresh.connect(server.endpoint).info("server")
        except Failure as failure:  # a transient one too, since that refusal looks like a lost connection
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
        """Return the change from the served certificate to `new`, by expiry dates, and a count of one certificate.

        `new` is None if its file cannot be read.
        """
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
        expected = yield from _checked(context, served)
        yield from _warnings(path, served, expected)
    except FileAccessError as error:
        yield Finding("files-not-checked", "info", path, f"is not checked before the server loads it: {error}")
    # Also where the certificate is the same, since no connection shows which CAs the server has loaded.
    yield Reload(served, expected).as_step()


def _checked(context: PlanContext, served: "Certificate") -> Generator[Finding, None, "Certificate"]:
    """Return the certificate in the file. Raise Failure if the server's TLS files are unfit.

    `served` is the certificate that the server has now, which the new one is to replace.
    Yield a warning if the files of others in its group cannot be read.
    Unfit files have a wrong date or key, or would break the links of remedis or of other servers.
    """
    files = TlsFiles.read(context.machine, context.server.setting)
    if fault := next(chain(faults_of(context, files, served), _faults_by_own_settings(files, served)), None):
        raise Failure(f"not loaded, since {fault}")
    links = check_links(context, context.server, files)
    if links.faults:
        raise Failure(f"not loaded, since {links.faults[0]}")
    yield from links.warnings(context.host.name)
    return files.as_server.certificate


def _faults_by_own_settings(files: TlsFiles, served: "Certificate") -> Iterator[str]:
    """Yield each reason why the other servers would refuse this one's new certificates on their TLS links.

    Their files may be out of reach, so they are taken to have this server's CAs. `served` is the certificate in use.
    """
    if not files.links_by_tls:
        return
    for shown in files.shown:
        if not files.trusts(shown.chain):
            yield f"{shown} is not signed by a CA in {files.ca_file}, so the other servers would refuse it"
    if files.as_client is files.as_server and fits_a_client(served) and not fits_a_client(files.as_client.certificate):
        yield f"{files.as_client} is for servers only, and the server also shows it as a client of the other servers"


def _warnings(path: str, served: "Certificate", new: "Certificate") -> Iterator[Finding]:
    """Yield a warning if the `new` certificate lacks a name of the `served` one, and one if it has another issuer.

    Either may shut out clients, whose settings remedis cannot see. `path` is the certificate's file.
    """
    if dropped := first_few([name for name in names_in(served) if not holds(new, name)]):
        message = f"lacks {dropped}, which the certificate in use holds. A client that connects by that will refuse it"
        yield Finding("names-dropped", "warning", path, message)
    if new.issuer != served.issuer:
        message = (
            f"has another issuer, {new.issuer.rfc4514_string()}. Every client and Sentinel must trust it already. "
            "A Sentinel reads its CA file only when it starts"
        )
        yield Finding("new-issuer", "warning", path, message)
