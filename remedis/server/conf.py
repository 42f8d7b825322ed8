"""redis.conf, read as a server reads it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from remedis.core.errors import FileAccessError, UnusableConfig
from remedis.core.text import parse_name, quote

MAX_INCLUDE_DEPTH = 16
MAX_FILES = 1000

_WORD = re.compile(r"""([^\s"']*)(?:("(?:[^"\\]|\\.)*")|'((?:\\'|[^'])*+)')?(?:\s+|$)""", re.ASCII)
_ALIASES = {
    "commandlog-execution-slower-than": "slowlog-log-slower-than",
    "commandlog-slow-execution-max-len": "slowlog-max-len",
    "lua-time-limit": "busy-reply-threshold",
    "primaryauth": "masterauth",
    "primaryuser": "masteruser",
}


def canonical(name: str) -> str:
    """Return the one name that remedis uses for a setting with aliases: `replicaof` for `slaveof`."""
    name = name.lower().replace("slave", "replica").replace("ziplist", "listpack")
    return _ALIASES.get(name, name)


def split_words(line: str) -> list[str]:
    """Split a redis.conf line into words, without their quotes. Raise ValueError if the quotes are unbalanced.

    A comment line has no words. A # starts a comment only at the start of a line.
    """
    line = line.strip(" \t\r\n")
    words = []
    position = 0
    while position < len(line) and not line.startswith("#"):
        if not (word := _WORD.match(line, position)) or word.end() == position:
            raise ValueError("its quotes are unbalanced")
        quoted = parse_name(word[2]).decode(errors="surrogateescape") if word[2] else ""
        words.append(word[1] + quoted + (word[3] or "").replace("\\'", "'"))
        position = word.end()
    return words


def join_words(words: list[str]) -> str:
    """Return words as a line of redis.conf, quoted where they need it."""
    return " ".join(
        word if re.fullmatch(r"[!#-&(-\[\]-~]+", word) else quote(word.encode(errors="surrogateescape"))
        for word in words
    )


def options_as_text(arguments: list[str]) -> str:
    """Return a server's `--name value` arguments as redis.conf lines. A name and its value may share one argument."""
    lines: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--"):
            lines.append(argument[2:].split())
        elif lines:
            lines[-1].append(argument)
    return "".join(join_words(words) + "\n" for words in lines)


def lines_of(text: str) -> list[str]:
    """Return a text's lines with their endings. Only a line feed ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


@dataclass(frozen=True)
class Directive:
    """One line of a config file that sets something."""

    name: str  # canonical
    arguments: list[str]
    path: str
    index: int  # of its line, from 0

    @property
    def place(self) -> str:
        """Its file and its line, as `file:line`."""
        return f"{self.path}:{self.index + 1}"


def directives_in(text: str, path: str) -> Iterator[Directive]:
    """Yield a Directive for each line of a config file's text that is not blank or a comment.

    Raise UnusableConfig for unbalanced quotes or a byte order mark. `path` is where the text comes from.
    """
    for index, line in enumerate(lines_of(text)):
        try:
            words = split_words(line)
        except ValueError as error:
            raise UnusableConfig(f"the server could not start with line {path}:{index + 1}: {error}") from None
        if line.startswith("\ufeff"):
            raise UnusableConfig(f"the server could not start with {path}: it begins with a byte order mark")
        if words:
            yield Directive(canonical(words[0]), words[1:], path, index)


@dataclass
class Configuration:
    """A main file and all that it includes."""

    main: str
    texts: dict[str, str] = field(default_factory=dict)
    directives: list[Directive] = field(default_factory=list)

    @classmethod
    def load(
        cls, main: str, read: Callable[[str], str], expand: Callable[[str], list[str]], working_folder: str
    ) -> "Configuration":
        """Read a config file and all that it includes. Raise FileAccessError if the includes nest without end.

        `read` returns a file's text, and `expand` a glob's paths. `working_folder` is the server's current folder,
        for relative includes. Before the first `dir` line, the folder that the server started in is guessed.
        """
        configuration = cls(main)
        folder: PurePosixPath | None = None

        def visit(path: str, depth: int) -> None:
            """Add a file's directives and those of its includes. Raise FileAccessError if they nest without end."""
            nonlocal folder
            if (
                depth > MAX_INCLUDE_DEPTH
                or len(configuration.directives) > 10**6
                or len(configuration.texts) > MAX_FILES
            ):
                raise FileAccessError(f"{path} is included too deeply, or includes itself")
            if path not in configuration.texts:
                configuration.texts[path] = read(path)
            found = list(directives_in(configuration.texts[path], path))
            for directive in found:
                configuration.directives.append(directive)
                if directive.name == "dir" and directive.arguments:
                    named = PurePosixPath(directive.arguments[0])
                    folder = named if named.is_absolute() else PurePosixPath(working_folder)
                elif directive.name == "include" and directive.arguments:
                    moves = any(other.name == "dir" and other.arguments not in (["."], ["./"]) for other in found)
                    start = (
                        PurePosixPath(main).parent if moves and main.startswith("/") else PurePosixPath(working_folder)
                    )
                    pattern = str((folder or start) / directive.arguments[0])
                    for included in expand(pattern) if re.search(r"[*?\[]", pattern) else [pattern]:
                        visit(included, depth + 1)

        visit(main, 0)
        return configuration

    def all(self, name: str) -> list[Directive]:
        """Return the directives that set `name` or an alias of it, in all files, in the server's order."""
        return [directive for directive in self.directives if directive.name == canonical(name)]

    def value(self, name: str) -> str | None:
        """Return a setting's value in the files, or None if no line sets it.

        The last line wins, except for `save` and `client-output-buffer-limit`, whose lines add up.
        """
        if not (lines := self.all(name)):
            return None
        if name == "save":
            points: list[str] = []
            for line in lines:
                points = [] if line.arguments == [""] else points + line.arguments
            return " ".join(points)
        if name == "client-output-buffer-limit":
            return " ".join(word for line in lines for word in line.arguments)
        return " ".join(lines[-1].arguments)
