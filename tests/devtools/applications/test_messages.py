"""The reader of the layer's messages, and the sessions behind it, on any input at all."""

import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import fuzz_targets
from vkrun.devtools.applications.process.messages import (
    MessageReader,
    MessageRouter,
    ProtocolError,
)

MESSAGES = st.tuples(
    st.text("abc_", max_size=64),
    st.lists(st.integers(0, 2**64 - 1), max_size=32).map(tuple),
    st.binary(max_size=100),
)


def encode(name, words, data):
    header = struct.pack(f"=HHI{len(name)}s", len(name), len(words), len(data), name.encode())
    return header + struct.pack(f"={len(words)}Q", *words) + data


@given(st.lists(MESSAGES, max_size=6), st.lists(st.integers(0, 600)), st.integers(0, 7))
def test_messages_come_out_whole_wherever_the_stream_is_cut(messages, cuts, unfinished):
    stream = b"".join(encode(*each) for each in messages) + encode("x", (), b"")[:unfinished]
    reader, ends = MessageReader(), [0, *sorted(cuts), len(stream) + 600]
    assert [x for a, b in itertools.pairwise(ends) for x in reader.feed(stream[a:b])] == messages


@pytest.mark.parametrize("header", [(65, 0, 0), (1, 33, 0), (1, 0, 2**32 - 1)])
def test_a_message_that_is_too_long_is_refused_before_it_is_read(header):
    with pytest.raises(ProtocolError, match="too long"):
        list(MessageReader().feed(struct.pack("=HHI", *header)))


def test_only_a_known_name_with_its_own_number_of_words_is_delivered():
    class Receiver:
        def on_pair(self, a, b, *, data):
            taken.append((a, b, data))

    taken, router = [], MessageRouter(Receiver())
    for wrong in ("pair", (1,), b""), ("_init__", (), b""), ("", (), b""):
        with pytest.raises(ProtocolError):
            router.deliver(wrong)
    router.deliver(("pair", (1, 2), b"x"))
    assert taken == [(1, 2, b"x")]


@given(st.binary(max_size=200))
def test_any_bytes(data):
    fuzz_targets.layer_stream(data)


def test_the_program_that_the_fuzzer_changes_is_captured():
    assert fuzz_targets.layer_calls.__wrapped__(b"") == 1


@settings(max_examples=400)
@given(st.binary(min_size=4, max_size=60))
def test_any_calls_in_any_order(data):
    fuzz_targets.layer_calls(data)
