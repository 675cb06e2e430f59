"""Matrix products with a model's frozen weights, in the form that is fastest on each device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

FEW_TOKENS = 128
SIMD_ROWS = 8
WIDENED_ROWS = 256
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


def cpu_has_bfloat16() -> bool:
    # Every CPU with AMX has this too. Only oneDNN uses the instructions.
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def working_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype to compute in: the weights' own, or float32 on a CPU that would emulate it."""
    is_native = not weight.is_cpu or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    return weight.dtype if is_native else torch.float32


def spare_rows(count: int, device: torch.device) -> int:
    """Return how many rows pad a small batch on a CPU, where each new shape compiles a kernel."""
    return -count % SIMD_ROWS if device.type == "cpu" and SIMD_ROWS < count <= FEW_TOKENS else 0


def product(x_TI: Tensor, weight_OI: Tensor, added_TO: Tensor | None = None) -> Tensor:
    """Return `added + x @ weight.T`, without a gradient."""
    if x_TI.is_cpu and HAS_ONEDNN:
        # The operator that torch.compile uses. In float32 on an AMD CPU, it is twice as fast as MKL.
        onednn = torch.ops.mkldnn._linear_pointwise
        y_TO: Tensor = (
            onednn.default(x_TI, weight_OI, None, "none", [], "")
            if added_TO is None
            else onednn.binary(x_TI, added_TO, weight_OI, None, "add")
        )
        return y_TO
    return linear(x_TI, weight_OI) if added_TO is None else added_TO.addmm(x_TI, weight_OI.T)


def blocks_of(weight_OI: Tensor, rows: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the weights in `dtype`, some rows at a time. A converted block lasts only until the next."""
    if weight_OI.dtype == dtype:
        yield from weight_OI.split(rows)
        return
    scratch = weight_OI.new_empty(min(rows, len(weight_OI)), weight_OI.shape[1], dtype=dtype)
    for block in weight_OI.split(rows):
        yield scratch[: len(block)].copy_(block)


class Frozen:
    """A matrix of weights that are never trained.

    A CPU holds it in oneDNN's own layout, which halves the time for a few tokens. If the CPU would emulate
    its dtype, blocks of it are converted to float32 in the cache, and never kept.
    """

    def __init__(self, weight_OI: Tensor) -> None:
        self.dtype = working_dtype(weight_OI)
        if weight_OI.is_cpu and HAS_ONEDNN and weight_OI.dtype == self.dtype:
            weight_OI = torch.ops.mkldnn._reorder_linear_weight(weight_OI, FEW_TOKENS)
        self.weight = weight_OI

    def __call__(self, x_TI: Tensor, added_TO: Tensor | None = None) -> Tensor:
        """Return `added + x @ weight.T`."""
        apply: Any = _FrozenProduct.apply if torch.is_grad_enabled() else Frozen.forward
        y_TO: Tensor = apply(self, x_TI, added_TO)
        return y_TO

    def forward(self, x_TI: Tensor, added_TO: Tensor | None) -> Tensor:
        if self.weight.dtype == self.dtype:
            return product(x_TI, self.weight, added_TO)
        y_TO = torch.cat([product(x_TI, block) for block in self._widened()], dim=1)
        return y_TO if added_TO is None else y_TO.add_(added_TO)

    def backward(self, gradient_TO: Tensor) -> Tensor | None:
        if self.weight.dtype == self.dtype:
            return product(gradient_TO, self.weight.to_dense().T)
        gradient_TI = None
        for part, block in zip(gradient_TO.split(WIDENED_ROWS, dim=1), self._widened(), strict=True):
            gradient_TI = product(part, block.T, gradient_TI)
        return gradient_TI

    def _widened(self) -> Iterator[Tensor]:
        return blocks_of(self.weight, WIDENED_ROWS, self.dtype)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frozen: Frozen, x_TI: Tensor, added_TO: Tensor | None) -> Tensor:
        ctx.frozen = frozen
        return frozen.forward(x_TI, added_TO)

    @staticmethod
    def backward(ctx: Any, gradient_TO: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        _, of_x, of_added = ctx.needs_input_grad
        return None, ctx.frozen.backward(gradient_TO) if of_x else None, gradient_TO if of_added else None
