"""DSPy's side of `dspy_real.py`. It runs in DSPy's own environment, and imports nothing of clawloop.

It reads a job as JSON from stdin. Grades, embeddings and replies come through `dspy_real.py`, so both sides
have the same grader and embedder, and their calls are counted alike.
"""

import json
import os
import sys
import urllib.request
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

KNN_SIZES, KNN_VAL = (1, 4, 8), 48
"""It chooses among them on so many val rows."""
FORM_VAL = 24
"""It chooses its adapter and the answer's type on so many, with four examples shown."""


class ConstrainedLM(dspy.LM):
    """DSPy sends a schema only to a model that it knows to take one."""

    supports_response_schema = True

    @property
    def supported_params(self) -> set[str]:
        return {*super().supported_params, "response_format"}


def main(job: dict) -> None:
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
        connection = {"api_base": f"{job['referee']}/v1", "api_key": "none", "timeout": 3600}
        sampling = {"temperature": temperature, "max_tokens": max_tokens}
        return ConstrainedLM(f"openai/{job['model']}", cache=False, **connection, **sampling)

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    # DSPy's field markers take tokens of their own.
    dspy.configure(lm=model(0, job["max_tokens"] + 32), max_errors=10**9)
    train, val, test = (
        [dspy.Example(**row).with_inputs("question") for row in job[split]]
        for split in ("train", "val", "test")
    )
    module = dspy.ChainOfThought if "reasoning" in job["train"][0] else dspy.Predict
    embedder = dspy.Embedder(lambda texts: np.array(ask("embed", texts)), caching=False)

    def program_in(adapter: dspy.Adapter, kind: type) -> dspy.Module:
        dspy.configure(adapter=adapter)
        fields = {"question": (str, dspy.InputField()), "answer": (kind, dspy.OutputField())}
        # DSPy lists the labels itself, if they are the answer's type.
        prompt = job["prompt"] if kind is str else job["prompt"].partition(":\n")[0]
        return module(dspy.Signature(fields, prompt))

    def knn(program: dspy.Module, k: int, rows: list) -> dspy.Module:
        optimiser = dspy.KNNFewShot(k, rows, embedder, max_bootstrapped_demos=0, max_labeled_demos=k)
        return optimiser.compile(program)

    def score_in(form: tuple) -> float:
        if job["side"] == "KNNFewShot":
            return score(knn(program_in(*form), 4, train), val[:FORM_VAL])
        return score(dspy.LabeledFewShot(4).compile(program_in(*form), trainset=train), val[:FORM_VAL])

    forms = [(dspy.JSONAdapter(), str), (dspy.ChatAdapter(), str)]
    if job["labels"]:
        forms.append((dspy.JSONAdapter(), Literal[tuple(job["labels"])]))
    program = program_in(*(form := max(forms, key=score_in)))
    print("The form:", *form, flush=True)

    match job["side"]:
        case "KNNFewShot":
            best = max(KNN_SIZES, key=lambda k: score(knn(program, k, train), val[:KNN_VAL]))
            program = knn(program, best, train + val)
        case "BootstrapFewShot":
            program = dspy.BootstrapFewShot(metric).compile(program, trainset=train + val)
        case "MIPROv2":
            optimiser = dspy.MIPROv2(metric, model(0.7, 400), auto="light", num_threads=job["threads"])
            program = optimiser.compile(program, trainset=train, valset=val, seed=job["seed"])
    ask("learned", None)
    ask("tested", score(program, test))


if __name__ == "__main__":
    main(json.load(sys.stdin))
