"""Compare-and-set on whole small keys: create, replace or remove a page of them with one script for each batch."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from remedis.archive.format import Batch
from remedis.core.errors import CommandError
from remedis.core.key_page import SMALL_KEY_BYTES, KeyPage
from remedis.keyspace.conditional import AtLeast, ConditionalWrite, per_slot, write_conditionally
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.server.pacing import Batches
from remedis.server.protocol import Argument, Command
from remedis.server.scripts import GARBAGE_COLLECTION
from remedis.toolkit.keys.reading.byte_budget import ByteBudget
from remedis.toolkit.keys.removal.additions import additions
from remedis.toolkit.keys.transfer.reader import SMALL_READS

_WRITES = {"string": "SET", "hash": "HSET", "list": "RPUSH", "set": "SADD", "zset": "ZADD"}
_SCRIPTS_AT_ONCE = 100
_MOST_IN_A_BATCH = 4096

# ARGV: the command that removes a key, the one that writes the new value, and the one that reads the old value, with
# the number of its arguments and those. Then come the old keys and the new ones, each as columns: the expiries, the
# numbers of words, and all the words. Strings have no numbers. The old expiries are one word, with a byte for each key
# that is 1 if it has a TTL. It answers with the places of the keys that differed.
_SCRIPT = (
    GARBAGE_COLLECTION
    + """
local call, count, unlink, write, read = redis.call, #KEYS, ARGV[1], ARGV[2], ARGV[3]
local read_end = 4 + ARGV[4]
local has_ttl, old, new = ARGV[read_end + 1], read_end + 1, read_end
local old_word = old + (read == 'GETRANGE' and 0 or count)
if read ~= '' then
  new = old_word
  for i = 1, count do new = new + (read == 'GETRANGE' and 1 or ARGV[old + i]) end
end
local new_word = new + (write == 'SET' and count or 2 * count)

local function is_unchanged(key, i)
  local first = old_word
  old_word = old_word + (read == 'GETRANGE' and 1 or ARGV[old + i])
  local ttl = call('PTTL', key)
  if ttl == -2 or (ttl == -1) ~= (has_ttl:byte(i) == 0) then return false end
  local found = redis.pcall(read, key, unpack(ARGV, 5, read_end))
  if read == 'GETRANGE' then return found == ARGV[old_word] end
  if read == 'HSCAN' or read == 'SSCAN' then found = found[1] == '0' and found[2] or {} end
  if #found ~= old_word - first then return false end
  for j = 1, #found do if found[j] ~= ARGV[first + j] then return false end end
  return true
end

-- A script is not rolled back, so a refusal must come before the old value goes.
if read ~= '' and write ~= '' and redis.acl_check_cmd then
  if not (redis.acl_check_cmd(write, KEYS[1], 0, 0) and redis.acl_check_cmd('PEXPIREAT', KEYS[1], 0)) then
    return redis.error_reply("NOPERM this user has no permissions to run the '" .. write:lower() .. "' command")
  end
