"""The samplers: continuous batching over a prefix cache, and padded batches for other architectures.

On the fast path, each step computes every row's next token and some of the waiting prompts, in one
forward pass. Rows with the same tokens so far share that work, within a reply too.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig

from clawloop.core.errors import RunFailed
from clawloop.llm.local.attention import Indices, Span
from clawloop.llm.local.decoder import (
    CudaCapture,
    Decoder,
    FusedLora,
    GraphedDecoder,
    Storage,
    Tokens,
    affordable_tokens,
)
from clawloop.llm.local.lora import Lora, applied
from clawloop.llm.local.products import spare_rows
from clawloop.llm.local.request import BatchRow, settle
from clawloop.llm.local.vision import PromptImages, Vision, decoder_inputs

BLOCK = 128
_NOT_FINITE = (
    "the local model's output is not finite; use a dtype other than float16, or if it is being trained, "
    "a lower weights.learning_rate"
)


def draw(logits_NV: Tensor, rows: Sequence[BatchRow], places: list[int]) -> list[int]:
    """Append a token to each row. `places` gives each row's index in the logits.

    Uses the Gumbel-max trick with the row's own noise, so that rounding, or a small change of policy,
    seldom changes the token. A block is drawn first and then a token in it, which takes far
    fewer random numbers. There is no top-k or top-p, so the trainer can reproduce the distribution.
    A greedy row records log-probabilities at temperature 1. A row with a grammar records the model's own,
    as the trainer computes them.
    """
    logits_NV, device = logits_NV.contiguous(), logits_NV.device
    logits_BV = logits_NV[: len(rows)]
    if places != list(range(len(rows))):
        logits_BV = logits_NV.index_select(0, torch.tensor(places, device=device))
    settings = [(row.temperature or 1.0, row.temperature == 0) for row in rows]
    temperature_B1, greedy_B1 = torch.tensor(settings, device=device).split(1, dim=1)
    is_tempered = any(temperature != 1 for temperature, _ in settings)
    own_BV = probs_BV = (logits_BV / temperature_B1 if is_tempered else logits_BV).softmax(-1, torch.float32)
    if guides := {n: row.guide for n, row in enumerate(rows) if row.guide}:
        forbidden_BV = np.zeros(logits_BV.shape, bool)
        for n, guide in guides.items():
            forbidden_BV[n] = guide.forbidden(logits_BV.shape[1])
        logits_BV = logits_BV.masked_fill(torch.from_numpy(forbidden_BV).to(device), -math.inf)
        probs_BV = (logits_BV / temperature_B1).softmax(-1)
    if spare := -probs_BV.shape[1] % BLOCK:
        probs_BV = pad(probs_BV, (0, spare))
    blocks_BKT = probs_BV.unflatten(1, (-1, BLOCK))
    noise = np.array([row.rng.standard_exponential(blocks_BKT.shape[1] + BLOCK) for row in rows], np.float32)
    noise_BK, noise_BT = torch.from_numpy(noise).to(device).tensor_split([-BLOCK], dim=1)
    block_B1 = (blocks_BKT.sum(-1) / noise_BK).argmax(-1, keepdim=True)
    winners_BT = blocks_BKT.take_along_dim(block_B1[..., None], dim=1).squeeze(1)
    token_B1 = block_B1 * BLOCK + (winners_BT / noise_BT).argmax(-1, keepdim=True)
    if any(row.temperature == 0 for row in rows):
        token_B1 = torch.where(greedy_B1.bool(), logits_BV.argmax(-1, keepdim=True), token_B1)
    tokens: list[int] = token_B1.flatten().tolist()
    logprobs = (
        own_BV.gather(1, token_B1.clamp(max=own_BV.shape[1] - 1)).clamp(min=1e-30).log().flatten().tolist()
    )
    for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
        if math.isfinite(logprob):
            row.append(token, logprob)
        else:
            settle(row.future, RunFailed(_NOT_FINITE))
    return tokens


class Node:
    __slots__ = ("children", "parent", "slot", "token", "users")

    def __init__(self, parent: "Node | None" = None, token: int = -1, slot: int = -1) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[int, Node] = {}
        self.users = 0


class CachePath:
    """The nodes that one row holds, from the root to `tip`."""

    def __init__(self, root: Node, longest: int) -> None:
        self.tip = root
        self.length = 0
        self.slots = np.empty(longest, dtype=np.int64)


class PrefixTree:
    """The index of the KV cache.

    Tokens that no row uses stay cached until their slots are needed; least recently used go first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._roots: dict[Hashable, Node] = {}
        self._free = list(reversed(range(capacity)))
        # A child always comes before its parent, so the first node is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def open(self, weights: Hashable, longest: int) -> CachePath:
        """Start a path among the tokens that were computed with these weights."""
        return CachePath(self._roots.setdefault(weights, Node()), longest)

    def follow(self, path: CachePath, ids: list[int]) -> None:
        """Advance over the tokens that are stored already."""
        while path.length < len(ids) and (node := path.tip.children.get(ids[path.length])):
            self._idle.pop(node, None)
            self._hold(path, node)

    def grow(self, path: CachePath, tokens: list[int]) -> None:
        """Advance over new tokens. The caller must fill their slots."""
        for token in tokens:
            if not self._free:
                self._drop(next(iter(self._idle)))
            node = path.tip.children[token] = Node(path.tip, token, self._free.pop())
            self._hold(path, node)

    def close(self, path: CachePath) -> None:
        node = path.tip
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
            node = node.parent

    def forget(self, weights: Hashable) -> None:
        """Free the tokens of weights that no path is open on."""
        nodes = list(self._roots.pop(weights, Node()).children.values())
        while nodes:
            nodes.extend((node := nodes.pop()).children.values())
            self._drop(node)

    def _hold(self, path: CachePath, node: Node) -> None:
        node.users += 1
        path.slots[path.length] = node.slot
        path.tip = node
        path.length += 1

    def _drop(self, node: Node) -> None:
        assert node.parent
        del self._idle[node], node.parent.children[node.token]
        self._free.append(node.slot)


