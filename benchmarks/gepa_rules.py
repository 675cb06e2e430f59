"""Rules learned for a real model, beside GEPA with the same calls and beside all the rules that were offered.

pip install gepa==0.1.4
python -m benchmarks.gepa_rules DATA FOLDER --agent URL --reflector URL [--tasks teams] [--sides gepa]

DATA holds banking77/train.csv. Each URL is an OpenAI-compatible server on this machine, like `clawloop serve`
with a local model. A key, if they need one, is read from BENCHMARK_API_KEY.
Replies are stored in FOLDER, so nothing is generated twice. A stored reply still counts as a call.
"""

import argparse
import asyncio
import json
import shutil
from itertools import product
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import aiohttp
from aiohttp import web

import clawloop
from benchmarks.relay import HEADERS
from benchmarks.rule_tasks import TASKS, TEST
from clawloop.agent.playbook import Rule, listed
from clawloop.core.digest import digest
from clawloop.core.files import write_atomically
from clawloop.learn.budget import spare_calls
from clawloop.llm.protocol import Reply
from tests.model_server import ModelServer

GEPA = {"reflection_minibatch_size": 6, "cache_evaluation": True, "val": 20}
"""In the simulated worlds, these served GEPA best on a budget this small."""
SIDES = ("start", "constant", "all-rules", "clawloop-scripted", "gepa-scripted", "clawloop", "gepa")


def models(task, seed: int, urls: dict[str, str], folder: Path):
    """Return the function that answers for the agent, the real reflector and the scripted one."""

    async def respond(body: dict):
        report = "\n".join(message["content"] for message in body["messages"])
        if body["model"] == "scripted":
            rules = list(dict.fromkeys(task.advise(report)))
            if "```" not in report:
                return json.dumps({"edits": [{"op": "add", "text": rule} for rule in rules]})
            prompt = report.split("```")[1].strip()
            return "\n".join(["```", prompt, *(f"- {rule}" for rule in rules if rule not in prompt), "```"])
        body = {key: value for key, value in body.items() if key != "seed"}
        body |= {"seed": seed} if body["model"] == "reflector" else {}
        if not (file := folder / f"{digest(body)}.json").exists():
            url = f"{urls[body['model']]}/chat/completions"
            async with aiohttp.request(
                "POST", url, json=body, headers=HEADERS, timeout=aiohttp.ClientTimeout()
            ) as response:
                response.raise_for_status()
                write_atomically(file, [json.dumps(await response.json() | {"request": body}).encode()])
        return web.json_response(json.loads(file.read_text()))

    return respond


def constant(task) -> float:
    """Return the best score of an agent that always gives the same reply."""

    async def score(text: str) -> float:
        async def chat(messages):
            return Reply.from_message({"content": text})

        tests = [each for each in task.tasks if each.split == "test"]
        return fmean([(await task.run_episode(each, SimpleNamespace(chat=chat))).reward for each in tests])

    return max((asyncio.run(score(text)) for text in task.constants), default=0.0)


def run(side: str, task, seed: int, calls: int, server: ModelServer, folder: Path) -> dict:
    """`calls` are for learning. Neither side's tests count."""
    if side == "constant":
        return {"test": constant(task)}
    clawloop.ENV_BUILDERS["rules"] = lambda config, clients: (task, task.tasks)
    shutil.rmtree(folder, ignore_errors=True)
    reflector = server.client(
        "scripted" if side.endswith("scripted") else "reflector",
        temperature=0.7,
        max_tokens=512,
        timeout=7200,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    agent = server.client("agent", temperature=0, max_tokens=task.max_tokens, timeout=7200)
    rules = listed([Rule(id="", text=text) for text in task.rules])
    config = {
        "env_type": "rules",
        "system_prompt": f"{task.prompt}\n\n{rules}" if side == "all-rules" else task.prompt,
        "llm_clients": {"task": agent, "reflector": reflector},
        "playbook": {"max_examples": 0},
        "seed": seed,
        "output_dir": str(folder),
    }
    if side.startswith("gepa"):
        from benchmarks.gepa_side import run_gepa

        return asyncio.run(run_gepa(clawloop.TrainConfig(**config), calls, **GEPA))
    if not side.startswith("clawloop"):
        result = clawloop.train(clawloop.TrainConfig(**config, n_iterations=0), on_event=lambda event: None)
        return {"test": result.baseline.reward}
    tests = 2 * TEST * task.calls
    budget = {"max_calls": calls + tests + spare_calls(calls + tests, TEST)}
    result = clawloop.train(clawloop.TrainConfig(**config, budget=budget))
    episodes = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    spent = result.usage.calls - sum(each["usage"]["calls"] for each in episodes if each["split"] == "test")
    return {"test": result.final.reward, "calls": spent, "prompt": clawloop.load(folder).playbook.text}


def main(
    data: Path, folder: Path, tasks: list[str], sides: list[str], seeds: list[int], calls: int, **urls: str
) -> None:
    (replies := folder / "replies").mkdir(parents=True, exist_ok=True)
    for name, side in product(tasks, sides):
        task, runs = TASKS[name](data), []
        for seed in seeds if side.startswith(("clawloop", "gepa")) else [0]:
            if not (file := folder / f"{name}-{side}-{calls}-{seed}.json").exists():
                server = ModelServer(models(task, seed, urls, replies / name))
                (replies / name).mkdir(exist_ok=True)
                file.write_text(json.dumps(run(side, task, seed, calls, server, file.with_suffix(""))))
                server.stop()
            runs.append(json.loads(file.read_text()))
        scores = [each["test"] for each in runs]
        each_seed = ", ".join(f"{each['test']:.2f} after {each.get('calls', 0)} calls" for each in runs)
        print(f"{name}, {side}: {fmean(scores):.3f} ({each_seed})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--agent", required=True)
    parser.add_argument("--reflector", required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--calls", type=int, default=120)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    main(**vars(parser.parse_args()))
