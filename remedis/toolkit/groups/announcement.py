"""Telling Sentinel of a primary that has taken over already.

Sentinel has no command for that. But SENTINEL FAILOVER ends well if the replica that it picks is the new primary.
Sent while the old primary takes writes, it would lose them: so no such request may be left on its way.
"""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.results import Finding
from remedis.framework.context import ApplyContext
from remedis.framework.events import Event, Pause
from remedis.keyspace.members import Member, address_in
from remedis.keyspace.replication import within
from remedis.toolkit.config.borrowed import borrowing, rewrite_config
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Entry, Sentinel
from remedis.toolkit.groups.survey import wait_for
from remedis.toolkit.groups.switch import ask

PRIORITY = "replica-priority"
_REFRESH = 12.0  # seconds; Sentinel asks each server for its INFO every ten
_BEST_MOMENT = 0.5  # seconds after it has done so
_ATTEMPT = 3.0  # seconds


class SentinelsRefuse(Failure):
    """No Sentinel fails over, and no request is on its way to one."""

    def __init__(self, cause: str, *, may_pass: bool) -> None:
        """Make the failure. `may_pass` says that the cause may be temporary, so that a retry could succeed."""
        super().__init__(cause)
        self.may_pass = may_pass


def require_fit_sentinels(group: Group) -> None:
    """Raise Failure if the Sentinels cannot be trusted with a failover, for a reason that waiting would not end.

    Those are: none answers, they watch the group under several names, or they could promote an unannounced replica.
    """
    if not group.live_sentinels:
        raise Failure("none of its Sentinels answers")
    if len(services := sorted({name for sentinel in group.sentinels for name in sentinel.services})) > 1:
        raise Failure(f"Sentinels watch it under several names ({', '.join(services)}), and would not fail over as one")
    unannounced = [member for member in group.live if member.info.get("replica_announced") == "0"]
    if promotable := [member.name for member in unannounced if member.info["slave_priority"] != "0"]:
        raise Failure(
            f"{promotable[0]} has replica-announced no, so Sentinel could promote it and does not show its state. "
            "Give it replica-priority 0, or announce it"
        )
    for sentinel in group.live_sentinels:
        if sentinel.unlisted_replicas > len(unannounced):
            raise Failure(
                f"{sentinel.name} knows a replica with replica-announced no that has no link, and could promote it. "
                "Bring it back, or have each Sentinel forget it with SENTINEL RESET"
            )


def rivals_of(group: Group, successor: str) -> list[str]:
    """Return the names of the replicas, other than `successor`, that a Sentinel could promote."""
    seen = {group.named_in(sentinel, entry) for sentinel in group.live_sentinels for entry in sentinel.candidates}
    return sorted(seen - {successor})


def able_sentinels(group: Group, successor: str) -> list[Sentinel]:
    """Return the live Sentinels that would carry out a failover now, and that see `successor` as promotable."""
    return [each for each in group.live_sentinels if not each.inability and _entry(group, each, successor)]


def no_able_sentinel(group: Group, successor: str) -> str | None:
    """Return why no Sentinel can be asked to fail over to this server now, or None if one can."""
    if busy := next((sentinel for sentinel in group.live_sentinels if sentinel.is_failing_over), None):
        return busy.inability
    if able_sentinels(group, successor):
        return None
    inability = next(filter(None, (sentinel.inability for sentinel in group.live_sentinels)), None)
    return inability or f"no Sentinel sees {successor} as a healthy replica"


