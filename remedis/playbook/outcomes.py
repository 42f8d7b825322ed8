"""A step's results, as each host's outcome and as a registered variable."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from remedis.core.results import Result, worst_of
from remedis.inventory.host import LOCALHOST, Host


@dataclass
class Outcome:
    """What one turn of a step came to on one host."""

    results: list[Result]
    more: dict[str, Any] = field(default_factory=dict)  # further fields to register

    @property
    def failed(self) -> bool:
        """Whether any of its results has failed."""
        return any(result.failed for result in self.results)

    @property
    def skipped(self) -> bool:
        """Whether all of its results were skipped."""
        return all(result.status == "skipped" for result in self.results)

    def as_registered(self) -> dict[str, Any]:
        """Return the value for `register`: the worst result as --json has it, with Ansible's usual fields.

        `findings`, `changed`, `unfinished` and the counts of keys, elements and bytes cover all the results.
        """
        worst = worst_of(self.results)
        # These are always there, so that a bound needs no default.
        totals = {
            name: sum(each.counts.get(name, 0) for each in self.results) for name in ("keys", "elements", "bytes")
        }
        return (
            worst.to_dict()
            | self.more
            | {
                "findings": [asdict(finding) for result in self.results for finding in result.findings],
                "counts": worst.counts | totals,
                "msg": worst.message,
                "changed": any(result.status == "changed" for result in self.results),
                "unfinished": any(result.unfinished for result in self.results),
                "failed": worst.failed,
                "skipped": worst.status == "skipped",
            }
        )

    def overrule(self, *, failed: bool, why: str) -> None:
        """Mark the results as failed, with `why` before their messages, or clear their failure if `failed` is false.

        An unreachable host stays unreachable, and unfinished work stays unfinished.
        A failure that an earlier batch of hosts has ignored or rescued stays too.
        """
        for result in self.results:
            if failed and not result.failed:
                result.status, result.message = "failed", f"{why}: {result.message}"
            elif not failed and result.status == "failed" and not (result.ignored or result.rescued):
                result.status = "changed" if result.changes else "ok"
                result.message = f"failed, but failed_when is false: {result.message}"


def results_by_host(
    hosts: Iterable[Host], results: Sequence[Result], origins: Mapping[str, str]
) -> dict[Host, list[Result]]:
    """Return the results that apply to each host: its own, and those of the host that did its work (`same_as`).

    `origins` maps a discovered host to the selected host that led to it, which gets its results too.
    Results for localhost, such as a report that could not be written, go to every host.
    """
    same_as: dict[str, set[str]] = defaultdict(set)
    positions: dict[str | None, set[int]] = defaultdict(set)
    for position, result in enumerate(results):
        if result.same_as:
            same_as[result.host].add(result.same_as)
        else:
            positions[result.host].add(position)
            positions[origins.get(result.host)].add(position)
    by_host = {}
    for host in hosts:
        names = {host.name}
        # A Sentinel names a primary, which may be one of several names for a server.
        while more := {other for name in names for other in same_as[name]} - names:
            names |= more
        names.add(LOCALHOST)  # where a report that could not be delivered is recorded
        by_host[host] = [results[at] for at in sorted({at for name in names for at in positions[name]})]
    return by_host
