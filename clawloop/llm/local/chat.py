"""From chat messages to a prompt's token ids, and from sampled ids to a reply."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import permutations, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError, describe
from clawloop.core.messages import SYSTEM_ROLES, Message, Tool, split_thinking, storable, text_of
from clawloop.llm.local import tool_calls
from clawloop.llm.protocol import Reply
from clawloop.wire.roles import joined, without_system

if TYPE_CHECKING:
    from clawloop.llm.local.vision import Vision

IMAGE_MARK = "\ufffc"
"""The character on both sides of an image's number in a message's text."""
TEMPLATE_DATE = date(2025, 1, 1)
"""The date given to templates that ask for today's.

It is fixed so that a resumed run has the same prompts.
"""

_IMAGE = re.compile(rf"{IMAGE_MARK}(\d+){IMAGE_MARK}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "a_probe_of_the_template"
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


class Rendered(NamedTuple):
    text: str
    images: list[int]
    """The number of the image at each placeholder."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, placeholder: str | None = None) -> None:
        """Probe what the template supports. `placeholder` is what it writes for an image."""
        self._tokenizer, self._placeholder = tokenizer, placeholder
        user, system = ({"role": role, "content": _PROBE} for role in ("user", "system"))
        self._wants_parts = False
        self._wants_parts = bool(placeholder) and not self._shows([user])
        self._has_system = self._shows([system, _QUESTION])
        self._has_later_system = all(
            self._shows([first, _QUESTION, _ANSWER, later, _QUESTION])
            for first, later in permutations([system, system | {"content": "Be kind."}])
        )
        self._has_any_order = self._shows([_ANSWER, user, _QUESTION])
        schema = {"type": "object", "properties": {}}
        tool = {
            "type": "function",
            "function": {"name": _PROBE, "description": "A probe.", "parameters": schema},
        }
        other = tool | {"function": {"name": "first", "description": "A tool.", "parameters": schema}}
        self._has_tools = self._shows([_QUESTION], [tool])
        calls = [
            {"id": f"c0000000{n}", "type": "function", "function": {"name": name, "arguments": {}}}
            for n, name in enumerate(["first", _PROBE])
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls]
        self._has_many_calls = self._shows([_QUESTION, _ANSWER | {"tool_calls": calls}, *results])
        self._has_calls = self._shows([_QUESTION, _ANSWER | {"tool_calls": calls[1:]}, results[1]], [other])
        called: list[Message] = [_QUESTION, _ANSWER | {"tool_calls": calls[:1]}]
        self._has_results = self._shows([*called, results[0] | {"content": _PROBE}], [other])
        self._tags_calls = self._shows([_QUESTION], [other], "<tool_call>")

    def render(
        self, messages: list[Message], tools: list[Tool] | None, settings: dict[str, Any], *, ask: bool = True
    ) -> Rendered:
        """Render messages whose contents are strings.

        With `ask`, the text ends by opening the assistant's turn.
        """
        try:
            try:
                return self._apply(*self._fitted(messages, tools), settings, ask)
            except Exception:  # a template is a program, and may raise anything
                plainest = without_system(tool_calls.spell_out(messages, tools))
                return self._apply(alternating(plainest), None, settings, ask)
        except Exception as error:
            raise EpisodeError(
                f"the model's chat template refuses the messages: {describe(error)}"
            ) from error

    def _fitted(self, messages: list[Message], tools: list[Tool] | None) -> tuple[list[Message], Any]:
        if not self._has_tools:
            messages, tools = tool_calls.spell_out(messages, tools), None
        elif self._has_calls and self._has_results:
            messages = [tool_calls.with_parsed_arguments(message) for message in messages]
        else:  # like SmolLM3's, it offers tools, and expects past calls in the text as the model wrote them
            messages = [tool_calls.with_calls_in_text(m, tagged=self._tags_calls) for m in messages]
            messages = messages if self._has_results else tool_calls.spell_out(messages, None)
        if not (self._has_system and self._has_later_system):
            messages = without_system(messages, keep_first=self._has_system)
        if not self._has_any_order:
            messages = alternating(messages)
        return messages if self._has_many_calls else one_call_a_turn(messages), tools

    def _apply(
        self, messages: list[Message], tools: list[Tool] | None, settings: dict[str, Any], ask: bool
    ) -> Rendered:
        images: list[int] = []
        if self._placeholder:
            images = [int(number) for message in messages for number in _IMAGE.findall(message["content"])]
            messages = [message | {"content": self._parts(message["content"])} for message in messages]
        source = self._tokenizer.get_chat_template(settings.get("chat_template"), tools)
        dated = _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source)
        settings = settings | {"chat_template": dated}
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=ask, tokenize=False, **settings
        )
        if self._placeholder and text.count(self._placeholder) != len(images):
            raise ValueError("it does not show each image once")
        return Rendered(text, images)

    def _parts(self, content: str) -> str | list[dict[str, str]]:
        pieces = _IMAGE.split(content)
        if len(pieces) == 1:
            return [{"type": "text", "text": content}] if self._wants_parts else content
        return [
            {"type": "image"} if n % 2 else {"type": "text", "text": piece}
            for n, piece in enumerate(pieces)
            if piece
        ]

    def _shows(self, messages: list[Message], tools: list[Tool] | None = None, text: str = _PROBE) -> bool:
        try:
            return text in self._apply(messages, tools, {}, True).text
        except Exception:
            return False


