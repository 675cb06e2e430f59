import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawloop.agent.agent import with_policy
from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.playbook import Example, Playbook
from clawloop.agent.policy import Policy
from clawloop.agent.schemas import fitted
from clawloop.llm.protocol import Request

QUESTION = {"role": "user", "content": "Which team?"}
TEAM = {"enum": ["billing", "sales"]}


def chat(answer):
    return [QUESTION, {"role": "assistant", "content": answer}]


def object_of(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def policy_of(answer):
    nearest = NearestExamples(k=1, examples=(KnownAnswer(task_id="n", cluster=0, messages=chat(answer)),))
    return Policy(
        playbook=Playbook(entries=(Example(id="e", task_id="t", messages=chat(answer)),)), nearest=nearest
    )


@pytest.mark.parametrize(
    ("answer", "schema", "shown"),
    [
        ("billing", object_of(team=TEAM), '{"team": "billing"}'),
        ("billing", object_of(team={"$ref": "#/$defs/T"}) | {"$defs": {"T": TEAM}}, '{"team": "billing"}'),
        ("returns", object_of(team=TEAM), None),
        ("billing", object_of(why={"type": "string"}, team=TEAM), None),
        ("42", object_of(total={"type": "integer"}), '{"total": 42}'),
        ("02100", object_of(code={"type": "string"}), '{"code": "02100"}'),
        ('["a"]', object_of(tags={"type": "array", "items": {"type": "string"}}), '{"tags": ["a"]}'),
        ('```json\n{"team":"sales"}\n```', object_of(team=TEAM), '{"team":"sales"}'),
        ('{"label": "sales"}', object_of(team={"type": "string"}), None),
        ('{"team": "sales", "n": 1}', object_of(team=TEAM), None),
        ('{"team": "sales"}', object_of(team=TEAM) | {"not": {}}, None),
        ("billing", {"type": "string"} | TEAM, '"billing"'),
        ("billing", {"$ref": "#"}, None),
        ("billing", {"type": 7, "properties": 7}, None),
    ],
)
def test_examples_fit_the_response_schema_or_are_left_out(answer, schema, shown):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    sent = with_policy(Request([QUESTION], options={"response_format": format}), policy_of(answer))
    assert sent.messages == [*(chat(shown) * 2 if shown else []), QUESTION]
    assert sent.shared == (2 if shown else 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"output_config": {"format": {"type": "json_schema", "schema": object_of()}}},
        {"extra_body": {"response_format": {"type": "json_schema", "json_schema": {"schema": object_of()}}}},
        {"extra_body": {"structured_outputs": {"json": object_of()}}},
    ],
)
def test_a_schema_is_found_in_any_apis_field(fields):
    assert policy_of("billing").apply_request(fields | {"messages": [QUESTION]})["messages"] == [QUESTION]
    assert len(policy_of("{}").apply_request(fields | {"messages": [QUESTION]})["messages"]) == 5


NAMES = st.sampled_from("ab")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner),
    max_leaves=3,
)
PLAIN = st.sampled_from(
    [{"type": name} for name in ("object", "array", "string", "integer", "number", ["null", "boolean"])]
    + [
        {"enum": [1, "a"]},
        {"minimum": 1},
        {"maxLength": 1},
        {"minItems": 1},
        {"pattern": "b"},
        {"required": ["a"]},
    ]
)
SCHEMAS = st.recursive(
    PLAIN,
    lambda inner: st.one_of(
        st.fixed_dictionaries(
            {"properties": st.dictionaries(NAMES, inner), "additionalProperties": st.booleans()}
        ),
        st.fixed_dictionaries({"items": inner}),
        st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=2)
        ),
    ),
    max_leaves=3,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=400, deadline=None)
@given(VALUES, SCHEMAS)
def test_the_check_agrees_with_jsonschema(value, schema):
    is_valid = pytest.importorskip("jsonschema").Draft202012Validator(schema).is_valid
    shown = fitted(example := chat(json.dumps(value)), schema)
    assert (shown == example) == is_valid(value)
    assert not shown or is_valid(json.loads(shown[-1]["content"]))
