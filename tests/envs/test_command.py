import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from clawloop import TrainConfig, evaluate, load_config, train, validate_config
from clawloop.core.errors import ConfigError
from clawloop.envs.command.config import CommandConfig
from clawloop.envs.command.tasks import load_tasks
from tests.commands import REPO, read_lines
from tests.envs.programs import play, write_tasks
from tests.model_server import refusal

# What each test's agent starts with: `ask` makes one call, and gives the status and the body.
PRELUDE = """
import http.client, json, os, sys
def ask(path="/v1/chat/completions", key=os.environ["OPENAI_API_KEY"], **fields):
    link = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    body = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}]} | fields
    link.request("POST", path, json.dumps(body), {"Authorization": "Bearer " + key})
    reply = link.getresponse()
    return reply.status, reply.read().decode()
"""


def episode(server, script, row=None, client=None, arguments=(), **settings):
    Path("agent.py").write_text(PRELUDE + script)
    command = [sys.executable, "-S", "agent.py", *arguments]
    row = {"instruction": "Do it"} | (row or {"answer": "done"})
    return play("command", server.client(**client or {}), row, command=command, **settings)


def test_the_program_gets_its_task_and_the_playbook_but_no_secret(model_server, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hunter2hunter2")
    monkeypatch.setenv("SEARCH_KEY", "passed-on-purpose")
    server = model_server(lambda body: "fine")
    script = """
seen = [sys.stdin.read(), open("in/a.txt").read(), dict(os.environ), os.getcwd()]
ask(messages=[{"role": "developer", "content": "Mine."}, {"role": "user", "content": json.dumps(seen)}],
    response_format={"type": "text"}, temperature=1, max_completion_tokens=99, top_p=0.5)
open("out.txt", "w").write("made\\r\\n")
print("done")
"""
    row = {
        "files": {"in/a.txt": "é"},
        "answer": "done",
        "expected_files": {"out.txt": "made"},
        "check": "grep -q done && test -f out.txt",
    }
    client = {"api_key": "upstream-key", "temperature": 0.2, "max_tokens": 7}
    played = episode(server, script, row, client, pass_env=["SEARCH_KEY"])
    assert (played.reward, played.error) == (1, None)

    system, user = server.bodies[0].pop("messages")
    assert system == {"role": "system", "content": "Mine.\n\nFollow these rules:\n- Be brief."}
    sent = {"response_format": {"type": "text"}, "top_p": 0.5, "temperature": 0.2, "max_tokens": 7}
    assert server.bodies == [{"model": "scripted", **sent}]
    instruction, file, env, folder = json.loads(user["content"])
    assert (instruction, file, env["SEARCH_KEY"]) == ("Do it", "é", "passed-on-purpose")
    assert not any(secret in user["content"] for secret in ("hunter2", "upstream-key"))
    assert env["HOME"] != os.environ.get("HOME")
    assert not Path(folder).exists()
    assert not any(key in played.model_dump_json() for key in (env["OPENAI_API_KEY"], "passed-on-purpose"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "field"), [("open('out', 'w').write(secret)", "feedback"), ("sys.exit(secret)", "feedback")]
)
def test_a_secret_in_a_file_or_on_stderr_is_redacted(model_server, monkeypatch, ending, field):
    monkeypatch.setenv("SEARCH_KEY", "passed-on-purpose")
    script = f"ask(); secret = os.environ['SEARCH_KEY']; {ending}"
    row = {"expected_files": {"out": "something else"}}
    played = episode(model_server(lambda body: ""), script, row, pass_env=["SEARCH_KEY"])
    assert "[redacted]" in getattr(played, field)
    assert "passed-on-purpose" not in played.model_dump_json()


@pytest.mark.slow
def test_the_key_of_an_episode_opens_chat_alone(model_server):
    script = """
paths = ["/v1/chat/completions", "/v1/feedback", "/v1/admin/train_step"]
print(*[ask(path)[0] for path in paths], ask(key="another")[0], ask(n=2)[0])
"""
    assert episode(model_server(lambda body: "fine"), script, {"answer": "200 404 404 401 400"}).reward == 1


@pytest.mark.slow
def test_an_instruction_as_an_argument_stays_text(model_server):
    row = {"instruction": "$(touch x); 'a' b", "answer": "$(touch x); 'a' b", "expected_files": {"x": None}}
    played = episode(
        model_server(lambda body: ""), "ask(); print(sys.argv[1])", row, arguments=["{instruction}"]
    )
    assert played.reward == 1


@pytest.mark.slow
def test_each_failed_check_is_explained(model_server):
    script = """
ask(); os.mkfifo("pipe"); os.symlink(sys.argv[0], "link")
for name in "abcd": open(name, "w").write("1")
"""
    expected = {"pipe": "", "link": "", "a": "2", "b": {"contains": "3"}, "c": {"json": True}, "d": None}
    row = {"expected_files": expected, "check": "echo why >&2; false"}
    played = episode(model_server(lambda body: ""), script, row)
    assert played.reward == 0
    assert played.feedback == (
        'pipe is missing. link is missing. a should be "2", but it is "1". '
        'b should contain "3", but it is "1". '
        'c should be the JSON true, but it is "1". d should not exist. '
        "The check `echo why >&2; false` failed. why"
    )


@pytest.mark.slow
def test_running_out_of_calls_is_a_reward(model_server):
    server = model_server(lambda body: "again")
    played = episode(server, "while True: ask()", max_calls=3)
    assert (played.reward, len(server.bodies)) == (0, 3)
    assert played.feedback.startswith("The agent was stopped after 3 model calls.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status", "settings", "error"),
    [
        ("import not_installed", 200, {}, "No module named 'not_installed'"),
        ("sys.exit(ask()[0])", 400, {}, "answered 400"),
        ("while True: ask()", 503, {}, "answered 503"),
        ("ask(); print('done')", 400, {}, "answered 400"),
    ],
)
def test_an_error_is_no_reward(model_server, script, status, settings, error):
    def respond(body):  # only the program's requests fail: a server that fails all of them ends the run
        return refusal(status) if status != 200 and body["messages"][0]["role"] == "system" else "fine"

    server = model_server(respond)
    played = episode(server, script, client={"max_retries": 0}, **settings)
    assert played.reward is None
    assert error in played.error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "feedback"),
    [
        ("ask(); print('done'); sys.exit('broken')", "exited with 1: done\nbroken"),
        ("1 / 0", "ZeroDivisionError"),
        ("ask(); os.abort()", "exited with 134"),
        ("import time; ask(); time.sleep(600)", "ran for 2 s"),
        ("print('I give up')", "never called the model"),
    ],
)
def test_the_programs_own_failure_scores_0(model_server, script, feedback):
    played = episode(model_server(lambda body: "fine"), script, timeout=2)
    assert (played.reward, played.error) == (0, None)
    assert feedback in played.feedback


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ask()", "import socket; socket.setdefaulttimeout(1); ask()"])
def test_a_program_that_a_slow_model_ends_is_an_error(model_server, script):
    played = episode(model_server(lambda body: asyncio.sleep(600)), script, timeout=3)
    assert played.reward is None
    assert "s for the model" in played.error