_PROMPT_END_TOKENS = 24
_DROPPED = "(An earlier image.)"


class PromptSettings(NamedTuple):
    template: dict[str, Any]
    max_images: int


class Prompt(NamedTuple):
    ids: list[int]
    images: dict[int, str]
    """The URL of each image, by its negative token id."""


class ChatFormat:
    def __init__(self, tokenizer: Any, stop_ids: frozenset[int], vision: "Vision | None" = None) -> None:
        self.stop_ids = stop_ids
        self._tokenizer, self._vision = tokenizer, vision
        self._template = ChatTemplate(tokenizer, vision.placeholder if vision else None)
        special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._markers = MARKERS & set(special.values())
        self._hidden = {n for n, text in special.items() if text not in self._markers}

    def encode(self, messages: list[Message], tools: list[Tool] | None, settings: PromptSettings) -> Prompt:
        messages, urls = self._as_text(messages, settings.max_images)
        return self._tokenize(self._template.render(messages, tools, settings.template), urls)

    def as_turn(self, messages: list[Message], tools: list[Tool] | None, settings: PromptSettings) -> Turn:
        """Return the turn in which the model would have written the last message, an assistant's."""
        messages, urls = self._as_text(messages, settings.max_images)
        asked = self._template.render(messages[:-1], tools, settings.template)
        whole = self._template.render(messages, tools, settings.template, ask=False).text
        if whole.startswith(asked.text):
            ids = self._ids(whole.removeprefix(asked.text))
        else:  # the template writes a past turn in another way than it asks for a new one
            thought = "</think>\n\n" if asked.text.rstrip().endswith("<think>") else ""
            ids = self._ids(thought + tool_calls.with_calls_in_text(messages[-1])["content"])
        end = len(list(takewhile(lambda token: token not in self.stop_ids, ids)))
        reply = ids[: end + 1] if end < len(ids) else [*ids, self._tokenizer.eos_token_id]
        prompt = self._tokenize(asked, urls)
        return Turn(prompt.ids, reply, [], prompt.images)

    def decode(
        self, turn: Turn, tools: list[Tool] | None, stop_texts: Sequence[str] = (), *, is_held: bool = False
    ) -> Reply:
        stopped = turn.sampled_ids[-1] in self.stop_ids
        text = self.spell(turn.sampled_ids[:-1] if stopped else turn.sampled_ids)
        if found := [text.index(stop) for stop in stop_texts if stop in text]:
            text, stopped = text[: min(found)], True
        reasoning, content, calls = read_reply(
            text, self._end_of(turn.prompt_ids), tools, cut_off=not stopped
        )
        content = content.lstrip() if is_held else content  # a grammar lets a first token have its space
        for marker in self._markers:
            content = content.replace(marker, "")
        message: Message = {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        if tools:
            message["tool_calls"] = tool_calls.with_ids(calls, len(turn.prompt_ids))
        finish_reason = "stop" if stopped else "length"
        return Reply.from_message(message, finish_reason, len(turn.prompt_ids), len(turn.sampled_ids), turn)

    def thinks_until(self, prompt_ids: list[int]) -> str:
        """Return the text that ends the reasoning which a prompt has opened, or "" if it has opened none."""
        if (end := self._end_of(prompt_ids)).endswith(_OPENS_CHANNELS):
            return "<|channel|>final<|message|>"
        opened = end.rstrip().removesuffix("thought")
        return next((close for start, close in THINKING_MARKS.items() if opened.endswith(start)), "")

    def _end_of(self, prompt_ids: list[int]) -> str:
        return self._text([n for n in prompt_ids[-_PROMPT_END_TOKENS:] if n >= 0])

    def spell(self, ids: list[int]) -> str:
        """Return sampled tokens as text, with only those special tokens that its markup needs."""
        return self._text([token for token in ids if token not in self._hidden])

    def _text(self, ids: list[int]) -> str:
        # Llama 3 and SmolLM3 ask for the clean-up, which transformers refuses with a warning.
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(storable(text), add_special_tokens=False, verbose=False))

    def _tokenize(self, rendered: Rendered, urls: list[str]) -> Prompt:
        if not (self._vision and rendered.images):
            return Prompt(self._ids(rendered.text), {})
        shown = [urls[number] for number in rendered.images]
        return Prompt(*self._vision.tokenize(rendered.text, shown, self._ids))

    def _as_text(self, messages: list[Message], max_images: int) -> tuple[list[Message], list[str]]:
        """Return the messages with each image as its marked number in the text, and the images' URLs."""
        counts = [sum(part.get("type") != "text" for part in _parts(message)) for message in messages]
        latest = next(filter(None, reversed(counts)), 0)
        to_drop = sum(counts) - max(max_images, latest)
        plain, urls = [], list[str]()
        for message, count in zip(messages, counts, strict=True):
            text = "" if count else self._inert(text_of(message))
            for part in _parts(message) if count else ():
                if part.get("type") == "text":
                    text += "\n" * (text[-1:] not in IMAGE_MARK) + self._inert(str(part.get("text") or ""))
                else:
                    text += _DROPPED if len(urls) < to_drop else f"{IMAGE_MARK}{len(urls)}{IMAGE_MARK}"
                    urls.append(self._url_of(part))
            role = "system" if message.get("role") in SYSTEM_ROLES else message.get("role")
            plain.append(message | {"role": role, "content": text})
        return plain, urls

    def _inert(self, text: str) -> str:
        return self._vision.without_placeholders(text.replace(IMAGE_MARK, "")) if self._vision else text

    def _url_of(self, part: dict[str, Any]) -> str:
        match part:
            case {"image_url": {"url": str(url)} | str(url)} if self._vision:
                return url
        raise EpisodeError(
            f"this local model reads {'text and image_url parts' if self._vision else 'text'} only, and a "
            f"message has a part of type {part.get('type')}; name a model that reads it"
        )


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]


