"""Holds a split to what its approved plan saw, since the same options can remove other data later."""

from remedis.core.errors import Failure
from remedis.core.text import count, show
from remedis.framework.context import PlanContext
from remedis.operations.data.split.limits import is_mass_deletion, many_are_gone


class SplitApproval:
    """Lists in a plan what a phase relies on, and stops the plan's run if that no longer holds.

    A plan says nothing of what it did not read, and a plan of an earlier release says nothing at all.
    """

    def __init__(self, context: PlanContext) -> None:
        """Read what the approved plan, if there is one, relies on in this database."""
        self._context = context
        items = context.approved.items(context.database) if context.approved else []
        self._approved = {name: value for name, _, value in (item.partition(b": ") for item in items)}

    def require_removal(self, name: bytes) -> None:
        """Raise Failure if the approved plan's cleanup removes another key or pattern than `name`.

        A --check run saves `name` in the plan that it makes.
        """
        if (planned := self._as_planned(b"remove", name)) != name:
            raise _outdated(f"the approved plan removes {show(planned)}, and now the cleanup removes {show(name)}")

    def require_source(self, key: bytes, length: int) -> None:
        """Raise Failure if the source `key`, now of `length` fields, has lost many since the approved plan.

        That is all of them, or a share that `is_mass_deletion` accepts, such as over half.
        A --check run saves `length` in the plan that it makes.
        """
        planned = int(self._as_planned(b"fields in the source", b"%d" % length))
        if planned and (not length or is_mass_deletion(planned - length, planned)):
            raise _outdated(f"{show(key)} had {count(planned, 'field')} in the approved plan, and has {length:,} now")

    def require_targets(self, gone: int, total: int) -> None:
        """Raise Failure if many more targets are missing now than when the approved plan, if any, was made.

        `gone` is the number of missing targets, and `total` the number of fields in the source.
        A --check run saves `gone` in the plan that it makes.
        """
        planned = int(self._as_planned(b"targets that are gone", b"%d" % gone))
        if gone > planned and many_are_gone(gone - planned, total - planned):
            raise _outdated(f"{count(gone - planned, 'target')} went missing after the approved plan was made")

    def _as_planned(self, name: bytes, value: bytes) -> bytes:
        """Return the value that the approved plan has for the fact `name`, or else `value`, the present one.

        A --check run saves the returned value in the plan that it makes.
        """
        value = self._approved.get(name, value)
        if self._context.planned:
            self._context.planned.add([name + b": " + value], self._context.database)
        return value


def _outdated(reason: str) -> Failure:
    """Return the error for a saved plan that no longer fits the split."""
    return Failure(f"stopped, since {reason}. Make a new plan.")
