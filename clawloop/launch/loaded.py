"""An agent to score: the one that a config starts from, or the one that a run learned."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from clawloop.agent.policy import Policy
from clawloop.config.draft import Overrides
from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.stored import fixed_settings
from clawloop.config.train import TrainConfig
from clawloop.core.digest import digest
from clawloop.core.episode import BASELINE, Episode
from clawloop.core.errors import ConfigError, MissingFile
from clawloop.core.files import expand_home
from clawloop.core.imports import loaded_function, source_of
from clawloop.core.messages import counted
from clawloop.core.task import SPLITS, Split, Task
from clawloop.grading.config import GRADERS_VERSION
from clawloop.launch.resume import as_built, changed_keys, stored_setup
from clawloop.launch.settling import settle_dtypes, settle_grader
from clawloop.launch.splitting import learned_from, new_splits, read_tasks
from clawloop.launch.validation import Setup, load_config, set_up
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import encode, read_as
from clawloop.runs.layout import EPISODES
from clawloop.runs.starting import check_embedder, starting_policy

Selection = Split | Literal["all"]
Source = TrainConfig | str | PathLike[str]
"""A config, or the path of a config or of a directory."""


@dataclass(frozen=True)
class LoadedAgent:
    setup: Setup
    policy: Policy
    run: RunDir | None

    @classmethod
    def load(cls, source: Source, overrides: Overrides = ()) -> Self:
        run = None
        if isinstance(source, str | PathLike):
            run = RunDir(path) if (path := expand_home(source)).is_dir() else None
            source = load_config(path, overrides)
        elif overrides:
            raise ConfigError("overrides: are for a path; set these keys on the TrainConfig itself")
        setup = settle_grader(set_up(source))
        config = setup.config
        settle_dtypes(config, run.path if run else None)
        policy = (
            _overridden(run.policy(), stored_setup(run.path).config, config)
            if run
            else starting_policy(config)
        )
        if policy.weights and config.llm_clients["task"].provider != "local":
            raise ConfigError("llm_clients.task.provider: this run's weights need provider local")
        check_embedder(policy, config, "this run's agent")
        return cls(setup, policy, run)

    @property
    def clients(self) -> dict[Role, LLMClientConfig]:
        """The clients that its episodes call."""
        teacher: list[Role] = ["teacher"] if self.policy.needs_teacher else []
        clients = self.setup.config.clients_for([*self.setup.needs.roles, *teacher])
        return {role: each for role, each in clients.items() if role != "embedder" or self.policy.embedder}

    @cached_property
    def _changed_keys(self) -> set[str]:
        """The overridden keys that make or split a run's tasks."""
        changed = changed_keys(stored_setup(self.run.path), self.setup, everything=True) if self.run else []
        keep_tasks = ("env_config.program", "env_config.metric", "env_config.criteria")
        return {
            key for key in changed if key.startswith(("env_", "splits")) and not key.startswith(keep_tasks)
        }

    @property
    def has_stored_tasks(self) -> bool:
        """Whether it is scored on its run's own tasks, as it is unless an override asks for other data."""
        return self.run is not None and self._changed_keys <= {"env_config.grader"}

    def all_tasks(self, offered: Iterable[Task | str]) -> list[Task]:
        """Return every task, except the rows that a run's teacher could not label."""
        tasks = self._tasks(offered)
        waiting = sum(task.awaits_answer for task in tasks)
        if waiting and (self._changed_keys or not self.run):
            raise ConfigError(
                f"env_config.answer_key: there is no answer in {counted(waiting, 'row')}, and only `clawloop "
                "run` has the teacher give them; name that run's directory, or set env_config.skip_empty"
            )
        return [task for task in tasks if not task.awaits_answer]

    def _tasks(self, offered: Iterable[Task | str]) -> list[Task]:
        if not (self.run and self.has_stored_tasks):
            return read_tasks(offered)
        stored = self.run.tasks()
        try:
            built = read_tasks(offered)
        except MissingFile:  # the file is gone, or the rows came from Python
            return stored
        if self._changed_keys:  # another grader prepares its tasks in its own way
            return [*chain(*new_splits(self.setup, built, self._start).values())]
        return as_built(stored, built)

    def select(self, tasks: list[Task], split: Selection) -> list[Task]:
        if split == "all" or self.has_stored_tasks:
            return [task for task in tasks if split in (task.split, "all")]
        if split == "test" and not self.run and len(tasks) < len(SPLITS) and not any(t.split for t in tasks):
            return tasks  # too few for any run to train on, so all are held out
        if split == "test" and not self.run and self.setup.config.splits.folds:
            return tasks  # as in a run, whose baseline is tested on every fold
        return new_splits(self.setup, tasks, self._start)[split]

    @property
    def why_no_test(self) -> str | None:
        """The reason why there is no test split, if its splits hold no task out."""
        splits = self.setup.config.splits
        if splits.folds:
            return "splits.folds gives every task to the final agent to learn from" if self.run else None
        return None if splits.test else "splits.test is 0"

    def trained_on(self, tasks: Sequence[Task]) -> list[str]:
        return learned_from(self._start, tasks)

    def stored_baseline(self, tasks: Sequence[Task]) -> Measurement | None:
        """Return what its run measured of the baseline, if that was on these very tasks."""
        if not (self.run and self.has_stored_tasks):
            return None
        stored = (episode for _, episode in read_as(self.run.path / EPISODES, Episode.model_validate))
        last = {(e.task_id, e.sample): EpisodeSummary.of(e) for e in stored if e.purpose == BASELINE}
        baseline = Measurement([], [*last.values()]).on(tasks)
        return baseline if baseline.episodes else None

    def conditions(self, tasks: Iterable[Task], program: str | None) -> dict[str, str]:
        """Return a hash for each task of all that can change its episode. Paths, keys and budgets cannot."""
        setup, config = self.setup, self.setup.config
        clients = {
            role: [
                fixed_settings(client),
                _file_stamps(Path(client.model)) if client.provider == "local" else client.endpoint.address,
            ]
            for role, client in self.clients.items()
        }
        functions = [setup.builder, *map(loaded_function, (config.env_config or {}).values())]
        shared = digest(
            self.policy.version,
            self.run and self.policy.weights and _file_stamps(self.run.path / self.policy.weights),
            clients,
            config.seed,
            config.env_type,
            fixed_settings(setup.env_config or config.env_config or {}),
            [source_of(function) for function in functions if function],
            GRADERS_VERSION,
            *filter(None, [program]),
        )
        return {task.id: digest(shared, task_key(task), _as_stored(task.metadata)) for task in tasks}

    @property
    def _start(self) -> Path | str | None:
        return self.run.path if self.run else self.setup.config.playbook.start_from


def _overridden(policy: Policy, stored: TrainConfig, config: TrainConfig) -> Policy:
    """Return a run's agent, changed only where `config` overrides the stored one."""
    if config.system_prompt != stored.system_prompt:
        policy = replace(policy, system_prompt=config.system_prompt)
    k = config.playbook.nearest_examples
    if policy.nearest and k != "auto" and k != stored.playbook.nearest_examples:
        policy = replace(policy, nearest=replace(policy.nearest, k=k) if k else None)
    if stored.playbook.hold_answers and not config.playbook.hold_answers:
        policy = replace(policy, form=None)
    return policy.student if stored.routing and not config.routing else policy


def task_key(task: Task) -> str:
    """Return a key that is the same whether the task comes from a builder or from a stored file."""
    return digest(_as_stored([task.id, task.input, task.answer]))


def _as_stored(value: object) -> object:
    return json.loads(encode(value))


def _file_stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Return stamps that stand for the files, since weights are too large to hash for every evaluation."""
    return sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.glob("*") if f.is_file())
