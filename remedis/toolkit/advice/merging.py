"""One command in place of the same command for each of several hosts."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from remedis.core.results import Finding, Result
from remedis.core.text import CommandLine, command_line, first_few
from remedis.framework.views import Sentence

_HOST_FLAGS = ("limit", "url")


def without_hosts(remedy: str) -> str:
    """Return a remedy without the flags that choose its hosts.

    A remedy with --id keeps them, since a client's id means another connection on each server.
    """
    if not isinstance(remedy, CommandLine) or "id" in remedy.flags:
        return remedy
    return command_line(remedy.task, **{name: value for name, value in remedy.flags.items() if name not in _HOST_FLAGS})


def for_all_hosts(remedies: Sequence[str], groups: Mapping[str, Sequence[str]] | None = None) -> str:
    """Merge remedies that differ only in their hosts into one command line for all those hosts.

    If the hosts are exactly one of the inventory's `groups`, --limit names that group.
    """
    commands = [remedy for remedy in remedies if isinstance(remedy, CommandLine)]
    if len(set(commands)) < 2:
        return remedies[0]
    names, urls = (list(dict.fromkeys(str(c.flags[flag]) for c in commands if flag in c.flags)) for flag in _HOST_FLAGS)
    whole = [group for group, members in (groups or {}).items() if names and set(members) == set(names)]
    limit = min(whole, key=lambda group: (group == "all", group), default=",".join(names))
    return command_line(commands[0].task, **{**commands[0].flags, "limit": limit or None, "url": urls})


def findings_once(results: Sequence[Result], wanted: Callable[[Finding], bool]) -> Iterator[Sentence]:
    """Yield a sentence for each kind of finding that `wanted` accepts, and then one remedy for all its hosts.

    A kind is a code with a remedy. The sentence names the hosts, and has the first finding's message.
    """
    alike: dict[tuple[str, str], list[tuple[str, Finding]]] = {}
    for result in results:
        for finding in filter(wanted, result.findings):
            alike.setdefault((finding.code, without_hosts(finding.remedy)), []).append((result.host, finding))
    for found in alike.values():
        (host, first), hosts = found[0], list(dict.fromkeys(host for host, _ in found))
        subject = "" if first.subject == host else f"{first.subject}: "
        yield Sentence(
            f"{first.severity}: {first.code} on {first_few(hosts)}: {subject}{first.message}", first.severity
        )
        if first.remedy:
            yield Sentence(for_all_hosts([finding.remedy for _, finding in found]), "command")
