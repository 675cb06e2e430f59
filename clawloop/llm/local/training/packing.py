"""Cutting a step's turns into micro-batches, in which equal prefixes are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clawloop.core.episode import Turn
from clawloop.llm.local.attention import Indices, Span, shared_length
from clawloop.llm.local.training.weighting import WeightedTurn

FEWEST_CPU_TOKENS = 512
MOST_CPU_TOKENS = 1024
GPU_TOKENS = 4096
RECOMPUTE_ROOM = 8
"""How many times more tokens fit when each layer is computed again in the backward pass."""
RECOMPUTE_COST = 0.4
"""What that adds to the time."""


@dataclass
class MicroBatch:
    turns: list[WeightedTurn] = field(default_factory=list)
    tokens: int = 0
    """The number of tokens that go through the model."""
    recompute: float = 0
    """The share of layers that the backward pass computes again, so that the tokens fit."""


def inputs(turn: Turn) -> Indices:
    """Return a turn's input ids: all but the last sampled token, which predicts nothing."""
    return np.array(turn.prompt_ids + turn.sampled_ids[:-1])


def default_limit(turns: Sequence[WeightedTurn], *, on_cpu: bool) -> int:
    """Return the default tokens per micro-batch. A CPU takes just enough to spread the cost of a prefix."""
    longest = max(len(item.turn.prompt_ids) + len(item.turn.sampled_ids) for item in turns)
    return min(MOST_CPU_TOKENS, max(FEWEST_CPU_TOKENS, 4 * longest)) if on_cpu else GPU_TOKENS


def partition(turns: Sequence[WeightedTurn], parts: int) -> list[list[WeightedTurn]]:
    """Return an equal share for each process, with equal prefixes side by side."""
    ordered = sorted(turns, key=lambda item: item.turn.prompt_ids + item.turn.sampled_ids)
    return [ordered[n * len(turns) // parts : (n + 1) * len(turns) // parts] for n in range(parts)]


def plan_shared(turns: Sequence[WeightedTurn], limit: int) -> list[MicroBatch]:
    """Return the fast path's micro-batches. Each recomputes a common prefix, so a long one favours few."""
    plans = (_fill(turns, limit * times, limit) for times in (1, 2, RECOMPUTE_ROOM))
    return min(plans, key=lambda plan: sum(b.tokens * (1 + RECOMPUTE_COST * b.recompute) for b in plan))


def _fill(turns: Sequence[WeightedTurn], room: int, limit: int) -> list[MicroBatch]:
    batches: list[MicroBatch] = []
    previous = np.array([], dtype=np.int64)
    for item in turns:
        ids = inputs(item.turn)
        new = len(ids) - shared_length(previous, ids)
        # A turn that is longer than the room needs its memory anyway, so it keeps its earlier turns.
        most = max(room, len(ids) + room // RECOMPUTE_ROOM)
        if not batches or (new and batches[-1].tokens + new > most):
            batches.append(MicroBatch())
            new = len(ids)
        batches[-1].turns.append(item)
        batches[-1].tokens += new
        previous = ids
    for batch in batches:
        batch.recompute = min(1, max(0, 1 - limit / batch.tokens) / (1 - 1 / RECOMPUTE_ROOM))
    return batches


def plan_padded(turns: Sequence[WeightedTurn], limit: int) -> list[MicroBatch]:
    """Return the plain path's micro-batches, in which every row is padded to the longest."""
    batches: list[MicroBatch] = []
    for item in sorted(turns, key=lambda item: len(inputs(item.turn))):
        width = len(inputs(item.turn))
        if not batches or (len(batches[-1].turns) + 1) * width > limit:
            batches.append(MicroBatch())
        batches[-1].turns.append(item)
        batches[-1].tokens = len(batches[-1].turns) * width
    return batches


@dataclass(frozen=True)
class PackedTurns:
    """Turns as one flat list of tokens, without the prefix that each shares with the turn before it."""

    ids: Indices
    spans: list[Span]
    owners: list[Turn]
    """The turn of each span."""
    sources: Indices
    """For each sampled token, turn after turn, the place in `ids` that predicts it."""
    targets: Indices

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "PackedTurns":
        pieces, spans, owners, sources = [], [], [], []
        previous = places = np.array([], dtype=np.int64)
        count = 0
        for turn in turns:
            ids = inputs(turn)
            shared = shared_length(previous, ids)
            new = len(ids) - shared
            places = np.concatenate([places[:shared], np.arange(count, count + new)])
            if new:
                pieces.append(ids[shared:])
                spans.append(Span(places, new))
                owners.append(turn)
            sources.append(places[len(turn.prompt_ids) - 1 :])
            previous, count = ids, count + new
        targets = np.concatenate([turn.sampled_ids for turn in turns])
        return cls(np.concatenate(pieces), spans, owners, np.concatenate(sources), targets)
