import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop import Task
from clawloop.agent.form import AnswerForm
from clawloop.agent.policy import Policy
from clawloop.agent.schemas import fits, schema_of
from clawloop.grading.config import GraderConfig
from clawloop.learn.form.inference import answer_schema, quoted_fields

LABELS = AnswerForm(schema={"type": "string", "enum": ["card", "cash", "loan"]})
ASKED = {"messages": [{"role": "user", "content": "Hi"}]}


def inferred(answers, grader="fields", **options):
    replies = [answer if isinstance(answer, str) else json.dumps(answer) for answer in answers]
    tasks = [Task(str(n), "q", reply) for n, reply in enumerate(replies)]
    return answer_schema(GraderConfig(grader=grader, **options), tasks)


def test_a_hold_adds_one_field_and_a_label_is_read_back_bare():
    policy = Policy(form=LABELS)
    sent = policy.apply_request(ASKED)
    assert sent.keys() == {"messages", "response_format"}
    assert sent["messages"] == ASKED["messages"]
    assert [fits({"answer": label}, schema_of(sent)) for label in ("card", "cards")] == [True, False]
    replies = ['{"answer": "cash"}', "cash", '{"answer": "ca', '{"other": 1}']
    assert list(map(policy.read_reply, replies)) == ["cash", *replies[1:]]
    assert policy.version != Policy().version


def test_a_bare_hold_joins_the_callers_extra_body():
    policy = Policy(form=AnswerForm(schema=LABELS.schema, is_bare=True))
    sent = policy.apply_request(ASKED | {"extra_body": {"top_k": 1}})
    assert sent["extra_body"] == {"top_k": 1, "structured_outputs": {"choice": ["card", "cash", "loan"]}}


@pytest.mark.parametrize(
    "own",
    [
        {"tools": [{"type": "function", "function": {"name": "look"}}]},
        {"response_format": {"type": "json_object"}},
        {"extra_body": {"guided_choice": ["yes"]}},
    ],
)
def test_a_request_with_its_own_form_is_left_alone(own):
    assert Policy(form=LABELS).apply_request(ASKED | own) == ASKED | own


def test_a_short_list_is_the_labels_shown_or_else_all():
    form = AnswerForm(schema=LABELS.schema, is_bare=True, is_short_list=True)
    choices = (
        form.narrowed(shown, "").fields()["structured_outputs"]["choice"]
        for shown in (["loan", "card", "loan"], ["x"])
    )
    assert list(choices) == [["card", "loan"], ["card", "cash", "loan"]]


def test_a_short_list_of_fields_needs_those_that_all_examples_have_in_the_order_of_the_nearest():
    form = AnswerForm(schema=inferred([{"a": 1, "b": 2, "c": 3}, {}] * 2), is_short_list=True)
    schema = form.narrowed(['{"a": 1, "b": 2}', '{"b": 5, "new": 1}'], "").schema
    assert ([*schema["properties"]], schema["required"]) == (["b", "a"], ["b"])
    assert [form.narrowed(["{}"], "").allows(text) for text in ("{}", '{"a": 1}')] == [True, False]


def quoting():
    answers = [{"price": f"${n}", "to": f"Ann{n}" if n % 2 else None, "code": f"c{n}"} for n in range(100)]
    tasks = [Task(str(n), f"Pay Ann{n} ${n} now.", json.dumps(each)) for n, each in enumerate(answers)]
    schema = answer_schema(GraderConfig(grader="fields"), tasks)
    return AnswerForm(schema=schema, quotes=quoted_fields(schema, tasks))


def test_a_field_that_always_stands_in_the_input_is_held_to_its_passages():
    properties = quoting().narrowed([], "Pay Bo $7 now.").schema["properties"]
    assert properties["price"]["enum"] == ["Bo", "Bo $7", "$7"]  # no value had "Pay" or "now" at an edge
    assert [fits(value, properties["to"]) for value in ("Bo", None, "Ann1")] == [True, True, False]
    assert properties["code"] == {"type": "string"}


def test_a_passage_is_not_cut_where_values_run_on():
    quote = quoting().quotes["price"]
    assert ["5" in quote.passages(text) for text in ("$5", "just 5")] == [False, True]


@pytest.mark.parametrize("asked", ["", " ".join(f"w{n}" for n in range(600)), "x" * 20_000], ids=len)
def test_values_stay_free_where_a_request_has_no_passage_or_too_many(asked):
    form = quoting()
    assert form.narrowed([], asked).schema == form.schema


def test_optional_fields_are_null_on_an_api_and_absent_in_the_answer():
    rows = [{"day": f"{n} May", "size": "large"} for n in range(5)] + [{"size": "small"}, {}] * 5
    form = AnswerForm(schema=inferred(rows))
    strict = schema_of(form.fields())
    assert strict["required"] == ["day", "size"]
    assert [fits({"day": None, "size": size}, strict) for size in ("small", "huge")] == [True, False]
    assert form.read('{"day": "9 June", "size": null}') == '{"day": "9 June"}'


def test_keys_are_in_the_order_in_which_they_are_written():
    rows = [{"first": 1, "last": 1}] * 9 + [{"first": 1, "last": 1, "day": 1}, {"day": 1, "time": 1}] * 2
    order = list(inferred(rows)["properties"])
    assert order.index("first") < order.index("last") < order.index("day") < order.index("time")


@pytest.mark.parametrize(
    ("answers", "grader", "options", "schema"),
    [
        (["b", "a"], "label", {"labels": ["a", "b", "c"]}, {"type": "string", "enum": ["a", "b", "c"]}),
        (["C", "A"], "choice", {}, {"type": "string", "enum": ["A", "B", "C"]}),
        ([[1], []], "json", {}, {"type": "array", "items": {"type": "number"}}),
        ([{f"name {n}": n} for n in range(9)], "fields", {}, None),
        ([{"a": 1}, [1]], "json", {}, None),
        ([{}, {}], "fields", {}, None),
    ],
)
def test_the_schema_of_answers(answers, grader, options, schema):
    assert inferred(answers, grader, **options) == schema


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["x", "y"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(st.fixed_dictionaries({"a": VALUES}, optional={"b": VALUES}), min_size=1, max_size=4))
def test_every_train_answer_fits_its_schema(answers):
    schema = inferred(answers * 2)
    assert schema is None or all(AnswerForm(schema=schema).allows(json.dumps(each)) for each in answers)
