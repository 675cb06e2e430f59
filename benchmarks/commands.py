"""The time of each command and Python entry point, on a small and a large file of labelled rows.

python -m benchmarks.commands DATA [--sizes 100 10000]

DATA holds banking77/train.csv. The model is a loopback stand-in that answers at once, with the label of the
last example that it is shown. So the times are clawloop's own. They are CPU seconds of a fresh process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.nearest import shuffled
from tests.model_server import ModelServer

COMMANDS = (
    "--version",
    "envs",
    "schema",
    "validate rows.yaml",
    "probe rows.yaml",
    "run rows.yaml --dry-run",
    "run rows.yaml output_dir=run",
    "run run --resume",
    "eval run",
    "compare rows.yaml run",
    "report run",
    "export run --format python -o agent",
    "sweep rows.yaml output_dir=study budget.max_calls=6000",
)
APPLY = """
import json, time
texts = json.load(open("unseen.json"))
apply([{"role": "user", "content": texts.pop()}])
first = time.process_time()
for text in texts:
    apply([{"role": "user", "content": text}])
each = 1000 * (time.process_time() - first) / len(texts)
print(f"the first call ends at {first:.2f} s, then {each:.1f} ms each")
"""
CONFIG = "import clawloop, yaml\nconfig = yaml.safe_load(open('rows.yaml'))\n"
PROGRAMS = {
    "train": CONFIG + "clawloop.train(clawloop.TrainConfig(**config | {'output_dir': 'trained'}))",
    "optimize": CONFIG
    + """
from benchmarks.function import metric, program
clawloop.optimize(program, "rows.json", metric, llm_clients=config["llm_clients"], output_dir="optimized")
""",
    "load().apply": "import clawloop\napply = clawloop.load('run').apply" + APPLY,
    "the package's apply": "from agent import apply" + APPLY,
}


def respond(body: dict) -> str:
    if body["model"] == "reflector":
        return "- Reply with the label alone."
    shown = [each["content"] for each in body["messages"] if each["role"] == "assistant"]
    return shown[-1] if shown else "card_arrival"


def timed(name: str, *arguments: str) -> None:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, env = used(), os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ran = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=env)
    if ran.returncode:
        raise SystemExit(f"{name} failed:\n{ran.stdout}{ran.stderr}")
    print(f"{used() - before:7.2f} s  {name}  {ran.stdout.strip() if 'apply' in name else ''}", flush=True)


def main(data: Path, sizes: list[int]) -> None:
    rows = [
        {"question": row["text"], "team": row["category"]} for row in shuffled(data / "banking77/train.csv")
    ]
    unseen, server = (
        [row["text"] for row in shuffled(data / "banking77/test.csv")[:200]],
        ModelServer(respond),
    )
    for size in sizes:
        print(f"{size:,} rows")
        with TemporaryDirectory() as folder, chdir(folder):
            Path("rows.json").write_text(json.dumps(rows[:size]))
            Path("unseen.json").write_text(json.dumps(unseen))
            timed(
                "init --from", "-m", "clawloop", "init", "dataset", "--from", "rows.json", "-o", "rows.yaml"
            )
            config = yaml.safe_load(Path("rows.yaml").read_text())
            config["llm_clients"] |= {role: server.client(role) for role in ("task", "reflector")}
            config["sweep"] = {"space": {"playbook.max_tokens": [200, 2000]}}
            Path("rows.yaml").write_text(yaml.safe_dump(config))
            for command in COMMANDS:
                timed(command, "-m", "clawloop", *command.split())
            for name, program in PROGRAMS.items():
                timed(name, "-c", program)
    server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 10_000])
    main(**vars(parser.parse_args()))
