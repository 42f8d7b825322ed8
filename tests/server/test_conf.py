"""Reading and editing redis.conf, over generated files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.server.conf import Configuration, join_words, lines_of, split_words
from remedis.toolkit.config.edits import Draft, diff, revert
from remedis.toolkit.config.goals import Goal
from tests.support.servers import client

NAMES = ["timeout", "hz", "replica-lazy-flush", "masterauth"]
words = st.binary(max_size=8).map(lambda raw: raw.decode(errors="surrogateescape")) | st.text("a \"'\\#\n", max_size=6)
directives = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from([*NAMES, "TIMEOUT", "slave-lazy-flush"]),
    st.sampled_from([" ", "\t "]),
    st.sampled_from(["1", '"2 3"', "'4'", '""']),
)
others = st.sampled_from(["", "# hz 'open", "  #timeout 1", "save 9 1", 'save ""', "# caf\udce9"])


@st.composite
def files(draw):
    main, extra = (draw(st.lists(directives | others, max_size=6)) for _ in range(2))
    main.insert(draw(st.integers(0, len(main))), "include /extra")
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    return {"/main": ending.join(main) + ending * draw(st.booleans()), "/extra": ending.join(extra)}


goals = st.builds(Goal, st.sampled_from(NAMES), words, exact=st.booleans()) | st.builds(
    Goal, st.just("save"), st.sampled_from(["", "900 1", "900 1 300 10"])
)


def load(texts):
    return Configuration.load("/main", texts.__getitem__, list, "/")


def values(texts):
    return {name: load(texts).value(name) for name in [*NAMES, "save"]}


def edited(texts, goal, may_edit=True):
    draft = Draft(load(texts))
    draft.set(goal, lambda _: may_edit)
    return texts | draft.texts()


@given(st.lists(words, max_size=4))
def test_words_that_are_written_read_back_the_same(arguments):
    assert split_words(join_words(["name", *arguments])) == ["name", *arguments]


@pytest.mark.slow
@given(files(), goals, st.booleans())
def test_an_edit_sets_its_value_and_keeps_all_else(texts, goal, may_edit):
    new = edited(texts, goal, may_edit)
    assert values(new) == values(texts) | {goal.name: goal.value}
    assert new["/extra"] == texts["/extra"] or (may_edit and not goal.exact)
    for path, text in texts.items():
        comments = [line.strip() for line in lines_of(text) if line.strip().startswith("#")]
        assert [line.strip() for line in lines_of(new[path]) if line.strip().startswith("#")][
            : len(comments)
        ] == comments


@given(files(), goals)
def test_reverting_an_edit_gives_the_old_values_and_keeps_a_later_line(texts, goal):
    new = edited(texts, goal)
    new["/main"] += "\nmaxclients 7"
    reverted = {path: revert(new[path], texts[path], {goal.name: goal.value}) for path in texts}
    assert values(reverted) == values(texts)
    assert load(reverted).value("maxclients") == "7"


@given(
    words, st.sampled_from(["requirepass", '"MasterAuth"', "tls-key-file-pass", "loadmodule /m.so", "# requirepass"])
)
def test_a_diff_shows_no_secret(before, name):
    secret = before + "\x0cSecret"
    lines = diff("/main", f"{name} {join_words([secret])}\n", f"user app on {join_words(['>' + secret])} +@all\n").lines
    assert len(lines) == 5
    assert "Secret" not in "".join(lines)


@pytest.mark.parametrize("written", ['"a b"', r"'it\'s'", r'"\x41\n\q\""', 'a"b c"', "a#b", r"a\n", r"'a\\b'", "é"])
def test_a_value_is_read_as_the_server_reads_it(sandbox, written):
    server = sandbox.server(f"masterauth {written}")
    assert split_words(f"masterauth {written}")[1] == client(server).config_get("masterauth")["masterauth"]
