"""The real Claude Code and Codex CLI, through `serve` and `command`, before a strict upstream of each API.

Each runs in an empty home with a made-up key, and with telemetry, error reports and updates off.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from clawloop.core.messages import text_of
from tests.envs.programs import play
from tests.proxy.providers import PROVIDERS, REASONING, SIGNED
from tests.proxy.stand_ins import APIS
from tests.serve.live import turns

pytestmark = pytest.mark.slow

PROGRAMS = {"claude": "@anthropic-ai/claude-code-*/claude", "codex": "@openai/codex-*/vendor/*/bin/codex"}
CLAUDE_SETTINGS = [
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
    "DISABLE_TELEMETRY=1",
    "DISABLE_ERROR_REPORTING=1",
    "DISABLE_AUTOUPDATER=1",
]
CODEX_SETTINGS = """
model_provider = "clawloop"
sandbox_mode = "danger-full-access"
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {plugins = false, apps = false}
model_providers.clawloop = {name = "clawloop", base_url = "$OPENAI_BASE_URL", env_key = "OPENAI_API_KEY"}
"""
SUM = "echo sum-$((40 + 2))"


def starting(client, model=None):
    """The shell's words that prepare a client, and those that start it."""
    folder = Path(os.environ.get("CLAWLOOP_TEST_CODING_AGENTS", "missing"), "node_modules")
    if not (program := next(folder.glob(PROGRAMS[client]), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {client}: source .ci/setup/coding_agents.sh"
        )
    run = shlex.quote(str(program))
    if client == "claude":
        flags = "--permission-mode default --allowedTools Bash,Skill -p"
        return "exec </dev/null;", f"{' '.join(CLAUDE_SETTINGS)} {run} {flags}"
    settings = f'mkdir "$HOME/.codex"; cat >"$HOME/.codex/config.toml" <<END{CODEX_SETTINGS}END\n'
    return f"{settings}exec </dev/null;", f"{run} exec --skip-git-repo-check" + (
        f" -m {model}" if model else ""
    )


def two_turns(client, model=None):
    """A shell script that asks for the sum, and then asks again in the same conversation."""
    prepare, run = starting(client, model)
    return f"{prepare} {run} First && {run} {'--continue' if client == 'claude' else 'resume --last'} Second"


def scripted(api, *calls):
    """A model that makes these calls, one a reply, and then says whether it has seen the sum."""

    def respond(body):
        sent = json.dumps(body.get("input") or body["messages"])
        made = sum(f'"call_{n}"' in sent for n in range(len(calls)))
        if made < len(calls):
            said = "Looking.", [{"id": f"call_{made}"} | calls[made]]
        else:
            said = f"{'Again' if 'Second' in sent and 'Seen' in sent else 'Seen'}: {'sum-42' in sent}", []
        reply = PROVIDERS[api](body, said)
        if getattr(reply, "status", 200) == 200:
            respond.accepted.append(body)
        return reply

    respond.accepted = []
    return respond


def call(name, **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


def shell_call(client, api, command=SUM):
    if client == "claude":
        return call("Bash", command=command)
    code = f"text(await tools.exec_command({json.dumps({'cmd': command})}))"
    own = {"type": "custom_tool_call", "name": "exec", "input": code}
    return own if api == "responses" else call("exec", input=code)


def through_serve(server, script):
    home = Path("home").resolve()
    (home / "work").mkdir(parents=True)
    env = {"PATH": os.defpath, "HOME": str(home), "TMPDIR": str(home)}
    env |= {"ANTHROPIC_BASE_URL": server.address, "OPENAI_BASE_URL": f"{server.address}/v1"}
    env |= dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], server.key)
    done = subprocess.run(
        ["/bin/sh", "-c", script], cwd=home / "work", env=env, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.splitlines() == ["Seen: True", "Again: True"], done.stderr


def check_requests(model, api):
    """Each of the three requests had the rule once, and the tool's result came with the signed reasoning."""
    sent = list(map(json.dumps, model.accepted))
    assert [text.count("- Be brief.") for text in sent] == [1, 1, 1]
    signed = {"chat_completions": json.dumps(SIGNED)[1:-1], "responses": REASONING["encrypted_content"]}
    assert signed.get(api, '"signature"') in sent[1]
    assert api != "responses" or '"phase": "commentary"' in sent[1]
    assert "clawloop:" not in str(sent)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("client", PROGRAMS)
def test_a_tool_call_and_a_second_turn_through_serve(proxy, client, api):
    script = two_turns(client)
    server = proxy(api, model := scripted(api, shell_call(client, api)))
    through_serve(server, script)
    check_requests(model, api)
    assert api == "chat_completions" or len(server.upstream.bodies) == 3
    server.stop()
    assert [(turn["conversation"], turn["error"], bool(turn["next"])) for turn in turns()] == [
        (1, None, True),
        (1, None, True),
        (1, None, False),
    ]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("client", PROGRAMS)
def test_a_tool_call_and_a_second_turn_through_command(model_server, client, api):
    command = ["/bin/sh", "-c", two_turns(client)]
    upstream = model_server(model := scripted(api, shell_call(client, api)))
    row = {"instruction": "Go", "check": "tr '\\n' ' ' | grep -x 'Seen: True Again: True *'"}
    episode = play("command", upstream.client(api=api), row, command=command)
    assert (episode.error, episode.feedback, episode.reward) == (None, "", 1)
    check_requests(model, api)
    assert api == "chat_completions" or len(upstream.bodies) == 3
    assert [message["role"] for message in episode.messages].count("tool") == 1
    assert any(text_of(message).endswith("First") for message in episode.messages)  # not buried in reminders


@pytest.mark.parametrize(
    ("client", "name", "calls", "found"),
    [
        ("claude", None, [call("ToolSearch", query="select:NotebookEdit")], "NotebookEdit"),
        ("codex", "gpt-5.5", [call("tool_search", query="goal")], "goals__get_goal"),
        ("codex", "unknown", [call("goals__get_goal")], "goals__get_goal"),
    ],
)
def test_tools_that_are_searched_for_or_in_a_namespace_reach_a_chat_server(proxy, client, name, calls, found):
    script = two_turns(client, name)
    shell = call("Bash", command=SUM) if client == "claude" else call("exec_command", cmd=SUM)
    through_serve(proxy("chat_completions", model := scripted("chat_completions", *calls, shell)), script)
    last = model.accepted[-1]
    assert found in [tool["function"]["name"] for tool in last["tools"]]
    assert "unsupported call" not in json.dumps(last["messages"])
