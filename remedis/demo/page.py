"""A page at night: latency is ten times the usual, and no command is slow."""

from remedis.demo.presenter import Presenter
from remedis.sandbox import paged


def replay(presenter: Presenter) -> None:
    """Start a saturated server and run `top` on it. Then restart it, run `timeline`, and stop it."""
    presenter.heading("A page at night: everything is slow, and the slowlog does not say why")
    (shop,) = paged.saturated(presenter.sandbox)
    presenter.use(presenter.sandbox.inventory(file_access=True, shops=[shop]))
    presenter.remedis("remedis top --for 1s --top 2")
    presenter.say("\nThe server is killed and comes back. By the time that someone logs in, all is quiet:")
    shop.restart()
    presenter.remedis("remedis timeline --since 1h")
    shop.stop()
