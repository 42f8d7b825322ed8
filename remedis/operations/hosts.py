from collections.abc import Iterator, Sequence
from typing import ClassVar

from remedis.operations.base import Operation, Run, Scope, Target
from remedis.operations.events import Event, Summary
from remedis.results import Result, Table


class Hosts(Operation[None]):
    """List the selected hosts: address, groups, engine, version and role.

    A Sentinel is listed as the current primary and replicas of its service.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    keeps_state: ClassVar[bool] = False
    example: ClassVar[str] = "remedis hosts --limit 'cache:!staging'"

    def plan(self, target: Target) -> Iterator[Event]:
        (member,) = target.members
        release, address = target.server.release, target.host.endpoint.address
        role = ("cluster " if member.nodes else "") + ("primary" if member.is_primary else "replica")
        yield Summary(f"{release}, {role}, at {address}")
        yield Table(
            "hosts",
            dict.fromkeys(["host", "address", "groups", "engine", "version", "role"], "text"),
            [[target.host.name, address, ",".join(target.host.groups), release.engine, release.number, role]],
        )

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        if tables := [table for result in results for table in result.tables]:
            yield Table("hosts", tables[0].columns, [table.rows[0] for table in tables])
