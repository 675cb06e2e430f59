"""The trainers that the weights benchmarks compare. Each does the same job in a process of its own."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest import mock

import psutil

import clawloop
from clawloop.core.events import Notice, PhaseStarted
from clawloop.data.values import inline_image
from clawloop.envs.waa.episode import INSTRUCTIONS
from clawloop.grading.answers import NoAnswer
from clawloop.grading.number import NumberGrader
from clawloop.learn.weights import learner as weights_learner
from clawloop.llm.local.engine import limit_spinning
from examples.desktop import desktop
from tests.commands import REPO, read_lines

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
limit_spinning()  # for both sides

OURS, UNSKIPPED, TRL = "clawloop", "clawloop, no group skipped", "TRL"
WEIGHTS = {"group_size": 8, "learning_rate": 3e-4, "rank": 16, "alpha": 32}
WHOLE_IMAGES = {"do_image_splitting": False}
PRECISIONS = {"float32": "float32", "default": None, "bfloat16": "bfloat16"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
now = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
"""The clock. One thread is timed by its CPU time, which other work on the machine changes less."""


def native_precisions() -> list[str]:
    """Return those that this CPU has instructions for. To emulate the others would flatter clawloop."""
    from clawloop.llm.local.products import cpu_has_bfloat16

    return list(PRECISIONS) if cpu_has_bfloat16() else ["float32"]


@dataclass(frozen=True)
class Job:
    model: str
    device: str
    dtype: str | None
    """Unset, each side takes its default."""
    tasks: list[tuple[str, str | None]]
    """A question and its answer for each group of each step."""
    steps: int
    max_tokens: int
    seed: int = 0
    trl_settings: dict = field(default_factory=dict)
    screens: bool = False
    """Each question is the number of an alarm on the example desktop, and comes with its screenshot."""
    preamble: list[dict] = field(default_factory=list)
    """The messages before each question."""

    @property
    def episodes(self) -> int:
        return len(self.tasks) // self.steps * WEIGHTS["group_size"]


class Timing(NamedTuple):
    seconds: list[float]
    """Each step: sampling, grading and the update."""
    peak_bytes: int
    """What torch reserved on a GPU, or else the process's resident memory."""
    tasks: list
    """In the order that they were played."""
    foreign_load: float
    """Cores that other processes kept busy meanwhile. A figure to trust has nearly none."""
    reply_tokens: float
    """The mean length of a reply."""


Steps = tuple[list[float], list, list[int]]
"""The seconds of each step, the tasks in order, and the length of each reply."""


def measure(side: str, job: Job, folder: Path) -> Timing:
    """Leaves the adapter of step N, if it made one, in `folder`/adapter-N. A finished folder is read."""
    asked = json.dumps(asdict(job))
    if not ((folder / "timing.json").exists() and (folder / "job.json").read_text() == asked):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "job.json").write_text(asked)
        command = [sys.executable, "-m", "benchmarks.weights_sides", side, str(folder)]
        done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{side} failed:\n{done.stderr[-3000:]}")
    return Timing(*json.loads((folder / "timing.json").read_text()))


def trl_tuning(name: str, job: Job) -> dict:
    """Return TRL's settings for speed, or for memory. Both sample a step's replies in one batch."""
    size = WEIGHTS["group_size"] if name == "fast" else WEIGHTS["group_size"] // 4
    batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": job.episodes // size}
    return batches | {"activation_checkpointing": name == "lean"}


def measure_sides(
    job: Job, folder: Path, ours: list[str], precisions: list[str], tunings=("fast", "lean")
) -> dict[str, Timing]:
    """Measure clawloop, and then TRL in each precision on the same tasks in the same order."""
    timings = {side: measure(side, job, folder / side) for side in ours}
    for precision, tuning in product(precisions, tunings):
        peer = replace(job, dtype=PRECISIONS[precision], trl_settings=trl_tuning(tuning, job))
        name = f"{TRL}, {precision}, {tuning}"
        timings[name] = measure(TRL, replace(peer, tasks=timings[ours[0]].tasks), folder / name)
    return timings


