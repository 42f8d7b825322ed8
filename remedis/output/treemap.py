"""A treemap whose tiles are close to square."""

from collections.abc import Sequence
from typing import NamedTuple


class Tile(NamedTuple):
    """In percent of the whole."""

    left: float
    top: float
    width: float
    height: float


def tile(sizes: Sequence[float], aspect: float) -> list[Tile]:
    """A tile for each size, which must be positive and descending, in an area `aspect` times as wide as high."""
    left, top, width, height = 0.0, 0.0, aspect, 1.0
    areas = [size * aspect / sum(sizes) for size in sizes]
    tiles = []
    while areas:
        side, taken = max(min(width, height), 1e-9), 1
        while taken < len(areas) and _worst(areas[: taken + 1], side) <= _worst(areas[:taken], side):
            taken += 1
        strip, areas = areas[:taken], areas[taken:]
        depth, along, upright = sum(strip) / side, 0.0, width >= height
        for area in strip:
            span = area / depth
            box = (left, top + along, depth, span) if upright else (left + along, top, span, depth)
            tiles.append(Tile(100 * box[0] / aspect, 100 * box[1], 100 * box[2] / aspect, 100 * box[3]))
            along += span
        if upright:
            left, width = left + depth, width - depth
        else:
            top, height = top + depth, height - depth
    return tiles


def _worst(strip: Sequence[float], side: float) -> float:
    """The most elongated tile's ratio, if these lie along one side."""
    depth_squared = (sum(strip) / side) ** 2
    return max(strip[0] / depth_squared, depth_squared / strip[-1])
