"""Holding replies to the labels, and explaining the gain, in whole runs against a loopback server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from clawloop import TrainConfig, evaluate, load, train
from clawloop.agent.form import AnswerForm
from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.agent.schemas import schema_of
from clawloop.cli.output import summarise_run
from clawloop.core.errors import ConfigError
from clawloop.learn.examples.choosing import NEAR_TIES
from clawloop.learn.sources.splitting import stages
from clawloop.learn.sources.yardsticks import Pair, form_gain
from clawloop.runs.directory import RunDir
from clawloop.runs.export.formats import export_package, refuse_partial
from tests.commands import read_lines
from tests.learn.examples.desk import ticket
from tests.model_server import refusal
from tests.report.runs import Page
from tests.serve.live import LiveServer, config_for, user

QUEUES = {"refund": "billing", "parcel": "shipping", "password": "access", "warranty": "repairs"}
RULE = "A warranty goes to repairs."


def queue_of(body):
    return QUEUES[body["messages"][-1]["content"].split()[0]]


def inventive(body):
    """Knows each queue, but makes up a name for two of them unless it is held."""
    if body["model"] == "reflector":
        return json.dumps({"edits": []})
    if schema_of(body):
        return json.dumps({"answer": queue_of(body)})
    return queue_of(body) if queue_of(body) in ("billing", "access") else "logistics"


@pytest.fixture
def run_on(model_server):
    def run_on(respond, resume=False, **settings):
        rows = [{"question": f"{topic} {n}", "answer": QUEUES[topic]} for n in range(12) for topic in QUEUES]
        run_on.server = server = model_server(respond)
        config = {
            "env_type": "dataset",
            "env_config": {"rows": rows, "grader": "label", "stratify_by": "answer"},
            "llm_clients": {role: server.client(role, max_retries=0) for role in ("task", "reflector")},
            "playbook": {"nearest_examples": 0, "max_examples": 0},
            "n_iterations": 1,
            "episodes_per_iter": 4,
            "output_dir": "run",
        }
        return train(TrainConfig(**config | settings), resume=resume)

    return run_on


def held_calls(server):
    return sum("response_format" in body for body in server.bodies)


@pytest.mark.slow
def test_a_hold_is_chosen_on_val_and_ships_whole(run_on):
    result = run_on(inventive)
    assert (result.baseline.reward, result.final.reward, result.held_to) == (0.5, 1, "the 4 labels")
    assert {episode["messages"][-1]["content"] for episode in read_lines("run/episodes.jsonl")} == {
        *QUEUES.values(),
        "logistics",
    }
    assert (result.sources["held_answers"], result.sources_val_tasks) == (0.5, 0)
    assert (result.form.gain, result.form.baseline_unanswered, result.form.final_unanswered) == (0.5, 0.5, 0)
    assert (result.no_model.reward, result.no_model.commonest, result.no_model.n) == (1, 0.25, 12)
    for text in (
        "holding replies to the 4 labels alone",
        "+0.500 of the gain is only form",
        "you may need no LLM",
    ):
        assert text in summarise_run(result)
        assert text in Page("run/report.html")["sources"]

    sent = run_on.server.bodies[-1]
    asked = {"model": "task", "messages": sent["messages"]}
    assert load("run").apply_request(asked) == sent
    export_package(run := RunDir(Path("run")), run.policy(), Path("desk"))
    calls = f"desk.apply_request({asked}), desk.read_reply({inventive(sent)!r})"
    code = f"import desk, json; print(json.dumps([{calls}]))"
    printed = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == [sent, queue_of(sent)]
    with pytest.raises(ConfigError, match=r"--format python.*hold_answers=false"):
        refuse_partial(run.policy(), "prompt", run.path)

    assert [evaluate("run", overrides=each).reward for each in ([], ["playbook.hold_answers=false"])] == [
        1,
        0.5,
    ]
    assert (run_on(inventive, resume=True), run_on.server.bodies) == (result, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        refusal(400, "response_format of type json_schema is not supported with this model"),
        refusal(400, "Bad request"),
        refusal(404, "No endpoints found that can handle the requested parameters"),
        refusal(500, "Internal error"),
        "logistics",
    ],
    ids=["named", "unexplained", "404", "500", "ignored"],
)
def test_a_server_that_does_not_hold_replies_is_asked_once_and_the_run_goes_on(run_on, answer):
    result = run_on(lambda body: answer if schema_of(body) else inventive(body))
    assert (result.status, result.held_to, result.final.reward) == ("completed", None, 0.5)
    assert held_calls(run_on.server) == 1


@pytest.mark.slow
def test_a_held_agent_is_scored_free_on_a_server_that_refuses_the_field(run_on):
    run_on(inventive)
    run_on.server.respond = lambda body: (
        refusal(400, "no response_format") if schema_of(body) else inventive(body)
    )
    evaluation = evaluate("run")
    assert (evaluation.reward, evaluation.errors) == (0.5, 0)


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["billing", "The queue is {}."], ids=["wrong in form", "right in prose"])
def test_no_hold_is_tried_where_it_could_fix_nothing(run_on, reply):
    result = run_on(lambda body: inventive(body) if body["model"] != "task" else reply.format(queue_of(body)))
    assert (result.held_to, result.form, held_calls(run_on.server)) == (None, None, 0)
    assert ("no better than the commonest answer" in summarise_run(result)) == (reply == "billing")


def first_allowed(body):
    if schema := schema_of(body):
        return json.dumps({"answer": schema["properties"]["answer"]["enum"][0]})
    return "billing" if len(body["messages"]) > 1 and queue_of(body) == "billing" else "logistics"


@pytest.mark.slow
def test_a_short_list_is_kept_where_it_beats_all_labels_and_the_gain_is_split(run_on):
    result = run_on(first_allowed, playbook={"nearest_examples": 2}, n_iterations=0)
    assert (result.held_to, result.final.reward) == ("the labels of the nearest examples", 1)
    assert {name: gain for name, gain in result.sources.items() if gain} == {
        "examples": 0.25,
        "held_answers": 0.75,
    }
    assert "+0.250, holding replies to the labels of the nearest examples +0.750, on 12" in summarise_run(
        result
    )


@pytest.mark.slow
@pytest.mark.parametrize("does_a_hold_help_at_first", [True, False])
def test_a_model_that_is_worse_than_the_lookup_decides_only_its_near_ties(run_on, does_a_hold_help_at_first):
    def contrary(body):
        """Given a choice, it is right only on half of the tickets."""
        label, number = body["messages"][-1]["content"].split()
        if not does_a_hold_help_at_first and len(body["messages"]) > 6:  # four examples, which it misreads
            shown = [each["content"] for each in body["messages"] if each["role"] == "assistant"]
            answer = label if number in "01" else max(shown, key=lambda each: each != label)
            return json.dumps({"answer": answer}) if schema_of(body) else answer
        if not (schema := schema_of(body)):
            return label if number == "0" and len(body["messages"]) > 1 else "logistics"
        allowed = schema["properties"]["answer"]["enum"]
        return json.dumps({"answer": max(allowed, key=lambda each: (each == label) == (number in "01"))})

    rows = [{"question": f"{ticket(n // 4)} {n % 4}", "answer": ticket(n // 4)} for n in range(80)]
    settings = {"env_config": {"rows": rows, "grader": "label"}, "splits": {"val": 24, "test": 8}}
    result = run_on(contrary, playbook={"nearest_examples": "auto"}, n_iterations=0, **settings)
    assert (result.final.reward, result.held_to) == (1, "the labels of the nearest examples")
    assert load("run").nearest.layout == NEAR_TIES
    assert load("run").read_reply(None) is None


@pytest.mark.slow
def test_no_rule_is_tried_on_tasks_whose_short_list_has_one_label(run_on):
    result = run_on(first_allowed, playbook={"nearest_examples": 2}, n_iterations=3)
    assert (result.held_to, result.final.reward) == ("the labels of the nearest examples", 1)
    assert "practice" not in {each["purpose"] for each in read_lines("run/episodes.jsonl")}


@pytest.mark.slow
def test_fields_are_predicted_and_quoted_alike_in_the_run_and_its_export(run_on):
    def sloppy(body):
        """Copies the fields of the nearest example, and misspells their values unless it is held."""
        *shown, asked = (message["content"] for message in body["messages"])
        number = asked.split()[-1]
        if not (schema := schema_of(body)):
            return json.dumps(dict.fromkeys(json.loads(shown[-1]), f"{number}x")) if shown else "{}"
        near = json.loads(shown[-1])
        value = number if '"enum"' in json.dumps(schema) else "x"
        return json.dumps({name: value if name in near else None for name in schema["properties"]})

    words = {"at": "time", "for": "people"}
    numbers = map(
        str, range(10_000, 90_000, 1_987)
    )  # n-grams pair each row with its twin, of the other field
    rows = [{"question": f"A table {w} {n}", "answer": {words[w]: n}} for n in numbers for w in words]
    settings = {"env_config": {"rows": rows, "grader": "fields"}, "playbook": {"nearest_examples": 2}}
    result = run_on(sloppy, n_iterations=0, **settings)
    assert (result.final.reward, result.no_model.reward < 0.5) == (1, True)
    assert {*load("run").nearest.traits.traits} == {*load("run").form.quotes} == {"time", "people"}

    asked = {"messages": [user("A table for 12")]}
    export_package(run := RunDir(Path("run")), run.policy(), Path("desk"))
    code = f"import desk, json; print(json.dumps(desk.apply_request({asked})))"
    printed = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == load("run").apply_request(asked)
    assert "people" in json.loads(printed)["messages"][-2]["content"]


def with_rule(body):
    if body["model"] == "reflector":
        return json.dumps({"edits": [{"op": "add", "text": RULE}]})
    is_confused = queue_of(body) == "repairs" and RULE not in body["messages"][0]["content"]
    if is_confused:
        return json.dumps({"answer": "billing"}) if schema_of(body) else "billing"
    return "repairs" if queue_of(body) == "repairs" and not schema_of(body) else inventive(body)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [130, 600])
def test_rules_and_the_hold_share_a_gain_within_the_budget(run_on, cap):
    settings = {"budget": {"max_calls": cap}, "n_iterations": 2, "episodes_per_iter": 12}
    result = run_on(with_rule, **settings)
    assert len(run_on.server.bodies) == result.usage.calls <= cap
    assert result.final.reward >= 0.75
    if cap == 600:
        assert result.sources == {
            "examples": 0,
            "held_answers": 0.25,
            "edits": 0,
            "rules": 0.25,
            "weights": 0,
        }
    assert (run_on(with_rule, resume=True, **settings).sources, run_on.server.bodies) == (result.sources, [])


@pytest.mark.slow
def test_a_run_of_an_earlier_edition_resumes_without_a_hold(run_on, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("clawloop.runs.writer.EDITION", 0)
        run_on(inventive, n_iterations=0)
    assert (run_on(inventive, resume=True).held_to, held_calls(run_on.server)) == (None, 0)


@pytest.mark.slow
def test_an_inherited_hold_never_rules_out_a_new_label(run_on):
    run_on(inventive)
    rows = [{"question": f"refund again {n}", "answer": ("billing", "fraud")[n % 2]} for n in range(12)]
    playbook = {"start_from": "run", "nearest_examples": 0}
    run_on(inventive, env_config={"rows": rows}, playbook=playbook, output_dir="next", n_iterations=0)
    assert (bool(load("run").form), load("next").form) == (True, None)


def test_stages_add_one_source_at_a_time_to_what_the_baseline_had():
    old, new = (Playbook(entries=(Rule(id="r1", text=text),)) for text in ("Old.", "New."))
    form = AnswerForm(schema={"type": "object"})
    start, final = Policy(playbook=old), Policy(playbook=new, weights="w", form=form)
    assert stages(start, final) == {
        "held_answers": Policy(playbook=old, form=form),
        "rules": Policy(playbook=new, form=form),
        "weights": final,
    }
    assert stages(final, final) == {}


def test_only_an_unskilled_answer_counts_as_form():
    """Of 8 silent tasks, the final agent gets all right, but the commonest answer would get 2."""
    silent = [Pair(0, 1, False, True, commonest=n < 2) for n in range(8)]
    assert form_gain([*silent, *[Pair(0, 1, True, True, 0)] * 2]).gain == 0.2
    assert form_gain([*silent, Pair(0, 0, True, True, 0), Pair(1, 1, True, True, 0)]).gain == 0.4
    assert form_gain([Pair(0, 1, True, True, 0)]) is None


@pytest.mark.slow
@pytest.mark.parametrize("api", ["chat_completions", "messages"])
def test_a_served_agent_is_held_and_its_clients_get_the_bare_label(run_on, api):
    run_on(inventive)
    upstream, asked = run_on.server, {"model": "m", "max_tokens": 9, "messages": [user("parcel 99")]}

    def respond(body):
        if body.get("stream") or (schema_of(body) and is_refusing):
            return refusal(400, "json_schema is not supported")
        text = json.dumps({"answer": "shipping"}) if schema_of(body) else "logistics"
        reply = {
            "id": "m1",
            "type": "message",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
        }
        return web.json_response(reply) if api == "messages" else text

    upstream.respond, is_refusing = respond, False
    server = LiveServer(config_for(upstream, task={"api": api}, playbook={"start_from": "run"}))
    try:
        assert server.say("parcel 99")[1]["content"] == "shipping"
        assert server.chat("parcel 99", stream=True).events[0]["choices"][0]["delta"]["content"] == "shipping"
        assert server.call("/v1/messages", asked).json["content"][0]["text"] == "shipping"
        assert b'"shipping"' in server.call("/v1/messages", asked | {"stream": True}).data
        own = {"type": "json_schema", "json_schema": {"strict": True, "schema": {"type": "object"}}}
        assert server.say("parcel 99", response_format=own)[1]["content"] == '{"answer": "shipping"}'
        is_refusing = True
        assert server.call("/v1/messages", asked).json["content"][0]["text"] == "logistics"
        assert server.chat("parcel 99", response_format=own).status == 400
    finally:
        server.stop()
