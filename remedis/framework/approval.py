"""One job's part in a plan: the part that a check writes, and the part that limits an approved run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from remedis.state.plan import ItemPage, Plan, PlanSection


@dataclass(frozen=True)
class JobPlan:
    """The section of a plan that is about one task on one server or keyspace."""

    plan: Plan
    section: PlanSection

    def add(self, items: Sequence[bytes], db: int = 0, rule: int = 0) -> None:
        self.plan.add(self.section, ItemPage(db, rule, list(items)))

    def listed(self, items: Iterable[bytes], db: int = 0) -> set[bytes]:
        return self.plan.listed(self.section, db, items)

    def items(self, db: int = 0) -> list[bytes]:
        return [item for page in self.plan.pages(self.section, db) for item in page.items]

    def total(self, rule: int) -> int:
        """How many items the rule has on all hosts."""
        return sum(each.counts[rule] for each in self.plan.sections_for(self.section.task, self.section.options))
