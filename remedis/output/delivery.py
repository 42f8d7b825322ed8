"""Report files and notifications."""

import csv

from remedis.core.assets import render
from remedis.core.files import replacing_text
from remedis.core.results import Value
from remedis.core.text import quote
from remedis.framework.events import CsvFile, Delivery, HtmlFile, MetricsFile, Notice, TextFile
from remedis.output.chart import plot
from remedis.output.chat import post
from remedis.output.lines import format_cell
from remedis.output.treemap import tile
from remedis.runner.observer import Observer


class ReportSender(Observer):
    """Delivers what operations produce, and prints nothing."""

    def deliver(self, delivery: Delivery) -> None:
        """Post a notice, or write a report's file in place of any old one."""
        if isinstance(delivery, Notice):
            post(delivery)
            return
        with replacing_text(delivery.path) as file:
            match delivery:
                case CsvFile():
                    writer = csv.writer(file, lineterminator="\n")
                    writer.writerow(delivery.header)
                    writer.writerows(map(_no_formula, row) for row in delivery.rows)
                case HtmlFile():
                    file.write(
                        render(delivery.template, **delivery.values, format_cell=format_cell, tile=tile, plot=plot)
                    )
                case MetricsFile():
                    file.write(_exposition(delivery))
                case TextFile():
                    file.write(delivery.text)


def _no_formula(cell: Value) -> Value:
    """Return a CSV cell in redis-cli's quotes if it starts with =, +, - or @, and any other cell as it is.

    A spreadsheet would run such text as a formula. --key accepts the quoted form too.
    """
    return quote(cell.encode()) if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell


def _exposition(metrics: MetricsFile) -> str:
    """Return the gauges in Prometheus's text format, each with the file's name as its label `textfile`.

    Without that label, node_exporter would drop a series that two of its files have.
    """
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for name, description, labels, value in metrics.samples:
        labels = {**labels, "textfile": metrics.path.name}
        if name not in gauges:
            gauges[name] = Gauge(name, description, list(labels), registry=registry)
        gauges[name].labels(**labels).set(value)
    return generate_latest(registry).decode()
