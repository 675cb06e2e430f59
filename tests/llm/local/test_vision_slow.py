"""Image-text models with tiny random weights, against transformers' own processor and forward pass."""

import asyncio
import random
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from clawloop import LLMClientConfig, Outcome, TrainConfig, register_env, train
from clawloop.config.weights import WeightsConfig
from clawloop.core.errors import EpisodeError
from clawloop.data.values import inline_image
from clawloop.llm.local import attention, decoder, sampler, vision
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.local.decoder import GraphedDecoder
from clawloop.llm.local.lora import Lora
from clawloop.llm.local.model import read_pretrained, save_merged
from clawloop.llm.protocol import Request
from clawloop.llm.trainer import Sample
from clawloop.runs.directory import RunDir
from clawloop.runs.episodes import episode_key
from clawloop.runs.writer import claim
from tests.tiny_models import VISION_TOWERS, build_tiny_model, build_tiny_vision_model, write_random_adapter

WIDE, ALIKE, TALL = (
    Image.frombytes("RGB", size, random.Random(n).randbytes(3 * size[0] * size[1]))
    for n, size in enumerate([(40, 24), (40, 24), (16, 32)])
)
CHATS = [
    [["Look: ", WIDE, "What now?"]],
    [["Look: ", ALIKE, "What now?"]],
    [["Look: ", WIDE, "What now?"], ["Hm."], [TALL, WIDE]],
    [["No image."]],
]


def messages_of(chat):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": str(inline_image(item))}}

    return [{"role": ("user", "assistant")[n % 2], "content": [*map(part, c)]} for n, c in enumerate(chat)]


def with_backend(name, work, **settings):
    async def main():
        backend = LocalBackend(LLMClientConfig(provider="local", model=name, max_tokens=6, **settings))
        try:
            return await work(backend)
        finally:
            await backend.close()

    return asyncio.run(main())


async def answer(backend, adapter=None):
    requests = [Request(messages_of(chat), seed=n, adapter=adapter) for n, chat in enumerate(CHATS)]
    return [reply.turn for reply in await asyncio.gather(*map(backend.complete, requests))]


def reference_logprobs(network, processor, chat, turn):
    content = [
        [{"type": "text", "text": i} if isinstance(i, str) else {"type": "image"} for i in c] for c in chat
    ]
    messages = [{"role": ("user", "assistant")[n % 2], "content": parts} for n, parts in enumerate(content)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [item for parts in chat for item in parts if not isinstance(item, str)]
    inputs = dict(processor([images] if images else None, [text], return_tensors="pt"))
    token = network.config.image_token_id
    assert inputs["input_ids"][0].tolist() == [token if n < 0 else n for n in turn.prompt_ids]
    more = torch.tensor([turn.sampled_ids[:-1]], dtype=torch.long)
    del inputs["attention_mask"]
    for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], more * (key == "input_ids")], 1)
    logprobs = network(**inputs).logits[0, len(turn.prompt_ids) - 1 :].log_softmax(-1)
    return logprobs[range(len(turn.sampled_ids)), turn.sampled_ids]


@pytest.fixture
def encoded(monkeypatch):
    """The URL of each image that goes through the tower."""
    urls, read = [], vision._open
    monkeypatch.setattr(vision, "_open", lambda url: urls.append(url) or read(url))
    return urls


