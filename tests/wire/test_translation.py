"""Requests as chat requests, a policy's changes written back, and replies in each client's shape."""

import copy
import json

import pytest

from clawloop.wire.chat_completions import StreamAssembler
from clawloop.wire.completions import ToolCall, calls_in
from clawloop.wire.format import ApiError, Histories
from clawloop.wire.messages.format import Messages
from clawloop.wire.responses.format import Responses
from tests.model_server import completion
from tests.proxy.stand_ins import PIXEL, SCHEMA
from tests.serve.live import user

URL = f"data:image/png;base64,{PIXEL}"
MARKER = {"cache_control": {"type": "ephemeral"}}
OUTPUT = {"type": "json_schema", "schema": {"type": "object"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
MESSAGES = {
    "model": "m",
    "max_tokens": 9,
    "system": [text("Refunds go to billing."), text("Help.") | MARKER],
    "messages": [
        user([text("Look."), IMAGE]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "c1", "content": [text("Cold."), IMAGE], **MARKER}]),
        {"role": "system", "content": "Refunds go to billing."},
    ],
    "tools": [{"name": "weather", "description": "Refunds go to billing.", "input_schema": SCHEMA, **MARKER}],
    "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": {"format": OUTPUT},
    "metadata": {"user_id": "u"},
}
PICTURE = {"type": "input_image", "image_url": URL}
RESPONSES = {
    "model": "m",
    "max_output_tokens": 9,
    "instructions": "Refunds go to billing.\n\nHelp.",
    "input": [
        user([text("Look.", "input_text"), PICTURE]),
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "encrypted_content": "opaque"},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": [text("Cold.", "input_text"), PICTURE]},
        {"role": "system", "content": [text("Refunds go to billing.", "input_text")]},
    ],
    "tools": [
        {"type": "function", "name": "weather", "description": "Refunds go to billing.", "parameters": SCHEMA}
    ],
    "tool_choice": {"type": "function", "name": "weather"},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low"},
    "text": {"format": OUTPUT | {"name": "output"}},
    "include": ["reasoning.encrypted_content"],
}
EXEC = {"type": "custom", "name": "exec", "description": "Refunds go to billing."}
CODEX = {
    "input": [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [
                {"type": "namespace", "name": "functions", "tools": [EXEC]},
                {"type": "namespace", "name": "sky", "tools": RESPONSES["tools"]},
            ],
        },
        {"type": "message", "role": "developer", "content": [text("Refunds go to billing.", "input_text")]},
        user("Hi"),
        {
            "type": "custom_tool_call",
            "call_id": "c1",
            "namespace": "functions",
            "name": "exec",
            "input": "run()",
        },
        {"type": "function_call", "call_id": "c2", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Started."},
        {"type": "function_call_output", "call_id": "c2", "output": "Cold."},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
    ]
}
REQUESTS = [(Messages, MESSAGES), (Responses, RESPONSES)]


@pytest.mark.parametrize(("format", "body"), REQUESTS)
def test_the_same_request_in_either_api_is_the_same_chat_request(format, body):
    image = {"type": "image_url", "image_url": {"url": URL}}
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    function = {"name": "weather", "description": "Refunds go to billing.", "parameters": SCHEMA}
    reader = format()
    assert reader.parse_request(body) == {
        "model": "m",
        "max_tokens": 9,
        "messages": [
            {"role": "system", "content": "Refunds go to billing.\n\nHelp."},
            user([text("Look."), image]),
            {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Cold."},
            user([image]),
            {"role": "system" if format is Messages else "developer", "content": "Refunds go to billing."},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "output", "schema": OUTPUT["schema"]},
        },
    }
    assert reader.untranslatable == []


def rewritten(value):
    edited = json.dumps(value).replace("to billing", "to sales").replace("Its name.", "A town.")
    return json.loads(edited) | {"model": "other"}


@pytest.mark.parametrize(("format", "body"), REQUESTS)
def test_whatever_a_policy_rewrites_is_carried_back_and_nothing_else(format, body):
    reader, original = format(format.api), copy.deepcopy(body)
    chat = reader.parse_request(body)
    assert reader.native_request(chat) == original
    assert reader.native_request(rewritten(chat)) == rewritten(original)
    assert body == original


def test_a_passage_that_is_deleted_leaves_no_empty_block():
    chat = (reader := Messages("messages")).parse_request(MESSAGES)
    deleted = json.loads(json.dumps(chat).replace("Refunds go to billing.", ""))
    sent = reader.native_request(deleted)
    assert (sent["system"], sent["messages"]) == (MESSAGES["system"][1:], MESSAGES["messages"][:-1])


