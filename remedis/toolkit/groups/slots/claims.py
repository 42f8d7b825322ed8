"""Slots that two nodes claim. Once they meet, the one with the lower config epoch erases its keys in those slots."""

from collections.abc import Iterator
from typing import NamedTuple

from remedis.core.text import count
from remedis.keyspace.cluster import Node
from remedis.keyspace.members import Member
from remedis.toolkit.groups.picture import Group, has_every_write_of
from remedis.toolkit.groups.slots.nodes import count_keys, spans


class LostClaim(NamedTuple):
    """Slots that a primary still claims, though another node has them by a config epoch that is not lower."""

    loser: Member
    winner: Member
    slots: list[int]
    keys_at_stake: int  # the loser's keys in these slots; 0 if the winner is seen to have all its writes

    @property
    def harm(self) -> str:
        """The sentence that says what the loser erases, and why."""
        return (
            f"{self.loser.name} will erase its {count(self.keys_at_stake, 'key')} in slots {spans(self.slots)}, which "
            f"{self.winner.name} has taken over, and may hold writes that {self.winner.name} lacks"
        )


def lost_claims(cluster: Group) -> Iterator[LostClaim]:
    """Yield a LostClaim for each live primary and rival that claim the same slots, unless the rival's epoch is lower.

    Once the two meet, the primary loses those slots and erases its keys in them.
    """
    claims = _claims(cluster)
    for loser in cluster.primaries:
        own = set(loser.own.slots)
        for winner, claim in claims.items():
            if winner is loser or claim.epoch < loser.own.epoch or not (slots := sorted(own.intersection(claim.slots))):
                continue
            is_kept = winner.connection and has_every_write_of(winner, loser)
            keys = 0 if is_kept else sum(sum(counts.values()) for counts in count_keys(loser, slots))
            yield LostClaim(loser, winner, slots, keys)


def _claims(cluster: Group) -> dict[Member, Node]:
    """Return each primary's line of CLUSTER NODES: its own, or for one that is down the newest that a live node has."""
    claims = {primary: primary.own for primary in cluster.primaries}
    for absent in cluster.absent:
        if lines := [node for member in cluster.live for node in member.nodes if node.id == absent.id]:
            claims[absent] = max(lines, key=lambda node: node.epoch)
    return claims
