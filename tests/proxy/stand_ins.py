"""One scripted model in each of the three APIs, written from their documentation and not with our formats.

Given tools, it thinks and asks for the weather in two cities. Given results, it reports them.
A test may pass what is `said` instead: a text, and calls that each have an id, a name and arguments.
"""

import json
from itertools import count

from aiohttp import web

from tests.serve.live import DONE, chunk, sse

APIS = ["chat_completions", "messages", "responses"]
THOUGHT, CITIES = "I should look it up.", ["Oslo", "Łódź"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
PIXEL = "iVBORw0KGgo="

_numbers = count()


def _decide(body, results, prefix):
    if results:
        return f"It is {' and '.join(map(_text, results))}.", []
    calls = [
        {"id": f"{prefix}_{n}", "name": "weather", "arguments": json.dumps({"city": city})}
        for n, city in enumerate(CITIES)
    ]
    return ("Looking.", calls) if body.get("tools") else ("Hello there.", [])


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _halves(text):
    return text[:4], text[4:]


def typed(*events):
    return sse(*(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events))


def chat_completions(body, said=None, **more):
    """`more` are further fields of the first call."""
    results = [m["content"] for m in body["messages"] if m["role"] == "tool"]
    text, calls = said or _decide(body, results, "call")
    calls = [
        {"id": c["id"], "type": "function", "function": {"name": c["name"], "arguments": c["arguments"]}}
        | ({} if n else more)
        for n, c in enumerate(calls)
    ]
    thought = {"reasoning_content": THOUGHT} if calls else {}
    if not body.get("stream"):
        return {"content": text, **thought} | ({"tool_calls": calls} if calls else {})
    deltas = [{"role": "assistant", **thought}, *({"content": half} for half in _halves(text))]
    for half in (0, 1):  # the calls interleave
        for n, call in enumerate(calls):
            piece = {"arguments": _halves(call["function"]["arguments"])[half]}
            part = {"function": piece} if half else call | {"function": call["function"] | piece}
            deltas.append({"tool_calls": [{"index": n, **part}]})
    usage = chunk() | {
        "choices": [],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    }
    return sse(*map(chunk, deltas), chunk(None, "tool_calls" if calls else "stop"), usage, DONE)


def messages(body, stop_reason=None, said=None, signature="signed"):
    sent = [block for m in body["messages"] if isinstance(m["content"], list) for block in m["content"]]
    text, calls = said or _decide(body, [b["content"] for b in sent if b["type"] == "tool_result"], "toolu")
    thinks = calls or signature != "signed"
    blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": signature}] if thinks else []
    blocks.append({"type": "text", "text": text})
    blocks += [
        {"type": "tool_use", "id": call["id"], "name": call["name"], "input": json.loads(call["arguments"])}
        for call in calls
    ]
    stop = {"stop_reason": stop_reason or ("tool_use" if calls else "end_turn"), "stop_sequence": None}
    reply = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant", "model": "m"}
    usage = {"input_tokens": 10, "output_tokens": 5}
    if not body.get("stream"):
        return web.json_response(reply | stop | {"content": blocks, "usage": usage})
    start = reply | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if (kind := block["type"]) == "tool_use":
            empty = block | {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": h} for h in _halves(json.dumps(block["input"]))
            ]
        else:
            empty = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            deltas = [{"type": f"{kind}_delta", kind: half} for half in _halves(block[kind])]
            deltas += [{"type": "signature_delta", "signature": signature}] * (kind == "thinking")
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return typed(
        *events,
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    )


def responses(body, said=None, before=(), **more):
    """`before` are items that come before the message, and `more` are its further fields."""
    given = body["input"] if isinstance(body["input"], list) else []
    text, calls = said or _decide(body, [item["output"] for item in given if "output" in item], "call")
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed"}
    calls = [
        {"type": "function_call"} | call | {"id": f"fc_{n}", "call_id": call["id"]}
        for n, call in enumerate(calls)
    ]
    output = [*before, message | {"content": [part], **more}, *calls]
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    usage |= {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    reply = {"id": f"resp_{next(_numbers)}", "object": "response", "created_at": 1, "model": "m"}
    reply |= {"status": "completed", "output": output, "usage": usage}
    if not body.get("stream"):
        return web.json_response(reply)
    started = reply | {"status": "in_progress", "output": [], "usage": None}
    events = [{"type": "response.created", "response": started}]
    for index, item in enumerate(output):
        place, blank = {"item_id": item["id"], "output_index": index}, {"content": [], "arguments": ""}
        pieces = [
            {"type": "response.function_call_arguments.delta", **place, "delta": half}
            for half in (_halves(item["arguments"]) if item["type"] == "function_call" else ())
        ]
        for part in item.get("content", ()):
            place["content_index"] = 0
            pieces.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
            pieces += [
                {"type": "response.output_text.delta", **place, "delta": half, "logprobs": []}
                for half in _halves(part["text"])
            ]
        empty = item | {name: value for name, value in blank.items() if name in item}
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty})
        events += [*pieces, {"type": "response.output_item.done", "output_index": index, "item": item}]
    events.append({"type": "response.completed", "response": reply})
    return typed(*(event | {"sequence_number": n} for n, event in enumerate(events)))


MODELS = {"chat_completions": chat_completions, "messages": messages, "responses": responses}
