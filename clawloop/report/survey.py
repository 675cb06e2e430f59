"""One pass over a run directory. It takes no lock, and keeps no transcript in memory."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from clawloop.agent.playbook import Entry
from clawloop.agent.policy import Policy
from clawloop.config.document import read_document
from clawloop.core.episode import Usage
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Message
from clawloop.core.task import Split, Task
from clawloop.learn.gate import Verdict
from clawloop.learn.measure import Measurement, Played
from clawloop.runs import directory as names
from clawloop.runs.journal import read_records
from clawloop.runs.result import EpisodeCount, Result, Score, Stored

S = TypeVar("S", bound=Stored)

MAX_REJECTED = 100
MAX_CAUSES = 50

# What differs between two errors of one cause: quoted text, and words with digits but for HTTP statuses.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\b(?![45]\d\d\b)(?=\w*\d)\w+""")


class Step(Stored):
    """A line of metrics.jsonl."""

    step: int
    train_reward: float | None = None
    val_reward: float | None = None
    calls: int = 0
    note: str | None = None


class Edit(Stored):
    """A line of edits.jsonl."""

    step: int
    op: str
    verdict: str
    id: str | None = None
    text: str = ""
    messages: list[Message] | None = None
    weights: str | None = None
    evidence: Verdict | None = None
    pooled: int = 1
    """The edits that were tried as one, and share this evidence."""
    reason: str = ""


class _Call(Stored):
    role: str
    seconds: float
    usage: Usage


class _Episode(Stored):
    """Of a line of episodes.jsonl, the part that is read for every one."""

    task_id: str
    split: Split
    policy: str
    sample: int = 0
    attempt: int = 0
    reward: float | None = None
    error: str | None = None


Trials = dict[str, dict[int, tuple[float, int]]]
"""By task and sample: a reward, and where its episode starts in episodes.jsonl."""


@dataclass
class Cause:
    example: str
    task_id: str
    by_split: dict[Split, int] = field(default_factory=lambda: defaultdict(int))

    @property
    def count(self) -> int:
        return sum(self.by_split.values())


