"""The fast path's sampler: continuous batching over one cache of shared prefixes.

Each step computes the next token of every row and some of the prompts that have arrived, in one
forward pass. Rows that have said the same so far share that work, within a reply too.
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clawloop.llm.local.attention import Span, TiledAttention
from clawloop.llm.local.decoder import Decoder, FusedLora, project
from clawloop.llm.local.draw import draw
from clawloop.llm.local.lora import Lora
from clawloop.llm.local.prefixes import PrefixTree, Trail
from clawloop.llm.local.row import Row

MAX_ROWS = 256
MAX_CACHE_TOKENS = 2**17
MAX_CACHE_BYTES = 2**31
CUDA_CACHE_SHARE = 0.3
CPU_STEP_TOKENS = 384
GPU_STEP_TOKENS = 4096
KEPT_ADAPTERS = 2


class FastSampler:
    def __init__(self, decoder: Decoder, read_adapter: Callable[[Path], Lora], capacity: int = 0) -> None:
        self._decoder = decoder
        self._read_adapter = read_adapter
        self._step_tokens = CPU_STEP_TOKENS if decoder.device.type == "cpu" else GPU_STEP_TOKENS
        self._waiting: deque[Row] = deque()
        self._running: dict[Row, Trail] = {}
        self._adapters: dict[Path | None, FusedLora] = {}
        """The longest unused comes first."""
        self._allocate(capacity or self._affordable_tokens())
        self.computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    @torch.inference_mode()
    def step(self) -> None:
        """Advance the rows of one adapter. Adapters take turns."""
        for row in [row for row in self._running if row.done]:
            self._tree.close(self._running.pop(row))
        self._admit()
        if not self._running:
            return
        adapter = self._next_adapter()
        rows = {row: trail for row, trail in self._running.items() if row.adapter == adapter}
        if work := self._claim_tokens(rows):
            self._compute(work, self._adapters[adapter])
        if ready := [row for row, trail in rows.items() if trail.length == len(row.ids)]:
            tips, places = np.unique([rows[row].tip.slot for row in ready], return_inverse=True)
            logits = project(self._hidden[self._on_device(tips)], self._decoder.head)
            draw(logits[self._on_device(places)], ready)

    def _affordable_tokens(self) -> int:
        decoder = self._decoder
        numbers = len(decoder.layers) * int(np.prod(decoder.memory_shape)) + decoder.head.shape[1]
        budget = MAX_CACHE_BYTES
        if decoder.device.type == "cuda":
            budget = int(torch.cuda.mem_get_info(decoder.device)[0] * CUDA_CACHE_SHARE)
        return min(MAX_CACHE_TOKENS, budget // (numbers * decoder.dtype.itemsize))

    def _allocate(self, capacity: int) -> None:
        empty = self._decoder.head.new_empty  # on a CPU, a slot takes no memory until it is written
        self._tree = PrefixTree(capacity)
        self._memory = [empty(capacity, *self._decoder.memory_shape) for _ in self._decoder.layers]
        self._hidden = empty(capacity, self._decoder.head.shape[1])

    def _admit(self) -> None:
        """Start rows in order while the cache has room for the longest that each could become."""
        promised = sum(trail.room for trail in self._running.values())
        while self._waiting and len(self._running) < MAX_ROWS:
            row = self._waiting[0]
            if not row.done:
                if row.longest > self._tree.capacity and not self._running:
                    self._allocate(row.longest)
                trail = self._tree.open(row.adapter, row.longest)
                self._tree.follow(trail, row.ids)
                if promised + trail.room > self._tree.available:
                    self._tree.close(trail)
                    return
                promised += trail.room
                self._running[row] = trail
                if row.adapter not in self._adapters:
                    lora = self._read_adapter(row.adapter) if row.adapter else None
                    self._adapters[row.adapter] = self._decoder.fuse(lora)
            self._waiting.popleft()

    def _next_adapter(self) -> Path | None:
        wanted = {row.adapter for row in self._running}
        adapter = next(adapter for adapter in self._adapters if adapter in wanted)
        self._adapters[adapter] = self._adapters.pop(adapter)
        for unused in set(list(self._adapters)[:-KEPT_ADAPTERS]) - wanted:
            del self._adapters[unused]
            self._tree.forget(unused)
        return adapter

    def _claim_tokens(self, rows: dict[Row, Trail]) -> list[tuple[list[int], Span]]:
        """The tokens to compute, with equal prefixes side by side. Every row may have its next one."""
        work = []
        allowance = self._step_tokens
        for row, trail in rows.items():
            self._tree.follow(trail, row.ids)
            if tokens := row.ids[trail.length : trail.length + max(allowance, bool(row.logprobs))]:
                self._tree.grow(trail, tokens)
                work.append((tokens, Span(trail.slots[: trail.length], len(tokens))))
                allowance -= len(tokens)
        return sorted(work, key=lambda item: item[1].slots.tobytes())

    def _compute(self, work: list[tuple[list[int], Span]], lora: FusedLora) -> None:
        decoder, spans = self._decoder, [span for _, span in work]
        ids = np.concatenate([tokens for tokens, _ in work])
        self.computed_tokens += len(ids)
        positions = np.concatenate([span.positions for span in spans])
        slots = np.concatenate([span.slots[-span.new :] for span in spans])
        ids_T, positions_T, slots_T = self._on_device(np.stack([ids, positions, slots]))
        attention = TiledAttention(spans, decoder.windows, decoder.device, decoder.dtype)

        def attend(layer: int, query: Tensor, new: Tensor) -> Tensor:
            memory = self._memory[layer].index_copy_(0, slots_T, new)
            return attention(query, memory, decoder.layers[layer].window)

        self._hidden.index_copy_(0, slots_T, decoder(ids_T, positions_T, attend, lora))

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._decoder.device)
