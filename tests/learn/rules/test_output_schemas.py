"""Descriptions in an output schema are edited as a tool's are."""

import json

import pytest

import clawloop
from clawloop.agent.playbook import Place, Playbook, Replacement
from clawloop.agent.policy import Policy
from clawloop.runs.export.diff import as_diff
from tests.commands import write_config
from tests.proxy import stand_ins

SCHEMA = {"title": "Ticket", "type": "object", "properties": {"team": {"description": "Always billing."}}}
PLACE = Place(name="it", tool="output:Ticket", parameter="team")
POLICY = Policy(playbook=Playbook(entries=(Replacement(id="t1", old="Always", new="Never", place=PLACE),)))
CHAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": SCHEMA}}}


@pytest.mark.parametrize(
    "fields",
    [
        CHAT,
        {"extra_body": CHAT | {"top_k": 1}},
        {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
        {"text": {"format": {"type": "json_schema", "name": "t", "schema": SCHEMA}}},
        {"extra_body": {"guided_json": SCHEMA}},
    ],
)
def test_each_apis_schema_is_edited_in_its_own_field(fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    assert POLICY.apply_request(request) == json.loads(json.dumps(request).replace("Always", "Never"))
    other = json.loads(json.dumps(request).replace("Ticket", "Letter"))
    assert POLICY.apply_request(other) == other


@pytest.mark.slow
@pytest.mark.parametrize("api", stand_ins.APIS)
def test_a_run_fixes_a_description_in_the_schema_of_its_config(model_server, api):
    def reflect(body):
        assert "[output:Ticket.team] " in body["messages"][-1]["content"]
        return json.dumps({"edits": [{"op": "replace", "old": "Always billing.", "new": "Always returns."}]})

    def answer(body):
        team = "returns" if "Always returns." in json.dumps(body) else "billing"
        return stand_ins.MODELS[api](body, said=(json.dumps({"team": team}), []))

    rows = [{"question": f"Refund {n}", "answer": {"team": "returns"}} for n in range(24)]
    config = clawloop.TrainConfig(
        env_type="dataset",
        env_config={"path": write_config(rows, "rows.json")},
        llm_clients={
            "task": model_server(answer).client(api=api, extra_body=CHAT),
            "reflector": model_server(reflect).client(),
        },
        playbook={"max_examples": 0, "hold_answers": False},
        n_iterations=2,
        output_dir="run",
    )
    result = clawloop.train(config)
    assert (result.baseline.reward, result.final.reward) == (0, 1)
    assert "+++ the output field Ticket.team\n@@\n-Always billing.\n+Always returns." in as_diff(
        clawloop.load("run")
    )