_OPENING = "(The conversation begins.)"


def alternating(messages: list[Message]) -> list[Message]:
    """Return the messages merged so that the user speaks first, and no role twice in a row."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool":
            merged[-1] = joined(merged[-1], message)
        else:
            merged.append(message)
    first = int(merged[0]["role"] == "system")
    if first == len(merged) or merged[first]["role"] != "user":
        merged.insert(first, {"role": "user", "content": _OPENING})
    return merged


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Return the messages with each tool call in a turn of its own, just before its result."""
    split: list[Message] = []
    unanswered: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [turn["tool_calls"][0].get("id") for turn in unanswered]
            answers = message.get("tool_call_id")
            split += [unanswered.pop(ids.index(answers) if answers in ids else 0), message]
            continue
        split += unanswered
        calls, unanswered = message.get("tool_calls") or [], []
        if len(calls) < 2:
            split.append(message)
        else:
            unanswered = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            unanswered[0] = message | {"tool_calls": calls[:1]}
    return split + unanswered


_THINKING_TAGS = {
    "[THINK]": "<think>",
    "[/THINK]": "</think>",
    "<|channel>thought": "<think>",
    "<channel|>": "</think>",
}
THINKING_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
"""The token that opens each kind of reasoning, and the one that closes it."""
_OPENS_CHANNELS = "<|start|>assistant"
_THINKING_TAG = re.compile("|".join(map(re.escape, _THINKING_TAGS)))
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")

MARKERS = frozenset(
    {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
    | {"<|tool_call>", "<tool_call|>", '<|"|>'}
    | {"<|channel|>", "<|message|>", "<|end|>"}
)
"""The special tokens that must stay in the text for `read_reply` to parse it."""


class Said(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, Any]]


def read_reply(text: str, prompt_end: str, tools: list[Tool] | None, *, cut_off: bool) -> Said:
    """Split a reply into reasoning, content and calls.

    `prompt_end` shows whether the template has already opened the reasoning.
    """
    if prompt_end.endswith(_OPENS_CHANNELS):
        return _read_channels(text, has_tools=bool(tools), cut_off=cut_off)
    opened = _with_think_tags(prompt_end).rstrip().endswith("<think>")
    reasoning, answer = split_thinking("<think>" * opened + _with_think_tags(text))
    content, calls = tool_calls.parse(answer, tools) if tools else (answer, [])
    return Said(reasoning, content, calls)


def _with_think_tags(text: str) -> str:
    return _THINKING_TAG.sub(lambda tag: _THINKING_TAGS[tag[0]], text)


def _read_channels(text: str, *, has_tools: bool, cut_off: bool) -> Said:
    """Parse a reply in channels.

    gpt-oss writes several messages, each with a header that names its channel and any recipient.
    """
    reasoning, content, calls = [], [], []
    messages = text.split("<|end|>")
    for n, message in enumerate(messages, 1):
        header, _, body = message.partition("<|message|>")
        if recipient := _RECIPIENT.search(header):
            if has_tools and not (cut_off and n == len(messages)):
                calls.append((recipient[1], body))
        elif "<|channel|>analysis" in header:
            reasoning.append(body)
        elif body:
            content.append(body)
    return Said("\n".join(reasoning), "\n".join(content), calls)
