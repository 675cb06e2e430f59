"""What is exported is the agent that was measured, or the export is refused."""

import importlib
import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

import clawloop
from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.playbook import Example, Place, Playbook, Replacement, Rule
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer
from clawloop.cli.output import summarise_run
from clawloop.runs.export.formats import fitting_format
from clawloop.runs.export.package import write_package
from clawloop.runs.writer import claim
from tests.cli.conftest import cli  # noqa: F401
from tests.commands import write_config
from tests.learn.test_small_data import NEAREST, tickets
from tests.world import train_in, world_config

WORDS = ["you", "sort", "tickets", "refund", "parcel", "日本語", "é", '"""', "\\", "${x}", "\n", "\ud83d"]
STAGE, TOOL = Place(name="sorter", marks=("you sort",)), Place(name="tool", tool="find", parameter="city")
NUMBERS = count()


def said(role, content):
    return {"role": role, "content": content}


texts = st.lists(st.sampled_from(WORDS), max_size=6).map(" ".join)
turns = st.builds(lambda q, a: [said("user", q), said("assistant", a)], texts, texts)
entries = st.one_of(
    st.builds(Rule, id=st.just("r"), text=texts, place=st.sampled_from([None, STAGE])),
    st.builds(Example, id=st.just("e"), task_id=st.just("t"), messages=turns),
    st.builds(
        Replacement,
        id=st.just("t"),
        old=st.sampled_from(WORDS[:6]),
        new=texts,
        place=st.sampled_from([Place(name="system_prompt"), STAGE, TOOL]),
        is_unique=st.booleans(),
    ),
)
playbooks = st.builds(Playbook, entries=st.lists(entries, max_size=5).map(tuple))
known = st.builds(KnownAnswer, task_id=st.just("t"), cluster=st.just(0), messages=turns)
nearest = st.builds(NearestExamples, k=st.integers(1, 3), examples=st.lists(known, min_size=1).map(tuple))
routers = st.builds(
    Router,
    task_model=st.just("small"),
    teacher_model=st.just("big"),
    teacher_playbook=playbooks,
    threshold=st.sampled_from([0.3, "always", "never"]),
    scorer=st.just(Scorer(words={"refund": (1.0, 1.0), "parcel": (2.0, -0.5)})),
)
policies = st.builds(
    Policy, texts, playbooks, st.none(), st.none() | nearest, st.just(False), st.none() | routers
)
contents = texts | texts.map(lambda text: [{"type": "text", "text": text}])
messages = st.lists(st.builds(said, st.sampled_from(["system", "user", "assistant"]), contents), max_size=4)
tools = texts.map(
    lambda text: [
        {"function": {"name": "find", "parameters": {"properties": {"city": {"description": text}}}}}
    ]
)
requests = st.fixed_dictionaries({"messages": messages}, optional={"tools": tools, "model": st.just("mine")})


@settings(max_examples=25)
@given(policies, st.lists(requests, min_size=4, max_size=4))
def test_the_package_is_equal_to_load(monkeypatch, policy, requests):
    monkeypatch.syspath_prepend(".")
    name = f"agent_{next(NUMBERS)}"
    Path(name + "_run/checkpoints").mkdir(parents=True)
    Path(name + "_run/run.json").write_text("{}")
    Path(name + "_run/config.yaml").write_text("llm_clients: {task: {model: small}}")
    with claim(Path(name + "_run"), resume=True) as run:
        run.ship(policy)
    loaded = clawloop.load(run.path)
    write_package(loaded, Path(name))
    importlib.invalidate_caches()
    package = importlib.import_module(name)
    assert package.policy.version == loaded.version == policy.version
    for request in requests:
        assert (
            package.apply_request(request) == loaded.apply_request(request) == policy.apply_request(request)
        )
        assert package.apply(request["messages"]) == loaded.apply(request["messages"])


