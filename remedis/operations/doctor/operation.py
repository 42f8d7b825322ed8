"""The options and the plan of `doctor`."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from remedis.core.errors import Failure, TransientError
from remedis.core.options import File, Period, Repeated, Url, as_typed
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Delivery, Event, MetricsFile, Notice, Tally
from remedis.framework.operation import Impact, Operation
from remedis.inventory.host import Host
from remedis.operations.doctor import cluster, keys, settings, vitals
from remedis.operations.doctor.check import Check, CheckContext, NotApplicable
from remedis.toolkit import notices
from remedis.toolkit.config.goals import goals_for
from remedis.toolkit.report_files import check_destination

# Those that watch the traffic come before those that add to it.
CHECKS: dict[str, Check] = {
    "lazy-free backlog": vitals.lazy_free_backlog,
    "hot keys": keys.hot_keys,
    "slow commands": vitals.slow_commands,
    "latency events": vitals.latency_events,
    "hardening": settings.hardening,
    "replica settings": settings.drift,
    "persistence": settings.persistence,
    "replication": vitals.replication,
    "memory": vitals.memory,
    "sampled keys": keys.sampled_keys,
    "cluster nodes": cluster.nodes,
    "open slots": cluster.open_slots,
    "cluster skew": cluster.skew,
}
_METRICS = {
    "lazyfree_pending_objects": "Keys that wait to be freed in the background.",
    "worst_stall_seconds": "The longest recent stall.",
    "replicas_behind": "Replicas that are more than two seconds behind.",
    "memory_used_bytes": "Memory that counts towards maxmemory.",
    "memory_limit_bytes": "maxmemory; 0 where there is none.",
}


class Doctor(Operation[None]):
    """Say what is wrong with the fleet, with the evidence and a command that cures it. It only reads.

    It looks at settings, stalls, the lazy-free backlog, replication, memory, a sample of the keys, hot keys,
    and a cluster's balance and open slots. The exit code is 3 if a finding is critical.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis doctor --client-timeout 200ms"

    client_timeout: Period = Field(
        as_typed("500ms"), description="The applications' timeout. A longer stall is critical."
    )
    since: Period = Field(as_typed("1h"), description="How far back a stall counts.")
    sample_for: Period = Field(as_typed("1s"), description="How long to watch traffic and backlogs.")
    prometheus: File | None = Field(None, description="Write metrics here, for node_exporter's textfile collector.")
    notify: Repeated[Url] = Field((), repr=False, description=notices.HELP + " Only if something is wrong.")

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        check_destination("--prometheus", self.prometheus)
        notices.check_urls(self.notify)
        for host in hosts:
            goals_for(host)

    def plan(self, context: PlanContext) -> Iterator[Event]:
        rate = int(context.server.info("stats").get("instantaneous_ops_per_sec", 0))
        check = CheckContext(context, self.client_timeout, self.since, self.sample_for, rate)
        for name, run_check in CHECKS.items():
            verdict = "passed"
            try:
                for event in run_check(check):
                    verdict = "with_findings" if isinstance(event, Finding) else verdict
                    yield event
            except NotApplicable:
                continue
            except Failure as failure:
                if isinstance(failure, TransientError):
                    context.server.info("server")  # if it is this server that has gone, the host must fail
                verdict = "not_checked"
                yield Finding("not-checked", "info", name, f"could not be checked: {failure}")
            yield Tally({verdict: 1})
        yield Table("metrics", dict.fromkeys(check.metrics, "count"), [list(check.metrics.values())])

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = f"{count(counts['passed'], 'check')} passed"
        if counts["with_findings"]:
            said += f", {counts['with_findings']} found something"
        if counts["not_checked"]:
            said += f", {counts['not_checked']} could not run"
        if counts["sampled_keys"] < counts["keys"]:
            said += f"; {counts['sampled_keys']:,} of {counts['keys']:,} keys sampled, and bigkeys looks at all"
        return said

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Delivery]:
        if run.check:
            return
        if self.prometheus:
            yield MetricsFile(self.prometheus, list(_samples(results)))
        problems = [(r.host, f) for r in results for f in r.findings if f.severity != "info"]
        problems.sort(key=lambda problem: problem[1].severity)
        lines = [f"{result.host}: {result.message}" for result in results if result.failed]
        lines += [
            notices.escape_markup_in_line(f"{host}: {f.severity}: {f.subject}: {f.message}") for host, f in problems
        ]
        if self.notify and lines:
            critical = any(finding.severity == "critical" for _, finding in problems)
            yield Notice(
                self.notify, f"remedis doctor: {count(len(lines), 'problem')}", notices.abridged(lines), critical
            )


def _samples(results: Sequence[Result]) -> Iterator[tuple[str, str, dict[str, str], float]]:
    yield "remedis_doctor_last_run_timestamp_seconds", "When doctor last ran.", {}, time.time()
    for result in (result for result in results if result.status != "skipped"):
        host = {"host": result.host}
        yield "remedis_up", "Whether the server could be examined.", host, not result.failed
        yield "remedis_checks_not_run", "Checks that could not run.", host, result.counts.get("not_checked", 0)
        for (code, severity), number in Counter((f.code, f.severity) for f in result.findings).items():
            yield "remedis_findings", "Findings, by code.", {**host, "code": code, "severity": severity}, number
        for table in result.tables:
            for name, value in table.records()[0].items():
                yield f"remedis_{name}", _METRICS[name], host, float(value or 0)
