"""Edits to the text of config files. Nothing here touches a file or a server."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import zip_longest

from remedis.core.assets import render
from remedis.core.results import Diff, Finding
from remedis.core.text import HIDDEN, is_secret
from remedis.server.conf import Configuration, Directive, canonical, directives_in, join_words, lines_of
from remedis.toolkit.config import buffer_limits, guard
from remedis.toolkit.config.goals import Goal

_TEMPLATE = "redis-block.conf.j2"
_OPENING_COMMENTS = re.compile(r"(\s*#.*\n)*")
_MANAGED = re.compile(
    r"ansible[ _-]managed|(managed|generated) (by|with|via) (ansible|puppet|chef|salt)", re.IGNORECASE
)
# Settings whose lines add up, and how many words make a line that Redis 6 accepts.
_ADDITIVE = {"save": 2, buffer_limits.NAME: 4}
_SEVERAL_WORDS = {
    "bind",
    "latency-tracking-info-percentiles",
    "oom-score-adj-values",
    "shutdown-on-sigint",
    "shutdown-on-sigterm",
}


class Draft:
    """Changes to a configuration's files, line by line."""

    def __init__(self, configuration: Configuration) -> None:
        """Start from the lines of the configuration's files, with no change yet."""
        self._configuration = configuration
        self._lines = {path: lines_of(text) for path, text in configuration.texts.items()}
        self._added: list[str] = []

    def set(self, goal: Goal, may_edit: Callable[[str], bool]) -> None:
        """Give a setting its goal's value in the draft, by changing the line that counts or by adding lines.

        A line in an included file is changed only for a goal of `harden`'s baseline where `may_edit(path)` is true.
        Otherwise a line at the end of the main file overrides it.
        For `save` and client-output-buffer-limit, whose lines add up, outdated lines go and new ones are added.
        """
        main = self._configuration.main
        lines = self._configuration.all(goal.name)
        if width := _ADDITIVE.get(goal.name):
            words = goal.value.split()
            groups = [words[start : start + width] for start in range(0, len(words), width)]
            for line in lines:
                superseded = goal.name == "save" or line.arguments[:1] in [group[:1] for group in groups]
                if line.path == main and superseded and len(line.arguments) <= width:
                    self._lines[main][line.index] = ""
            if goal.name == "save":
                self.add(["save", ""])  # which clears the points of earlier files, and the server's own
            for group in groups:
                self.add([goal.name, *group])
            return
        arguments = (goal.value.split() or [""]) if goal.name in _SEVERAL_WORDS else [goal.value]
        # Other servers may share an included file. They can share the baseline too, but not one host's own value.
        if lines and (lines[-1].path == main or (not goal.exact and may_edit(lines[-1].path))):
            self.rewrite(lines[-1], arguments)
        else:
            self.add([goal.name, *arguments])

    def rewrite(self, line: Directive, arguments: list[str]) -> None:
        """Replace the arguments of a line in the draft, and keep its name, indent and line ending."""
        old = self._lines[line.path][line.index]
        self._lines[line.path][line.index] = re.sub(
            r"^(\s*\S+[ \t]*).*?(\r?\n?)$",
            lambda parts: (parts[1] if parts[1][-1].isspace() else parts[1] + " ") + join_words(arguments) + parts[2],
            old,
            count=1,
        )

    def extend(self, line: Directive, words: list[str]) -> None:
        """Append words to a line."""
        old = self._lines[line.path][line.index]
        self._lines[line.path][line.index] = " ".join([old.rstrip(), *words]) + old[len(old.rstrip("\r\n")) :]

    def remove(self, line: Directive) -> None:
        """Remove a line."""
        self._lines[line.path][line.index] = ""

    def add(self, words: list[str]) -> None:
        """Add a line of these words at the end of the main config file."""
        self._added.append(join_words(words))

    def texts(self) -> dict[str, str]:
        """Return the files that change, with their new text."""
        texts = {path: "".join(lines) for path, lines in self._lines.items()}
        if self._added:
            text = texts[self._configuration.main]
            block = render(_TEMPLATE, lines=self._added, with_heading=_heading() not in text)
            if text and not text.endswith("\n"):
                block = "\n" + block
            texts[self._configuration.main] = text + (block.replace("\n", "\r\n") if "\r\n" in text else block)
        return {path: text for path, text in texts.items() if text != self._configuration.texts[path]}


