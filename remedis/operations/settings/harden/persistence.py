"""The ways to make settings survive a restart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from remedis.core.errors import CommandError, FileAccessError, FileChanged
from remedis.core.results import Change, Diff, Finding
from remedis.framework.context import ApplyContext, PlanContext
from remedis.server.conf import Configuration
from remedis.toolkit.config import guard, ledger, risks
from remedis.toolkit.config.borrowed import rewrite_config
from remedis.toolkit.config.edits import diff, lines_for, managed_file_warning
from remedis.toolkit.config.files import NO_FILE, ConfigFiles, Edit
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.ledger import HardenRecord, Undo

_EDIT_ATTEMPTS = 20


@dataclass
class PersistOutcome:
    """What persisting does, or would do."""

    verdict: str  # for the result's message
    effects: list[Change | Diff] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)

    def add_edit(self, path: str, old: str, new: str) -> None:
        """Add a file's diff, and a warning if another tool manages that file."""
        self.effects.append(diff(path, old, new))
        self.notes += managed_file_warning(path, old, new)

    def findings(self) -> Iterator[Finding]:
        """Yield a critical finding for each reason why settings are not persisted, and then the notes."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.obstacles.items():
            by_reason.setdefault(reason, []).append(name)
        for reason, names in by_reason.items():
            message = f"will not survive a restart: {reason}. --persist none accepts that."
            yield Finding("not-persisted", "critical", ", ".join(names), message)
        yield from self.notes


class LiveOnly:
    """Saves nothing, for --persist none. It is the base of the classes that save settings and update the record."""

    def __init__(self, context: PlanContext, record: HardenRecord) -> None:
        self.context = context
        self.record = record

    def plan(self, goals: Sequence[Goal]) -> PersistOutcome:
        """Return the outcome "live only", since nothing would be saved."""
        return PersistOutcome("live only")

    def apply(self, goals: Sequence[Goal], undo: Undo, context: ApplyContext) -> PersistOutcome:
        """Save nothing, and return the outcome "live only"."""
        return PersistOutcome("live only")

    def settle(self, goals: Sequence[Goal], outcome: PersistOutcome, *, proven: bool) -> PersistOutcome:
        """Mark the goals that have no obstacle in `outcome` as saved in the record, and return `outcome`.

        `proven` is False if something that we cannot see, such as the command line, may override them at a restart.
        """
        record = self.record
        saved = {goal.name for goal in goals} - outcome.obstacles.keys()
        newly = saved & set(record.unsaved)
        record.unsaved = [name for name in record.unsaved if name not in saved]
        record.unproven = sorted(set(record.unproven) - saved if proven else {*record.unproven, *newly})
        return outcome

    def overrides(self, goals: Sequence[Goal]) -> dict[str, str]:
        """Return a reason, by setting name, for each goal that an earlier run saved and that a restart lost even so."""
        reason = (
            "it was saved before, and is wrong again since a restart. Look for it on the command line or in an "
            "included file; the next restart that keeps it clears this"
        )
        return {goal.name: reason for goal in goals if goal.name in self.record.overridden}

    def live_only(self, goals: Sequence[Goal]) -> dict[str, str]:
        """Return the goals' settings that CONFIG REWRITE silently leaves out on this release, each with the reason."""
        release = self.context.server.release
        return {goal.name: reason for goal in goals if (reason := risks.live_only(goal.name, release))}


