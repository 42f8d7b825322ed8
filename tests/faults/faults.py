"""The faults. Each gets the trial and a remedis that is about to send, and must let it go on or kill it."""

import time


def kill(trial, victim):
    """kill -9."""
    _maybe_send(trial, victim)
    victim.kill()


def cut(trial, victim):
    """The connection breaks, and the request or its reply is lost."""
    _maybe_send(trial, victim)
    victim.resume("cut")


def late(trial, victim):
    """A write is held on the link. It arrives after remedis has given up on it and has looked again."""
    victim.resume("hold")


def partition(trial, victim):
    """The link to a server goes dark, for new connections too. All that was sent meanwhile arrives afterwards."""
    victim.resume("part", trial.chance.choice([0.3, 1.0, 2.5]))


def disk(trial, victim):
    """remedis's own disk is full."""
    _maybe_send(trial, victim)
    size = trial.archive.stat().st_size if trial.archive.exists() else 0
    victim.resume("fill", size + trial.chance.randrange(300))


def restart(trial, victim):
    """A primary crashes, and comes back from its append-only file."""
    _crash(trial, victim).restart()


def old_dump(trial, victim):
    """A primary crashes, and comes back from a dump that is older than the run."""
    trial.stage.start_from_dump(_crash(trial, victim))


def failover(trial, victim):
    """A primary dies, and its replica takes over with whatever has reached it."""
    trial.stage.fail_over(_crash(trial, victim))


def cut_link(trial, victim):
    """A replica loses its link. Up to a second later its primary dies, and it takes over."""
    primary = trial.workload.primary_to_crash()
    trial.stage.cut_link(primary)
    victim.run_for(trial.chance.choice([0.05, 0.3, 1.0]))
    primary.stop()
    trial.stage.fail_over(primary)


FAULTS = {fault.__name__: fault for fault in (kill, cut, late, partition, disk, restart, old_dump, failover, cut_link)}
NEED_A_REPLICA = {"failover", "cut_link"}
CRASHES = {"restart", "old_dump", *NEED_A_REPLICA}
# These can undo work that remedis has finished and has no reason to look at again, so the operator runs it once more.
UNDO_WORK = {"old_dump", "cut_link"}


def _maybe_send(trial, victim):
    if trial.chance.random() < 0.7:
        victim.send()


def _crash(trial, victim):
    primary = trial.workload.primary_to_crash()
    victim.send()
    time.sleep(trial.chance.choice([0, 0.02]))  # the server may or may not have run it
    primary.stop()
    victim.resume()
    return primary
