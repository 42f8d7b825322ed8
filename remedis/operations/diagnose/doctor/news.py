"""--notify: what is new since the last post, and what is resolved."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from remedis.core.results import Result
from remedis.core.text import count, first_few
from remedis.framework.context import Run
from remedis.framework.views import Digest
from remedis.operations.diagnose.doctor.catalog import CAUSES, checks
from remedis.state.posted import Problems, note_posted, posted_to
from remedis.toolkit.advice.notices import TrackedNotice, abridged, escape_markup_in_line

_UNEXAMINED = "not-examined"


def notices_of(
    run: Run, urls: Sequence[str], results: Sequence[Result], digest: Digest, in_examined_groups: Collection[str]
) -> Iterator[TrackedNotice]:
    """Yield a notice for each URL with what is new, worse or resolved since its last post, if anything is.

    Once a notice is posted, its problems are recorded in the state folder, so that they are not posted again.
    A host that cannot be examined is a problem too. A problem whose check could not run does not count as resolved.
    Nor does a group's cause, unless its host is one of `in_examined_groups`.
    """
    listed = {host.name: host.endpoint.identity for host in (run.fleet.usable if run.fleet else ())}
    servers = {result.host: listed.get(result.host, result.host) for result in results if not result.same_as}
    names = {server: name for name, server in servers.items()}
    now: dict[tuple[str, str], str] = {}
    for result in results:
        if result.failed:
            now[servers[result.host], _UNEXAMINED] = "critical"
        for finding in sorted(result.findings, key=lambda finding: finding.severity == "critical"):
            if finding.severity != "info":
                now[servers[result.host], finding.code] = finding.severity
    unknown = {(servers[result.host], code) for result in results for code in _not_checked(result)}
    unknown |= {(server, code) for server in names for problem in digest.problems for code in problem.explains}
    unknown |= {(server, code) for server, name in names.items() if name not in in_examined_groups for code in CAUSES}
    examined = {servers[result.host] for result in results if result.status == "ok" and not result.unfinished}
    for number, url in enumerate(urls, 1):
        before = posted_to(run.state, url)
        new = {at: severity for at, severity in now.items() if before.get(at) not in (severity, "critical")}
        resolved = {at: was for at, was in before.items() if at[0] in examined and at not in now and at not in unknown}
        lines = _new_lines({(names[server], code) for server, code in new}, results, digest)
        ends = _resolved_lines(resolved, names)
        if lines or ends:
            parts = [f"{count(len(lines), 'new problem')}"] * bool(lines) + [f"{len(ends):,} resolved"] * bool(ends)
            text = [escape_markup_in_line(line) for line in (*abridged(lines), *abridged(ends))]
            remember = partial(note_posted, run.state, url, new, resolved)
            title = f"remedis doctor: {', '.join(parts)}"
            yield TrackedNotice([url], title, text, "critical" in new.values(), number, remember)


def _not_checked(result: Result) -> list[str]:
    """Return the finding codes of the checks that could not run, whose problems must not count as resolved."""
    names = {finding.subject for finding in result.findings if finding.code == "not-checked"}
    return [code for check in checks() if check.name in names for code in check.codes]


def _new_lines(new: set[tuple[str, str]], results: Sequence[Result], digest: Digest) -> list[str]:
    """Return a notice's line for each warning or critical problem in `new`, which is a set of (host, code).

    Hosts that newly cannot be examined come first, with a line each.
    """
    lines = [f"Critical: {r.host} cannot be examined: {r.message}" for r in results if (r.host, _UNEXAMINED) in new]
    for problem in digest.problems:
        if problem.severity != "info" and any((host, problem.code) in new for host in problem.found_on):
            heading = f"{problem.severity.title()}: {problem.code} on {first_few(problem.hosts)}"
            lines.append(f"{heading}: {problem.evidence[0]}")
    return lines


def _resolved_lines(resolved: Problems, names: Mapping[str, str]) -> list[str]:
    """Return a line for each problem that has gone since the last post. `names` maps server identities to hosts."""
    hosts: dict[str, list[str]] = defaultdict(list)
    for server, code in resolved:
        hosts[code].append(names[server])
    return [
        f"Resolved: {first_few(where)} can be examined again"
        if code == _UNEXAMINED
        else f"Resolved: {code} on {first_few(where)}"
        for code, where in hosts.items()
    ]
