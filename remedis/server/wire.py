"""A socket and hiredis's parser. Nothing here ever sends a command twice."""

import socket
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import hiredis

from remedis.errors import Disrupted, Failure, Unreachable
from remedis.server.endpoint import Endpoint, Tls

Argument = bytes | str | int | float
Command = tuple[Argument, ...]

_pack_command: Any = hiredis.pack_command
_NOT_YET = object()
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes for a wrong host name and a wrong IP address


class ErrorReply(Exception):
    """An error as one reply among a pipeline's."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class NameMismatch(Failure):
    """A certificate from a trusted CA that does not hold the name that was asked for."""


def pack(commands: Iterable[Command]) -> bytes:
    return b"".join(map(_pack_command, commands))


def pack_each(prefix: Command, keys: Sequence[bytes], suffix: Command = ()) -> bytes:
    """One command for each key. A format string packs these three times faster than hiredis does."""
    head, tail = (_pack_command(part).partition(b"\n")[2] if part else b"" for part in (prefix, suffix))
    arguments = b"*%d\r\n" % (len(prefix) + 1 + len(suffix))
    layout = b"%b$%%d\r\n%%b\r\n%b" % (arguments + head.replace(b"%", b"%%"), tail.replace(b"%", b"%%"))
    return b"".join([layout % (len(key), key) for key in keys])


class Wire:
    def __init__(self, endpoint: Endpoint, timeout: float, tunnel: socket.socket | None = None) -> None:
        self.address = endpoint.address
        self.errors = 0  # counted as they are parsed, so that clean replies need no second look
        self._reader = hiredis.Reader(replyError=self._error_reply, notEnoughData=_NOT_YET)
        self._buffer = bytearray(2**16)
        try:
            self.socket = tunnel or _connect(endpoint, timeout)
            self.socket.settimeout(timeout)
            if endpoint.tls:
                self.socket = _secure(self.socket, endpoint, endpoint.tls)
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"cannot connect to {self.address}: {_cause(error)}") from None

    def send(self, packed: bytes) -> None:
        try:
            self.socket.sendall(packed)
        except OSError as error:
            raise self._lost(_cause(error)) from None

    def receive(self, count: int) -> list[Any]:
        replies: list[Any] = []
        parse = self._reader.gets
        try:
            for _ in range(count):
                while (reply := parse()) is _NOT_YET:
                    if not (size := self.socket.recv_into(self._buffer)):
                        # A server that turns us away says why, and then hangs up.
                        said = [str(reply) for reply in replies if isinstance(reply, ErrorReply)]
                        raise self._lost(said[0][:200] if said else "the server closed it")
                    self._reader.feed(self._buffer, 0, size)  # type: ignore[arg-type]
                replies.append(reply)
        except OSError as error:
            raise self._lost(_cause(error)) from None
        except hiredis.ProtocolError:
            self.close()
            raise Failure(f"{self.address} does not speak the Redis protocol; check the port") from None
        return replies

    def close(self) -> None:
        self.socket.close()

    def _error_reply(self, message: str) -> Exception:
        self.errors += 1
        return ErrorReply(message)

    def _lost(self, cause: str) -> Disrupted:
        with suppress(OSError):
            # Drop what is still unsent, or the kernel could deliver a write after we have looked again.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()
        return Disrupted(f"lost the connection to {self.address}: {cause}")


def _connect(endpoint: Endpoint, timeout: float) -> socket.socket:
    if not endpoint.socket:
        connection = socket.create_connection((endpoint.host, endpoint.port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(endpoint.socket)
    except OSError:
        connection.close()
        raise
    return connection


def _secure(connection: socket.socket, endpoint: Endpoint, tls: Tls) -> socket.socket:
    import ssl

    try:
        context = ssl.create_default_context(cafile=tls.ca)
        # Python 3.13's strict mode refuses the CAs that Redis's own script generates.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        connection.close()
        raise Failure(
            f"cannot load redis_tls_ca, redis_tls_cert or redis_tls_key: {_cause(error)}. "
            "They must be PEM files, and the key must have no passphrase."
        ) from None
    try:
        return context.wrap_socket(connection, server_hostname=next(iter(tls.server_names), endpoint.host))
    except ssl.SSLCertVerificationError as error:
        cause = f"the certificate of {endpoint.address} is not trusted: {error.verify_message.rstrip('.')}"
        if error.verify_code in _NAME_MISMATCHES:
            raise NameMismatch(f"{cause}. Set redis_tls_server_name to a name that it holds.") from None
        raise Failure(f"{cause}. Set redis_tls_ca to the CA that signed it.") from None
    except OSError as error:
        raise Unreachable(
            f"no TLS handshake with {endpoint.address}: {_cause(error)}. "
            "Check that this is its TLS port, and redis_tls_cert; for a plain port, turn redis_tls off."
        ) from None


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(getattr(error, "strerror", None) or error)
