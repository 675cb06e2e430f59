"""`eval` on a local model beside transformers' batched `generate`, in one type, and llama.cpp's server.

python -m benchmarks.local_eval FOLDER [--model NAME] [--tasks 64] [--dtype bfloat16] [--llama-url URL]

FOLDER holds Banking77's test.csv. Replies are greedy, and 32 requests are in flight or in a batch. The long
prompts share a system prompt that lists the 77 labels. Loading is not timed, and no side starts with the
prompt in its cache. So start llama.cpp afresh, on as many threads as torch has:

python convert_hf_to_gguf.py MODEL_FOLDER --outtype q8_0 --outfile model.gguf
llama-server -m model.gguf --host 127.0.0.1 --port 8080 --jinja -np 32 -c 32768

It is reached through `eval`, at http://127.0.0.1:8080/v1, as a user would.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest import mock

import clawloop
from benchmarks.nearest import asked, shuffled
from benchmarks.warm_start import SYSTEM, apart
from benchmarks.weights_sides import MODEL, native_precisions, now
from clawloop.core.events import EpisodeFinished, PhaseStarted

BATCH, MAX_TOKENS = 32, 16
NATIVE = [name for name in native_precisions() if name != "default"]
"""In any other type, `generate` would emulate what clawloop does not."""
Timed = tuple[float, dict[str, str]]
"""The seconds, and the reply to each text."""


def run_eval(client: dict, system: str, rows: list[dict], timer: Callable[[], float]) -> Timed:
    times, replies = [], {}

    def clock(event):
        if isinstance(event, PhaseStarted | EpisodeFinished):
            times.append(timer())
        if isinstance(event, EpisodeFinished):
            replies[event.episode.messages[0]["content"]] = event.episode.messages[-1]["content"]

    with TemporaryDirectory() as folder:
        (file := Path(folder, "rows.json")).write_text(json.dumps(rows))
        config = clawloop.TrainConfig(
            env_type="dataset",
            env_config={"path": str(file), "input_key": "text", "answer_key": "category", "grader": "exact"},
            system_prompt=system,
            llm_clients={"task": client | {"temperature": 0, "max_tokens": MAX_TOKENS}},
            max_concurrency=BATCH,
        )
        evaluation = clawloop.evaluate(config, split="all", on_event=clock)
    assert (evaluation.status, evaluation.errors) == ("completed", 0), evaluation.message
    return times[-1] - times[0], replies


def run_local(model: str, dtype: str, system: str, rows: list[dict]) -> Timed:
    from clawloop.config.llm import ModelSpec
    from clawloop.llm.local.model import LocalModel

    client = {"provider": "local", "model": model, "device": "cpu", "dtype": dtype}
    with mock.patch.object(LocalModel, "load", return_value=LocalModel.load(ModelSpec(model, "cpu", dtype))):
        return run_eval(client, system, rows, now)


def generate(model: str, dtype: str, batches: list[list[list]], max_tokens: int) -> tuple[float, list[str]]:
    """Return the seconds and the greedy replies of `generate`. A prompt is messages, or token ids."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    replies, started = [], now()
    for prompts in batches:
        if isinstance(prompts[0][0], dict):
            prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        given = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        ids = network.generate(**given, max_new_tokens=max_tokens, do_sample=False, use_cache=True)
        replies += tokenizer.batch_decode(ids[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
    return now() - started, replies


def run_generate(model: str, dtype: str, system: str, rows: list[dict]) -> Timed:
    """Sorted by length, so that little is padding."""
    texts = sorted((row["text"] for row in rows), key=len)
    chats = [[{"role": "system", "content": system}, *asked(text)] for text in texts]
    batches = [chats[start : start + BATCH] for start in range(0, len(chats), BATCH)]
    seconds, replies = generate(model, dtype, batches, MAX_TOKENS)
    return seconds, dict(zip(texts, replies, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-url", nargs="*", default=[], help="servers that hold the same model")
    parser.add_argument("--tasks", type=int, default=64)
    parser.add_argument("--dtype", choices=NATIVE, default=NATIVE[-1])
    parser.add_argument("--prompts", nargs="+", choices=["short", "long"], default=["short", "long"])
    options = parser.parse_args()
    if options.llama_url and now is not time.perf_counter:
        parser.error("llama.cpp is timed by the wall clock, so the others must be too; unset OMP_NUM_THREADS")
    everything = shuffled(options.folder / "test.csv")
    rows, labels = everything[: options.tasks], ", ".join(sorted({row["category"] for row in everything}))
    for kind in options.prompts:
        system = SYSTEM if kind == "short" else f"{SYSTEM} The labels are: {labels}."
        sides = {
            side: apart(run, options.model, options.dtype, system, rows)
            for side, run in (("clawloop", run_local), ("generate", run_generate))
        }
        for url in options.llama_url:
            client = {"model": options.model, "api_base": url, "timeout": 3600}
            sides[f"llama.cpp at {url}"] = run_eval(client, system, rows, time.perf_counter)
        own_seconds, own = sides["clawloop"]
        for side, (seconds, replies) in sides.items():
            same = fmean(replies.get(text, "").strip() == reply.strip() for text, reply in own.items())
            print(
                f"{kind:5} {side:20} {seconds:5.1f} s ({seconds / own_seconds:.1f}x clawloop's); "
                f"{same:.0%} of replies the same",
                flush=True,
            )


if __name__ == "__main__":
    main()
