"""DSPy's side of `dspy_real.py`. It runs in DSPy's own environment, and imports nothing of clawloop.

It reads a job as JSON from stdin, and writes its figures to the file that the job names. Grades and
embeddings come from `dspy_real.py`, so both sides have the same grader and embedder.
"""

import json
import os
import sys
import urllib.request
from pathlib import Path
from statistics import fmean
from typing import Literal

# DSPy and litellm read these on import. Without them, they fetch files from GitHub.
for name in (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
):
    os.environ[f"LITELLM_LOCAL_{name}"] = "True"
os.environ |= {"LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}

import dspy  # noqa: E402
import numpy as np  # noqa: E402
from dspy.utils.callback import BaseCallback  # noqa: E402

KNN_SIZES = (4, 16)
"""It chooses between them on val, as clawloop does."""


class Calls(BaseCallback):
    def __init__(self) -> None:
        self.ids: list[str] = []

    def on_lm_start(self, call_id, instance, inputs) -> None:
        self.ids.append(call_id)


def main(job: dict) -> dict:
    def ask(what: str, body: object) -> object:
        request = urllib.request.Request(f"{job['referee']}/{what}", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def metric(example, prediction, trace=None) -> float:
        reward = ask("grade", [example.question, str(prediction.answer)])
        return reward if trace is None else reward == 1

    def score(program, rows) -> float:
        evaluate = dspy.Evaluate(devset=rows, metric=metric, num_threads=job["threads"], max_errors=10**9)
        return fmean(reward for *_, reward in evaluate(program).results)

    def model(temperature: float, max_tokens: int) -> dspy.LM:
        connection = {"api_base": job["api_base"], "api_key": os.environ.get("BENCHMARK_API_KEY", "none")}
        sampling = {"temperature": temperature, "max_tokens": max_tokens}
        return dspy.LM(f"openai/{job['model']}", cache=False, **connection, **sampling)

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    # DSPy's field markers take tokens of their own.
    dspy.configure(lm=model(0, job["max_tokens"] + 32), callbacks=[calls := Calls()], max_errors=10**9)
    train, val, test = (
        [dspy.Example(**row).with_inputs("question") for row in job[split]]
        for split in ("train", "val", "test")
    )
    kind = Literal[tuple(job["labels"])] if job["labels"] else str
    fields = {"question": (str, dspy.InputField()), "answer": (kind, dspy.OutputField())}
    module = dspy.ChainOfThought if "reasoning" in job["train"][0] else dspy.Predict
    program = module(dspy.Signature(fields, job["prompt"]))

    match job["side"]:
        case "KNNFewShot":
            embedder = dspy.Embedder(lambda texts: np.array(ask("embed", texts)), caching=False)
            optimisers = (
                dspy.KNNFewShot(k, train, embedder, max_bootstrapped_demos=0, max_labeled_demos=k)
                for k in KNN_SIZES
            )
            program = max((each.compile(program) for each in optimisers), key=lambda each: score(each, val))
        case "BootstrapFewShot":
            program = dspy.BootstrapFewShot(metric).compile(program, trainset=train)
        case "MIPROv2":
            optimiser = dspy.MIPROv2(metric, model(0.7, 400), auto="light", num_threads=job["threads"])
            program = optimiser.compile(program, trainset=train, valset=val, seed=job["seed"])
    learning = len(calls.ids)
    return {
        "test": score(program, test),
        "calls to learn": learning,
        "calls to test": len(calls.ids) - learning,
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    Path(job["output"]).write_text(json.dumps(main(job)))
