"""Each shape of a logged request becomes the same chat request, or is refused by name."""

import json

import pytest

from clawloop.core.errors import ConfigError
from tests.traces.recorded.scenario import ANSWER, CALL, SCHEMA, SYSTEM, TOOLS
from tests.traces.rows import FOUND, assistant, chat, read, user

FIND = {"name": "find", "description": "Finds it."}
PROMPT, QUESTION = SYSTEM["content"], FOUND[1]["content"]
FORMAT = {"type": "json_schema", "json_schema": {"name": "response", "schema": ANSWER}}
ITEMS = [
    user([{"type": "input_text", "text": QUESTION}]),
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "id": "fc", "call_id": "call_1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "call_1", "output": "shipped"},
]
RESPONSES = {
    "instructions": PROMPT,
    "tools": [{"type": "function", **FIND, "parameters": SCHEMA}],
    "text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}},
}
OUTPUT = {"error": None, "output": [{"type": "reasoning"}, assistant([{"type": "output_text", "text": "A"}])]}
USE = {"name": "find", "input": {"order": 7}}
CHAT = {"tools": TOOLS, "response_format": FORMAT}


def as_row(request, response):
    return [{"request": request, "response": response, "rating": 1}]


def as_columns(request, response):
    return [request | {"response": response, "rating": 1}]


def as_langfuse(request, response):
    logged = {"input": json.dumps(request), "output": json.dumps(response)}
    return [{"id": "o", "traceId": "t", "type": "GENERATION"} | logged, {"traceId": "t", "rating": 1}]


def as_langsmith(request, response):
    return [
        {"id": "r", "run_type": "llm", "inputs": request, "outputs": response},
        {"run_id": "r", "rating": 1},
    ]


def span(attributes, **fields):
    return [{"span_id": "s", "attributes": attributes, **fields}, {"span_id": "s", "rating": 1}]


def as_openinference(request, response):
    logged = {"input.value": json.dumps(request), "output.value": json.dumps(response)}
    return span({"openinference.span.kind": "LLM"} | logged)


