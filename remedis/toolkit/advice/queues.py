"""The keys of job queues. A long queue means slow workers, so no advice may shorten one."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from remedis.core.globs import compile_glob


class Shape(NamedTuple):
    """A kind of key that a queue library makes, and how to keep it small."""

    library: str
    pattern: bytes
    types: tuple[str, ...]
    holds_jobs: bool = True  # if not, it holds the results of finished ones
    cure: str = "add workers, or find out why they are slow"


_ANY = ("list", "zset", "set", "hash", "stream", "string")
SHAPES = (
    Shape("Celery", b"celery-task-meta-*", ("string",), holds_jobs=False, cure="set result_expires"),
    Shape("Celery", b"celery-taskset-meta-*", ("string",), holds_jobs=False, cure="set result_expires"),
    Shape("Celery", b"celery", ("list",)),
    Shape("Celery", b"*\x06\x16[0-9]", ("list",)),  # a queue's priorities
    Shape("Celery", b"unacked", ("hash",)),
    Shape("Celery", b"unacked_index", ("zset",)),
    Shape("Celery", b"_kombu.binding.*", ("set",)),
    Shape("RQ", b"rq:results:*", ("stream",), holds_jobs=False, cure="set result_ttl"),
    Shape("RQ", b"rq:job:*", _ANY, cure="add workers, or set result_ttl and failure_ttl"),
    Shape("RQ", b"rq:*", _ANY),
    Shape("Sidekiq", b"queue:*", ("list",)),
    Shape("Sidekiq", b"*:queue:*", ("list",)),  # under a namespace
    Shape("Sidekiq", b"queues", ("set",)),
    Shape("Sidekiq", b"schedule", ("zset",)),
    Shape("Sidekiq", b"retry", ("zset",), cure="find out why its jobs fail"),
    Shape("Sidekiq", b"dead", ("zset",), cure="review its jobs in Sidekiq, or lower dead_max_jobs"),
    Shape("BullMQ", b"bull:*:wait", ("list",)),
    Shape("BullMQ", b"bull:*", _ANY, cure="add workers, or set removeOnComplete and removeOnFail"),
    Shape("BullMQ", b"{bull*}:*", _ANY, cure="add workers, or set removeOnComplete and removeOnFail"),
)
# Keys that give a library away, however few its other keys are.
TELLTALE_KEYS = (b"celery", b"_kombu.binding.celery", b"unacked", b"rq:queues", b"queues", b"queue:default")
_CELERY_QUEUE = next(shape for shape in SHAPES if shape.pattern == b"celery")


def shape_of(key: bytes, kind: str, exists: Callable[[bytes], bool] | None = None) -> Shape | None:
    """Return the job queue library's Shape that matches a key's name and type, or None if none does.

    A Celery queue can have any name, so it is known by its binding key. `exists(name)` says whether a key exists.
    """
    for shape in SHAPES:
        if kind in shape.types and _compiled(shape.pattern).fullmatch(key):
            return shape
    return _CELERY_QUEUE if kind == "list" and exists and exists(b"_kombu.binding." + key) else None


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    """Return a glob pattern as a regular expression, which is compiled only once."""
    return compile_glob(pattern)
