"""The group of processes that hold copies of a model, and sampling on all of them in step."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor

from clawloop.config.llm import ModelSpec
from clawloop.core.episode import Turn
from clawloop.core.errors import ClawloopError, RunFailed, describe
from clawloop.llm.local.request import BatchRow, settle

M = TypeVar("M")
S = TypeVar("S")
R = TypeVar("R")


class _RemoteCall(NamedTuple):
    spec: ModelSpec
    kind: Callable[..., Any]
    method: Callable[..., Any]
    share: Any


class ProcessGroup:
    """The processes that hold a copy of one model. Without torchrun there is one, and nothing is sent."""

    def __init__(self, model: object, spec: ModelSpec, distributed: bool) -> None:
        self.size = dist.get_world_size() if distributed else 1
        self.leads = not distributed or dist.get_rank() == 0
        self._model, self._spec = model, spec
        self._members: dict[object, Any] = {}

    def member(self, kind: Callable[[Any], M]) -> M:
        """Return this process's one instance of `kind`, which is made from the model."""
        if kind not in self._members:
            self._members[kind] = kind(self._model)
        member: M = self._members[kind]
        return member

    def map(self, kind: Callable[[Any], M], method: Callable[[M, S], R], shares: Sequence[S]) -> list[R]:
        """Call `method` on every process's member at once, each with its share."""
        if self.size == 1:
            return [method(self.member(kind), shares[0])]
        results: list[Any] = [None] * self.size
        calls = [_RemoteCall(self._spec, kind, method, share) for share in shares[1:]]
        try:
            dist.scatter_object_list([None], [None, *calls])
            own = _result_or_error(lambda: method(self.member(kind), shares[0]))
            dist.gather_object(own, results)
        except RuntimeError as error:
            raise RunFailed("another torchrun process has ended; see its output, and resume") from error
        if failure := next((result for result in results if isinstance(result, ClawloopError)), None):
            raise failure
        return results

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.reduce(tensor, 0)


def follow(load: Callable[[ModelSpec], ProcessGroup]) -> NoReturn:
    """Carry out the leader's calls until it exits."""
    groups: dict[ModelSpec, ProcessGroup] = {}

    def run(call: _RemoteCall) -> Any:
        if call.spec not in groups:
            groups.clear()
            groups[call.spec] = load(call.spec)
        return call.method(groups[call.spec].member(call.kind), call.share)

    received: list[Any] = [None]
    try:
        while True:
            dist.scatter_object_list(received)
            dist.gather_object(_result_or_error(lambda: run(received[0])))
    except (RuntimeError, KeyboardInterrupt):  # the leader has ended, and its exit code tells how
        raise SystemExit(0) from None


def _result_or_error(work: Callable[[], R]) -> R | ClawloopError:
    """Return the work's result or its error, so that a failed process still reports and none waits."""
    try:
        return work()
    except ClawloopError as error:
        return error
    except Exception as error:
        return RunFailed(f"process {dist.get_rank()} failed: {describe(error)}")


REMEMBERED_PROMPTS = 1024
TOLERATED_LEAD = 8
"""How many more rows than the idlest one a process may take, to reuse its cached prefixes."""
_NOT_SENT = ("future", "spell", "guide")


class ShardUpdate(NamedTuple):
    new: dict[int, dict[str, Any]]
    cancelled: list[int]


class Shard:
    """One process's rows, by number."""

    def __init__(self, model: Any) -> None:
        self._sampler, self._spell, self._guides = model.own_sampler, model.chat.spell, model.guides
        self._rows: dict[int, BatchRow] = {}

    def step(self, changes: ShardUpdate) -> dict[int, Turn | BaseException]:
        for number in changes.cancelled:
            self._rows.pop(number).future.cancel()
        for number, fields in changes.new.items():
            self._rows[number] = row = BatchRow(**fields, spell=self._spell)
            self._guides.attach(row)
            self._sampler.add(row)
        self._sampler.step()
        ended = {
            number: self._rows.pop(number).future for number, row in list(self._rows.items()) if row.done
        }
        return {number: future.exception() or future.result() for number, future in ended.items()}


class ShardedSampler:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._numbers = count()
        self._waiting: list[BatchRow] = []
        self._shards: list[dict[int, BatchRow]] = [{} for _ in range(group.size)]
        self._placements: deque[tuple[bytes, int]] = deque(maxlen=REMEMBERED_PROMPTS)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or any(self._shards))

    def add(self, row: BatchRow) -> None:
        self._waiting.append(row)

    def step(self) -> None:
        changes = [ShardUpdate({}, [n for n, row in shard.items() if row.done]) for shard in self._shards]
        for shard, change in zip(self._shards, changes, strict=True):
            for number in change.cancelled:
                del shard[number]
        for row in self._waiting:
            rank, number = self._place(row), next(self._numbers)
            self._shards[rank][number] = row
            changes[rank].new[number] = {
                name: value for name, value in vars(row).items() if name not in _NOT_SENT
            }
        self._waiting.clear()
        for shard, ended in zip(self._shards, self._group.map(Shard, Shard.step, changes), strict=True):
            for number, outcome in ended.items():
                settle(shard.pop(number).future, outcome)

    def _place(self, row: BatchRow) -> int:
        """Return the process that has cached the start of its prompt, unless that one has too many rows."""
        prompt, loads = array("q", row.ids).tobytes(), [len(shard) for shard in self._shards]
        rank = next((rank for earlier, rank in self._placements if prompt.startswith(earlier)), None)
        if rank is None or loads[rank] >= min(loads) + TOLERATED_LEAD:
            rank = loads.index(min(loads))
        self._placements.appendleft((prompt, rank))
        return rank