LOGGERS = [as_row, as_langfuse, as_langsmith, as_openinference]
SHAPES = {
    "responses": (RESPONSES | {"input": ITEMS}, OUTPUT),
    "on the response": ({"input": ITEMS}, RESPONSES | OUTPUT | {"temperature": 1.0, "tool_choice": "auto"}),
    "anthropic": (
        {
            "system": [{"type": "text", "text": PROMPT, "cache_control": {"type": "ephemeral"}}],
            "messages": [
                FOUND[1],
                assistant([{"type": "thinking"}, {"type": "tool_use", "id": "call_1", **USE}]),
                user([{"type": "tool_result", "tool_use_id": "call_1", "content": "shipped"}]),
            ],
            "tools": [FIND | {"input_schema": SCHEMA}],
            "output_config": {"format": {"type": "json_schema", "schema": ANSWER}},
        },
        {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}]},
    ),
    "bedrock": (
        {
            "system": [{"text": PROMPT}],
            "messages": [
                user([{"text": QUESTION}]),
                assistant([{"toolUse": {"toolUseId": "call_1", **USE}}]),
                user([{"toolResult": {"toolUseId": "call_1", "content": [{"text": "shipped"}]}}]),
            ],
            "toolConfig": {"tools": [{"toolSpec": FIND | {"inputSchema": {"json": SCHEMA}}}]},
            "response_format": FORMAT,
        },
        {"output": {"message": assistant([{"text": "A"}])}},
    ),
    "gemini": (
        {
            "contents": [
                {"parts": [{"text": QUESTION}]},
                {
                    "role": "model",
                    "parts": [
                        {"text": "Hm.", "thought": True},
                        {"thoughtSignature": "x", "functionCall": {"name": "find", "args": {"order": 7}}},
                    ],
                },
                {"role": "user", "parts": [{"function_response": {"name": "find", "response": "shipped"}}]},
            ],
            "config": {
                "system_instruction": {"parts": [{"text": PROMPT}]},
                "tools": [
                    {
                        "function_declarations": [
                            FIND
                            | {"parameters": {"type": "OBJECT", "properties": {"order": {"type": "INTEGER"}}}}
                        ]
                    }
                ],
                "response_mime_type": "application/json",
                "response_json_schema": ANSWER,
            },
        },
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}]},
    ),
    "langchain": (
        CHAT
        | {
            "messages": [
                {"type": "system", "content": PROMPT},
                {"type": "human", "data": {"content": QUESTION, "additional_kwargs": {}}},
                {
                    "lc": 1,
                    "id": ["langchain", "AIMessage"],
                    "kwargs": {"content": "", "tool_calls": [], "additional_kwargs": {"tool_calls": [CALL]}},
                },
                {"type": "tool", "content": "shipped", "additional_kwargs": {"tool_call_id": "call_1"}},
            ]
        },
        {"generations": [[{"text": "A"}]]},
    ),
    "vercel": (
        CHAT
        | {
            "system": PROMPT,
            "messages": [
                FOUND[1],
                assistant(
                    [{"type": "tool-call", "toolCallId": "call_1", "toolName": "find", "args": {"order": 7}}]
                ),
                {
                    "role": "tool",
                    "content": [
                        {
                            "type": "tool-result",
                            "toolCallId": "call_1",
                            "toolName": "find",
                            "output": {"type": "text", "value": "shipped"},
                        }
                    ],
                },
            ],
        },
        {"text": "A", "toolCalls": []},
    ),
    "toolCall": (
        CHAT
        | {
            "messages": [
                *FOUND[:2],
                assistant([{"type": "toolCall", "id": "call_1", "name": "find", "arguments": {"order": 7}}]),
                {
                    "role": "toolResult",
                    "toolCallId": "call_1",
                    "content": [{"type": "text", "text": "shipped"}],
                },
            ]
        },
        assistant("A"),
    ),
    "functions": (
        {
            "messages": [
                *FOUND[:2],
                {"role": "assistant", "function_call": CALL["function"]},
                {"role": "function", "name": "find", "content": "shipped"},
            ],
            "functions": [TOOLS[0]["function"]],
            "response_format": FORMAT,
        },
        {"choices": [{"message": assistant("A")}]},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_the_same_request_in_each_log(shape):
    for logger in [*LOGGERS, as_columns]:
        [turn], _ = read(logger(*SHAPES[shape]))
        assert turn.exchange == (FOUND, assistant("A"), TOOLS, {"response_format": FORMAT}), logger.__name__


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0, "stop": ["."], "stream": True, "user": "u"}, {"temperature": 0, "stop": ["."]}),
        (
            {"max_output_tokens": 9, "reasoning": {"effort": "low"}},
            {"max_tokens": 9, "reasoning_effort": "low"},
        ),
        (
            {"temperature": "０,５", "top_k": "4E+01", "max_tokens": "Infinity"},
            {"temperature": 0.5, "top_k": 40},
        ),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["find"]}}},
            {"tool_choice": {"type": "function", "function": {"name": "find"}}},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"previous_response_id": None, "audio": {}, "text": {"format": {"type": "text"}}}, {}),
    ],
)
def test_settings_are_replayed_under_their_chat_names(fields, options):
    [turn], _ = read(as_row({"messages": [user("Q")], "tools": TOOLS} | fields, "A"))
    assert turn.exchange.options == options


