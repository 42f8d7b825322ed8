"""The `demo` command."""

import signal
from typing import Annotated, Any

from pydantic import Field

from remedis.cli import catalog
from remedis.cli.command import CliCommand, stop_on_signals
from remedis.core.options import Number, Options
from remedis.core.results import Report
from remedis.demo import big_keys, hot_node, page
from remedis.demo.presenter import Presenter
from remedis.framework import registry
from remedis.output.screen import Screen
from remedis.runnable import OneTask
from remedis.runner.request import Request
from remedis.runner.settings import Settings
from remedis.sandbox.servers import Sandbox


class Demo(Options):
    """Replay two production incidents on real local servers and cure them, and then answer a page.

    Every figure is measured as it runs. The servers and their data go when it ends.
    """

    scale: Annotated[Number, Field(ge=0.02, le=10)] = Field(1, description="The size of the data; 1 is the incidents'.")


def _demo(given: dict[str, Any], screen: Screen) -> int:
    """Start a sandbox, replay the three incidents of the demo in it, and return the exit code 0.

    SIGTERM is made to act like Ctrl-C, so that it stops the sandbox's servers too.
    """

    def perform(words: list[str]) -> Report:
        """Run the task that the first word names, with the other words as its flags, and return its report."""
        flags = catalog.load(words[0]).parse(words[1:])
        with stop_on_signals() as control:
            return OneTask(registry.load(words[0]).of(flags)).perform(Request(Settings.of(flags), screen, control))

    options = Demo.of(given)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped then too
    with Sandbox() as sandbox:
        presenter = Presenter(sandbox, screen, perform, options.scale)
        big_keys.replay(presenter)
        hot_node.replay(presenter)
        page.replay(presenter)
    screen.say("\nNext: `remedis sandbox` starts servers to practise on.", "dim")
    return 0


COMMAND = CliCommand("demo", Demo, "remedis demo", _demo, on_fleet=False)
