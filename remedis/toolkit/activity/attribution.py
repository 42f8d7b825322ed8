"""Whose time it is. The server measures the time of each command, and a sample shares that out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from remedis.core.text import parse_name, printable, show
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.activity.counters import CommandStats
from remedis.toolkit.activity.key_positions import first_key_positions
from remedis.toolkit.activity.profile import Profile
from remedis.toolkit.activity.sampling import has_key
from remedis.toolkit.activity.slowlog import outside_scripts
from remedis.toolkit.keys.families import Families

NO_KEY, NOT_SEEN, REPLICATION = "(no key)", "(not seen)", "(replicas, Sentinels)"
_READS_ALL = {"hgetall", "hkeys", "hvals", "smembers", "sunion", "sdiff", "sort", "sort_ro", "dump"}
_MOST_SIZED = 32  # keys
_BUSY = 0.15  # from this load on, a command often follows another at once, and so a gap tells its time
_GAP_NOISE = 50e-6  # seconds of a gap that are not the command's
_LEAST_COST = 2e-6  # seconds for any command
_FEWEST_GAPS = 3  # that tell anything
_HOT_KEYS_COVER = 0.5  # of the time, for their times to be used


class Source(NamedTuple):
    """One command, on one family of keys, from one client."""

    command: str
    script: str
    family: str
    client: str  # its name, or else its machine
    machine: str

    @property
    def label(self) -> str:
        """The command's name in capitals, with the script's if it runs one."""
        return f"{self.command.replace('|', ' ').upper()} {self.script}".rstrip()

    @property
    def description(self) -> str:
        """The source in words: as much as is known of "SMEMBERS on followers:* from feed-builder"."""
        family = "" if self.family in (NO_KEY, NOT_SEEN) else f" on {self.family}"
        return self.label + family + ("" if self.client == NOT_SEEN else f" from {self.client}")


class Usage(NamedTuple):
    """What one source takes of a server, in each second."""

    source: Source
    calls: float
    seconds: float


@dataclass
class _Seen:
    """The sampled commands of one source."""

    key: bytes | None = None
    db: int = 0
    calls: int = 0
    gaps: list[float] = field(default_factory=list)


class Attribution:
    """Shares a profile's time out among commands, families and clients."""

    def __init__(self, server: ReadOnlyServer, profile: Profile) -> None:
        """Work out who uses the server's time, from a profile. This may send COMMAND INFO and MEMORY USAGE.

        `usages` gets each source's calls and time, `keys` each key's sampled commands,
        and `connections` each client's addresses.
        """
        self._server = server
        self._profile = profile
        self._listed = {client.address.encode(): client for client in profile.clients}
        self._families = Families()
        self.keys: Counter[bytes] = Counter()  # how many sampled commands each key had
        self.connections: dict[str, set[bytes]] = defaultdict(set)  # the addresses of each client
        self._seen = self._group_sample()
        self.usages = [usage for name, stats in profile.commands.items() for usage in self._share_out(name, stats)]

    def short_lived_connections(self) -> dict[str, int]:
        """Return, for each client, how many of its sampled connections were closed by the end."""
        return {client: len(addresses - self._listed.keys()) for client, addresses in self.connections.items()}

    def family_of(self, key: bytes | None) -> str:
        """Return the name of a key's family as text, or a placeholder for a command without a key."""
        return NO_KEY if key is None else show(self._families.name_of(key))

    def _group_sample(self) -> dict[Source, _Seen]:
        """Return the sampled commands by source, without those of remedis. Fill `keys` and `connections` too.

        The sampled keys and the hot keys are also grouped into families, which `family_of` uses afterwards.
        """
        profile = self._profile
        positions = first_key_positions(self._server, (command.name for command in profile.sample.commands))
        words = {command.word for command in profile.sample.commands if has_key(command, positions)}
        keys = {word: parse_name(word.decode("ascii", "replace")) for word in words}
        names = [*keys.values(), *profile.hot_keys]
        self._families.add(names, [1] * len(names), [])
        self._families.largest()  # which settles how general the patterns are
        families = dict(zip(names, map(show, self._families.names_of(names)), strict=True)) if names else {}
        seen: dict[Source, _Seen] = defaultdict(_Seen)
        callers = {address: self._caller(address) for address in {each.address for each in profile.sample.commands}}
        for command in profile.sample.commands:
            if not (caller := callers[command.address]):
                continue
            key = keys[command.word] if has_key(command, positions) else None
            group = seen[
                Source(command.name.decode(), command.script, NO_KEY if key is None else families[key], *caller)
            ]
            group.key = key
            group.db = command.db
            group.calls += 1
            group.gaps.append(command.gap)
            self.connections[caller[0]].add(command.address)
            if key is not None:
                self.keys[key] += 1
        return seen

    def _caller(self, address: bytes, name: str = "") -> tuple[str, str] | None:
        """Return (label, machine) for the client at this address, or None for remedis itself.

        The label is `name`, or the name in CLIENT LIST or the sample, or else the machine.
        Replicas, primaries and Sentinels share one label.
        """
        listed = self._listed.get(address)
        name = name or (
            listed.name if listed else self._profile.sample.names.get(address, b"").decode(errors="replace")
        )
        machine = printable(address.decode(errors="replace").rpartition(":")[0])
        if name.partition(":")[0] == "remedis":
            return None
        if listed and listed.is_part_of_the_fleet:
            return REPLICATION, machine
        return printable(name[:60]) or machine, machine

    def _share_out(self, name: str, stats: CommandStats) -> Iterator[Usage]:
        """Yield each source's share of the calls and the time of the command `name`, per second.

        A call in the slowlog counts for its own source. The other calls are split according to the sample, or
        by the clients' last commands if it has none. Their time is weighted by each source's cost.
        The clients that it finds in the slowlog or in CLIENT LIST are added to `connections`.
        """
        calls = stats.calls
        seconds = stats.seconds
        period = self._profile.seconds
        sampled = {source: seen for source, seen in self._seen.items() if source.command == name.partition("|")[0]}
        # The slowlog has measured its entries, and a sample is likely to miss those that are rare.
        for entry in outside_scripts(self._profile.slow):
            caller = self._caller(entry.client.encode(), entry.client_name)
            if caller and calls > 0 and entry.command.lower().replace(" ", "|") == name:
                source = Source(name, self._script_of(name, entry.arguments), self.family_of(entry.key), *caller)
                yield Usage(source, 1 / period, min(entry.seconds, seconds) / period)
                self.connections[source.client].add(entry.client.encode())
                calls = calls - 1
                seconds = max(0.0, seconds - entry.seconds)
        if calls <= 0:
            return
        sampled = sampled or self._by_last_command(name)
        weights = {source: cost * sampled[source].calls for source, cost in self._costs(name, sampled).items()}
        all_calls, all_weights = sum(seen.calls for seen in sampled.values()), sum(weights.values())
        for source, seen in sampled.items():
            share = weights[source] / all_weights
            yield Usage(
                source._replace(command=name), calls * seen.calls / all_calls / period, seconds * share / period
            )

    def _script_of(self, command: str, arguments: Sequence[bytes]) -> str:
        """Return the SHA or the function's name of a script in the slowlog, or '' if it is no script or not known.

        The slowlog cuts a script's text short, so it is looked for among those that the sample has.
        """
        if not arguments or not command.startswith(("eval", "fcall")):
            return ""
        if command.startswith(("evalsha", "fcall")):
            return printable(arguments[0][:64].decode(errors="replace"))
        start = arguments[0][:128]
        bodies = self._profile.sample.bodies.items()
        return next((sha for body, sha in bodies if parse_name(body.decode("ascii", "replace")).startswith(start)), "")

    def _by_last_command(self, name: str) -> dict[Source, _Seen]:
        """Return the active clients whose last command was this one, as sources with one call for each connection.

        This stands in for a sample. If there is no such client, return one "(not seen)" source.
        Their addresses are added to `connections`.
        """
        found: dict[Source, _Seen] = defaultdict(_Seen)
        for client in self._profile.clients:
            is_active = client.command == name and client.idle <= self._profile.seconds + 1
            if is_active and (caller := self._caller(client.address.encode())):
                found[Source(name, "", NOT_SEEN, *caller)].calls += 1
                self.connections[caller[0]].add(client.address.encode())
        return found or {Source(name, "", NOT_SEEN, NOT_SEEN, ""): _Seen(calls=1)}

    def _costs(self, name: str, sampled: dict[Source, _Seen]) -> dict[Source, float]:
        """Return the relative cost of one call of the command `name`, for each source that sends it.

        One command may be light for one source and heavy for another. The cost comes from HOTKEYS, the keys' sizes,
        or on a busy server the gaps between sampled commands. Without any of these, all cost the same.
        """
        if len(sampled) > 1 and self._profile.hot_keys.total() >= _HOT_KEYS_COVER and self._differ_by_family(sampled):
            return self._costs_by_hot_keys(sampled)
        if len(sampled) > 1 and name in _READS_ALL and (sizes := self._sizes(sampled)):
            return sizes
        if self._profile.load < _BUSY:
            return dict.fromkeys(sampled, 1.0)
        return {source: _LEAST_COST + _time_by_gaps(seen.gaps) for source, seen in sampled.items()}

    def _differ_by_family(self, sampled: Iterable[Source]) -> bool:
        """Return whether every sampled source has a key, and a family that no other source uses.

        HOTKEYS times a key and not a command, so it tells sources apart only by their families.
        """
        families = [source.family for source in sampled]
        return len(set(families)) == len(families) and NO_KEY not in families

    def _costs_by_hot_keys(self, sampled: dict[Source, _Seen]) -> dict[Source, float]:
        """Return what one call of each source costs, from its family's share of the time in HOTKEYS.

        The costs are relative. Families that HOTKEYS does not list share the remaining time, by their calls.
        """
        shares: dict[str, float] = defaultdict(float)
        for key, share in self._profile.hot_keys.items():
            shares[self.family_of(key)] += share
        calls: Counter[str] = Counter()
        for source, seen in self._seen.items():
            calls[source.family] += seen.calls
        cold_calls = sum(number for family, number in calls.items() if family not in shares)
        cold = max(1e-3, 1 - sum(shares.values())) / max(1, cold_calls)
        return {
            source: shares[source.family] / calls[source.family] if shares.get(source.family) else cold
            for source in sampled
        }

    def _sizes(self, sampled: dict[Source, _Seen]) -> dict[Source, float]:
        """Return the MEMORY USAGE of one sampled key for each source, or an empty map if no key could be sized.

        A command that reads a whole key takes time by the key's size. A source without a size gets the smallest.
        """
        examples = sorted(sampled.items(), key=lambda item: -item[1].calls)[:_MOST_SIZED]
        sizes: dict[Source, float] = {}
        for db in {seen.db for _, seen in examples}:
            here = {source: seen.key for source, seen in examples if seen.db == db and seen.key is not None}
            server = self._server if db == self._server.db else self._server.another_connection(db)
            replies = server.each(("MEMORY", "USAGE"), list(here.values()), allow=("ERR", "NOPERM", "MOVED", "ASK"))
            sizes |= {source: size for source, size in zip(here, replies, strict=True) if isinstance(size, int)}
            if server is not self._server:
                server.close()
        return {source: sizes.get(source, min(sizes.values())) for source in sampled} if sizes else {}


def heaviest(usages: Sequence[Usage]) -> Usage | None:
    """Return the usage of the source that takes the most time, summed over its machines, or None if none takes any.

    A source is one client's use of one command on one family of keys.
    """
    totals: dict[Source, Usage] = {}
    for usage in usages:
        source = usage.source._replace(machine="")
        _, calls, seconds = totals.get(source, (source, 0.0, 0.0))
        totals[source] = Usage(source, calls + usage.calls, seconds + usage.seconds)
    return max(
        (usage for usage in totals.values() if usage.seconds and usage.calls),
        key=lambda usage: usage.seconds,
        default=None,
    )


def _time_by_gaps(gaps: Sequence[float]) -> float:
    """Estimate a command's seconds from the gaps between it and the command before, or return 0 with too few gaps.

    It uses the 10th percentile, since short gaps hold no idle time. A quick command's time is lost in the noise.
    """
    known = sorted(gap for gap in gaps if gap != float("inf"))
    return max(0.0, known[len(known) // 10] - _GAP_NOISE) if len(known) >= _FEWEST_GAPS else 0.0
