"""Incident B: a hot node makes a write run twice."""

import time
from collections.abc import Sequence

from remedis.core.errors import TransientError
from remedis.demo.presenter import Presenter
from remedis.sandbox.incidents import load_incident_b, wallet_key
from remedis.sandbox.servers import LocalServer
from remedis.server.protocol import pack

_CLIENT_TIMEOUT = 0.5
_STALL = 1.0
_BUSY = "for i = 1, ARGV[1] do end"


def replay(presenter: Presenter) -> None:
    """Start a cluster, and show how a stalled node makes a retried INCRBY run twice and leave a key without a TTL.

    Then run `doctor`, and follow its advice to set the TTL and to even out the nodes' keys.
    """
    presenter.heading("A hot node makes a write run twice")
    nodes = presenter.sandbox.cluster("cluster-node-timeout 15000", name="wallet")
    load_incident_b(nodes, max(3500, int(35_000 * presenter.scale)))
    presenter.use(presenter.sandbox.inventory(file_access=True, wallets=nodes))
    presenter.say(f"Three nodes with equal slots hold {_keys(nodes)} keys.")
    hot = nodes[0]
    key = next(
        key for key in map(wallet_key, range(10**6)) if hot.client.pipeline([("EXISTS", key)], ("MOVED",)) == [1]
    )
    hot.call("DEL", key)
    presenter.say("The application guards against double submission: INCRBY, and EXPIRE if that gave 1.")
    answer = _submit_during_a_stall(hot, key)
    presenter.screen.say(
        f"  The full node stalls, the client's 500ms timeout fires, and it retries: INCRBY answers {answer}.", "red"
    )
    presenter.screen.say(
        f"  The EXPIRE is never sent. TTL {key.decode()} is {hot.call('TTL', key)}: locked out for ever.", "red"
    )

    presenter.heading("What the doctor says, and its advice followed")
    report = presenter.remedis("remedis doctor --limit wallet-1 --sample-for 200ms")
    presenter.follow_advice(report, "missing-ttl", "--yes")
    presenter.say(f"\nTTL {key.decode()} is now {hot.call('TTL', key)}.")
    presenter.follow_advice(report, "skew-keys", "--yes")
    presenter.say(
        f"\nThe nodes now hold {_keys(nodes)} keys. In the application, one SET key token NX EX 5 replaces the pair."
    )


def _submit_during_a_stall(node: LocalServer, key: bytes) -> int:
    """Stall the node with a script, and send INCRBY as a client that retries. Return the counter that it gets.

    After a timeout, INCRBY is sent again on another connection, so the server runs it twice.
    """
    staller = node.connect().wire()
    first = node.connect().wire()
    retry = node.connect()
    retry.wire()
    trial = 200_000
    fastest = float("inf")
    for _ in range(5):
        node.call("EVAL", _BUSY, 0, trial)
        fastest = min(fastest, node.client.spent)
    staller.send(pack([("EVAL", _BUSY, 0, int(trial * _STALL / fastest))]))
    time.sleep(0.05)  # until the server is in it
    first.socket.settimeout(_CLIENT_TIMEOUT)
    first.send(pack([("INCRBY", key, 1)]))
    try:
        return int(first.receive(1)[0])
    except TransientError:
        return int(retry.call("INCRBY", key, 1))


def _keys(nodes: Sequence[LocalServer]) -> str:
    """Return each node's number of keys, as one text."""
    return ", ".join(f"{node.call('DBSIZE'):,}" for node in nodes)
