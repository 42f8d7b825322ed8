"""redis-py's connections, with retries off, through an SSH tunnel where one is given, and with a bulk parser.

redis-py takes longer to import than `--help` takes to answer, so only `Network.open` imports this module.
"""

import re
import socket
import ssl
from itertools import islice
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from remedis.core.errors import Failure
from remedis.server.endpoint import Endpoint
from remedis.server.protocol import ErrorReply

_NOT_YET = object()
# Before Redis 7.0, the code of an error inside a script comes after this.
_SCRIPT_PREFIX = re.compile(r"\A(ERR Error running script \(call to \w+\): )?(@user_script: ?\d+: )+-(?=[A-Z]+ )")


class BulkParser:
    """Reads a pipeline's replies in one call, which is five times quicker than one call for each."""

    socket: socket.socket

    def __init__(self, socket_read_size: int) -> None:
        """Make a hiredis reader, and a receive buffer of `socket_read_size` bytes."""
        self.errors = 0  # counted as they are parsed, so that clean replies need no second look
        self.last_words = ""  # a server that turns us away sends one error, and then hangs up
        self._received = 0
        self._buffer = bytearray(socket_read_size)
        self._reader = hiredis.Reader(replyError=self._error_reply, notEnoughData=_NOT_YET)

    @property
    def bytes_read(self) -> int:
        """The bytes of all replies that have been read, to within a kilobyte."""
        return self._received - self._reader.len()

    def on_connect(self, connection: Any) -> None:
        """Keep the socket of the connection that redis-py has opened."""
        self.socket = connection._sock

    def on_disconnect(self) -> None:
        """Do nothing. redis-py calls this when the connection closes."""

    def read_response(self, **_: object) -> Any:
        """Return the next reply, or raise it if it is an error. redis-py calls this only during the login.

        The error that the server has no password becomes OK, so such a server accepts any password.
        """
        (reply,) = self.read_replies(1)
        if not isinstance(reply, ErrorReply):
            return reply
        if "without any password configured" in str(reply):
            return b"OK"
        raise reply

    def read_replies(self, count: int) -> list[Any]:
        """Wait for `count` replies, with errors among them as values. Raise ConnectionError if the server hangs up.

        If only one reply has come so far, and it is an error, its text is kept in `last_words`.
        """
        replies: list[Any] = []
        while True:
            received = iter(self._reader.gets, _NOT_YET)
            replies += islice(received, count - len(replies))
            if len(replies) == count:
                return replies
            is_lone_error = len(replies) == 1 and isinstance(replies[0], ErrorReply)
            self.last_words = str(replies[0])[:200] if is_lone_error else ""
            if not (size := self.socket.recv_into(self._buffer)):
                said = [str(reply) for reply in replies if isinstance(reply, ErrorReply)]
                raise ConnectionError(said[0][:200] if said else "the server closed it")
            self._received += size
            self._reader.feed(self._buffer, 0, size)  # type: ignore[arg-type]

    def _error_reply(self, message: str) -> Exception:
        """Add one to `errors`, and return the message as an ErrorReply. hiredis calls this for each error reply.

        Before Redis 7.0, an error inside a script has a prefix that hides its code. That prefix is removed.
        """
        self.errors += 1
        return ErrorReply(_SCRIPT_PREFIX.sub("", message))


class _TcpConnection(redis.Connection):
    """A connection over TCP, or over a tunnel's socket."""

    tunnel: socket.socket | None = None
    reached = False  # whether anything answered at the address

    def _connect(self) -> Any:
        """Return the tunnel's socket, or else a newly connected one, with the timeout set. Also set `reached`."""
        connected = self.tunnel or super()._connect()  # type: ignore[no-untyped-call]
        connected.settimeout(self.socket_timeout)
        self.reached = True
        return connected


class _TlsConnection(redis.SSLConnection, _TcpConnection):
    """A TLS connection whose certificate may hold another name than the address."""

    server_name = ""

    def _wrap_socket_with_ssl(self, sock: socket.socket) -> Any:
        """Start TLS, and return the new socket. If `server_name` is set, it replaces `host` as the name to verify."""
        self.host = self.server_name or self.host
        return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]

    def _build_ssl_context(self) -> ssl.SSLContext:
        """Return a TLS context with the client's certificate, if there is one. With a CA, it trusts only that CA.

        redis-py would trust the system's CAs beside redis_tls_ca.
        Raise Failure if the CA, the client's certificate or its key cannot be loaded.
        """
        try:
            context = ssl.create_default_context(cafile=self.ca_certs)
            # Python 3.13's strict mode refuses the CAs that Redis's own script generates.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.certfile:
                context.load_cert_chain(self.certfile, self.keyfile, password="")
        except OSError as error:
            raise Failure(
                f"cannot load redis_tls_ca, redis_tls_cert or redis_tls_key: {error.strerror or error}. "
                "They must be PEM files, and the key must have no passphrase."
            ) from None
        return context


def make_connection(endpoint: Endpoint, timeout: float, tunnel: socket.socket | None) -> Any:
    """Return a redis-py connection that is not yet open, with retries off, so that no command is sent twice.

    It uses the endpoint's Unix socket, TLS or plain TCP. `tunnel` is an open socket to use in place of a new one.
    """
    options: dict[str, Any] = {
        "username": endpoint.username,
        "password": endpoint.password or ("" if endpoint.username else None),
        "encoding_errors": "surrogateescape",
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "parser_class": BulkParser,
        # These two keep the handshake to what old servers and narrow ACLs accept.
        "protocol": 2,
        "driver_info": None,
    }
    if endpoint.socket:
        return redis.UnixDomainSocketConnection(endpoint.socket, **options)  # type: ignore[abstract, no-untyped-call]
    options |= {"host": endpoint.host, "port": endpoint.port}
    connection: _TcpConnection
    if tls := endpoint.tls:
        connection = _TlsConnection(ssl_ca_certs=tls.ca, ssl_certfile=tls.cert, ssl_keyfile=tls.key, **options)
        connection.server_name = next(iter(tls.server_names), "")
    else:
        connection = _TcpConnection(**options)  # type: ignore[no-untyped-call]
    connection.tunnel = tunnel
    return connection
