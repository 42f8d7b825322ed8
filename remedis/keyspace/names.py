"""Names for the keys that remedis keeps beside another for a while."""

from itertools import chain, count

from remedis.keyspace.cluster import slot_of


def name_beside(key: bytes, suffix: bytes, in_its_slot: bool) -> bytes:
    """Return the key's name plus a suffix. With `in_its_slot`, add a hash tag if needed to keep the key's slot.

    In a cluster, RENAME works only within one slot.
    """
    if not in_its_slot:
        return key + suffix
    slot = slot_of(key)
    stems = chain([key, b"{%b}" % key], (b"{%d}%b" % (number, key) for number in count()))
    return next(stem + suffix for stem in stems if slot_of(stem + suffix) == slot)
