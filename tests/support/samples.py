"""The data that the files in tests/samples were made from."""

from remedis.keyspace.cluster import read_nodes


def load_archived(db):
    db.rpush("list", b"a", b"\xff\x00", b"a")
    db.hset("hash", mapping={"name": "Zoë", b"\xfe": b""})
    db.zadd("zset", {"low": float("-inf"), "third": 1 / 3})
    db.sadd("set", 1, "two")
    db.set(b"string\n", "text")
    db.pexpireat(b"string\n", 4_102_444_800_000)
    for entry_id in ("1-1", "2-0"):
        db.xadd("stream", {"n": entry_id}, id=entry_id)
    db.xgroup_create("stream", "billing", 0)
    db.xreadgroup("billing", "worker", {"stream": ">"}, count=1)


def load_split(db):
    db.hset("users", mapping={"1": '{"name":"Ann","tags":[1]}', "2": '{"name":"Bob"}'})


def node_id(node):
    return next(line.id for line in read_nodes(node.client) if "myself" in line.flags)
