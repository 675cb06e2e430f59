"""A local model on many turns with tools, long prompts and long replies, beside the CPU's limit.

python -m benchmarks.local_cases CASE [--model NAME] [--clients N] [--sides generate serve train]

Each client holds one conversation, with greedy replies. The tools' results are scripted. `generate` gets the
same tokens, in a batch for each turn, with no cache between turns. `serve` gets the same conversations over
HTTP, and `train` is one GRPO update on them. The limit is the time that the weights' products alone would
take at this CPU's best rate. Loading is not timed.
"""

import argparse
import asyncio
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.local_eval import generate
from benchmarks.warm_start import apart
from benchmarks.weights_sides import MODEL, native_precisions, now, peak_bytes
from clawloop import LLMClientConfig
from clawloop.config.weights import WeightsConfig
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.protocol import Request
from clawloop.llm.trainer import Sample
from tests.serve.live import LiveServer


class Case(NamedTuple):
    clients: int
    turns: int
    records: int
    """In each message to the model. A record is about 20 tokens."""
    max_tokens: int


CASES = {
    "turns": Case(8, 8, 3, 24),
    "prompts": Case(2, 1, 200, 32),
    "replies": Case(32, 1, 1, 200),
    "clients": Case(16, 3, 1, 32),
}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer", "description": "Its number."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": SCHEMA}}
    for name in ("find_order", "cancel_order", "refund_order")
]
Ask = Callable[[list[dict], list[dict] | None], Awaitable[dict]]


async def converse(case: Case, client: int, ask: Ask) -> None:
    dice, messages = random.Random(client), []
    for turn in range(case.turns):
        orders = [dice.sample(range(100, 1000), 3) for _ in range(case.records)]
        records = "\n".join("Order {}: {} mugs, ${}.".format(*order) for order in orders)
        if turn % 2:
            function = {"name": "find_order", "arguments": f'{{"order": {orders[0][0]}}}'}
            messages[-1] |= {
                "tool_calls": [{"id": f"call{turn:05}", "type": "function", "function": function}]
            }
            messages.append({"role": "tool", "tool_call_id": f"call{turn:05}", "content": records})
        else:
            messages.append({"role": "user", "content": f"{records}\nWrite a long story about the orders."})
        reply = await ask(messages, TOOLS if case.turns > 1 else None)
        messages.append({"role": "assistant", "content": reply.get("content") or ""})


def client_of(case: Case, model: str, dtype: str) -> dict:
    settings = {"device": "cpu", "dtype": dtype, "temperature": 0, "max_tokens": case.max_tokens}
    return {"provider": "local", "model": model, **settings}


def best_rates(model) -> tuple[float, float]:
    """Return this CPU's FLOPs a second on a large product, and the bytes a second that it reads."""
    square, large = model.decoder.head.new_ones(1024, 1024, dtype=model.decoder.dtype), model.decoder.head

    def seconds(work: Callable) -> float:
        started = now()
        work()
        return now() - started

    product, read = (min(map(seconds, [work] * 5)) for work in (lambda: square @ square, large.amax))
    return 2 * 1024**3 / product, large.nbytes / read


async def sample(case: Case, model: str, dtype: str, trains: bool) -> tuple[float, list[list]]:
    """Print clawloop's figures, and return its seconds and each client's replies."""
    backend = LocalBackend(LLMClientConfig(**client_of(case, model, dtype)))
    loaded = await backend.engine.run(lambda model: model)
    replies = [[] for _ in range(case.clients)]

    def asker(own: list) -> Ask:
        async def ask(messages, tools):
            own.append(await backend.complete(Request(messages, tools)))
            return own[-1].message

        return ask

    started = now()
    await asyncio.gather(*(converse(case, n, asker(own)) for n, own in enumerate(replies)))
    seconds, decoder, computed = now() - started, loaded.decoder, loaded.sampler.computed_tokens
    prompts, sampled = (
        sum(getattr(reply, key) for own in replies for reply in own)
        for key in ("input_tokens", "output_tokens")
    )
    in_layers = sum(part.frozen.weight.numel() for layer in decoder.layers for part in layer.projections)
    flops, bandwidth = await backend.engine.run(best_rates)
    limit = 2 * (computed * in_layers + sampled * decoder.head.numel()) / flops
    print(
        f"clawloop {seconds:6.1f} s, {peak_bytes('cpu') / 1e9:.2f} GB: {prompts:,} prompt tokens and "
        f"{sampled:,} sampled, of which {computed:,} computed\n"
        f"limit    {limit:6.1f} s at {flops / 1e9:.0f} GFLOP/s. "
        f"A step reads weights for {decoder.weight_bytes / bandwidth:.2f} s at {bandwidth / 1e9:.0f} GB/s",
        flush=True,
    )
    if trains:
        samples = [Sample([reply.turn for reply in own], (-1) ** n) for n, own in enumerate(replies)]
        with TemporaryDirectory() as folder:
            started = now()
            await backend.trainer(WeightsConfig(), 0).step(samples, None, Path(folder, "adapter"))
        print(f"train    {now() - started:6.1f} s, {peak_bytes('cpu') / 1e9:.2f} GB", flush=True)
    await backend.close()
    return seconds, replies


def run_clawloop(*args) -> tuple[float, list[list]]:
    return asyncio.run(sample(*args))


def run_serve(case: Case, model: str, dtype: str) -> float:
    clients = dict.fromkeys(("task", "judge", "reflector"), client_of(case, model, dtype))
    with TemporaryDirectory() as folder, chdir(folder), ThreadPoolExecutor(case.clients) as pool:
        server = LiveServer({"llm_clients": clients, "output_dir": "live", "serve": {"port": 0}})

        async def ask(messages, tools):
            return server.say(*messages, **({"tools": tools} if tools else {}))[1]

        try:
            server.say("Hi", max_tokens=1)
            started = now()
            list(pool.map(lambda n: asyncio.run(converse(case, n, ask)), range(case.clients)))
            return now() - started
        finally:
            server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=native_precisions()[-1])
    parser.add_argument("--sides", nargs="*", choices=["generate", "serve", "train"], default=["generate"])
    for name in Case._fields:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="in place of the case's own")
    options = parser.parse_args()
    case = CASES[options.case]._replace(**{k: v for k in Case._fields if (v := getattr(options, k))})
    own, replies = apart(run_clawloop, case, options.model, options.dtype, "train" in options.sides)
    if "generate" in options.sides:
        by_turn = list(zip(*replies, strict=True))
        batches = [[reply.turn.prompt_ids for reply in turn] for turn in by_turn]
        seconds, texts = apart(generate, options.model, options.dtype, batches, case.max_tokens)
        ours = [reply.content for turn in by_turn for reply in turn]
        same = fmean(a.strip() == b.strip() for a, b in zip(ours, texts, strict=True))
        print(f"generate {seconds:6.1f} s ({seconds / own:.1f}x clawloop's); {same:.0%} of replies the same")
    if "serve" in options.sides:
        seconds = apart(run_serve, case, options.model, options.dtype)
        print(f"serve    {seconds:6.1f} s ({seconds / own:.2f}x clawloop's)")


if __name__ == "__main__":
    main()
