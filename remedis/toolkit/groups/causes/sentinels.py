"""Causes in what the Sentinels believe."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from remedis.core.errors import FileAccessError
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext
from remedis.inventory.host import is_port
from remedis.keyspace.members import Member, address_in
from remedis.toolkit.groups.causes.cause import Cause
from remedis.toolkit.groups.causes.roles import doubtful_successor, hidden_server
from remedis.toolkit.groups.persistence import config_files, saved_sentinel_lines
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Entry, Sentinel, is_down
from remedis.toolkit.groups.writes import disk_refusal

_NEWS = 5.0  # seconds; Sentinels greet each other every two
_NEXT_PING = 1.5  # seconds
_REFUSED_FOR = 2500  # milliseconds of errors in reply to PING, which Sentinel sends each second
# Sentinel promotes a replica by one transaction of these, which fails as a whole if one is unknown.
_FAILOVER_COMMANDS = ("slaveof", "config", "client", "multi", "exec")


@dataclass
class Blindness:
    """Why Sentinels cannot act, by each Sentinel's name."""

    refused: dict[str, list[str]] = field(default_factory=dict)  # the servers that refuse its login
    unheard: dict[str, list[str]] = field(default_factory=dict)  # those from which it gets no reply at all
    renamed: dict[str, list[str]] = field(default_factory=dict)  # the commands whose new names it lacks


