"""The flags of `trim`."""

from typing import Any

from pydantic import Field

from remedis.core.options import File
from remedis.operations.cleanup.trim.goals import TrimGoal
from remedis.toolkit.keys.operation import KeyOperation


class TrimOptions(TrimGoal, KeyOperation[Any]):
    """The goal, the choice of keys, and what to do with the removed elements."""

    archive: File | None = Field(None, description="Save what is removed to this file first, for `restore`.")
    allow_stall: bool = Field(False, description="Also remove elements that are too big to go gently.")
