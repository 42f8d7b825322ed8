"""The results as gauges for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from remedis.core.results import Result
from remedis.operations.diagnose.doctor.catalog import checks, codes


def samples(results: Sequence[Result]) -> Iterator[tuple[str, str, dict[str, str], float]]:
    """Yield (name, help text, labels, value) for each Prometheus gauge of doctor's results.

    They give the time of the run and, for each host, whether it is up, its findings by code, and its metrics.
    """
    gauges = {name: text for check in checks() for name, text in check.gauges.items()}
    yield "remedis_doctor_last_run_timestamp_seconds", "When doctor last ran.", {}, time.time()
    for result in (result for result in results if result.status != "skipped"):
        host = {"host": result.host}
        yield "remedis_up", "Whether the server could be examined.", host, not result.failed
        yield "remedis_checks_not_run", "Checks that could not run.", host, result.counts.get("not_checked", 0)
        for (code, severity), number in Counter((f.code, f.severity) for f in result.findings).items():
            yield "remedis_findings", "Findings, by code.", {**host, "code": code, "severity": severity}, number
        present = {finding.code for finding in result.findings if finding.severity != "info"}
        for code in sorted(present) if result.failed else dict.fromkeys([*codes(), *sorted(present)]):
            yield (
                "remedis_incident",
                "1 while a code is a warning or critical.",
                {**host, "code": code},
                code in present,
            )
        for table in (table for table in result.tables if table.name == "metrics"):
            for name, value in table.records()[0].items():
                yield f"remedis_{name}", gauges.get(name, name), host, float(value or 0)
