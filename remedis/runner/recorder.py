"""Turns an operation's events into a result of bounded size, and into the audit log."""

from collections import Counter
from collections.abc import Sequence

from remedis.core.results import Change, Diff, Finding, Result, Table
from remedis.core.text import show_all
from remedis.framework.context import PlanContext
from remedis.framework.events import Changes, Effect, Reply, Summary, Tally
from remedis.state.plan import PlanSection

MAX_LISTED = 1000


class Recorder:
    """Collects the changes, counts, findings and tables of one job."""

    def __init__(self, result: Result, audit: PlanContext | None) -> None:
        """Collect into `result`. `audit` is the job's context, for the audit log, or None in a check."""
        self.result = result
        self.changes = 0
        self.summary = ""
        self._audit = audit
        self._done: Counter[str] = Counter()
        self._seen: Counter[str] = Counter()
        self._seen_by_plan: Counter[str] = Counter()
        self._findings: dict[tuple[str, str], Finding] = {}
        self._listed_codes: set[str] = set()
        self._left_out: Counter[str] = Counter()

    def record(self, event: Effect | Finding | Table | Summary | Reply, *, planning: bool = False) -> None:
        """Add an event to the result, up to the limit of its lists, and write any change to the audit log.

        With `planning`, a Tally goes to the counts that `start_over` resets before each new plan.
        A finding replaces one with the same code and subject, and a table replaces one of the same name.
        """
        result = self.result
        match event:
            case Tally():
                (self._seen if planning else self._done).update(event)
            case Change(subject=subject, before=before, after=after, unit=unit):
                self._list([event], 1)
                self.log({"subject": subject, "before": before, "after": after, "unit": unit})
            case Changes(keys=keys, before=before, after=after) if keys:
                names = show_all(keys if self._audit else keys[:MAX_LISTED])
                room = MAX_LISTED - len(result.changes)
                self._list([Change(name, before, after) for name in names[:room]], len(keys))
                self.log({"subjects": names, "before": before, "after": after})
            case Diff():
                self.changes += 1
                result.diffs.append(event)
                self.log({"subject": event.path, "diff": event.lines})
            case Finding():
                identity = event.code, event.subject
                if (
                    len(self._findings) < MAX_LISTED
                    or identity in self._findings
                    or event.code not in self._listed_codes
                ):
                    self._findings[identity] = event
                    self._listed_codes.add(event.code)
                else:
                    self._left_out[event.code] += 1
            case Table():
                result.tables = [table for table in result.tables if table.name != event.name] + [event]
            case Summary():
                self.summary = event.text
            case Reply():
                result.reply = event.value

    @property
    def has_critical_finding(self) -> bool:
        """Whether the job has had a critical finding so far."""
        return any(finding.severity == "critical" for finding in self._findings.values())

    def record_all(self, effects: Sequence[Effect]) -> None:
        """Add one step's changes and counts to the result, and write the changes to the audit log.

        Several Change effects share one line of the log.
        """
        changes = [effect for effect in effects if isinstance(effect, Change)]
        if len(changes) > 1:  # they share a line, which takes a fifth of the room
            self._list(changes, len(changes))
            self.log({"changes": [(change.subject, change.before, change.after, change.unit) for change in changes]})
            effects = [effect for effect in effects if not isinstance(effect, Change)]
        for effect in effects:
            self.record(effect)

    def log(self, entry: dict[str, object]) -> None:
        """Write a line to the audit log, unless this is a check."""
        if context := self._audit:
            database = context.database if context.scope.has_keyspace else None
            context.run.state.audit(self.result.task, self.result.host, {"db": database, **entry})

    def start_over(self, *, keep_effects: bool) -> None:
        """Reset the counts made while planning, before a new plan. Without `keep_effects`, drop the changes too."""
        self._seen.clear()
        if not keep_effects:
            self._done.clear()
            self.changes = self.result.changes_omitted = 0
            self.result.changes = []
            self.result.diffs = []

    def hand_down(self, section: PlanSection) -> None:
        """Store this check's findings and planning counts in the plan's section.

        The run needs them, since it looks only at the keys that the plan lists.
        """
        section.findings = [finding for finding in self.result.findings if finding.code != "keys-not-read"]
        section.seen = {name: number for name, number in self._seen.items() if number and name != "unread_keys"}

    def inherit(self, section: PlanSection) -> None:
        """Add the findings and planning counts of the approved plan to this job's own.

        A conflict that the plan left out is then a failure of the run too.
        """
        self._seen_by_plan = Counter(section.seen)
        for finding in section.findings:
            self.record(finding)

    def finish(self) -> None:
        """Put the final counts and findings into the result.

        Findings that were left out, beyond MAX_LISTED, become one "and N more like this" finding for each code.
        """
        self._seen.update(self._seen_by_plan - self._seen)
        self.result.counts = {name: self._seen[name] + self._done[name] for name in self._seen | self._done}
        self.result.findings = [*self._findings.values()] + [
            Finding("more-findings", "info", code, f"and {number:,} more like this")
            for code, number in self._left_out.items()
        ]

    def _list(self, changes: list[Change], number: int) -> None:
        """Count `number` changes, and list as many of `changes` as the result has room for.

        `changes` may hold only the first few of them.
        """
        listed = changes[: MAX_LISTED - len(self.result.changes)]
        self.result.changes += listed
        self.result.changes_omitted += number - len(listed)
        self.changes += number