@pytest.mark.parametrize(
    ("architecture", "is_plain"), [*((name, False) for name in VISION_TOWERS), ("qwen3_vl", True)]
)
def test_sampling_and_the_gradient_equal_transformers(architecture, is_plain, encoded, monkeypatch, caplog):
    # So that steps and tiles end inside images.
    monkeypatch.setattr(sampler, "CPU_STEP_TOKENS", 13)
    monkeypatch.setattr(attention, "MAX_TILE_QUERIES", 7)
    if is_plain:
        monkeypatch.setattr(decoder, "VISION_ARCHITECTURES", ())
    name, advantages = build_tiny_vision_model("model", architecture), [1, -1, 2, -2]
    first, second = Path("first"), Path("second")

    async def work(backend):
        for source, target in [(None, first), (first, second)]:
            turns = await answer(backend, source)
            samples = [Sample([turn], advantage) for turn, advantage in zip(turns, advantages, strict=True)]
            output = await backend.trainer(WeightsConfig(learning_rate=0.01), 0).step(samples, source, target)
        return turns, output.metrics

    turns, metrics = with_backend(name, work)
    assert len(encoded) == 3
    assert ("plain, slower path" in caplog.text) == is_plain
    assert all("_model.layers" in key for key in load_file(second / "adapter_model.safetensors"))

    base, _, processor = read_pretrained(name, "float32")
    network = PeftModel.from_pretrained(base, first, is_trainable=True).eval()
    expected = [reference_logprobs(network, processor, *pair) for pair in zip(CHATS, turns, strict=True)]
    for turn, logprobs in zip(turns, expected, strict=True):
        assert turn.logprobs == pytest.approx(logprobs.tolist(), abs=2e-4)
    loss = sum(a * each.sum() for a, each in zip(advantages, expected, strict=True)) / sum(map(len, expected))
    gradient = torch.autograd.grad(loss, [p for p in network.parameters() if p.requires_grad])
    assert metrics["gradient_norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(gradient)), rel=1e-3)
    assert metrics["sampler_gap"] < 1e-4

    save_merged(name, first, Path("merged"))
    merged = AutoModelForImageTextToText.from_pretrained("merged")
    again = reference_logprobs(merged, read_pretrained("merged", "float32").processor, CHATS[2], turns[2])
    assert again.tolist() == pytest.approx(turns[2].logprobs, abs=2e-4)


def test_an_adapter_that_was_trained_on_the_text_half_alone_still_loads():
    adapter = write_random_adapter(build_tiny_model("text", "qwen3"), Path("adapter"))
    lora = Lora.read(
        adapter, read_pretrained(build_tiny_vision_model("model", "qwen3_vl"), "float32").network
    )
    assert "model.language_model.layers.1.mlp.up_proj" in lora.factors


def test_graphs_and_a_full_cache_of_images_change_nothing(monkeypatch):
    name = build_tiny_vision_model("model", "qwen2_5_vl")

    def use_graphs(model):
        own = model.sampler
        own._graphs = GraphedDecoder(model.decoder, own._storage, lambda work: work)

    async def graphed(backend):
        await backend.engine.run(use_graphs)
        return await answer(backend)

    expected = with_backend(name, answer)
    monkeypatch.setattr(vision, "MAX_CACHE_BYTES", 1)
    for turn, other in zip(with_backend(name, graphed), expected, strict=True):
        assert turn.logprobs == pytest.approx(other.logprobs, abs=2e-4)


def test_bad_images_fail_alone_and_old_ones_are_left_out():
    def showing(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    async def work(backend):
        for url, words in [
            ("http://127.0.0.1/a.png?key=hidden", r"fetches no image.*a\.png;"),
            ("data:image/png;base64,AAAA", "no PNG"),
            (inline_image(WIDE)[:402], "cannot be read"),
        ]:
            with pytest.raises(EpisodeError, match=words):
                await backend.complete(Request(showing(url)))
        chats = [
            [["<image> \ufffc0\ufffc", WIDE]],
            [[WIDE], ["Hm."], [TALL]],
            [[WIDE], ["Hm."], [TALL, ALIKE]],
        ]
        return [(await backend.complete(Request(messages_of(chat)))).turn for chat in chats]

    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}
    turns = with_backend(build_tiny_vision_model("model"), work, max_images=1, extra_body=whole)
    shown = [[WIDE], [TALL], [TALL, ALIKE]]
    assert [[*turn.images.values()] for turn in turns] == [[*map(inline_image, some)] for some in shown]
    assert [sum(n < 0 for n in turn.prompt_ids) for turn in turns] == [4, 4, 8]


def test_a_run_stores_each_image_once_and_reads_its_turns_back(encoded):
    class Looking:
        async def run_episode(self, task, agent):
            await agent.chat(messages_of([[WIDE]]))
            reply = await agent.chat(messages_of([["(Dropped.)"], ["Hm."], [TALL]]))
            return Outcome(reply.turn.sampled_ids[0] % 2)

    register_env("looking")(lambda config, clients: (Looking(), [f"task {n}" for n in range(8)]))
    task = {"provider": "local", "model": build_tiny_vision_model("model"), "max_tokens": 2}
    config = TrainConfig(
        mode="weight", env_type="looking", llm_clients={"task": task}, n_iterations=1, output_dir="run"
    )
    assert train(config).episodes.errors == 0
    assert len(encoded) == len([*Path("run/images").iterdir()]) == 2
    assert "base64" not in Path("run/episodes.jsonl").read_text()
    policy, tasks = RunDir(Path("run")).checkpoint().start, RunDir(Path("run")).tasks("train")
    with claim(Path("run"), resume=True) as run:
        keys = [episode_key(policy.version, task.id, 0, 0) for task in tasks]
        (episode,) = (run.episodes[key] for key in keys if key in run.episodes)
    assert [turn.images[min(turn.prompt_ids)] for turn in episode.turns] == [*map(inline_image, [WIDE, TALL])]
