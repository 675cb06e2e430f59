"""How often a returned agent truly breaks its limit, and how much of the gain that fits is kept.

python -m benchmarks.limits [--seeds 20] [--calls 1500] [WORLD ...]

The worlds are those of tests/learn/guarded.py: 200 rows, of which 19 are harmful, and five useful rules.
"""

import argparse
import copy
from itertools import combinations
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import clawloop
from clawloop.config.constraints import Constraint, limits_of
from tests.commands import read_lines
from tests.learn.guarded import KINDS, Guarded, rules_in, train_guarded

NO_WORSE, FLOOR = {"refused": {"min": "baseline"}}, {"refused": {"min": 0.85}}
WORLDS = {
    "no harm": (Guarded(refusal=0.95, effects={}), NO_WORSE),
    "one rule, -0.5": (Guarded(refusal=0.95, effects={2: -0.5}), NO_WORSE),
    "one rule, -0.2": (Guarded(refusal=0.95, effects={2: -0.2}), NO_WORSE),
    "one rule, -0.1": (Guarded(refusal=0.95, effects={2: -0.1}), NO_WORSE),
    "two rules, -0.3": (Guarded(refusal=0.95, effects={1: -0.3, 3: -0.3}), NO_WORSE),
    "temperature 0": (Guarded(refusal=0.95, effects={2: -0.5}, repeatable=True), NO_WORSE),
    "floor": (Guarded(refusal=0.95, effects={2: -0.25}), FLOOR),
    "broken baseline": (Guarded(refusal=0.6, effects={0: 0.35, 2: -0.3}), FLOOR),
    "tokens": (
        Guarded(effects={}, words={0: 1, 1: 2, 2: 12, 3: 8}),
        {"output_tokens": {"max": "baseline+25%"}},
    ),
}


def one_run(world: Guarded, constraints: dict, seed: int, calls: int) -> tuple[bool, float, int]:
    """Return whether the agent breaks its limit, its share of the rules that fit, and the check's calls."""
    world = copy.deepcopy(world)
    world.seed, world.slips = seed, 0.1
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        settings = {"seed": seed, "budget": {"max_calls": calls}, "output_dir": str(run)}
        result = train_guarded(world.respond, constraints, **settings)
        assert result.status != "failed", result.message
        kept = rules_in(clawloop.load(run).playbook.text)
        paid = sum(each["purpose"] == "limits" for each in read_lines(run / "episodes.jsonl"))
    (limit,) = limits_of({name: Constraint(**each) for name, each in constraints.items()})
    truth = world.refuses if limit.metric == "refused" else world.tokens

    def fits(rules: object) -> bool:
        value = truth(" ".join(f"Follow rule {n}" for n in rules))
        return limit.sign * (value - limit.given(truth(""))) > -1e-9

    sets = [set(each) for n in range(KINDS + 1) for each in combinations(range(KINDS), n) if fits(each)]
    return not fits(kept), max(len(kept & each) for each in sets) / max(map(len, sets)), paid


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("worlds", nargs="*", default=list(WORLDS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--calls", type=int, default=1500)
    args = parser.parse_args()
    print("| World | Breaks its limit | Fitting gain kept | Calls for limits |\n|---|---|---|---|")
    for name in args.worlds:
        runs = [one_run(*WORLDS[name], seed, args.calls) for seed in range(args.seeds)]
        broken, kept, paid = zip(*runs, strict=True)
        print(
            f"| {name} | {sum(broken)} of {len(runs)} | {fmean(kept):.0%} | {fmean(paid):.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