@pytest.mark.slow
def test_crashes_on_hard_tasks_count_in_the_mean_and_are_learned_from(model_server):
    Path("agent.py").write_text(PRELUDE + "assert 'easy' in input(); ask(); print('done')")
    rows = [{"instruction": f"{kind} {n}", "answer": "done"} for kind in ("easy", "hard") for n in range(4)]
    settings = {"command": [sys.executable, "-S", "agent.py"], "path": write_tasks(*rows)}
    clients = {"task": model_server(lambda body: "Be careful.").client()}
    config = TrainConfig(env_type="command", env_config=settings, llm_clients=clients, n_iterations=1)
    scored = evaluate(config, split="all")
    assert (scored.reward, scored.n, scored.errors) == (0.5, 8, 0)
    config.episodes_per_iter = 4
    result = train(config)
    assert (result.status, result.episodes.errors) == ("completed", 0)


@pytest.mark.slow
@pytest.mark.parametrize(("last", "reward"), [("ask", 1), ("no", None)])
def test_a_program_may_skip_the_model_but_not_on_every_task(model_server, last, reward):
    Path("agent.py").write_text(PRELUDE + "'ask' in input() and ask(); print('done')")
    rows = [{"instruction": text, "answer": "done"} for text in ("first", "second", last)]
    command = [sys.executable, "-S", "agent.py"]
    settings = {"command": command, "path": write_tasks(*rows), "max_concurrency": 1}
    clients = {"task": model_server(lambda body: "fine").client()}
    scored = evaluate(TrainConfig(env_type="command", env_config=settings, llm_clients=clients), split="all")
    assert (scored.reward, scored.errors) == (reward, 0)
    assert ("must read OPENAI_BASE_URL" in str(scored.message)) == (reward is None)


def test_the_program_is_handed_no_answer_and_no_path_to_one(model_server):
    server = model_server(lambda body: "fine")
    script = """
files = [os.path.join(folder, name) for folder, _, names in os.walk("..") for name in names]
seen = [sys.stdin.read(), sys.argv, dict(os.environ), files, [open(file).read() for file in files]]
ask(messages=[{"role": "user", "content": json.dumps(seen)}])
"""
    row = {"files": {"a": "b"}, "answer": "zebra", "expected_files": {"c": "zebra"}, "check": "grep zebra"}
    assert episode(server, script, row).reward == 0
    assert not any(secret in json.dumps(server.bodies) for secret in ("zebra", "tasks.jsonl"))
    with pytest.raises(ValueError, match="which holds the answers"):
        CommandConfig(command="agent tasks.jsonl", path="tasks.jsonl")


@pytest.mark.slow
def test_a_program_can_recover_from_a_full_context(model_server):
    server = model_server(lambda body: "fine" if body.get("user") else refusal(400, "maximum context length"))
    script = "status, text = ask(); ask(user='x'); print(status, 'maximum context length' in text)"
    assert episode(server, script, {"answer": "400 True"}).reward == 1


