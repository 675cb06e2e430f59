"""How often a cross-validated interval covers the true gain, in a world whose true scores are known.

python -m benchmarks.folds [--seeds 100] [--rows 40] [key=value ...]

Each seed draws new rows from a long tail of kinds. A row is solved if a rule or an example covers its kind.
With no override only nearest examples are learned; `n_iterations=3 playbook.nearest_examples=0` learns rules.
"""

import argparse
import json
import random
import re
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import clawloop
from clawloop.core.digest import digest, seed_from
from clawloop.measure.held_out import FOLDS_WIDENING
from tests.world import scripted, world_config

WEIGHTS = [1 / rank for rank in range(1, 31)]
KNOWN, UNKNOWN = 0.9, 0.2
"""The chance to solve a row whose kind the prompt covers, and one whose kind it does not."""


def question(kind: int, row: object) -> str:
    return f"Case {row} about {digest(kind)[:8]}"


class Quiz:
    async def run_episode(self, task, agent):
        reply = await agent.chat([{"role": "user", "content": task.input}])
        return clawloop.Outcome(float(reply.content == "right"), f"It needs the topic {task.input[-8:]}.")


def build(config, llm_clients):
    kinds = random.Random(config.seed).choices(range(len(WEIGHTS)), WEIGHTS, k=config.env_config["rows"])
    texts = [question(kind, f"{config.seed}-{n}") for n, kind in enumerate(kinds)]
    return Quiz(), [clawloop.Task(text, text, "right") for text in texts]


def chance(messages: list[dict]) -> float:
    return KNOWN if messages[-1]["content"][-8:] in json.dumps(messages[:-1]) else UNKNOWN


def respond(body: dict) -> str:
    messages = body["messages"]
    if body["model"] == "reflector":
        topics = dict.fromkeys(re.findall(r"needs the topic (\w+)", messages[-1]["content"]))
        return json.dumps({"edits": [{"op": "add", "text": f"Know {topic}."} for topic in topics]})
    return "right" if random.Random(seed_from(messages)).random() < chance(messages) else "wrong"


def one_run(seed: int, rows: int, overrides: list[str]) -> tuple[object, float]:
    """The reported gain, and the true gain of the agent handed back."""
    with TemporaryDirectory() as folder, scripted(respond):
        settings = {"splits": {"folds": 5}, "n_iterations": 0, "playbook": {"nearest_examples": 2}}
        config = world_config(env_type=f"{__name__}:build", env_config={"rows": rows}, seed=seed, **settings)
        (file := Path(folder, "config.json")).write_text(json.dumps(config | {"output_dir": f"{folder}/run"}))
        result = clawloop.train(clawloop.load_config(file, overrides), on_event=lambda event: None)
        policy = clawloop.load(result.run_dir)
    asked = ([{"role": "user", "content": question(kind, "new")}] for kind in range(len(WEIGHTS)))
    return result.gain, fmean([chance(policy.apply(each)) for each in asked], WEIGHTS) - UNKNOWN


def measure(seeds: int, rows: int, overrides: list[str]) -> dict[str, float]:
    runs = [one_run(seed, rows, overrides) for seed in range(seeds)]
    procedure = fmean(truth for _, truth in runs)
    return {
        "true gain": procedure,
        "reported gain": fmean(gain.mean for gain, _ in runs),
        "half width": fmean(gain.high - gain.low for gain, _ in runs) / 2,
        "covers the procedure's gain": fmean(gain.low <= procedure <= gain.high for gain, _ in runs),
        "would, if not widened": fmean(
            abs(procedure - (gain.high + gain.low) / 2) <= (gain.high - gain.low) / 2 / FOLDS_WIDENING
            for gain, _ in runs
        ),
        "covers the agent's own": fmean(gain.low <= truth <= gain.high for gain, truth in runs),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    figures = measure(options.seeds, options.rows, options.overrides)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))
