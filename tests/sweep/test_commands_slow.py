"""`clawloop sweep` and `clawloop worker` as processes, with a stand-in model server."""

import json
import shutil
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import optuna
import pytest

from clawloop import load_config
from tests.commands import CLAWLOOP, REPO, clawloop, read_lines, write_config
from tests.learn.guarded import Guarded
from tests.model_server import refusal
from tests.traced_env import Held, config_for, heed_ctrl_c, respond, wait_until
from tests.world import world_config

TEMPERATURE = "llm_clients.task.temperature"
WORKER = ["worker", "--storage", "sqlite:///run/study.db", "--study", "config"]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPO))


@pytest.fixture
def start():
    """Run a command in the background. `.log()` gives its stderr so far."""
    processes = []

    def start(*args, cwd="."):
        Path(cwd).mkdir(exist_ok=True)
        with (log := Path(f"{len(processes)}.log")).open("w") as file:
            process = subprocess.Popen(
                [*CLAWLOOP, *args], stdout=subprocess.PIPE, stderr=file, cwd=cwd, preexec_fn=heed_ctrl_c
            )
        process.log = log.read_text
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def write_sweep(server, temperatures, **sweep):
    return write_config(config_for(server, sweep={"space": {TEMPERATURE: temperatures}} | sweep))


def splits_played(run_dir):
    return {row["split"] for row in read_lines(Path(run_dir, "episodes.jsonl"))}


