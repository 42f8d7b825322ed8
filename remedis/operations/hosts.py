"""The `hosts` task."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from remedis.core.results import Result, Table
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Impact, Operation


class Hosts(Operation[None]):
    """List the selected hosts: address, groups, engine, version and role.

    A Sentinel is listed as the current primary and replicas of its service.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis hosts --limit 'cache:!staging'"

    def plan(self, context: PlanContext) -> Iterator[Event]:
        (member,) = context.members
        release, address = context.server.release, context.host.endpoint.address
        role = ("cluster " if member.nodes else "") + ("primary" if member.is_primary else "replica")
        yield Summary(f"{release}, {role}, at {address}")
        yield Table(
            "hosts",
            dict.fromkeys(["host", "address", "groups", "engine", "version", "role"], "text"),
            [[context.host.name, address, ",".join(context.host.groups), release.engine, release.number, role]],
        )

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        if tables := [table for result in results for table in result.tables]:
            yield Table("hosts", tables[0].columns, [table.rows[0] for table in tables])
