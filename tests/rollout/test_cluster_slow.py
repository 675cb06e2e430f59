"""Real Dask clusters on 127.0.0.1. Every process that is started here is refused any other address."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
from distributed.comm import connect

from clawloop import TrainConfig, load, train
from clawloop.rollout.cluster.engine import loopback_cluster
from tests.commands import CLAWLOOP, REPO, clawloop, read_lines, write_config
from tests.llm.billing import PRICES, Provider
from tests.model_server import refusal
from tests.traced_env import Held, config_for, heed_ctrl_c, respond, traced, wait_until

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(autouse=True)
def sockets(tmp_path, monkeypatch):
    """Gives the ids of the processes that have used a socket."""
    log = tmp_path / "sockets.log"
    log.touch()
    monkeypatch.setenv("SOCKET_LOG", str(log))
    guard = Path(__file__).with_name("loopback_only")
    monkeypatch.setenv("PYTHONPATH", f"{guard}{os.pathsep}{REPO}")
    monkeypatch.syspath_prepend(guard)  # for workers that this process starts, which are given its sys.path
    yield lambda: {int(pid) for pid in log.read_text().split()[::2]}
    assert set(log.read_text().split()[1::2]) == {"127.0.0.1"}


@pytest.fixture
def start():
    processes = []

    def start(*command, **options):
        processes.append(
            subprocess.Popen(list(map(str, command)), text=True, preexec_fn=heed_ctrl_c, **options)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


class Cluster:
    """Started with Dask's own commands, as a user's is."""

    def __init__(self, start):
        self._start = start
        command = ["distributed.cli.dask_scheduler", "--port", 0, "--scheduler-file", "scheduler.json"]
        self.scheduler = start(sys.executable, "-m", *command, *LOOPBACK, **QUIET)
        file = Path("scheduler.json")
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.rollout = {"engine": "dask", "address": json.loads(file.read_text())["address"]}

    def add_worker(self, name, folder=".", **variables):
        log = Path(f"{name}.log")
        with log.open("w") as file:
            worker = self._start(
                *(sys.executable, "-m", "distributed.cli.dask_worker", self.rollout["address"], *LOOPBACK),
                *("--name", name, "--nthreads", 1, "--no-nanny", "--local-directory", Path.cwd()),
                cwd=folder,
                env=os.environ | variables,
                stderr=file,
            )
        worker.registered = lambda: "Registered to" in log.read_text()
        return worker


def run_in_background(start, config):
    with Path("run.log").open("w") as log:
        return start(*CLAWLOOP, "run", write_config(config), "--json", stdout=subprocess.PIPE, stderr=log)


def episodes_of(run):
    rows = [row | {"seconds": 0} for row in read_lines(f"{run}/episodes.jsonl")]
    return sorted(rows, key=json.dumps)


def local_result(model_server):
    config = config_for(model_server(respond), output_dir="local", env_config={"trace": os.devnull})
    return train(TrainConfig(**config)).model_dump(mode="json") | {"run_dir": "run"}


def have_ended(processes):
    return not psutil.wait_procs(processes, timeout=0.1)[1] or all(
        not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes
    )


def test_workers_choose_the_same_nearest_examples(model_server):
    server = model_server(lambda body: str(len(body["messages"])))
    rows = [{"question": f"Case {n}", "answer": "5"} for n in range(24)]
    config = {
        "env_type": "dataset",
        "env_config": {"path": str(Path(write_config(rows, "rows.json")).absolute())},
        "llm_clients": {"task": server.client("m")},
        "rollout": {"engine": "dask", "workers": 1},
    }
    result = train(TrainConfig(**config, playbook={"nearest_examples": 2}, n_iterations=0))
    assert (result.baseline.reward, result.final.reward, result.final.n) == (0, 1, 6)
    assert all(load(result.run_dir).apply(b["messages"][-1:]) == b["messages"] for b in server.bodies[6:])


def test_a_loopback_cluster_gives_the_local_result(model_server, sockets):
    async def slowly(body):
        journalled.append(len(read_lines("run/calls.jsonl")) >= len(server.bodies))
        await asyncio.sleep(0.05)
        return respond(body)

    journalled, server = [], model_server(slowly)
    rollout = {"engine": "dask", "workers": 2}
    config = config_for(server, rollout=rollout, max_concurrency=6, env_config={"forking_task": "t0"})
    config["llm_clients"]["task"]["api_key"] = "sk-literal"
    # A script as people write them: its own builder, and no `__main__` guard.
    Path("script.py").write_text(
        "import clawloop, tests.traced_env\n"
        "clawloop.register_env('mine')(lambda *given: tests.traced_env.build(*given))\n"
        f"print(clawloop.train(clawloop.TrainConfig(**{config | {'env_type': 'mine'}})).model_dump_json())"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == local_result(model_server)
    assert json.loads(done.stdout)["gain"]["mean"] == 1
    assert episodes_of("run") == episodes_of("local")
    assert "distributed" not in done.stderr
    coordinator, *workers = traced("build")
    assert sorted(workers) == sorted(set(traced("play")))
    assert len(workers) == 2
    assert sorted(traced("close")) == sorted(traced("build"))
    assert 2 < server.most_in_flight <= 6
    assert all(journalled)
    assert server.headers[0]["Authorization"] == "Bearer sk-literal"
    assert sockets() > {coordinator, *workers}
    assert not any(map(psutil.pid_exists, workers))


def test_a_task_that_cannot_be_sent_is_explained(model_server):
    Path("locked.py").write_text(
        "import dataclasses, threading, tests.traced_env\n"
        "def build(*given):\n"
        "    adapter, tasks = tests.traced_env.build(*given)\n"
        "    return adapter, [dataclasses.replace(t, metadata={'lock': threading.Lock()}) for t in tasks]\n"
    )
    rollout = {"engine": "dask", "workers": 1}
    config = config_for(model_server(respond), rollout=rollout, env_type="locked:build")
    done = clawloop("eval", write_config(config))
    assert done.returncode == 2, done.stderr
    assert "a task or env_config cannot be sent to workers (TypeError: cannot pickle" in done.stderr


def test_an_episode_that_kills_workers_takes_no_other_along(model_server):
    rollout = {"engine": "dask", "workers": 1}
    config = config_for(model_server(respond), rollout=rollout, env_config={"fatal_task": "t7"})
    done = clawloop("eval", write_config(config), "--split", "all", "--json")
    assert (json.loads(done.stdout)["n"], json.loads(done.stdout)["errors"]) == (35, 1), done.stderr
    assert "3 workers died running it" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_cluster_ends_with_its_coordinator(model_server, start, stop):
    server = model_server(Held(after=6))
    run = run_in_background(start, config_for(server, rollout={"engine": "dask", "workers": 1}))
    wait_until(lambda: len(server.bodies) == 12)
    family = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(stop)
    assert run.wait(120) == (130 if stop == signal.SIGINT else -stop)
    wait_until(lambda: have_ended(family))
    assert sum(row["usage"].get("calls", 0) for row in read_lines("run/calls.jsonl")) == 12
    assert "Traceback" not in Path("run.log").read_text()
    if stop == signal.SIGINT:
        assert sorted(traced("close")) == sorted(traced("build"))


def test_workers_come_and_go_on_a_joined_cluster(model_server, start, monkeypatch):
    cluster, model = Cluster(start), Held(after=12 + 4)  # the baseline and the practice
    server = model_server(model)
    config = config_for(server, rollout=cluster.rollout)
    config["llm_clients"]["task"]["api_key"] = "${oc.env:TASK_KEY}"
    monkeypatch.setenv("TASK_KEY", "sk-coordinator")
    run = run_in_background(start, config)
    wait_until(lambda: "has no worker" in Path("run.log").read_text())
    first = cluster.add_worker("first", TASK_KEY="sk-first")
    wait_until(lambda: any(body["model"] == "reflector" for body in server.bodies))
    monkeypatch.delenv("TASK_KEY")
    late, _ = cluster.add_worker("late", TASK_KEY="sk-late"), cluster.add_worker("keyless")
    wait_until(lambda: late.pid in traced("build") and "keyless" in Path("run.log").read_text())
    server.respond = held = Held(after=0)
    model.released.set()
    wait_until(lambda: server.in_flight >= 4)
    first.kill()
    wait_until(lambda: "Lost worker first" in Path("run.log").read_text())
    held.released.set()

    result, expected = json.loads(run.communicate(timeout=120)[0]), local_result(model_server)
    assert result | {"usage": None} == expected | {"usage": None}
    assert episodes_of("run") == episodes_of("local")
    assert expected["usage"]["calls"] < result["usage"]["calls"] == len(server.bodies)
    keys = {headers.get("Authorization") for headers in server.headers}
    assert keys == {"Bearer sk-first", "Bearer sk-late", None}
    assert "TASK_KEY is not set" in Path("run.log").read_text()


def test_budgets_keys_and_health_on_a_joined_cluster(model_server, start):
    cluster = Cluster(start)
    workers = [cluster.add_worker("a"), cluster.add_worker("b"), cluster.add_worker("c", TRACED_ENV_SICK="1")]
    wait_until(lambda: all(worker.registered() for worker in workers))

    def fail_four_tasks(body):
        return refusal(500) if body in server.bodies[:4] else respond(body)

    server = model_server(fail_four_tasks)
    config = config_for(server, rollout=cluster.rollout, budget={"max_calls": 17})
    config["llm_clients"]["task"]["api_key"] = "sk-literal"
    done = clawloop("eval", write_config(config), "--json")
    assert json.loads(done.stdout)["status"] == "budget_exhausted"
    assert len(server.bodies) == json.loads(done.stdout)["usage"]["calls"] == 17
    assert Counter(traced("play")) == {workers[0].pid: 6, workers[1].pid: 6}
    assert "the sandbox is down. The run goes on without this worker" in done.stderr
    assert "task.api_key: a literal key is not sent" in done.stderr
    assert not any("Authorization" in headers for headers in server.headers)

    server.respond = Held(after=0)
    run = run_in_background(start, config | {"budget": {}})
    wait_until(lambda: server.in_flight == 12)
    run.kill()
    wait_until(lambda: server.in_flight == 0 and sorted(traced("close")) == sorted(traced("build")))


def test_a_worker_with_a_wrong_key_is_left_out_unless_it_is_the_last(model_server, start, monkeypatch):
    cluster = Cluster(start)
    workers = [cluster.add_worker(name, TASK_KEY=f"sk-{name}") for name in ("right", "wrong")]
    wait_until(lambda: all(worker.registered() for worker in workers))
    server = model_server(
        lambda body: respond(body) if server.headers[-1]["Authorization"] == key else refusal(401)
    )
    config = config_for(server, rollout=cluster.rollout)
    config["llm_clients"]["task"]["api_key"] = "${oc.env:TASK_KEY}"
    monkeypatch.setenv("TASK_KEY", "sk-coordinator")

    key = "Bearer sk-right"
    done = clawloop("eval", write_config(config), "--split", "all", "--json")
    assert (done.returncode, json.loads(done.stdout)["n"], json.loads(done.stdout)["errors"]) == (0, 36, 0)
    assert "Error: worker wrong (" in done.stderr
    assert "api_key). The run goes on without this worker" in done.stderr

    key = "Bearer sk-new"
    done = clawloop("eval", write_config(config), "--json")
    assert done.returncode == 1
    assert "check the API key" in json.loads(done.stdout)["message"]


def test_unfit_workers_are_named(model_server, start):
    cluster = Cluster(start)
    for folder, count in ((".", "36"), ("other", "37"), ("bare", None), ("old", "36")):
        Path(folder).mkdir(exist_ok=True)
        if count:
            Path(folder, "count.txt").write_text(count)
    Path("old/clawloop").mkdir()
    Path("old/clawloop/__init__.py").write_text("__version__ = '0.0.1'")
    workers = [cluster.add_worker(name, name) for name in ("other", "bare", "old")]
    wait_until(lambda: all(worker.registered() for worker in workers))

    server = model_server(respond)
    config = config_for(server, rollout=cluster.rollout, env_config={"count_in_file": True})
    done = clawloop("run", write_config(config))
    bare, old, other = done.stderr.splitlines()[-3:]
    assert done.returncode == 2
    assert "worker bare (tcp://127.0.0.1:" in bare
    assert "count.txt" in bare
    assert "worker old (" in old
    assert "has clawloop 0.0.1, not" in old
    assert "worker other (" in other
    assert "its tasks are not the coordinator's" in other
    assert not server.bodies
    assert not Path("run").exists()


def test_an_empty_or_absent_cluster_fails_the_run(model_server, start, monkeypatch):
    cluster = Cluster(start)
    config = config_for(model_server(respond), rollout=cluster.rollout | {"worker_timeout": 0.1})
    assert "had no fit worker for 0.1 s" in train(TrainConfig(**config)).message
    cluster.scheduler.kill()
    cluster.scheduler.wait()
    monkeypatch.setattr("clawloop.rollout.cluster.engine.CONNECT_SECONDS", 0.2)
    assert "no Dask scheduler answers at" in train(TrainConfig(**config)).message


def test_max_usd_holds_across_workers_and_past_one_that_dies(model_server):
    def length(body):
        if len(server.bodies) == 3:
            os.kill(traced("play")[0], signal.SIGKILL)
        return 2000

    server = model_server(provider := Provider(length, respond, delay=0.05))
    config = config_for(server, rollout={"engine": "dask", "workers": 2}, budget={"max_usd": 0.7})
    config["llm_clients"] = {"task": server.client("task", **PRICES)}
    done = clawloop("eval", write_config(config), "--split", "all", "--json")
    assert json.loads(done.stdout)["status"] == "budget_exhausted"
    assert 0.4 < provider.usd <= 0.7


def test_a_loopback_cluster_takes_only_its_own_certificate():
    async def main():
        async with loopback_cluster(1) as (address, own):
            with pytest.raises(OSError, match=r"closed|Timed out"):
                await connect(address.replace("tls:", "tcp:"), timeout=1)
            context = own.get_connection_args("client")
            (await connect(address, **context)).abort()
            return context["require_encryption"]

    assert asyncio.run(main())
