import asyncio
import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from clawloop import LLMClientConfig
from clawloop.config.weights import WeightsConfig
from clawloop.core.episode import Turn
from clawloop.core.errors import RunFailed
from clawloop.llm import checkpoints
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.local.training import replica
from clawloop.llm.local.training.packing import PackedTurns, plan_shared
from clawloop.llm.local.training.weighting import WeightedTurn
from clawloop.llm.protocol import Request
from clawloop.llm.trainer import Sample
from tests.tiny_models import (
    ARCHITECTURES,
    build_tiny_model,
    load_reference,
    reference_logprobs,
    write_random_adapter,
)

TEMPERATURE = 0.7
MAX_TOKENS = 9
ADVANTAGES = [1.5, -0.5, -1.0, 0.0, 0.7, -0.7]


def with_backend(model, work, **settings):
    async def main():
        config = LLMClientConfig(
            provider="local", model=model, temperature=TEMPERATURE, max_tokens=MAX_TOKENS, **settings
        )
        backend = LocalBackend(config)
        try:
            return await work(backend)
        finally:
            await backend.close()

    return asyncio.run(main())


async def play(backend, adapter):
    """Two groups of episodes, of one or two turns and of unequal lengths."""

    async def episode(n, advantage):
        history = [{"role": "user", "content": f"Question {n // 3}"}]
        first = await backend.complete(Request(history, seed=n, adapter=adapter))
        turn = first.turn
        turns = [Turn(turn.prompt_ids, turn.sampled_ids[: n + 2], turn.logprobs[: n + 2])]
        if n % 2:
            history += [first.message, {"role": "user", "content": "Sure?"}]
            turns.append((await backend.complete(Request(history, seed=n, adapter=adapter))).turn)
        return Sample(turns, advantage)

    return await asyncio.gather(*(episode(n, advantage) for n, advantage in enumerate(ADVANTAGES)))


def train(model, samples, source, target, **settings):
    return with_backend(
        model,
        lambda backend: backend.trainer(WeightsConfig(**settings), 0).step(samples, source, target),
    )


def plain_loss(network, samples, config):
    """GRPO as its papers state it, one turn at a time."""
    sums, lengths = [], []
    for sample in samples:
        new = torch.cat([reference_logprobs(network, turn, TEMPERATURE) for turn in sample.turns])
        with torch.no_grad(), network.disable_adapter():
            base = torch.cat([reference_logprobs(network, turn, TEMPERATURE) for turn in sample.turns])
        ratio = torch.exp(new - torch.tensor([old for turn in sample.turns for old in turn.logprobs]))
        clipped = torch.clamp(ratio, 1 - config.clip_low, 1 + config.clip_high)
        kl = torch.exp(base - new) - (base - new) - 1
        sums.append((config.kl * kl - torch.min(ratio * sample.advantage, clipped * sample.advantage)).sum())
        lengths.append(len(new))
    if config.loss == "grpo":
        return sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(samples)
    return sum(sums) / (sum(lengths) if config.loss == "dapo" else len(samples) * MAX_TOKENS)


def trainable(network):
    return {name.replace(".default", ""): p for name, p in network.named_parameters() if p.requires_grad}


def gradient_in(checkpoint):
    """After one update, Adam's first moment is a tenth of the clipped gradient."""
    return load_file(checkpoint / checkpoints.OPTIMISER_FILE)["exp_avg"] * 10


def weights_in(checkpoint):
    return load_file(checkpoint / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("case")
    model = build_tiny_model(folder / "model")
    adapter = write_random_adapter(model, folder / "adapter")
    return model, with_backend(model, lambda backend: play(backend, adapter)), adapter


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("llama", {"loss": "grpo", "kl": 0.1}),
        ("llama", {"loss": "dr_grpo", "micro_batch_tokens": 70}),
        ("gemma3_text", {"micro_batch_tokens": 70}),
        ("mistral", {"micro_batch_tokens": 12}),
        ("gemma2", {"kl": 0.1, "micro_batch_tokens": 70}),
    ],
)
def test_loss_and_gradient_equal_a_plain_implementation(tmp_path, monkeypatch, architecture, settings):
    monkeypatch.setattr(replica, "CPU_LOGITS", 2000)  # several chunks
    model = build_tiny_model(tmp_path / "model", architecture)
    adapter = write_random_adapter(model, tmp_path / "adapter")
    fresh = with_backend(model, lambda backend: play(backend, adapter))

    def shifted(turn):  # as if other weights had sampled it, so that both sides of the clip are met
        return replace(turn, logprobs=[old + 0.3 * (n % 3 - 1) for n, old in enumerate(turn.logprobs)])

    samples = [replace(sample, turns=list(map(shifted, sample.turns))) for sample in fresh]
    step = train(model, samples, adapter, tmp_path / "next", **settings)

    reference = load_reference(model, adapter)
    loss = plain_loss(reference, samples, WeightsConfig(**settings))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(trainable(reference).values(), 1.0)
    gradient = torch.cat([parameter.grad.flatten() for parameter in trainable(reference).values()])
    assert step.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert step.metrics["gradient_norm"] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(gradient_in(tmp_path / "next"), gradient, atol=1e-5, rtol=1e-3)
    assert train(model, fresh, adapter, tmp_path / "fresh").metrics["sampler_gap"] < 1e-4