def test_instructions_go_before_other_system_messages_and_never_twice():
    other = {"role": "developer", "content": "Be brief."}
    for messages in ([other, user("Q")], [SYSTEM, other, user("Q")]):
        [turn], _ = read(as_row({"instructions": PROMPT, "input": messages}, "A"))
        assert turn.exchange.messages == [SYSTEM, other, user("Q")]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_image", "image_url": "data:image/png;base64,AA+/"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA+/"}},
        {"inlineData": {"mimeType": "image/png", "data": "AA-_"}},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AA+/"},
        {"type": "file", "mediaType": "image/png", "data": "AA+/"},
    ],
)
def test_an_image_in_the_log_is_replayed(part):
    [turn], _ = read([chat([part], rating=1)])
    assert turn.exchange.messages == [
        user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA+/"}}])
    ]


@pytest.mark.parametrize(
    ("fields", "reason", "part"),
    [
        ({"previous_response_id": "resp_1"}, "the field previous_response_id", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "the field prompt", "prompt"),
        ({"config": {"cached_content": "c/1"}}, "the field cached_content", "cached_content"),
        ({"documents": [{"text": "Policy."}]}, "the field documents", "documents"),
        ({"web_search_options": {}}, "the field web_search_options", "web_search_options"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "own tool web_search", "web_search"),
        ({"tools": [FIND | {"input_examples": [{"order": 7}]}]}, "the field inputexamples", "inputexamples"),
        ({"tools": [{"googleSearch": {}}]}, "own tool googlesearch", "googlesearch"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "kind of tool_choice", "tool_choice"),
        ({"response_format": "<class 'Answer'>"}, "response schema was not logged", "response_format"),
        ({"messages": [user("Q") | {"images": ["a.png"]}]}, "unknown field images", "images"),
        ({"messages": [user("Q") | {"additional_kwargs": {"docs": [1]}}]}, "unknown field docs", "docs"),
        ({"messages": [user([{"type": "input_audio"}])]}, "part of type input_audio", None),
        ({"messages": [user([{"type": "document", "text": "x"}])]}, "part of type document", None),
        ({"messages": [user([{"executableCode": {"code": "1"}}])]}, "part of type executablecode", None),
        ({"messages": [user([{"type": "input_image", "file_id": "f"}])]}, "image that the log lacks", None),
        (
            {"messages": [{"type": "item_reference", "id": "i"}, user("Q")]},
            "item of type item_reference",
            None,
        ),
        ({"messages": [user("Q"), FOUND[3]]}, "result whose call was not logged", None),
        (
            {"messages": [*FOUND[:3], FOUND[3] | {"content": [{"type": "image"}]}]},
            "result with an image",
            None,
        ),
        ({"messages": [user([{"text": "Q", "file_id": "f"}])]}, "part of type fileid", None),
        ({"system": "One.", "instructions": "Two."}, "two different fields for its system", None),
        ({"messages": [{"role": "user"}]}, "no message content", None),
    ],
)
def test_what_is_not_understood_stops_the_replay_and_is_named(fields, reason, part):
    for logger in LOGGERS:
        rows = [*logger({"messages": [user("Q")]} | fields, assistant("A")), chat("Other", "B", rating=1)]
        [turn], account = read(rows)
        [skip] = account.skips()
        assert (turn.exchange.reply, account.opinions.total()) == (assistant("B"), 1)
        assert all(text in skip for text in ("1 × ", reason, "log.jsonl, line 1"))
        assert (f"replay_without: [{part}]" in skip) == bool(part)
        assert len(read(rows, replay_without=[part or "parts"])[0]) == 1 + bool(part)


