"""The `sandbox` command."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from remedis.cli.command import CliCommand, stop_on_signals
from remedis.core.errors import UsageError
from remedis.core.options import Metavar, Options, Period, Text
from remedis.core.text import did_you_mean
from remedis.output.screen import Screen
from remedis.runner.control import Stopped
from remedis.sandbox.practice import SUGGESTIONS, start_practice_fleet
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import HOST, Sandbox


class Practice(Options):
    """Start real local servers with an inventory to practise on, until Ctrl-C.

    There is a standalone server with the big keys of an incident, a primary with a replica, and a skewed
    cluster of three. They listen on free loopback ports, and they and their data go when this ends.
    """

    incident: Annotated[Text, Metavar("CODE")] | None = Field(
        None,
        description="Cause this incident instead, to practise finding and curing it: " + ", ".join(INCIDENTS) + ".",
    )
    max_runtime: Period | None = Field(None, description="Stop after this long.")


def _sandbox(given: dict[str, Any], screen: Screen) -> int:
    """Start the practice servers or one incident, print how to use them, and wait for a signal or --max-runtime.

    Then remove the servers and their data, and return the exit code 0.
    """
    options = Practice.of(given)
    if options.incident and options.incident not in INCIDENTS:
        hint = did_you_mean(options.incident, INCIDENTS) or f" There are: {', '.join(INCIDENTS)}."
        raise UsageError(f"--incident: there is no {options.incident}.{hint}")
    with stop_on_signals() as control, Sandbox() as sandbox:
        screen.say(f"Starting servers with {sandbox.program} ...", "dim")
        if options.incident:
            inventory = sandbox.inventory(file_access=True, practice=INCIDENTS[options.incident](sandbox))
        else:
            inventory = start_practice_fleet(sandbox)
        for server in sandbox.servers:
            screen.say(f"  {server.name:<14} {HOST}:{server.port}")
        screen.say(f"\nIn another terminal:\n  export REMEDIS_INVENTORY={inventory}")
        screen.say("\n".join(f"  {line}" for line in SUGGESTIONS[: 3 if options.incident else None]), "bold")
        screen.say("\nIn a checkout, write ./run for remedis. Ctrl-C stops the servers and removes their data.")
        control.limit(options.max_runtime)
        with suppress(Stopped):
            while True:
                control.sleep(60)
    screen.say("Stopped.")
    return 0


COMMAND = CliCommand("sandbox", Practice, "remedis sandbox", _sandbox, on_fleet=False)
