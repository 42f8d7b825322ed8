"""Data of every type and encoding, and damage to its dump."""

import random

from remedis.sandbox.incidents import fill
from tests.support.servers import client


def load_variety(server, big):
    def text(number, size):
        return b"%d:" % number + random.Random(number).randbytes(size // 2).hex().encode()

    for name, count, size in (("small", 20, 10), ("thin", big, 12), ("fat", big // 4, 400)):
        prefix = name.encode() + b":"
        fill(server, ("RPUSH", prefix + b"list"), count, lambda n, size=size: (text(n, size),))
        fill(server, ("SADD", prefix + b"set"), count, lambda n, size=size: (text(n, size),))
        fill(server, ("ZADD", prefix + b"zset"), count, lambda n, size=size: (n / 3, text(n, size)))
        fill(server, ("HSET", prefix + b"hash"), count, lambda n, size=size: (n, text(n, size)))
        server.client.pipeline([("XADD", prefix + b"stream", "*", "f", text(n, size)) for n in range(count)])
        server.call("SET", prefix + b"string", b"ab" * count * size)
        server.call("XGROUP", "CREATE", prefix + b"stream", "group", 0)
        server.call("XREADGROUP", "GROUP", "group", "worker", "COUNT", 10, "STREAMS", prefix + b"stream", ">")
    server.call("SADD", "small:integers", 1, -70_000, 2**40)
    server.call("RPUSH", "small:numbers", 1, -4000, 70_000, 2**23, -(2**40), b"x" * 5000, b"y" * 20_000)
    server.call("SET", b"small:\xff", 12345, "EX", 1000)
    server.call("SET", 77, b"z" * 300)
    if server.client.offers("hpexpire"):
        fill(server, ("HSET", b"timed:hash"), big, lambda n: (n, text(n, 30)))
        for key in (b"small:hash", b"timed:hash"):
            server.call("HPEXPIRE", key, 10**7, "FIELDS", 10, *range(10))
    if server.client.offers("function"):
        server.call("FUNCTION", "LOAD", "#!lua name=lib\nredis.register_function('f', function() return 1 end)")
    if server.client.offers("xnack"):
        (first,) = server.call("XRANGE", "small:stream", "-", "+", "COUNT", 1)
        server.call("XNACK", "small:stream", "group", "FAIL", "IDS", 1, first[0])
        server.call("XADD", "small:stream", "IDMP", "producer", "message-1", "*", "f", "v")
        server.call("ARSET", "small:array", 5, "hello", 7, "1.5", "x" * 20)
        server.call("VADD", "small:vectors", "VALUES", 2, 1, 2, "element")
    client(server, 5).set("elsewhere", 1)


def mutate(dump, chance):
    content = bytearray(dump)
    for _ in range(chance.randint(1, 4)):
        at = int(len(content) * chance.random() ** 3)  # the structure is densest near the start
        lies = [
            b"\x80\xff\xff\xff\xff",
            b"\x81" + b"\x7f" * 8,
            b"\xc3\x01\x80\x7f\xff\xff\xff",
            chance.randbytes(1),
            b"",
        ]
        content[at : at + chance.choice([1, 1, 5])] = chance.choice(lies)
    return bytes(content)
