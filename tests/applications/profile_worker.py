"""One process of the example application. It serves the requests on its standard input, a line of JSON each."""

import json
import runpy
import sys
import time
from pathlib import Path

import redis

version, password, *ports = sys.argv[1:]
application = runpy.run_path(str(Path(__file__).parents[2] / "examples/profiles/app.py"))[f"Version{version}"]


def connect():
    for port in ports:
        try:
            server = redis.Redis("127.0.0.1", int(port), password=password, protocol=2, retry=None)
            if server.info("cluster")["cluster_enabled"]:
                return redis.RedisCluster("127.0.0.1", int(port), password=password, protocol=2)
            if server.info("replication")["role"] == "master":
                return server
        except redis.RedisError:
            continue
    raise redis.ConnectionError


store = None
for line in sys.stdin:
    method, *arguments = json.loads(line)
    while True:  # each request says where to end up, so it can be sent again
        try:
            store = store or application(connect())
            sys.stdout.write(json.dumps(getattr(store, method)(*arguments)) + "\n")
            sys.stdout.flush()
            break
        except (redis.RedisError, redis.exceptions.RedisClusterException):
            store = None
            time.sleep(0.05)