end
local differed, removed = {}, {}
for i = 1, count do
  local key, first, holds = KEYS[i], new_word + 1, true
  if write ~= '' then new_word = new_word + (write == 'SET' and 1 or ARGV[new + count + i]) end
  if read ~= '' then
    holds = is_unchanged(key, i)
    if holds and write == '' then removed[#removed + 1] = key
    elseif holds and write ~= 'SET' then call(unlink, key) end
    if holds and write ~= '' then call(write, key, unpack(ARGV, first, new_word)) end
  elseif write == 'SET' then holds = call('SET', key, ARGV[first], 'NX')
  elseif call('EXISTS', key) == 0 then call(write, key, unpack(ARGV, first, new_word))
  else holds = false end
  if not holds then differed[#differed + 1] = i - 1
  elseif write ~= '' and ARGV[new + i] ~= '0' then call('PEXPIREAT', key, ARGV[new + i]) end
end
if removed[1] then call(unlink, unpack(removed)) end
collect_garbage()
return differed
"""
).encode()


class PageSwapper:
    """Writes pages to one keyspace. `old` is what the keys must hold, and None means that they must be absent.

    `new` has the same keys in the same order, and None removes them. Each key changes in one step, or not at all.
    """

    def __init__(self, keyspace: ReadOnlyKeyspace, budget: ByteBudget) -> None:
        """Set up to write batches within `budget`. The script is used until a server refuses it."""
        self._session = keyspace.session
        self._budget = budget
        self._batches: dict[tuple[str, str], Batches] = {}
        self._may_run_script = True

    def batches(self, old: KeyPage | None, new: KeyPage | None, start: int = 0) -> Iterator[range]:
        """Yield a range of the page's indexes for each batch, from index `start` on.

        Call `swap` with the keys of one range before taking the next.
        """
        pages = [page for page in (old, new) if page]
        costs = pages[0].costs() if len(pages) == 1 else list(map(sum, zip(*map(KeyPage.costs, pages), strict=True)))
        kinds = old.type if old else "", new.type if new else ""
        if kinds not in self._batches:
            self._batches[kinds] = self._session.batches(limit=_MOST_IN_A_BATCH)
        most_bytes = self._budget.for_batch(pages[0].keys[0])
        for batch in self._batches[kinds].split(range(start, len(costs)), costs.__getitem__, max_bytes=most_bytes):
            yield range(batch[0], batch[-1] + 1)

    def swap(self, keyspace: Keyspace, old: KeyPage | None, new: KeyPage | None) -> list[int]:
        """Change each key from `old` to `new`. Return the indexes of those that did not match `old`, and so stay.

        It uses SET NX for some new strings, and else a script. After a refusal of that, it uses conditional writes.
        """
        if new and not old and new.type == "string" and self._suits_plain_sets(keyspace, new):
            return _set_unless_there(keyspace, new)
        if self._may_run_script and self._session.scripting:
            try:
                return self._by_script(keyspace, old, new)
            except CommandError as refusal:
                # Conditional writes get by with fewer commands, and name the right that is missing.
                if not (refusal.forbidden or "can't run this command" in refusal.reply or "ACL" in refusal.reply):
                    raise
                self._may_run_script = False
        changes = [_conditional(keyspace, old, new, index) for index in range(len(old or new or ()))]
        return [index for index, made in enumerate(write_conditionally(keyspace, changes)) if not made]

    def _suits_plain_sets(self, keyspace: Keyspace, page: KeyPage) -> bool:
        """Return whether these new strings are better written by SET NX than by the script.

        That is so for a big value, and mostly where one script cannot take the whole page, as in a cluster.
        """
        if max(map(len, page.values)) > SMALL_KEY_BYTES:  # a script would copy it twice
            return True
        is_one_script = self._session.scripting and not (keyspace.is_cluster or self._session.sharded)
        return not is_one_script and (not any(page.expiries) or keyspace.offers("getex"))

    def _by_script(self, keyspace: Keyspace, old: KeyPage | None, new: KeyPage | None) -> list[int]:
        """Swap the keys by a Lua script. Return the indexes of those that did not match `old`, and stay as they are."""
        keys = (old or new or KeyPage("")).keys

        def send(groups: list[Any]) -> list[int]:
            """Run one script for each group of indexes. Return the sorted indexes of the keys that did not match."""
            scripts = [_script(keyspace, old and old.pick(group), new and new.pick(group)) for group in groups]
            replies: list[list[int]] = []
            for start in range(0, len(scripts), _SCRIPTS_AT_ONCE):
                replies += keyspace.pipeline(scripts[start : start + _SCRIPTS_AT_ONCE])
            return sorted(group[place] for group, places in zip(groups, replies, strict=True) for place in places)

        return per_slot(keyspace, len(keys), send)


def _script(keyspace: Keyspace, old: KeyPage | None, new: KeyPage | None) -> Command:
    """Return the EVAL command that swaps these keys from `old` to `new`."""
    keys = (old or new or KeyPage("")).keys
    read, arguments = SMALL_READS[old.type] if old else ("", ())
    head = keyspace.unlink()[0] if old else "", _WRITES[new.type] if new else "", read, len(arguments), *arguments
    if new and new.type == "zset":
        new = KeyPage(new.type, keys, [words[::-1] for words in new.values], new.expiries)  # a score comes first
    command: list[Argument] = ["EVAL", _SCRIPT, len(keys), *keys, *head]
    if old:
        command += [bytes(map(bool, old.expiries)), *_contents(old)]
    if new:
        command += new.expiries if any(new.expiries) else [b"0"] * len(new)  # bytes are quicker to pack
        command += _contents(new)
    return tuple(command)


def _contents(page: KeyPage) -> list[Argument]:
    """Return a page's values as a script's arguments: the strings, or else all lengths and then all elements."""
    if page.type == "string":
        return page.values
    return [*map(b"%d".__mod__, map(len, page.values)), *chain.from_iterable(page.values)]


def _set_unless_there(keyspace: Keyspace, page: KeyPage) -> list[int]:
    """Write the strings by SET NX. Return the indexes of the keys that were there already."""
    # PXAT came with GETEX, in Redis 6.2.
    option, since = ("PXAT", 0) if keyspace.offers("getex") else ("PX", keyspace.primaries[0].now_ms())
    sets: list[Command] = [
        ("SET", key, value, "NX", option, max(1, at - since)) if at else ("SET", key, value, "NX")
        for key, value, at in zip(page.keys, page.values, page.expiries, strict=True)
    ]
    return [index for index, reply in enumerate(keyspace.pipeline(sets)) if reply is None]


def _conditional(keyspace: Keyspace, old: KeyPage | None, new: KeyPage | None, index: int) -> ConditionalWrite:
    """Return the conditional write that swaps the key at this index from `old` to `new`."""
    key = (old or new or KeyPage("")).keys[index]
    guards: list[tuple[Command, Any]] = [(("EXISTS", key), 0)]
    writes: list[Command] = []
    if old:
        read, arguments = SMALL_READS[old.type]
        reply = [b"0", old.values[index]] if old.type in ("hash", "set") else old.values[index]
        guards = [(("PTTL", key), AtLeast(0) if old.expiries[index] else -1), ((read, key, *arguments), reply)]
        writes.append(keyspace.unlink(key))
    if new:
        items = new.items(index)
        writes += additions(Batch(key, new.type, 0, items), items)
        if new.expiries[index]:
            writes.append(("PEXPIREAT", key, new.expiries[index]))
    return ConditionalWrite(key, guards, writes)