def print_steps(timings: dict[str, Timing]) -> None:
    """Print each side's mean step and peak memory, with their ratios to the best that TRL does of each."""
    peers = [timing for side, timing in timings.items() if side.startswith(TRL)] or timings.values()
    fastest, leanest = min(fmean(each.seconds) for each in peers), min(each.peak_bytes for each in peers)
    for side, timing in timings.items():
        step = fmean(timing.seconds)
        print(
            f"{side:27} {step:6.1f} s a step ({fastest / step:.1f}x)  "
            f"{timing.peak_bytes / 1e9:.2f} GB ({timing.peak_bytes / leanest:.2f})  "
            f"{timing.reply_tokens:.0f} tokens a reply, beside {timing.foreign_load:.2f} busy cores",
            flush=True,
        )


def messages_of(job: Job, question: str, image_part: Callable) -> list[dict]:
    """On screens, what the waa environment sends."""
    if not job.screens:
        return [*job.preamble, {"role": "user", "content": question}]
    task = {"type": "text", "text": f"Task: {desktop.instruction(int(question))}"}
    return [
        {"role": "system", "content": INSTRUCTIONS.format(max_steps=1)},
        {"role": "user", "content": [task, image_part(desktop.screen(int(question)))]},
    ]


def reward_of(question: str, answer: str | None, reply: str, ids: list[int], cut_off: bool) -> float:
    """The math environment's grade. With no answer, a coin that the tokens toss."""
    if answer is None:
        return float(sum(ids) % 2)
    try:
        return NumberGrader().score(clawloop.Task("", question, answer), reply, cut_off).reward
    except NoAnswer:
        return 0.0


class Questions:
    def __init__(self, job: Job) -> None:
        def part(image):
            return {"type": "image_url", "image_url": {"url": str(inline_image(image))}}

        self._messages = cache(lambda question: messages_of(job, question, part))

    async def run_episode(self, task, agent):
        reply = await agent.chat(self._messages(task.input))
        cut_off = reply.finish_reason == "length"
        return clawloop.Outcome(
            reward_of(task.input, task.answer, reply.content, reply.turn.sampled_ids, cut_off)
        )


def run_clawloop(job: Job, folder: Path) -> Steps:
    """The whole product: a step includes journalling its episodes and writing its checkpoint."""
    tasks = [clawloop.Task(str(n), *task, split="train") for n, task in enumerate(job.tasks)]
    tasks += [clawloop.Task(split, f"-{n}", split=split) for n, split in enumerate(("val", "test"), 1)]
    clawloop.ENV_BUILDERS["questions"] = lambda config, clients: (Questions(job), tasks)
    client = {"model": job.model, "device": job.device, "dtype": job.dtype, "max_tokens": job.max_tokens}
    if job.screens:
        client["extra_body"] = {"mm_processor_kwargs": WHOLE_IMAGES}
    config = clawloop.TrainConfig(
        mode="weight",
        env_type="questions",
        llm_clients={"task": {"provider": "local", **client}},
        n_iterations=job.steps,
        episodes_per_iter=job.episodes,
        max_concurrency=job.episodes,
        weights=WEIGHTS | {"val_every": job.steps + 1},
        seed=job.seed,
        output_dir=folder / "run",
    )
    starts, seconds = [], []

    def clock(event):
        if isinstance(event, PhaseStarted):
            starts.append(now())
        elif isinstance(event, Notice) and event.text.startswith("Iteration"):
            seconds.append(now() - starts[-1])
            if (checkpoint := folder / f"run/checkpoints/step-{len(seconds):04d}").exists():
                shutil.copytree(checkpoint, folder / f"adapter-{len(seconds)}", copy_function=os.link)

    result = clawloop.train(config, on_event=clock)
    assert result.status == "completed", result.message
    episodes = sorted(read_lines(folder / "run/episodes.jsonl"), key=lambda row: row["sample"])
    trained = [row for row in episodes if row["split"] == "train"]
    order = [job.tasks[int(n)] for n in dict.fromkeys(row["task_id"] for row in trained)]
    return seconds, order, [row["usage"]["output_tokens"] for row in trained]


