"""The steps that need no server: debug, assert, fail, set_fact and pause. Working one out changes nothing."""

import json
from dataclasses import dataclass, field
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.results import Status
from remedis.core.secrets import remember_secret
from remedis.core.text import HIDDEN, hide_url_passwords
from remedis.inventory.templating import Definition, RenderedValue, ValueNotKnown, Variables
from remedis.playbook.model import PlaybookStep, conditions_of
from remedis.playbook.rendering import holds, number_of, render, shown


@dataclass
class LocalOutcome:
    """What a step without a server says, and what is to follow from it."""

    message: str
    status: Status = "ok"
    facts: dict[str, Definition] = field(default_factory=dict)
    pause: float = 0.0  # seconds
    asks: bool = False  # its message is a question to wait at


def work_out(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return the outcome of a debug, assert, fail, set_fact or pause step, without setting facts or waiting.

    The outcome has a message and a status, the facts to set, and how long to pause or whether to ask.
    Raise ValueNotKnown if it depends on a step that has not run.
    """
    steps = {"debug": _debug, "assert": _assert, "fail": _fail, "set_fact": _set_fact, "pause": _pause}
    return steps[step.task](step, variables)


def _debug(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return the outcome of a `debug` step, with its message or its variable's value, and secrets hidden.

    A step with a verbosity above 0 is skipped. Raise UsageError if it has both msg and var.
    """
    options = step.options
    if "msg" in options and "var" in options:
        raise UsageError(f"{options.place('var')}: debug takes msg or var, not both")
    if number_of(options, "verbosity", variables, 0):
        return LocalOutcome("it asks for more verbosity", "skipped")
    if "var" not in options:
        return LocalOutcome(_text(step, "msg", variables, "Hello world!"))
    name = str(render(options["var"], options.place("var"), "var", variables))
    value = shown(f"{{{{ ({name}) | default('VARIABLE IS NOT DEFINED!') }}}}", options.place("var"), "var", variables)
    return LocalOutcome(f"{name}: {_as_text(value)}")


def _assert(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return a failed outcome at the first false condition, or a success if all are true.

    Raise ValueNotKnown if none is false, but one cannot be decided yet.
    """
    if not (conditions := conditions_of(step.options, "that")):
        raise UsageError(f"{step.options.place()}: assert needs that")
    verdicts = []
    for condition in conditions:
        verdicts.append(holds([condition], variables, "that"))
        if verdicts[-1] is False:
            name = "fail_msg" if "fail_msg" in step.options else "msg"
            return LocalOutcome(_text(step, name, variables, f"Assertion failed: {condition.expression}"), "failed")
    if None in verdicts:
        _text(step, "fail_msg", variables, "")  # so that a mistake in it is found before it is needed
        raise ValueNotKnown
    return LocalOutcome(_text(step, "success_msg", variables, "All assertions passed"))


def _fail(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return a failed outcome with the rendered message of a `fail` step."""
    return LocalOutcome(_text(step, "msg", variables, "Failed as requested from task"), "failed")


def _set_fact(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return an outcome with the rendered facts, for the caller to set.

    A text that is made from a secret is hidden in all output from now on.
    """
    facts = {}
    for name, written in step.options.items():
        if name != "cacheable":
            place = step.options.place(name)
            value = render(written, place, name, variables)
            masked = value if isinstance(value, bool) else shown(written, place, "the value", variables)
            if isinstance(value, str) and HIDDEN in str(masked):
                remember_secret(value)
            facts[name] = Definition(RenderedValue(value, masked), place)
    if not facts:
        raise UsageError(f"{step.options.place()}: set_fact needs a `name: value` line")
    return LocalOutcome(f"set {', '.join(facts)}", facts=facts)


def _pause(step: PlaybookStep, variables: Variables) -> LocalOutcome:
    """Return an outcome that says how long to wait, or what to ask. The caller does the waiting."""
    options = step.options
    if "seconds" in options and "minutes" in options:
        raise UsageError(f"{options.place('minutes')}: pause takes seconds or minutes, not both")
    if "seconds" not in options and "minutes" not in options:
        return LocalOutcome(_text(step, "prompt", variables, "Press Enter to go on, or Ctrl-C to stop"), asks=True)
    seconds = number_of(options, "seconds", variables, 0) + 60 * number_of(options, "minutes", variables, 0)
    return LocalOutcome(_text(step, "prompt", variables, f"a pause of {seconds:g} s"), pause=seconds)


def _text(step: PlaybookStep, name: str, variables: Variables, default: str) -> str:
    """Return an option rendered for display, or the default if it is not given."""
    if name not in step.options:
        return default
    return _as_text(shown(step.options[name], step.options.place(name), name, variables))


def _as_text(value: Any) -> str:
    """Return a string as it is and any other value as JSON, with the passwords in URLs hidden."""
    return hide_url_passwords(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
