"""Logs that the real SDKs wrote (see recorded/). A replay is the request that the SDK sent, or none."""

import json
from pathlib import Path

import pytest

import clawloop
from clawloop.core.errors import ConfigError
from clawloop.core.messages import json_or, text_of
from clawloop.traces.logs import Logs, read_logs
from clawloop.wire.messages.format import Messages
from clawloop.wire.responses.format import Responses
from tests.traces.recorded.scenario import TURNS
from tests.traces.rows import RECORDED, recorded

NAMES = sorted(path.name.partition(".")[0] for path in (RECORDED / "logs").iterdir())
WITHOUT_CONTENT = {"chat-no_content": "CAPTURE_MESSAGE_CONTENT=SPAN_ONLY", "agents-own": "holds only its id"}

NO_TOOLS = ["chat-legacy", "strands-legacy", "agents_chat-openinference", "agents_chat-langsmith"]
"""The loggers that leave out the tools, which two of the three rated requests have."""
NO_SCHEMA = [
    *("chat-spans", "chat-events", "chat-legacy", "responses-spans", "responses-langfuse"),
    *("agents_chat-own", "agents_chat-openinference", "agents_chat-langsmith", "vercel-6", "vercel-7"),
    *(
        "langchain-langfuse",
        "langchain_claude-langfuse",
        "adk-spans",
        "adk-events",
        "adk-legacy",
        "adk-langsmith",
    ),
]
"""The loggers that leave out the response schema, which the third has."""
UNSEEN = {
    **{name: {"temperature"} for name in ("adk-spans", "adk-events", "adk-langsmith", "strands-spans")},
    "vercel-4": {"response_format"},  # JSON mode; the schema is in its prompt
}
"""What a logger leaves out with no sign of it."""
UNASKED = ["strands-spans", "strands-legacy"]
"""These got their reply in JSON with no schema sent, which cannot be told from one that was not logged."""


def from_gemini(body):
    def message(content):
        match content["parts"]:
            case [{"functionCall": call}]:
                function = {"name": call["name"], "arguments": json.dumps(call["args"])}
                return {"role": "assistant", "tool_calls": [{"id": "", "function": function}]}
            case [{"functionResponse": result}]:
                return {"role": "tool", "tool_call_id": "", "content": json.dumps(result["response"])}
        return {"role": content["role"].replace("model", "assistant"), "content": content["parts"]}

    config = body["generationConfig"]
    chat = {"messages": [*map(message, [body["systemInstruction"] | {"role": "system"}, *body["contents"]])]}
    for [function] in (tool["functionDeclarations"] for tool in body.get("tools", ())):
        function["parameters"] = function.pop("parameters_json_schema")
        chat["tools"] = [{"type": "function", "function": function}]
    if (
        schema := json.dumps(config.get("responseSchema"))
        .replace("OBJECT", "object")
        .replace("STRING", "string")
    ):
        form = {"type": "json_schema", "json_schema": {"name": "response", "schema": json.loads(schema)}}
        chat["response_format"] = form if "responseSchema" in config else None
    return chat | {"temperature": config["temperature"]}


def comparable(chat, name):
    """Return a chat request without what no model reads: ids, spacing in JSON, and defaults."""
    ids = {}

    def message(each):
        calls = [
            (
                ids.setdefault(call["id"], len(ids)),
                call["function"]["name"],
                json.loads(call["function"]["arguments"]),
            )
            for call in each.get("tool_calls", ())
        ]
        return each["role"], json_or(text_of(each), text_of(each)), calls, ids.get(each.get("tool_call_id"))

    unread = {"model", "stream", *UNSEEN.get(name, ())}
    kept = {key: value for key, value in chat.items() if value and value != "auto" and key not in unread}
    if (
        "claude" in name and "response_format" in kept
    ):  # the integration tightens the schema, and drops its name
        kept["response_format"] = kept["response_format"]["json_schema"]["schema"]["properties"]
    return kept | {"messages": [*map(message, chat["messages"])]}


