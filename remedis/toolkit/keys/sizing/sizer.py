"""How much memory keys take, found without a stall.

MEMORY USAGE looks at five elements unless told otherwise, and can then be twenty times out. Looking at all of
them is a stall. So each key is asked again with a larger sample, for as long as it may be larger than the last.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from remedis.core.errors import CommandError
from remedis.core.results import Finding
from remedis.keyspace.keyspace import Readable
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.keys.reading.round_trips import ask_each
from remedis.toolkit.keys.sizing.estimates import estimate_sizes

SAMPLES = (32, 512, 4096)
THOROUGH = (*SAMPLES, 32_768, 131_072)  # the last holds a server for several milliseconds
# UNLINK frees a collection of up to this many elements, or nodes of a list or stream, on the command thread.
FREED_AT_ONCE = 64
_LEAST_ELEMENT = 24  # bytes; no element of a sampled encoding takes less
_BIG_STREAM = 2**20  # bytes; a smaller one has few consumers
_MEMORY_USAGE = ("MEMORY", "USAGE")


class KeySizer:
    """Sizes keys by MEMORY USAGE, and by lengths and samples where a server has no such command.

    Without `may_read_keys` it does not look inside keys, so on such a server each key that exists has size 1.
    """

    def __init__(self, where: Readable, *, may_read_keys: bool = True) -> None:
        """Set up to size keys on a keyspace or one server. Without `may_read_keys`, no estimate reads a key."""
        self.has_memory_usage = True  # until a server refuses it
        self._where = where
        self._may_read_keys = may_read_keys
        self._batches = {0: where.session.batches(start=32, limit=2**16)}  # by the size of the sample

    def estimate(self, keys: Sequence[bytes]) -> list[int | None]:
        """Return each key's size in bytes from a small MEMORY USAGE sample, or None for a missing key.

        It is exact for a collection so small that UNLINK frees it at once, and rough for a bigger one.
        Where MEMORY USAGE is refused, the sizes are worked out from lengths and a few elements.
        """
        return self._usage(keys, FREED_AT_ONCE + 1)

    def refine(self, estimates: Mapping[bytes, int]) -> dict[bytes, int]:
        """Return these sizes from `estimate`, with those that may be rough measured again by a larger sample.

        A big stream is not, since MEMORY USAGE walks all of its consumers each time, whatever the sample.
        """
        exact_up_to = FREED_AT_ONCE * _LEAST_ELEMENT
        if max(estimates.values(), default=0) <= exact_up_to:
            return dict(estimates)
        most_elements = {key: size // _LEAST_ELEMENT for key, size in estimates.items() if size > exact_up_to}
        big = [key for key in most_elements if estimates[key] >= _BIG_STREAM]
        for key, kind in zip(big, self.ask(("TYPE",), big), strict=True):
            if kind == b"stream":
                del most_elements[key]
        return {**estimates, **self.sample(most_elements, SAMPLES[-1])}

    @property
    def knows_sizes(self) -> bool:
        """Whether it can give real sizes: by MEMORY USAGE, or by reading keys."""
        return self.has_memory_usage or self._may_read_keys

    def ask(self, prefix: Command, keys: Sequence[bytes], suffix: Command = ()) -> list[Any]:
        """Send `*prefix key *suffix` for each key, in batches, and return the replies. The command must be quick."""
        return ask_each(self._where, self._batches[0], prefix, keys, suffix)

    def sample(self, lengths: Mapping[bytes, int], samples: int) -> dict[bytes, int]:
        """Return each key's size by MEMORY USAGE with SAMPLES `samples`, or {} where that command is refused.

        `lengths` maps the keys to their numbers of elements, by which the batches are sized.
        """
        keys = list(lengths)
        return dict(zip(keys, self._weighted(keys, lengths, samples) or (), strict=False))

    def measure(self, keys: Sequence[bytes], samples: Sequence[int] = SAMPLES) -> list[int]:
        """Return each key's size in bytes, or 0 if it is gone. Big keys are asked again with each larger sample.

        `samples` holds the rising SAMPLES counts for MEMORY USAGE. A size is exact up to the last count.
        """
        found = [size or 0 for size in self._usage(keys, samples[0])]
        for last, larger in pairwise(samples):
            if not self.has_memory_usage or max(found, default=0) <= last * _LEAST_ELEMENT:
                break
            unsure = [index for index, size in enumerate(found) if size > last * _LEAST_ELEMENT]
            most_elements = {keys[index]: found[index] // _LEAST_ELEMENT for index in unsure}
            sizes = self._weighted([keys[index] for index in unsure], most_elements, larger)
            for index, size in zip(unsure, sizes or (), strict=False):
                found[index] = size
        return found

    def measure_against(self, keys: Sequence[bytes], limit: int) -> dict[bytes, int]:
        """Return each key's size in bytes, measured well enough to tell whether it reaches `limit` bytes.

        A big key whose size is near the limit is measured again with much larger samples.
        """
        sizes = dict(zip(keys, self.measure(keys), strict=True))
        doubt = THOROUGH[-1] // SAMPLES[-1]  # how many times one large element in the sample can be counted
        least = max(SAMPLES[-1] * _LEAST_ELEMENT, limit // doubt)
        close = [key for key, size in sizes.items() if least < size < limit * doubt]
        if close and self.has_memory_usage:
            sizes |= zip(close, self.measure(close, THOROUGH), strict=True)
        return sizes

    def findings(self, subject: str) -> Iterator[Finding]:
        """Yield a note about `subject` if MEMORY USAGE was refused, so that the sizes are estimates, or not known."""
        if not self.has_memory_usage:
            way = "estimated from lengths and a few elements" if self._may_read_keys else "not known"
            yield Finding("sizes-estimated", "info", subject, f"MEMORY USAGE is not available, so sizes are {way}")

    def _usage(self, keys: Sequence[bytes], samples: int) -> list[int | None]:
        """Return each key's size by MEMORY USAGE, or an estimate where that is refused. None for a missing key."""
        if self.has_memory_usage:
            try:
                return self.ask(_MEMORY_USAGE, keys, ("SAMPLES", samples))
            except CommandError as refusal:
                self._do_without(refusal)
        return estimate_sizes(self._where, self._batches[0], keys, may_read_keys=self._may_read_keys)

    def _weighted(self, keys: Sequence[bytes], lengths: Mapping[bytes, int], samples: int) -> list[int] | None:
        """Return the keys' MEMORY USAGE with SAMPLES `samples`, or None if it is refused.

        `lengths` holds their numbers of elements, so that a batch is sized by the elements that it samples.
        """
        if not self.has_memory_usage:
            return None
        if samples not in self._batches:
            self._batches[samples] = self._where.session.batches(start=max(samples, 4096), limit=2**18)
        try:
            sizes = ask_each(
                self._where,
                self._batches[samples],
                _MEMORY_USAGE,
                keys,
                ("SAMPLES", samples),
                weight_of=lambda key: 16 + min(samples, lengths[key]),
            )
        except CommandError as refusal:
            self._do_without(refusal)
            return None
        return [size or 0 for size in sizes]

    def _do_without(self, refusal: CommandError) -> None:
        """Note that MEMORY USAGE is not available, or raise the error if it has another cause."""
        if refusal.code not in ("ERR", "NOPERM"):
            raise refusal
        self.has_memory_usage = False


def has_memory_usage(server: ReadOnlyServer) -> bool:
    """Send MEMORY USAGE for a key with an empty name, and return whether the server allows that command."""
    (reply,) = server.pipeline([("MEMORY", "USAGE", b"")], allow=("ERR", "NOPERM", "MOVED", "ASK"))
    return not (isinstance(reply, ErrorReply) and reply.code in ("ERR", "NOPERM"))
