"""GRPO on one GPU beside TRL's default path: Qwen2.5-0.5B's shape, bfloat16, 64 x (128 + 256 tokens).

pip install trl; python -m benchmarks.weights_gpu [--steps 5] [--tiny]

The weights are random and the reward is a coin, so replies share nothing and hardly a group is skipped.
"""

import argparse
import os
import random
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.weights_sides import TRL, UNSKIPPED, Job, measure
from tests.tiny_models import ARCHITECTURES, build_tokenizer

QWEN = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TASKS_PER_STEP = 8
PROMPT_TOKENS = 128
REPLY_TOKENS = 256


def build_job(folder: Path, steps: int, tiny: bool) -> Job:
    tokenizer = build_tokenizer()
    shape = ARCHITECTURES["llama"] | {"vocab_size": 512} if tiny else QWEN
    config = Qwen2Config(**shape, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    empty = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)
    digits, dice = PROMPT_TOKENS - len(empty["input_ids"]), random.Random(0)
    tasks = [("".join(dice.choices("0123456789", k=digits)), None) for _ in range(TASKS_PER_STEP * steps)]
    if tiny:
        return Job(str(folder), "cpu", "float32", tasks, steps, max_tokens=8)
    return Job(str(folder), "cuda", "bfloat16", tasks, steps, REPLY_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed, after one that warms up")
    parser.add_argument("--tiny", action="store_true", help="only check this script, with a toy on the CPU")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU")
    os.environ.pop("OMP_NUM_THREADS", None)  # so that both sides are timed by the wall clock
    with TemporaryDirectory() as scratch:
        job = build_job(Path(scratch, "model"), options.steps + 1, options.tiny)
        ours = measure(UNSKIPPED, job, Path(scratch, "ours"))
        peer = replace(job, tasks=ours.tasks, trl_settings={"activation_checkpointing": False})
        theirs = measure(TRL, peer, Path(scratch, "theirs"))
    print("A toy on the CPU: the figures mean nothing." if options.tiny else torch.cuda.get_device_name())
    for name, timing in (("clawloop", ours), ("TRL", theirs)):
        step = median(timing.seconds[1:])
        rate = median(theirs.seconds[1:]) / step
        print(f"{name:9} {step:6.2f} s a step ({rate:.1f}x)  {timing.peak_bytes / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
