"""Names why a group is broken, from all its members' views. It runs once for each group, after the servers' checks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from remedis.core.errors import Failure
from remedis.core.results import Finding, Result
from remedis.core.text import command_line
from remedis.framework.context import PlanContext, Run, Scope
from remedis.inventory.fleet import Fleet
from remedis.server.session import Session
from remedis.toolkit.groups.causes import Cause, causes_of
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.roster import Roster, rosters_of
from remedis.toolkit.groups.survey import look

_GROUPS_AT_ONCE = 32


def add_causes(run: Run, results: Sequence[Result]) -> tuple[dict[Finding, set[str]], set[str]]:
    """Find why each group is broken, add those findings to `results`, and remove the findings that they explain.

    Return each added finding with the codes that it explains, and the hosts whose group was examined.
    Do nothing if any host's job is unfinished.
    """
    fleet = run.fleet
    by_host = {result.host: result for result in results}
    if not fleet or any(result.unfinished for result in results):
        return {}, set()
    silent = {result.host: result.message for result in results if result.status == "unreachable"}
    rosters = rosters_of([fleet.host(name) for name in run.named], fleet, run.network, silent)
    rosters = [roster for roster in rosters if roster.servers and by_host.keys() & roster.names]
    explained: dict[Finding, set[str]] = {}
    examined: set[str] = set()
    with ThreadPoolExecutor(_GROUPS_AT_ONCE) as pool:
        for roster, found in pool.map(lambda roster: (roster, _examine(run, fleet, roster, by_host)), rosters):
            if found is not None:
                explained |= found
                examined.update(roster.names)
    return explained, examined


def _examine(run: Run, fleet: Fleet, roster: Roster, by_host: Mapping[str, Result]) -> dict[Finding, set[str]] | None:
    """Find why one group is broken, add those findings to its hosts' results, and remove their symptoms.

    Return each added finding with the codes of its symptoms.
    If the group cannot be examined, return None, and add a "not-checked" finding unless a host has failed already.
    """
    results = [by_host[name] for name in roster.names if name in by_host]
    with closing(Session(run.network)) as session:
        context = PlanContext(run, fleet, session, roster.servers[0].host, roster.seeds, {}, Scope.ANY_GROUP)
        is_silent = not roster.sentinels and all(result.status == "unreachable" for result in results)
        try:
            if is_silent and not roster.servers[0].info:
                group = Group({member.name: member for member in roster.servers}, is_cluster=False)
            else:
                group = look(context)
            causes = causes_of(group, context)
        except Failure as failure:
            if not any(result.failed for result in results):
                results[0].findings.append(Finding("not-checked", "info", "group", f"could not be checked: {failure}"))
            return None
    explained = {}
    for cause in causes:
        finding = Finding(cause.code, cause.severity, cause.host, cause.evidence, _remedy(cause, roster, fleet))
        explained[finding] = {each.code for result in results for each in result.findings if _explains(cause, each)}
        for result in results:
            result.findings = [each for each in result.findings if not _explains(cause, each)]
    for finding in explained:
        own = (result for result in results if result.host == finding.subject and not result.same_as)
        next(own, results[0]).findings.append(finding)
    return explained


def _explains(cause: Cause, finding: Finding) -> bool:
    """Return whether a finding is only a symptom of this cause, and so can be hidden.

    A cause that is a warning hides no critical finding, since that decides the exit code.
    """
    return finding.code in cause.explains and (cause.severity == "critical" or finding.severity != "critical")


def _remedy(cause: Cause, roster: Roster, fleet: Fleet) -> str:
    """Return the command line that cures a cause, or an empty string if no task does."""
    if not cause.task:
        return ""
    listed = [host for host in (*(each.host for each in roster.servers), *roster.sentinels) if host.listed]
    hosts = [host for host in listed if host.name == cause.host and cause.task != "repair"] or listed
    selector: dict[str, object] = dict(hosts[0].selector)
    if "url" in selector:
        selector["url"] = [host.selector["url"] for host in hosts]
    elif len(hosts) > 1:  # `repair` finds the rest of a group from any one host
        whole = (group for group, names in fleet.groups.items() if {*names} == {host.name for host in hosts})
        selector["limit"] = min(whole, key=lambda group: (group == "all", group), default=hosts[0].name)
    return command_line(cause.task, **{**selector, **cause.flags})