def run_clawloop_unskipped(job: Job, folder: Path) -> Steps:
    """An advantage too small to matter in place of 0, so that every group takes the backward pass."""
    exact = weights_learner.advantages
    with mock.patch.object(
        weights_learner, "advantages", lambda *args: [value or 1e-12 for value in exact(*args)]
    ):
        return run_clawloop(job, folder)


def trl_precision(dtype: str | None) -> dict:
    """TRL's default is float32 weights under bfloat16 autocast."""
    return {"model_init_kwargs": {"dtype": dtype}, "bf16": dtype == "bfloat16"} if dtype else {}


def run_trl(job: Job, folder: Path) -> Steps:
    """What the job does not set is TRL's default. Saving its adapters is not timed."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback, set_seed
    from trl import GRPOConfig, GRPOTrainer

    seconds, lengths = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = now()

        def on_step_end(self, *_, model, **__):
            seconds.append(now() - self.started)
            model.save_pretrained(folder / f"adapter-{len(seconds)}")

    def reward(prompts, answer, completions, completion_ids, **_):
        stop = getattr(trainer.processing_class, "tokenizer", trainer.processing_class).eos_token_id
        lengths.extend(map(len, completion_ids))
        return [
            reward_of(prompt[-1]["content"], expected, reply[0]["content"], ids, ids[-1] != stop)
            for prompt, expected, reply, ids in zip(prompts, answer, completions, completion_ids, strict=True)
        ]

    settings = {
        "output_dir": str(folder / "run"),
        **trl_precision(job.dtype),
        "use_cpu": job.device == "cpu",
        "seed": job.seed,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.episodes,
        "num_generations": WEIGHTS["group_size"],
        "max_completion_length": job.max_tokens,
        "learning_rate": WEIGHTS["learning_rate"],
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    rows = [
        {"prompt": messages_of(job, text, lambda _: {"type": "image"}), "answer": answer}
        for text, answer in job.tasks
    ]
    processor, layers = None, "all-linear"
    if job.screens:  # the same pixels, and the same frozen tower
        processor = AutoProcessor.from_pretrained(job.model, **WHOLE_IMAGES)
        layers = r".*text_model.*_proj"
        for row, (alarm, _) in zip(rows, job.tasks, strict=True):
            row["image"] = desktop.screen(int(alarm))
            row["prompt"][0]["content"] = [{"type": "text", "text": row["prompt"][0]["content"]}]
    set_seed(job.seed)
    trainer = GRPOTrainer(
        job.model,
        reward,
        GRPOConfig(**settings | job.trl_settings),
        Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[Clock()],
        peft_config=LoraConfig(r=WEIGHTS["rank"], lora_alpha=WEIGHTS["alpha"], target_modules=layers),
    )
    trainer.train()
    return seconds, job.tasks, lengths


def peak_bytes(device: str) -> int:
    if device != "cpu":
        import torch

        return torch.cuda.max_memory_reserved()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would report the parent's peak if that is higher.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def foreign_cpu_seconds() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.system - time.process_time()


SIDES = {OURS: run_clawloop, UNSKIPPED: run_clawloop_unskipped, TRL: run_trl}

if __name__ == "__main__":
    side, folder = sys.argv[1], Path(sys.argv[2])
    job = Job(**json.loads((folder / "job.json").read_text()))
    started, before = time.perf_counter(), foreign_cpu_seconds()
    seconds, tasks, lengths = SIDES[side](job, folder)
    load = (foreign_cpu_seconds() - before) / (time.perf_counter() - started)
    timing = Timing(seconds, peak_bytes(job.device), tasks, load, fmean(lengths))
    (folder / "timing.json").write_text(json.dumps(timing))
