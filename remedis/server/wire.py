"""One open connection, with its errors in the operator's terms. Nothing here sends a command twice."""

import select
import socket
import ssl
import struct
from contextlib import suppress
from typing import Any

import hiredis
import redis

from remedis.core.errors import Failure, TransientError, TurnedAway, Unreachable
from remedis.server.endpoint import Endpoint
from remedis.server.look_alikes import require_trusted
from remedis.server.protocol import ErrorReply
from remedis.server.refusals import explain
from remedis.server.transport import BulkParser, make_connection

_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes for a wrong host name and a wrong IP address


class NameMismatch(Failure):
    """A certificate from a trusted CA that does not hold the name that was asked for."""


class Wire:
    """A redis-py connection that has logged in. Once it is lost it stays closed."""

    def __init__(self, endpoint: Endpoint, timeout: float, tunnel: socket.socket | None = None) -> None:
        """Connect and log in. Raise Failure, with the cause in the operator's terms, if that fails."""
        self.look_alike: str | None = None  # its name, once the server has turned out to be one
        self.was_hung_up_on = False
        self._tls_has_objected = False
        self._endpoint = endpoint
        self.password = endpoint.password
        self._connection = make_connection(endpoint, timeout, tunnel)
        self._parser: BulkParser = self._connection._parser
        try:
            self._connection.connect()
        except ErrorReply as refusal:
            raise explain(refusal, endpoint) from None
        except hiredis.ProtocolError:
            raise self._not_redis() from None
        except (redis.RedisError, UnicodeError) as error:
            raise self._not_connected(error.__cause__ or error.__context__ or error) from None
        self.socket = self._parser.socket

    @property
    def errors(self) -> int:
        """How many error replies have been read."""
        return self._parser.errors

    @property
    def bytes_read(self) -> int:
        """The bytes of all replies that have been read, to within a kilobyte."""
        return self._parser.bytes_read

    def send(self, packed: bytes) -> None:
        """Send packed commands once, without reading replies. Raise TransientError if the connection is lost.

        If the server only imitates Redis, as Kvrocks does, raise LookAlikeError for all but a few reporting commands.
        """
        if self.look_alike:
            require_trusted(packed, self.look_alike, self._endpoint.address)
        # Not by `send_packed_command`, which would connect again, and after an error deliver what is still unsent.
        try:
            self.socket.sendall(packed)
        except OSError as error:
            raise self._lost(error) from None

    def has_replied(self) -> bool:
        """Return at once whether the socket is readable: a reply has begun to arrive, or the connection has ended."""
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        return bool(waiting.poll(0))

    def receive(self, count: int) -> list[Any]:
        """Return the next `count` replies, with errors as ErrorReply. Raise TransientError if the link is lost."""
        try:
            return self._parser.read_replies(count)
        except OSError as error:
            raise self._lost(error) from None
        except hiredis.ProtocolError:
            self.close()
            raise self._not_redis() from None

    def close(self) -> None:
        """Close the connection to the server."""
        self._connection.disconnect()

    def lost_at_once(self, cause: object) -> Unreachable:
        """Return the error for a connection that was lost before the server had answered, with `cause` as its text.

        It is TurnedAway if TLS refused us, or if the server gave a reason, which then replaces `cause`.
        """
        if self.was_hung_up_on and self._parser.last_words:
            return TurnedAway(f"{self._endpoint.address} turns new connections away: {self._parser.last_words}")
        kind = TurnedAway if self._tls_has_objected else Unreachable
        hint = "redis_tls_cert" if self._endpoint.tls else "redis_tls, if it wants TLS"
        return kind(f"{cause}. Check that the server is up, also behind a proxy such as HAProxy, and {hint}.")

    def _lost(self, error: BaseException) -> TransientError:
        """Close the connection after a socket error, drop what is still unsent, and return a TransientError.

        It also notes whether the server hung up or TLS refused us, for `lost_at_once`.
        """
        with suppress(OSError):
            # Drop what is still unsent, or the kernel could deliver a write after we have looked again.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()
        self.was_hung_up_on = isinstance(error, ConnectionError)
        self._tls_has_objected = _is_tls_objection(error)
        return TransientError(f"lost the connection to {self._endpoint.address}: {_cause(error)}")

    def _not_redis(self) -> Failure:
        """Return the error for a peer that does not speak Redis's protocol."""
        return Failure(f"{self._endpoint.address} does not speak the Redis protocol; check the port")

    def _not_connected(self, error: BaseException) -> Failure:
        """Return the error for a failed attempt to connect, by its cause: certificate, login, handshake or network."""
        address, self._tls_has_objected = self._endpoint.address, _is_tls_objection(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = f"the certificate of {address} is not trusted: {error.verify_message.rstrip('.')}"
            if error.verify_code in _NAME_MISMATCHES:
                return NameMismatch(f"{cause}. Set redis_tls_server_name to a name that it holds.")
            return Failure(f"{cause}. Set redis_tls_ca to the CA that signed it.")
        if hasattr(self._parser, "socket"):  # it was the login that failed
            return self.lost_at_once(f"lost the connection to {address}: {_cause(error)}")
        if self._endpoint.tls and getattr(self._connection, "reached", False):
            return (TurnedAway if self._tls_has_objected else Unreachable)(
                f"no TLS handshake with {address}: {_cause(error)}. "
                "Check that this is its TLS port, and redis_tls_cert; for a plain port, turn redis_tls off."
            )
        return Unreachable(f"cannot connect to {address}: {_cause(error)}")


def _is_tls_objection(error: BaseException) -> bool:
    """Return whether this is a TLS error that the peer's answer caused, such as an alert, and not a mere hang-up."""
    return isinstance(error, ssl.SSLError) and not isinstance(
        error, (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
    )


def _cause(error: BaseException) -> str:
    """Return a network error in a few words."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(getattr(error, "strerror", None) or error)
