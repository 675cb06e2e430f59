"""clawloop beside DSPy on real data, with the same model, rows, instructions, grader and embedder.

python -m venv DSPY && DSPY/bin/pip install "dspy==3.4.*" numpy optuna
pip install ".[embed]"
python -m benchmarks.dspy_real DATA FOLDER --dspy DSPY/bin/python --api-base URL --model NAME

DATA holds banking77/, restaurants8k/ and gsm8k/. A key, if the server needs one, is read from
BENCHMARK_API_KEY. Each run is stored in FOLDER, and what is already there is not run again. Times are by the
wall clock, and include one pass over test for DSPy and two for clawloop.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from pathlib import Path

import clawloop
from benchmarks import gepa_real
from clawloop.agent.similarity import unit_rows
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.tasks import TaskMaker
from clawloop.llm.vectors import LOCAL_MODEL, as_input, encoder_of, unpacked
from clawloop.runs.journal import read_records

SIDES = ("clawloop", "KNNFewShot", "BootstrapFewShot", "MIPROv2")
MOST_VAL = 100


def banking77(data: Path, tested: int) -> tuple[list[dict], list[dict], dict]:
    train, test, settings = gepa_real.banking77(data)
    labels = sorted({row["answer"] for row in train})
    prompt = settings["prompt"] + "".join(f"\n- {label}" for label in labels)
    return train, test[:tested], settings | {"prompt": prompt, "grader": "label", "labels": labels}


def restaurants8k(data: Path, tested: int) -> tuple[list[dict], list[dict], dict]:
    train, test, settings = gepa_real.restaurants8k(data)
    rows = test + train
    return rows[tested:], rows[:tested], settings


def gsm8k(data: Path, tested: int) -> tuple[list[dict], list[dict], dict]:
    def read(name: str) -> list[dict]:
        rows = [record for _, record in read_records(data / f"{name}.jsonl")]
        rows = random.Random(0).sample(rows, len(rows))
        return [row | {"answer": re.sub("<<.*?>>", "", row["answer"])} for row in rows]

    prompt = "Solve the problem step by step, and end with the number."
    settings = {"prompt": prompt, "grader": "number", "answer_after": "####", "max_tokens": 320}
    return read("train"), read("test")[:tested], settings


TASKS = {task.__name__: task for task in (banking77, restaurants8k, gsm8k)}


def run_clawloop(job: dict, env_config: dict, folder: Path, calls: int) -> dict:
    client = {"model": job["model"], "api_base": job["api_base"]}
    client |= {"api_key": "${oc.env:BENCHMARK_API_KEY}"} if "BENCHMARK_API_KEY" in os.environ else {}
    config = clawloop.TrainConfig(
        env_type="dataset",
        env_config=env_config,
        system_prompt=job["prompt"],
        llm_clients={
            "task": client | {"temperature": 0, "max_tokens": job["max_tokens"]},
            "reflector": client | {"temperature": 0.7, "max_tokens": 400},
            "embedder": {"provider": "local", "model": LOCAL_MODEL},
        },
        budget={"max_calls": calls + 2 * len(job["test"])},
        max_concurrency=job["threads"],
        seed=job["seed"],
        output_dir=str(folder),
    )
    result = clawloop.train(config, resume=True)
    if result.final is None:
        raise SystemExit(f"{folder}: {result.message}")
    tests = [each for _, each in read_records(folder / "episodes.jsonl") if each["split"] == "test"]
    return {
        "test": result.final.reward,
        "baseline": result.baseline.reward,
        "nearest examples": result.nearest_examples,
        "calls to learn": result.usage.calls - sum(each["usage"]["calls"] for each in tests),
        "calls to test": result.final.n,
    }


@contextmanager
def referee(env_config: dict) -> Iterator[str]:
    """Serve clawloop's grader and embedder to DSPy on loopback, and yield the address."""
    config = DatasetConfig(**env_config)
    grader = config.make_grader({})
    tasks = {task.input.strip(): task for task in TaskMaker(config, grader).tasks()}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/embed":
                texts = [as_input(text.removeprefix("question: ")) for text in body]
                answer = unit_rows(unpacked(encoder_of(LOCAL_MODEL).encode(texts))).tolist()
            else:
                answer = asyncio.run(grader.grade(tasks[body[0].strip()], body[1], False)).reward
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *args: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_dspy(job: dict, env_config: dict, folder: Path, python: str) -> dict:
    def in_fields(row: dict) -> dict:
        reasoning, mark, answer = row["answer"].rpartition("####")
        return row | {"reasoning": reasoning.strip(), "answer": answer.strip()} if mark else row

    folder.mkdir(exist_ok=True)
    job = job | {split: [*map(in_fields, job[split])] for split in ("train", "val", "test")}
    with referee(env_config) as address, (folder / "log.txt").open("w") as log:
        job |= {"referee": address, "output": str(output := folder / "figures.json")}
        command = [python, "-I", str(Path(__file__).with_name("dspy_side.py"))]
        environment = os.environ | {"DSPY_CACHEDIR": str(folder)}
        ran = subprocess.run(
            command, input=json.dumps(job), text=True, stdout=log, stderr=log, env=environment
        )
    if ran.returncode:
        raise SystemExit(f"DSPy failed; see {folder / 'log.txt'}")
    return json.loads(output.read_text())


def main(options: argparse.Namespace) -> None:
    (folder := options.folder.absolute() / re.sub(r"\W", "-", options.model)).mkdir(
        parents=True, exist_ok=True
    )
    for task, size, seed, side in product(options.tasks, options.sizes, options.seeds, options.sides):
        rows, test, settings = TASKS[task](options.data / task, options.test)
        rows = random.Random(seed).sample(rows, size + min(MOST_VAL, size // 2))
        splits, name = {"train": rows[:size], "val": rows[size:], "test": test}, f"{task}-{size}-{seed}"
        env_config = {key: settings[key] for key in ("grader", "answer_after") if key in settings}
        for key, split in (("path", "train"), ("val_path", "val"), ("test_path", "test")):
            env_config[key] = str(file := folder / f"{name}.{split}.jsonl")
            file.write_text("".join(json.dumps(row) + "\n" for row in splits[split]))
        job = {"labels": None, **settings, **splits, "side": side, "seed": seed}
        job |= {key: getattr(options, key) for key in ("model", "api_base", "threads")}
        if not (file := folder / f"{name}-{side}.json").exists():
            run, last = (run_clawloop, options.calls) if side == "clawloop" else (run_dspy, options.dspy)
            started = time.monotonic()
            figures = run(job, env_config, file.with_suffix(""), last)
            file.write_text(json.dumps(figures | {"seconds": time.monotonic() - started}))
        figures = ", ".join(f"{key} {value:.4g}" for key, value in json.loads(file.read_text()).items())
        print(f"{task}, {size} rows, seed {seed}, {side}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dspy", required=True, help="the Python of DSPy's environment")
    parser.add_argument("--api-base", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 300, 1500])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--test", type=int, default=300, help="the number of test rows")
    parser.add_argument("--calls", type=int, default=1000, help="clawloop's budget for learning")
    parser.add_argument("--threads", type=int, default=4)
    main(parser.parse_args())
