from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.wire.chat_completions import StreamAssembler
from clawloop.wire.events import EventReader


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(1, 80), max_size=20))
def test_events_are_the_same_however_the_bytes_are_cut(newline, cuts):
    text = '\ufeffdata: "é\u2028"\n\n: ping\n\nevent: x\ndata:[1,\ndata:2]\n\n\ndata: [DONE]'
    data, reader = text.encode().replace(b"\n", newline), EventReader()
    edges = sorted({0, *cuts, 100})
    reads = filter(None, (data[start:end] for start, end in pairwise(edges)))
    events = [event for read in [*reads, b""] for event in reader.feed(read)]
    assert events == ['"é\u2028"'.encode(), b"[1, 2]", b"[DONE]"]


def part(index=None, id=None, name=None, arguments=""):
    fields = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return {key: value for key, value in fields.items() if value is not None}


def assemble(parts, finish_reason):
    assembly = StreamAssembler()
    for each in parts:
        assembly.add({"choices": [{"delta": {"tool_calls": [each]}}]})
    assembly.add({"choices": [{"finish_reason": finish_reason}]})
    return assembly.choices[0]


@pytest.mark.parametrize(
    ("parts", "indexes"),
    [
        ([(0, "a", "f", "{"), (1, "b", "g", "{"), (0, None, None, "}"), (1, None, None, "}")], [0, 1, 0, 1]),
        ([(None, "a", "f", "{"), (None, None, None, "}"), (None, "b", "g", "{}")], [0, 0, 1]),
        ([(None, "a", "f", "{"), (None, "b", "g", "{}"), (None, "a", None, "}")], [0, 1, 0]),
        ([(0, "a", "f", "{}"), (0, "b", "g", "{"), (0, None, None, "}")], [0, 1, 1]),
        ([(0, "a", "f", "{"), (0, "a", "f", "}"), (1, "b", "g", "{}")], [0, 0, 1]),
    ],
)
def test_tool_calls_are_merged_however_they_are_numbered(parts, indexes):
    parts = [part(*each) for each in parts]
    choice = assemble(parts, "stop")
    assert [each["index"] for each in parts] == indexes
    calls = [(call["id"], *call["function"].values()) for call in choice.message["tool_calls"]]
    assert (calls, choice.finish_reason) == ([("a", "f", "{}"), ("b", "g", "{}")], "tool_calls")


@pytest.mark.parametrize(("arguments", "finish_reason"), [("{}", "length"), ('{"a', "stop")])
def test_a_cut_is_never_hidden(arguments, finish_reason):
    assert assemble([part(0, "a", "f", arguments)], finish_reason).finish_reason == finish_reason
