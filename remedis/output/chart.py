"""The geometry of a line chart, for a page that runs no script."""

from collections.abc import Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 1000, 100

# A time, and a value. None breaks the line, as at a restart.
Point = tuple[float, float | None]


class Plot(NamedTuple):
    """An SVG path for each series, and the value at the top of the chart."""

    paths: list[str]
    top: float


def plot(series: Sequence[Sequence[Point]], start: float, end: float) -> Plot:
    """Return the SVG paths of these series from the time `start` to `end`, scaled to their highest value."""
    top = max((value for points in series for _, value in points if value), default=0)
    return Plot([_path(points, start, max(end - start, 1), top or 1) for points in series], top)


def _path(points: Sequence[Point], start: float, span: float, top: float) -> str:
    """Return the SVG path of one series, with a gap at each None.

    The chart covers `span` seconds from `start`, and the values from 0 to `top`.
    """
    moves = []
    is_drawing = False
    for time, value in points:
        if value is not None:
            place = f"{max(0, time - start) / span * WIDTH:.1f},{HEIGHT - value / top * HEIGHT:.1f}"
            moves.append(f"L{place}" if is_drawing else f"M{place}h0")  # with round caps, a lone point shows as a dot
        is_drawing = value is not None
    return "".join(moves)
