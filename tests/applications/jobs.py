"""A Celery application and an RQ job. Each job notes that it has run."""

import os

import redis
from celery import Celery

URL = os.environ.get("SHOP_REDIS", "redis://")
celery = Celery("shop", broker=URL, backend=URL)
celery.conf.result_expires = None  # the mistake that fills servers


def note(queue, number):
    with redis.Redis.from_url(URL) as connection:
        connection.sadd(f"done:{queue}", number)
    return "x" * 500


@celery.task(name="ship")
def ship(number):
    return note("celery", number)
