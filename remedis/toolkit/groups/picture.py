"""A group before and after a plan."""

from collections.abc import Collection

from remedis.core.results import ColumnKind, Table, Value
from remedis.toolkit.groups.planner import Role, Roles

_COLUMNS: dict[str, ColumnKind] = dict.fromkeys(["server", "machine", "before", "after"], "text")


def topology_table(before: Roles, after: Roles, restarted: Collection[str] = ()) -> Table:
    everyone = {**after, **before}
    order = sorted(everyone.values(), key=lambda role: (role.primary or role.name, bool(role.primary), role.name))
    rows: list[list[Value]] = []
    for role in order:
        then, now = describe_role(before.get(role.name)), describe_role(after.get(role.name))
        rows.append([role.name, role.machine, then, f"{now}, restarted" if role.name in restarted else now])
    return Table("topology", _COLUMNS, rows)


def describe_role(role: Role | None) -> str:
    if not role:
        return "not a member"
    what = f"replica of {role.primary}" if role.primary else "primary" if role.serves else "primary without slots"
    return what if role.healthy else f"{what} (down)"
