"""Matrix products with a model's frozen weights, in the form that is fastest on each device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from clawloop.llm.local.lora import Factors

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
    """Return how many rows pad a small batch on a CPU, where BLAS multiplies 32 rows faster than 23."""
    return -count % SIMD_ROWS if device.type == "cpu" and SIMD_ROWS < count <= FEW_TOKENS else 0


def project(
    x_TI: Tensor, weight_OI: Tensor, bias: Tensor | None = None, lora: Factors | None = None
) -> Tensor:
    """Return a linear layer's output with its LoRA, in the dtype of `x_TI`."""
    if x_TI.dtype != weight_OI.dtype:
        product: Any = _Widened.apply
        y_TO: Tensor = product(x_TI, weight_OI)
        y_TO = y_TO if bias is None else y_TO + bias
        return y_TO.addmm(linear(x_TI, lora.down), lora.up.T) if lora else y_TO
    if x_TI.is_cpu and x_TI.dtype == torch.float32 and 1 < len(x_TI) <= FEW_TOKENS:
        y_OT = _streamed(weight_OI, x_TI)
        y_OT = y_OT if bias is None else y_OT.add_(bias[:, None])
        y_OT = y_OT.addmm_(lora.up, lora.down @ x_TI.T) if lora else y_OT
        return y_OT.T if len(x_TI) > SIMD_ROWS else y_OT.T.contiguous()
    if lora:  # the large product comes last, so that a recomputed layer stops before its final one
        return linear(linear(x_TI, lora.down), lora.up, bias).addmm_(x_TI, weight_OI.T)
    return linear(x_TI, weight_OI, bias)


def _streamed(weight_OI: Tensor, x_TI: Tensor) -> Tensor:
    """Return `weight @ x.T`. In this order the library repacks the few tokens, and not the weights."""
    if HAS_ONEDNN and len(x_TI) > SIMD_ROWS // 2 and not x_TI.requires_grad:
        # The operator that torch.compile uses. It has no gradient, and takes a quarter less time than MKL.
        y_OT: Tensor = torch.ops.mkldnn._linear_pointwise(weight_OI, x_TI.contiguous(), None, "none", [], "")
        return y_OT
    return weight_OI @ x_TI.T


def blocks_of(weight_OI: Tensor, rows: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the weights in `dtype`, some rows at a time. A converted block lasts only until the next."""
    if weight_OI.dtype == dtype:
        yield from weight_OI.split(rows)
        return
    scratch = weight_OI.new_empty(min(rows, len(weight_OI)), weight_OI.shape[1], dtype=dtype)
    for block in weight_OI.split(rows):
        yield scratch[: len(block)].copy_(block)


class _Widened(torch.autograd.Function):
    """A float32 product with 16-bit weights, which are converted in the CPU's cache and never kept."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_OI: Tensor) -> Tensor:
        ctx.weight, y_TO = weight_OI, x_TI.new_empty(len(x_TI), len(weight_OI))
        blocks = blocks_of(weight_OI, WIDENED_ROWS, x_TI.dtype)
        for part, block in zip(y_TO.split(WIDENED_ROWS, dim=1), blocks, strict=True):
            torch.mm(x_TI, block.T, out=part)
        return y_TO

    @staticmethod
    def backward(ctx: Any, gradient_TO: Tensor) -> tuple[Tensor, None]:
        gradient_TI = gradient_TO.new_zeros(len(gradient_TO), ctx.weight.shape[1])
        blocks = blocks_of(ctx.weight, WIDENED_ROWS, gradient_TO.dtype)
        for part, block in zip(gradient_TO.split(WIDENED_ROWS, dim=1), blocks, strict=True):
            gradient_TI.addmm_(part, block)
        return gradient_TI, None