MAX_ROWS = 256
CPU_STEP_TOKENS = 384
GPU_STEP_TOKENS = 4096
KEPT_ADAPTERS = 2
RESERVED_TOKENS = 512
"""The most room that a row reserves for its reply. Clients ask for far more than they use."""


class _Work(NamedTuple):
    """The tokens that one row adds to a step."""

    ids: list[int]
    span: Span
    images: PromptImages | None


def _reserved(row: BatchRow) -> int:
    """Return the length that the cache keeps room for. If rows outgrow it, the latest waits again."""
    return min(row.longest, len(row.ids) + RESERVED_TOKENS)


class FastSampler:
    def __init__(
        self,
        decoder: Decoder,
        read_adapter: Callable[[Path], Lora],
        capacity: int = 0,
        vision: Vision | None = None,
    ) -> None:
        self.computed_tokens = 0
        self._decoder, self._vision = decoder, vision
        self._read_adapter = read_adapter
        self._step_tokens = CPU_STEP_TOKENS if decoder.device.type == "cpu" else GPU_STEP_TOKENS
        self._waiting: deque[BatchRow] = deque()
        self._running: dict[BatchRow, CachePath] = {}
        self._images: dict[BatchRow, PromptImages] = {}
        self._adapters: dict[Path | None, FusedLora] = {}
        """The loaded adapters, least recently used first."""
        self._allocate(capacity or affordable_tokens(decoder))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, row: BatchRow) -> None:
        self._waiting.append(row)

    @torch.no_grad()
    def step(self) -> None:
        """Advance the rows of one adapter. Adapters take turns."""
        for row in [row for row in self._running if row.done]:
            self._release(row)
        while sum(len(row.ids) - path.length for row, path in self._running.items()) > self._tree.available:
            self._waiting.appendleft(latest := next(reversed(self._running)))
            self._release(latest)
        while self._waiting and len(self._running) < MAX_ROWS and self._admit(self._waiting[0]):
            self._waiting.popleft()
        if not self._running:
            return
        adapter = self._next_adapter()
        rows = {row: path for row, path in self._running.items() if row.adapter == adapter}
        if work := self._claim_tokens(rows):
            self._compute(work, self._adapters[adapter])
        if ready := [row for row, path in rows.items() if path.length == len(row.ids)]:
            tips: dict[int, int] = {}
            places = [tips.setdefault(rows[row].tip.slot, len(tips)) for row in ready]
            slots = np.pad(list(tips), (0, spare_rows(len(tips), self._decoder.device)), "edge")
            draw(self._decoder.logits(self._storage.hidden[self._on_device(slots)]), ready, places)

    def _release(self, row: BatchRow) -> None:
        self._tree.close(self._running.pop(row))
        self._images.pop(row, None)

    def _allocate(self, capacity: int) -> None:
        vars(self).update(_storage=None, _graphs=None)  # both caches at once may not fit
        self._tree = PrefixTree(capacity)
        self._storage = Storage(self._decoder, capacity)
        on_cuda = self._decoder.device.type == "cuda"
        self._graphs = GraphedDecoder(self._decoder, self._storage, CudaCapture()) if on_cuda else None

    def _admit(self, row: BatchRow) -> bool:
        """Start a row, or return False if it must wait until the cache has room for it."""
        if not row.done and row.adapter not in self._adapters:
            try:
                lora = self._read_adapter(row.adapter) if row.adapter else None
                for unused in self._adapters.keys() - {each.adapter for each in self._running}:
                    self._tree.forget(unused)  # else each step of training would touch fresh memory
                self._adapters[row.adapter] = self._decoder.fuse(lora)
            except RunFailed as error:
                settle(row.future, error)
        if row.done:
            return True
        if _reserved(row) > self._tree.capacity and not self._running:
            self._allocate(min(row.longest, 2 * _reserved(row)))
        path = self._tree.open(row.adapter, row.longest)
        self._tree.follow(path, row.ids)
        if (
            sum(_reserved(r) - p.length for r, p in [*self._running.items(), (row, path)])
            > self._tree.available
        ):
            self._tree.close(path)
            return False
        self._running[row] = path
        if self._vision and row.images:
            self._images[row] = self._vision.of_prompt(row.ids, row.images)
        return True

    def _next_adapter(self) -> Path | None:
        wanted = {row.adapter for row in self._running}
        adapter = next(adapter for adapter in self._adapters if adapter in wanted)
        self._adapters[adapter] = self._adapters.pop(adapter)
        for unused in set(list(self._adapters)[:-KEPT_ADAPTERS]) - wanted:
            del self._adapters[unused]
            self._tree.forget(unused)
        return adapter

    def _claim_tokens(self, rows: dict[BatchRow, CachePath]) -> list[_Work]:
        """Return the tokens to compute, with equal prefixes side by side. A reply under way never waits."""
        work = []
        allowance = self._step_tokens
        for row, path in rows.items():
            self._tree.follow(path, row.ids)
            stop = min(path.length + max(allowance, bool(row.logprobs)), len(row.ids))
            while self._decoder.sees_whole_images and path.length < stop and row.ids[stop - 1] < 0:
                stop += 1
            if tokens := row.ids[path.length : stop]:
                self._tree.grow(path, tokens)
                work.append(
                    _Work(tokens, Span(path.slots[: path.length], len(tokens)), self._images.get(row))
                )
                allowance -= len(tokens)
        return sorted(work, key=lambda item: item.span.slots.tobytes())

    def _compute(self, work: list[_Work], lora: FusedLora) -> None:
        decoder, spans, images = self._decoder, [item.span for item in work], [item.images for item in work]
        ids = [token for item in work for token in item.ids]
        self.computed_tokens += len(ids)
        if self._graphs and len(ids) == len(spans) and min(ids) >= 0:
            positions = np.atleast_2d(decoder_inputs(spans, images, decoder.device)[0])[0]  # alike, for text
            if self._graphs.run(ids, positions, [span.slots for span in spans], lora):
                return
        if spare := spare_rows(len(ids), decoder.device):
            ids += [0] * spare
            spans.append(Span(np.full(spare, self._storage.spare_slot), spare))
            images.append(None)
        positions, features = decoder_inputs(spans, images, decoder.device)
        slots = np.concatenate([span.slots[-span.new :] for span in spans])
        ids_T, slots_T = self._on_device(np.array([ids, slots]))
        attention = decoder.attention(spans, np.array(ids))
        self._storage.compute(Tokens(ids_T, self._on_device(positions), features), slots_T, attention, lora)

    def _on_device(self, array: Indices) -> Tensor:
        return torch.from_numpy(array).to(self._decoder.device)


