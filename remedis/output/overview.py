"""Many hosts in few lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from remedis.core.results import Result, Table
from remedis.core.text import first_few, printable
from remedis.framework.views import Branch, Digest, Problem, Tree, View
from remedis.output.lines import SEVERITY_STYLES, Line, result_lines, table_lines
from remedis.toolkit.advice.merging import for_all_hosts, without_hosts

_MOST_HOSTS = 8
_MOST_EVIDENCE = 3


def folded_lines(results: Sequence[Result]) -> Iterator[Line]:
    alike: dict[object, list[Result]] = {}
    for result in results:
        alike.setdefault(_essence(result), []).append(result)
    for same in alike.values():
        findings = [
            replace(each[0], remedy=for_all_hosts([finding.remedy for finding in each]))
            for each in zip(*(result.findings for result in same), strict=True)
        ]
        hosts = ", ".join(result.host for result in same)
        yield from result_lines(replace(same[0], host=hosts, findings=findings), tables=True)
        if len(same) > 1 and same[0].diffs:
            yield Line(f"  The other {len(same) - 1} get the same edit, each in its own file.", "dim")


def _essence(result: Result) -> object:
    """What two hosts must share to be shown as one. Their files may have other names and other lines."""
    edits = [[line for line in diff.lines if re.match(r"[+-](?![+-]{2} )", line)] for diff in result.diffs]
    findings = [replace(finding, remedy=without_hosts(finding.remedy)) for finding in result.findings]
    return repr((result.status, result.message, result.changes, edits, findings, result.ignored))


def view_lines(view: View) -> Iterator[Line]:
    return _digest_lines(view) if isinstance(view, Digest) else _tree_lines(view)


def _digest_lines(digest: Digest) -> Iterator[Line]:
    urgent = [problem for problem in digest.problems if problem.severity != "info"]
    for problem in digest.problems:
        yield from _problem_lines(problem)
        if problem in urgent:
            yield Line("")
    yield Line(digest.summary, SEVERITY_STYLES[urgent[0].severity] if urgent else "", prose=True)
    if urgent:
        first = urgent[0]
        yield Line(printable(f"Do first: {first.code} on {first_few(first.hosts)}"), "bold", prose=True)
        if first.remedy:
            yield Line(printable(f"  $ {first.remedy}"), "bold")


def _problem_lines(problem: Problem) -> Iterator[Line]:
    style = SEVERITY_STYLES[problem.severity]
    heading = f"{problem.severity}: {problem.code} on {first_few(problem.hosts, _MOST_HOSTS)}"
    if problem.severity == "info" and len(problem.evidence) == 1:
        yield Line(printable(f"{heading}: {problem.evidence[0]}"), style, prose=True)
    else:
        yield Line(printable(heading), style, prose=True)
        for evidence in problem.evidence[:_MOST_EVIDENCE]:
            yield Line(printable(f"  {evidence}"), prose=True)
        if more := len(problem.evidence[_MOST_EVIDENCE:]):
            yield Line(f"  ... and {more:,} more; see --json", "dim")
    if problem.remedy:
        yield Line(printable(f"  $ {problem.remedy}"), "bold")


def _tree_lines(tree: Tree) -> Iterator[Line]:
    rows = [row for root in tree.roots for row in _rows(root, "", "")]
    padded = [row + [""] * (len(tree.header) - len(row)) for row in rows]
    return table_lines(Table("tree", dict.fromkeys(tree.header, "text"), padded))


def _rows(branch: Branch, lead: str, indent: str) -> Iterator[list[str]]:
    yield [lead + branch.cells[0], *branch.cells[1:]]
    for child in branch.children:
        if child is branch.children[-1]:
            yield from _rows(child, indent + "`- ", indent + "   ")
        else:
            yield from _rows(child, indent + "|- ", indent + "|  ")
