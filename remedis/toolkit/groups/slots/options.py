"""The flags of `rebalance`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from remedis.core.options import Metavar, Number, Options, Period, Repeated, Text, as_typed
from remedis.toolkit.groups.slots.loads import By


class RebalanceOptions(Options):
    """What to even out, and by which method."""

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
        """Raise ValueError for --prefer without --repair, and for --drain with --repair."""
        if self.prefer and not self.repair:
            raise ValueError("--prefer goes with --repair")
        if self.repair and self.drain:
            raise ValueError("--repair only closes open slots; drain in a run of its own")
        return self
