"""The `repair` task.

It asks `toolkit.groups.causes` what is wrong, and looks each cause up in `CURES` (cures.py). To add a cure, write a
function `(cause, case) -> Actions` in a module of this package, and list it there by its code. A cure:

- is part of the plan: it only reads, and yields findings and `Action.as_step()`. `case` has the picture and the flags;
- raises Failure to refuse, before its first step. The run then exits 1, and other causes are still cured, except
  those in `FREES_ROLES`. Up to that step it may be planned twice;
- updates `case.roles` to what its steps lead to, for the table that `--check` shows;
- looks again in each step, by `look` or `wait_for`, since an earlier cure may have changed the group.

Afterwards the group is diagnosed again. A new cause gets a new plan, and one that remains is a failure.

The job has no keyspace, since a broken group has none: use neither `context.keyspace` nor `context.server`, but the
members of the picture. Keep records on `member.server`. The task holds the topology lock on each member that answers.
"""

from remedis.operations.topology.repair.operation import Repair

__all__ = ["Repair"]
