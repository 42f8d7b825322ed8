"""Which releases can follow which."""

from remedis.server.info import Release

# The version of the dumps that a release writes, by the first release to use it.
_DUMP_VERSIONS = {
    "redis": [((8, 8), 14), ((8, 6), 13), ((7, 4), 12), ((7, 2), 11), ((7, 0), 10), ((), 9)],
    "valkey": [((9, 0), 80), ((), 11)],
}
_LAST_COMMON_DUMP_VERSION = 11


def can_load(reader: Release, writer: Release) -> bool:
    """Return whether one release can load the other's dump, which a full sync and MIGRATE both need."""
    written = _dump_version(writer)
    return written <= _dump_version(reader) and (reader.engine == writer.engine or written <= _LAST_COMMON_DUMP_VERSION)


def may_skip_commands(replica: Release, primary: Release) -> bool:
    """Return whether the primary may send commands that the replica does not know. It skips those, and goes on.

    That is so if the replica has an older major or minor version, or is of another engine and cannot load the dump.
    """
    if replica.engine != primary.engine:
        return not can_load(replica, primary)
    return replica.version[:2] < primary.version[:2]


def _dump_version(release: Release) -> int:
    """Return the version of the dumps that a release writes."""
    return next(number for first, number in _DUMP_VERSIONS[release.engine] if release.version >= first)
