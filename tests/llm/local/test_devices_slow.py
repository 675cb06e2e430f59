"""What is asked of CUDA and MPS, checked on CPU tensors that claim to be on those devices."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from clawloop.llm.local import attention, model  # noqa: E402


def attend(length):
    generator = torch.Generator().manual_seed(0)
    query, memory = (
        torch.randn(length, 2, 3, 8, generator=generator),
        torch.randn(2, 2, length, 8, generator=generator),
    )
    spans = [attention.Span(np.arange(length), length)]
    shape = attention.Shape(2, 3, 8, frozenset([None]), torch.device("cpu"), torch.float32)
    return attention.TiledAttention(spans, np.zeros(length, int), shape)(query, memory, None)


@pytest.mark.parametrize("length", [1, 33, 64, 65, 129])
def test_cuda_never_gets_shared_keys_with_a_lone_last_query(monkeypatch, length):
    def kernel(query, key, value, bias):
        shared.append(key.stride(1) == value.stride(1) == 0)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, bias)

    expected, shared = attend(length), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(attention, "MISREADS_SHARED_KEYS", True)
    monkeypatch.setattr(attention, "MAX_FOLDED", 0)
    monkeypatch.setattr(attention, "sdpa_kernel", nullcontext)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", kernel)
    torch.testing.assert_close(attend(length), expected)
    assert shared == [length == 64]


def test_mps_gets_the_same_attention_without_a_fused_kernel(monkeypatch):
    expected = attend(65)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.delattr(attention, "scaled_dot_product_attention")
    torch.testing.assert_close(attend(65), expected)


@pytest.mark.parametrize(
    ("device", "key_heads", "is_eager"),
    [("mps", 8, True), ("cuda", 1, True), ("cuda", 8, False), ("cpu", 1, False)],
)
def test_transformers_own_attention_avoids_the_same_kernels(monkeypatch, device, key_heads, is_eager):
    monkeypatch.setattr(attention, "MISREADS_SHARED_KEYS", True)
    config = SimpleNamespace(num_key_value_heads=key_heads)
    assert attention.needs_eager_attention(torch.device(device), config) == is_eager


@pytest.mark.parametrize(("name", "index"), [(None, 2), ("cuda", 2), ("cuda:0", 2), ("cuda:4", 6)])
def test_each_torchrun_process_takes_its_own_gpu(monkeypatch, name, index):
    current = []
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch, "empty", lambda size, device: SimpleNamespace(device=torch.device(device)))
    assert [model.choose_device(name)] == current == [torch.device("cuda", index)]
