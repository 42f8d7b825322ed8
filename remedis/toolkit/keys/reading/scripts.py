"""Scripts that read a few elements at a time and stop at a budget of bytes, so that the worst case is one step."""

from remedis.server.scripts import GARBAGE_COLLECTION, ReadOnlyScript

# Steps double while the elements are small, up to `max_step`, and shrink to what is left of the budget.
_PRELUDE = """
local key, count, budget, max_step = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local found, total, seen, bytes, step = {}, 0, 0, 0, 1
local function next_step(step_bytes)
  step = math.max(1, math.min(step * 2, max_step, count - seen, math.floor((budget - bytes) * step / (step_bytes + 1))))
end
"""
# Each script answers with what it found, and the size of the element that it stopped at, or 0.
_ENDING = """
local stopped_at = read()
collect_garbage()
return {found, stopped_at, cursor}
"""


def _script(body: str) -> ReadOnlyScript:
    return ReadOnlyScript((GARBAGE_COLLECTION + _PRELUDE + body + _ENDING).encode())


# ARGV: 4 the command, 5 the first index. From a negative index it reads towards the head.
RANGE = _script("""
local command, first, cursor = ARGV[4], tonumber(ARGV[5]), false
local scored = command == 'ZRANGE'
local function read()
  while seen < count do
    local low = first < 0 and first - seen - step + 1 or first + seen
    local from, to = string.format('%d', low), string.format('%d', low + step - 1)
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
    if #page < step * width then break end
    seen = seen + step
    if step < max_step or bytes * 2 > budget or seen + step > count then next_step(bytes - before) end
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
    -- Redis 6.0 has no exclusive ranges, so each step reads the last entry again.
    local page = redis.call('XRANGE', key, last or from, to, 'COUNT', last and step + 1 or step)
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
    if #page - start + 1 < step or bytes * 2 > budget then break end
    seen, last = seen + step, found[1]
    if step < max_step or seen + step > count then next_step(bytes - before) end
  end
  return 0
end
""")

# ARGV: 4 the command, 5 the cursor, 6 the pattern, 7 the largest name that may be returned.
# It finds a list of names for each step, without values or scores. A cursor cannot stop inside a step,
# so a step is returned whole or not at all.
SCAN = _script("""
local command, cursor, pattern, largest = ARGV[4], ARGV[5], ARGV[6], tonumber(ARGV[7])
local width = command == 'SSCAN' and 1 or 2
local function read()
  repeat
    local reply = redis.call(command, key, cursor, 'MATCH', pattern, 'COUNT', step)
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
    cursor, seen, bytes = reply[1], seen + step, bytes + names + values
    next_step(names + values)
  until cursor == '0' or seen >= count or bytes >= budget
  return 0
end
""")
