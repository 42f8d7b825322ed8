"""One attempt at a cluster: close what is open, measure, plan, move, and measure again."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import count
from remedis.framework.context import PlanContext
from remedis.framework.events import Event
from remedis.framework.steps import Actions
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member
from remedis.server.memory import Memory
from remedis.toolkit.groups.slots import atomic, checks, journal, loads, outcome, planner, recovery, repair, stranded
from remedis.toolkit.groups.slots.drain import Drains, drained_primaries, weight_of
from remedis.toolkit.groups.slots.load_meter import CloseRecord, LoadMeter, settings_left_behind
from remedis.toolkit.groups.slots.methods import MoveMethods
from remedis.toolkit.groups.slots.mover import AwaitMigrations, CloseSlot, MoveSlots, parse_move
from remedis.toolkit.groups.slots.nodes import AGREEMENT_TIMEOUT, await_agreement, require_health, spans
from remedis.toolkit.groups.slots.options import RebalanceOptions
from remedis.toolkit.groups.slots.outsiders import require_no_owner_outside
from remedis.toolkit.groups.slots.replicas import AwaitReplicas
from remedis.toolkit.groups.slots.spool import Spool
from remedis.toolkit.groups.survey import look

_PATIENCE = 5.0  # seconds for gossip, before a disagreement that we found is a refusal

_NOT_A_PRIMARY = "is a replica, so nothing is drained for it. If it has only failed over, drain its primary instead"
_LEADS_ANOTHER_SHARD = "keeps its slots, since it seems to lead another shard now. To drain that one, use --drain"


class Balancer:
    """One attempt at a cluster. After a fault a new one starts from what the nodes and the journal say."""

    def __init__(
        self, options: RebalanceOptions, context: PlanContext, drains: Drains, *, even_out: bool = True
    ) -> None:
        """Survey the cluster, and load its journal. `drains` has the shards that are to give all their slots away.

        Without `even_out`, only their slots move, and the other nodes are not balanced.
        """
        self._drains = drains
        self._even_out = even_out
        self._options = options
        self._context = context
        self._record = journal.load(context)
        self._contents = loads.Contents()
        self._meter = LoadMeter(options, context)
        self._methods = MoveMethods(options, context, self._contents)
        self.cluster = look(self._context)
        # Closing open slots can give these further slots, so that they seem to lead another shard.
        self._first_drained = {peer.id for peer in drained_primaries(self.cluster, drains)}

    @property
    def resuming(self) -> bool:
        """Whether the journal has slots of a move that was cut off."""
        return bool(self._record.ranges)

    def plan(self) -> Actions:
        """Yield the steps that mend what earlier moves left, then even out the cluster, and then empty the journal.

        Nothing is evened out with --repair, or under --check while slots are still open.
        """
        yield from self.recover()
        unsettled = self.cluster.open_slots or (self.resuming and not all(self.cluster.owners))
        if not self._options.repair and not (self._context.run.check and unsettled):
            yield from self.balance()
        yield from self.finish()

    def recover(self) -> Actions:
        """Yield the steps that mend what an earlier attempt or another tool left: unowned slots, lost keys, open slots.

        Raise Failure if a slot's owner is down or, without --repair, if another tool has left a slot open.
        It first waits for atomic migrations under way, and puts back borrowed settings. It keeps `cluster` up to date,
        and ends with a critical finding if moved slots have lost keys.
        """
        self._context.session.done_writing = False
        self._require_cluster()
        yield from settings_left_behind(self._context, self.cluster)
        if busy := [peer for peer in self.cluster.primaries if atomic.busy(peer.server)]:
            yield AwaitMigrations(busy).as_step()
            self.cluster = look(self._context)
        were_open = self.cluster.open_slots
        yield from self._assign_unowned_slots()
        if self._context.run.check and not all(self.cluster.owners) and self._record.transfers:
            return
        repair.require_live_owners(self.cluster)
        for peer, corrections in repair.misinformed(self.cluster).items():
            yield repair.InformNode(peer, corrections).as_step()
        for spool in Spool.left_behind(self._context, self._record.sources):
            yield from self._restore_and_drop_spool(spool)
        yield from self._close_open_slots()
        yield from self._close_on_replicas()
        yield from self._count_moved_keys(were_open)

    def _require_cluster(self) -> None:
        """Raise Failure if no node knows of an assigned slot and none has keys, as with a new node."""
        peers = self.cluster.by_id.values()
        if not any(node.ranges for peer in peers for node in peer.nodes) and not any(
            p.server.databases() for p in peers
        ):
            raise Failure(
                "this node is in no cluster yet, and has no slots. Join it to one with `remedis add-node`, or leave "
                "it out with --limit"
            )

    def _assign_unowned_slots(self) -> Actions:
        """Yield the steps that assign the slots which an earlier move left without an owner when its target failed.

        After each step, survey `cluster` again.
        """
        for owner, slots in repair.new_owners(self.cluster, self._record.transfers).items():
            yield repair.AssignSlots(self.cluster, owner, slots).as_step()
            self.cluster = look(self._context)

    def _restore_and_drop_spool(self, spool: Spool) -> Actions:
        """Yield the steps that put back a leftover spool's keys where needed, and then delete the spool's file.

        A spool is our local copy of the keys that an earlier run was moving. They are restored only if the target may
        have lost them in a failover or a restart, and `cluster` is then surveyed again. First raise Failure if a write
        of ours got no reply and may still arrive.
        """
        self._context.session.require_fenced()  # a late MIGRATE would move keys that are in no spool
        successor = spool.before.successor(self.cluster)
        if recovery.needs_restore(spool, successor):
            yield recovery.SpoolRestore(self.cluster, spool, successor).as_step()
            self.cluster = look(self._context)
        yield recovery.DropSpool(self.cluster, spool, successor).as_step()

    def _count_moved_keys(self, were_open: Collection[int] = ()) -> Iterator[Event]:
        """Yield a critical finding if slots that the journal says were moved have lost keys in a failover or a restart.

        A slot that its source still owns is counted only if it is in `were_open`, those open when this attempt began.
        """
        for transfer in self._record.transfers:
            yield from recovery.account(self.cluster, transfer, were_open)

    def _close_open_slots(self) -> Actions:
        """Yield the steps that close open slots and fetch their stray keys, in rounds, until a new survey finds none.

        It looks at the journal's slots or, with --repair, at all. Warn of keys on a silent node, of slots that start
        empty, and of deleted keys that may come back. Raise Failure if slots keep opening, if a fix involves a
        forgotten node or an unfit target or, without --repair, if another tool has left a slot open.
        """
        suspects: Collection[int] = range(SLOTS) if self._options.repair else self._record.slots
        if foreign := sorted(self.cluster.open_slots - set(suspects)):
            raise Failure(
                f"another move has left {count(len(foreign), 'slot')} open ({spans(foreign)}). If nothing is at "
                f"work on them, close them with `{self._context.command('rebalance', repair=True)}`."
            )
        if self._options.repair and (warning := repair.moves_to_silent_nodes(self.cluster)):
            message = f"{warning}. If that node returns, run `rebalance --repair` again to get them back"
            yield Finding("keys-out-of-reach", "warning", "the cluster", message)
        # A slot whose keys are on several other nodes takes a round for each.
        for _ in range(len(self.cluster.primaries) + 2):
            yield from self._reveal_hidden_keys(suspects)  # in each round, since closing a slot hides them again
            if not (fixes := (yield from repair.diagnose(self.cluster, suspects))):
                return
            require_no_owner_outside(self._context, self.cluster, [fix.slot for fix in fixes])
            repair.require_known_targets(self.cluster, fixes)
            if abandoned := repair.abandoned_slots(self.cluster):
                message = "start empty on their new owner. Copy the files of a forgotten node before you start it"
                yield Finding("slots-start-empty", "warning", f"slots {spans(abandoned)}", message)
            if stranded := sorted({fix.slot for fix in fixes if fix.has_stranded_keys} - self._record.slots):
                yield from self._check_holders(fixes, set(stranded))
                message = "have keys that no client could reach. All are kept, so one that was deleted since comes back"
                yield Finding("maybe-revived", "warning", f"slots {spans(stranded)}", message)
            if self._context.run.check:
                yield from self._steps_for(fixes)
                return
            yield from self._steps_for(repair.without_last_slots(fixes) or fixes)
            yield from await_agreement(self._context)
            suspects = [fix.slot for fix in fixes]
            self.cluster = look(self._context)
        raise Failure(f"slots {spans(list(suspects))} keep opening; is another tool moving them?")

    def _check_holders(self, fixes: Sequence[repair.Fix], stranded: Collection[int]) -> Iterator[Finding]:
        """Check each node that is to get one of the slots `stranded`, whose keys it holds, as the target of a move.

        Raise Failure if it cannot serve the slot's clients. While a slot has no owner, the repair goes first.
        """
        pairs = {(fix.source, fix.target): None for fix in fixes if fix.source and fix.slot in stranded}
        for source, target in pairs if all(self.cluster.owners) else ():
            yield from checks.check_target(self._context, self.cluster, source, target)

    def _close_on_replicas(self) -> Actions:
        """Yield a step for each primary that closes the slots which are open on its replicas, but not on itself.

        Without --repair, only the slots in our own journal are closed.
        """
        for primary in self.cluster.primaries:
            slots = self.cluster.open_on_replicas_alone(primary)
            if slots := slots if self._options.repair else slots.intersection(self._record.slots):
                yield repair.CloseOnReplicas(primary, sorted(slots)).as_step()

    def _reveal_hidden_keys(self, suspects: Collection[int]) -> Actions:
        """If a primary hides its keys in other nodes' slots, yield the step that finds them, and refresh `cluster`.

        That step opens each slot in `suspects` on those primaries, and leaves it open where they have keys. Under
        --check it does not run, so also yield a `not-checked` note. Without suspects, do nothing.
        """
        if suspects and (hiding := repair.nodes_hiding_keys(self.cluster)):
            yield repair.RevealHiddenKeys(self.cluster, suspects).as_step()
            self.cluster = look(self._context)
            if self._context.run.check:
                message = "hides keys that are stranded in other nodes' slots; only the real run can look for them"
                yield Finding("not-checked", "info", hiding[0].name, message)

    def _steps_for(self, fixes: Sequence[repair.Fix]) -> Actions:
        """Yield the steps that carry out these fixes: a CloseSlot for each slot that has an owner or is open.

        Where keys must move, a wait for the target's replicas comes first. The other slots get one AssignSlots for each
        new owner.
        """
        open_slots = self.cluster.open_slots
        unowned: dict[Member, list[int]] = {}
        for fix in fixes:
            if not (self.cluster.owners[fix.slot] or fix.slot in open_slots):
                unowned.setdefault(fix.target, []).append(fix.slot)
                continue
            if fix.source:
                yield AwaitReplicas([fix.target]).as_step()
            yield CloseSlot(self._methods, self._record, self.cluster, fix).as_step()
        for owner, slots in unowned.items():
            yield repair.AssignSlots(self.cluster, owner, slots).as_step()

    def balance(self) -> Actions:
        """Measure the load, plan and check the moves that even it out or drain nodes, and yield a step for each move.

        Also yield warnings, a table of the nodes' shares, and findings on what stays uneven. Raise Failure if a slot
        has no owner, a node is down, or a target cannot take its slots.
        It surveys `cluster` anew before the plan and after the moves, and then measures the load again.
        """
        options, resuming = self._options, self.resuming
        if not all(self.cluster.owners):
            repair_command = self._context.command("rebalance", repair=True)
            raise Failure(f"some slots have no owner, so nothing is moved. Give them one with `{repair_command}`.")
        require_health(self.cluster, resuming=resuming)
        yield from await_agreement(self._context, AGREEMENT_TIMEOUT if resuming else _PATIENCE)
        cluster = self.cluster = look(self._context)
        owners = cluster.owners
        drained = self._first_drained | {peer.id for peer in drained_primaries(cluster, self._drains)}
        weights = yield from self._weights(drained)
        staying = set() if self._even_out else {slot for slot in range(SLOTS) if owners[slot] not in drained}
        keys, load = yield from self._meter.measure(cluster, self._contents)
        plan, is_cut_short = yield from self._plan(owners, load, weights, staying)
        moves = plan.moves(owners)
        for source, target in moves:
            pair = cluster.by_id[source], cluster.by_id[target]
            yield from checks.check_target(self._context, cluster, *pair)
            yield from checks.risks(*pair, is_atomic=self._methods.is_atomic(*pair), method=options.method)
        yield from checks.too_few_primaries(cluster, owners, plan.owners)
        needs = checks.require_memory(cluster, moves, keys, self._contents)
        yield from checks.resyncs(cluster, moves, plan.owners, needs)
        if not (resuming and self._context.run.check):  # a check has not closed the slots of the earlier run
            yield from stranded.check_none_at_stake(self._context, cluster, moves)
        before, after = (owners, load), (plan.owners, load)
        if self._context.run.check or not moves:  # else a run that is stopped would show its plan as its result
            yield outcome.share_table(cluster.by_id, weights, before, after)
        if moves:
            yield AwaitReplicas([cluster.by_id[target] for _, target in moves]).as_step()
        total = sum(map(len, moves.values()))
        done = 0
        for (source, target), slots in moves.items():
            pair = cluster.by_id[source], cluster.by_id[target]
            yield MoveSlots(self._methods, self._record, *pair, slots, keys, done, total).as_step()
            done += len(slots)
        if moves and not self._context.run.check:
            self.cluster = look(self._context)
            if not set(self.cluster.owners) <= weights.keys():
                raise TransientError("a primary has changed")
            yield from self._count_moved_keys()
            after = self.cluster.owners, (yield from self._meter.measure(self.cluster, loads.Contents()))[1]
            yield outcome.share_table(cluster.by_id, weights, before, after)
        cause = outcome.NOT_APPROVED if is_cut_short else outcome.SHIFTED if plan.balanced else None
        to_drain = [node for node in weights if not weights[node] and (self._even_out or node in drained)]
        yield from outcome.report_drain(cluster.by_id, after[0], to_drain, cause)
        if self._even_out:
            yield from outcome.report_balance(options, cluster.by_id, *after, weights, cause)

    def _weights(self, drained: Collection[str]) -> Generator[Finding, None, dict[str, float]]:
        """Return each primary's weight by node id, with 0 for a drained one. Raise Failure if all are 0.

        Yield a finding for a replica that is to be drained, or that has a weight which its primary lacks, and for a
        node of a drained shard that seems to lead another shard now. That is critical for the very node that was named.
        """
        weights = {peer.id: 0.0 if peer.id in drained else weight_of(peer) for peer in self.cluster.primaries}
        if not any(weights.values()):
            raise Failure("every primary is to be drained, so the slots have nowhere to go")
        for name in self._options.drain:
            if not self._drains.get(name):
                yield Finding("not-a-primary", "warning", name, _NOT_A_PRIMARY)
        named = [self.cluster.find(word) for word in self._drains]
        in_shards = {node for shard in self._drains.values() if shard for node in shard["nodes"]}
        for primary in self.cluster.primaries:
            if primary.id in in_shards and weights[primary.id]:
                # The same word would mean the same shard again, since an unfinished goal is kept.
                message = f"{_LEADS_ANOTHER_SHARD} {primary.name if primary.id in self._drains else primary.id}"
                yield Finding("not-drained", "critical" if primary in named else "warning", primary.name, message)
            for replica in (each for each in self.cluster.replicas_of(primary) if weight_of(each) != 1):
                if weight_of(replica) != weight_of(primary):
                    message = f"is a replica now, so its redis_weight does not count. Give {primary.name} the same"
                    yield Finding("not-a-primary", "warning", replica.name, message)
        return weights

    def finish(self) -> Actions:
        """Yield the step that empties the rebalance journal, unless it is empty already.

        Before that step, set the session's `done_writing`, so that slow replicas no longer hold the run up.
        """
        if self._record != journal.RebalanceRecord():
            self._context.session.done_writing = True
            yield CloseRecord(self.cluster, self._record).as_step()

    def _plan(
        self, owners: list[str], load: Sequence[int], weights: dict[str, float], pinned: set[int]
    ) -> Generator[Event, None, tuple[planner.SlotPlan, bool]]:
        """Return the plan for the slots, and whether a saved plan's moves differ from those that the cluster needs now.

        `owners` and `load` are by slot, and the slots in `pinned` must stay. A slot with a key too big for MIGRATE
        yields a warning and, without --allow-stall, is added to `pinned`.
        The sources' key sizes are scanned where needed. With a saved plan, only its approved moves are planned.
        """
        # Only the nodes that are to give slots are scanned for big keys, so plan, look, and plan again.
        cleared: set[int] = set()
        while True:
            plan = needed = planner.plan(owners, load, weights, self._options.threshold / 100, pinned)
            if self._context.approved:
                plan = replace(plan, owners=self._approved_owners(owners, pinned))
            known = len(pinned)
            for (source, target), slots in plan.moves(owners).items():
                giver, taker = self.cluster.by_id[source], self.cluster.by_id[target]
                by_key = not self._methods.is_atomic(giver, taker)
                if by_key or taker.has_replicas or Memory.of(taker.server).limit:
                    yield from self._contents.scan(giver, may_read_keys=self._context.may_read_keys)
                if not by_key:
                    continue
                for slot in self._contents.notable.keys() & set(slots) - cleared:
                    finding = self._methods.stall(giver, slot)
                    (pinned if finding and not self._options.allow_stall else cleared).add(slot)
                    if finding:
                        yield finding
            if len(pinned) == known:
                return plan, plan.owners != needed.owners

    def _approved_owners(self, owners: list[str], pinned: Collection[int]) -> list[str]:
        """Return each slot's owner after the moves in the approved plan, starting from the present `owners`.

        A move is skipped if its slot is in `pinned` or has another owner now, or if its target is no primary.
        The run makes the approved moves because traffic shifts the loads, so that a new plan would differ.
        """
        assert self._context.approved
        ids = {peer.name: peer.id for peer in self.cluster.primaries}
        planned = list(owners)
        for slot, source, target in filter(None, map(parse_move, self._context.approved.items())):
            if owners[slot] == ids.get(source) and target in ids and slot not in pinned:
                planned[slot] = ids[target]
        return planned
