"""One split as a run sees it. Nothing here writes to a server."""

from collections.abc import Generator
from typing import Literal

from remedis.core.errors import Failure
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.framework.events import Progress
from remedis.keyspace.replication import ReplicaConfirmation
from remedis.operations.data.split.approval import SplitApproval
from remedis.operations.data.split.comparer import FieldComparer, FieldState
from remedis.operations.data.split.journal import SplitJournal
from remedis.operations.data.split.layouts import Layout
from remedis.operations.data.split.limits import DeletionLimit
from remedis.operations.data.split.rules import Verdict
from remedis.operations.data.split.source import Source
from remedis.operations.data.split.stages import Stages
from remedis.operations.data.split.verification import Verification

Preference = Literal["source", "target"]


class SplitRun:
    """The source, the targets and the journal of one split, and the rules that this run judges them by."""

    def __init__(
        self,
        context: PlanContext,
        layout: Layout,
        journal: SplitJournal,
        prefer: Preference | None,
        *,
        allow_stall: bool,
    ) -> None:
        """Make the comparer, the stages, the limit on deletions and the approval that this run's steps share.

        `prefer` is the value of --prefer. With "source", one pass may delete many targets.
        """
        self.keyspace = context.keyspace
        self.layout = layout
        self.journal = journal
        self.prefer = prefer
        self.allow_stall = allow_stall
        self.key = layout.source
        self.retired_key = layout.retired
        self.comparer = FieldComparer(context.keyspace, layout, journal, allow_stall=allow_stall)
        self.stages = Stages(context, layout, journal)
        self.limit = DeletionLimit(context, journal, approved=prefer == "source")
        self.approval = SplitApproval(context)

    def open_source(self) -> Source:
        """Begin a new pass, and return the source as it is now, under its own name or its retired one.

        Raise Failure if the source is gone while the journal still has fields.
        """
        source = self.comparer.open(self.stages.source_key)
        self.limit.begin_pass(source)
        return source

    def verify(self, *, departed: bool = True) -> Generator[Progress, None, Verification]:
        """Compare the source with its targets, yield progress, and return the Verification with the differences.

        With `departed`, also look at the targets of fields that have left the source. Raise Failure if the source is
        gone while the journal still has fields.
        """
        verification = Verification(self.comparer, self.open_source(), accept_gone=self.prefer == "target")
        yield from verification.run(departed=departed)
        return verification

    def would_write(self, state: FieldState) -> bool:
        """Return whether a pass writes this field's target.

        It does if only the field has changed, though after a hand-over only for a new TTL. --prefer source lifts that
        limit, and adds the conflicts and the targets lost in a restart, except in someone else's keys.
        """
        if state.verdict is Verdict.WRITE:
            # Once the targets lead, the application may have put the old value back. A TTL alone is safe to carry.
            return self.comparer.lead != "targets" or state.matches or self.prefer == "source"
        return self.prefer == "source" and (state.lost or state.verdict is Verdict.CONFLICT) and not state.foreign

    def require_renamable(self) -> None:
        """Raise Failure if the retired name is taken, or the source is gone."""
        if self.keyspace.call("EXISTS", self.retired_key):
            raise self.name_taken()
        if not self.keyspace.call("EXISTS", self.key):
            raise Failure(f"{show(self.key)} is gone, so there is nothing to cut over from")

    def name_taken(self) -> Failure:
        """Return the error for a foreign key at the name to which the source is to be renamed."""
        return Failure(f"{show(self.retired_key)} exists, and is not from this split; rename or delete it first")

    def confirm_replicas(self, of: bytes | None = None) -> None:
        """Wait until the replicas have all that their primaries hold now, whoever wrote it.

        If `of` names a key, wait only for the replicas of that key's shard.
        """
        for shard, primary in zip(self.keyspace.topology.shards, self.keyspace.primaries, strict=True):
            if of is not None and primary != self.keyspace.primary_of(of):
                continue
            primary.info("server")  # this fails if it has restarted since we looked
            ReplicaConfirmation(primary, [self.keyspace.server(host) for host in shard.replicas]).wait()
