from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clawloop.config.llm import ModelSpec
from clawloop.core.episode import Turn
from clawloop.core.errors import RunStopped
from clawloop.llm.local import attention, products
from clawloop.llm.local.decoder import GraphedDecoder
from clawloop.llm.local.model import LocalModel
from clawloop.llm.local.request import BatchRow
from clawloop.llm.local.sampler import FastSampler, draw
from clawloop.llm.local.training.replica import logprobs
from tests.tiny_models import (
    ARCHITECTURES,
    LLAMA3_ROPE,
    build_tiny_model,
    load_reference,
    reference_logprobs,
    write_random_adapter,
)

SHARED = list(range(10, 50))
PROMPTS = [[*SHARED, 5], [*SHARED, 6, 7], SHARED[:20], [9], [*SHARED, 5], [*SHARED * 12, 8]]


def load(folder, architecture="llama", **settings):
    return LocalModel.load(ModelSpec(build_tiny_model(folder / "model", architecture, **settings), "cpu"))


def begin(model, prompt, seed=0, temperature=0.7, adapter=None, max_tokens=16):
    row = BatchRow(temperature, max_tokens, adapter, seed)
    model.start(row, list(prompt))
    return row


def finish(model, rows):
    while model.sampler.busy:
        model.sampler.step()
    return [row.future.result(0) for row in rows]


def assert_logprobs_match(network, turn, temperature=0.7):
    expected = reference_logprobs(network, turn, temperature).tolist()
    assert turn.logprobs == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_output_equals_generate(tmp_path, architecture, caplog):
    model = load(tmp_path, architecture)
    reference = load_reference(model.spec.name)
    for turn in finish(model, [begin(model, prompt, temperature=0) for prompt in PROMPTS]):
        expected = reference.generate(torch.tensor([turn.prompt_ids]), max_new_tokens=16, do_sample=False)
        assert turn.prompt_ids + turn.sampled_ids == expected[0].tolist()
    assert ("plain, slower path" in caplog.text) == (architecture in ("gemma2", "gpt2"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_interleaved_adapters_each_give_pefts_probabilities(tmp_path, architecture):
    model = load(tmp_path, architecture)
    name = model.spec.name
    some_layers = ["c_fc"] if architecture == "gpt2" else ["v_proj", "down_proj"]
    adapters = [
        None,
        write_random_adapter(name, tmp_path / "all"),
        write_random_adapter(name, tmp_path / "some", 1, r=2, target_modules=some_layers),
    ]
    references = {adapter: load_reference(name, adapter) for adapter in adapters}
    rows = [begin(model, prompt, n, adapter=a) for n, prompt in enumerate(PROMPTS) for a in adapters]
    for row, turn in zip(rows, finish(model, rows), strict=True):
        assert_logprobs_match(references[row.adapter], turn)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
        {"rope_type": "linear", "factor": 2.0},
        LLAMA3_ROPE,
    ],
)
def test_scaled_rope_and_biases_are_on_the_fast_path(tmp_path, rope):
    model = load(tmp_path, rope_parameters={"rope_theta": 1e4} | rope, attention_bias=True, mlp_bias=True)
    assert model.decoder
    assert_logprobs_match(load_reference(model.spec.name), finish(model, [begin(model, SHARED)])[0])


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt2", {}, "the architecture gpt2"),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, "the setting final_logit_softcapping"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "changes with length"),
    ],
)
def test_a_model_on_the_plain_path_says_why(tmp_path, caplog, architecture, settings, reason):
    assert not load(tmp_path, architecture, **settings).decoder
    assert reason in caplog.text


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text"])
def test_bfloat16_weights_give_float32s_result_unless_the_cpu_computes_in_them(
    tmp_path, monkeypatch, architecture, is_native
):
    monkeypatch.setattr(products, "cpu_has_bfloat16", lambda: is_native)
    monkeypatch.setattr(products, "WIDENED_ROWS", 20)
    name = build_tiny_model(tmp_path / "model", architecture, hidden_size=64)  # Gemma scales by its root
    load_reference(name).bfloat16().float().save_pretrained(name)
    adapter, results = write_random_adapter(name, tmp_path / "adapter"), []
    for dtype in ("bfloat16", "float32"):
        model = LocalModel.load(ModelSpec(name, "cpu", dtype))
        if not results:
            turns = finish(model, [begin(model, prompt, adapter=adapter) for prompt in PROMPTS[:4]])
        lora = model.read_adapter(adapter)
        logprob = logprobs(model, turns, lora.layout.view(flat := lora.flatten().requires_grad_()), 0.7)
        results.append(torch.autograd.grad(logprob.sum(), flat)[0])
    tolerance = 0.1 if is_native else 1e-4
    assert (logprob - torch.tensor([old for turn in turns for old in turn.logprobs])).abs().mean() < tolerance
    assert torch.dist(*results) < tolerance * results[1].norm()


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_seed_gives_one_reply_whatever_else_is_in_the_batch(tmp_path, architecture):
    model = load(tmp_path, architecture)
    together = finish(model, [begin(model, SHARED[: 30 + seed % 3], seed, 2.0) for seed in range(21)])
    for seed in (0, 7, 20):
        assert (
            finish(model, [begin(model, SHARED[: 30 + seed % 3], seed, 2.0)])[0].sampled_ids
            == together[seed].sampled_ids
        )
    assert len({tuple(turn.sampled_ids) for turn in together}) == 21


