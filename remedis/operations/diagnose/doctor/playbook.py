"""The remedies as a playbook to review."""

import json
from collections.abc import Iterator, Sequence

from remedis.core.errors import UsageError
from remedis.core.secrets import hide_secrets
from remedis.core.text import CommandLine, printable, show
from remedis.framework import registry
from remedis.framework.operation import Impact
from remedis.framework.views import Problem

_HEAD = """\
# The remedies that `remedis doctor` has found, the most urgent first. Read each before you run it.
# A step tagged `never` removes data or interrupts clients. It runs only if --tags names its code.
"""


def playbook_of(problems: Sequence[Problem], unexamined: Sequence[str]) -> str:
    """Return the YAML text of a playbook with the problems' remedies, and a comment on hosts not examined.

    Notes without a remedy are left out. A remedy that cannot be a step becomes a comment.
    """
    plays = ["\n".join(_play(problem)) for problem in problems if problem.remedy or problem.severity != "info"]
    if unexamined:
        plays.insert(0, f"# Not examined, and so without remedies here: {printable(', '.join(unexamined))}")
    has_steps = any("\n- name: " in play for play in plays)
    return "\n".join([_HEAD, *(f"{play}\n" for play in plays), *([] if has_steps else ["- hosts: all\n  tasks: []\n"])])


def _play(problem: Problem) -> Iterator[str]:
    """Yield one problem's YAML lines: its evidence as comments, then its remedy as a play or a "By hand" comment."""
    for line in [f"{problem.severity}: {problem.code} on {', '.join(problem.hosts)}", *problem.evidence]:
        yield f"# {printable(line)}"
    remedy = problem.remedy
    if isinstance(remedy, CommandLine) and _holds_a_secret([*remedy.flags.values(), *problem.hosts]):
        # With stars in its place, the step would name other keys.
        yield f"# By hand: remedis {remedy.task}, whose options hold a secret"
        return
    if not isinstance(remedy, CommandLine) or not (step := _step(remedy)):
        if remedy:
            yield f"# By hand: {printable(remedy)}"
        return
    options, removes = step
    yield f"- name: {problem.code}"
    yield f"  hosts: {_scalar(remedy.flags.get('limit') or ','.join(problem.hosts))}"
    yield "  tasks:"
    yield f"    - {remedy.task.replace('-', '_')}:{'' if options else ' {}'}"
    for name, value in options.items():
        yield f"        {name}: {_scalar(value)}"
    yield f"      tags: [{'never, ' if removes else ''}{problem.code}]"


def _step(remedy: CommandLine) -> tuple[dict[str, object], bool] | None:
    """Return a remedy's options for a playbook step, and whether the step must be tagged `never`.

    The tag is for a remedy that removes something, or has --check.
    Return None for invalid options, and for a split without a phase, which only advises.
    """
    model = registry.load(remedy.task)
    options = {name: _plain(value) for name, value in remedy.flags.items() if name in model.model_fields}
    if remedy.task == "split" and "phase" not in options:
        return None
    try:
        impact = model.of(options).behaviour.impact
    except UsageError:
        return None
    return options, impact is Impact.REMOVES or "check" in remedy.flags


def _holds_a_secret(value: object) -> bool:
    """Return whether a value, or an item of a list, contains a known password."""
    if isinstance(value, list):
        return any(map(_holds_a_secret, value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return hide_secrets(text) != text


def _plain(value: object) -> object:
    """Return a value that YAML can hold: bytes, such as Redis key names, become text, also inside lists."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return show(value) if isinstance(value, bytes) else value


def _scalar(value: object) -> str:
    """Return a value as JSON, which is YAML too. If it holds `{`, tag it `!unsafe`, so it is not read as a template."""
    text = json.dumps(value, ensure_ascii=False)
    return f"!unsafe {text}" if "{" in text else text
