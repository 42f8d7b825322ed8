"""Whether a server would start from its files, and come back at the same place."""

import re
from collections.abc import Iterator

from remedis.keyspace.members import Member
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import same
from remedis.toolkit.config.loading import refused_lines
from remedis.toolkit.groups.settings import DEFAULTS, read_settings

# With another value of these, the server would not come back as the same member at the same place.
_PLACE = {"port": "6379", "tls-port": "0", "cluster-enabled": "no", "cluster-config-file": "nodes.conf"}
# In `bind`, these stand for every address.
_WILDCARDS = {"*", "0.0.0.0", "::*", "::"}


def obstacles_to_comeback(files: ConfigFiles, member: Member) -> Iterator[str]:
    """Yield a sentence for each reason why a restart from these config files would not bring the server back as it is.

    It would refuse a line and not start, or it would get another port, cluster setting or `bind` address.
    """
    yield from (f"it would not start: {fault}" for fault in refused_lines(files, member.server))
    yield from moves_at_restart(files, member)


def moves_at_restart(files: ConfigFiles, member: Member) -> Iterator[str]:
    """Yield a sentence for each port, cluster setting or `bind` address that a restart from these files would change.

    A change of `bind` counts only if it drops the address at which remedis reaches the server.
    """
    yield from _changes_at_restart(files, member)
    yield from _lost_address(files, member)


def _changes_at_restart(files: ConfigFiles, member: Member) -> Iterator[str]:
    """Yield a sentence for each port or cluster setting that would have another value after a restart."""
    settings = read_settings(member)
    for name, default in _PLACE.items():
        # A command line that cannot be read may well name it.
        value = files.at_start(name) or (default if files.arguments else None)
        if value and name in settings and not same(name, value, settings[name]):
            yield f"it has `{name} {settings[name]}`, and would come back with `{name} {value}`"


def _lost_address(files: ConfigFiles, member: Member) -> Iterator[str]:
    """Yield a complaint if the saved `bind` leaves out the address at which remedis reaches the server."""
    live, saved = read_settings(member).get("bind"), files.at_start("bind")
    if live is None or not saved:
        return
    now, then = ({word.removeprefix("-") for word in value.split()} for value in (live or DEFAULTS["bind"], saved))
    if now <= then:
        return
    found = re.search(rb" laddr=\[?([^\s\]]+)\]?:\d+ ", member.server.attempt("CLIENT", "INFO") or b"")
    address = found[1].decode(errors="replace") if found else "an address that it does not show"
    if not then & {address, *(each for each in _WILDCARDS if (":" in each) == (":" in address))}:
        yield (
            f"it is reached at {address}, and would come back with `bind {saved}`. To move it, add the new address "
            "live with `remedis harden`, and point the inventory and the clients there first"
        )
