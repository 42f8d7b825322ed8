"""The `clients` task."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import UsageError
from remedis.core.globs import compile_globs
from remedis.core.options import Glob, Period, Positive, Repeated, Size
from remedis.core.results import Change, ColumnKind, Table, Value
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Effect, Event, Progress, Step, Tally
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.views import Layout
from remedis.inventory.host import Host
from remedis.toolkit.activity.clients import Client, clients_with_ids, read_clients

_COLUMNS: dict[str, ColumnKind] = {
    "clients": "count",
    "memory": "bytes",
    "idle": "seconds",
    "address": "text",
    "command": "text",
    "name": "text",
    "largest_id": "text",
}
_PER_STEP = 256
_LARGE = 2**20  # bytes; freeing such a client's buffers is a batch of its own


class Clients(Operation[Sequence[Client]]):
    """Show connections by name, address and last command, with their memory, and close the chosen ones.

    A connection must pass every filter. --kill needs one, and spares replicas, primaries, Sentinels and remedis.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "a client has to connect again by itself"
    example: ClassVar[str] = "remedis clients --limit cache --name 'worker-*' --idle 1h --kill --check"

    name: Repeated[Glob] = Field((), description="Connections whose name matches. Repeatable.")
    addr: Repeated[Glob] = Field((), description="Connections whose IP or IP:PORT matches. Repeatable.")
    id: Repeated[Positive] = Field((), description="The connection with this id. Repeatable.")
    idle: Period | None = Field(None, description="Silent for this long, and neither blocked nor subscribed.")
    min_memory: Size | None = Field(None, description="Connections whose buffers take at least this.")
    kill: bool = Field(False, description="Close the chosen connections.")
    allow_stall: bool = Field(False, description="List a great many connections, where the server has no gentle way.")

    @model_validator(mode="after")
    def _kill_has_a_filter(self) -> Self:
        """Raise ValueError if --kill has no filter, and so would close every connection."""
        if self.kill and not (self.name or self.addr or self.id or self.idle or self.min_memory):
            raise ValueError("--kill needs a filter: --name, --addr, --id, --idle or --min-memory")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. It only reports, unless --kill is given."""
        return Behaviour(self.scope, Impact.REMOVES if self.kill else Impact.REPORTS)

    @property
    def depends_on_selection(self) -> bool:
        """Whether --kill has --id with no --addr or --name, and so is allowed only if one server is selected."""
        return bool(self.kill and self.id and not (self.addr or self.name))

    def output_layout(self, check: bool) -> Layout:
        """Return EACH_HOST with --kill, to show each result at once, and else REPORT, to list them at the end."""
        return Layout.EACH_HOST if self.kill else Layout.REPORT

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --kill would apply an id to several servers, with nothing to say which client it is."""
        if self.depends_on_selection and len(run.selection) > 1:
            raise UsageError("an id is another connection on each server. Select one host, or add --addr or --name")

    def plan(self, context: PlanContext) -> Iterator[Step[Sequence[Client]] | Event]:
        """Yield a table of the connections that pass the filters and, with --kill, the steps that close them.

        --kill spares replicas, primaries, Sentinels, remedis, and any connection that a saved plan does not list.
        It also yields counts of the chosen connections, of their buffers, and of those that are spared.
        """
        listed = clients_with_ids(context.server, self.id) if self.id else None
        chosen = self._chosen(read_clients(context.server, allow_stall=self.allow_stall) if listed is None else listed)
        if self.kill:
            yield Tally(spared=sum(client.is_part_of_the_fleet for client in chosen))
            chosen = [client for client in chosen if not client.is_part_of_the_fleet]
        items = {_plan_item(context, client): client for client in chosen}
        if self.kill and context.approved:
            approved = context.approved.listed(items)
            chosen = [client for item, client in items.items() if item in approved]
            yield Tally(unapproved=len(items) - len(chosen))
        yield Tally(clients=len(chosen), client_bytes=sum(client.memory for client in chosen))
        yield _grouped(chosen)
        if not self.kill:
            return
        for start in range(0, len(chosen), _PER_STEP):
            page = chosen[start : start + _PER_STEP]
            yield Step(page, _effects(page), idempotent=False, items=[_plan_item(context, each) for each in page])

    def apply(self, work: Sequence[Client], context: ApplyContext) -> Iterator[Event]:
        """Close these connections by CLIENT KILL, in batches, and yield the progress with those closed so far.

        Where the server can list them by id, those that no longer pass the filters are spared.
        """
        server = context.server
        killed = list[Client]()
        batches = context.session.batches(start=4, limit=1 if any(each.memory > _LARGE for each in work) else 64)
        for planned in batches.split(work):
            # One may have woken up, or read its replies, since the plan.
            now = clients_with_ids(server, [client.id for client in planned])
            batch = planned if now is None else self._chosen(now)
            replies = server.pipeline([("CLIENT", "KILL", "ID", client.id) for client in batch]) if batch else []
            killed += [client for client, closed in zip(batch, replies, strict=True) if closed]
            yield Progress("closing", len(killed), len(work), "connections", _effects(killed))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the number of connections and their buffers, or with --kill, how many were closed and spared."""
        if not self.kill:
            return f"{count(counts['clients'], 'connection')}, with {format_size(counts['client_bytes'])} of buffers"
        said = f"{'would close' if check else 'closed'} {count(counts['killed'], 'connection')}"
        if counts["bytes"]:
            said += f", with {format_size(counts['bytes'])} of buffers"
        if counts["spared"]:
            said += f"; spared {counts['spared']:,} of replicas, Sentinels or remedis"
        if counts["unapproved"]:
            said += f"; left {counts['unapproved']:,} that the plan does not have"
        return said

    def _chosen(self, clients: Sequence[Client]) -> list[Client]:
        """Return the clients that pass every given filter: --min-memory, --id, --idle, --name and --addr."""
        chosen = [client for client in clients if client.memory >= (self.min_memory or 0)]
        if self.id:
            chosen = [client for client in chosen if client.id in self.id]
        if self.idle:
            chosen = [client for client in chosen if client.idle >= self.idle and not client.is_waiting]
        if self.name:
            matches = compile_globs(self.name).fullmatch
            chosen = [client for client in chosen if matches(client.name.encode())]
        if self.addr:
            matches = compile_globs(self.addr).fullmatch
            chosen = [
                each
                for each in chosen
                # The server puts an IPv6 address in brackets, which a glob reads as a class.
                if any(matches(form.encode()) for form in (each.address, each.machine, each.machine.strip("[]")))
            ]
        return chosen


def _plan_item(context: PlanContext, client: Client) -> bytes:
    """Return how a saved plan names a connection: by the server's run id and the client's id."""
    run_id = context.server.about.get("run_id", "")  # ids start anew at a restart
    return f"{run_id} {client.id}".encode()


def _effects(clients: Sequence[Client]) -> list[Effect]:
    """Return a change for each connection that is closed, and a tally of their number and their buffers' bytes."""
    changes = [Change(f"client {each.id}", f"{each.address} {each.name}".rstrip(), None) for each in clients]
    return [*changes, Tally(killed=len(clients), bytes=sum(client.memory for client in clients))]


def _grouped(clients: Sequence[Client]) -> Table:
    """Return a table with a row for each machine, last command and name, the most memory first.

    A row has the number of connections, their memory, their shortest idle time, and the id of the largest.
    """
    groups: dict[tuple[str, str, str], list[Client]] = defaultdict(list)
    for client in sorted(clients, key=lambda client: -client.memory):
        groups[client.machine, client.command, client.name].append(client)
    rows: list[list[Value]] = []
    for labels, members in sorted(groups.items(), key=lambda item: -sum(client.memory for client in item[1])):
        memory = sum(client.memory for client in members)
        idle = min(client.idle for client in members)
        rows.append([len(members), memory, idle, *labels, members[0].id])
    return Table("clients", _COLUMNS, rows, most_shown=30)
