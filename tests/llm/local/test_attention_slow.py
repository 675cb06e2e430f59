import numpy as np
import pytest
import torch

from clawloop.llm.local import attention
from clawloop.llm.local.attention import Shape, Span, TiledAttention

SPANS = [Span(np.arange(70), 70), Span(np.r_[:40, 70:100], 30)]


def plain(query_TGHD, memory_2GSD):
    seen = torch.ones(100, 100).tril().bool()
    seen[70:, 40:70] = False
    scores = torch.einsum("tghd,gsd->ghts", query_TGHD, memory_2GSD[0]) / 8**0.5
    return torch.einsum("ghts,gsd->tghd", scores.where(seen, -torch.inf).softmax(-1), memory_2GSD[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(
    "settings", [{}, {"CACHED_SCORES": 1}, {"MAX_KEPT_KEYS": 0}, {"MAX_KEPT_KEYS": 0, "MAX_FOLDED": 0}]
)
def test_every_kernel_gives_plain_attention_and_its_gradient(monkeypatch, settings, dtype, tolerance):
    for name, value in settings.items():
        monkeypatch.setattr(attention, name, value)
    torch.manual_seed(0)
    given = [torch.randn(size).to(dtype).requires_grad_() for size in ((100, 2, 3, 8), (2, 2, 100, 8))]
    shape = Shape(2, 3, 8, frozenset([None]), torch.device("cpu"), dtype)
    ours = TiledAttention(SPANS, np.zeros(100, int), shape)(*given, None)
    results = [
        (each, *torch.autograd.grad(each.square().sum(), given))
        for each in (ours, plain(*(part.double() for part in given)))
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
