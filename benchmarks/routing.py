"""The router, replayed on RouteLLM's records of which questions Mixtral and GPT-4 answered right.

    python benchmarks/routing.py DATA

No model is called. Each split learns from the prompts of half the rows, and is scored on the other half.
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, is_above
from clawloop.learn.routing.fitting import fit_scorer
from clawloop.learn.routing.measuring import Case, choose_threshold, curve
from clawloop.runs.stored import to_json

DESIGN_SEED, DESIGN_ROWS = 1000, 3600
"""The router's features were chosen by leave-one-out on the first rows of MMLU in this order."""


def shuffled(rows, seed):
    rows = list(rows)
    random.Random(seed).shuffle(rows)
    return rows


def halves(rows, seed):
    rows = shuffled(rows, seed)
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def prompts(rows):
    return [row["prompt"] for row in rows]


def leads(rows):
    return [float(row["strong"] - row["cheap"]) for row in rows]


def gap_recovered(scores, rows):
    """The mean, over every threshold, of the share of the gap between the two models that is recovered."""
    rewards = curve(scores, [(row["cheap"], row["strong"]) for row in rows], len(rows) + 1)
    return (fmean(rewards) - rewards[0]) / (rewards[-1] - rewards[0])


def at_random(train, test):
    dice = random.Random(test[0]["prompt"])
    return [dice.random() for _ in test]


def longest_first(train, test):
    return [len(prompt) for prompt in prompts(test)]


def plain_ridge(train, test):
    tfidf = TfidfVectorizer(sublinear_tf=True, min_df=2).fit(prompts(train))

    def features(rows):
        return sparse.hstack([tfidf.transform(prompts(rows)), np.log([[len(p)] for p in prompts(rows)])])

    return Ridge(alpha=10).fit(features(train), leads(train)).predict(features(test))


def ours(train, test):
    return [*map(fit_scorer(prompts(train), leads(train)).score, prompts(test))]


METHODS = {
    "random": at_random,
    "longest prompt first": longest_first,
    "ridge on TF-IDF and length": plain_ridge,
    "clawloop": ours,
}


def compare_methods(rows, splits):
    for name, method in METHODS.items():
        parts = [halves(rows, seed) for seed in range(splits)]
        shares = [gap_recovered(method(train, test), test) for train, test in parts]
        each = ", ".join(f"{share:.3f}" for share in shares[:5])
        spread = f"{fmean(shares):.3f} over {splits} (sd {stdev(shares):.3f})"
        print(f"  {name:<28}{fmean(shares[:5]):.3f} over five splits ({each}); {spread}", flush=True)


def compare_on_fresh_rows(rows):
    rows = shuffled(rows, DESIGN_SEED)
    train, test = rows[: len(rows) // 2], rows[DESIGN_ROWS:]
    shares = (f"{name} {gap_recovered(method(train, test), test):.3f}" for name, method in METHODS.items())
    print(f"  on the {len(test):,} rows that chose no feature: {', '.join(shares)}")


def check_max_loss(rows, splits, limits):
    """The half that learns is divided as a run divides it: two parts train, one part val."""
    outcomes = {limit: [] for limit in limits}
    for seed in range(splits):
        known, test = halves(rows, seed)
        train, val = known[: len(known) * 2 // 3], known[len(known) * 2 // 3 :]
        scorer = fit_scorer(prompts(train), leads(train))
        cases = [
            Case(scorer.score(row["prompt"]), row["cheap"], row["strong"], n) for n, row in enumerate(val)
        ]
        scores = [*map(scorer.score, prompts(test))]
        for limit in limits:
            threshold = choose_threshold(cases, limit)
            picks = [is_above(score, threshold) for score in scores]
            loss = fmean(0 if pick else lead for pick, lead in zip(picks, leads(test), strict=True))
            outcomes[limit].append((loss, fmean(picks)))
    for limit, found in outcomes.items():
        losses, shares = zip(*found, strict=True)
        print(
            f"  max_loss {limit}: held in {sum(loss <= limit for loss in losses[:10])} of the first 10 "
            f"splits, and {sum(loss <= limit for loss in losses)} of {splits}; "
            f"mean loss {fmean(losses):.3f}, worst {max(losses):.3f}; the teacher got {fmean(shares):.0%}"
        )


def time_choices(rows):
    train, test = halves(rows, 0)
    started = time.process_time()
    scorer = fit_scorer(prompts(train), leads(train))
    fitting = time.process_time() - started
    router = Router(task_model="cheap", teacher_model="strong", threshold=0.1, scorer=scorer)
    policy = Policy(router=router)

    def milliseconds(prompt):
        started = time.thread_time()
        policy.model_for([{"role": "user", "content": prompt}])
        return 1000 * (time.thread_time() - started)

    times = sorted(map(milliseconds, prompts(test)))
    huge = median(milliseconds(" ".join(prompts(test))[:1_000_000]) for _ in range(9))
    print(
        f"  a choice: median {median(times):.2f} ms, slowest {times[-1]:.2f} ms, {huge:.2f} ms for all "
        f"prompts as one; fitting {fitting:.1f} s; stored in {len(to_json(router, None)) // 1000} kB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds mmlu.jsonl and gsm8k.jsonl")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--loss-splits", type=int, default=60)
    args = parser.parse_args()
    for name in ("mmlu", "gsm8k"):
        with (args.folder / f"{name}.jsonl").open(encoding="utf-8") as file:
            rows = [json.loads(line) for line in file]
        cheap, strong = (fmean(row[model] for row in rows) for model in ("cheap", "strong"))
        print(f"{name}: {len(rows):,} rows; Mixtral {cheap:.3f}, GPT-4 {strong:.3f}. Gap recovered:")
        compare_methods(rows, args.splits)
        if name == "mmlu":
            compare_on_fresh_rows(rows)
        check_max_loss(rows, args.loss_splits, (0.01, 0.02, 0.05))
        time_choices(rows)


if __name__ == "__main__":
    main()
