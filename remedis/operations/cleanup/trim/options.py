"""The flags of `trim`."""

from typing import Any

from pydantic import Field

from remedis.operations.cleanup.trim.goals import TrimGoal
from remedis.toolkit.keys.removal.operation import ArchivingOperation


class TrimOptions(TrimGoal, ArchivingOperation[Any]):
    """The goal, the choice of keys, and what to do with the removed elements."""

    allow_stall: bool = Field(False, description="Also remove elements that are too big to go gently.")
