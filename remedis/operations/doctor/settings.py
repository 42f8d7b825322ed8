"""Checks of the configuration."""

from collections.abc import Iterator

from remedis.errors import Failure
from remedis.fleet.members import replica_addresses
from remedis.operations.doctor.patient import NotApplicable, Patient
from remedis.operations.events import Event
from remedis.operations.harden import Harden, ledger
from remedis.operations.harden.files import ConfigFiles
from remedis.operations.harden.goals import BASELINE, Goal, is_secret, shown
from remedis.operations.harden.live import read_live
from remedis.results import Finding
from remedis.text import command_line

# After a failover, a replica's own values of these decide how it behaves.
_SHARED = (*(goal.name for goal in BASELINE), "maxmemory", "maxmemory-policy")


def hardening(patient: Patient) -> Iterator[Event]:
    if wrong := [
        f"{goal.name} is {shown(goal.name, value)}" for goal, value in _goals(patient) if not goal.met_by(value)
    ]:
        listed = ", ".join(wrong[:3]) + f", and {len(wrong) - 3} more" * (len(wrong) > 3)
        yield patient.finding("not-hardened", "warning", "settings", listed, "harden")


def drift(patient: Patient) -> Iterator[Event]:
    target = patient.target
    if not (addresses := replica_addresses(target.members[0].replication)):
        raise NotApplicable
    goals = _goals(patient)
    names = [*_SHARED, *(goal.name for goal, _ in goals if not is_secret(goal.name))]
    ours = read_live(patient.server, dict.fromkeys(names))
    unhardened = {goal.name for goal, value in goals if not goal.met_by(value)}
    for address, port in addresses:
        replica = target.fleet.locate(target.host, address, port)
        theirs = read_live(target.session.connect(replica.endpoint), ours)
        if different := {name: value for name, value in theirs.items() if value != ours[name]}:
            evidence = ", ".join(
                f"{name} is {value} there and {ours[name]} here" for name, value in list(different.items())[:3]
            )
            # Where it is the primary that is wrong, its values are no example to follow.
            if copied := [f"{name}={ours[name]}" for name in different if name not in unhardened]:
                remedy = command_line("harden", set=copied, discover=not replica.listed, **replica.selector)
            else:
                remedy = target.command("harden")
            yield Finding("replica-differs", "warning", replica.name, evidence, remedy)


def persistence(patient: Patient) -> Iterator[Event]:
    """Of the settings that are right now. The others are `hardening`'s."""
    target, right = patient.target, [goal for goal, value in _goals(patient) if goal.met_by(value)]
    if target.host.file_access:
        edit = ConfigFiles(target).plan(right)
        lost = dict.fromkeys((goal.name for goal in edit.goals), "the config file says otherwise") | edit.obstacles
    else:
        record = ledger.load(target)
        known = record.unsaved + record.overridden if record.run_id == patient.server.about.get("run_id") else []
        if not (lost := {goal.name: "harden could not save it" for goal in right if goal.name in known}):
            raise Failure("the config file cannot be seen without ansible_connection")
    if lost:
        message = f"would not survive a restart: {next(iter(lost.values()))}"
        yield patient.finding("not-persisted", "warning", ", ".join(lost), message, "harden")


def _goals(patient: Patient) -> list[tuple[Goal, str]]:
    goals = Harden.of({}).goals(patient.target.host)
    live = read_live(patient.server, [goal.name for goal in goals])
    if not live:
        raise Failure("CONFIG GET shows none of the settings")
    return [(goal, live[goal.name]) for goal in goals if goal.name in live]
