"""Many hosts in few lines."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from remedis.core.results import ColumnKind, Result, Table
from remedis.core.secrets import hide_secrets, without_secrets
from remedis.core.text import first_few, printable
from remedis.framework.views import Branch, Digest, Problem, Sentence, Sheet, Tree, View
from remedis.output.lines import SEVERITY_STYLES, Line, result_lines, table_lines
from remedis.toolkit.advice.merging import for_all_hosts, without_hosts

_MOST_HOSTS = 8
_MOST_EVIDENCE = 3
_WIDTH = 100
_TONES = {**SEVERITY_STYLES, "": "", "heading": "bold", "note": "dim", "command": "bold"}


def folded_lines(results: Sequence[Result], *, replies: bool = False) -> Iterator[Line]:
    """Yield the lines of the results, with hosts that have the same result shown as one.

    With `replies`, a server's reply that does not fit the status line is shown whole below it.
    """
    alike: dict[object, list[Result]] = {}
    for result in results:
        alike.setdefault(_essence(result), []).append(result)
    for same in alike.values():
        findings = [
            replace(each[0], remedy=for_all_hosts([finding.remedy for finding in each]))
            for each in zip(*(result.findings for result in same), strict=True)
        ]
        hosts = ", ".join(result.host for result in same)
        first = replace(same[0], host=hosts, findings=findings)
        reply = _reply_lines(first.reply)
        has_reply = first.reply is not None and not first.failed
        is_cut_short = len(reply) > 1 or first.message.endswith("...")
        if replies and has_reply and is_cut_short:
            yield from result_lines(replace(first, message=first.message.partition(": ")[0]), tables=True)
            yield from (Line(printable(f"  {line}")) for line in reply)
        else:
            yield from result_lines(first, tables=True)
        if len(same) > 1 and same[0].diffs:
            yield Line(f"  The other {len(same) - 1} get the same edit, each in its own file.", "dim")


def _reply_lines(reply: object) -> list[str]:
    """Return a server's whole reply as lines, with secrets hidden. A long list gets a line for each item."""
    if isinstance(reply, str):
        return hide_secrets(reply).rstrip("\r\n").replace("\r\n", "\n").split("\n")
    text = json.dumps(without_secrets(reply), ensure_ascii=False)
    if isinstance(reply, list) and len(text) > _WIDTH * 2 // 3:
        return [
            item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in without_secrets(reply)
        ]
    return [text]


def _essence(result: Result) -> object:
    """Return a value that is equal for results that can be shown as one.

    Of a diff, only the added and removed lines count. Of a remedy, the hosts do not count.
    """
    edits = [[line for line in diff.lines if re.match(r"[+-](?![+-]{2} )", line)] for diff in result.diffs]
    findings = [replace(finding, remedy=without_hosts(finding.remedy)) for finding in result.findings]
    return repr(
        (result.status, result.message, result.changes, edits, findings, result.ignored, result.reply, result.tables)
    )


def view_lines(view: View) -> Iterator[Line]:
    """Return the lines of a sheet, a digest or a tree."""
    if isinstance(view, Sheet):
        return _sheet_lines(view)
    return _digest_lines(view) if isinstance(view, Digest) else _tree_lines(view)


def _sheet_lines(sheet: Sheet) -> Iterator[Line]:
    """Yield a sheet's sentences and tables, with an empty line around each table that has rows."""
    is_after_table = False
    for number, part in enumerate(part for part in sheet.parts if isinstance(part, Sentence) or part.rows):
        if is_after_table or (number and isinstance(part, Table)):
            yield Line("")
        is_after_table = isinstance(part, Table)
        if isinstance(part, Table):
            yield from table_lines(part)
        elif part.tone == "command":
            yield Line(printable(f"  $ {part.text}"), _TONES[part.tone])
        else:
            yield Line(printable(part.text), _TONES[part.tone], prose=True, indent=2)


def _digest_lines(digest: Digest) -> Iterator[Line]:
    """Yield each problem, the summary, and what to do first if any problem is more than a note."""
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
    """Yield the lines of one problem of `doctor`: heading, up to three pieces of evidence, symptoms and remedy."""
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
    if problem.explains:
        yield Line(printable(f"  This explains: {', '.join(problem.explains)}"), "dim", prose=True)
    if problem.remedy:
        yield Line(printable(f"  $ {problem.remedy}"), "bold")


def _tree_lines(tree: Tree) -> Iterator[Line]:
    """Yield the lines of the tree as a table, with dispensable columns dropped until it fits in 100 characters.

    A last line names the dropped columns.
    """
    rows = [row for root in tree.roots for row in _rows(root, "", "")]
    padded = [row + [""] * (len(tree.header) - len(row)) for row in rows]
    left_out: list[str] = []
    for spare in (*tree.dispensable, None):
        kept = [index for index, name in enumerate(tree.header) if name not in left_out]
        columns: dict[str, ColumnKind] = {
            tree.header[index]: "count" if tree.header[index] in tree.numbers else "text" for index in kept
        }
        table = Table("tree", columns, [[row[index] for index in kept] for row in padded])
        layouts = [list(table_lines(table, gap)) for gap in (2, 1)]
        fitting = [lines for lines in layouts if all(len(line.text) <= _WIDTH for line in lines)]
        if fitting or not spare:
            yield from (fitting or layouts)[0]
            break
        left_out.append(spare)
    if left_out:
        yield Line(f"To fit {_WIDTH} columns, only --json has: {', '.join(left_out)}.", "dim")


def _rows(branch: Branch, lead: str, indent: str) -> Iterator[list[str]]:
    """Yield the cells of a branch and of all below it, with the tree's lines drawn in the first cell.

    `lead` goes before the branch's own first cell, and `indent` before the lines of its children.
    """
    yield [lead + branch.cells[0], *branch.cells[1:]]
    for child in branch.children:
        if child is branch.children[-1]:
            yield from _rows(child, indent + "`- ", indent + "   ")
        else:
            yield from _rows(child, indent + "|- ", indent + "|  ")
