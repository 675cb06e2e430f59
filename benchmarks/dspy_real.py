"""clawloop beside DSPy on real data, with the same model, rows, instructions, grader and embedder.

python -m venv DSPY && DSPY/bin/pip install "dspy==3.4.*" numpy optuna
pip install ".[embed]"
python -m benchmarks.dspy_real DATA FOLDER --dspy DSPY/bin/python --api-base URL --model NAME

DATA holds banking77/, restaurants8k/ and gsm8k/. A key, if the server needs one, is read from
BENCHMARK_API_KEY. clawloop runs the config that `init` writes for the rows, and DSPy gets its inputs. Each
side takes its val out of those rows. The seed draws the train rows and the test rows.

FOLDER keeps each cell's figures and every reply, so a cell that is cut off pays for nothing twice. Calls and
tokens count stored replies too. Seconds are by the wall clock, and so are fair only for a cell with none.
"""

import argparse
import asyncio
import json
import os
import random
import re
import shutil
import subprocess
import time
from itertools import product
from pathlib import Path

import yaml

import clawloop
from benchmarks.nearest import shuffled
from benchmarks.relay import Replies, serving
from clawloop.agent.similarity import unit_rows
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.starter import DataToSurvey, starter_for
from clawloop.envs.dataset.tasks import TaskMaker
from clawloop.llm.vectors import LOCAL_MODEL, as_input, encoder_of, unpacked
from clawloop.runs.journal import read_records

SIDES = ("clawloop", "KNNFewShot", "BootstrapFewShot", "MIPROv2")
MAX_TOKENS = {"banking77": 32, "restaurants8k": 64, "gsm8k": 256}
HELD_OUT, MOST_VAL = 300, 100
"""The rows of restaurants8k that are never trained on, and the most that DSPy takes as val."""
CHAT = "/v1/chat/completions"


def rows_of(folder: Path, size: int, tests: int, seed: int) -> tuple[list[dict], list[dict]]:
    """Return a seed's draw of a data set's train and test rows, as they are."""

    def read(name: str) -> list[dict]:
        random.Random(0).shuffle(rows := [record for _, record in read_records(folder / f"{name}.jsonl")])
        return rows

    match folder.name:
        case "banking77":
            train, test = shuffled(folder / "train.csv"), shuffled(folder / "test.csv")
        case "restaurants8k":
            train, test = (rows := read("slots"))[HELD_OUT:], rows[:HELD_OUT]
        case _:
            train, test = read("train"), read("test")
    return random.Random(seed).sample(train, size), random.Random(seed).sample(test, tests)