def sent_by(name):
    """Return the requests whose replies were rated, by the wire formats' own translation."""
    parsers = {
        "responses": Responses().parse_request,
        "messages": Messages().parse_request,
        "gemini": from_gemini,
    }
    return [
        comparable(parsers.get(row["api"], dict)(row["body"]), name) for row in recorded(name, "sent")[1:]
    ]


def check(path, name):
    lacks_schema = name in NO_SCHEMA or name in UNASKED
    is_whole = [name not in NO_TOOLS] * 2 + [not lacks_schema]
    wanted = [
        (sent, turn[2]) for sent, turn, kept in zip(sent_by(name), TURNS, is_whole, strict=True) if kept
    ]
    try:
        turns, account = read_logs(Logs(path), None)
        skips = "\n".join(account.skips())
    except ConfigError as error:
        turns, skips = [], str(error)
    replayed = [
        (comparable({"messages": messages, "tools": tools} | options, name), feedback[:2])
        for _, (messages, _, tools, options), feedback in turns
    ]
    assert sorted(replayed, key=lambda pair: str(pair[0]["messages"])) == sorted(
        wanted, key=lambda pair: str(pair[0]["messages"])
    ), skips
    assert ("2 × a request whose tools were not logged" in skips) == (name in NO_TOOLS)
    assert ("replay_without: [response_format]" in skips) == lacks_schema
    assert "1 × a turn with no rating" in skips
    assert len({turn.conversation for turn in turns}) == is_whole[0] + is_whole[2]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_CONTENT])
def test_a_replay_is_the_request_that_the_sdk_sent_whatever_the_order_of_the_log(name):
    check(RECORDED / "logs" / f"{name}.jsonl.gz", name)
    Path("reversed.jsonl").write_text("\n".join(map(json.dumps, recorded(name)[::-1])))
    check(Path("reversed.jsonl"), name)


@pytest.mark.parametrize("folder", sorted((RECORDED / "phoenix").iterdir()), ids=lambda folder: folder.name)
def test_phoenixs_csv_export_reads_as_the_spans_that_it_was_sent(folder):
    check(folder, folder.name)


@pytest.mark.parametrize(("name", "remedy"), WITHOUT_CONTENT.items())
def test_spans_without_content_say_how_to_record_it(name, remedy):
    with pytest.raises(ConfigError, match=f"no message content.*{remedy}"):
        read_logs(Logs(RECORDED / "logs" / f"{name}.jsonl.gz"), None)


def test_a_replay_may_be_allowed_to_lack_what_was_not_logged():
    logs = Logs(RECORDED / "logs" / "chat-legacy.jsonl.gz", replay_without=["tools", "response_format"])
    turns, account = read_logs(logs, None)
    assert sorted(len(turn.exchange.messages) for turn in turns) == [2, 4, 6]
    replayed = [comparable({"messages": turn.exchange.messages}, "")["messages"] for turn in turns]
    assert all(sent["messages"] in replayed for sent in sent_by("chat-legacy"))
    assert "none logged for 2 tasks with earlier tool calls" in str(account)


def test_the_model_is_sent_the_request_that_the_sdk_sent(model_server):
    server, name = model_server(lambda body: '{"score": 1}'), "agents-openinference"
    text = "".join(json.dumps(row) + "\n" for row in recorded(name))
    Path("log.jsonl").write_text(text)
    clients = {role: server.client(role) for role in ("task", "judge")}
    settings = {"env_config": {"path": "log.jsonl"}, "llm_clients": clients}
    clawloop.evaluate(clawloop.TrainConfig(env_type="traces", **settings), split="all")
    replayed = [comparable(body, name) for body in server.bodies if body["model"] == "task"]
    assert sorted(replayed, key=lambda body: str(body["messages"])) == sorted(
        sent_by(name), key=lambda body: str(body["messages"])
    )
