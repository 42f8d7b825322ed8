from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from remedis.errors import Failure
from remedis.fleet.host import Host
from remedis.operations.base import Operation, Run, Scope, Target
from remedis.operations.events import Event, Step
from remedis.operations.rebalance.balancer import Balancer
from remedis.operations.rebalance.loads import By
from remedis.operations.rebalance.nodes import Cluster
from remedis.operations.rebalance.work import Work
from remedis.options import Metavar, Number, Period, Repeated, Text, as_typed, as_written
from remedis.results import Finding
from remedis.text import count, did_you_mean


class Rebalance(Operation[Work]):
    """Even out a cluster by keys, bytes or traffic.

    A node's share follows its redis_weight. Ctrl-C finishes the open slots, and after a kill or a failover
    the next run finishes the work.
    """

    scope: ClassVar[Scope] = Scope.KEYSPACE
    example: ClassVar[str] = "remedis rebalance --limit wallet --by bytes --check"
    rechecks: ClassVar[bool] = False
    repairs_cluster: ClassVar[bool] = True

    by: By = Field("keys", description="What to even out.")
    threshold: Annotated[Number, Field(ge=0.1, le=100), Metavar("PERCENT")] = Field(
        5, description="How far a node may be from its fair share."
    )
    sample_for: Period = Field(as_typed("10s"), description="With --by ops: how long to watch the traffic.")
    drain: Annotated[Repeated[Text], Metavar("HOST")] = Field(
        (), description="Move every slot off this node, given by its name, address or id. Repeatable."
    )
    method: Literal["auto", "atomic", "classic"] = Field(
        "auto",
        description="auto is atomic where the servers have it and the target has no replica; else MIGRATE.",
    )
    stall_limit: Period = Field(
        as_typed("25ms"), description="A key whose MIGRATE would hold a server longer than this pins its slot."
    )
    allow_stall: bool = Field(False, description="Move such keys all the same.")
    repair: bool = Field(False, description="Only close the slots that any tool has left open or half moved.")
    prefer: Literal["source", "target"] | None = Field(
        None, description="With --repair: which copy to keep of a key that differs between two nodes."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.prefer and not self.repair:
            raise ValueError("--prefer goes with --repair")
        if self.repair and self.drain:
            raise ValueError("--repair only closes open slots; drain in a run of its own")
        return self

    @property
    def needs_confirmation(self) -> bool:
        return True

    @property
    def plan_shows_all(self) -> bool:
        return not self.repair

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            host.get("redis_weight", read_weight)

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        if not target.keyspace.is_cluster:
            raise Failure("this server is not part of a cluster; choose one with --limit")
        while True:
            for event in self._attempt(target):
                yield event
                if isinstance(event, Step) and event.work.tries > 1:
                    break
            else:
                return

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        # After a lost reply the slots may be in any state, so the plan looks at them afresh.
        work.tries += 1
        if work.tries == 1:
            yield from work.run()

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        parts = []
        if counts["repaired"] or self.repair:
            parts.append(f"{'would close' if check else 'closed'} {count(counts['repaired'], 'open slot')}")
        if counts["restored"]:
            parts.append(f"restored {count(counts['restored'], 'key')}")
        if counts["slots"]:
            parts.append(
                f"{'would move' if check else 'moved'} {count(counts['slots'], 'slot')} "
                f"with {count(counts['keys'], 'key')}"
            )
        if fullest := counts["fullest_permille"]:
            parts.append(
                f"the fullest node {'would have' if check and counts['slots'] else 'has'} "
                f"{fullest / 1000:.2f} times its share of {self.by}"
            )
        return "; ".join(parts)

    def weights(self, cluster: Cluster, target: Target) -> Generator[Finding, None, dict[str, float]]:
        stated = {peer.id: peer.host.get("redis_weight", read_weight) for peer in cluster.primaries}
        weights = {node: 1.0 if weight is None else weight for node, weight in stated.items()}
        names = {
            name: peer for peer in cluster.peers.values() for name in (peer.name, peer.host.endpoint.address, peer.id)
        }
        for name in self.drain:
            if name not in names:
                raise Failure(f"--drain: {name} is no node of this cluster.{did_you_mean(name, names)}")
            if names[name].id in weights:
                weights[names[name].id] = 0.0
            else:
                yield Finding("not-a-primary", "info", name, "is a replica, so it has no slots to drain")
        if not any(weights.values()):
            raise Failure("every primary is to be drained, so the slots have nowhere to go")
        return weights

    def _attempt(self, target: Target) -> Iterator[Step[Work] | Event]:
        balancer = Balancer(self, target)
        yield from balancer.recover()
        unsettled = balancer.cluster.open_slots or (balancer.resuming and not all(balancer.cluster.owners))
        if not self.repair and not (target.run.check and unsettled):
            yield from balancer.balance()
        yield from balancer.finish()


def read_weight(value: object) -> float:
    text = as_written(value).strip()
    if not text.replace(".", "", 1).isdecimal() or float(text) > 10**6:
        raise ValueError(f"expected a number from 0 to 1,000,000, not {text!r}")
    return float(text)
