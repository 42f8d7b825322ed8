"""A saved plan: lines of text for a colleague to read and diff, and a checksum of them all at the end."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, TextIO

from remedis.core.destinations import check_destination, first_bytes
from remedis.core.errors import UsageError
from remedis.core.files import replacing_text, version_of
from remedis.core.results import Finding, Result
from remedis.core.secrets import hide_secrets, without_secrets
from remedis.core.text import printable, show_all
from remedis.state.plan import Plan, PlanSection

VERSION = 2
_SIGNATURE = "remedis-plan "
_CHECKSUM = "sha256: "
_ITEM = "  "
_PAGE = 2000
_LONGEST_LINE = 2**25

# Gives the lines that tell a reader what a step would do.
Explain = Callable[[Result], Iterable[str]]


@dataclass(frozen=True)
class PlanSource:
    """What was planned, so that `apply` can run it."""

    task: str  # or "play"
    options: dict[str, Any]
    fleet: dict[str, Any]  # the shared flags that select its hosts again
    playbook_sha256: str = ""
    # The inventory as seen from the working folder, so that the plan applies in another clone of the repository.
    relative_inventory: str = ""

    @property
    def fleet_here(self) -> dict[str, Any]:
        """The saved flags that select the plan's hosts, with the inventory's path as it exists on this machine.

        The relative path is tried first, then the original one. If neither exists, the inventory is None.
        """
        if "inventory" not in self.fleet:
            return self.fleet
        paths = filter(None, [self.relative_inventory, self.fleet["inventory"]])
        # Without either, the usual search finds this clone's. The servers' identity is checked in any case.
        return {**self.fleet, "inventory": next((path for path in paths if Path(path).exists()), None)}


def check_plan_destination(path: Path) -> None:
    """Raise UsageError unless --save-plan may write to `path`: the file must be new, empty or an earlier plan."""
    check_destination("--save-plan", path)
    if (start := first_bytes(path)) and _SIGNATURE.encode() not in start:
        raise UsageError(f"--save-plan: {path} exists and is not a plan; choose another file")


def save_plan(path: Path, plan: Plan, source: PlanSource, who: str, explain: Explain) -> None:
    """Write the plan and its checksum atomically. Raise UsageError, and write nothing, if it holds a secret.

    `who` is the operator. `explain` turns a section's result into comment lines for the reader.
    """
    checksum = hashlib.sha256()
    with replacing_text(path) as file:
        for text in _lines(plan, source, who, explain):
            if hide_secrets(text) != text:
                raise UsageError(f"{path} was not written: a key or an address in the plan holds a value from a vault")
            if text:
                checksum.update(text.encode() + b"\n")
            file.write(text + "\n")
        file.write(f"{_CHECKSUM}{checksum.hexdigest()}\n")


def _lines(plan: Plan, source: PlanSource, who: str, explain: Explain) -> Iterator[str]:
    """Yield the text of a plan's file up to its checksum, a line or a page of items at a time.

    `who` is the operator. `explain` turns a section's result into comment lines for the reader.
    """
    yield f"{_SIGNATURE}{VERSION}"
    yield "# `remedis apply` does at most what this file lists. It refuses a file that has been edited."
    yield _entry("made", {"at": datetime.fromtimestamp(plan.made_at, UTC).isoformat(), "by": who})
    yield _entry("run", asdict(source))
    # Hosts finish in any order.
    for section in sorted(plan.sections, key=lambda s: (plan.sections_for(s.task, s.options)[0].number, s.host)):
        yield ""
        yield _entry("step", {"task": section.task, "host": section.host, "options": without_secrets(section.options)})
        if section.problem:
            yield _entry("problem", section.problem)
        yield _entry("keyspace", {"identity": section.identity, "clock_ms": section.clock_ms, "unread": section.unread})
        if section.goal is not None:
            yield _entry("goal", section.goal)
        if section.findings or section.seen:
            findings = [asdict(finding) for finding in section.findings]
            yield _entry("seen", without_secrets({"counts": section.seen, "findings": findings}))
        if section.result:
            yield from (f"# {printable(note)}".rstrip() for note in explain(section.result))
        for (db, rule), pages in groupby(plan.sorted_pages(section), attrgetter("db", "rule")):
            yield _entry("items", {"db": db, "rule": rule})
            for page in pages:
                yield _ITEM + f"\n{_ITEM}".join(show_all(page.items))
    yield ""


def _entry(name: str, value: object) -> str:
    """Return one line of a plan file: a name, and its value as JSON."""
    return f"{name}: {json.dumps(value)}"


def load_plan(path: Path) -> tuple[Plan, PlanSource]:
    """Return (the saved plan, a PlanSource with the task, options and host flags that made it).

    Raise UsageError if the file is unreadable, damaged or edited.
    The last result is cached, so loading an unchanged file again returns the same Plan object.
    """
    return _load(path, version_of(path))


@lru_cache(maxsize=1)
def _load(path: Path, _version: object) -> tuple[Plan, PlanSource]:
    """Read a plan, or raise UsageError. `_version` is only a cache key, so a changed file is read again."""
    plan = Plan()
    try:
        with path.open(encoding="utf-8-sig") as file:
            return plan, _Reader(path, plan).read(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, so it is no plan, or it is damaged") from None


class _Reader:
    """Fills a plan from a file. Line endings and blank lines do not count, since editors and git change them."""

    def __init__(self, path: Path, plan: Plan) -> None:
        """Prepare to fill `plan`, with no entries or items read yet. `path` names the file in errors."""
        self._path = path
        self._plan = plan
        self._entries: dict[str, Any] = {}  # the last of each kind
        self._items: list[str] = []

    def read(self, file: TextIO) -> PlanSource:
        """Fill the plan from the file, and return the PlanSource: the task, options and host flags that made it.

        Raise UsageError if the file is no plan, cut short or edited.
        The file's checksum becomes the plan's id.
        """
        checksum = hashlib.sha256()
        stated = None
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if not (text := line.rstrip()):
                continue
            if not self._entries:
                self._check_signature(text)
            elif stated is not None:
                raise self._damaged(f"line {number:,} comes after its checksum")
            elif text.startswith(_CHECKSUM):
                stated = text.removeprefix(_CHECKSUM)
                continue
            elif line.endswith("\n"):
                self._take(text, number)
            checksum.update(text.encode() + b"\n")
        if stated is None:
            raise self._damaged("it was cut short, and has no checksum")
        if stated != checksum.hexdigest() or "run" not in self._entries:
            raise self._damaged("it does not match its checksum")
        self._store_items()
        self._plan.id = stated
        source: PlanSource = self._entries["run"]
        return source

    def _check_signature(self, text: str) -> None:
        """Check `text`, the file's first line, and note the version of the format that it states.

        Raise UsageError if the file is no plan, or is from a newer remedis.
        """
        if not re.fullmatch(rf"{_SIGNATURE}[0-9]{{1,9}}", text):
            raise UsageError(f"{self._path} is not a plan; --save-plan writes one")
        if (version := int(text.removeprefix(_SIGNATURE))) > VERSION:
            raise UsageError(f"{self._path} was written by a newer remedis (format {version}); upgrade this one")
        self._entries["version"] = version

    def _take(self, text: str, number: int) -> None:
        """Handle line `number` of the file: collect an item, skip a comment, or apply a `name: JSON` entry to the plan.

        Raise UsageError if the line is malformed.
        """
        try:
            if text.startswith(_ITEM):
                self._items.append(text.removeprefix(_ITEM))
                if len(self._items) >= _PAGE:
                    self._store_items()
            elif not text.startswith("#"):
                self._store_items()
                name, _, value = text.partition(": ")
                self._take_entry(name, json.loads(value))
        except (ValueError, TypeError, LookupError, RecursionError):
            raise self._damaged(f"line {number:,} cannot be read") from None

    def _take_entry(self, name: str, value: Any) -> None:
        """Apply one `name: value` line to the plan, and remember it for the lines that follow.

        `made` sets the plan's time, and `keyspace` adds a section for the last `step`.
        `goal` and `seen` fill that section. `items` gives the database and the rule of the items that follow.
        """
        if name == "made":
            self._plan.made_at = datetime.fromisoformat(value["at"]).timestamp()
        elif name == "run":
            value = PlanSource(**value)
        elif name == "keyspace":
            problem = self._entries.pop("problem", "")
            value = self._plan.add_section(PlanSection(**self._entries["step"], **value, problem=problem))
        elif name == "goal":
            self._entries["keyspace"].goal = value
        elif name == "seen":
            section = self._entries["keyspace"]
            section.seen = dict(value["counts"])
            section.findings = [Finding(**finding) for finding in value["findings"]]
        elif name == "items":
            value = int(value["db"]), int(value["rule"])
        self._entries[name] = value

    def _store_items(self) -> None:
        """Add the items that have been read to the plan, and begin a new page."""
        if self._items:
            db, rule = self._entries["items"]
            self._plan.add_shown(self._entries["keyspace"], db, rule, self._items)
            self._items = []

    def _damaged(self, cause: str) -> UsageError:
        """Return the error for a plan file that is damaged or was edited."""
        return UsageError(f"{self._path} is damaged or was edited: {cause}. Make the plan again.")