def test_with_only_the_standard_library_it_sends_what_was_measured(cli):  # noqa: F811
    clients = {"task": {"model": "task", "api_base": "http://127.0.0.1:9/v1", "temperature": 0}}
    result = tickets(sent := [], system_prompt="Name the queue.", llm_clients=clients, **NEAREST)
    last_line = summarise_run(result).splitlines()[-1]
    assert last_line == "To use it: clawloop export run --format python"
    assert cli(*last_line.split()[4:]).out == "run_agent\n"
    program = (
        "import json, sys; from run_agent import SETTINGS, apply_request;"
        "print(json.dumps([apply_request({**SETTINGS, 'messages': m[-1:]}) for m in json.load(sys.stdin)]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-ES", "-c", program], input=json.dumps(sent[10:]).encode()
    )
    assert json.loads(printed) == [{"model": "task", "temperature": 0, "messages": m} for m in sent[10:]]


@pytest.mark.parametrize("form", ["prompt", "messages", "diff", "skill"])
def test_a_format_that_would_lose_the_gain_is_refused(cli, form):  # noqa: F811
    tickets(**NEAREST)
    printed = cli("export", "run", "--format", form, code=2)
    assert printed.out == ""
    assert (
        "nearest examples, so it would score otherwise; use `clawloop export run --format python`"
        in printed.err
    )


RULE, EXAMPLE = Rule(id="r", text="Be brief."), Example(id="e", task_id="t", messages=[])
OWN, IN_TOOL = (Replacement(id="t", old="a", new="b", place=each) for each in (Place(name="own"), TOOL))


@pytest.mark.parametrize(
    ("entries", "parts", "form"),
    [
        ([RULE], {}, "prompt"),
        ([RULE, EXAMPLE], {}, "messages"),
        ([RULE, OWN, IN_TOOL], {}, "diff"),
        ([OWN, EXAMPLE], {}, "messages"),
        ([IN_TOOL, EXAMPLE], {}, "python"),
        ([], {"router": Router(task_model="a", teacher_model="b", threshold=0.0, scorer=Scorer())}, "python"),
        ([EXAMPLE], {"weights": "checkpoints/step-0001"}, "peft"),
    ],
)
def test_the_plainest_format_that_carries_everything_is_named(entries, parts, form):
    assert fitting_format(Policy("a", Playbook(entries=tuple(entries)), **parts)) == form


def test_the_settings_are_those_that_the_server_took(cli, model_server):  # noqa: F811
    def respond(body):
        if "max_tokens" in body:
            return web.json_response(
                {"error": "max_tokens is unsupported; use max_completion_tokens"}, status=400
            )
        return (
            web.json_response({"error": "temperature is unsupported"}, status=400)
            if "temperature" in body
            else "No."
        )

    server, extra = model_server(respond), {"reasoning_effort": "high"}
    client = server.client(temperature=0, max_tokens=500, extra_body=extra | {"api_key": "a-real-secret"})
    cli("run", write_config(world_config(llm_clients={"task": client}, n_iterations=0, splits={"test": 2})))
    cli("export", "run", "--format", "python")
    settings = json.loads(Path("run_agent/agent.json").read_text())["settings"]["task"]
    assert settings == {"model": client["model"], "max_completion_tokens": 500, "extra_body": extra}


def test_an_export_needs_the_variable_that_names_the_model(cli, model_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MODEL", "small")
    client = model_server(lambda body: "No.").client("${oc.env:MODEL}")
    cli("run", write_config(world_config(llm_clients={"task": client}, n_iterations=0, splits={"test": 2})))
    monkeypatch.delenv("MODEL")
    assert "the variable MODEL is not set" in cli("export", "run", "--format", "python", code=2).err


def test_the_teacher_is_sent_its_own_settings():
    clients = {
        "task": {"model": "a", "temperature": 0, "max_tokens": 5},
        "teacher": {"model": "b", "max_tokens": 900},
    }
    train_in(lambda body: "No.", llm_clients=clients, n_iterations=0, splits={"test": 2})
    with claim(Path("run"), resume=True) as run:
        run.ship(
            Policy(router=Router(task_model="a", teacher_model="b", threshold="always", scorer=Scorer()))
        )
    agent, rest = clawloop.load("run"), {"messages": [{"role": "user", "content": "Hi"}], "seed": 1}
    assert agent.apply_request(clients["task"] | rest) == clients["teacher"] | rest
