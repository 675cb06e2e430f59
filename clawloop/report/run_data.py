"""Reading a run directory in one pass, with no lock and no transcript kept in memory."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat

from clawloop.agent.nearest import opening
from clawloop.agent.playbook import Entry, Place
from clawloop.agent.policy import Policy
from clawloop.config.document import read_document
from clawloop.core.episode import BASELINE, Episode, Usage
from clawloop.core.messages import Message
from clawloop.core.task import Split
from clawloop.learn.comparison import ALREADY_PROPOSED, Verdict
from clawloop.measure.metrics import Metrics, summarisable
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.runs import layout as names
from clawloop.runs import migrations
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import read_as
from clawloop.runs.lineage import line_before, summary_of
from clawloop.runs.result import EpisodeCount, Result, Score, Stored

MAX_REJECTED = 100
MAX_CAUSES = 50

# What differs between two errors of one cause: quoted text, and words with digits but for HTTP statuses.
_VARYING_PARTS = re.compile(r"""'[^']*'|"[^"]*"|\b(?![45]\d\d\b)(?=\w*\d)\w+""")


class MetricsRecord(Stored):
    """A line of metrics.jsonl."""

    step: int
    train_reward: FiniteFloat | None = None
    val_reward: FiniteFloat | None = None
    calls: int = 0
    note: str | None = None


class EditRecord(Stored):
    """A line of edits.jsonl."""

    step: int
    op: str
    verdict: str
    id: str | None = None
    text: str = ""
    old: str = ""
    new: str = ""
    place: Place | None = None
    messages: list[Message] | None = None
    weights: str | None = None
    evidence: Verdict | None = None
    pooled: int = 1
    """In format 1, the edits that were tried as one, and share this evidence."""
    reason: str = ""

    @property
    def change(self) -> tuple[object, ...]:
        """A key for the edit across retries. An addition has no id until it is kept."""
        id, where = None if self.op in ("add", "replace") else self.id, self.place and self.place.name
        return self.op, id, where, self.text, self.old, self.new, self.messages, self.weights


Trials = dict[str, dict[int, tuple[float, int]]]
"""By task and sample: a reward, and where its episode starts in episodes.jsonl."""


@dataclass
class ErrorCause:
    example: str
    task_id: str
    by_split: dict[Split, int] = field(default_factory=lambda: defaultdict(int))

    @property
    def count(self) -> int:
        return sum(self.by_split.values())


