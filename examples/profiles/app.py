"""A profile store, in each version that a dual-write split takes it through. docs/split.md has the runbook.

The source is the hash user:profile:cache, with a JSON object for each user. The new keys are the hashes
user:profile:<id>. `redis` is a redis-py client, of one server or of a cluster.
Run only neighbouring versions side by side.
"""

import json

from redis import RedisCluster

SOURCE = "user:profile:cache"


def new_key(user):
    return f"user:profile:{user}"


class Version1:
    """As it was: it reads and writes the source."""

    def __init__(self, redis):
        self.redis = redis

    def load(self, user):
        stored = self.redis.hget(SOURCE, user)
        return json.loads(stored) if stored else None

    def save(self, user, profile):
        self.redis.hset(SOURCE, user, json.dumps(profile))

    def remove(self, user):
        self.redis.hdel(SOURCE, user)


class Version2(Version1):
    """It writes both forms, the source first, and answers only when both are written. It still reads the source."""

    def save(self, user, profile):
        # A profile always has the same members, so one HSET replaces all of it.
        self._write(("HSET", SOURCE, user, json.dumps(profile)), ("HSET", new_key(user), *sum(profile.items(), ())))

    def remove(self, user):
        self._write(("HDEL", SOURCE, user), ("UNLINK", new_key(user)))

    def _write(self, *commands):
        # In a cluster the two keys are in different slots, so no transaction can hold both.
        if isinstance(self.redis, RedisCluster):
            for command in commands:
                self.redis.execute_command(*command)
            return
        transaction = self.redis.pipeline()
        for command in commands:
            transaction.execute_command(*command)
        transaction.execute()


class Version3(Version2):
    """It reads the new keys. It still writes both forms, for the readers of version 2."""

    def load(self, user):
        return {name.decode(): value.decode() for name, value in self.redis.hgetall(new_key(user)).items()} or None


class Version4(Version3):
    """It no longer touches the source."""

    def save(self, user, profile):
        self.redis.hset(new_key(user), mapping=profile)

    def remove(self, user):
        self.redis.unlink(new_key(user))
