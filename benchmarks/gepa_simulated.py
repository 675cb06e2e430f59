"""clawloop beside GEPA in simulated worlds: the share of the possible gain for a budget, and speed.

pip install gepa==0.1.4
python -m benchmarks.gepa_simulated score [--family overlap] [--seeds 50] [--budgets 100] [--sides clawloop]
python -m benchmarks.gepa_simulated speed
python -m benchmarks.gepa_simulated size

Reflections count as calls; test episodes do not. clawloop runs on its defaults. GEPA gets, for each budget,
the settings that did best over the worlds on other seeds. The reflector only ever adds lines, which clawloop
receives one by one and GEPA as one new prompt; a real one could also delete, so this favours clawloop.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # there is a process for each core

import clawloop
from benchmarks.more_worlds import FAMILIES, labels
from benchmarks.worlds import World
from tests.world import scripted

START, TEST_TASKS = "Resolve the case.", 8
WORLDS = {name: make for family in FAMILIES.values() for name, make in family.items()}
NO_GAIN = "nothing helps"
GEPA_GRID = list(product((3, 6, 12), ("pareto", "current_best"), (10, 20, 60)))
TUNING_SEEDS = range(900, 906)


class Score(NamedTuple):
    share: float
    harmful_lines: int
    lines: int
    calls: int = 0


class Cases:
    def __init__(self, world: World) -> None:
        self._world = world

    async def run_episode(self, task: clawloop.Task, agent: clawloop.Agent) -> clawloop.Outcome:
        reply = await agent.chat([{"role": "user", "content": task.input}])
        return clawloop.Outcome(self._world.reward(reply.content), self._world.feedback(reply.content))


def config_for(
    world: World, calls: int, folder: str, n_test: int = TEST_TASKS, **more
) -> clawloop.TrainConfig:
    rows = [(row, None) for row in world.rows] + [(row, "test") for row in world.draw(n_test)]
    tasks = [clawloop.Task(row["question"], row["question"], split=split) for row, split in rows]
    clawloop.ENV_BUILDERS["world"] = lambda config, clients: (Cases(world), tasks)
    return clawloop.TrainConfig(
        env_type="world",
        system_prompt=START,
        llm_clients={role: {"model": role} for role in ("task", "reflector")},
        budget={"max_calls": calls + 2 * n_test + 2},
        seed=world.seed,
        output_dir=folder,
        **{"playbook": {"max_examples": 0}} | more,
    )


def models_of(world: World):
    def respond(body: dict) -> str:
        text = "\n".join(str(message["content"]) for message in body["messages"])
        if body["model"] == "task":
            return world.answer(text, body["messages"][-1]["content"])
        if len(body["messages"]) == 1:
            return rewritten(world, text)
        return json.dumps({"edits": [{"op": "add", "text": line} for line in world.advise(text)]})

    return respond


def rewritten(world: World, request: str) -> str:
    """The reflector's advice in GEPA's format: the whole prompt, between fences."""
    return "\n".join(["```", request.split("```")[1].strip(), *world.advise(request), "```"])


def score_of(world: World, prompt: str) -> Score:
    return Score(world.share_of_gain(prompt), *world.junk(prompt))


def run_clawloop(name: str, seed: int, calls: int) -> Score:
    world = WORLDS[name](seed)
    with scripted(models_of(world)), TemporaryDirectory() as folder:
        result = clawloop.train(config_for(world, calls, folder), on_event=lambda event: None)
        prompt = clawloop.load(folder).playbook.text
    assert result.status != "failed", result.message
    spent = result.usage.calls - TEST_TASKS * (1 + bool(prompt))
    return score_of(world, prompt)._replace(calls=spent)


def run_gepa(name: str, seed: int, budgets: Sequence[int], settings: tuple[int, str, int]) -> list[Score]:
    """GEPA does not plan for its budget, so one run gives its best prompt at each."""
    import gepa
    from gepa.core.adapter import EvaluationBatch
    from gepa.strategies.eval_policy import FullEvaluationPolicy

    from benchmarks.gepa_side import Silent

    world, (minibatch, strategy, val) = WORLDS[name](seed), settings
    spent, best_after = 0, {0: START}

    class Adapter:
        propose_new_texts = None

        def evaluate(self, batch, candidate, capture_traces=False):
            nonlocal spent
            spent += len(batch)
            replies = [world.answer(candidate["prompt"], row["question"]) for row in batch]
            return EvaluationBatch(replies, [*map(world.reward, replies)], replies)

        def make_reflective_dataset(self, candidate, batch, components):
            return {
                "prompt": [
                    {"Generated Outputs": reply, "Feedback": world.feedback(reply)} for reply in batch.outputs
                ]
            }

    def reflect(request: str) -> str:
        nonlocal spent
        spent += 1
        return rewritten(world, request)

    def is_spent(state) -> bool:
        best_after[spent] = state.program_candidates[FullEvaluationPolicy().get_best_program(state)]["prompt"]
        return spent >= max(budgets)

    val = min(val, len(world.rows) // 2)
    gepa.optimize(
        {"prompt": START},
        world.rows[val:],
        world.rows[:val],
        adapter=Adapter(),
        reflection_lm=reflect,
        seed=seed,
        reflection_minibatch_size=minibatch,
        candidate_selection_strategy=strategy,
        stop_callbacks=is_spent,
        cache_evaluation=True,
        logger=Silent(),
    )
    return [score_of(world, best_after[max(at for at in best_after if at <= calls)]) for calls in budgets]


def tune_gepa(pool: ProcessPoolExecutor, names: Sequence[str], budgets: Sequence[int]) -> dict[int, tuple]:
    cases = list(product([name for name in names if name != NO_GAIN], TUNING_SEEDS))
    runs = {each: [pool.submit(run_gepa, *case, budgets, each) for case in cases] for each in GEPA_GRID}
    return {
        calls: max(runs, key=lambda each: fmean(run.result()[n].share for run in runs[each]))
        for n, calls in enumerate(budgets)
    }


def score(side: str, names: Sequence[str], seeds: range, budgets: Sequence[int], workers: int) -> None:
    with ProcessPoolExecutor(workers) as pool:
        settings = tune_gepa(pool, names, budgets) if side == "gepa" else {}
        for calls in budgets:
            cases = list(product(names, seeds))
            if side == "gepa":
                runs = [pool.submit(run_gepa, *case, [calls], settings[calls]) for case in cases]
                scores = [run.result()[0] for run in runs]
            else:
                scores = [run.result() for run in [pool.submit(run_clawloop, *c, calls) for c in cases]]
            print(f"\n{side}, {calls} calls", *settings.get(calls, ()))
            show({name: scores[n * len(seeds) : (n + 1) * len(seeds)] for n, name in enumerate(names)})


def show(by_world: dict[str, list[Score]]) -> None:
    for name, scores in by_world.items():
        shares = [float(each.lines > 0) if name == NO_GAIN else each.share for each in scores]
        what = (
            "of runs change the prompt" if name == NO_GAIN else f"± {stdev(shares) / len(shares) ** 0.5:.2f}"
        )
        spent = fmean(each.calls for each in scores)
        print(f"  {name:22}{fmean(shares):5.2f} {what}" + f", spending {spent:.0f} calls" * bool(spent))
    mean = fmean(each.share for name in by_world if name != NO_GAIN for each in by_world[name])
    _, harmful, lines, _ = map(sum, zip(*(s for scores in by_world.values() for s in scores), strict=True))
    print(f"  {'mean':22}{mean:6.3f}; {harmful / max(lines, 1):.1%} of {lines} lines do harm", flush=True)


def speed(side: str, name: str, seed: int, settings: dict) -> tuple[int, float]:
    """The episodes and the seconds of 2,000 calls at 200 ms each, tests included."""
    if side == "gepa":
        from benchmarks.gepa_side import run_gepa as run_on_our_clients

    world = WORLDS[name](seed)
    with scripted(models_of(world), delay=0.2), TemporaryDirectory() as folder:
        config = config_for(world, 2000, folder, n_test=60, max_concurrency=64)
        started = time.perf_counter()
        if side == "gepa":
            episodes = asyncio.run(run_on_our_clients(config, 2000, cache_evaluation=True, **settings))[
                "episodes"
            ]
        else:
            episodes = clawloop.train(config, on_event=lambda event: None).episodes.total
        return episodes, time.perf_counter() - started


def show_speed() -> None:
    """GEPA's batches of 64 fill every slot: they are its fastest setting, though not its best."""
    sides = {"clawloop": {}, "gepa": {"reflection_minibatch_size": 64}}
    for name, (side, settings) in product(("six rules", "long tail"), sides.items()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = [pool.submit(speed, side, name, seed, settings).result() for seed in range(3)]
        episodes, seconds = map(fmean, zip(*runs, strict=True))
        print(
            f"{name}, {side}: {episodes:.0f} episodes in {seconds:.1f} s, {episodes / seconds:.0f} a second"
        )


def size(count: int, calls: int) -> str:
    world, playbook = World(labels(count), 0), {"max_examples": 0, "max_tokens": 20 * count}
    with scripted(models_of(world)), TemporaryDirectory() as folder:
        started = time.process_time()
        result = clawloop.train(
            config_for(world, calls, folder, playbook=playbook), on_event=lambda event: None
        )
        seconds, rules = time.process_time() - started, clawloop.load(folder).playbook.text
    memory, known = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, world.in_force(rules)
    covered = len({world.notes[name][1] for name in known if world.notes[name][0] == "good"})
    cost = f"{result.usage.calls} calls, {seconds:.0f} s, {memory:.0f} MB"
    return f"{cost}; {len(known)} rules, which fix {covered} labels"


def show_size() -> None:
    for count, calls in ((77, 1500), (300, 5000), (300, 10_000)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{count} labels: {pool.submit(size, count, calls).result()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["score", "speed", "size"])
    parser.add_argument("--sides", nargs="+", default=["clawloop", "gepa"])
    parser.add_argument("--budgets", type=int, nargs="+", default=[100, 250, 500, 1000])
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, default="single")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.job == "speed":
        show_speed()
    if options.job == "size":
        show_size()
    for side in options.sides if options.job == "score" else ():
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        score(side, list(FAMILIES[options.family]), seeds, options.budgets, options.workers)
