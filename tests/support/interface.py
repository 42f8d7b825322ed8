"""The public names, as this checkout has them."""

from dataclasses import fields

import remedis
from remedis.cli import catalog
from remedis.core.results import Change, Finding, Report, Result
from remedis.framework import registry
from remedis.playbook.model import PLAY_KEYS, STEP_KEYS


def public_names():
    names = []
    for command in map(catalog.load, catalog.summaries()):
        names.append(f"task {command.name}" + " with shared flags" * command.on_fleet)
        for owner, flags in ((command.name, command.own_flags), ("shared", command.shared_flags)):
            for flag in flags:
                kind = " repeatable" if flag.repeatable else " value" if flag.metavar else ""
                if flag.name == "--match" and flag.repeatable:  # it was released as a single value
                    names.append(f"flag {owner} --match value")
                names += [f"flag {owner} {flag.name}{kind}", *(f"flag {owner} {flag.name} {c}" for c in flag.choices)]
    names += [f"json report.{name}" for name in Report(False).to_dict()]
    names += [
        f"json {model.__name__.lower()}.{field.name}" for model in (Result, Change, Finding) for field in fields(model)
    ]
    names += [f"play {key}" for key in PLAY_KEYS] + [f"step {key}" for key in STEP_KEYS]
    api = [
        "run",
        "play",
        "UsageError",
        "Report",
        "Result",
        "Change",
        "Finding",
        *map(registry.class_name, registry.BUILT_IN),
    ]
    api += ["collection", "Operation", "KeyOperation", "PlanContext", "ApplyContext", "Scope", "Impact", "PlanAgain"]
    api += [
        "Step",
        "Progress",
        "Changes",
        "Tally",
        "Table",
        "Failure",
        "Check",
        "CheckContext",
        "NotApplicable",
        "Urgency",
    ]
    return sorted({*names, *(f"python {name}" for name in api if hasattr(remedis, name))})
