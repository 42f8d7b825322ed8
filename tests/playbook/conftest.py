import textwrap

import pytest

from tests.support.cli import remedis

HEAD = "- hosts: all\n  vars: {keep: 2}\n  tasks:\n"


@pytest.fixture
def book(tmp_path):
    def write(steps, head=HEAD):
        (path := tmp_path / "book.yml").write_text(head + textwrap.indent(textwrap.dedent(steps).strip(), "    "))
        return path

    return write


@pytest.fixture
def play(book, server, db):
    for key in "abc":
        db.rpush(key, *range(10))
    return lambda steps, *flags, **head: remedis("play", book(steps, **head), "--url", server.url, "--json", *flags)


def lengths(db):
    return [db.llen(key) for key in "abc"]


def statuses(outcome):
    return [result["status"] for result in outcome.json["results"]]
