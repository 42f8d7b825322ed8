"""An archive that is also the file to which the shell sends the run's output."""

import pytest

from tests.support.cli import start


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_nothing_is_removed_if_the_output_would_overwrite_the_archive(server, db, tmp_path, stream):
    db.set("key", 1)
    with (archive := tmp_path / "saved.ndjson").open("w") as file:
        words = ["delete", "--url", server.url, "--key", "key", "--archive", archive, "--yes"]
        (process := start(*words, **{stream: file})).communicate()
    assert process.returncode == 2
    assert db.exists("key")