def test_several_updates_equal_adamw_on_peft(case, tmp_path):
    model, samples, adapter = case
    train(model, samples, adapter, tmp_path / "next", updates=3, learning_rate=1e-3)
    reference = load_reference(model, adapter)
    adam = torch.optim.AdamW(trainable(reference).values(), 1e-3, weight_decay=0)
    for _ in range(3):
        adam.zero_grad()
        plain_loss(reference, samples, WeightsConfig()).backward()
        torch.nn.utils.clip_grad_norm_(trainable(reference).values(), 1.0)
        adam.step()
    torch.testing.assert_close(weights_in(tmp_path / "next"), trainable(reference), atol=5e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_peft_loads_a_checkpoint_with_the_same_outputs(tmp_path, architecture):
    model, target = build_tiny_model(tmp_path / "model", architecture), tmp_path / "next"
    train(model, with_backend(model, lambda backend: play(backend, None)), None, target, learning_rate=0.01)
    turn = with_backend(model, lambda backend: play(backend, target))[1].turns[1]
    tuned, base = (
        reference_logprobs(load_reference(model, a), turn, TEMPERATURE).tolist() for a in (target, None)
    )
    assert turn.logprobs == pytest.approx(tuned, abs=2e-4)
    assert turn.logprobs != pytest.approx(base, abs=0.01)


def test_going_on_from_disk_equals_going_on_in_memory(case, tmp_path):
    model, samples, _ = case

    async def two_steps(backend):
        trainer = backend.trainer(WeightsConfig(), 0)
        await trainer.step(samples, None, tmp_path / "1")
        return await trainer.step(samples[:3], tmp_path / "1", tmp_path / "2")

    step = with_backend(model, two_steps)
    assert train(model, samples[:3], tmp_path / "1", tmp_path / "again") == step
    for file in (tmp_path / "2").iterdir():
        assert file.read_bytes() == (tmp_path / "again" / file.name).read_bytes()
    assert train(model, [], None, tmp_path / "2") == step  # a finished checkpoint is never written again


def test_bfloat16_base_weights_do_not_drift(case, tmp_path):
    async def work(backend):
        def snapshot(model):
            layers = model.decoder.layers if model.decoder else []
            frozen = [part.frozen.weight.to_dense() for layer in layers for part in layer.projections]
            return [tensor.clone() for tensor in [*frozen, *model.network.state_dict().values()]]

        before, source = await backend.engine.run(snapshot), None
        trainer = backend.trainer(WeightsConfig(learning_rate=0.01), 0)
        for n in range(3):
            step = await trainer.step(await play(backend, source), source, source := tmp_path / str(n))
            assert step.metrics["sampler_gap"] < 0.05
        torch.testing.assert_close(await backend.engine.run(snapshot), before, atol=0, rtol=0)

    with_backend(case[0], work, dtype="bfloat16")


def fail_above(tokens, monkeypatch, error):
    """Run out of memory halfway through the backward pass."""
    real = replica.logprobs

    def run_out(_):
        raise error

    def limited(model, turns, *args):
        result = real(model, turns, *args)
        if len(PackedTurns.of(turns).ids) > tokens:
            result.register_hook(run_out)
        return result

    monkeypatch.setattr(replica, "logprobs", limited)


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_out_of_memory_shrinks_the_micro_batch_and_goes_on(case, tmp_path, monkeypatch, caplog, kind):
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**55)
    train(*case, tmp_path / "roomy")
    fail_above(90, monkeypatch, refusal.value if kind == "cpu" else torch.OutOfMemoryError("CUDA"))
    train(*case, tmp_path / "tight")
    assert "Out of memory" in caplog.text
    torch.testing.assert_close(gradient_in(tmp_path / "tight"), gradient_in(tmp_path / "roomy"))


def test_a_turn_that_cannot_fit_ends_the_run_with_the_remedy(case, tmp_path, monkeypatch):
    fail_above(0, monkeypatch, torch.OutOfMemoryError("CUDA"))
    with pytest.raises(RunFailed, match="lower max_tokens"):
        train(*case, tmp_path / "next")


