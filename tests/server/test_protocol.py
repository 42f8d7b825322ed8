"""The quick ways to pack commands give the bytes that hiredis does."""

from hypothesis import given
from hypothesis import strategies as st

from remedis.server.protocol import pack, pack_each, pack_long

WORDS = st.lists(st.binary() | st.text() | st.integers() | st.floats(), min_size=1, max_size=8).map(tuple)


@given(WORDS)
def test_a_long_command(words):
    assert pack_long(("ECHO", *words)) == pack([("ECHO", *words)])


@given(st.lists(st.binary()), WORDS)
def test_one_command_for_each_key(keys, suffix):
    assert pack_each(("GET",), keys, suffix) == pack([("GET", key, *suffix) for key in keys])
