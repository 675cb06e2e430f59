"""Files in, a patch out: from `playbook.files` to `git apply`, and on to the next run."""

import json
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import clawloop
from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.cli.results import commands
from clawloop.core.errors import ConfigError
from clawloop.data.own_files import in_workspace, read_files
from clawloop.launch.validation import load_config
from clawloop.runs.export.diff import as_diff
from tests.agent.test_files import EDITS, FORMS, SKILL
from tests.commands import write_config

WRONG, RIGHT, RULE = "Refunds always go to billing.", "Refunds go to returns.", "Send invoices to finance."
PROPOSED = [{"op": "replace", "old": WRONG, "new": RIGHT}, {"op": "add", "text": RULE, "target": "Routing"}]
PATCHED = SKILL.replace(WRONG, RIGHT).replace("them.\n", f"them.\n- {RULE}\n")
TEAMS = {"refund": "returns", "invoice": "finance"}
ROWS = [{"question": f"My {topic} {n}", "answer": TEAMS[topic]} for n in range(12) for topic in TEAMS]


def answer(sent, question):
    knows = RIGHT in sent if "My refund" in question else RULE in sent
    return TEAMS["refund" if "My refund" in question else "invoice"] if knows else "billing"


def desk(body):
    sent = json.dumps(body["messages"])
    return json.dumps({"edits": PROPOSED}) if body["model"] == "reflector" else answer(sent, sent)


def git(*args, **options):
    return subprocess.run(["git", *args], check=True, capture_output=True, **options)


def write(path, text):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def export(run="run"):
    return CliRunner().invoke(commands, ["export", run, "--format", "diff"], catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a b/SKILL.md", "crlf"), ('é "x"/技能.md', "bom, no final newline"), ("SKILL.md", "plain")],
)
def test_git_applies_the_patch_from_any_folder_that_holds_the_file(name, form, monkeypatch):
    git("init", "-q")
    path = write(Path("sub", name).absolute(), FORMS[form])
    monkeypatch.chdir("sub")
    [file] = read_files([name])
    entries = (replace(each, place=replace(each.place, file=f"sub/{name}")) for each in EDITS)
    policy = Policy(playbook=Playbook(entries=(*entries,)), files=(file,))
    for folder in ".", "..":
        write(path, FORMS[form])
        git("apply", input=f"{as_diff(policy)}\n".encode(), cwd=folder)
        assert path.read_bytes().decode() == policy.revisions[0].new != FORMS[form]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (SKILL.encode("utf-16"), "not UTF-8"),
        (b"caf\xe9", "not UTF-8"),
        (b"\n", "no words"),
        (b"a\rb", "line ends"),
    ],
)
def test_a_file_that_cannot_be_patched_is_refused(data, problem):
    Path("a.md").write_bytes(data)
    with pytest.raises(ConfigError, match=f"a.md.*{problem}"):
        read_files(["a.md"])
    with pytest.raises(ConfigError, match="is code or data"):
        read_files([write("prompts.yaml", "sort: You sort tickets.")])


@pytest.mark.parametrize(
    "names", [["AGENTS.md"], [".claude/skills/a/SKILL.md"], ["AGENTS.md", "skills/a/SKILL.md"]]
)
def test_a_workspace_has_each_file_where_a_coding_agent_looks(names):
    assert [*in_workspace([str(write(f"project/{name}", name).absolute()) for name in names])] == names


@pytest.fixture
def job(model_server):
    """A dataset's config, in a subfolder of a repository."""
    git("init", "-q")
    write("agent/SKILL.md", SKILL)
    write("agent/rows.json", json.dumps(ROWS))
    server = model_server(desk)
    config = {
        "env_type": "dataset",
        "env_config": {"path": "rows.json", "input_key": "question"},
        "system_prompt": "${file:SKILL.md}",
        "llm_clients": {"task": server.client(), "reflector": server.client("reflector")},
        "playbook": {"files": ["SKILL.md"]},
        "n_iterations": 4,
    }
    write_config(config, "agent/job.json")

    def train(*overrides, **options):
        return clawloop.train(load_config("agent/job.json", ["output_dir=run", *overrides]), **options)

    train.server = server
    return train


