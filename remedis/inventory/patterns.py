"""Ansible's host patterns, except that a term which matches nothing is an error."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from remedis.core.documents import read_text
from remedis.core.errors import UsageError
from remedis.core.text import did_you_mean

_TERM = re.compile(r"(?:[^\s:\[\]]|\[[^\]]*\])+")
_REGEX_END = re.compile(r"(?<!\(\?):(?![^\[]*\])")  # a colon, but not that of (?: or [:]
_SUBSCRIPT = re.compile(r"(.+)\[(?:(-?[0-9]{1,9})|([0-9]{1,9})[:-]([0-9]{0,9}))\]")


def select(pattern: str, hosts: Collection[str], groups: Mapping[str, list[str]]) -> list[str]:
    """Return the hosts that match an Ansible pattern, in the inventory's order.

    Plain terms add hosts first. Then each &term narrows them, and each !term removes some.
    Raise UsageError for a malformed pattern, or a term that matches no host or group.
    """
    terms = _terms(pattern, hosts)
    if not terms or _TERM.sub("", pattern).count("[") or any(not term.lstrip("!&") for term in terms):
        raise UsageError(f"{pattern!r} is not a host pattern")
    unions = [term for term in terms if term[0] not in "&!"]
    # Otherwise "$GROUP:!a" with an empty variable would mean every host but a.
    if not unions and pattern.lstrip().startswith((":", ",")):
        raise UsageError(f"{pattern!r} begins with an empty term; is a variable empty?")
    # As in Ansible, a name that is both a host and a group means the host, except after & or !.
    chosen = {host for term in unions for host in ([term] if term in hosts else _match(term, hosts, groups))}
    chosen = chosen if unions else set(hosts)
    for term in terms:
        if term[0] == "&":
            chosen &= set(_match(term[1:], hosts, groups))
        elif term[0] == "!":
            chosen -= set(_match(term[1:], hosts, groups))
    return [host for host in hosts if host in chosen]


def _terms(pattern: str, hosts: Collection[str]) -> list[str]:
    """Split a pattern into its terms. Replace @FILE by the names in that file, and raise UsageError if it has none."""
    terms = []
    for part in (part.strip() for part in pattern.split(",")):
        if part.lstrip("!&") in hosts:
            terms.append(part)
        elif part.lstrip("!&").startswith("~"):
            regex, *rest = _REGEX_END.split(part, maxsplit=1)
            terms += [regex, *_terms("".join(rest), hosts)]
        elif part.startswith("@"):
            lines = read_text(Path(part[1:])).splitlines()
            # Without a name, `@FILE,!a` would mean every host but a.
            if not (names := [name for line in lines for name in line.partition("#")[0].split()]):
                raise UsageError(f"{part[1:]} names no hosts")
            terms += names
        else:
            terms += _TERM.findall(part)
    return terms


def _match(term: str, hosts: Collection[str], groups: Mapping[str, list[str]]) -> list[str]:
    """Return the hosts for one term: a name, glob, ~regex or subscript. Raise UsageError if nothing matches it."""
    if term in groups or term in hosts:
        return groups.get(term, [term])
    if not term.startswith("~") and (subscript := _SUBSCRIPT.fullmatch(term)):
        found = _match(subscript[1], hosts, groups)
        _, position, first, last = subscript.groups()
        if not position:
            found = found[int(first) : int(last) + 1 if last else None]
        elif -len(found) <= int(position) < len(found):
            found = [found[int(position)]]
        else:
            found = []
        if not found:
            raise UsageError(f"{term} is past the end of {subscript[1]}")
        return found
    try:
        matches = re.compile(term[1:] if term.startswith("~") else fnmatch.translate(term)).match
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{term} is not a regular expression: {error}") from None
    matched_groups = [name for name in groups if matches(name)]
    found = [host for name in matched_groups for host in groups[name]] + [*filter(matches, hosts)]
    if not found and not matched_groups:
        raise UsageError(f"no host or group matches {term}.{did_you_mean(term, [*groups, *hosts])}")
    return list(dict.fromkeys(found))
