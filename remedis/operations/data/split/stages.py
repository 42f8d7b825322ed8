"""Which stage a split is in, by its journal and by the keys that exist, and which phases may follow."""

from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.operations.data.split.journal import SplitJournal
from remedis.operations.data.split.layouts import Layout
from remedis.operations.data.split.limits import is_mass_deletion
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS

_AFTER_CUTOVER = "the cutover has been made; go on with --phase cleanup, or go back with --phase rollback"
_CUT_OFF = "a cutover was cut off; finish it with --phase cutover, or go back with --phase rollback"
_ROLLED_BACK = "the split was rolled back; take it up again with --phase copy, or end it with --phase cleanup"
_OUT_OF_ORDER = {
    ("cut", "copy"): _AFTER_CUTOVER,
    ("cut", "follow"): _AFTER_CUTOVER,
    ("cutting", "copy"): _CUT_OFF,
    ("cutting", "follow"): _CUT_OFF,
    ("cutting", "cleanup"): "a cutover was cut off; finish it with --phase cutover first",
    ("copying", "cleanup"): "the source is still in use; run --phase cutover first, or give up with --phase rollback",
    ("rolled-back", "cutover"): _ROLLED_BACK,
}
_MUST_FINISH = {"rolling-back": "rollback", "cleaning": "cleanup"}


class Stages:
    """Tells a split's true stage. A kill can leave the journal behind the server, and a restart can leave it ahead."""

    def __init__(self, context: PlanContext, layout: Layout, journal: SplitJournal) -> None:
        self._context = context
        self._keyspace = context.keyspace
        self._journal = journal
        self._key = layout.source
        self._retired = layout.retired
        self._type = layout.type.encode()
        self._length = LENGTH_COMMANDS[layout.type]

    @property
    def retired(self) -> bool:
        """Whether a cutover has renamed the source, and the server still has the key under that retired name."""
        stage = self._journal.about.stage
        return stage in ("cutting", "cut", "cleaning", "rolling-back") and self._exists(self._retired)

    @property
    def source_key(self) -> bytes:
        """The name that the source has now: its own, or the one that it got at the cutover."""
        return self._retired if self.retired else self._key

    def catch_up(self) -> None:
        """Correct the journal's stage, in memory only, by whether the source and the retired source exist.

        It becomes "cutting" if the source was renamed without the journal's knowing. It goes back to "copying" if the
        rename never happened, or a restart has undone it.
        """
        about = self._journal.about
        if about.stage == "cutting" and not self._was_renamed():
            self._keyspace.session.require_fenced()
            about.stage = "copying"
        elif about.stage in ("copying", "rolled-back") and not self._exists(self._key) and self._was_renamed():
            about.stage = "cutting"
        elif about.stage == "cut" and about.restarted and not self.retired and self._exists(self._key):
            about.stage = "copying"

    def require_order(self, phase: str) -> None:
        """Raise Failure if this phase may not run at the split's stage, and say what to run instead."""
        stage = self._journal.about.stage
        if (unfinished := _MUST_FINISH.get(stage, phase)) != phase:
            raise Failure(f"a {unfinished} was cut off; finish it with --phase {unfinished}")
        if cure := _OUT_OF_ORDER.get((stage, phase)):
            raise Failure(f"--phase {phase} is out of order: {cure}")
        if stage == "cut" and not self.retired and phase != "cleanup":
            raise Failure(f"the retired source, {show(self._retired)}, is gone; only --phase cleanup is left")

    def recreated_source(self, severity: Severity) -> Iterator[Finding]:
        """Yield a finding if the source is retired, and a key with its old name exists again."""
        if self.retired and self._exists(self._key):
            message = "old code has created it again since the cutover, and those writes reach no target"
            yield Finding("source-recreated", severity, show(self._key), message)

    def missing_source(self) -> Iterator[Finding]:
        """Yield a critical finding if the source exists under neither of its names."""
        if not self._exists(self.source_key):
            yield Finding("source-gone", "critical", show(self._key), "it is gone, so the targets may be the last copy")

    def _was_renamed(self) -> bool:
        """Return whether the key with the retired name is our source, judged by its type and its length.

        Someone else may have taken that name first.
        If keys may not be read, the type alone decides.
        """
        if self._keyspace.call("TYPE", self._retired) != self._type:
            return False
        if not self._context.may_read_keys:
            return True
        copied = len(self._journal)
        retired = self._keyspace.call(self._length, self._retired)
        if self._keyspace.call("TYPE", self._key) != self._type:
            return not is_mass_deletion(copied - retired, copied)
        return bool(abs(retired - copied) <= abs(self._keyspace.call(self._length, self._key) - copied))

    def _exists(self, key: bytes) -> bool:
        """Ask the server whether the key exists."""
        return bool(self._keyspace.call("EXISTS", key))
