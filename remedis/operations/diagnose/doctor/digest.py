"""The findings of all hosts as one list: each problem once, the most urgent first."""

from collections import Counter
from collections.abc import Mapping, Sequence

from remedis.core.results import Finding, Result
from remedis.core.text import count, first_few
from remedis.framework.views import Digest, Problem
from remedis.toolkit.advice.merging import for_all_hosts, without_hosts

# Every code, by urgency within one severity. A cause comes before its effects.
CODES = """
    cluster-down node-down client-buffer writes-refused no-quorum clients-near-limit script-cache memory save-failing
    stall replica-lag resync-risk open-slots eviction-risk no-replica no-masterauth sentinel-down same-machine
    ghost-node orphan-pending dead-group blocking-expiry big-key family-without-ttl missing-ttl dangling-members
    fragmentation lazy-free-backlog hot-key skew-ops skew-bytes skew-keys kernel not-hardened replica-differs
    not-persisted awaits-restart not-joined not-checked
""".split()  # noqa: SIM905
_SEVERITIES = ("critical", "warning", "info")


def digest_of(results: Sequence[Result], groups: Mapping[str, Sequence[str]]) -> Digest:
    alike: dict[tuple[str, str, str], list[tuple[str, Finding]]] = {}
    for result in results:
        for finding in result.findings:
            kind = finding.code, finding.severity, without_hosts(finding.remedy)
            alike.setdefault(kind, []).append((result.host, finding))
    problems = sorted((_problem(found, groups) for found in alike.values()), key=_urgency)
    return Digest(problems, _summary(results, problems))


def _problem(found: Sequence[tuple[str, Finding]], groups: Mapping[str, Sequence[str]]) -> Problem:
    hosts, first = list(dict.fromkeys(host for host, _ in found)), found[0][1]
    said: dict[str, list[str]] = {}
    for host, finding in found:
        said.setdefault(f"{finding.subject}: {finding.message}", []).append(host)
    evidence = [text if len(where) >= len(hosts) else f"[{first_few(where)}] {text}" for text, where in said.items()]
    remedy = for_all_hosts([finding.remedy for _, finding in found], groups)
    return Problem(first.code, first.severity, hosts, evidence, remedy)


def _urgency(problem: Problem) -> tuple[int, int]:
    return _SEVERITIES.index(problem.severity), CODES.index(problem.code) if problem.code in CODES else len(CODES)


def _summary(results: Sequence[Result], problems: Sequence[Problem]) -> str:
    examined = [result for result in results if result.status == "ok" and not result.unfinished]
    totals: Counter[str] = Counter()
    for result in examined:
        totals.update(result.counts)
    severities = Counter(problem.severity for problem in problems)
    failed = sum(result.failed for result in results)
    unfinished = sum(result.unfinished and not result.failed for result in results)
    unseen = [f"{count(failed, 'host')} could not be examined; see above"] if failed else []
    if unfinished:
        unseen.append(f"The run stopped before it had examined {count(unfinished, 'host')}")
    if not examined:
        return ". ".join([*unseen, "No server was examined."])
    if severities["critical"] or severities["warning"]:
        found = f"{severities['critical']} critical, {count(severities['warning'], 'warning')}"
    else:
        found = "no problem in what could be checked" if unseen or totals["not_checked"] else "nothing is wrong"
    said = ". ".join([*unseen, f"{count(len(examined), 'server')} examined: {found}"])
    said += f". {count(totals['passed'], 'check')} passed"
    if totals["not_checked"]:
        said += f", {totals['not_checked']:,} could not run"
    if totals["sampled_keys"] < totals["keys"]:
        said += f"; {totals['sampled_keys']:,} of {totals['keys']:,} keys were sampled"
    return f"{said}."
