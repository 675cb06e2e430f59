"""Attention over a forest of tokens, in which each token sees the path that leads to it.

Queries are cut into tiles. A tile gathers the keys of all its paths once and masks the rest, so a
prefix that many rows share is read once. G counts key heads, and H the query heads of each.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Indices = NDArray[np.int64]

MAX_TILE_QUERIES = 512
# Costs, in units of one query meeting one key.
GATHER_COST = 8
CPU_TILE_COST = 2_500
GPU_TILE_COST = 1_000_000
MAX_FOLDED = 2**23
"""The largest mask for which a key head's H query heads run as one, which takes H copies of the mask."""
FEW_QUERIES = 32
"""Up to here, copying the keys would take a CPU longer than attending to them."""
CACHED_SCORES = 2**20
"""How many scores a CPU computes at a time, so that they stay in its cache."""
MAX_KEPT_KEYS = 1024
"""Beyond this, scores that are kept for the backward pass would take more memory than the rest of a layer."""
# The bytes of keys and values in a block: enough to be worth its own products, and few enough for the cache.
SHORTEST_RUN = 2**19
LARGEST_BLOCK = 2**23
MISREADS_SHARED_KEYS = torch.__version__ < "2.14"
"""Whether CUDA's memory-efficient kernel is wrong for heads that share one tensor of keys.

It is when its last block, of 32 or 64 queries, has only one.
"""


class Shape(NamedTuple):
    """What attention needs to know of a model."""

    key_heads: int
    group: int
    size: int
    windows: frozenset[int | None]
    device: torch.device
    dtype: torch.dtype

    @property
    def numbers(self) -> int:
        """The size of one token's keys and values in a layer."""
        return 2 * self.key_heads * self.size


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


def _within(key: Any, query: Any, last: Any, window: int | None) -> Any:
    """Return whether a query sees a key, from their positions and the last position that it may see."""
    return key <= last if window is None else (key <= last) & (key > query - window)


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

    def visible(self, ahead_Q: Indices, window: int | None) -> NDArray[np.bool_]:
        seen_QK = np.zeros((self.n_queries, self.n_keys), dtype=np.bool_)
        start = 0
        for span in self.spans:
            rows, query = slice(start, start + span.new), span.positions[:, None]
            last = query + ahead_Q[rows, None]
            seen_QK[rows, span.slots] = _within(np.arange(len(span.slots)), query, last, window)
            start += span.new
        return seen_QK


def _pieces(spans: Sequence[Span], ahead_T: Indices) -> Iterator[Span]:
    done = 0
    for slots, left in spans:
        while left:
            new = min(left, MAX_TILE_QUERIES)
            new += int(ahead_T[done + new - 1])
            done, left = done + new, left - new
            yield Span(slots[: len(slots) - left], new)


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


