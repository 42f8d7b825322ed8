"""The goals of `trim`, as options."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from remedis.core.options import Count, Glob, Metavar, Name, Number, Options, Period, flag
from remedis.core.text import show
from remedis.toolkit.keys.key_types import TYPE_NAMES

# The types of key that each goal fits.
GOALS = {
    "keep_first": ("list",),
    "keep_last": ("list", "stream"),
    "keep_highest": ("zset",),
    "keep_lowest": ("zset",),
    "drop_below": ("zset",),
    "drop_matching": ("hash", "set", "zset"),
    "older_than": ("stream", "zset"),
    "drop_missing": ("hash", "set", "zset"),
    "drop_group": ("stream",),
    "drop_groups_idle": ("stream",),
    "drop_orphans": ("stream",),
}


class TrimGoal(Options):
    """What is to stay of each key."""

    keep_first: Count | None = Field(None, description="Lists: keep the N elements at the head (left).")
    keep_last: Count | None = Field(
        None, description="Lists: keep the N elements at the tail (right). Streams: keep the N newest."
    )
    keep_highest: Count | None = Field(None, description="Sorted sets: keep the N highest scores.")
    keep_lowest: Count | None = Field(None, description="Sorted sets: keep the N lowest scores.")
    drop_below: Annotated[Number, Metavar("SCORE")] | None = Field(
        None, description="Sorted sets: drop the members with a score below this."
    )
    drop_matching: Glob | None = Field(
        None, description="Hashes, sets and sorted sets: drop the fields or members that match."
    )
    older_than: Period | None = Field(
        None, description="Streams, and sorted sets with --score-unit: drop what is older than this."
    )
    score_unit: Literal["s", "ms"] | None = Field(
        None, description="With --older-than: scores are Unix times in seconds, or in milliseconds."
    )
    drop_missing: Annotated[Name, Metavar("item:*")] | None = Field(
        None, description="Hashes, sets and sorted sets: drop a member if this key is gone. * stands for the member."
    )
    drop_group: Name | None = Field(None, description="Streams: drop the consumer group of this name.")
    drop_groups_idle: Period | None = Field(
        None, description="Streams: drop the consumer groups that nobody has read from for this long."
    )
    drop_orphans: bool = Field(False, description="Streams: drop the pending entries whose message is gone.")

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        """Raise ValueError unless exactly one goal is given, and the options that go with it are valid.

        --score-unit needs --older-than, and --drop-missing needs exactly one `*`.
        """
        if not (given := self._given_goals):
            raise ValueError(f"give a goal: one of {', '.join(map(flag, GOALS))}")
        if len(given) > 1:
            raise ValueError(f"give one goal, not {' and '.join(map(flag, given))}")
        if self.score_unit and self.older_than is None:
            raise ValueError("--score-unit goes with --older-than")
        if self.drop_missing is not None and self.drop_missing.count(b"*") != 1:
            raise ValueError(
                "--drop-missing takes a key's name with one * in the place of the member, such as 'item:*'"
            )
        return self

    @property
    def _given_goals(self) -> list[str]:
        """The names of the goal options that are set."""
        return [goal for goal in GOALS if getattr(self, goal) is not None and getattr(self, goal) is not False]

    @property
    def goal(self) -> str:
        """The name of the one goal option that is set, such as 'keep_last'."""
        return self._given_goals[0]

    @property
    def keep(self) -> int:
        """The N of a goal such as --keep-last N, or 0 if the goal is none of the --keep options."""
        return int(getattr(self, self.goal)) if self.goal.startswith("keep") else 0

    @property
    def is_about_groups(self) -> bool:
        """Whether the goal is --drop-group, --drop-groups-idle or --drop-orphans, which remove no stream entries."""
        return self.goal in ("drop_group", "drop_groups_idle", "drop_orphans")

    def fits(self, kind: str) -> bool:
        """Return whether the goal can be applied to a key of this type.

        --older-than fits a sorted set only with --score-unit.
        """
        return kind in GOALS[self.goal] and not (kind == "zset" and self.older_than and not self.score_unit)

    def misfit(self, key: bytes, kind: str) -> str:
        """Return a message on why the goal does not fit this key, and what would."""
        what = f"{show(key)} is a {TYPE_NAMES.get(kind, kind)}"
        if kind in GOALS[self.goal]:
            return f"{what}: say with --score-unit s or --score-unit ms what its scores count"
        fitting = [flag(goal) for goal, kinds in GOALS.items() if kind in kinds]
        cure = f"use {' or '.join(fitting)}" if fitting else "it cannot be trimmed, but `delete` removes it"
        return f"{what}, which {flag(self.goal)} does not fit; {cure}"

    def score_bound(self, now_ms: int) -> float | None:
        """Return the score below which a sorted set's members go, or None if the goal sets no such score.

        It is --drop-below, or the time --older-than before `now_ms`, in the unit of --score-unit.
        """
        if self.older_than is not None and self.score_unit:
            return (now_ms - int(self.older_than * 1000)) / (1000 if self.score_unit == "s" else 1)
        return self.drop_below
