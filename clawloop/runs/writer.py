"""Claiming a run directory, and writing to it."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from filelock import FileLock, Timeout

from clawloop.agent.policy import Policy
from clawloop.config.stored import to_yaml
from clawloop.config.train import AgentConfig
from clawloop.core.errors import ConfigError
from clawloop.core.files import (
    PRIVATE_FILE,
    make_private_folder,
    reading,
    write_atomically,
    writing,
)
from clawloop.core.imports import module_folders
from clawloop.core.task import Outcome, Task
from clawloop.runs import layout as names
from clawloop.runs.checkpoint import EDITION, Checkpoint
from clawloop.runs.directory import Manifest, RunDir
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.images import with_images_stored, with_input_images
from clawloop.runs.journal import Journal, Record, encode, read_records
from clawloop.runs.layout import is_run
from clawloop.runs.policies import PolicyStore
from clawloop.runs.stored import write_model

RUNS_FOLDER = Path("runs")

_LOCK = ".lock"
_JOURNALS = (names.CALLS, names.EPISODES, names.EDITS, names.METRICS)
_OURS = (
    names.CONFIG,
    names.TASKS,
    names.AGENT,
    names.PLAYBOOK,
    names.RESULT,
    names.REPORT,
    names.CHECKPOINTS,
    names.NEAREST,
    names.ROUTER,
    names.EMBEDDINGS,
    names.FOLDS,
    names.PROGRAM,
    names.JUDGE_CHECKS,
    *_JOURNALS,
)


class InUse(ConfigError):
    """Another process holds the directory."""


def new_run_path(name: str) -> Path:
    label = "".join(char if char.isalnum() else "-" for char in name)
    return RUNS_FOLDER / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunWriter(RunDir):
    """A run directory that this process holds. Get one from `claim`."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path)
        self._journals = [stack.enter_context(closing(Journal(path / name))) for name in _JOURNALS]
        self.calls, self._episode_journal, self.edits, self.metrics = self._journals
        for _ in self.read_calls():  # the budget is counted from these, so a damaged one stops the invocation
            pass
        self._shipped: Policy | None = None
        last = self.result()
        self._retry_last_errors = last is None or last.status not in ("completed", "budget_exhausted")
        self.episodes = EpisodeLog(self._episode_journal, retry_last_errors=self._retry_last_errors)

    @property
    def has_rewards(self) -> bool:
        """Whether any episode has a reward. Until then, a resumed run may change its config."""
        return self.episodes.count.total > self.episodes.count.errors

    @property
    def has_versions(self) -> bool:
        return (file := self.path / names.VERSIONS).exists() and file.stat().st_size > 0

    @property
    def is_under_way(self) -> bool:
        """Whether the run has paid for anything. With no test split, a warm start comes before any reward."""
        return self.has_rewards or any(self.path.glob(f"{names.WARM_ADAPTERS}*"))

    def begin(
        self,
        config: AgentConfig,
        tasks: Iterable[Task],
        start: Policy,
        first: Policy | None = None,
    ) -> Checkpoint:
        """Store what an invocation starts from, and return the checkpoint that it goes on from.

        `start` is the baseline, and `first` the policy that learning begins with, if that is another. They
        are used only if nothing has been learned or paid for yet.
        """
        self.policies = PolicyStore(self.path, config.system_prompt)
        checkpoint = self.checkpoint()
        if not (checkpoint.steps or self.is_under_way or self.has_versions):
            checkpoint.start, checkpoint.edition = self.inherit(start), EDITION
            checkpoint.policy = replace(first or start.student, weights=checkpoint.start.weights)
        self.rewind(checkpoint)
        write_atomically(self.path / names.CONFIG, [to_yaml(config).encode()])
        self.write_tasks(tasks)
        with writing(self.path):
            make_private_folder(self.path / names.CHECKPOINTS)
            (self.path / names.RESULT).unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / names.REPORT).unlink()
        self.save(checkpoint)
        return checkpoint

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Drop what was logged after it: the step that was cut off will log that again."""
        for log in (self.edits, self.metrics):
            log.truncate(checkpoint.log_sizes.get(log.path.name, 0))

    def write_tasks(self, tasks: Iterable[Task], name: str = names.TASKS) -> None:
        tasks = (with_input_images(task, with_images_stored, self.path) for task in tasks)
        rows = ({field.name: getattr(task, field.name) for field in fields(task)} for task in tasks)
        write_atomically(self.path / name, map(encode, rows))

    def inherit(self, policy: Policy) -> Policy:
        """Return the policy with a copy of another run's adapter, so that this run needs no other."""
        if not (policy.weights and (source := Path(policy.weights)).is_absolute()):
            return policy
        with reading(file := source / "adapter_model.safetensors"), file.open("rb") as weights:
            name = names.LIVE_ADAPTERS + hashlib.file_digest(weights, "sha256").hexdigest()[:16]
        with writing(self.path):
            make_private_folder(self.path / names.CHECKPOINTS)
            make_private_folder(self.path / name)
        for part in source.iterdir():
            write_atomically(self.path / name / part.name, [part.read_bytes()])
        return replace(policy, weights=name)

    def remember_modules(self, references: Iterable[object]) -> None:
        if folders := module_folders(references):
            self.update_manifest(module_folders=folders)

    def remember_refused(self, role: str, fields: set[str]) -> None:
        known = self.manifest.refused_fields
        if not fields <= set(before := known.get(role, ())):
            self.update_manifest(refused_fields=known | {role: sorted({*before, *fields})})

    def remember_earlier(self, tasks: Sequence[Task]) -> None:
        """Store the tasks of the runs that this one starts from, since those may be moved or deleted."""
        if tasks:
            self.write_tasks(
                {(task.id, task.split, str(task.input)): task for task in tasks}.values(), names.EARLIER_TASKS
            )

    def update_manifest(self, **changes: object) -> None:
        self.manifest = self.manifest.model_copy(update=changes)
        self.write(names.MANIFEST, self.manifest)

    def replace_outcomes(self, outcomes: Mapping[int, Outcome]) -> None:
        """Give the episodes at these offsets new grades, all or none. Each keeps its first reward too."""

        def regraded(record: Record, outcome: Outcome | None) -> Record:
            return {"first_reward": record["reward"]} | record | asdict(outcome) if outcome else record

        journal = self._episode_journal
        journal.rewrite(
            regraded(record, outcomes.get(offset)) for offset, record in read_records(journal.path)
        )
        self.episodes = EpisodeLog(journal, retry_last_errors=self._retry_last_errors)

    def save(self, checkpoint: Checkpoint) -> None:
        for journal in self._journals:
            journal.sync()
        checkpoint.log_sizes = {log.path.name: log.size for log in (self.edits, self.metrics)}
        write_model(self.path / names.STATE, checkpoint, None, self.policies)  # large, and written often
        self.ship(checkpoint.policy)

    def ship(self, policy: Policy) -> None:
        """Make this the run's agent."""
        if policy == (before := self._shipped):
            return
        record = self.policies.put(policy)
        if not self.prompt_reference:
            record.system_prompt = policy.system_prompt
        self.write(names.AGENT, record)
        for name, field in (
            (names.PLAYBOOK, "playbook"),
            (names.NEAREST, "nearest"),
            (names.ROUTER, "router"),
        ):
            if (part := getattr(policy, field)) is None:
                with writing(self.path):
                    (self.path / name).unlink(missing_ok=True)
            elif before is None or part is not getattr(before, field):
                self.write(name, part)
        self._shipped = policy

    def write(self, name: str, value: object) -> None:
        write_model(self.path / name, value)