MAX_BATCH_TOKENS = 16_384


def forward_inputs(
    ids_BT: Tensor, images: Sequence[Mapping[int, str]], vision: Vision | None
) -> dict[str, Any]:
    urls = {number: url for row in images for number, url in row.items()}
    return vision.forward_inputs(ids_BT, urls) if vision and urls else {"input_ids": ids_BT}


class PlainSampler:
    def __init__(
        self, network: Any, read_adapter: Callable[[Path], Lora], context: int, vision: Vision | None
    ) -> None:
        network.generation_config = GenerationConfig()  # its penalties and stop tokens are not ours
        self._network, self._vision = network, vision
        self._read_adapter = lru_cache(maxsize=2)(read_adapter)
        self._context = context
        self._waiting: list[BatchRow] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, row: BatchRow) -> None:
        self._waiting.append(row)

    @torch.no_grad()
    def step(self) -> None:
        """Finish one batch. Each row is answered as soon as it ends."""
        if rows := self._next_batch():
            adapter = rows[0].adapter
            try:
                with applied(self._read_adapter(adapter) if adapter else None, self._network):
                    self._generate(rows)
            except RunFailed as error:
                for row in rows:
                    settle(row.future, error)
        self._waiting = [row for row in self._waiting if not row.done]

    def _next_batch(self) -> list[BatchRow]:
        rows: list[BatchRow] = []
        prompt = reply = 0
        for row in self._waiting:
            if row.done or (rows and row.adapter != rows[0].adapter):
                continue
            prompt, reply = max(prompt, len(row.ids)), max(reply, row.max_tokens)
            if rows and prompt + reply > min(self._context, MAX_BATCH_TOKENS // (len(rows) + 1)):
                break
            rows.append(row)
        return rows

    def _generate(self, rows: list[BatchRow]) -> None:
        device, width = self._network.device, max(len(row.ids) for row in rows)
        ids = [[0] * (width - len(row.ids)) + row.ids for row in rows]
        mask = [[0] * (width - len(row.ids)) + [1] * len(row.ids) for row in rows]

        def choose(_: Tensor, logits_BV: Tensor) -> Tensor:
            """Draw each row's token, and return logits that force the greedy search to take it."""
            forced_BV = torch.zeros_like(logits_BV)
            if live := [n for n, row in enumerate(rows) if not row.done]:
                forced_BV[live, draw(logits_BV, [rows[n] for n in live], live)] = 1
            return forced_BV

        def finished(*_: object, **__: object) -> Tensor:
            return torch.tensor([row.done for row in rows], device=device)

        self._network.generate(
            **forward_inputs(torch.tensor(ids, device=device), [row.images for row in rows], self._vision),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=max(row.max_tokens for row in rows),
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