def draws(logits, temperature=1.0):
    rows = [BatchRow(temperature, 1, None, seed, ids=[0]) for seed in range(4000)]
    return draw(logits[None], rows, [0] * len(rows))


def test_tokens_are_drawn_with_their_probabilities():
    expected = {1: 0.1, 2: 0.3, 129: 0.15, 130: 0.05, 299: 0.4}
    probabilities = torch.tensor([expected.get(token, 0.0) for token in range(300)])
    counts = Counter(draws(probabilities.log() * 0.5, temperature=0.5))
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(expected, abs=0.02)


def test_output_that_is_not_finite_fails_only_its_own_row():
    broken, sound = rows = [BatchRow(1.0, 1, None, 0, ids=[0]) for _ in range(2)]
    draw(torch.tensor([[0.0, torch.nan], [0.0, 1.0]]), rows, [0, 1])
    assert "not finite" in str(broken.future.exception(0))
    assert sound.future.result(0).sampled_ids


def test_a_halted_model_leaves_a_backward_pass(windowed, monkeypatch):
    model, references = windowed
    lora = model.read_adapter(list(references)[1])
    trained = lora.layout.view(lora.flatten().requires_grad_())
    logprob = logprobs(model, [Turn(SHARED, [5], [])], trained, 1.0)
    monkeypatch.setattr(model.decoder, "halted", True)
    with pytest.raises(RunStopped):
        logprob.sum().backward()


def test_a_small_change_of_policy_changes_few_draws():
    logits = torch.zeros(2000)
    nudged = logits.index_fill(0, torch.tensor(0), 2.0)  # moves 0.3% of the probability
    assert sum(a != b for a, b in zip(draws(logits), draws(nudged), strict=True)) < 0.01 * 4000


def test_groups_playbooks_and_earlier_turns_are_computed_once(tmp_path):
    model = load(tmp_path)
    first, *_ = finish(model, [begin(model, SHARED, temperature=0, max_tokens=4) for _ in range(8)])
    assert model.sampler.computed_tokens == 40 + 3
    next_turn = [*SHARED, *first.sampled_ids, 7, 7]
    finish(model, [begin(model, prompt, max_tokens=1) for prompt in (next_turn, [*SHARED[:30], 3], SHARED)])
    assert model.sampler.computed_tokens == 43 + 3 + 1


def test_rows_join_and_leave_a_running_batch(tmp_path):
    model = load(tmp_path)
    long, cancelled = (begin(model, SHARED, seed, 0.0, max_tokens=500) for seed in range(2))
    model.sampler.step()
    cancelled.future.cancel()
    short = begin(model, [9, 9], max_tokens=2)
    model.sampler.step()
    model.sampler.step()
    assert (short.done, long.done, len(long.logprobs), len(cancelled.logprobs)) == (True, False, 3, 1)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    model = load(folder, "qwen2")
    adapters = [None, *(write_random_adapter(model.spec.name, folder / str(n), n) for n in range(3))]
    return model, {adapter: load_reference(model.spec.name, adapter) for adapter in adapters}


