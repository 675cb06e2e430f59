"""What every application is asked, and the loopback server that is its model and its collector."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SYSTEM = {"role": "system", "content": "You help a shop's customers."}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds it.", "parameters": SCHEMA}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": '{"order": 7}'}}
ANSWER = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
TEMPERATURE = 0.25

TURNS = [
    ("a", "Where is order 7?", (1, "")),
    ("a", "Can I return it?", (0, "Returns are free for 30 days.")),
    ("b", "Hello", (1, "")),
]
"""Each turn's session, question and rating. In session a the agent has a tool, and in b a response schema."""
REPLIES = {"Hello": '{"text": "Hi."}', "Can I return it?": "No.", "shipped": "It has shipped."}
"""The reply to the first of these that a request holds. Any other gets `CALL`."""

sent = []
"""The path and body of each request to the model."""
received = []
"""The path and body of each other request."""


def chat_completions(body, text, id):
    message = {"role": "assistant", "content": text} | ({} if text else {"tool_calls": [CALL]})
    choice = {"index": 0, "message": message, "finish_reason": "stop" if text else "tool_calls"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {
        "id": id,
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def responses(body, text, id):
    """Like OpenAI's, the response repeats the request's settings, and the defaults of those left unset."""
    part = {"type": "output_text", "text": text, "annotations": []}
    said = {"type": "message", "role": "assistant", "content": [part]}
    item = said if text else {"type": "function_call", "call_id": CALL["id"], **CALL["function"]}
    defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "top_p": 1.0}
    defaults |= {"temperature": 1.0, "text": {"format": {"type": "text"}}, "truncation": "disabled"}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    settings = defaults | {name: value for name, value in body.items() if name not in ("input", "include")}
    made = {"id": id, "object": "response", "created_at": 1, "status": "completed", "usage": usage}
    return settings | made | {"output": [item | {"id": f"item_{id}", "status": "completed"}]}


def messages(body, text, id):
    call = {"type": "tool_use", "id": CALL["id"], "name": "find", "input": {"order": 7}}
    reply = {"id": id, "type": "message", "role": "assistant", "model": "m"}
    reply |= {
        "stop_reason": "end_turn" if text else "tool_use",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    return reply | {"content": [{"type": "text", "text": text} if text else call]}


def gemini(body, text, id):
    part = {"text": text} if text else {"functionCall": {"name": "find", "args": {"order": 7}}}
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return {"responseId": id, "candidates": [candidate], "usageMetadata": usage}


MODELS = {"/chat/completions": chat_completions, "/responses": responses, "/messages": messages}
MODELS[":generateContent"] = gemini


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, reply = self.read(), {"id": "1"}
        if model := next((model for end, model in MODELS.items() if self.path.endswith(end)), None):
            text = next((reply for cue, reply in REPLIES.items() if cue.encode() in body), None)
            sent.append({"api": model.__name__, "body": json.loads(body)})
            reply = model(json.loads(body), text, f"reply_{len(sent)}")
        else:
            received.append((self.path, body))
        data = b"" if "otel" in self.path else json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PATCH = do_POST

    def read(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        while "transfer-encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        return gzip.decompress(body) if self.headers.get("content-encoding") == "gzip" else body

    def log_message(self, *args):
        pass


def serve():
    """Start the server, and return its address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
