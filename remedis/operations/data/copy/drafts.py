"""What `copy` does with a source's keys that have the name of a draft."""

from collections.abc import Generator, Sequence

from remedis.core.results import Finding
from remedis.core.text import show
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.toolkit.keys.transfer.builder import DRAFT_SUFFIX, is_free_for_draft


def without_drafts(source: ReadOnlyKeyspace, keys: Sequence[bytes]) -> Generator[Finding, None, list[bytes]]:
    """Return the keys without those named like a draft, the temporary key in which a big key is built.

    The others are not copied, since this run may be building a draft under such a name.
    Yield a critical finding for each of them that lives too long to be a draft.
    """
    for key in keys:
        if key.endswith(DRAFT_SUFFIX) and not is_free_for_draft(source, key):
            message = "not copied: remedis builds big keys under such names. Rename it, or leave it out with --exclude"
            yield Finding("reserved-name", "critical", show(key), message)
    return [key for key in keys if not key.endswith(DRAFT_SUFFIX)]
