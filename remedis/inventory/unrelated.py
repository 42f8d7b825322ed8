"""Advice for a run that meets hosts without Redis. A real inventory has web and database hosts too."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from remedis.core.text import first_few
from remedis.inventory.host import Host

_OURS = re.compile(r"redis|valkey|sentinel|keydb", re.IGNORECASE)


def limit_hint(hosts: Sequence[Host], silent: Collection[str]) -> str | None:
    """Return advice to add a --limit that leaves out the hosts which seem to have no Redis, or None.

    `silent` names the hosts that did not answer.
    Only those are suspected, and only if their names, groups and variables do not suggest Redis.
    """
    answering = [host for host in hosts if host.name not in silent]
    proven = {group for host in answering for group in host.groups}
    everywhere = _shared(hosts)
    unrelated = [host for host in hosts if host.name in silent and not _looks_related(host, proven, everywhere)]
    related = [host for host in hosts if host not in unrelated]
    if not (unrelated and related):
        return None
    mixed = {group for host in unrelated for group in host.groups} | {"ungrouped"}
    sizes = Counter(group for host in related for group in host.groups)
    limit = dict.fromkeys(
        max(sorted(set(host.groups) - mixed), key=sizes.__getitem__, default=host.name) for host in related
    )
    names = first_few([host.name for host in unrelated])
    return f"{names} may have no Redis at all. To leave such hosts out, add --limit {','.join(limit)}"


def _shared(hosts: Sequence[Host]) -> set[str]:
    """Return the names of the redis_* variables that all hosts have, which therefore tell no host from another."""
    return set.intersection(*(_our_variables(host) for host in hosts))


def _our_variables(host: Host) -> set[str]:
    """Return the names of a host's variables that begin with redis_."""
    return {name for name in host.variables.defined if name.startswith("redis_")}


def _looks_related(host: Host, proven: Collection[str], everywhere: set[str]) -> bool:
    """Return whether a host seems to run Redis: by its names, its own redis_* variables, or its groups.

    `proven` are the groups in which some host answered. `everywhere` are the variables that all hosts have.
    """
    if _OURS.search(" ".join([host.name, *host.groups])) or _our_variables(host) - everywhere:
        return True
    return all(group in proven for group in host.groups)