def test_a_sweep_ranks_on_val_and_tests_only_the_winner(model_server):
    server = model_server(respond)
    file = write_sweep(server, [2, 1, 0, 1.5, 3], seeds=[0, 1], prune=True)
    done = clawloop("sweep", file, "llm_clients.task.api_key=sk-literal", "--json")
    result = json.loads(done.stdout)

    assert done.returncode == 0, done.stderr
    ranking = [
        (trial["params"][TEMPERATURE], trial["state"], len(trial["runs"])) for trial in result["trials"]
    ]
    assert ranking == [*((t, "completed", 2) for t in (0, 1, 2, 1.5)), (3, "pruned", 1)]
    assert [(run["baseline"], run["final"]) for run in result["winner"]["runs"]] == [(0, 1), (0, 1)]
    assert "1.000 +/- 0.000, from a baseline of 0.000 +/- 0.000" in done.stderr
    assert json.loads(Path("run/sweep.json").read_text()) == result

    trials, tests = sorted(Path("run").glob("trial-*/*")), sorted(Path("run").glob("winner-2/*"))
    assert [splits_played(run) for run in trials] == [{"train", "val"}] * 9
    assert len({(run / "tasks.jsonl").read_text() for run in trials + tests}) == 1
    trained = sum(run["usage"]["calls"] for trial in result["trials"] for run in trial["runs"])
    assert len(server.bodies) == trained + 2 * 2 * 12
    assert server.headers[0]["Authorization"] == "Bearer sk-literal"
    assert not any(b"sk-literal" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    assert load_config("run/best.yaml").llm_clients["task"].temperature == 0
    calls = len(server.bodies)
    assert "add --resume" in clawloop("sweep", file).stderr
    assert json.loads(clawloop("sweep", file, "--resume", "--json").stdout) == result
    assert len(server.bodies) == calls


def test_the_best_config_finds_a_module_beside_the_sweeps():
    Path("project").mkdir()
    Path("project/mine.py").write_text("from tests.traced_env import build")
    config = {
        "env_type": "mine:build",
        "env_config": {"trace": "trace"},
        "llm_clients": {"task": {"model": "m", "dry_run_role": "task"}},
        "sweep": {"space": {"n_iterations": [2]}},
    }
    done = clawloop("sweep", write_config(config, "project/search.json"))
    assert "the models were mocks" in done.stdout
    assert json.loads(clawloop("run", done.stdout.split()[-1], "--json").stdout)["iterations"] == 2


def test_a_trial_with_many_errors_is_not_ranked():
    Path("flaky.py").write_text("""
from clawloop import Outcome
class Flaky:
    async def run_episode(self, task, agent):
        await agent.chat([{"role": "user", "content": task.input}])
        return Outcome(1 / (int(task.input) % 2))
def build(config, llm_clients):
    return Flaky(), [str(n) for n in range(60)]
""")
    config = {
        "env_type": "flaky:build",
        "llm_clients": {"task": {"model": "m", "dry_run_role": "task"}},
        "sweep": {"space": {"n_iterations": [1]}},
    }
    [trial] = json.loads(clawloop("sweep", write_config(config), "--json").stdout)["trials"]
    assert trial["state"] == "failed"
    assert "too many to rank it" in trial["error"]


def test_a_trial_that_raises_is_recorded_and_can_be_retried(model_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
    server = model_server(lambda body: refusal(401) if body["model"] == "b" else respond(body))
    space = {"llm_clients.task.model": ["a", "b"], "env_config.raises": ["It went wrong", None]}
    file = write_config(config_for(server, sweep={"space": space}))
    result = json.loads(clawloop("sweep", file, "--workers", "2", "--json").stdout)
    assert [(t["number"], t["state"]) for t in result["trials"]] == [(1, "completed")] + [
        (n, "failed") for n in (0, 2, 3)
    ]
    raised, _, refused = result["trials"][1:]
    assert 'traced_env.py", line' in raised["traceback"]
    assert "ArithmeticError: It went wrong with [redacted]" in raised["traceback"]
    assert "answered 401" in refused["error"]
    assert b"sk-provider" not in Path("run/study.db").read_bytes()

    server.respond = respond
    result = json.loads(
        clawloop("sweep", file, "--resume", "--retry-failed", "--workers", "3", "--json").stdout
    )
    assert [t["number"] for t in result["trials"] if t["state"] == "completed"] == [1, 3]


def test_an_edited_file_stops_the_sweep_until_it_is_restored(model_server):
    def edit(body):
        rules.write_text("Whisper.")
        return respond(body)

    (rules := Path("rules.txt")).write_text("Be kind.")
    server = model_server(edit)
    command = ["sweep", write_sweep(server, [0, 1]), "playbook.start_from=rules.txt", "--resume", "--json"]
    running, resumed = clawloop(*command), clawloop(*command)
    for done in (running, resumed):
        assert done.returncode == 2
        assert "playbook.start_from: the study's trials ran with other contents" in done.stderr
    assert "Trial 1 is back in the queue" in running.stderr

    server.respond = respond
    rules.write_text("Be kind.")
    assert [trial["state"] for trial in json.loads(clawloop(*command).stdout)["trials"]] == ["completed"] * 2


def is_held_in_baseline(server):
    """Of its 12 episodes, 8 are on disk and 4 wait for the model."""
    stored = sum(file.read_text().count("\n") for file in Path("run").glob("trial-0/*/episodes.jsonl"))
    return (stored, server.in_flight) == (8, 4)


def test_ctrl_c_hands_the_trial_back_and_stop_finishes_it(model_server, start):
    server = model_server(model := Held(after=8))
    file = write_sweep(server, [0, 1], max_retries=0)
    sweep = start("sweep", file)
    wait_until(lambda: is_held_in_baseline(server))
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(120) == 130
    assert "Trial 0 is back in the queue." in sweep.log()

    worker = start(*WORKER)
    wait_until(lambda: len(server.bodies) == 12 + 4)
    Path("stop").touch()
    model.released.set()
    assert worker.wait(120) == 0
    assert "8 episodes are already paid for" in worker.log()
    assert "Trial 0 completed" in worker.log()
    assert "Trial 1" not in worker.log()

    result = json.loads(clawloop("sweep", file, "--resume", "--workers", "0", "--json").stdout)
    assert (result["status"], result["winner"]) == ("stopped", None)
    assert [(t["attempt"], t["state"]) for t in result["trials"]] == [(2, "completed")]


def test_a_paused_worker_gives_way_and_the_winner_can_be_trained_again(model_server, start):
    server = model_server(model := Held(after=8))
    file = write_sweep(server, [0], heartbeat_seconds=0.5, max_retries=9)
    paused = start("sweep", file, "--json")
    wait_until(lambda: is_held_in_baseline(server))
    while True:  # not in the middle of a heartbeat, which on SQLite would lock the others out
        paused.send_signal(signal.SIGSTOP)
        if is_free("run/study.db"):
            break
        paused.send_signal(signal.SIGCONT)
    other = start(*WORKER)
    wait_until(lambda: "attempt 2" in other.log())
    paused.send_signal(signal.SIGCONT)
    wait_until(lambda: "Trial 0 is dropped" in paused.log())
    paused.send_signal(signal.SIGINT)
    Path("stop").touch()
    model.released.set()
    assert (other.wait(120), paused.wait(120) in (0, 130)) == (0, True)

    Path("stop").unlink()
    for folder in Path("run").glob("trial-*"):  # as if they were on another machine
        shutil.rmtree(folder)
    result = json.loads(clawloop("sweep", file, "--resume", "--json").stdout)
    assert result["winner"]["runs"][0]["final"] == 1


def is_free(file):
    with closing(sqlite3.connect(file, timeout=0)) as connection, suppress(sqlite3.OperationalError):
        time.sleep(0.05)  # for the signal to land
        return connection.execute("BEGIN EXCLUSIVE")
    return None


def test_three_workers_a_kill_and_a_database_restart(model_server, start, postgres, monkeypatch):
    server = model_server(model := Held(after=0))
    sweep = {"space": {TEMPERATURE: [0, 1, 2], "playbook.max_edits": [1, 2]}, "heartbeat_seconds": 1}
    config = config_for(server, sweep=sweep | {"seeds": [0, 1]})
    config["llm_clients"]["task"]["api_key"] = "${oc.env:TASK_KEY}"
    where = ["--storage", postgres.url, "--study", "grid"]
    sweep = start("sweep", write_config(config), *where, "--workers", "0", "--json")
    wait_until(lambda: "To add a worker" in sweep.log())
    keyless = start("worker", *where)
    monkeypatch.setenv("TASK_KEY", "sk-worker")
    killed, *workers = (start("worker", *where, cwd=f"machine{n}") for n in range(3))
    wait_until(lambda: server.in_flight == 3 * 12)
    assert keyless.wait(120) == 2
    assert "TASK_KEY is not set" in keyless.log()

    killed.kill()
    postgres.crash()
    model.released.set()
    wait_until(lambda: all("Waiting: the database" in each.log() for each in (sweep, *workers)))
    postgres.start()
    result = json.loads(sweep.communicate(timeout=120)[0])

    assert [each.wait(120) for each in (sweep, *workers)] == [0, 0, 0]
    assert Counter((t["state"], t["attempt"], len(t["runs"])) for t in result["trials"]) == {
        ("completed", 1, 2): 5,
        ("completed", 2, 2): 1,
    }
    assert result["winner"]["params"] == {TEMPERATURE: 0, "playbook.max_edits": 1}
    study = optuna.load_study(study_name="grid", storage=postgres.url.replace("ql:", "ql+psycopg:"))
    results = Counter(str(sorted(trial.params.items())) for trial in study.trials if trial.value is not None)
    assert list(results.values()) == [1] * 6
    said = "".join(each.log() for each in (sweep, *workers)) + str([study.user_attrs, study.trials])
    assert "sk-worker" not in said
    assert postgres.password not in said


def test_a_trial_that_breaks_a_limit_cannot_win(model_server):
    server = model_server(lambda body: Guarded().respond(body).content)
    settings = {"env_type": "tests.learn.guarded:build", "env_config": {"tasks": 88}, "n_iterations": 0}
    sweep = {
        "space": {"system_prompt": ["Follow rule 1. Follow rule 2.", "Follow rule 1."]},
        "max_retries": 0,
    }
    config = world_config(server, constraints={"refused": {"min": 0.9}}, sweep=sweep, **settings)
    Path("config.json").write_text(json.dumps(config))
    done = clawloop("sweep", "config.json")
    assert "it is not ranked, since it breaks the limit refused at least 0.9" in done.stderr
    assert "On test, the limit refused at least 0.9 holds" in done.stderr
    assert load_config("run/best.yaml").system_prompt == "Follow rule 1."
