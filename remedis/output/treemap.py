"""A treemap whose tiles are close to square."""

from collections.abc import Sequence
from typing import NamedTuple


class Tile(NamedTuple):
    """A rectangle, in percent of the whole map."""

    left: float
    top: float
    width: float
    height: float


def tile(sizes: Sequence[float], aspect: float) -> list[Tile]:
    """Return a tile for each size, in an area `aspect` times as wide as high. Sizes are positive and descending."""
    left, top, width, height = 0.0, 0.0, aspect, 1.0
    areas = [size * aspect / sum(sizes) for size in sizes]
    tiles = []
    while areas:
        side = max(min(width, height), 1e-9)
        taken = 1
        while taken < len(areas) and _worst(areas[: taken + 1], side) <= _worst(areas[:taken], side):
            taken += 1
        strip, areas = areas[:taken], areas[taken:]
        depth = sum(strip) / side
        upright = width >= height
        along = 0.0
        for area in strip:
            span = area / depth
            box = (left, top + along, depth, span) if upright else (left + along, top, span, depth)
            tiles.append(Tile(100 * box[0] / aspect, 100 * box[1], 100 * box[2] / aspect, 100 * box[3]))
            along += span
        if upright:
            left += depth
            width -= depth
        else:
            top += depth
            height -= depth
    return tiles


def _worst(strip: Sequence[float], side: float) -> float:
    """Return the worst aspect ratio among tiles with the areas in `strip`, laid in one row of the length `side`."""
    depth_squared = (sum(strip) / side) ** 2
    return max(strip[0] / depth_squared, depth_squared / strip[-1])