class Survey:
    """What a report knows of one run."""

    def __init__(self, path: Path, name: str) -> None:
        run = names.RunDir(path)
        if not (path / names.CONFIG).is_file():
            raise ConfigError(f"{path}: the run has not stored its {names.CONFIG} yet; let it start first")
        self.path, self.name = path, name
        # The result is read first: a run that ends meanwhile is then shown as unfinished, never as torn.
        self.result: Result | None = run.result()
        self.policy: Policy = run.policy()
        self.inherited = run.checkpoint().start.entries
        self.config: dict[str, Any] = read_document(path / names.CONFIG, [])
        self.steps = [step for _, step in self._read(names.METRICS, Step)]
        self._read_edits()
        self._read_calls()
        self._read_episodes()
        self._read_tasks()

    @property
    def model(self) -> str:
        match self.config:
            case {"llm_clients": {"task": {"model": str(model)}}}:
                return model
        raise ConfigError(f"{self.path / names.CONFIG}: damaged, as it names no task model; restore it")

    @property
    def baseline(self) -> Score | None:
        """Without a result, it is that of the episodes so far."""
        if self.result:
            return self.result.baseline
        return self.measurement(self.before).score if self.before else None

    @property
    def final(self) -> Score | None:
        return self.result.final if self.result else None

    @property
    def changed(self) -> bool:
        """Whether the agent that is handed back differs from the baseline."""
        return self.policy.version != self._first_policy

    def measurement(self, trials: Trials) -> Measurement:
        played = [
            Played(task_id, reward, Usage(), 0.0)
            for task_id, samples in trials.items()
            for reward, _ in samples.values()
        ]
        return Measurement(self.tasks, played)

    def evidence_for(self, learned: Entry | str) -> Edit | None:
        """The last kept edit that made an adapter, or gave an entry its very wording."""
        if isinstance(learned, str):
            return self._last_kept.get((learned, ""))
        return self._last_kept.get((learned.id, learned.text if learned.kind == "rule" else ""))

    @property
    def kept_earlier(self) -> list[Edit]:
        """Kept edits that stand behind nothing in force: removals, and what was since replaced."""
        in_force: list[Entry | str] = [*self.policy.playbook.entries, self.policy.weights or ""]
        shown = {id(self.evidence_for(learned)) for learned in in_force}
        return [edit for edit in self.kept if id(edit) not in shown]

    def _read_edits(self) -> None:
        self.kept: list[Edit] = []
        self.rejected: deque[Edit] = deque(maxlen=MAX_REJECTED)
        self.n_rejected = self.n_judged = 0
        for _, edit in self._read(names.EDITS, Edit):
            (self.kept if edit.verdict == "kept" else self.rejected).append(edit)
            self.n_rejected += edit.verdict != "kept"
            self.n_judged += edit.evidence is not None
        self._last_kept = {(e.id or e.weights, e.text): e for e in self.kept if e.op != "remove"}

    def _read_calls(self) -> None:
        by_role: dict[str, Usage] = defaultdict(Usage)
        self.seconds = 0.0
        for _, call in self._read(names.CALLS, _Call):
            by_role[call.role] += call.usage
            self.seconds = call.seconds
        self.usage_by_role = dict(by_role)
        self.usage = sum(by_role.values(), Usage())

    def _read_episodes(self) -> None:
        self.episodes = EpisodeCount()
        self._causes: dict[str, Cause] = {}
        self._first_policy: str | None = None
        trials: dict[tuple[str, Split], Trials] = defaultdict(lambda: defaultdict(dict))
        final, has_practised, repeats, total = self.policy.version, False, 1, 0
        for offset, episode in self._read(names.EPISODES, _Episode):
            total += 1
            if episode.reward is None:
                self._count_error(episode)
            elif episode.split == "train":
                has_practised = True
            else:
                # A run opens with its baseline, which also shows how often a measurement plays each task.
                # The gate's own draws of val, past that many, are no part of a score.
                self._first_policy = self._first_policy or episode.policy
                if episode.split == "test" or not has_practised:
                    repeats = max(repeats, episode.sample + 1)
                is_measured = episode.sample < repeats and not episode.attempt
                if is_measured and episode.policy in (self._first_policy, final):
                    samples = trials[episode.policy, episode.split][episode.task_id]
                    samples[episode.sample] = episode.reward, offset
        self.episodes.total = total
        self.causes = sorted(self._causes.values(), key=lambda cause: -cause.count)
        only_val = {split for _, split in trials} == {"val"}
        self.split: Split = self.result.split if self.result else "val" if only_val else "test"
        self.before: Trials = dict(trials[self._first_policy or "", self.split])
        self.after: Trials = dict(trials[final, self.split]) if self.final else {}

    def _count_error(self, episode: _Episode) -> None:
        self.episodes.errors += 1
        error = episode.error or "no reward"
        key = _PARTICULARS.sub("", error)
        if key in self._causes or len(self._causes) < MAX_CAUSES:
            self._causes.setdefault(key, Cause(error, episode.task_id)).by_split[episode.split] += 1

    def _read_tasks(self) -> None:
        file = self.path / names.TASKS
        try:
            self.tasks = [Task(**row) for _, row in read_records(file) if row["split"] == self.split]
        except (TypeError, KeyError):
            raise ConfigError(f"{file}: damaged, as a line is no task; restore it") from None

    def _read(self, name: str, model: type[S]) -> Iterator[tuple[int, S]]:
        for number, (offset, record) in enumerate(read_records(self.path / name), 1):
            try:
                yield offset, model.model_validate(record)
            except ValidationError:
                raise ConfigError(f"{self.path / name}, line {number}: damaged; delete that line") from None