ARRIVALS = st.lists(
    st.tuples(
        st.integers(1, 40),
        st.lists(st.integers(3, 4), max_size=3),
        st.integers(0, 3),
        st.integers(0, 3),
        st.booleans(),
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=25)
@given(ARRIVALS, st.integers(8, 120))
def test_a_small_cache_evicts_and_waits_but_stays_right(windowed, arrivals, capacity):
    model, references = windowed
    model.sampler = sampler = FastSampler(model.decoder, model.read_adapter, capacity)
    rows = []
    for seed, (shared, own, adapter, pause, cancel) in enumerate(arrivals):
        row = begin(model, SHARED[:shared] + own, seed, adapter=list(references)[adapter], max_tokens=4)
        for _ in range(pause):
            sampler.step()
        if not (cancel and row.future.cancel()):
            rows.append(row)
    for row, turn in zip(rows, finish(model, rows), strict=True):
        assert_logprobs_match(references[row.adapter], turn)
    assert sampler._tree.available == sampler._tree.capacity <= max(capacity, 47)


def test_rows_with_high_limits_run_together_and_take_turns_once_they_outgrow_the_cache(windowed, monkeypatch):
    monkeypatch.setattr("clawloop.llm.local.sampler.RESERVED_TOKENS", 2)
    model, references = windowed
    model.sampler = sampler = FastSampler(model.decoder, model.read_adapter, 20)
    rows = [begin(model, [9, 10 + seed], seed, max_tokens=30) for seed in range(4)]
    sampler.step()
    assert all(row.logprobs for row in rows)
    for turn in finish(model, rows):
        assert_logprobs_match(references[None], turn)
    assert sum(len(row.ids) for row in rows) > 40
    assert sampler._tree.available == sampler._tree.capacity


@pytest.mark.parametrize(
    "settings",
    [
        {"CPU_TILE_COST": 0, "MAX_TILE_QUERIES": 7},
        {"CPU_TILE_COST": 10**9, "MAX_FOLDED": 0},
        {"SHORTEST_RUN": 1000, "LARGEST_BLOCK": 4000},
    ],
)
def test_tiling_does_not_change_the_result(windowed, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setattr(attention, name, value)
    model, references = windowed
    model.sampler = FastSampler(model.decoder, model.read_adapter)
    for turn in finish(model, [begin(model, prompt, n) for n, prompt in enumerate(PROMPTS * 2)]):
        assert_logprobs_match(references[None], turn)


def test_a_reply_copies_neither_its_long_prompt_nor_what_is_outside_its_window(windowed, monkeypatch):
    monkeypatch.setattr(attention, "SHORTEST_RUN", 2**14)
    model, _ = windowed
    model.sampler = FastSampler(model.decoder, model.read_adapter)
    for seed in range(2):
        begin(model, [seed + 5, *SHARED * 100], seed, max_tokens=50)
    while model.sampler.computed_tokens < 8010:
        model.sampler.step()
    with torch.profiler.profile(record_shapes=True) as profile:
        model.sampler.step()
    gathered = [event.input_shapes[2][0] for event in profile.events() if event.name == "aten::index_select"]
    assert 0 < max(gathered) < 500


def test_the_steps_that_cuda_captures_are_right_and_few(windowed, monkeypatch):
    """The capture is a stand-in. Like a graph, it replays the first call, on that call's tensors."""
    model, references = windowed
    monkeypatch.setattr(model.chat, "stop_ids", frozenset())
    model.sampler = sampler = FastSampler(model.decoder, model.read_adapter, 2000)
    for tensor in (sampler._storage.hidden, *sampler._storage._memory):
        tensor.fill_(torch.nan)
    captured = []
    sampler._graphs = GraphedDecoder(
        model.decoder, sampler._storage, lambda work: captured.append(work) or work
    )
    prompts = [*PROMPTS[:5], (SHARED * 7)[:250]]
    rows = [begin(model, prompt, n, adapter=a) for n, prompt in enumerate(prompts) for a in references]
    for row, turn in zip(rows, finish(model, rows), strict=True):
        assert_logprobs_match(references[row.adapter], turn)
    assert len(captured) == 4  # two widths, with and without an adapter


def test_a_captured_step_never_reads_a_value_on_the_host(tmp_path):
    """Meta tensors have no values, so anything that a CUDA capture would refuse to wait for raises."""
    from clawloop.llm.local.decoder import Decoder, Storage

    decoder = Decoder(
        load_reference(build_tiny_model(tmp_path, "qwen2")).to("meta", torch.bfloat16).requires_grad_(False)
    )
    captured = []
    graphs = GraphedDecoder(decoder, Storage(decoder, 64), lambda work: captured.append(work) or work)
    assert graphs.run([5, 6], [1, 2], [[0, 1], [0, 2, 3]], decoder.fuse(None))
    assert len(captured) == 1
