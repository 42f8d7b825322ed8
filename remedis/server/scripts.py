"""What our Lua scripts share."""


class ReadOnlyScript(bytes):
    """The text of a script that only reads, so that a plan may run it."""


# From Redis 7.4 on, Lua's garbage counts as used memory, and can make a full cache evict.
# A full collection is quick only while the heap is small, which it is not where scripts have piled up.
GARBAGE_COLLECTION = """
local heap_kb = collectgarbage('count')
local function collect_garbage()
  if heap_kb < 4096 and collectgarbage('count') > heap_kb + 128 then collectgarbage() end
end
"""