def test_a_step_that_is_not_finite_leaves_no_trace(case, tmp_path):
    model, samples, _ = case

    async def work(backend):
        trainer = backend.trainer(WeightsConfig(), 0)
        await trainer.step(samples, None, tmp_path / "1")
        step = await trainer.step([replace(samples[0], advantage=math.inf)], tmp_path / "1", tmp_path / "bad")
        await trainer.step(samples, tmp_path / "1", tmp_path / "2")
        return step

    assert "not finite" in with_backend(model, work).skipped
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    train(model, samples, tmp_path / "1", tmp_path / "clean")
    torch.testing.assert_close(weights_in(tmp_path / "2"), weights_in(tmp_path / "clean"), atol=0, rtol=0)


def test_a_step_with_no_signal_says_why(case, tmp_path):
    model, samples, _ = case
    flat = [replace(sample, advantage=0.0) for sample in samples]
    assert "better or worse" in train(model, flat, None, tmp_path / "next", kl=0.1).skipped
    assert "no episode has a reward" in train(model, [], None, tmp_path / "next").skipped
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_no_half_checkpoint(case, tmp_path, monkeypatch):
    def fill_up(path, chunks):
        if path.name == checkpoints.OPTIMISER_FILE:
            raise OSError(28, "No space left on device")
        path.write_bytes(b"".join(chunks))

    monkeypatch.setattr(checkpoints, "write_atomically", fill_up)
    with pytest.raises(RunFailed, match="No space left"):
        train(*case, tmp_path / "next")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["step.json", "adapter_config.json", "adapter_model.safetensors", "optimiser.safetensors"]
)
def test_a_damaged_checkpoint_is_named(case, tmp_path, name):
    model, samples, _ = case
    train(model, samples, None, first := tmp_path / "first")
    (first / name).write_bytes((first / name).read_bytes()[:20])
    source, target = (None, first) if name == "step.json" else (first, tmp_path / "next")
    with pytest.raises(RunFailed, match=str(first)):
        train(model, samples, source, target)


def test_a_real_model_learns_the_reply_that_was_rewarded(tmp_path):
    async def work(backend):
        requests = [Request([{"role": "user", "content": "Name a colour."}], seed=n) for n in range(4)]
        turns = [reply.turn for reply in await asyncio.gather(*map(backend.complete, requests))]
        samples = [Sample([turn], 1.5 if turn == turns[0] else -0.5) for turn in turns]
        trainer = backend.trainer(WeightsConfig(), 0)
        assert (await trainer.step(samples, None, tmp_path / "1")).metrics["sampler_gap"] < 1e-4
        tuned = await backend.engine.run(
            lambda model: replica.logprobs(model, turns[:1], model.read_adapter(tmp_path / "1"), TEMPERATURE)
        )
        assert tuned.sum() > sum(turns[0].logprobs) + 0.1

    with_backend("HuggingFaceTB/SmolLM2-135M-Instruct", work)


def test_a_checkpoint_holds_no_pickle(case, tmp_path):
    train(*case, tmp_path / "next")
    for file in (tmp_path / "next").iterdir():
        assert json.loads(file.read_text()) if file.suffix == ".json" else load_file(file)


def test_only_sampled_tokens_are_targets_and_shared_ones_are_computed_once():
    turns = [Turn([1, 2], [3, 4], []), Turn([1, 2, 3, 4, 5], [6], []), Turn([1, 2], [7, 8], [])]
    packed = PackedTurns.of(turns)
    assert packed.ids.tolist() == [1, 2, 3, 4, 5, 7]
    assert (packed.ids[packed.sources].tolist(), packed.targets.tolist()) == (
        [2, 3, 5, 2, 7],
        [3, 4, 6, 7, 8],
    )


def test_a_long_playbook_is_not_paid_for_again_by_every_turn():
    def plan(prompt):
        turns = [WeightedTurn(Turn([0] * prompt, [n] * 21, []), 1.0, 1.0) for n in range(32)]
        return [(batch.tokens, round(batch.recompute, 1)) for batch in plan_shared(turns, 512)]

    assert plan(12) == [(512, 0), (152, 0)]
    assert plan(1000) == [(1640, 0.8)]


def test_a_conversation_of_any_length_is_computed_once():
    turns = [WeightedTurn(Turn([0] * 500 * n, [0] * 21, []), 1.0, 1.0) for n in range(1, 41)]
    assert [(batch.tokens, batch.recompute) for batch in plan_shared(turns, 1024)] == [(20_020, 1)]