@pytest.mark.slow
def test_the_sandbox_wraps_the_program_and_the_check(model_server):
    row = {"answer": "True", "check": 'test "$BOX/workspace" = "$(pwd -P)"'}
    script = "ask(); print(os.getcwd().startswith(os.environ['BOX']))"
    assert episode(model_server(lambda body: ""), script, row, sandbox="env BOX={root}").reward == 1


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"answer": "a", "instruction": " "}, "needs an `instruction`"),
        ({}, "has no check"),
        ({"answer": "a", "expected_file": {"a": "b"}}, "did you mean 'expected_files'"),
        ({"answer": "a", "files": {"../a": ""}}, "relative path inside"),
        ({"expected_files": {"/a": ""}}, "relative path inside"),
        ({"answer": "a", "files": {"a": "", "a/b": ""}}, "also a file"),
        ({"answer": "a", "files": ["a"]}, "must map paths"),
        ({"expected_files": {"a": {"has": "b"}}}, "must be a text, null"),
        ({"check": ["true"]}, "must be a shell command"),
    ],
)
def test_a_bad_task_is_named(row, problem):
    path = write_tasks({"instruction": "Fine", "check": "true"}, {"instruction": "Do it"} | row)
    with pytest.raises(ConfigError, match=f"tasks.jsonl, line 2: .*{problem}"):
        list(load_tasks(CommandConfig(command="x", path=path).settled()))


def test_a_spreadsheet_holds_the_same_task():
    Path("t.csv").write_bytes(b'\xef\xbb\xbfInstruction;Expected Files\r\nGo;"{""a"": ""b""}"\r\n')
    paths = ["t.csv", write_tasks({"instruction": "Go", "expected_files": {"a": "b"}})]
    first, second = (list(load_tasks(CommandConfig(command="x", path=path).settled())) for path in paths)
    assert first == second


@pytest.mark.parametrize("command", ["agent --steps 5", ["agent", "--steps", 5]])
def test_a_command_is_a_line_or_a_list(command):
    assert CommandConfig(command=command, path="t.csv").command == ["agent", "--steps", "5"]
    forms = CommandConfig.model_json_schema()["properties"]["command"]["anyOf"]
    assert [form["type"] for form in forms] == ["string", "array"]


@pytest.mark.slow
def test_a_program_behind_a_proxy_reaches_its_model_directly(model_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "intranet")
    script = "ask(); import urllib.request as r; print(r.proxy_bypass_environment('127.0.0.1'))"
    played = episode(model_server(lambda body: ""), script, {"answer": "True"}, pass_env=["no_proxy"])
    assert played.reward == 1


def test_bad_settings_are_refused_before_any_call():
    def config(**settings):
        settings["path"] = write_tasks({"instruction": "Go", "check": "true"})
        clients = {"task": {"model": "m", "dry_run_role": "task"}}
        return TrainConfig(env_type="command", env_config=settings, llm_clients=clients)

    with pytest.raises(ConfigError, match="an argument of its own"):
        validate_config(config(command=["sh", "-c", "echo {instruction}"]))
    with pytest.raises(ConfigError, match="no-such-agent is not a program"):
        train(config(command="no-such-agent"))
    with pytest.raises(ConfigError, match="UNSET_NAME is not set"):
        train(config(command="true", pass_env=["UNSET_NAME"]))


@pytest.mark.slow
def test_the_openai_sdk_streams_a_tool_call_from_an_episode(model_server):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    server = model_server(lambda body: {"content": "On it", "reasoning_content": "hm", "tool_calls": [call]})
    Path("agent.py").write_text("""
import openai
client = openai.OpenAI()
with client.chat.completions.stream(model="m", messages=[{"role": "user", "content": "Hi"}]) as stream:
    choice = stream.get_final_completion().choices[0]
said = choice.message
print(client.models.list().data[0].id, choice.finish_reason, said.reasoning_content, said.tool_calls[0].id)
""")
    row = {"instruction": "Go", "answer": "policy tool_calls hm c1"}
    assert play("command", server.client(), row, command=[sys.executable, "agent.py"]).reward == 1


@pytest.mark.slow
def test_the_packaged_agent_learns_its_convention(model_server):
    answers = dict(line.split(",") for line in (REPO / "configs/command.csv").read_text().splitlines())

    def respond(body):
        system, *_, last = (message["content"] for message in body["messages"])
        if "editing its playbook" in system:
            return "Name a branch fix/t<number>-<topic> for a bug, and new/t<number>-<topic> otherwise."
        return answers[last] if "fix/t<number>" in system else "my-branch"

    overrides = [f"llm_clients.task.api_base={model_server(respond).url}", "n_iterations=1", "output_dir=run"]
    result = train(load_config(REPO / "configs/command.yaml", overrides))
    assert (result.baseline.reward, result.final.reward, result.episodes.errors) == (0, 1, 0)
    assert read_lines("run/episodes.jsonl")[0]["messages"][-1]["content"] == "my-branch"
