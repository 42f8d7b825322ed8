"""Scripts that read a few elements at a time and stop at a budget of bytes, so that the worst case is one chunk."""

from remedis.server.scripts import GARBAGE_COLLECTION, ReadOnlyScript

# Chunks double while the elements are small, up to `max_chunk`, and shrink to what is left of the budget.
_PRELUDE = """
local key, count, budget, max_chunk = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local found, total, seen, bytes, chunk = {}, 0, 0, 0, 1
local function next_chunk(chunk_bytes)
  local fitting = math.floor((budget - bytes) * chunk / (chunk_bytes + 1))
  chunk = math.max(1, math.min(chunk * 2, max_chunk, count - seen, fitting))
end
"""
# Each script answers with what it found, and the size of the element that it stopped at, or 0.
_ENDING = """
local stopped_at = read()
collect_garbage()
return {found, stopped_at, cursor}
"""


def _script(body: str) -> ReadOnlyScript:
    """Return a read-only Lua script that runs the function `read`, which `body` defines.

    The shared parts parse the count and the budget of bytes, and answer {found, size stopped at, cursor}.
    """
    return ReadOnlyScript((GARBAGE_COLLECTION + _PRELUDE + body + _ENDING).encode())


# ARGV: 4 the command, 5 the first index. From a negative index it reads towards the head.
RANGE = _script("""
local command, first, cursor = ARGV[4], tonumber(ARGV[5]), false
local scored = command == 'ZRANGE'
local function read()
  while seen < count do
    local low = first < 0 and first - seen - chunk + 1 or first + seen
    local from, to = string.format('%d', low), string.format('%d', low + chunk - 1)
    local page = scored and redis.call(command, key, from, to, 'WITHSCORES') or redis.call(command, key, from, to)
    local width, before = scored and 2 or 1, bytes
    local a, b, by = 1, #page, width
    if first < 0 then a, b, by = #page - width + 1, 1, -width end
    for i = a, b, by do
      local element = page[i]
      bytes = bytes + #element
      if bytes > budget then return #element end
      found[total + 1] = element
      if scored then found[total + 2] = page[i + 1] end
      total = total + width
    end
    if #page < chunk * width then break end
    seen = seen + chunk
    if chunk < max_chunk or bytes * 2 > budget or seen + chunk > count then next_chunk(bytes - before) end
  end
  return 0
end
""")

# ARGV: 4 and 5 the range of ids. Entries never change, and are slow to pass through Lua, so this only measures.
# It finds the id of the last entry that fits, or else that of the first entry, which does not.
STREAM = _script("""
local from, to, cursor = ARGV[4], ARGV[5], false
local function read()
  local last
  while seen < count do
    -- Redis 6.0 has no exclusive ranges, so each chunk reads the last entry again.
    local page = redis.call('XRANGE', key, last or from, to, 'COUNT', last and chunk + 1 or chunk)
    local before, start = bytes, last and 2 or 1
    for i = start, #page do
      local fields = page[i][2]
      for j = 1, #fields do bytes = bytes + #fields[j] end
      if bytes > budget then
        if found[1] then return 0 end
        found[1] = page[i][1]
        return bytes
      end
      found[1] = page[i][1]
    end
    if #page - start + 1 < chunk or bytes * 2 > budget then break end
    seen, last = seen + chunk, found[1]
    if chunk < max_chunk or seen + chunk > count then next_chunk(bytes - before) end
  end
  return 0
end
""")

# ARGV: 4 the command, 5 the cursor, 6 the pattern, 7 the largest name that may be returned.
# It finds a list of names for each chunk, without values or scores. A cursor cannot stop inside a chunk,
# so a chunk is returned whole or not at all.
SCAN = _script("""
local command, cursor, pattern, largest = ARGV[4], ARGV[5], ARGV[6], tonumber(ARGV[7])
local width = command == 'SSCAN' and 1 or 2
local function read()
  repeat
    local reply = redis.call(command, key, cursor, 'MATCH', pattern, 'COUNT', chunk)
    local page, names, values, longest = reply[2], 0, 0, 0
    for i = 1, #page, width do
      local size = #page[i]
      names = names + size
      if size > longest then longest = size end
      if width == 2 then values = values + #page[i + 1] end
    end
    if longest > largest or (seen > 0 and bytes + names - longest > budget) then return longest end
    if width == 2 then
      local flat = page
      page = {}
      for i = 1, #flat / 2 do page[i] = flat[2 * i - 1] end
    end
    found[#found + 1] = page
    cursor, seen, bytes = reply[1], seen + chunk, bytes + names + values
    next_chunk(names + values)
  until cursor == '0' or seen >= count or bytes >= budget
  return 0
end
""")