def test_an_added_prompt_and_examples_go_first_and_only_once():
    def sent(format, body):
        chat = (reader := format(format.api)).parse_request(body)
        own = [m for m in chat["messages"] if m["role"] == "developer"] or [
            {"role": "system", "content": "Rules."}
        ]
        examples = [user("Q"), {"role": "assistant", "content": "A"}]
        return reader.native_request(chat | {"messages": [*own, *examples, chat["messages"][-1]]})

    assert sent(Messages, {"messages": [user("Hi")]}) == {
        "system": [text("Rules.")],
        "messages": [user([text("Q")]), {"role": "assistant", "content": [text("A")]}, user("Hi")],
    }
    given = [{"role": "developer", "content": "Mine."}, user("Hi")]
    assert [item["content"] for item in sent(Responses, {"input": given})["input"]] == [
        "Mine.",
        "Q",
        "A",
        "Hi",
    ]
    later = {"input": "Hi", "previous_response_id": "resp_1"}
    assert sent(Responses, later) == later | {"instructions": "Rules."}


@pytest.mark.parametrize(
    ("finish_reason", "stop_reason", "incomplete"),
    [
        ("stop", "end_turn", None),
        ("length", "max_tokens", "max_output_tokens"),
        ("content_filter", "refusal", "content_filter"),
    ],
)
def test_why_a_reply_ended_is_never_hidden(finish_reason, stop_reason, incomplete):
    replies = []
    for format, body in REQUESTS:
        (writer := format()).parse_request(body)
        replies.append(writer.render_reply(completion("Hi", finish_reason)))
    assert replies[0]["stop_reason"] == stop_reason
    assert replies[1]["incomplete_details"] == (incomplete and {"reason": incomplete})


def places_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*path, key), *places_in(item, (*path, key))]]


@pytest.mark.parametrize(("format", "body"), [*REQUESTS, (Responses, CODEX)])
def test_a_wrong_type_anywhere_is_a_400_and_never_a_crash(format, body):
    for *path, key in places_in(body):
        for wrong in (None, 7, "x", [7], {}):
            damaged = owner = json.loads(json.dumps(body))
            for step in path:
                owner = owner[step]
            owner[key] = wrong
            for target in ("chat_completions", format.api):
                status = 200
                try:
                    chat = (reader := format(target)).parse_request(damaged)
                    reader.native_request(rewritten(chat)) if reader.is_native else None
                except ApiError as error:
                    status = error.status
                assert status in (200, 400)


def test_a_response_needs_some_input():
    with pytest.raises(ApiError, match="input must be"):
        Responses().parse_request({"previous_response_id": None})


def test_only_the_newest_histories_are_kept(monkeypatch):
    monkeypatch.setattr("clawloop.wire.format.MAX_HISTORY_BYTES", 250)
    kept = Histories()
    for id in "abc":
        kept.keep(id, [user(id * 80)])
    assert [kept.find(id) for id in "abc"] == [None, [user("b" * 80)], [user("c" * 80)]]


def test_codexs_tools_are_functions_for_a_chat_server_and_its_own_again_in_the_reply():
    chat = (reader := Responses()).parse_request(CODEX)
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["exec", "sky__weather"]
    _, _, reply, *results = chat["messages"]
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "exec", "arguments": '{"input": "run()"}'},
        {"name": "sky__weather", "arguments": "{}"},
    ]
    assert [result["content"] for result in results] == ["Started.\n\nDone.", "Cold."]
    output = reader.render_reply(completion(reply))["output"]
    assert [{k: v for k, v in item.items() if k not in ("id", "status")} for item in output] == CODEX[
        "input"
    ][3:5]


def test_edits_reach_codexs_prompt_and_tools_where_they_stand():
    chat = (reader := Responses("responses")).parse_request(CODEX)
    assert reader.native_request(chat) == CODEX
    assert reader.native_request(rewritten(chat)) == rewritten(CODEX)


def test_claude_codes_changes_in_mid_conversation_are_applied_or_passed_through():
    clock = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": SCHEMA}}
    changes = [
        {"type": "tool_addition", "tool": clock},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    body = {
        "system": [text("x-anthropic-billing-header: cc_version=2.1.358.79a;"), text("Help.")],
        "tools": MESSAGES["tools"],
        "messages": [
            user("Hi"),
            {"role": "system", "content": changes},
            {"role": "system", "content": [], "output_config": {"effort": "low"}},
        ],
    }
    chat = (reader := Messages()).parse_request(body)
    assert (reader.untranslatable, chat["messages"][0]["content"]) == ([], "Help.")
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["clock"]
    assert (reader := Messages("messages")).native_request(reader.parse_request(body)) == body


def test_a_streamed_call_is_not_repeated_when_the_last_event_gives_it_another_id():
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": call},
        {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": "{"},
        {
            "type": "response.completed",
            "response": {"status": "completed", "output": [call | {"call_id": "b"}]},
        },
    ]
    reader, reply = Responses.stream_reader(), StreamAssembler()
    for chunk in (chunk for event in events for chunk in reader.chunks(event)):
        reply.add(chunk)
    assert calls_in(reply.choices[0].message) == [ToolCall("a", "weather", "{}")]
