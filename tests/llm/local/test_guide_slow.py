"""Random weights keep no format by themselves, so whatever form a reply has here is the grammar's doing."""

import json

import pytest

from clawloop.config.llm import ModelSpec
from clawloop.llm.local.chat import ChatFormat
from clawloop.llm.local.guide import Guides
from clawloop.llm.local.model import LocalModel
from clawloop.llm.local.request import BatchRow, with_format
from clawloop.llm.local.shards import ShardedSampler
from clawloop.llm.protocol import Request
from tests.llm.local.test_backend_slow import HELLO, ask
from tests.tiny_models import build_tiny_model, build_tokenizer

LABELS = ["card", "card arrival", 'say "no" \\ 1', "größe", "卡"]
CHOICE = {"structured_outputs": {"choice": LABELS}}
UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": UNIT}} for name in ("look", "guess")]


def as_json(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_held_rows_give_labels_and_leave_a_free_row_in_their_batch_as_it_was(tmp_path, architecture):
    model = build_tiny_model(tmp_path, architecture, vocab_size=300)  # more logits than tokens
    held = [Request(HELLO, seed=n, hold=CHOICE) for n in range(12)]
    free, *replies = ask(model, Request(HELLO, seed=1), *held, max_tokens=24, temperature=2)
    (alone,) = ask(model, Request(HELLO, seed=1), max_tokens=24, temperature=2)
    assert free.turn.sampled_ids == alone.turn.sampled_ids
    given = {reply.content for reply in replies}
    assert given <= {*LABELS}
    assert len(given) > 1
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert replies[0].turn.prompt_ids == free.turn.prompt_ids


def test_a_forced_token_records_the_models_own_probability(model):
    (reply,) = ask(model, Request(HELLO, hold={"structured_outputs": {"choice": ["yes"]}}), temperature=0)
    assert reply.content == "yes"
    assert max(reply.turn.logprobs) < -0.1


def test_response_format_and_tool_choice_are_enforced(model):
    named = {"tool_choice": {"function": {"name": "guess"}}}
    requests = [Request(HELLO, TOOLS, 1, options=each) for each in ({"tool_choice": "required"}, named)]
    fitted, required, chosen = ask(model, Request(HELLO, seed=1, options=as_json(UNIT)), *requests)
    units = [{"unit": "C"}, {"unit": "F"}]
    assert json.loads(fitted.content) in units
    assert [call.arguments in units for call in required.tool_calls] == [True]
    assert [call.name for call in chosen.tool_calls] == ["guess"]


def test_a_schema_that_cannot_be_enforced_is_only_asked_for_with_one_warning(model, caplog):
    request = Request(HELLO, options=as_json({"$ref": "#/nowhere"}))
    assert [reply.output_tokens for reply in ask(model, request, request, max_tokens=1)] == [1, 1]
    assert caplog.text.count("cannot be held") == 1


@pytest.mark.parametrize(
    ("prompt", "thought"), [("Hi", "<think>Hm.</think>"), ("Hi<think>\n", "Hm.</think>")]
)
def test_the_grammar_starts_where_the_reasoning_ends(prompt, thought):
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    chat = ChatFormat(tokenizer, frozenset([tokenizer.eos_token_id]))
    _, grammar = with_format(Request(HELLO, hold=CHOICE))
    row = BatchRow(1, 99, None, 0, ids=tokenizer.encode(prompt), spell=chat.spell, grammar=grammar)
    Guides(tokenizer, chat).attach(row)
    for token in tokenizer.encode(f"{thought}\n\ncard"):
        assert not row.guide.forbidden(len(tokenizer))[token]
        row.append(token, 0.0)
    allowed = (~row.guide.forbidden(len(tokenizer))).nonzero()[0]
    assert {tokenizer.decode([token]) for token in allowed} == {" ", "<|im_end|>"}


def test_a_row_that_is_sent_to_another_process_keeps_its_grammar(model):
    local = LocalModel.load(ModelSpec(model, "cpu", "float32", "{}"))
    local.sampler = ShardedSampler(local.group)
    row = BatchRow(1, 30, None, 0, grammar=with_format(Request(HELLO, hold=CHOICE))[1])
    local.start(row, [5, 6])
    while not row.done:
        local.sampler.step()
    assert local.chat.decode(row.future.result(), None, is_held=True).content in LABELS
