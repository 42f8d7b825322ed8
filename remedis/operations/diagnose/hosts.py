"""The `hosts` task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from remedis.core.results import Result, Table, Value
from remedis.core.text import count
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import Branch, Layout, Tree
from remedis.keyspace.cluster import Node


class Hosts(Operation[None]):
    """Show the selected hosts as a tree: clusters, primaries and their replicas, with engine and version.

    A Sentinel stands for the current primary and replicas of its service.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis hosts --limit 'cache:!staging'"

    def output_layout(self, check: bool) -> Layout:
        return Layout.OVERVIEW

    def plan(self, context: PlanContext) -> Iterator[Event]:
        (member,), host = context.members, context.host
        release, address = context.server.release, host.endpoint.address
        role = ("cluster " if member.nodes else "") + ("primary" if member.is_primary else "replica")
        primary = None if member.is_primary else member.primary(context.fleet).name
        own = [node for node in member.nodes if "myself" in node.flags]
        row = [host.name, address, ",".join(host.groups), release.engine, release.number, role]
        place = [host.name, primary, *((member.keyspace_id, _slots(own[0])) if own else (None, None))]
        yield Summary(f"{release}, {role}, at {address}")
        yield Table("hosts", dict.fromkeys(["host", "address", "groups", "engine", "version", "role"], "text"), [row])
        yield Table("topology", dict.fromkeys(["host", "primary", "cluster", "slots"], "text"), [place])

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Tree]:
        if not (answers := [result.tables for result in results if result.tables]):
            return
        for tables in zip(*answers, strict=True):
            yield Table(tables[0].name, tables[0].columns, [table.rows[0] for table in tables])
        records = [about.records()[0] | place.records()[0] for about, place in answers]
        yield Tree(["host", "address", "release", "role", "groups"], _roots(records, results))


def _slots(node: Node) -> int:
    return sum(last - first + 1 for first, last in node.ranges)


def _roots(records: Sequence[Mapping[str, Value]], results: Sequence[Result]) -> list[Branch]:
    branches = {record["host"]: _branch(record) for record in records}
    roots: dict[object, Branch] = {}
    for record in records:
        branch = branches[record["host"]]
        if record["primary"] in branches and record["primary"] != record["host"]:
            branches[record["primary"]].children.append(branch)
        elif record["cluster"]:
            roots.setdefault(record["cluster"], Branch(["cluster"])).children.append(branch)
        else:
            roots[record["host"]] = branch
    for result in results:
        if result.same_as in branches:
            role = "Sentinel" if "Sentinel" in result.message else "the same server"
            branches[result.same_as].children.append(Branch([result.host, "", "", role]))
    return list(roots.values())


def _branch(record: Mapping[str, Value]) -> Branch:
    role = "replica" if record["primary"] else "primary"
    if record["cluster"] and not record["primary"]:
        role += f", {count(int(record['slots'] or 0), 'slot')}"
    release = f"{record['engine']} {record['version']}"
    return Branch([str(record["host"]), str(record["address"]), release, role, str(record["groups"])])