def _blocks(slots: Indices, shape: Shape) -> list[Indices]:
    """Cut sorted slots into long runs, which are read in place, and then the rest. No block is large."""
    shortest, largest = (-(-size // (4 * shape.numbers)) for size in (SHORTEST_RUN, LARGEST_BLOCK))
    run_K = np.cumsum(np.diff(slots, prepend=-2) != 1)
    run_K[np.bincount(run_K)[run_K] < shortest] = 0
    groups = [np.flatnonzero(run_K == run) for run in set(run_K.tolist())]
    return [group[start : start + largest] for group in groups for start in range(0, len(group), largest)]


class _Block:
    """Some slots of the cache. A run of them is read in place, and others are gathered."""

    def __init__(self, slots_K: Indices) -> None:
        self._slots, self._is_run = slots_K, (np.diff(slots_K) == 1).all()
        self._rows: Tensor | None = None

    def read(self, memory_GSD: Tensor) -> Tensor:
        if self._is_run:
            return memory_GSD[:, self._slots[0] : self._slots[-1] + 1]
        heads, capacity, size = memory_GSD.shape
        if self._rows is None:  # a CPU gathers three times as fast along the first axis
            rows_GK = np.arange(heads)[:, None] * capacity + self._slots
            self._rows = torch.from_numpy(rows_GK.ravel()).to(memory_GSD.device)
        return memory_GSD.flatten(0, 1).index_select(0, self._rows).view(heads, -1, size)


def _by_products(
    query_GRD: Tensor, keys: Iterable[Tensor], values: Iterable[Tensor], bias_QK: Tensor
) -> Tensor:
    """Return attention as plain products, over keys and values that come in blocks."""
    query_GRD = query_GRD * query_GRD.shape[-1] ** -0.5
    parts = [query_GRD @ key.mT for key in keys]
    scores_GQHK = (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).unflatten(1, (len(bias_QK), -1))
    weights_GRK = scores_GQHK.add_(bias_QK[:, None]).softmax(-1).flatten(1, 2)
    return reduce(torch.add, map(torch.matmul, weights_GRK.split([p.shape[-1] for p in parts], -1), values))


class _MaskedKeys:
    """One tile's keys, and which of its queries sees which. Keys that none sees are left out."""

    def __init__(self, slots_K: Indices, seen_QK: NDArray[np.bool_], shape: Shape) -> None:
        used = np.flatnonzero(seen_QK.any(0))
        blocks = [used := used[slots_K[used].argsort(kind="stable")]]
        self._dtype = shape.dtype
        if shape.device.type == "cpu" and len(seen_QK) <= FEW_QUERIES:
            blocks = [used[block] for block in _blocks(slots_K[used], shape)]
            self._dtype = torch.float32  # a CPU's 16-bit kernels pay off only on large products
        self._group, self._blocks = shape.group, [_Block(slots_K[block]) for block in blocks]
        seen_QK = seen_QK.take(np.concatenate(blocks), axis=1)
        self._bias_QK = _bias(torch.from_numpy(seen_QK).to(shape.device), self._dtype)

    @cached_property
    def _bias_RK(self) -> Tensor:
        return self._bias_QK.repeat_interleave(self._group, dim=0)

    def attend(self, query_GRD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        """Return the output for R rows: each query's H heads in turn."""
        n_keys, dtype = self._bias_QK.shape[1], self._dtype
        query_GRD = query_GRD.to(dtype)

        def read(memory_GSD: Tensor) -> Iterator[Tensor]:  # one block at a time, so that it stays in cache
            return (block.read(memory_GSD).to(self._dtype) for block in self._blocks)

        if len(self._blocks) > 1:
            return _by_products(query_GRD, read(key_GSD), read(value_GSD), self._bias_QK)
        (key,), (value,) = read(key_GSD), read(value_GSD)
        # On a CPU, torch's fused kernel is no faster in bfloat16 than in float32. Products are twice as fast.
        is_16_bit_cpu = query_GRD.is_cpu and dtype != torch.float32
        if is_16_bit_cpu and (n_keys <= MAX_KEPT_KEYS or not query_GRD.requires_grad):
            step = max(FEW_QUERIES, CACHED_SCORES // (len(query_GRD) * self._group * n_keys))
            pieces = zip(query_GRD.split(step * self._group, dim=1), self._bias_QK.split(step), strict=True)
            return torch.cat([_by_products(query, [key], [value], bias) for query, bias in pieces], dim=1)
        dtype = torch.float32 if is_16_bit_cpu else dtype  # its backward pass is quicker so
        query, key, value = (part.unsqueeze(1).to(dtype) for part in (query_GRD, key, value))
        if self._bias_QK.numel() * self._group <= MAX_FOLDED:
            return _attention(query, key, value, self._bias_RK.to(dtype)).squeeze(1)
        query_GHQD = query.squeeze(1).unflatten(1, (-1, self._group)).transpose(1, 2)
        key, value = (part.expand(-1, self._group, -1, -1) for part in (key, value))
        return _attention(query_GHQD, key, value, self._bias_QK.to(dtype)).transpose(1, 2).flatten(1, 2)


class TiledAttention:
    """Attention for the new tokens of `spans`, in order. Spans that share the most should be neighbours."""

    def __init__(self, spans: Sequence[Span], ahead_T: Indices, shape: Shape) -> None:
        """`ahead_T` is the number of later tokens that each one also sees."""
        tile_cost = CPU_TILE_COST if shape.device.type == "cpu" else GPU_TILE_COST
        tiles: list[_Tile] = []
        previous = spans[0].slots
        for span in _pieces(spans, ahead_T):
            shared = shared_length(previous, span.slots)
            if not tiles or not tiles[-1].takes(span, shared, tile_cost):
                tiles.append(_Tile())
                shared = 0
            tiles[-1].add(span, shared)
            previous = span.slots
        self._rows = [tile.n_queries * shape.group for tile in tiles]
        aheads = np.split(ahead_T, np.cumsum([tile.n_queries for tile in tiles[:-1]], dtype=int))
        self._keys = {
            window: [
                _MaskedKeys(np.concatenate(tile.keys), tile.visible(ahead_Q, window), shape)
                for tile, ahead_Q in zip(tiles, aheads, strict=True)
            ]
            for window in shape.windows
        }

    def __call__(self, query_TGHD: Tensor, memory_2GSD: Tensor, window: int | None) -> Tensor:
        """Return the attention output. `memory` holds keys and values by slot."""
        query_GTHD = query_TGHD.transpose(0, 1)
        queries = query_GTHD.flatten(1, 2).split(self._rows, dim=1)
        key, value = memory_2GSD.contiguous().unbind()
        tiles = zip(self._keys[window], queries, strict=True)
        outputs = [keys.attend(query, key, value).to(query.dtype) for keys, query in tiles]
        return torch.cat(outputs, dim=1).view(query_GTHD.shape).transpose(0, 1)


class RowAttention:
    """Attention for one new token per row. It has no step on the host, so a CUDA graph can hold it."""

    def __init__(self, keys_BK: Tensor, positions_B: Tensor, shape: Shape) -> None:
        self._keys = keys_BK.flatten()
        key_K, own_B111 = (
            torch.arange(keys_BK.shape[1], device=keys_BK.device),
            positions_B[:, None, None, None],
        )
        self._biases = {
            window: _bias(_within(key_K, own_B111, own_B111, window), shape.dtype) for window in shape.windows
        }

    def __call__(self, query_BGHD: Tensor, memory_2GSD: Tensor, window: int | None) -> Tensor:
        """Return the attention output, treating the query heads of one key head as a run of queries."""
        memory_2GBKD = memory_2GSD.index_select(2, self._keys).unflatten(2, (len(query_BGHD), -1))
        key, value = memory_2GBKD.transpose(1, 2).unbind()
        return _attention(query_BGHD, key, value, self._biases[window])