def sentinel_blind(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield one `sentinel-blind` cause if Sentinels could not fail over, with each one's reasons in `details`.

    They cannot log in to a server, cannot reach the primary or each other, or lack a renamed command's new name.
    """
    found, renames = Blindness(), renamed_commands(group, context)
    for sentinel in group.live_sentinels:
        known = group.known_to(sentinel)
        for name, entry in ((member.name, known[member.name]) for member in group.live if member.name in known):
            if (is_refused(entry) or is_down(entry)) and disk_refusal(group.members[name].server):
                continue
            if is_refused(entry):
                found.refused.setdefault(sentinel.name, []).append(name)
            elif is_down(entry) and entry is sentinel.primary and group.members[name].is_primary:
                found.unheard.setdefault(sentinel.name, []).append(name)
        if lacking := _renames_lacking(sentinel, renames, context):
            found.renamed[sentinel.name] = lacking
    sayings = [
        (found.refused, "{} cannot log in to {}, and so cannot tell whether that is up"),
        (found.unheard, "{} cannot reach {}, which answers us. Check the network, and the address that Sentinel has"),
        (found.renamed, "{} cannot promote a replica, since the servers have renamed {}"),
    ]
    said = [
        words.format(first_few(list(some)), first_few(next(iter(some.values())))) for some, words in sayings if some
    ]
    if said:
        host = next(iter(found.refused or found.renamed or found.unheard))
        task = "repair" if found.refused or found.renamed else None
        yield Cause(
            "sentinel-blind", host, "; ".join(said), task=task, details=found, may_pass=_NEXT_PING if task else _NEWS
        )
    elif evidence := _out_of_touch(group):
        yield Cause("sentinel-blind", group.live_sentinels[0].name, evidence, task=None, details=found, may_pass=_NEWS)


def _out_of_touch(group: Group) -> str | None:
    """Return a message if enough Sentinels answer us, and yet none reaches enough of the others for a failover."""
    live, needed = group.live_sentinels, group.sentinels_needed
    # They find each other through the primary, so they must first have found that.
    if len(live) < needed or set(map(group.believed_primary, live)) != {each.name for each in group.primaries}:
        return None
    if max(1 + sum(not _is_long_down(entry) for entry in sentinel.others) for sentinel in live) >= needed:
        return None
    return (
        f"{len(live)} Sentinels answer, but none is in touch with enough of the others for the {needed} votes of a "
        "failover. Each needs a `sentinel myid` of its own, a password that the others take, an address that they "
        "reach, and the right to the servers' channel __sentinel__:hello"
    )


def _is_long_down(entry: Entry) -> bool:
    """Return whether the Sentinel in this entry is flagged as down, and has given no valid reply for 2.5 seconds."""
    return is_down(entry) and int(entry["last-ok-ping-reply"]) > _REFUSED_FOR


def stale_sentinels(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield one `stale-sentinels` cause if Sentinels name the wrong primary, or still count Sentinels that are gone.

    Yield none unless the group has exactly one primary, and no failover is under way.
    """
    if len(group.primaries) != 1 or hidden_server(group) or group.is_failing_over:
        return
    primary, live, needed = group.primaries[0].name, len(group.live_sentinels), group.sentinels_needed
    retired = {each.name: addresses for each in group.live_sentinels if (addresses := retired_in(each, group, context))}
    mistaken = [each for each in group.live_sentinels if group.believed_primary(each) != primary]
    said = [f"{each.name} names {group.believed_primary(each)}, but the primary is {primary}" for each in mistaken]
    if retired:
        addresses = max(retired.values(), key=len)
        said.append(
            f"still counts {count(len(addresses), 'Sentinel')} that the inventory does not have and that are down "
            f"({first_few(addresses)}). So a failover needs {needed} votes, and {live} Sentinels answer"
        )
    if said:
        if doubt := doubtful_successor(group, group.primaries[0]):
            said.append(doubt)
        needs_choice = doubt or (mistaken and not group.is_watched(primary))
        yield Cause(
            "stale-sentinels",
            mistaken[0].name if mistaken else next(iter(retired)),
            "; ".join(said),
            ["no-quorum", "sentinel-down"] if retired else [],
            flags={"to": primary, "check": True} if needs_choice else {},
            severity="critical" if mistaken or live < needed else "warning",
            may_pass=_NEWS if mistaken else 0,
        )


def is_refused(entry: Entry) -> bool:
    """Return whether the server in a Sentinel's entry has answered its PINGs only with errors for over 2.5 seconds."""
    return int(entry["last-ok-ping-reply"]) - int(entry["last-ping-reply"]) > _REFUSED_FOR


def retired_in(sentinel: Sentinel, group: Group, context: PlanContext) -> list[str]:
    """Return the addresses of the Sentinels that are gone for good, and that `sentinel` still counts.

    Only an inventory that has all the live ones, and enough for the quorum, shows that another is gone for good.
    """
    live = group.live_sentinels
    if not all(each.host.listed for each in live) or len(live) < int(sentinel.primary["quorum"]):
        return []
    retired = []
    for entry in sentinel.others:
        host, port = address_in(entry)
        is_listed = is_port(port) and context.fleet.locate_sentinel(sentinel.host, host, port).listed
        if is_down(entry) and entry["runid"].decode() not in (each.id for each in live) and not is_listed:
            retired.append(f"{host}:{port}")
    return retired


def renamed_commands(group: Group, context: PlanContext) -> dict[str, set[str]]:
    """Return, for each renamed command that a Sentinel failover needs, the new names in the servers' config files."""
    names: dict[str, set[str]] = {}
    for member in group.live if group.sentinels else ():
        for command, name in _renames_of(member, context).items():
            names.setdefault(command, set()).add(name)
    return names


def _renames_of(member: Member, context: PlanContext) -> dict[str, str]:
    """Return the new names that a server's files give to the commands of a failover. Unreadable files give none."""
    with suppress(FileAccessError):
        if member.host.file_access and not all(map(member.server.offers, _FAILOVER_COMMANDS)):
            files = config_files(context, member)
            lines = [
                line.arguments
                for each in (files.as_first_read, files.command_line)
                for line in each.all("rename-command")
            ]
            return {old.upper(): new for old, new in lines if old.lower() in _FAILOVER_COMMANDS}
    return {}


def _renames_lacking(sentinel: Sentinel, renames: dict[str, set[str]], context: PlanContext) -> list[str]:
    """Return the commands in `renames` whose new name a Sentinel lacks. Return none if its file cannot be read."""
    if renames and (lines := saved_sentinel_lines(context, sentinel)) is not None:
        used = {words[2].upper(): words[3] for words in lines if words[:2] == ["rename-command", sentinel.service]}
        return [name for name, new in renames.items() if name not in used or new - {"", used[name]}]
    return []
