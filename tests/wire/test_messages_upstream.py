import copy
import json

import pytest

from clawloop.core.errors import EpisodeError
from clawloop.wire.messages.upstream import to_completion, to_request, with_cache_markers

MARK = {"cache_control": {"type": "ephemeral"}}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "c2ln"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds."}}]


def text(words):
    return {"type": "text", "text": words}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(id, arguments="{}", **more):
    return said(
        "assistant", None, tool_calls=[{"id": id, "function": {"name": "f", "arguments": arguments}}], **more
    )


CHAT = {
    "model": "m",
    "max_completion_tokens": 9,
    "stop": "END",
    "seed": 1,
    "tools": TOOLS,
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"strict": True, "schema": {"type": "object"}}},
    "messages": [
        said("developer", "Be kind."),
        said(
            "user", [text("Look"), {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
        ),
        calling("f:0", '{"x": 1}', thinking_blocks=[THOUGHT]),
        said("tool", "found", tool_call_id="f:0"),
        calling("f:0", '{"x":'),
        said("tool", "", tool_call_id="f:0"),
        said("assistant", " "),
        said("user", "Well?"),
    ],
}


def test_a_conversation_is_translated_whole():
    before = copy.deepcopy(CHAT)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert to_request(CHAT) == {
        "model": "m",
        "max_tokens": 9,
        "stop_sequences": ["END"],
        "tools": [
            {"name": "f", "description": "Finds.", "input_schema": {"type": "object", "properties": {}}}
        ],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "system": [text("Be kind.")],
        "messages": [
            said("user", [text("Look"), image]),
            said("assistant", [THOUGHT, {"type": "tool_use", "id": "f_0", "name": "f", "input": {"x": 1}}]),
            said("user", [{"type": "tool_result", "tool_use_id": "f_0", "content": [text("found")]}]),
            said("assistant", [{"type": "tool_use", "id": "f_0_1", "name": "f", "input": {}}]),
            said("user", [{"type": "tool_result", "tool_use_id": "f_0_1"}, text("Well?")]),
        ],
    }
    with_cache_markers(CHAT)
    assert before == CHAT


def test_the_user_speaks_first():
    turns = to_request({"messages": [said("assistant", "Hello"), said("user", "Hi")]})["messages"]
    assert [turn["role"] for turn in turns if turn["content"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "custom"}]}, "type custom"),
        ({"messages": [said("user", [{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [said("tool", "found")]}, "tool_call_id"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(change, named):
    with pytest.raises(EpisodeError, match=named):
        to_request(CHAT | change)


def test_the_shared_prefix_is_cached_and_a_history_only_if_it_grows():
    messages = [said("system", "S"), said("user", "Q1"), said("assistant", "A1"), said("user", "Q2")]
    lone = to_request(with_cache_markers({"messages": messages}, shared=3))
    assert lone["system"] == [text("S") | MARK]
    assert [turn["content"] for turn in lone["messages"]] == [[text("Q1")], [text("A1") | MARK], [text("Q2")]]

    growing = to_request(with_cache_markers({"messages": messages, "tools": TOOLS}, shared=3))
    assert json.dumps(growing).count("cache_control") == 4
    assert growing["messages"][-1]["content"] == [text("Q2") | MARK]

    own = {"messages": [said("system", "S"), said("user", [text("Q") | MARK])], "tools": TOOLS}
    assert json.dumps(to_request(with_cache_markers(own))).count("cache_control") == 1


def test_a_reply_keeps_its_thinking_and_counts_the_cache():
    blocks = [
        THOUGHT,
        text("One moment."),
        {"type": "tool_use", "id": "t1", "name": "f", "input": {"x": "é"}},
    ]
    usage = {
        "input_tokens": 3,
        "cache_read_input_tokens": 90,
        "cache_creation_input_tokens": 7,
        "output_tokens": 5,
    }
    completion = to_completion({"content": blocks, "stop_reason": "tool_use", "usage": usage})
    (choice,) = completion["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert (
        to_request({"messages": [said("user", "Hi"), choice["message"]]})["messages"][1]["content"] == blocks
    )
    assert completion["usage"] == {
        "prompt_tokens": 100,
        "completion_tokens": 5,
        "total_tokens": 105,
        "prompt_tokens_details": {"cached_tokens": 90, "cache_write_tokens": 7},
    }


def test_an_error_gets_the_code_that_agents_look_for():
    body = {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "prompt is too long: 9 > 8"},
    }
    assert to_completion(body)["error"]["code"] == "context_length_exceeded"
