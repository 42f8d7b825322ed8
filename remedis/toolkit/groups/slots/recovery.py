"""After a target's failover or restart: put back the keys that it lost, and name the slots that still lack some."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from remedis.core.errors import TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Progress, Tally
from remedis.framework.steps import Action
from remedis.keyspace.cluster import slot_of
from remedis.keyspace.members import Member
from remedis.server.connection import Server
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.journal import Transfer
from remedis.toolkit.groups.slots.nodes import count_keys, set_slots, spans
from remedis.toolkit.groups.slots.replicas import ReplicaWatch
from remedis.toolkit.groups.slots.spool import Spool


def needs_restore(spool: Spool, successor: Member | None) -> bool:
    """Return whether the target may have lost a spool's keys in a failover or a restart.

    `successor` is the present primary of the target's shard, or None if the cluster has forgotten that shard.
    """
    inherited = spool.before.inherited_by(successor)
    return inherited < (float("inf") if spool.offset_after is None else spool.offset_after)


class SpoolRestore(Action):
    """Restores the spooled keys that no node has. It never overwrites a key."""

    def __init__(self, cluster: Group, spool: Spool, successor: Member | None) -> None:
        """Prepare the restore. `successor` is the present primary of the target's shard, or None if that is gone."""
        self._cluster = cluster
        self._spool = spool
        self._successor = successor
        self._restored: list[bytes] = []
        self._present: list[bytes] = []
        self._lost: list[bytes] = []

    def effects(self) -> Sequence[Effect]:
        """Return one change: up to as many keys as the spool has go from 'lost in a failover' to 'restored'."""
        return [Change(f"up to {count(len(self._spool.keys), 'key')}", "lost in a failover", "restored")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """RESTORE the spool's keys that the cluster has lost, without overwriting any, and yield progress and findings.

        The findings name keys that are lost for good, and restored ones, whose last writes may be undone.
        Raise TransientError if a slot has no owner.
        """
        owners = self._cluster.owners
        by_slot: dict[tuple[int, int], list[bytes]] = {}
        for db, key in self._spool.keys:
            by_slot.setdefault((slot_of(key), db), []).append(key)
        for (slot, db), keys in by_slot.items():
            if not (owner := self._cluster.by_id.get(owners[slot])):
                raise TransientError(f"slot {slot} has no owner yet")
            # The source of an atomic migration keeps every key for as long as it has the slot.
            if not self._spool.atomic or owner is self._successor:
                yield from self._restore_slot(context, slot, db, keys, owner)
        yield from self._findings()

    def _restore_slot(
        self, context: ApplyContext, slot: int, db: int, keys: list[bytes], owner: Member
    ) -> Iterator[Event]:
        """Restore those of a slot's `keys` that are missing, and yield progress with the count of restored keys.

        They go to the present primary of the target's shard or, if that shard is gone, to the slot's `owner`.
        If that primary is not the owner, it is first set to import the slot, and keys that the owner has are skipped.
        If it is the owner and has the slot as MIGRATING, that flag is cleared first.
        """
        holder = self._successor or owner
        saved = self._spool.keys
        if holder is not owner:
            set_slots(context.writable(holder.server), [slot], "IMPORTING", owner.id)
        elif slot in owner.own.migrating:
            set_slots(context.writable(owner.server), [slot], "STABLE")
        for batch in holder.server.session.batches(start=64).split(keys, lambda key: len(saved[db, key][1])):
            absent = batch
            if holder is not owner:
                found = owner.database(db).each(("EXISTS",), batch, allow=("ASK",))
                absent = [key for key, exists in zip(batch, found, strict=True) if exists != 1]
            self._restore_batch(context.writable(holder.database(db)), absent)
            done = len(self._restored)
            effects: list[Effect] = [Change(count(done, "key"), "lost in a failover", "restored"), Tally(restored=done)]
            yield Progress("restoring keys", so_far=effects if done else (), safe=False)

    def _restore_batch(self, server: Server, keys: Sequence[bytes]) -> None:
        """RESTORE these keys without overwriting any, and note which were restored, present already, or lost."""
        commands: list[Command] = []
        for key in keys:
            expiry, payload = self._spool.keys[server.db, key]
            commands += [("ASKING",), ("RESTORE", key, expiry, payload, "ABSTTL") if payload else ("EXISTS", key)]
        for key, reply in zip(keys, server.pipeline(commands, allow=("BUSYKEY",))[1::2], strict=True):
            if isinstance(reply, ErrorReply):
                self._present.append(key)
            elif reply == 0:
                self._lost.append(key)
            elif reply != 1:
                self._restored.append(key)

    def _findings(self) -> Iterator[Finding]:
        """Yield findings on the keys that were restored, written anew since the failover, or lost."""
        spool = self._spool
        if self._restored:
            message = (
                f"restored {count(len(self._restored), 'key')} that the target had not passed on to its replica. "
                "A write or a delete that a client made to them just before the failover may be undone"
            )
            yield Finding("keys-restored", "warning", _slots_of(self._restored), message)
        if self._present and spool.before.inherited_by(self._successor) <= spool.before.offset:
            message = (
                f"{count(len(self._present), 'key')}, such as {show(self._present[0])}, had been written anew since "
                "the failover. The new values stay, without what the keys held before"
            )
            yield Finding("keys-rewritten", "warning", _slots_of(self._present), message)
        if self._lost:
            message = (
                f"lost {count(len(self._lost), 'key')} in a failover, such as {show(self._lost[0])}, that had "
                "been too big to copy. Restore them from a backup"
            )
            yield Finding("keys-missing", "critical", _slots_of(self._lost), message)
        if partial := set(spool.partial_slots) & set(map(slot_of, self._restored)):
            message = "lost keys in a failover, and had more than could be copied. Restore the rest from a backup"
            yield Finding("keys-missing", "critical", f"slots {spans(sorted(partial), most=None)}", message)


@dataclass
class DropSpool(Action):
    """Delete a spool, once the replicas of the shards that have its keys have them too."""

    cluster: Group
    spool: Spool
    successor: Member | None

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the replicas have the spool's keys, and remove its file."""
        # A slot's owner may have a key that was put back there, or that a client has written anew.
        owners = self.cluster.owners
        holders = {owners[slot_of(key)] for _, key in self.spool.keys}
        for primary in self.cluster.primaries:
            if primary.id in holders or (self.successor and primary.id == self.successor.id):
                yield from ReplicaWatch(context.keyspace, primary).hold()
        self.spool.remove(context.run.state.folder)


def account(cluster: Group, transfer: Transfer, were_open: Collection[int]) -> Iterator[Event]:
    """Yield a critical finding if moved slots have fewer keys than the journal says were moved.

    Counts are compared only where the target has lost part of its history, since clients delete keys too.
    A slot that the source still owns is counted only if it is in `were_open`.
    """
    successor = transfer.confirmed.successor(cluster)
    if transfer.confirmed.inherited_by(successor) >= transfer.confirmed.offset:
        return
    owners = cluster.owners
    expected = dict(zip(transfer.slots, transfer.keys, strict=True))
    moved = [slot for slot in expected if owners[slot] != transfer.source or slot in were_open]
    missing: dict[int, int] = {}
    for peer in cluster.primaries:
        for counts in count_keys(peer, [slot for slot in moved if owners[slot] == peer.id]):
            missing |= {slot: expected[slot] - keys for slot, keys in counts.items() if keys < expected[slot]}
            yield Progress(f"counting the keys of {peer.name}")
    if sum(missing.values()) > _expired_since_restart(successor, transfer):
        message = (
            f"{count(sum(missing.values()), 'key')} fewer than were moved, since their new node "
            "restarted or failed over without all of its data. Restore them from a backup"
        )
        yield Finding("keys-missing", "critical", f"slots {spans(sorted(missing), most=None)}", message)


def _expired_since_restart(successor: Member | None, transfer: Transfer) -> int:
    """Return how many keys the transfer's target has expired since it started, including those dropped at its load.

    `successor` is the present primary of the target's shard. If that is another node, or None, return 0.
    """
    if not successor or successor.id != transfer.confirmed.node:
        return 0
    while_loading = successor.server.info("persistence").get("rdb_last_load_keys_expired", 0)
    return int(successor.server.info("stats").get("expired_keys", 0)) + int(while_loading)


def _slots_of(keys: Sequence[bytes]) -> str:
    """Return the slots of these keys in words."""
    return f"slots {spans(sorted(set(map(slot_of, keys))), most=None)}"