SAID = {"openinference.span.kind": "LLM", "output.value": "A"}
SAID |= {"llm.input_messages": [{"message": SYSTEM}, {"message": user("Q")}]}
GENAI = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps([assistant("A")])}


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (as_langsmith({"question": "Q", "context": "C"}, assistant("A")), "in no known shape"),
        (as_row({"input": "Q"}, OUTPUT | {"previous_response_id": "r"}), "the field previous_response_id"),
        (as_row({"input": "Q"}, {"role": "assistant", "tool_calls": [CALL]}), "tools were not logged"),
        (as_row({"input": "Q", "sk-" + "a1" * 12: 1}, "A"), "the field …"),
        ([{"question": "Q", "context": "C", "answer": "A", "rating": 1}], "the field context"),
        ([{"prompt": "Translate.", "input": "Q", "output": "A", "rating": 1}], "the field input"),
        ([chat(rating=1, temperature="n/a")], "temperature is no number"),
        (span(SAID | {"input.value": '{"input": "Q", "previous_response_id": "r"}'}), "previous_response_id"),
        ([chat(rating=1, images=["a.png"])], "the field images"),
        ([chat(rating=1, previous_response_id="r")], "the field previousresponseid"),
        (span(GENAI | {"gen_ai.input.messages": json.dumps(FOUND)[:90]}), "cut short"),
        (
            span(GENAI | {"gen_ai.input.messages": json.dumps(FOUND)}, droppedAttributesCount=3),
            "lost attributes",
        ),
    ],
)
def test_a_request_that_the_log_holds_only_in_part_is_not_replayed(rows, reason):
    with pytest.raises(ConfigError, match=f"(?s)none of its rated turns can be replayed.*1 × [^\n]*{reason}"):
        read(rows)


@pytest.mark.parametrize("text", ['{"error": "none", "output": "x"}', "[1, 2]", '{"message": "Hi"}', "42"])
def test_a_prompt_or_a_reply_that_is_json_stays_as_it_was_written(text):
    [turn], _ = read([{"prompt": text, "response": text, "rating": 1}])
    assert turn.exchange[:2] == ([user(text)], assistant(text))


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: {"gen_ai.event.content": json.dumps(body)}])
def test_a_span_with_an_event_for_each_message(wrap):
    bodies = {
        "system.message": {"content": PROMPT},
        "developer.message": {"content": "Be brief."},
        "user.message": {"content": QUESTION},
        "assistant.message": {"tool_calls": [CALL]},
        "tool.message": {"content": "shipped", "id": "call_1"},
        "choice": {"index": 0, "message": {"content": "A"}},
    }
    events = [{"name": f"gen_ai.{name}", "attributes": wrap(body)} for name, body in bodies.items()]
    [turn], _ = read(span({"gen_ai.system": "openai"}, events=events))
    brief = {"role": "developer", "content": "Be brief."}
    assert turn.exchange[:2] == ([SYSTEM, brief, *FOUND[1:]], assistant("A"))


def test_vercels_generate_object_has_its_schema_on_the_span_above():
    outer = {
        "ai.operationId": "ai.generateObject",
        "ai.prompt": '{"prompt": "Q"}',
        "ai.schema": json.dumps(ANSWER),
    }
    inner = {"ai.operationId": "ai.generateObject.doGenerate", "ai.response.object": '{"text": "A"}'}
    inner |= {"ai.prompt.messages": json.dumps([user("Q")]), "ai.settings.output": "object"}
    [turn], _ = read([*span(outer), {"span_id": "inner", "parent_id": "s", "attributes": inner}])
    assert turn.exchange == ([user("Q")], assistant('{"text": "A"}'), None, {"response_format": FORMAT})


def test_a_system_prompt_that_only_the_attributes_hold_is_replayed():
    [turn], _ = read(span(SAID | {"input.value": json.dumps({"messages": [user("Q")]})}))
    assert turn.exchange.messages == [SYSTEM, user("Q")]


@pytest.mark.parametrize("data", [{"text": "x", "n": 2}, [{"text": "x", "score": 1}], [{"a": 1}, 2], []])
def test_a_tools_own_data_is_replayed_whole(data):
    block = user([{"type": "tool_call_response", "id": "call_1", "response": data}])
    for result in (FOUND[3] | {"content": data}, block):
        [turn], _ = read([{"messages": [*FOUND[:3], result, assistant("A")], "rating": 1}])
        assert json.loads(turn.exchange.messages[-1]["content"]) == data
