"""Looking at servers through redis-py, so that remedis's own client is not the judge of its work."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


def client(server, db=0, **options):
    options = {"password": server.password, "protocol": 2, "retry": Retry(NoBackoff(), 0), **options}
    return redis.Redis("127.0.0.1", server.port, db=db, socket_timeout=30, **options)


def cluster_client(nodes):
    return redis.RedisCluster("127.0.0.1", nodes[0].port, password=nodes[0].password, protocol=2)


def value_of(connection, key):
    return _read(connection, key, connection.type(key).decode())


def _read(connection, key, kind):
    read = {
        "none": lambda: None,
        "string": lambda: connection.get(key),
        "list": lambda: connection.lrange(key, 0, -1),
        "set": lambda: connection.smembers(key),
        "hash": lambda: connection.hgetall(key),
        "zset": lambda: connection.zrange(key, 0, -1, withscores=True),
        "stream": lambda: connection.xrange(key),
    }
    return read[kind]()


def snapshot(connection):
    """Every key's value, and whether it has a TTL."""
    return {key: (value_of(connection, key), connection.pttl(key) > 0) for key in connection.scan_iter(count=1000)}


def quick_snapshot(connection):
    """A snapshot in two pipelines, for a server that nothing writes to and that has room for one large reply."""
    keys, pipeline = list(connection.scan_iter(count=5000)), connection.pipeline(transaction=False)
    for key in keys:
        pipeline.type(key).pttl(key)
    about = pipeline.execute()
    for key, kind in zip(keys, about[::2], strict=True):
        _read(pipeline, key, kind.decode())
    return {key: (value, ttl > 0) for key, value, ttl in zip(keys, pipeline.execute(), about[1::2], strict=True)}


def calls(server):
    """How often each command has run since CONFIG RESETSTAT."""
    return {
        name.removeprefix("cmdstat_"): stats["calls"] for name, stats in client(server).info("commandstats").items()
    }


def await_replicas(primary, replicas=1):
    """WAIT is about the writes of its own connection, so this makes one."""
    with client(primary).pipeline(transaction=False) as pipeline:
        pipeline.set("{barrier}", 1).delete("{barrier}").wait(replicas, 20_000)
        assert pipeline.execute()[-1] >= replicas
