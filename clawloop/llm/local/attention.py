"""Attention over a forest of tokens, in which each token sees the path that leads to it.

Queries are cut into tiles. A tile gathers the keys of all its paths once and masks the rest, so a
prefix that many rows share is read once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Indices = NDArray[np.int64]

MAX_TILE_QUERIES = 1024
# Costs, in units of one query meeting one key.
GATHER_COST = 8
CPU_TILE_COST = 2_500
GPU_TILE_COST = 1_000_000
MISREADS_SHARED_KEYS = torch.__version__ < "2.14"
"""Whether CUDA's memory-efficient kernel is wrong for heads that share one tensor of keys.

It is when its last block, of 32 or 64 queries, has only one.
"""


class Span(NamedTuple):
    """A path through the forest, of which the last `new` tokens are computed now."""

    slots: Indices
    new: int

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.slots) - self.new, len(self.slots))


def shared_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differ = first[:length] != second[:length]
    return int(differ.argmax()) if differ.any() else length


def _within(distance: Any, window: int | None) -> Any:
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


@dataclass
class _Tile:
    keys: list[Indices] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """The tile's spans, with slots renumbered as its columns."""
    n_keys: int = 0
    n_queries: int = 0
    wasted: int = 0
    """The number of query and key pairs that are on different paths."""

    def takes(self, span: Span, shared: int, tile_cost: int) -> bool:
        """Whether adding the span costs less than a new tile, and lowers the cost per query."""
        wasted, saved = self._waste_of(span, shared), tile_cost + shared * GATHER_COST
        pays = wasted <= saved and wasted * self.n_queries <= (saved + self.wasted) * span.new
        return pays and self.n_queries + span.new <= MAX_TILE_QUERIES

    def _waste_of(self, span: Span, shared: int) -> int:
        return span.new * (self.n_keys - shared) + self.n_queries * (len(span.slots) - shared)

    def add(self, span: Span, shared: int) -> None:
        self.wasted += self._waste_of(span, shared)
        columns = np.arange(len(span.slots)) + self.n_keys - shared
        if shared:
            columns[:shared] = self.spans[-1].slots[:shared]
        self.spans.append(Span(columns, span.new))
        self.keys.append(span.slots[shared:])
        self.n_keys += len(span.slots) - shared
        self.n_queries += span.new

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        seen_QK = np.zeros((self.n_queries, self.n_keys), dtype=np.bool_)
        start = 0
        for span in self.spans:
            distance = span.positions[:, None] - np.arange(len(span.slots))
            seen_QK[start : start + span.new, span.slots] = _within(distance, window)
            start += span.new
        return seen_QK


def _pieces(spans: Sequence[Span]) -> Iterator[Span]:
    for slots, new in spans:
        for start in range(len(slots) - new, len(slots), MAX_TILE_QUERIES):
            stop = min(start + MAX_TILE_QUERIES, len(slots))
            yield Span(slots[:stop], stop - start)


def _bias(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if query.is_mps:
        # Its fused kernels misread permuted tensors before torch 2.12, and broadcast masks before 2.13.
        scores: Tensor = (query * query.shape[-1] ** -0.5).float() @ key.float().mT + bias
        return scores.softmax(-1).to(value.dtype) @ value
    if not query.is_cuda:
        return scaled_dot_product_attention(query, key, value, bias)
    if MISREADS_SHARED_KEYS and key.stride(1) == 0 and query.shape[2] % 32 == 1:
        key, value = key.contiguous(), value.contiguous()
    # Not cuDNN's, which builds a plan for every new shape.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(query, key, value, bias)


def needs_eager_attention(device: torch.device, config: Any) -> bool:
    """Whether transformers' own attention could meet a fault of torch's fused kernels on this device."""
    shares_keys = getattr(config, "num_key_value_heads", None) == 1 or getattr(config, "multi_query", False)
    return device.type == "mps" or (device.type == "cuda" and MISREADS_SHARED_KEYS and bool(shares_keys))


class TiledAttention:
    """Attention for the new tokens of `spans`, in order. Spans that share the most should be neighbours."""

    def __init__(
        self, spans: Sequence[Span], windows: set[int | None], device: torch.device, dtype: torch.dtype
    ) -> None:
        tile_cost = CPU_TILE_COST if device.type == "cpu" else GPU_TILE_COST
        tiles: list[_Tile] = []
        previous = spans[0].slots
        for span in _pieces(spans):
            shared = shared_length(previous, span.slots)
            if not tiles or not tiles[-1].takes(span, shared, tile_cost):
                tiles.append(_Tile())
                shared = 0
            tiles[-1].add(span, shared)
            previous = span.slots
        self._sizes = [tile.n_queries for tile in tiles]
        self._keys = [torch.from_numpy(np.concatenate(tile.keys)).to(device) for tile in tiles]
        self._biases = {
            window: [_bias(torch.from_numpy(tile.visible(window)).to(device), dtype) for tile in tiles]
            for window in windows
        }

    def __call__(self, query_TGHD: Tensor, memory_S2GD: Tensor, window: int | None) -> Tensor:
        """Return the attention output.

        G counts key heads, and H the query heads of each. `memory` holds keys and values by slot.
        """
        outputs, dtype = [], query_TGHD.dtype
        if query_TGHD.is_cpu and query_TGHD.requires_grad:  # the backward pass is quicker in float32
            query_TGHD, memory_S2GD = query_TGHD.float(), memory_S2GD.float()
        tiles = zip(query_TGHD.split(self._sizes), self._keys, self._biases[window], strict=True)
        for query, keys, bias_QK in tiles:
            query_GHQD = query.permute(1, 2, 0, 3)
            memory_2G1KD = memory_S2GD.index_select(0, keys).permute(1, 2, 0, 3).unsqueeze(2)
            key, value = memory_2G1KD.expand(-1, -1, query.shape[2], -1, -1).unbind()
            outputs.append(_attention(query_GHQD, key, value, bias_QK.to(query.dtype)).permute(2, 0, 1, 3))
        return torch.cat(outputs).to(dtype)


class RowAttention:
    """Attention for one new token per row. It has no step on the host, so a CUDA graph can hold it."""

    def __init__(
        self, keys_BK: Tensor, positions_B: Tensor, windows: set[int | None], dtype: torch.dtype
    ) -> None:
        self._keys = keys_BK.flatten()
        distance_B11K = positions_B[:, None, None, None] - torch.arange(
            keys_BK.shape[1], device=keys_BK.device
        )
        self._biases = {window: _bias(_within(distance_B11K, window), dtype) for window in windows}

    def __call__(self, query_BGHD: Tensor, memory_S2GD: Tensor, window: int | None) -> Tensor:
        """Return the attention output, treating the query heads of one key head as a run of queries."""
        memory_BK2GD = memory_S2GD.index_select(0, self._keys).unflatten(0, (len(query_BGHD), -1))
        key, value = memory_BK2GD.permute(2, 0, 3, 1, 4).unbind()
        return _attention(query_BGHD, key, value, self._biases[window])
