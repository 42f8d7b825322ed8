"""A host from --url. No message here repeats the URL, since a malformed one can hide its password anywhere."""

import os
import re
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, urlsplit

from remedis.core.documents import Unsafe
from remedis.core.errors import UsageError
from remedis.inventory.host import Host, is_port
from remedis.inventory.templating import Definition, Variables
from remedis.server.endpoint import Endpoint

_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss", "unix": "unix"}
_TLS_VARIABLES = {"ssl_ca_certs": "redis_tls_ca", "ssl_certfile": "redis_tls_cert", "ssl_keyfile": "redis_tls_key"}
_LOGIN_PARAMETERS = {"username", "password"}
_MALFORMED = (
    "--url is not of the form redis://[user:password@]host[:port][/db]. Percent-encode "
    "the characters @ / ? # in a password, or give it in REDISCLI_AUTH."
)


def host_from_url(url: str) -> Host:
    """Return the host that a redis://, rediss://, valkey(s):// or unix:// URL names, or raise UsageError.

    Its name is the server's address. The URL's login and TLS files become its redis_* variables.
    """
    from redis.connection import parse_url

    scheme, separator, rest = url.partition("://")
    if (scheme := scheme.lower()) not in _SCHEMES or not separator:
        raise UsageError("--url must start with redis://, rediss:// or unix://")
    try:
        parts = urlsplit(url)
        parameters = dict(parse_qsl(parts.query, strict_parsing=True))
        _check_form(parts, parameters)
        given = parse_url(f"{_SCHEMES[scheme]}://{rest}")  # type: ignore[no-untyped-call]
    except ValueError:
        raise UsageError(_MALFORMED) from None
    lone_word = parts.username is not None and parts.password is None
    username, password = _login(given, parameters, lone_word=lone_word)
    tls_files = {name: given[name] for name in _TLS_VARIABLES if name in given}
    values: dict[str, Any] = {
        "redis_host": given.get("host", "localhost"),
        "redis_port": given.get("port", 6379),
        "redis_socket": given.get("path"),
        "redis_username": username,
        "redis_password": password,
        "redis_tls": _SCHEMES[scheme] == "rediss",
        **{_TLS_VARIABLES[name]: file for name, file in tls_files.items()},
    }
    name = Endpoint(values["redis_host"], values["redis_port"], values["redis_socket"]).address
    # The colon keeps a user name from being taken for a password.
    login = quote(username, safe="") + ":@" if username else ""
    query = "&".join(f"{parameter}={quote(file)}" for parameter, file in tls_files.items())
    defined = {key: Definition(Unsafe(v) if isinstance(v, str) else v, "--url") for key, v in values.items()}
    return Host(
        name,
        Variables(defined, {"inventory_hostname": name, "group_names": []}),
        {"url": f"{scheme}://{login}{name}" + (f"?{query}" if query else "")},
        given.get("db"),
        username_is_guess=bool(username) and lone_word and not parameters.keys() & _LOGIN_PARAMETERS,
    )


def url_without_password(host: Host) -> str:
    """Return the URL of a host from --url, with its database and without its password, so that it is safe to store."""
    url = host.selector["url"]
    if host.username_is_guess:  # it may be a password after all
        url = re.sub("(?<=://)[^/]*@", "", url)
    return url if host.db is None else f"{url}{'&' if '?' in url else '?'}db={host.db}"


def _check_form(parts: SplitResult, parameters: dict[str, str]) -> None:
    """Raise ValueError for a URL that lacks its host or socket, has a bad port, or has a part that would be ignored.

    redis-py would silently drop such a part, as it does the tail of a password with a / or a # in it.
    """
    unix = parts.scheme == "unix"
    located = parts.path and not parts.hostname if unix else parts.hostname
    db = parameters.get("db") or ("" if unix else parts.path.strip("/"))
    if not located or parts.fragment or not re.fullmatch(r"[0-9]{0,9}", db):
        raise ValueError
    if parameters.keys() - {"db", *_LOGIN_PARAMETERS, *_TLS_VARIABLES}:
        raise ValueError
    if parts.port is not None and not is_port(parts.port):
        raise ValueError


def _login(given: dict[str, Any], parameters: dict[str, str], *, lone_word: bool) -> tuple[str, str]:
    """Return the user name and the password, from redis-py's reading of a URL (`given`) and its query `parameters`.

    `lone_word` says that the login before the @ has no colon.
    As in redis-cli, that word is then the password, unless another password is given.
    """
    username, password = given.get("username", ""), given.get("password", "")
    other_password = parameters.get("password") or os.environ.get("REDISCLI_AUTH")
    if lone_word and (not other_password or other_password == username):
        username, password = "", username
    return parameters.get("username", username), parameters.get("password", password)
