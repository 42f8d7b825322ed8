"""What the servers must hold: a workload's data, and then the application's writes.

A crash can take some of the application's writes with it, whatever remedis does: see `Stage.may_have_lost`. Such a
write counts only if it shows at the end. Everything else must be there, or remedis has lost it.

Data is a dict of bytes, list, set and dict values. A sorted set or a stream is a list of pairs.
"""


def commands_to_create(key, value):
    if isinstance(value, bytes):
        return [("SET", key, value)]
    if isinstance(value, set):
        return [("SADD", key, *value)]
    if isinstance(value, dict):
        return [("HSET", key, *_flat(value.items()))]
    if isinstance(value[0], bytes):
        return [("RPUSH", key, *value)]
    if isinstance(value[0][1], float):
        return [("ZADD", key, *_flat((score, member) for member, score in value))]
    return [("XADD", key, entry, *_flat(fields.items())) for entry, fields in value]


def apply(data, command):
    match command:
        case "SET", key, value, *_:
            data[key] = value
        case "RPUSH", key, element:
            data[key].append(element)
        case "SADD", key, member:
            data[key].add(member)
        case "HSET", key, field, value:
            data[key][field] = value
        case "HDEL", key, field:
            data[key].pop(field, None)
        case _:
            raise NotImplementedError(command)


def shows_in(data, command):
    """Whether the data has the effect of a write. No two writes of the application have the same value."""
    match command:
        case "SET", key, value, *_:
            return data.get(key) == value
        case "RPUSH" | "SADD", key, element:
            return element in data.get(key, ())
        case "HSET", key, field, value:
            return data.get(key, {}).get(field) == value
        case "HDEL", key, field:
            return field not in data.get(key, {})
        case _:
            raise NotImplementedError(command)


def assert_same(found, expected):
    wrong = sorted(key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key))
    examples = "; ".join(f"{key!r} {_difference(found.get(key), expected.get(key))}" for key in wrong[:3])
    assert not wrong, f"{len(wrong)} keys are wrong: {examples}"


def _difference(found, expected):
    if found is None:
        return "is missing"
    if expected is None:
        return "should not exist"
    if isinstance(found, bytes) or type(found) is not type(expected):
        return f"is {found!r:.60}, not {expected!r:.60}"
    missing, extra = _elements(expected) - _elements(found), _elements(found) - _elements(expected)
    return (
        f"has {len(found)} elements for {len(expected)}, "
        f"with {len(missing)} missing {sorted(missing)[:3]} and {len(extra)} extra {sorted(extra)[:3]}"
    )


def _elements(value):
    return {f"{element!r:.50}" for element in (value.items() if isinstance(value, dict) else value)}


def _flat(pairs):
    return [part for pair in pairs for part in pair]