def initialised(folder: Path, train: list[dict], test: list[dict]) -> dict:
    """Write the rows, and return the config that `init` writes for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = yaml.safe_load(starter_for(DataToSurvey(str(folder / "train.jsonl")), folder).config)
    config["env_config"] |= {key: str(folder / config["env_config"][key]) for key in ("path", "test_path")}
    return config


def run_clawloop(config: dict, job: dict, replies: Replies, folder: Path) -> dict:
    with serving({CHAT: replies}) as address:
        client = {"model": job["model"], "api_base": f"{address}/v1", "timeout": 3600}
        clients = {
            "task": client | {"temperature": 0, "max_tokens": job["max_tokens"]},
            "reflector": client | {"temperature": 0.7, "max_tokens": 400},
        }
        own = {"llm_clients": config["llm_clients"] | clients, "output_dir": str(folder), "seed": job["seed"]}
        own |= {"max_concurrency": job["threads"]} | ({"n_iterations": 0} if job["no_rules"] else {})
        result = clawloop.train(clawloop.TrainConfig(**config | own))
    if result.final is None:
        raise SystemExit(f"{folder}: {result.message}")
    tests = [each for _, each in read_records(folder / "episodes.jsonl") if each["split"] == "test"]
    return {
        "test": result.final.reward,
        "baseline": result.baseline.reward,
        "no model": result.no_model.reward,
        "calls to learn": result.usage.calls - sum(each["usage"]["calls"] for each in tests),
    }


def run_dspy(config: dict, job: dict, replies: Replies, folder: Path) -> dict:
    settings = DatasetConfig(**config["env_config"])
    tasks = TaskMaker(settings, grader := settings.make_grader({})).tasks()
    by_input, figures = {task.input.strip(): task for task in tasks}, {}

    def in_fields(task: clawloop.Task) -> dict:
        reasoning, _, answer = (task.reply or task.answer).rpartition("\nAnswer: ")
        return {"question": task.input, "answer": answer} | ({"reasoning": reasoning} if reasoning else {})

    def embed(texts: list[str]) -> list[list[float]]:
        inputs = [as_input(text.removeprefix("question: ")) for text in texts]
        return unit_rows(unpacked(encoder_of(LOCAL_MODEL).encode(inputs))).tolist()

    routes = {
        CHAT: replies,
        "/embed": embed,
        "/grade": lambda body: asyncio.run(grader.grade(by_input[body[0].strip()], body[1], False)).reward,
        "/learned": lambda _: figures.update({"calls to learn": replies.spent["calls"]}),
        "/tested": lambda reward: figures.update(test=reward),
    }
    rows, test = ([in_fields(t) for t in tasks if (t.split == "test") == tested] for tested in (False, True))
    val = min(MOST_VAL, len(rows) // 4)
    job = job | {"prompt": config["system_prompt"], "labels": settings.labels}
    job |= {"train": rows[val:], "val": rows[:val], "test": test}
    folder.mkdir()
    with serving(routes) as address, (folder / "log.txt").open("w") as log:
        ran = subprocess.run(
            [job["dspy"], "-I", str(Path(__file__).with_name("dspy_side.py"))],
            input=json.dumps(job | {"referee": address}),
            text=True,
            stdout=log,
            stderr=log,
            env=os.environ | {"DSPY_CACHEDIR": str(folder)},
        )
    if ran.returncode:
        raise SystemExit(f"DSPy failed; see {folder / 'log.txt'}")
    return dict(reversed(figures.items()))


def main(options: argparse.Namespace) -> None:
    root = options.folder.absolute() / re.sub(r"\W", "-", options.model)
    for task, size, seed, side in product(options.tasks, options.sizes, options.seeds, options.sides):
        name = side + "-no-rules" * (options.no_rules and side == "clawloop")
        cell = root / f"{task}-{size}-{options.test}-{seed}" / name
        if not (file := cell.with_suffix(".json")).exists():
            config = initialised(cell.parent, *rows_of(options.data / task, size, options.test, seed))
            job = {key: getattr(options, key) for key in ("model", "threads", "dspy", "no_rules")}
            job |= {"side": side, "seed": seed, "max_tokens": MAX_TOKENS[task]}
            shutil.rmtree(cell, ignore_errors=True)  # it starts again, from the stored replies
            replies, started = Replies(options.api_base, root / "replies"), time.monotonic()
            figures = (run_clawloop if side == "clawloop" else run_dspy)(config, job, replies, cell)
            file.write_text(json.dumps(figures | replies.spent | {"seconds": time.monotonic() - started}))
        figures = ", ".join(
            f"{key} {round(value, 3):,}" for key, value in json.loads(file.read_text()).items()
        )
        print(f"{task}, {size} rows, seed {seed}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dspy", default="python", help="the Python of DSPy's environment")
    parser.add_argument("--api-base", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--tasks", nargs="+", choices=MAX_TOKENS, default=list(MAX_TOKENS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 300, 1500])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--test", type=int, default=HELD_OUT, help="the number of test rows")
    parser.add_argument("--no-rules", action="store_true", help="clawloop only chooses examples and a hold")
    parser.add_argument("--threads", type=int, default=4)
    main(parser.parse_args())
