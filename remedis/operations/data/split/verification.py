"""A pass that only compares. Verify, the cutover and the cleanup all decide by it."""

from collections import Counter
from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import count, show
from remedis.framework.events import Progress
from remedis.operations.data.split.comparer import FieldComparer, FieldState
from remedis.operations.data.split.lifetimes import expiring_early
from remedis.operations.data.split.limits import many_are_gone
from remedis.operations.data.split.rules import Verdict
from remedis.operations.data.split.source import Source

STALE = {"created": "is missing", "updated": "is out of date", "deleted": "outlives its field"}
_MOST_KEPT = 1000  # findings, or fields without a target
_WAYS_ON = (
    "If they have expired or were evicted, --prefer source copies them again. "
    "If the application has deleted them, --prefer target accepts that"
)


class Verification:
    """What the targets held when they were compared with the source, in this run."""

    def __init__(self, comparer: FieldComparer, source: Source, *, accept_gone: bool) -> None:
        """Start with nothing compared. With `accept_gone`, any number of targets may be gone."""
        self.source = source
        self.counts: Counter[str] = Counter()
        self.without_target: list[bytes] = []  # the first fields of which the source has the last copy
        self.expire_early = 0  # how many verified targets expire before their fields
        self._first_to_expire_early = b""
        self._comparer = comparer
        self._accept_gone = accept_gone
        self._differences: list[Finding] = []

    def run(self, *, departed: bool = True) -> Iterator[Progress]:
        """Compare every field with its target, add the outcome to `counts`, and yield progress after each page.

        Count in `expire_early` the targets that expire before their fields, and keep the first one's name. Also keep
        the first differences for `findings`, and the first fields whose targets are gone in `without_target`.
        With `departed`, also look at the targets of fields that have left the source.
        """
        page: list[FieldState] = []
        for state in self._comparer.compare_all(self.source, "verifying", departed=departed):
            if isinstance(state, Progress):  # it ends each page
                if early := expiring_early(self._comparer, page):
                    self.expire_early += len(early)
                    self._first_to_expire_early = self._first_to_expire_early or early[0].cell.place.key
                page.clear()
                yield state
            elif isinstance(state, Finding):
                self._differs(state)
            else:
                self._count(state)
                page.append(state)

    @property
    def many_gone(self) -> bool:
        """Whether more targets are gone than the application is likely to have deleted, unless `accept_gone`."""
        total = max(self.source.length, len(self._comparer.journal))
        return not self._accept_gone and many_are_gone(self.counts["deleted_targets"], total)

    def findings(self, severity: Severity = "critical") -> Iterator[Finding]:
        """Yield the first differences at `severity`, and one finding each for missing and for early-expiring targets.

        Missing targets get `severity` if they are many, and else a warning. Targets that expire before their fields
        always get a warning, since the application may want that.
        """
        for finding in self._differences:
            yield Finding(finding.code, severity, finding.subject, finding.message)
        if gone := self.counts["deleted_targets"]:
            yield gone_finding(self.source, gone, severity if self.many_gone else "warning")
        if self.expire_early:
            message = (
                f"{self.expire_early:,} of its fields would outlive their targets, such as "
                f"{show(self._first_to_expire_early)}. Unless the application wants those TTLs, remove or extend them"
            )
            yield Finding("targets-expire-early", "warning", show(self.source.key), message)

    def require_complete(self) -> None:
        """Raise Failure if any difference was found, or too many targets are gone and that was not accepted."""
        if differences := self.counts["differences"]:
            raise Failure(f"{show(self.source.key)} stays in place, because of {count(differences, 'difference')}")
        if self.many_gone:
            raise gone_failure(self.source, self.counts["deleted_targets"])

    def describe(self) -> str:
        """Return in words how many fields were verified, and how many targets have changed or gone."""
        parts = [f"{count(self.counts['verified'], 'field')} verified"]
        if changed := self.counts["changed_targets"]:
            parts.append(f"{count(changed, 'target')} changed by the application")
        if gone := self.counts["deleted_targets"]:
            parts.append(f"{count(gone, 'target')} gone")
        return ", ".join(parts)

    def _count(self, state: FieldState) -> None:
        """Count a field as different, as verified, or as one whose target is gone or changed by the application.

        Also keep the findings of the first 1,000 differences, and the names of the first 1,000 fields without a target.
        """
        unclear = self._comparer.lead == "targets" and state.verdict is Verdict.WRITE and not state.matches
        if state.lost or state.verdict is Verdict.CONFLICT or unclear:
            self._differs(self._comparer.dispute(state))
        elif state.verdict is Verdict.WRITE:
            message = f"the target of field {show(state.name)} {STALE[state.action]}"
            self._differs(Finding("difference", "warning", show(state.cell.place.key), message))
        elif state.is_gone:
            self.counts["deleted_targets"] += 1
            if len(self.without_target) < _MOST_KEPT:
                self.without_target.append(state.name)
        elif state.matches:
            self.counts.update(verified=1, current=1)
        elif state.held is not None:
            self.counts["changed_targets"] += 1

    def _differs(self, finding: Finding) -> None:
        """Count a difference, and keep its finding if it is among the first 1,000."""
        self.counts["differences"] += 1
        if len(self._differences) < _MOST_KEPT:
            self._differences.append(finding)


def gone_finding(source: Source, gone: int, severity: Severity) -> Finding:
    """Return the finding that `gone` of the source's fields have no target."""
    message = (
        f"there is no target for {gone:,} of its fields. Unless the application deletes targets, "
        "look for expiry, eviction, and old code that writes the source alone"
    )
    return Finding("targets-gone", severity, show(source.key), message)


def gone_failure(source: Source, gone: int) -> Failure:
    """Return the error that keeps the source in place, since too many of its targets are gone. `gone` is how many."""
    return Failure(f"{show(source.key)} stays in place, because {gone:,} of its targets are gone. {_WAYS_ON}.")