class BlindRewrite(LiveOnly):
    """Saves settings by CONFIG REWRITE, where the files cannot be seen. `forced` runs it even if that looks unsafe."""

    def __init__(self, context: PlanContext, record: HardenRecord, *, forced: bool) -> None:
        """Set up for the job's server. `forced` is --persist rewrite, which goes ahead despite any foreseen risk."""
        super().__init__(context, record)
        self._forced = forced

    def plan(self, goals: Sequence[Goal]) -> PersistOutcome:
        """Return which of ACL SAVE and CONFIG REWRITE would run, and which settings would stay unsaved.

        Unless forced, they run only for settings that the record lists as unsaved, and a risky rewrite is an obstacle.
        """
        outcome = PersistOutcome("persistence not verified", obstacles=self.overrides(goals) | self.live_only(goals))
        savable = [goal.name for goal in goals if not self.live_only([goal])]
        pending = [name for name in savable if self._forced or name in self.record.unsaved]
        if not pending:
            return outcome
        main = self.context.server.about.get("config_file")
        in_acl_file = [name for name in pending if guard.user_of(name) and self._acl_file]
        if in_acl_file:
            outcome.effects.append(Change(self._acl_file, None, "ACL SAVE"))
        if not (pending := [name for name in pending if name not in in_acl_file]):
            return outcome
        if not main:
            outcome.obstacles |= dict.fromkeys(pending, NO_FILE)
        elif not self._forced and (risk := next(risks.foreseen(self.context.server), None)):
            reason = (
                f"CONFIG REWRITE was not run, because {risk}. Set ansible_connection so that remedis can edit "
                "the file, or check the file and force it with --persist rewrite"
            )
            outcome.obstacles |= dict.fromkeys(pending, reason)
        else:
            outcome.effects.append(Change(main, None, "CONFIG REWRITE"))
        return outcome

    def apply(self, goals: Sequence[Goal], undo: Undo, context: ApplyContext) -> PersistOutcome:
        """Run the planned ACL SAVE and CONFIG REWRITE. A refusal becomes an obstacle in the outcome.

        The outcome warns that the rewritten file may show its passwords to all.
        `undo` is marked as rewritten and stored first. The goals that were saved are marked so in the record.
        """
        outcome = self.plan(goals)
        server = context.server
        for effect in list(outcome.effects):
            assert isinstance(effect, Change)
            undo.rewritten = True
            ledger.save(context.records, context.server, self.record)
            try:
                if effect.after == "ACL SAVE":
                    server.call("ACL", "SAVE")
                else:
                    rewrite_config(context, server)
            except CommandError as refusal:
                outcome.effects.remove(effect)
                reason = (
                    f"{effect.after} failed ({refusal}); make the file's folder writable, "
                    "or change the file at its source"
                )
                outcome.obstacles |= {
                    goal.name: reason for goal in goals if self._forced or goal.name in self.record.unsaved
                }
        if outcome.effects and any(server.setting(name) for name in ("requirepass", "masterauth")):
            message = "CONFIG REWRITE can leave the file readable by all, with its passwords; check its mode"
            outcome.notes.append(Finding("file-mode", "warning", server.about["config_file"], message))
        return self.settle(goals, outcome, proven=False)

    @property
    def _acl_file(self) -> str:
        """The path of the server's ACL file, or '' if it has none."""
        return self.context.server.config("aclfile").get("aclfile", "")


class FileEdit(LiveOnly):
    """Saves settings by the smallest edit of the config files that takes effect."""

    def __init__(self, context: PlanContext, record: HardenRecord) -> None:
        """Set up for the job's server, with access to its config files."""
        super().__init__(context, record)
        self.files = ConfigFiles(context)

    def plan(self, goals: Sequence[Goal]) -> PersistOutcome:
        """Return the diffs that would save the goals, and what would stay unsaved."""
        edit = self.files.plan(goals)
        outcome = self.judge(goals, [], edit.obstacles)
        for path, text in edit.new.items():
            outcome.add_edit(path, edit.old[path], text)
        return outcome

    def apply(self, goals: Sequence[Goal], undo: Undo, context: ApplyContext) -> PersistOutcome:
        """Back up and edit the files, and plan again after a concurrent edit. A failed write becomes an obstacle.

        Return the outcome with the diffs. Note the backups in `undo`, and mark the saved goals in the record.
        """
        files = self.files
        outcome = self.judge(goals, [], {})
        with context.machine.lock:
            for _ in range(_EDIT_ATTEMPTS):
                edit = files.plan(goals)  # again, since another run's edit may have come between
                undo.note_saved(edit.goals)
                try:
                    lost = self._write(context, edit, undo, outcome)
                    break
                except FileAccessError as error:
                    lost = {goal.name: f"the file cannot be written: {error}" for goal in edit.goals}
                    if not isinstance(error, FileChanged):
                        break
        outcome.obstacles |= edit.obstacles | lost
        return self.settle(goals, outcome, proven=files.arguments is not None)

    def _write(self, context: ApplyContext, edit: Edit, undo: Undo, outcome: PersistOutcome) -> dict[str, str]:
        """Back up and write the edited files, and add their diffs to `outcome`.

        Return the settings that a restart would still lose, each with the reason.
        Raise FileChanged if someone else has edited a file meanwhile.
        """
        machine = context.machine
        for path, text in edit.new.items():
            recorded = dict(undo.files)
            backup = self.back_up(context, path, undo, edit.old[path], text)
            try:
                self.files.write(machine, path, text, expected=edit.old[path])
            except FileChanged:  # --undo must not bring back a file without the other edit
                undo.files = recorded
                ledger.save(context.records, context.server, self.record)
                machine.remove(backup)
                raise
            outcome.add_edit(path, edit.old[path], text)
            outcome.notes.append(Finding("backup", "info", path, f"the old file is {backup}"))
        return self.read_back(self.files.load(), edit.goals) if edit.new else {}

    def judge(self, goals: Sequence[Goal], effects: list[Change | Diff], obstacles: dict[str, str]) -> PersistOutcome:
        """Build the PersistOutcome for these effects and obstacles, with the verdict "persisted".

        If the server's command line cannot be read, the verdict says so. Then each goal that was saved before,
        and lost at a restart, is an obstacle too.
        """
        if self.files.arguments is not None:
            return PersistOutcome("persisted", effects, dict(obstacles))
        return PersistOutcome(
            "persisted (the command line is not verified)", effects, self.overrides(goals) | obstacles
        )

    def back_up(self, context: ApplyContext, path: str, undo: Undo, old: str, new: str) -> str:
        """Back up a file before its text changes from `old` to `new`, and return the backup's path.

        That path and the fingerprint of `new` are stored in the undo record.
        """
        backup = context.machine.back_up(path, hidden=path != self.files.main)
        first, written = undo.files.get(path, [backup, fingerprint(old)])
        # After someone's edit between the two halves of a run, the first backup must not come back whole.
        undo.files[path] = [first, fingerprint(new) if written == fingerprint(old) else ""]
        ledger.save(context.records, context.server, self.record)
        return backup

    def read_back(self, configuration: Configuration, goals: Sequence[Goal]) -> dict[str, str]:
        """Return the goals that this configuration would not keep at a restart, each with what overrides it."""
        lost = {}
        for goal in goals:
            if not self.files.lasts(configuration, goal):
                lines = lines_for(goal.name, configuration.directives)
                winner = (
                    lines[-1].place if lines and self.files.on_command_line(goal.name) is None else "the command line"
                )
                lost[goal.name] = f"{winner} still sets another value; --persist edit changes the line that wins"
        return lost


