"""The findings of all hosts as one list: each problem once, the most urgent first."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from remedis.core.results import Finding, Result
from remedis.core.text import count, first_few
from remedis.framework.views import Digest, Problem
from remedis.inventory.fleet import Fleet
from remedis.operations.diagnose.doctor.catalog import checks, codes
from remedis.toolkit.advice.merging import for_all_hosts, without_hosts

_SEVERITIES = ("critical", "warning", "info")
_ADDRESS = re.compile(r"\S+:\d{1,5}")


class _Found(NamedTuple):
    """A finding, the host whose check made it, and the host that has the problem."""

    finding: Finding
    by: str
    host: str


def digest_of(
    results: Sequence[Result],
    fleet: Fleet | None,
    peers: Mapping[str, Sequence[str]],
    causes: Mapping[Finding, set[str]],
) -> Digest:
    """Return all hosts' findings as a Digest: a list of problems, the most urgent first, and a closing line.

    `peers` has, for each host, the other servers of its group that it knows. `causes` has the findings about whole
    groups, with the codes that each has explained.
    Findings with the same code, severity and remedy make one problem. Symptoms of another finding are left out.
    """
    names = {host.endpoint.address: host.name for host in (fleet.usable if fleet else ())}
    names |= {name: name for name in names.values()}
    about_hosts = {code for check in checks() if check.names_hosts for code in check.codes}
    found = []
    for result in results:
        for finding in result.findings:
            is_address = finding.subject in names or _ADDRESS.fullmatch(finding.subject)
            is_host = (finding.code in about_hosts or finding in causes) and is_address
            found.append(
                _Found(finding, result.host, names.get(finding.subject, finding.subject) if is_host else result.host)
            )
    shown, explained = _without_symptoms(found, peers)
    for each in (each for each in shown if each.finding in causes):
        explained.setdefault(each, set()).update(causes[each.finding])
    alike: dict[tuple[str, str, str], list[_Found]] = {}
    for each in shown:
        finding = each.finding
        remedy = finding.remedy if finding in causes else without_hosts(finding.remedy)  # each group is its own problem
        alike.setdefault((finding.code, finding.severity, remedy), []).append(each)
    order = {code: place for place, code in enumerate(codes())}
    problems = sorted(
        (_problem(some, fleet.groups if fleet else {}, explained) for some in alike.values()),
        key=lambda problem: (_SEVERITIES.index(problem.severity), order.get(problem.code, len(order) - 1.5)),
    )
    return Digest(problems, _summary(results, problems))


def _without_symptoms(
    found: Sequence[_Found], peers: Mapping[str, Sequence[str]]
) -> tuple[list[_Found], dict[_Found, set[str]]]:
    """Return the findings that are no symptom of another, and a map from each cause to its symptoms' codes.

    `peers` has the other servers of each host's group, since a symptom may show on one of them.
    A finding explains none that is graver than itself, or the digest would understate the exit code.
    """
    here = {code: symptoms for check in checks() for code, symptoms in check.explains.items()}
    in_group = {code: symptoms for check in checks() for code, symptoms in check.explains_in_group.items()}
    symptoms: set[_Found] = set()
    explained: dict[_Found, set[str]] = {}
    for cause in (each for each in found if each.finding.code in here.keys() | in_group.keys()):
        code = cause.finding.code
        group = _group_of(cause.by, peers)
        for other in found if cause not in symptoms else ():
            is_symptom = (other.host == cause.host and other.finding.code in here.get(code, ())) or (
                other.by in group and other.finding.code in in_group.get(code, ())
            )
            is_graver = _SEVERITIES.index(other.finding.severity) < _SEVERITIES.index(cause.finding.severity)
            if is_symptom and not is_graver and other.finding.code != code:
                symptoms.add(other)
                explained.setdefault(cause, set()).add(other.finding.code)
    return [each for each in found if each not in symptoms], explained


def _group_of(host: str, peers: Mapping[str, Sequence[str]]) -> set[str]:
    """Return the host and all servers that `peers` connects it to, directly or not, in either direction.

    So two replicas of a dead primary are one group.
    """
    group = {host}
    size = 0
    while size < (size := len(group)):
        for name, others in peers.items():
            if name in group or not group.isdisjoint(others):
                group |= {name, *others}
    return group


def _problem(
    found: Sequence[_Found], groups: Mapping[str, Sequence[str]], explained: Mapping[_Found, set[str]]
) -> Problem:
    """Merge findings of one kind into one problem, with their hosts, their evidence and one remedy.

    `groups` are the inventory's, for the remedy's --limit. `explained` has the codes of each finding's symptoms.
    The Problem also lists the hosts whose checks made the findings, which may not be those that have the problem.
    """
    hosts = list(dict.fromkeys(each.host for each in found))
    first = found[0].finding
    said: dict[str, list[str]] = {}
    for finding, by, host in found:
        subject = finding.subject if host == by else host
        said.setdefault(f"{subject}: {finding.message}", []).append(host)
    evidence = [
        text if len(where) >= len(hosts) or text.startswith(f"{where[0]}: ") else f"[{first_few(where)}] {text}"
        for text, where in said.items()
    ]
    remedy = for_all_hosts([each.finding.remedy for each in found], groups)
    explains = sorted({code for each in found for code in explained.get(each, ())})
    return Problem(first.code, first.severity, hosts, evidence, remedy, explains, [each.by for each in found])


def _summary(results: Sequence[Result], problems: Sequence[Problem]) -> str:
    """Return the closing line: how many servers were examined, what was found, and what could not be checked."""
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
    if young := [result.host for result in examined if result.counts.get("recently_started")]:
        said += f". Started a short while ago: {first_few(young)}"
    return f"{said}."
