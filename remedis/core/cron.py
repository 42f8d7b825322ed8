"""Cron expressions, and the same times in systemd's words."""

import re
from collections.abc import Iterable
from datetime import datetime
from itertools import islice

from cronsim import CronSim, CronSimError

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAYS = ("Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat")


def parse_cron(expression: str, start: datetime | None = None) -> CronSim:
    """Return an iterator of run times after `start`. Raise ValueError unless it is a macro or five plain fields."""
    fields = normal_form(expression).split()
    # Seconds, L and # are extensions that cron and Kubernetes lack.
    if len(fields) != 5 or re.search(r"[#lL]", fields[2] + fields[4]):
        raise ValueError(f"{expression!r} is not a cron expression of five plain fields, such as '30 3 * * *'")
    try:
        return CronSim(" ".join(fields), start or datetime.now())
    except CronSimError as error:
        raise ValueError(f"{expression!r} is not a cron expression: {str(error).lower()}") from None


def normal_form(expression: str) -> str:
    """Return a cron expression with single spaces, and with a macro such as @daily spelt out."""
    return " ".join(_MACROS.get(expression.strip().lower(), expression).split())


def next_runs(expression: str, start: datetime, number: int = 3) -> list[datetime]:
    """Return the next `number` times after `start` at which a cron expression fires."""
    return list(islice(parse_cron(expression, start), number))


def on_calendar(expression: str) -> list[str]:
    """Return the systemd OnCalendar values that together fire at the same times as a cron expression.

    With both a day of the month and a weekday there are two, since cron fires on either and systemd only on both.
    """
    cron = parse_cron(expression)
    days, months = _listed(cron.days, 31), _listed(cron.months, 12)
    weekdays = ",".join(_WEEKDAYS[day] for day in _weekdays(cron)) + " " if len(_weekdays(cron)) < 7 else ""
    time = f"{_listed(cron.hours, 24)}:{_listed(cron.minutes, 60)}:00"
    if cron.day_and:
        return [f"{weekdays}*-{months}-{days} {time}"]
    # With a day and a weekday, cron runs on either and systemd on both, so each gets a line.
    return [f"*-{months}-{days} {time}", f"{weekdays}*-{months}-* {time}"]


def portable(expression: str, *, for_kubernetes: bool) -> str:
    """Return the cron expression rewritten so that Debian's cron and Kubernetes read it alike.

    Debian has no `5/15` and Kubernetes no Sunday as 7, so any field but `*` or `*/N` becomes a list of numbers.
    Raise ValueError for days that schedulers disagree on. `for_kubernetes` also refuses `*/N` days with a weekday.
    """
    cron = parse_cron(expression)
    fields = normal_form(expression).split()
    if for_kubernetes and cron.day_and and "*" not in (fields[2], fields[4]):
        raise ValueError("Kubernetes reads a step in the day together with a weekday otherwise than cron does")
    # Spelt out, such a field would lose the * that makes cron ask for both the day and the weekday.
    if any(field.startswith("*") and "," in field for field in (fields[2], fields[4])):
        raise ValueError("schedulers disagree on a list of days that starts with *; write the days out")
    values = [cron.minutes, cron.hours, cron.days, cron.months, _weekdays(cron)]
    return " ".join(
        field if re.fullmatch(r"\*(/\d+)?", field) else ",".join(map(str, sorted(numbers)))
        for field, numbers in zip(fields, values, strict=True)
    )


def _weekdays(cron: CronSim) -> list[int]:
    """Return a cron expression's days of the week, with Sunday as 0."""
    return sorted({day % 7 for day in cron.weekdays if isinstance(day, int)})


def _listed(values: Iterable[object], every: int) -> str:
    """Return a cron field's numbers with commas between, or `*` if there are `every` of them, such as 24 hours."""
    numbers = sorted(value for value in values if isinstance(value, int))
    return "*" if len(numbers) == every else ",".join(f"{number:02d}" for number in numbers)
