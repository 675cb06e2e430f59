"""The warm start's rate on Banking77, beside TRL's SFTTrainer.

pip install trl; python -m benchmarks.warm_start FOLDER [--rows 320] [--precisions bfloat16]

FOLDER holds Banking77's train.csv and test.csv. Both sides make one pass over the same rows
in batches of 16, with a loss on the reply alone. clawloop's time includes tokenising and its checkpoint.
TRL runs with and without packing; packed, a batch has about as many rows.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import clawloop
from benchmarks.nearest import asked, shuffled
from benchmarks.weights_sides import MODEL, PRECISIONS, native_precisions, now, trl_precision
from clawloop.config.weights import WeightsConfig
from clawloop.core.events import PhaseStarted, print_event

SYSTEM = "Classify the bank customer's message. Reply with its intent label only."
PACKING = {"packing": True, "max_length": 256, "per_device_train_batch_size": 4}


def run_clawloop(model: str, rows: dict[str, list[dict]]) -> float:
    """Return the seconds of the warm start itself."""
    starts = {}

    def clock(event):
        print_event(event)
        if isinstance(event, PhaseStarted):
            starts[event.name] = now()

    with TemporaryDirectory() as folder:
        for key, some in rows.items():
            Path(folder, f"{key}.json").write_text(json.dumps(some))
        columns = {"input_key": "text", "answer_key": "category", "grader": "exact"}
        config = clawloop.TrainConfig(
            mode="weight",
            env_type="dataset",
            env_config=columns | {key: f"{folder}/{key}.json" for key in rows},
            system_prompt=SYSTEM,
            llm_clients={"task": {"provider": "local", "model": model, "temperature": 0, "max_tokens": 16}},
            weights={"warm_start": True, "warm_start_epochs": 1},
            n_iterations=0,
            output_dir=f"{folder}/run",
        )
        clawloop.train(config, on_event=clock)
    return starts["Choosing the adapter"] - starts["Warm start"]


def run_trl(model: str, rows: list[dict], dtype: str | None, is_packed: bool) -> float:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    ours = WeightsConfig()
    pairs = [
        {
            "prompt": [{"role": "system", "content": SYSTEM}, *asked(row["text"])],
            "completion": [{"role": "assistant", "content": row["category"]}],
        }
        for row in rows
    ]
    with TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            learning_rate=ours.warm_start_learning_rate,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            activation_checkpointing=False,
            **trl_precision(dtype),
            **(PACKING if is_packed else {"per_device_train_batch_size": ours.warm_start_batch_size}),
        )
        lora = LoraConfig(r=ours.rank, lora_alpha=ours.alpha, target_modules="all-linear")
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(pairs), peft_config=lora)
        started = now()
        trainer.train()
        return now() - started


def apart(function, *args):
    """In a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def rate(options: argparse.Namespace, train: list[dict], test: list[dict]) -> dict:
    rows = {"path": train[: options.rows], "val_path": train[-2:], "test_path": test[:2]}
    seconds = {"clawloop": apart(run_clawloop, options.model, rows)}
    for name, is_packed in product(options.precisions, (True, False)):
        side = f"TRL, {name}{', packed' * is_packed}"
        seconds[side] = apart(run_trl, options.model, rows["path"], PRECISIONS[name], is_packed)
    return {
        side: f"{options.rows / taken:.1f} rows/s, {taken / seconds['clawloop']:.1f}x clawloop's time"
        for side, taken in seconds.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=native_precisions())
    options = parser.parse_args()
    splits = (shuffled(options.folder / name) for name in ("train.csv", "test.csv"))
    print(json.dumps(rate(options, *splits), indent=2))
