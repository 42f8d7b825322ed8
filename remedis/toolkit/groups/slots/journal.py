"""What an unfinished run had in hand: the slots that it may have opened, and what it moved."""

from dataclasses import asdict, dataclass, field

from remedis.framework.context import ApplyContext, PlanContext
from remedis.toolkit.groups.slots.replicas import Position


@dataclass
class Transfer:
    """Slots given to one target, with the number of keys in each."""

    source: str
    confirmed: Position  # the target's, when its replicas last had everything
    slots: list[int]
    keys: list[int]


@dataclass
class RebalanceRecord:
    """The journal's entry for one cluster. `ranges` are the slots that may be open."""

    ranges: list[list[int]] = field(default_factory=list)
    stats_turned_on: list[str] = field(default_factory=list)  # node ids; only earlier releases wrote it
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def slots(self) -> set[int]:
        """The slots that the run has begun to move."""
        return {slot for first, last in self.ranges for slot in range(first, last + 1)}

    @property
    def sources(self) -> set[str]:
        """The node ids of the sources of all recorded transfers. Their keys may still be in a spool file."""
        return {transfer.source for transfer in self.transfers}


def load(context: PlanContext) -> RebalanceRecord:
    """Return the cluster's record of an unfinished rebalance, or an empty record."""
    stored = context.records.get(context.keyspace, "rebalance") or {}
    transfers = [
        Transfer(**{**transfer, "confirmed": Position(**transfer["confirmed"])})
        for transfer in stored.pop("transfers", ())
    ]
    return RebalanceRecord(**stored, transfers=transfers)


def save(context: ApplyContext, record: RebalanceRecord) -> None:
    """Store the journal of a rebalance for this cluster."""
    # `asdict` of the whole record would copy each of thousands of slots, one by one.
    transfers = [vars(transfer) | {"confirmed": asdict(transfer.confirmed)} for transfer in record.transfers]
    context.records.put(context.keyspace, "rebalance", vars(record) | {"transfers": transfers})
