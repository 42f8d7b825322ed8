"""The command that fits a big key. Each one shows its plan, or asks, before it changes anything."""

import re
from collections.abc import Mapping
from zlib import crc32

from remedis.core.text import command_line

_KEEP = 10_000
_TRIMS = {"list": "keep_last", "stream": "keep_last", "zset": "keep_highest"}


def remedy_for(key: bytes, kind: str, elements: int | None, db: int, selector: Mapping[str, str]) -> str:
    where: dict[str, object] = {"db": db or None, **selector}
    if retired := re.fullmatch(rb"\{([^{}]+)\}:remedis-retired", key):
        return command_line("split", key=retired[1], phase="cleanup", **where)
    slug = re.sub(rb"[^A-Za-z0-9]+", b"-", key[:60]).strip(b"-").decode() or f"key-{crc32(key):08x}"
    archive = f"{slug}.ndjson"
    if kind in _TRIMS and (elements is None or elements > 100):
        keep = _KEEP if elements is None or elements > 2 * _KEEP else elements // 10
        return command_line("trim", key=key, **{_TRIMS[kind]: keep}, archive=archive, **where)
    if kind == "hash" and elements != 1:
        into = key.replace(b"*", b"_") + b":*"
        return command_line("split", key=key, into=into, layout="string", check=True, **where)
    archivable = kind in ("string", "set", "hash", *_TRIMS)
    return command_line("delete", key=key, archive=archive if archivable else None, **where)