class Announcement(ExitStack):
    """Has the Sentinels name one server as the primary. The priorities that it borrows go back when it closes."""

    def __init__(self, context: ApplyContext, group: Group, successor: str) -> None:
        """Prepare to announce the server named `successor`, and note which Sentinels could pick it. Nothing is sent."""
        super().__init__()
        self._context = context
        self._group = group
        self._successor = successor
        self._order = able_sentinels(group, successor)
        self._unanswered: set[Sentinel] = set()
        self._at_work: set[Sentinel] = set()
        self._are_others_barred = False
        self._lenders: set[Member] = set()
        self.callback(self._save_own_priorities)

    def steer(self) -> Generator[Event, None, Group]:
        """Make the successor the Sentinels' first choice, wait until they know that, and return the group then.

        If another replica ranks as high, the successor gets replica-priority 1, and each other with 1 gets 2.
        The old values go back when the announcement closes.
        """
        successor = self._group.member(self._successor)
        rivals = [each for each in self._group.live if each is not successor and _priority(each)]
        if any(_priority(rival) <= _priority(successor) for rival in rivals):
            self._borrow({successor: 1} | {rival: 2 for rival in rivals if _priority(rival) == 1})
        return (yield from self.await_choice())

    def await_choice(self) -> Generator[Event, None, Group]:
        """Wait until each Sentinel that can act would pick the successor, and return the group as it is then.

        Also store that group, and its able Sentinels as the ones to ask. Raise GaveUp if the wait runs out.
        """
        patience = _REFRESH + self._context.run.recover_for
        self._group = yield from wait_for(self._context, self._would_pick_another, patience)
        self._order = able_sentinels(self._group, self._successor)
        return self._group

    def await_quickest_moment(self) -> Iterator[Pause]:
        """Wait until one Sentinel would finish a failover fastest, and make it the first to be asked.

        That is half a second after its last INFO of the successor. It sees a promotion only in its next INFO, a
        second after the last, and its own steps take up to 0.3 s.
        If no such moment comes within 12 seconds, return all the same.
        """
        deadline = time.monotonic() + _REFRESH
        while time.monotonic() < deadline:
            for sentinel in self._order:
                entry = _entry(self._group, Sentinel.read(sentinel.host, sentinel.server), self._successor)
                if entry and (age := int(entry["info-refresh"]) / 1000) <= _BEST_MOMENT:
                    self._order.sort(key=lambda each: each is not sentinel)
                    time.sleep(_BEST_MOMENT - age)
                    return
            yield Pause(0.1, "for the moment at which Sentinel is quickest")

    def make(self) -> None:
        """Send SENTINEL FAILOVER to one Sentinel after the other, until one names a new primary.

        Raise SentinelsRefuse if all refuse and no request is pending, and Failure once --recover-for has run out.
        """
        deadline = time.monotonic() + self._context.run.recover_for
        cause = "no Sentinel can act"
        may_pass = False
        while time.monotonic() < deadline:
            for sentinel in self._order:
                try:
                    if self._request_failover(sentinel):
                        return
                    cause = f"{sentinel.name} does not finish its failover"
                except (TransientError, CommandError) as problem:
                    cause = f"{sentinel.name}: {problem}"
                    may_pass |= isinstance(problem, TransientError)
            if not (self._unanswered or self._at_work):
                raise SentinelsRefuse(cause, may_pass=may_pass)
            time.sleep(0.1)
        raise Failure(
            f"{self._successor} has taken over, but clients are not told of it: {cause}. Sentinel will find it by "
            "itself; running this again is quicker"
        )

    def bar_others(self) -> None:
        """Set replica-priority 0 on every live server but the successor, until the announcement closes.

        A request that reaches a Sentinel late then finds no other server to promote.
        """
        if not self._are_others_barred:
            self._borrow({member: 0 for member in self._group.live if member.name != self._successor})
            self._are_others_barred = True

    def fence(self) -> Iterator[Event]:
        """Kill the connection of each unanswered SENTINEL FAILOVER, so that the request cannot arrive late.

        Try until --recover-for has run out. Then yield a warning for each Sentinel that may still get one, and go on.
        """
        deadline = time.monotonic() + self._context.run.recover_for
        for sentinel in sorted(self._unanswered, key=lambda each: each.name):
            while not self._is_fenced(sentinel):
                if time.monotonic() > deadline:
                    message = (
                        "has not answered a SENTINEL FAILOVER. If it gets that yet, it fails over and loses writes"
                    )
                    yield Finding("request-unanswered", "warning", sentinel.name, message)
                    break
                yield Pause(0.2, f"for {sentinel.name}, which may yet get a request")

    def _request_failover(self, sentinel: Sentinel) -> bool:
        """Send a Sentinel SENTINEL FAILOVER, and return whether it names a new primary within three seconds.

        Nothing is sent if it names one already. While an earlier request is pending, all other servers first get
        replica-priority 0. The Sentinel is noted as unanswered until it replies, and then as at work. A refusal other
        than INPROG is raised.
        """
        if self._unanswered or self._at_work:
            self.bar_others()
        if self._names_another(sentinel):
            return True
        self._unanswered.add(sentinel)
        try:
            ask(self._context, sentinel, "SENTINEL", "FAILOVER", sentinel.service)
        except CommandError as refusal:
            self._unanswered.discard(sentinel)
            if refusal.code != "INPROG":
                self._at_work.discard(sentinel)
                raise
        self._unanswered.discard(sentinel)
        self._at_work.add(sentinel)
        return within(_ATTEMPT, lambda: self._names_another(sentinel))

    def _names_another(self, sentinel: Sentinel) -> bool:
        """Return whether a Sentinel names another primary now than when we last surveyed the group."""
        host, port = ask(self._context, sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", sentinel.service)
        return (host.decode(), int(port)) != address_in(sentinel.primary)

    def _is_fenced(self, sentinel: Sentinel) -> bool:
        """Send the Sentinel a PING to cancel its unanswered request, and return whether that can no longer arrive.

        The PING does the fencing: before it, our link ends the lost connection on the Sentinel with CLIENT KILL.
        Return False if that kill fails, or if the Sentinel does not answer.
        """
        with suppress(TransientError):
            sentinel.server.call("PING")  # which first closes the lost connection on the Sentinel's side
            return sentinel.host.endpoint.address not in self._context.session.unfenced
        return False

    def _would_pick_another(self, group: Group) -> str | None:
        """Return why the Sentinels would not pick the successor now, or None if they would."""
        for sentinel in able_sentinels(group, self._successor):
            priorities = {group.named_in(sentinel, each): int(each["slave-priority"]) for each in sentinel.candidates}
            ours = priorities.pop(self._successor)
            if any(priority <= ours for priority in priorities.values()):
                return f"{sentinel.name} has not heard that it is to choose {self._successor}"
        return no_able_sentinel(group, self._successor)

    def _borrow(self, priorities: Mapping[Member, int]) -> None:
        """Set each server's replica-priority to its value in `priorities`, until the announcement closes."""
        for member, priority in priorities.items():
            self._lenders.add(member)
            self.enter_context(borrowing(self._context, member.server, {PRIORITY: str(priority)}))

    def _save_own_priorities(self) -> None:
        """Put the borrowed priorities back and save them by CONFIG REWRITE, if a Sentinel may have begun a failover.

        In a failover Sentinel has the servers rewrite their files, which saves the borrowed values.
        """
        if self._at_work or self._unanswered:
            return_priorities(self._context, list(self._lenders))


def return_priorities(context: ApplyContext, members: Sequence[Member]) -> None:
    """Put each server's borrowed replica-priority back, and save it with CONFIG REWRITE.

    In a failover Sentinel has the servers rewrite their files, which saves the borrowed value.
    """
    for member in members:
        with suppress(CommandError):  # a server that cannot rewrite its file has not saved our value either
            try:
                rewrite_config(context, member.server)
            except TransientError:
                rewrite_config(
                    context, member.server
                )  # Sentinel closes the clients of each server that it reconfigures


def _priority(member: Member) -> int:
    """Return a server's replica-priority, or 0 if its INFO has none."""
    return int(member.info.get("slave_priority", 0))


def _entry(group: Group, sentinel: Sentinel, name: str) -> Entry | None:
    """Return a Sentinel's entry for this replica, if it could promote that one."""
    return next((entry for entry in sentinel.candidates if group.named_in(sentinel, entry) == name), None)
