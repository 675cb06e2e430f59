"""The chat templates of real model families, which TRL ships, on a tiny tokenizer."""

import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest

from clawloop.core.episode import Turn
from clawloop.llm.local.chat import ChatFormat, PromptSettings
from tests.tiny_models import build_tokenizer

if not (TRL := find_spec("trl")):
    pytest.skip("needs the chat templates that come with trl", allow_module_level=True)

FAMILIES = [
    "deepseek_r1_distill",
    "gemma",
    "gemma3",
    "gemma4",
    "gptoss",
    "lfm2",
    "llama3_1",
    "llama3_2",
    "mistral_v3",
    "qwen3",
    "qwen3_5_think",
    "smollm3",
]
SPECIAL = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|channel>", "<channel|>"]
SPECIAL += ["<|tool_call>", "<tool_call|>", '<|"|>', "[THINK]", "[/THINK]"]
STOPS = ["<|im_end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|eot_id|>"]
SETTINGS = PromptSettings({}, 8)
SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]


def say(role, n, **more):
    return {"role": role, "content": f"text{n}", **more}


def calling(*numbers):
    function = [{"name": "look", "arguments": f'{{"at": "text{n}"}}'} for n in numbers]
    calls = [
        {"id": f"c0000000{n}", "type": "function", "function": f}
        for n, f in zip(numbers, function, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


HISTORIES = [
    [say("system", 0), say("assistant", 1), say("user", 2)],
    [say("user", 0), say("user", 1)],
    [
        say("system", 0),
        say("developer", 1),
        say("user", 2),
        say("assistant", 3),
        say("system", 4),
        say("user", 5),
    ],
    [
        say("user", 0),
        calling(1, 2),
        say("tool", 3, tool_call_id="c00000002"),
        say("tool", 4, tool_call_id="c00000001"),
    ],
    [say("system", 0)],
]


def chat_of(family):
    tokenizer = build_tokenizer(
        Path(TRL.origin).with_name("chat_templates").joinpath(f"{family}.jinja").read_text()
    )
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": SPECIAL + STOPS})
    return ChatFormat(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(STOPS))), tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_history_is_shown_whole_and_without_todays_date(family):
    chat, tokenizer = chat_of(family)
    for history in HISTORIES:
        for tools in (None, TOOLS):
            prompt = tokenizer.decode(chat.encode(history, tools, SETTINGS).ids)
            assert sorted(re.findall(r"text\d", prompt)) == sorted(re.findall(r"text\d", str(history)))
            assert ("Looks." in prompt) == bool(tools)
            assert str(date.today().year) not in prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_a_known_reply_reads_back_as_itself(family):
    chat, _ = chat_of(family)
    for message, content, calls in [(say("assistant", 1), "text1", []), (calling(1), "", [{"at": "text1"}])]:
        turn = chat.as_turn([say("user", 0), message], TOOLS, SETTINGS)
        assert turn.prompt_ids == chat.encode([say("user", 0)], TOOLS, SETTINGS).ids
        reply = chat.decode(turn, TOOLS)
        assert (reply.content.strip(), [call.arguments for call in reply.tool_calls]) == (content, calls)
        assert reply.finish_reason != "length"


def test_smollm3_sees_its_past_calls_as_it_was_told_to_write_them():
    chat, tokenizer = chat_of("smollm3")
    prompt = tokenizer.decode(chat.encode(HISTORIES[3], TOOLS, SETTINGS).ids)
    assert '<tool_call>\n{"name": "look", "arguments": {"at": "text2"}}\n</tool_call><|im_end|>' in prompt


DRAFT = '{"name": "look", "arguments": {"at": "a draft"}}'
ANALYSIS = f"<|channel|>analysis<|message|>{DRAFT}"
CALL = (
    f"{ANALYSIS}<|end|><|start|>assistant<|channel|>commentary to=functions.look <|constrain|>json<|message|>"
)


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("qwen3_5_think", f"Maybe {DRAFT}", "", []),
        ("qwen3_5_think", f"{DRAFT}</think>\n\n4<|im_end|>", "4", []),
        ("mistral_v3", f"[THINK]{DRAFT}[/THINK]4<|im_end|>", "4", []),
        ("gptoss", ANALYSIS, "", []),
        ("gptoss", f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>", "4", []),
        ("gptoss", CALL + '{"at": "Oslo"}<|call|>', "", [{"at": "Oslo"}]),
        ("gptoss", CALL + '{"at": "Os', "", []),
        ("gemma4", f"<|channel>thought\n{DRAFT}", "", []),
        ("gemma4", f"<|channel>thought\n{DRAFT}<channel|>4<turn|>", "4", []),
        (
            "gemma4",
            'So:<|tool_call>call:look{at:<|"|>a,b:"c"<|"|>,by:[{n:-1,on:true}]}<tool_call|><|tool_response>',
            "So:",
            [{"at": 'a,b:"c"', "by": [{"n": -1, "on": True}]}],
        ),
    ],
)
def test_reasoning_is_neither_the_answer_nor_a_call(family, text, content, calls):
    chat, tokenizer = chat_of(family)
    prompt = chat.encode([say("user", 0)], TOOLS, SETTINGS).ids
    reply = chat.decode(Turn(prompt, tokenizer.encode(text), []), TOOLS)
    assert (reply.content, [call.arguments for call in reply.tool_calls]) == (content, calls)
