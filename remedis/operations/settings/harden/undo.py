"""--undo: back to before the last run, except for what someone has changed since."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Step, Summary
from remedis.operations.settings.harden.disk import wait_for_aof
from remedis.operations.settings.harden.persistence import BlindRewrite, fingerprint
from remedis.operations.settings.harden.unguard import has_other_rights, rules_to_lift
from remedis.server.conf import directives_in
from remedis.toolkit.config import buffer_limits, guard, ledger
from remedis.toolkit.config.edits import Draft, diff, lines_for, revert
from remedis.toolkit.config.files import ConfigFiles, acl_directives
from remedis.toolkit.config.goals import Goal, same
from remedis.toolkit.config.ledger import HardenRecord, Undo
from remedis.toolkit.config.live import read_live, set_live, setting_order


@dataclass
class Reversal:
    """The settings and the files to put back."""

    record: HardenRecord
    undo: Undo
    changes: list[Change]
    texts: dict[str, tuple[str, str]]  # path: now, and as it is to be
    rewrite: BlindRewrite | None


def plan_undo(context: PlanContext, run_id: str | None, *, force_rewrite: bool) -> Iterator[Step[Reversal] | Event]:
    """Yield the steps that undo what the run `run_id` has changed on the server, or the last run if that is None.

    With `force_rewrite`, values that CONFIG REWRITE saved are rewritten even if that looks unsafe.
    """
    last = ledger.load(context).undo
    undos = ledger.undos_of_run(context, run_id) if run_id else list(filter(None, [last]))
    if not undos:
        yield Summary(f"nothing to undo: {context.run.state.folder} has no record of a change here")
    for undo in undos:
        yield from _plan_reversal(context, undo, force_rewrite=force_rewrite)


def _plan_reversal(context: PlanContext, undo: Undo, *, force_rewrite: bool) -> Iterator[Step[Reversal] | Event]:
    """Yield the step that undoes one record. Passwords, and values that were changed since, stay and get findings.

    Raise Failure if the record has edited files and the host has no file access.
    The step puts back the old live values and file texts. `force_rewrite` allows a CONFIG REWRITE that looks unsafe.
    """
    record = ledger.load(context)
    if undo.files and not context.host.file_access:
        raise Failure("the last run edited files, so undoing it needs ansible_connection too")
    live = read_live(context.server, undo.live)
    changes = []
    for name, (before, after) in undo.live.items():
        if before is None or after is None:
            yield Finding("not-undone", "critical", name, "left as it is: remedis keeps no passwords")
        elif name in live and live[name] != (restored := buffer_limits.taken_back(name, before, after, live[name])):
            if has_other_rights(context.server, undo, name):
                yield Finding("changed-since", "critical", name, "left as it is: someone has changed its rights since")
            elif same(name, after, live[name]):
                changes.append(Change(name, live[name], restored))
            else:
                yield Finding("changed-since", "critical", name, f"left at {live[name]}, which someone has set since")
    changes.sort(key=lambda change: setting_order(change.subject, str(change.before), str(change.after)))
    texts: dict[str, tuple[str, str]] = {}
    if undo.files:
        texts = yield from _reverted_texts(context, undo)
    texts = {path: pair for path, pair in texts.items() if pair[0] != pair[1]}
    rewrite = BlindRewrite(context, record, forced=force_rewrite) if undo.rewritten else None
    effects: list[Effect] = [*changes, *(diff(path, *pair) for path, pair in texts.items())]
    yield Summary(f"would restore {count(len(changes), 'setting')}")
    yield Step(Reversal(record, undo, changes, texts, rewrite), effects)


def _reverted_texts(context: PlanContext, undo: Undo) -> Generator[Finding, None, dict[str, tuple[str, str]]]:
    """Return (text now, text after the undo) for each file that the run has edited, by path.

    Yield a finding for each file that someone has edited since.
    Such a file keeps those edits, and only the run's own lines are taken back. Any other gets its backup's text.
    """
    texts = {}
    files = ConfigFiles(context)
    configuration = files.load()
    saved = {name: value for name, value in undo.saved.items() if value is not None}
    guards = {name: value for name, value in saved.items() if guard.user_of(name)}
    settings = {name: value for name, value in saved.items() if name not in guards}
    ours = {
        name: value for name, value in settings.items() if Goal(name, value).met_by(files.saved(configuration, name))
    }
    for path, (backup, written) in undo.files.items():
        text = configuration.texts[path] if path in configuration.texts else files.read(path)
        old = files.read(backup)
        if fingerprint(text) == written and None not in undo.saved.values():
            texts[path] = text, old
        elif text != old:
            is_acl_file = path == files.acl_file(configuration)
            old_lines = acl_directives(old, path) if is_acl_file else list(directives_in(old, path))
            keeps_an_edit = False
            # A user's line holds its passwords too, so it is extended, and never taken from the backup.
            draft = Draft(configuration)
            for name, value in guards.items():
                if lines := [line for line in lines_for(name, configuration.directives) if line.path == path]:
                    rules = rules_to_lift(context.server, Goal(name, value), lines[-1], old_lines)
                    keeps_an_edit |= rules is None
                    if rules:
                        draft.extend(lines[-1], rules)
            new = draft.texts().get(path, text)
            if not is_acl_file:
                keeps_an_edit |= revert(text, old, settings) != revert(text, old, ours)
                new = revert(new, old, ours)
            texts[path] = text, new
            if keeps_an_edit:
                yield Finding("changed-since", "critical", path, "it keeps a setting that someone has edited since")
            else:
                yield Finding("changed-since", "info", path, "it was edited since, and those edits stay")
    return texts


def apply_undo(reversal: Reversal, context: ApplyContext) -> Iterator[Event]:
    """Put the old live settings and config files back, update the record, and yield each change and a summary.

    Values that a CONFIG REWRITE saved without file access are saved that way again.
    Raise Failure if a setting or a file does not read back, or if a file has been edited since the plan.
    """
    record = reversal.record
    server = context.server
    verdict = "live only"
    for change in reversal.changes:
        objection = set_live(server, change.subject, str(change.after))
        if objection or read_live(server, [change.subject]).get(change.subject) != change.after:
            raise Failure(f"{change.subject}: {objection or 'the server did not take the old value'}")
        yield change
    if "appendonly" in reversal.undo.live:
        yield from wait_for_aof(server)
    for path, (text, restored) in reversal.texts.items():
        files = ConfigFiles(context)
        with context.machine.lock:
            if (current := files.read(path)) not in (text, restored):
                raise Failure(f"{path} has just been edited; run again")
            context.machine.back_up(path, hidden=path != files.main)
            files.write(context.machine, path, restored, expected=current)
            if files.read(path) != restored:
                raise Failure(f"{path} does not read back as it was written")
        verdict = "persisted"
        yield diff(path, text, restored)
    names = list(reversal.undo.live)
    if reversal.rewrite:
        record.unsaved += names
        outcome = reversal.rewrite.apply([Goal(name, "") for name in names], Undo(), context)
        yield from outcome.effects
        yield from outcome.findings()
        verdict = outcome.verdict
        if outcome.obstacles:
            yield Summary(f"restored {count(len(reversal.changes), 'setting')}, live only")
            return
    unsaved = [name for name in record.unsaved if name not in names]
    undid_the_last = record.undo is None or record.undo.runs == reversal.undo.runs
    ledger.save(
        context.records,
        server,
        HardenRecord(record.run_id, unsaved) if undid_the_last else replace(record, unsaved=unsaved),
    )
    yield Summary(f"restored {count(len(reversal.changes), 'setting')}, {verdict}")