def lines_for(name: str, directives: Sequence[Directive]) -> list[Directive]:
    """Return the lines that set the setting `name`. For a name such as `user app`, return that ACL user's lines."""
    if user := guard.user_of(name):
        return [line for line in directives if line.name == "user" and line.arguments[:1] == [user]]
    return [line for line in directives if line.name == canonical(name)]


def revert(text: str, backup: str, written: Mapping[str, str]) -> str:
    """Return a config file's `text` with the lines of some settings put back as in `backup`, its older text.

    `written` has those settings, each with the value that remedis wrote. Other edits stay.
    """
    now, then = lines_of(text), lines_of(backup)
    ours_now, ours_then = (
        {
            line.index
            for name, value in written.items()
            for line in lines_for(name, directives)
            if buffer_limits.overlap(name, value, " ".join(line.arguments))
        }
        for directives in (list(directives_in(text, "")), list(directives_in(backup, "")))
    )
    # Each line returns to its old place, since what it means depends on the includes around it.
    matcher = difflib.SequenceMatcher(None, [line.strip() for line in then], [line.strip() for line in now])
    lines = []
    for _, old_start, old_end, start, end in matcher.get_opcodes():
        old, new = range(old_start, old_end), range(start, end)
        for old_index, index in zip_longest(old, new):
            lines += [then[old_index]] if old_index in ours_then else []
            lines += [now[index]] if index is not None and index not in ours_now else []
    reverted = "".join([line.removesuffix("\n") + "\n" for line in lines[:-1]] + lines[-1:])
    heading = _heading()
    return re.sub(rf"\r?\n{re.escape(heading)}\r?\n\Z", "", reverted) if heading not in backup else reverted


def diff(path: str, old: str, new: str) -> Diff:
    """Return a file's diff with its secrets hidden. It has no lines of context, which could hold secrets too."""
    before, after = ([line.rstrip("\r\n") for line in lines_of(text)] for text in (old, new))
    lines = difflib.unified_diff(before, after, path, path, n=0, lineterm="")
    return Diff(path, [_hide_secrets(line) for line in lines])


def managed_file_warning(path: str, old: str, new: str) -> Iterator[Finding]:
    """Yield a warning if the file says that a tool such as Ansible writes it, with the lines for its template."""
    opening = _OPENING_COMMENTS.match(old)
    if not (opening and (mark := _MANAGED.search(opening[0]))):
        return
    added = [line[1:].strip() for line in diff(path, old, new).lines[2:] if line.startswith("+")]
    if settings := "; ".join(line for line in added if line and not line.startswith("#")):
        message = f'says "{mark[0]}", so that tool will undo this edit. Put these lines in its template: {settings}'
        yield Finding("managed-file", "warning", path, message)


def _hide_secrets(line: str) -> str:
    """Return a line of a diff with its passwords and other secrets hidden."""
    name = (line[1:].split() or [""])[0].lower().strip("\"'")
    if line.startswith(("---", "+++", "@@")):
        return line
    if name == "user":
        return re.sub(r"""(?<=\s)("[<>#!](\\.|[^"\\])*"|'[<>#!][^']*'|[<>#!]\S+)""", HIDDEN, line)
    if name == "loadmodule" and len(words := line[1:].split()) > 2:
        return f"{line[0]}{name} {words[1]} {HIDDEN}"  # a module's arguments can hold passwords
    if name.startswith("#"):
        return f"{line[0]}# {HIDDEN}" if is_secret(line.lower()) else line
    return f"{line[0]}{name} {HIDDEN}" if is_secret(name) or name == "rename-command" else line


@cache
def _heading() -> str:
    """Return the comment that stands above the lines which remedis adds to a file."""
    return render(_TEMPLATE, lines=[], with_heading=True).strip()