@contextmanager
def claim(path: Path, *, resume: bool) -> Iterator[RunWriter]:
    """Hold `path` for this process alone. A claim that made no call and stored no task leaves nothing."""
    is_new_folder = not path.exists()
    with ExitStack() as stack:
        stack.enter_context(lock(path, "output_dir"))
        if is_run(path) and not resume:
            raise ConfigError(
                f"output_dir: {path} holds a run; add --resume to go on, or name another folder"
            )
        if not is_run(path):
            if taken := [name for name in _OURS if (path / name).exists()]:
                raise ConfigError(f"output_dir: {path} has its own {taken[0]}; name a new or empty folder")
            stack.callback(_remove_if_unused, path, is_new_folder)
            write_atomically(path / names.MANIFEST, [Manifest().model_dump_json().encode()])
        yield RunWriter(path, stack)


def lock(path: Path, key: str) -> AbstractContextManager[object]:
    """Lock the directory. The system releases the lock when a process dies."""
    try:
        make_private_folder(path, (*_OURS, names.MANIFEST, _LOCK))
        return FileLock(path / _LOCK, blocking=False, mode=PRIVATE_FILE).acquire()
    except Timeout:
        raise InUse(f"{key}: {path} is in use by another run; wait, or name another folder") from None
    except OSError as error:
        raise ConfigError(f"{key}: cannot write to {path} ({error.strerror}); name another folder") from None


def _remove_if_unused(path: Path, with_folder: bool) -> None:
    calls = path / names.CALLS
    if (path / names.TASKS).exists() or (calls.exists() and calls.stat().st_size):
        return
    with suppress(OSError):
        for name in (names.CONFIG, names.EMBEDDINGS, *_JOURNALS, names.MANIFEST, _LOCK):
            (path / name).unlink(missing_ok=True)
        if with_folder:
            path.rmdir()
