"""Real coding agents load a skill and a guide. The model gets the same with the policy as with its patch."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.data.own_files import read_files
from clawloop.runs.export.diff import as_diff
from tests.agent.test_files import EDITS, SKILL, change, rule
from tests.envs.programs import play
from tests.envs.test_openclaw import installed  # noqa: F401
from tests.proxy.test_coding_agents_slow import call, scripted, shell_call, starting
from tests.runs.test_patch import git, write

pytestmark = pytest.mark.slow

GUIDE = (
    "# Shop\n\n<!-- Ask Ada first. -->\nThis is the help desk of a shop.\n\n## Style\n\n* Write in French.\n"
)
VARYING = re.compile(
    r"clawloop-[\w-]+|[0-9a-f]{8}-[0-9a-f-]{27}|\d\d:\d\d|Wall time:? [\d.]+"
    r'|(signature|"id|create_time|chunk_id|wall_time_seconds|original_token_count)[\\": ]+[\w.-]+'
)


def check_patch(model_server, api, guide, skill, calls, env_type, **settings):
    git("init", "-q")
    names = [str(write(guide, GUIDE)), str(write(skill, SKILL))]
    entries = [replace(each, place=replace(each.place, file=skill)) for each in EDITS]
    entries += [change("French", "Dutch", guide), rule("Use no emoji.", "Style", guide)]
    policy = Policy(playbook=Playbook(entries=(*entries,)), files=read_files(names))

    def last_request(policy):
        client = model_server(model := scripted(api, *calls)).client(api=api)
        episode = play(env_type, client, {"instruction": "Go", "check": "true"}, policy, names, **settings)
        assert (episode.error, episode.reward, set(episode.files_seen)) == (
            None,
            1,
            {*map(str, policy.files and names)},
        )
        body = model.accepted[-1]
        prompt = [body.get(name) for name in ("system", "instructions", "messages", "input")]
        return VARYING.sub("", json.dumps(prompt, ensure_ascii=False))

    measured = last_request(policy)
    assert Path(skill).read_text() == SKILL
    git("apply", input=f"{as_diff(policy)}\n".encode())
    assert measured.split() == last_request(Policy()).split()
    assert not any(old in measured for old in ("always go to billing", "writes replies", "French"))
    assert all(new in measured for new in ("* Use no emoji.", "- Send invoices", "answers them"))


@pytest.mark.parametrize("api", ["messages", "chat_completions"])
def test_claude_code(model_server, api):
    skill = ".claude/skills/tickets/SKILL.md"
    calls = [
        call("Skill", skill="tickets"),
        call("Read", file_path=skill, offset=8, limit=9),
        call("Read", file_path=skill),
        call("Bash", command=f"nl {skill}"),
    ]
    command = ["/bin/sh", "-c", " ".join([*starting("claude"), "Go"])]
    check_patch(model_server, api, "CLAUDE.md", skill, calls, "command", command=command)


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_codex(model_server, api):
    skill = ".agents/skills/tickets/SKILL.md"
    calls = [shell_call("codex", api, f"{each} {skill}") for each in ("sed -n '1,18p'", "cat -n")]
    command = ["/bin/sh", "-c", " ".join([*starting("codex"), "Go"])]
    check_patch(model_server, api, "AGENTS.md", skill, calls, "command", command=command)


def test_openclaw(model_server, installed):  # noqa: F811
    skill, program = "skills/tickets/SKILL.md", str(installed / "openclaw")
    calls = [call("read", path=skill)]
    check_patch(model_server, "chat_completions", "AGENTS.md", skill, calls, "openclaw", openclaw=program)