@pytest.mark.slow
def test_a_run_ends_in_a_patch_that_is_what_was_measured_and_is_never_applied_twice(job, caplog):
    result, file = job(), Path("agent/SKILL.md")
    assert (result.baseline.reward, result.final.reward, file.read_text()) == (0, 1, SKILL)
    tested = [body["messages"] for body in job.server.bodies if body["messages"][0]["content"] == PATCHED]
    assert {len(messages) for messages in tested} == {2}

    shutil.move("run", "moved")
    git("apply", input=export("moved").stdout_bytes)
    assert file.read_text() == PATCHED
    assert (export("moved").stdout.strip(), "patched already" in export("moved").stderr) == ("", True)
    CliRunner().invoke(commands, ["export", "moved", "--format", "python", "-o", "learned"])
    script = "import json, sys, learned; print(json.dumps(learned.apply(json.load(sys.stdin))))"
    read = [{"role": "tool", "content": text} for text in (SKILL, PATCHED)]
    exported = subprocess.check_output([sys.executable, "-S", "-c", script], input=json.dumps(read).encode())
    for messages in clawloop.load("moved").apply(read), json.loads(exported):
        assert [message["content"] for message in messages] == [PATCHED] * 3

    with pytest.raises(ConfigError, match=r"playbook\.files: their text has changed"):
        job("output_dir=moved", resume=True)
    assert job("playbook.start_from=moved").baseline.reward == 1
    assert (clawloop.load("run").playbook.entries, clawloop.load("run").own_prompt) == ((), PATCHED)
    assert job("playbook.start_from=moved", resume=True).status == "completed"

    file.write_text(SKILL)
    assert job("playbook.start_from=moved", "output_dir=unpatched").baseline.reward == 1
    file.write_text(changed := SKILL.replace("## Routing\n", "## Routing\n\nPick one team.\n"))
    assert "has changed since" in export("unpatched").stderr
    git("apply", input=export("unpatched").stdout_bytes)
    assert file.read_text() == changed.replace(WRONG, RIGHT).replace("them.\n", f"them.\n- {RULE}\n")
    file.write_text(SKILL.replace(WRONG, "Refunds go to sales."))
    with pytest.raises(ConfigError, match=r"SKILL\.md: has changed since the run"):
        export("unpatched")
    job("playbook.start_from=moved", "output_dir=rewritten", "n_iterations=0")
    assert f'SKILL.md no longer holds "{WRONG}"' in caplog.text


@pytest.mark.slow
def test_an_export_says_which_files_git_would_skip_in_this_folder(job, monkeypatch):
    job()
    notes = []
    for folder in "agent", "../run":
        monkeypatch.chdir(folder)
        notes.append("`git apply` skips agent/SKILL.md" in export("../run").stderr)
    assert notes == [False, True]


def test_a_datasets_file_that_is_never_sent_is_refused_before_any_call(job):
    with pytest.raises(ConfigError, match=r"agent/SKILL\.md is in none of the agent's requests"):
        job("system_prompt=Hi")
    assert job.server.bodies == []
    with pytest.raises(ConfigError, match=r"system_prompt: .*missing\.md: no such file"):
        job("system_prompt=${file:missing.md}")


@pytest.mark.slow
def test_what_a_patch_cannot_hold_is_announced_and_then_refused(job, capsys):
    job(f"playbook.start_from={write('rules.txt', 'Be kind to everyone.')}", "n_iterations=0")
    assert "A patch cannot hold the agent's rules and edits outside" in "".join(capsys.readouterr())
    with pytest.raises(
        ConfigError, match=r"cannot carry this agent's rules and edits outside playbook\.files"
    ):
        export()


def program(row, llm):
    prompt = Path("prompt.txt").read_text().format(**row)
    body = json.dumps({"model": llm.model, "messages": [{"role": "user", "content": prompt}]}).encode()
    headers = {"Authorization": f"Bearer {llm.api_key}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)
    ) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


@pytest.mark.slow
def test_a_functions_template_goes_from_optimize_to_a_check_that_passes(model_server):
    template = write("prompt.txt", f"You sort tickets.\n{WRONG}\nTicket: {{question}}\nTeam:")
    server = model_server(desk)
    job = program, ROWS, lambda row, output: output == row["answer"]
    models = {"task": server.client(), "reflector": server.client("reflector")}
    settings = {"llm_clients": models, "n_iterations": 4}

    with pytest.raises(ConfigError, match=r"unread\.md is in none"):
        clawloop.optimize(*job, playbook={"files": [write("unread.md", SKILL)]}, **settings)
    assert len(server.bodies) == 6  # the baseline's
    clawloop.optimize(*job, playbook={"files": [template]}, output_dir="run", **settings)
    measured = [body["messages"] for body in server.bodies]
    git("apply", input=export().stdout_bytes)
    assert template.read_text() == f"You sort tickets.\n{RIGHT}\n\n- {RULE}\n\nTicket: {{question}}\nTeam:"
    clawloop.check(*job, min_reward=1, llm_clients=models)
    assert all(body["messages"] in measured for body in server.bodies[-6:])
