"""The cure for each cause, by its code. A cause that has none is described, and left alone."""

from remedis.operations.topology.repair.case import Cure

CURES: dict[str, Cure] = {}
