"""Report files and notifications."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from remedis.assets import render
from remedis.errors import Failure
from remedis.operations.events import CsvFile, Delivery, HtmlFile, MetricsFile, Notice
from remedis.output.chat import post
from remedis.output.lines import format_cell
from remedis.output.treemap import tile
from remedis.results import Value
from remedis.runner.observer import Observer
from remedis.text import quote


class Courier(Observer):
    """Delivers what operations produce, and prints nothing."""

    def deliver(self, delivery: Delivery) -> None:
        if isinstance(delivery, Notice):
            post(delivery)
            return
        with _replacing(delivery.path) as file:
            match delivery:
                case CsvFile():
                    writer = csv.writer(file, lineterminator="\n")
                    writer.writerow(delivery.header)
                    writer.writerows(map(_no_formula, row) for row in delivery.rows)
                case HtmlFile():
                    file.write(render(delivery.template, **delivery.values, format_cell=format_cell, tile=tile))
                case MetricsFile():
                    file.write(_exposition(delivery))


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Readers see the old file or the new one, never a part. A device or a pipe is written to directly."""
    direct = path.exists() and not path.is_file()
    final = path if direct else path.resolve()
    draft = final if direct else final.with_name(f".{final.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        if not direct:
            draft.replace(final)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not direct:
            draft.unlink(missing_ok=True)


def _no_formula(cell: Value) -> Value:
    """A spreadsheet runs a cell that starts like a formula. In quotes it is text, and --key still takes it."""
    return quote(cell.encode()) if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell


def _exposition(metrics: MetricsFile) -> str:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for name, description, labels, value in metrics.samples:
        if name not in gauges:
            gauges[name] = Gauge(name, description, list(labels), registry=registry)
        (gauges[name].labels(**labels) if labels else gauges[name]).set(value)
    return generate_latest(registry).decode()