class RunData:
    """Everything that a report shows of one run."""

    def __init__(self, path: Path) -> None:
        run = RunDir(path)
        self.path, self.name, self.settings = path, path.resolve().name, run.settings()
        # The result is read first: a run that ends meanwhile shows as unfinished, not inconsistent.
        self.result: Result | None = run.result()
        self.policy: Policy = run.policy()
        if (router := self.policy.router) and router.scorer.embedder:  # so that a report calls no model
            router.scorer.embedder.kept.update(run.embeddings())
        self.line = [*line_before(run), summary_of(run)]
        self.regraded_after_step = run.manifest.regraded_after_step
        self.inherited = (start := run.checkpoint().start).playbook.entries
        self.config: dict[str, Any] = read_document(path / names.CONFIG, [])
        self.steps = [step for _, step in read_as(path / names.METRICS, MetricsRecord.model_validate)]
        self._read_edits()
        self._read_calls(run)
        folds = [RunDir(file.parent) for file in path.glob(f"{names.FOLDS}/*/{names.RESULT}")]
        self._fold_policies = {
            t.id: version for fold in folds for version in [fold.policy().version] for t in fold.tasks("test")
        }
        self._read_episodes(start)
        self.tasks = run.tasks(None if folds else self.split)

    @property
    def baseline(self) -> Score | None:
        """The baseline's score. For an unfinished run, it is computed from the episodes so far."""
        if self.result:
            return self.result.baseline
        return self.measurement(self.before).score if self.before else None

    @property
    def final(self) -> Score | None:
        return self.result.final if self.result else None

    @property
    def changed(self) -> bool:
        """Whether the final agent, or a fold's, differs from the baseline."""
        return {self._first_policy} != ({*self._fold_policies.values()} or {self.policy.version})

    def measurement(self, trials: Trials) -> Measurement:
        episodes = [
            EpisodeSummary(task_id, reward, Usage(), 0.0, self._metrics.get(offset, {}))
            for task_id, samples in trials.items()
            for reward, offset in samples.values()
        ]
        return Measurement(self.tasks, episodes)

    def evidence_for(self, learned: Entry | str) -> EditRecord | None:
        """Return the last kept edit that made an adapter, or gave an entry its current text."""
        if isinstance(learned, str):
            return self._last_kept.get((learned, ""))
        return self._last_kept.get((learned.id, learned.text if learned.kind == "rule" else ""))

    @property
    def kept_earlier(self) -> list[EditRecord]:
        """Kept edits that are not part of the final agent: removals, and edits since replaced."""
        active: list[Entry | str] = [*self.policy.playbook.entries, self.policy.weights or ""]
        shown = {id(self.evidence_for(learned)) for learned in active}
        return [edit for edit in self.kept if id(edit) not in shown]

    def kept_later(self, edit: EditRecord) -> EditRecord | None:
        """Return the later attempt, if any, at which a rejected edit was kept."""
        retries = (each for each in self.kept if each.step >= edit.step and each.change == edit.change)
        return next(retries, None) if edit.verdict == "rejected" else None

    def _read_edits(self) -> None:
        self.kept: list[EditRecord] = []
        self.rejected: deque[EditRecord] = deque(maxlen=MAX_REJECTED)
        self.n_rejected = self.n_judged = 0
        for _, edit in read_as(self.path / names.EDITS, EditRecord.model_validate):
            if edit.reason == ALREADY_PROPOSED:  # the first proposal has the verdict, and may be kept
                continue
            if edit.verdict == "dropped":  # after it was kept
                self.kept = [each for each in self.kept if (each.id, each.weights) != (edit.id, edit.weights)]
            (self.kept if edit.verdict == "kept" else self.rejected).append(edit)
            self.n_rejected += edit.verdict != "kept"
            self.n_judged += edit.evidence is not None
        self._last_kept = {(e.id or e.weights, e.text): e for e in self.kept if e.op != "remove"}

    def _read_calls(self, run: RunDir) -> None:
        by_role: dict[str, Usage] = defaultdict(Usage)
        self.seconds = 0.0
        for call in run.read_calls():
            by_role[call.role] += call.usage
            self.seconds = call.seconds
        self.usage_by_role = dict(by_role)
        self.usage = sum(by_role.values(), Usage())

    def _read_episodes(self, start: Policy) -> None:
        """Find the episodes of both scores. The baseline's are stamped, and give the final agent's keys."""
        self.episodes = EpisodeCount()
        self._causes: dict[str, ErrorCause] = {}
        self._metrics: dict[int, Metrics] = {}
        trials: dict[tuple[str, Split], Trials] = defaultdict(lambda: defaultdict(dict))
        by_folds: Trials = defaultdict(dict)
        self._first_policy = start.version
        final, repeats = self.policy.student.version, 0
        openings: dict[Split, list[tuple[list[Message], str, int]]] = defaultdict(list)
        stored = read_as(self.path / names.EPISODES, Episode.model_validate)
        for offset, episode in migrations.with_purposes(stored, start):
            self.episodes.total += 1
            if episode.reward is None:
                self._count_error(episode)
                continue
            if episode.purpose == BASELINE:
                self._first_policy, repeats = episode.policy, max(repeats, episode.sample + 1)
            if episode.attempt or episode.sample >= repeats:
                continue
            id, sample = episode.task_id, episode.sample
            if self._fold_policies.get(id) == episode.policy:
                by_folds[id][sample] = episode.reward, offset
            if episode.split == "train":
                continue
            if episode.by_teacher or episode.policy in (self._first_policy, final):
                trials[episode.policy, episode.split][id][sample] = episode.reward, offset
                self._metrics[offset] = summarisable(episode.metrics)
            if episode.policy == final and self.policy.router:
                openings[episode.split].append((opening(episode.messages), id, sample))
        self.causes = sorted(self._causes.values(), key=lambda cause: -cause.count)
        only_val = {split for _, split in trials} == {"val"}
        self.split: Split = self.result.split if self.result else "val" if only_val else "test"
        self.before: Trials = dict(trials[self._first_policy, self.split])
        self.after: Trials = dict(by_folds or trials[final, self.split]) if self.final else {}
        # A policy that passes a conversation to another is scored by that one's episode.
        for messages, id, sample in openings[self.split] if self.final else ():
            if found := trials[self.policy.route(messages).version, self.split][id].get(sample):
                self.after[id] = self.after.get(id, {}) | {sample: found}

    def _count_error(self, episode: Episode) -> None:
        self.episodes.errors += 1
        error = episode.error or "no reward"
        key = _VARYING_PARTS.sub("", error)
        if key in self._causes or len(self._causes) < MAX_CAUSES:
            self._causes.setdefault(key, ErrorCause(error, episode.task_id)).by_split[episode.split] += 1
