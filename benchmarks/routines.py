"""Retention policies, large plans, long loops, and giving memory back."""

import json
from functools import partial

from benchmarks.harness import Figure, as_long, medians, memory, remedis, scaling
from remedis.sandbox.incidents import fragment, load_small_keys
from remedis.sandbox.servers import Sandbox

MILLION = 10**6


def bench_ten_million_keys():
    with Sandbox() as sandbox:
        load_small_keys(server := sandbox.server(), MILLION)
        flags = ("--url", server.url, "--duty", 100)

        def plan():
            return remedis(sandbox, "delete", "--match", "session:*", "--save-plan", sandbox.folder / "plan", *flags)

        def prune(rules):
            """Each rule has a thousand keys to work on, among the ten million."""
            for number in range(20):
                load_small_keys(server, 1000, b"family%d:%%d" % number)
            policy = [{"delete": {"match": f"family{number}:*"}} for number in range(rules)]
            return remedis(sandbox, "prune", "--rules", json.dumps(policy), "--yes", *flags)

        small = plan()
        load_small_keys(server, 10 * MILLION)
        yield scaling("A saved plan of ten million keys, against one million", small, large := plan())
        yield memory("The same: peak memory", large, 120)
        twenty, one = medians(partial(prune, 20), partial(prune, 1))
        yield as_long("prune with 20 rules, on ten million keys", twenty, "one rule", one, 2)


def bench_reclaim():
    with Sandbox() as sandbox:
        fragment(server := sandbox.server(), MILLION)
        before = int(server.client.info("memory")["used_memory_rss"])
        cost = remedis(sandbox, "reclaim", "--url", server.url)
        info = server.client.info("memory")
        data, after = int(info["used_memory"]), int(info["used_memory_rss"])
    measured = f"from {before / data:.1f}x the data to {after / data:.2f}x, in {cost.seconds:.0f} s"
    yield Figure("reclaim, after four keys in five are deleted", measured, "within 1.5x", after <= data * 1.5)


def bench_loop():
    with Sandbox() as sandbox:
        server, playbook = sandbox.server(), sandbox.folder / "loop.yml"
        step = {"delete": {"key": "session:{{ item }}"}, "loop": "{{ range(10000) | list }}"}
        playbook.write_text(json.dumps([{"hosts": "all", "tasks": [step]}]))
        load_small_keys(server, 10_000)
        cost = remedis(sandbox, "play", playbook, "--url", server.url, "--yes")
        assert server.call("DBSIZE") == 0
    yield Figure("A playbook's loop of 10,000 deletes", f"{cost.seconds:.1f} s", "under 30 s", cost.seconds < 30)
    yield memory("The same: peak memory", cost, 150)
