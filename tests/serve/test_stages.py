import json
from dataclasses import asdict
from pathlib import Path

import pytest

from clawloop.agent.playbook import Place, Playbook, Replacement
from tests.agent.test_files import EDITS, SKILL, policy_of
from tests.commands import write_config
from tests.proxy import stand_ins
from tests.serve.live import sent_to, user

WRONG, RIGHT, RULE = "Refunds always go to billing.", "Refunds go to returns.", "Name one team."
SORTER = f"You sort the tickets of NAME.\n{WRONG}"
WRITER = f"You write kind and short letters.\n{WRONG}"


def desk(body):
    first, last = (str(body["messages"][n]["content"]) for n in (0, -1))
    if body["model"] == "reflector":
        return json.dumps(
            {"edits": [{"op": "replace", "old": WRONG, "new": RIGHT}, {"op": "add", "text": RULE}]}
        )
    if body["model"] == "judge":
        reply = json.loads(last)["conversation"][-1]
        return json.dumps({"score": int(("returns" if "refund" in last else "alone") in reply)})
    return "returns" * (RIGHT in first) + " alone" * (RULE in first) or "billing"


@pytest.mark.slow
def test_a_server_fixes_the_rated_stage_on_its_own_model_and_rolls_it_back(serve, upstream):
    def sent(prompt, text="Hi"):
        id, _ = server.say({"role": "system", "content": prompt}, user(text), model="small")
        return id, upstream.bodies[-1]["messages"][0]["content"]

    upstream.respond = desk
    server = serve(
        task={"keep_models": ["small"]}, serve={"judge_traffic": False}, playbook={"rewrite": True}
    )
    for n, name in enumerate(["Ada", "Bo", "Cy", "Di"] * 5):
        server.rate(sent(SORTER.replace("NAME", name), f"{'A refund' if n % 2 else 'Help'} {n}")[0], 0, "No.")
        sent(WRITER, f"Letter {n}")
    assert server.step()["edits_kept"] == 2
    assert sent_to(upstream, "m") == []
    later = SORTER.replace("NAME", "Zoe")
    assert sent(later, "New")[1] == f"{later.replace(WRONG, RIGHT)}\n\nFollow these rules:\n- {RULE}"
    assert sent(WRITER, "Newer")[1] == WRITER
    assert server.call("/v1/admin/rollback", {}).json["version"] == 0
    assert sent(later, "Newest")[1] == later


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_replacements_reach_a_request_that_is_not_translated(serve, upstream, api):
    entries = (
        Replacement(id="t1", old=WRONG, new=RIGHT, place=Place(name="it", marks=("you sort",))),
        Replacement(
            id="t2", old="name", new="code", place=Place(name="it", tool="weather", parameter="city")
        ),
        Replacement(
            id="t3", old="name", new="code", place=Place(name="it", tool="output:reply", parameter="city")
        ),
    )
    start = write_config(asdict(Playbook(entries=entries)), "playbook.json")
    upstream.respond = getattr(stand_ins, api)
    server, tool = serve(task={"api": api}, playbook={"start_from": start}), {"name": "weather"}
    format = {"type": "json_schema", "schema": stand_ins.SCHEMA}
    body = {
        "messages": {
            "system": [{"type": "text", "text": SORTER, "cache_control": {"type": "ephemeral"}}],
            "messages": [user("Hi")],
            "tools": [tool | {"input_schema": stand_ins.SCHEMA}],
            "max_tokens": 9,
            "output_config": {"effort": "low", "format": format},
        },
        "responses": {
            "instructions": SORTER,
            "input": "Hi",
            "tools": [tool | {"type": "function", "parameters": stand_ins.SCHEMA}],
            "text": {"verbosity": "low", "format": format | {"name": "place"}},
        },
    }[api] | {"model": "m"}
    assert server.call(f"/v1/{api}", body).status == 200
    assert upstream.bodies == [
        json.loads(json.dumps(body).replace(WRONG, RIGHT).replace("Its name", "Its code"))
    ]


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_files_edits_reach_the_dialogue_of_such_a_request_once(serve, upstream, api):
    def body(text):
        kind = "text" if api == "messages" else "input_text"
        parts = [{"type": kind, "text": each} for each in (text, "Hi", text)]
        if api == "messages":
            call = {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}],
            }
            result = user([{"type": "tool_result", "tool_use_id": "a", "content": text}])
            return {"model": "m", "max_tokens": 9, "messages": [user(parts), call, result]}
        call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
        results = [
            {"type": "function_call_output", "call_id": "a", "output": each} for each in (text, parts, text)
        ]
        return {"model": "m", "input": [user(parts), call, *results]}

    Path("SKILL.md").write_text(SKILL)
    policy, patched = policy_of(SKILL, *EDITS)
    playbook = {"start_from": write_config(asdict(policy.playbook), "playbook.json"), "files": ["SKILL.md"]}
    upstream.respond = getattr(stand_ins, api)
    server = serve(task={"api": api}, playbook=playbook)
    assert [server.call(f"/v1/{api}", body(text)).status for text in (SKILL, patched)] == [200, 200]
    assert upstream.bodies == [body(patched)] * 2
