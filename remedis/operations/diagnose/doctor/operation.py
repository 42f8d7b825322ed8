"""The options and the plan of `doctor`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from remedis.core.destinations import check_destination
from remedis.core.errors import Failure, TransientError
from remedis.core.options import File, Period, Repeated, Url, as_typed
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Delivery, Event, MetricsFile, Tally, TextFile
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import Digest, Layout
from remedis.inventory.host import Host
from remedis.operations.diagnose.doctor import connections, metrics
from remedis.operations.diagnose.doctor.catalog import BUILT_IN, checks
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.operations.diagnose.doctor.declaration import Check
from remedis.operations.diagnose.doctor.digest import digest_of
from remedis.operations.diagnose.doctor.groups import add_causes
from remedis.operations.diagnose.doctor.news import notices_of
from remedis.operations.diagnose.doctor.playbook import playbook_of
from remedis.toolkit.advice import notices
from remedis.toolkit.config.goals import goals_for


def _peers() -> dict[str, list[str]]:
    """Return an empty map from a host to the other servers that it knows in its group. `Run.shared` keeps it."""
    return {}


class Doctor(Operation[None]):
    """Say what is wrong with the fleet, with the evidence and a command that cures it. It only reads.

    It looks at load, recent events, writes, memory, clients, stalls, replication, failover, settings, a sample of
    the keys, and a cluster's health. The exit code is 3 if a finding is critical.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    forks: ClassVar[int | None] = 128
    example: ClassVar[str] = "remedis doctor --client-timeout 200ms"

    client_timeout: Period = Field(
        as_typed("500ms"), description="The applications' timeout. A longer stall is critical."
    )
    since: Period = Field(
        as_typed("1h"),
        description="How far back a stall, a restart or an error counts, and how long a consumer group may be silent.",
    )
    sample_for: Period = Field(as_typed("1s"), description="How long to watch traffic and backlogs.")
    prometheus: File | None = Field(None, description="Write metrics here, for node_exporter's textfile collector.")
    playbook: File | None = Field(None, description="Write the remedies here, as a playbook to review.")
    notify: Repeated[Url] = Field(
        (), repr=False, description=notices.HELP + " It has what is new and what is resolved."
    )

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one list of the fleet's problems."""
        return Layout.OVERVIEW

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Refuse a bad output path, --notify URL or redis_config before any server is examined.

        With --notify, also make the state folder, which remembers the notices that were sent.
        """
        check_destination("--prometheus", self.prometheus)
        check_destination("--playbook", self.playbook)
        notices.check_urls(self.notify)
        if self.notify and not run.check:
            run.state.prepare()
        for host in hosts:
            goals_for(host)

    def plan(self, context: PlanContext) -> Iterator[Event]:
        """Run every check on one server, and yield its findings, the checks' verdicts as counts, and its metrics.

        Also note the other servers of its group, for the digest.
        """
        stats, errors = context.server.info("stats"), context.server.info("errorstats")
        check = CheckContext(context, self.client_timeout, self.since, self.sample_for, stats, errors)
        for declared in checks():
            yield from _run(declared, check)
        context.run.shared(_peers)[context.host.name] = [peer.name for peer in check.member.peers(context.fleet)]
        yield Table("metrics", dict.fromkeys(check.metrics, "count"), [list(check.metrics.values())])

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many checks passed, found something or could not run, and whether the keys were only sampled."""
        said = f"{count(counts['passed'], 'check')} passed"
        if counts["with_findings"]:
            said += f", {counts['with_findings']} found something"
        if counts["not_checked"]:
            said += f", {counts['not_checked']} could not run"
        if counts["sampled_keys"] < counts["keys"]:
            said += f"; {counts['sampled_keys']:,} of {counts['keys']:,} keys sampled, and bigkeys looks at all"
        return said

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Delivery | Digest]:
        """Find why any group is broken, add that to the results, and yield one digest of all hosts' problems.

        Without --check, also yield the files for --playbook and --prometheus, and the notices for --notify.
        A host that failed because it is at maxclients gets a finding for that too.
        """
        for result in results:
            if result.failed and (finding := connections.refused_connection(result.message)):
                result.findings.append(finding)
        causes, in_examined_groups = add_causes(run, results)
        digest = digest_of(results, run.fleet, run.shared(_peers), causes)
        yield digest
        if run.check:
            return
        if self.playbook:
            unexamined = [result.host for result in results if result.failed or result.unfinished]
            yield TextFile(self.playbook, playbook_of(digest.problems, unexamined))
        if self.prometheus:
            yield MetricsFile(self.prometheus, list(metrics.samples(results)))
        if self.notify:
            yield from notices_of(run, self.notify, results, digest, in_examined_groups)


def _run(declared: Check, check: CheckContext) -> Iterator[Event]:
    """Run one check, and yield its events and a tally of its verdict. One that does not apply is not counted.

    A Failure, or any error of a plug-in, becomes a "not-checked" finding, so that the check does not pass.
    The check's own findings are also added to `check.found`, for later checks.
    """
    verdict = "passed"
    try:
        for event in declared.run(check):
            if isinstance(event, Finding):
                verdict = "with_findings"
                check.found.append(event)
            yield event
    except NotApplicable:
        return
    except Failure as failure:
        if isinstance(failure, TransientError):
            check.server.info("server")  # if it is this server that has gone, the host must fail
        verdict = "not_checked"
        yield Finding("not-checked", "info", declared.name, f"could not be checked: {failure}")
    except Exception as error:
        if declared in BUILT_IN:
            raise
        verdict = "not_checked"  # a plug-in's fault must not cost the server its other checks
        yield Finding("not-checked", "info", declared.name, f"could not be checked: {type(error).__name__}: {error}")
    yield Tally({verdict: 1})
