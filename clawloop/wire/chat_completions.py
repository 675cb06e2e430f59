"""OpenAI's chat completions: as clients speak it, and as upstream servers stream it."""

from collections import defaultdict
from dataclasses import dataclass, field

from clawloop.core.messages import Json, Message, text_of
from clawloop.wire.completions import calls_in
from clawloop.wire.events import event
from clawloop.wire.format import ApiError, WireFormat, encode, malformed
from clawloop.wire.signatures import add_state

DONE = b"[DONE]"

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")


class ChatCompletions(WireFormat):
    path = "/v1/chat/completions"
    api = "chat_completions"

    def parse_request(self, body: Json) -> Json:
        """Check the parts of a request that clawloop itself reads. The model's server judges the rest."""
        if not (body.get("messages") and _is_objects(body["messages"])):
            raise malformed('messages must be a list like [{"role": "user", "content": "Hi"}]')
        for position, message in enumerate(body["messages"]):
            if problem := problem_with(message):
                raise malformed(f"messages[{position}].{problem}")
        if not _is_objects(body.get("tools") or []):
            raise malformed("tools must be a list of objects")
        if not isinstance(body.get("stream"), bool | None):
            raise malformed("stream must be true or false")
        if not isinstance(body.get("stream_options"), dict | None):
            raise malformed("stream_options must be an object")
        self._wants_usage = (body.get("stream_options") or {}).get("include_usage")
        return body

    def render_reply(self, completion: Json) -> Json:
        return completion

    def render_error(self, error: ApiError) -> Json:
        return error.as_openai

    def stream_chunk(self, chunk: Json, original: bytes | None) -> bytes:
        is_usage = not chunk.get("choices") and chunk.get("usage")
        return b"" if is_usage and not self._wants_usage else event(original or chunk)

    def stream_end(self, error: ApiError | None) -> bytes:
        return event(error.as_openai if error else DONE)


def problem_with(message: Message) -> str | None:
    content, calls = message.get("content"), message.get("tool_calls") or []
    if not isinstance(message.get("role"), str):
        return "role must be a string, like user"
    is_parts = _is_objects(content) and all(isinstance(p.get("text"), str | None) for p in content or [])
    if not (isinstance(content, str | None) or is_parts):
        return "content must be a string, null or a list of parts"
    if not (_is_objects(calls) and _is_objects([call.get("function", {}) for call in calls])):
        return "tool_calls must be a list of calls"
    return None


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def fix_finish_reason(choice: Json, message: Message) -> bool:
    """Set the finish reason of a reply with tool calls, and return whether it changed.

    Some servers end such a reply with `stop`, and some agents then drop its calls.
    """
    if choice.get("finish_reason") not in (None, "stop") or not message.get("tool_calls"):
        return False
    if any(call.arguments is None for call in calls_in(message)):
        return False
    choice["finish_reason"] = "tool_calls"
    return True


@dataclass
class PartialCall:
    fields: Json = field(default_factory=dict)
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _PartialChoice:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: dict[int, PartialCall] = {}
        self._state: Json = {}
        self._renumbered: dict[int | None, int] = {}

    @property
    def calls(self) -> list[PartialCall]:
        """The tool calls so far, in the order in which they began."""
        return list(self._calls.values())

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": None}
        message |= {name: "".join(pieces) for name, pieces in self._texts.items()}
        message |= self._state
        if self._calls:
            message["tool_calls"] = [
                call.fields | {"function": {"name": call.name, "arguments": "".join(call.arguments)}}
                for _, call in sorted(self._calls.items())
            ]
        return message

    def add(self, choice: Json) -> bool:
        delta, changed = choice.get("delta") or {}, False
        for name in _TEXT_FIELDS:
            if piece := delta.get(name):
                parts = piece if isinstance(piece, list) else [piece]
                self._texts[name] += (text_of({"content": [part]}, markers=False) for part in parts)
        add_state(self._state, delta)
        for part in delta.get("tool_calls") or ():
            changed |= self._add_to_call(part)
        if choice.get("finish_reason"):
            changed |= fix_finish_reason(choice, self.message)
            self.finish_reason = str(choice["finish_reason"])
        return changed

    def _add_to_call(self, part: Json) -> bool:
        function, given = part.get("function") or {}, part.get("index")
        part["index"] = self._renumbered[given] = index = self._index_for(given, part.get("id"), function)
        call = self._calls.setdefault(index, PartialCall())
        call.fields = {k: v for k, v in part.items() if v and k not in ("index", "function")} | call.fields
        call.name = call.name or str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
        return index != given

    def _index_for(self, given: int | None, id: str | None, function: Json) -> int:
        """Return the index of the call that a chunk's part belongs to.

        Some servers leave the index out, and some give every call the same one.
        """
        if given is None and id:
            for index, call in self._calls.items():
                if call.fields.get("id") == id:
                    return index
        unused = max(self._calls, default=-1) + 1
        if (current := self._renumbered.get(given)) is None:
            return unused if given is None or given in self._calls else int(given)
        is_another = id != self._calls[current].fields.get("id") if id else given is None
        return unused if function.get("name") and is_another else current


class StreamAssembler:
    """Builds the whole reply from a stream's chunks."""

    def __init__(self) -> None:
        self.usage: Json | None = None
        self.choices: dict[int, _PartialChoice] = defaultdict(_PartialChoice)

    @property
    def finished(self) -> bool:
        return bool(self.choices) and all(choice.finish_reason for choice in self.choices.values())

    def add(self, chunk: Json) -> bool:
        """Add a chunk, correcting its tool call indexes and finish reason in place. True if it changed."""
        self.usage = chunk.get("usage") or self.usage
        changed = False
        for choice in chunk.get("choices") or ():
            changed |= self.choices[choice.get("index") or 0].add(choice)
        return changed

    def missing_ends(self) -> list[Json]:
        """Return the finish reasons that a finished stream never sent for its whole tool calls."""
        ends: list[Json] = [{"index": n, "delta": {}} for n, c in self.choices.items() if not c.finish_reason]
        return [end for end in ends if fix_finish_reason(end, self.choices[end["index"]].message)]