class CheckedRewrite(FileEdit):
    """A CONFIG REWRITE with file access: backed up, read back, and taken back if it does harm."""

    def plan(self, goals: Sequence[Goal]) -> PersistOutcome:
        """Return the outcome of a CONFIG REWRITE, without running it. If it could not be checked, plan a file edit."""
        if not self._can_check():
            return super().plan(goals)
        return self.judge(goals, [Change(self.files.main, None, "CONFIG REWRITE")], self.live_only(goals))

    def apply(self, goals: Sequence[Goal], undo: Undo, context: ApplyContext) -> PersistOutcome:
        """Back up the file, run CONFIG REWRITE, and put the old text back if the rewrite did harm.

        Harm or a failed rewrite becomes an obstacle in the outcome.
        Return that outcome, note the backup in `undo`, and mark the saved goals in the record.
        If the rewrite could not be checked, edit the files instead.
        """
        files = self.files
        server = context.server
        machine = context.machine
        if not self._can_check():
            return super().apply(goals, undo, context)
        outcome = self.judge(goals, [], {})
        with machine.lock:
            before, link = files.load(), files.machine.link_target(files.main)
            old = before.texts[files.main]
            try:
                backup = self.back_up(context, files.main, undo, old, old)
                try:
                    rewrite_config(context, server)
                    after = files.load()
                    harm = next(risks.damage(before, after, server.release, files.arguments), None)
                except FileAccessError as error:
                    after = before
                    harm = str(error)
                harm = harm or risks.known_fault(server.release, server.setting("save"))
                new = old if harm else after.texts[files.main]
                # The server has put a plain file of its own in the place of whatever was there.
                if link:
                    machine.relink(files.main, link)
                rewritten = old if link else new
                files.write(machine, files.main, new, like=backup, expected=None if harm else rewritten)
            except (FileAccessError, CommandError) as error:
                harm, new = None, old
                outcome.obstacles = {goal.name: f"the rewrite failed: {error}" for goal in goals}
        if harm:
            reason = (
                f"the old file is back, because after the rewrite {harm}; --persist edit changes only what is needed"
            )
            outcome.obstacles = dict.fromkeys((goal.name for goal in goals), reason)
        elif not outcome.obstacles:
            # A rewrite leaves out a value that is the server's default, so silence is right too.
            stated = [
                g for g in goals if files.saved(after, g.name) is not None or files.on_command_line(g.name) is not None
            ]
            outcome.obstacles |= self.read_back(after, stated) | self.live_only(goals)
        if new != old:
            undo.note_saved(goals)
            undo.files[files.main][1] = undo.files[files.main][1] and fingerprint(new)
            outcome.add_edit(files.main, old, new)
            outcome.notes.append(Finding("backup", "info", files.main, f"the old file is {backup}"))
        return self.settle(goals, outcome, proven=files.arguments is not None)

    def _can_check(self) -> bool:
        """Return whether the config file can be read and replaced, so that a rewrite can be checked and taken back.

        If not, the caller tries a file edit, which fails for the same reason and reports it.
        """
        if not self.files.main:
            return False
        try:
            self.files.load()
            self.files.check_editable(self.files.main, for_all=False)  # a rewrite saves its port and role too
        except FileAccessError:
            return False
        return True


def fingerprint(text: str) -> str:
    """Return the SHA-256 of a file's text."""
    return sha256(text.encode(errors="surrogateescape")).hexdigest()
