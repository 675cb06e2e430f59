"""Checks that a resumed run has the same config and tasks as the stored one."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clawloop.config.secrets import is_secret
from clawloop.config.stored import differences
from clawloop.config.tree import KeyPath, map_leaves
from clawloop.core.errors import ConfigError, MissingFile
from clawloop.core.task import Task
from clawloop.data.own_files import read_files
from clawloop.data.splits import Splits, by_split
from clawloop.grading.config import AUTO
from clawloop.launch.settling import settle_examples
from clawloop.launch.splitting import new_splits
from clawloop.launch.validation import Setup, check_draft, stored_draft
from clawloop.learn.registry import all_learners
from clawloop.runs.directory import RunDir
from clawloop.runs.journal import encode
from clawloop.runs.layout import CONFIG, FOLDS, TASKS
from clawloop.runs.starting import for_files, starting_playbook
from clawloop.runs.writer import RUNS_FOLDER, RunWriter


def stored_setup(run_dir: Path) -> Setup:
    """Return the stored setup, to compare with. A secret that was left out gets a stand-in for its null."""
    file = run_dir / CONFIG
    first = stored_draft(run_dir)
    with suppress(ConfigError):
        return check_draft(first)

    def filled(path: KeyPath, leaf: object) -> object:
        is_left_out = leaf is None and (path in first.faulty or is_secret(path[-1]))
        return "left out" if is_left_out and path[0] == "env_config" else leaf

    draft = stored_draft(run_dir)
    draft.data = map_leaves(draft.data, filled)
    try:
        return check_draft(draft)
    except ConfigError as error:
        raise ConfigError(*(f"{file}: {problem}" for problem in error.problems)) from None


def changed_keys(old: Setup, new: Setup, *, everything: bool = False) -> list[str]:
    """Return the keys that make `new` another experiment. The reflector may change: it only proposes."""

    def parts(setup: Setup) -> tuple[object, object]:
        clients = {role: client for role, client in setup.clients().items() if role != "reflector"}
        config = setup.config.model_copy(update={"llm_clients": clients, "env_config": None})
        return config, {"env_config": setup.env_config or setup.config.env_config or {}}

    pairs = zip(parts(old), parts(new), strict=True)
    return [key for before, after in pairs for key in differences(before, after, everything=everything)]


def refuse_changes(run: RunWriter, setup: Setup) -> None:
    keys = changed_keys(stored := stored_setup(run.path), setup)
    if setup.config.system_prompt not in ("", run.policy().system_prompt) and "system_prompt" not in keys:
        keys.append("system_prompt")  # it was edited in the stored config
    allowed = tuple(prefix for learner in all_learners() for prefix in learner.may_change(run))
    keys = [key for key in keys if not key.startswith(allowed)]
    if (run.path / FOLDS).exists():  # the folds measure what these settings give
        fixed = ("n_iterations", "constraints")
        keys += [key for key in fixed if getattr(stored.config, key) != getattr(setup.config, key)]
    start = run.checkpoint().start
    with suppress(MissingFile):  # the checkpoint has it
        named = start.files if stored.config.playbook.files else ()
        if for_files(starting_playbook(setup.config.playbook), named) != start.playbook:
            keys.append("playbook.start_from")
    if bool(setup.config.playbook.files) != bool(stored.config.playbook.files):
        keys.append("playbook.files")
    with suppress(MissingFile):
        now = read_files(setup.config.playbook.files)
        if now and [file.text for file in now] != [file.text for file in start.files]:
            raise ConfigError(
                "playbook.files: their text has changed since this run began; restore it, "
                f"or start a new run with playbook.start_from={run.path}"
            )
    if keys:
        remedy = f"restore the value in {run.path / CONFIG}, or start a new run"
        raise ConfigError(
            *(f"{key}: changing it would make the results incomparable; {remedy}" for key in keys)
        )


def latest_run_of(setup: Setup) -> Path:
    """Return the newest run under runs/ that has this config, for `--resume` with no output_dir."""
    unset = {f"llm_clients.{role}.dtype" for role, client in setup.clients().items() if not client.dtype}
    if setup.grader == AUTO:  # it stands for whichever the run chose
        unset |= {"env_config.grader", "llm_clients.judge"}
    for file in sorted(RUNS_FOLDER.glob(f"*/{CONFIG}"), key=lambda file: file.stat().st_mtime, reverse=True):
        try:
            settle_examples(config := setup.config.model_copy(deep=True), file.parent)
            keys = changed_keys(stored_setup(file.parent), replace(setup, config=config))
            if unset.issuperset(keys):
                return file.parent
        except ConfigError:
            continue
    raise ConfigError(f"output_dir: no run under {RUNS_FOLDER}/ has this config; name the one to resume")


def resumed_splits(run: RunDir, setup: Setup, tasks: Iterable[Task | str]) -> Splits:
    """Return the stored splits, after checking that the data, if it is still there, has not changed."""
    stored = run.tasks()
    if all(
        task.is_logged for task in stored
    ):  # logs grow and rotate, so the run keeps the turns that it drew
        return by_split(stored)
    try:
        current = {task.id: task for part in new_splits(setup, tasks, start=None).values() for task in part}
    except MissingFile:
        return by_split(stored)
    before, after = ({t.id: _content(t) for t in some} for some in (stored, current.values()))
    if before != after:
        moved = [
            key for key in changed_keys(stored_setup(run.path), setup, everything=True) if "env_config" in key
        ]
        raise ConfigError(
            f"{', '.join(moved) or 'env_config'}: the tasks are not those in {run.path / TASKS}, so the "
            "results would be incomparable; restore the data, or start a new run"
        )
    return by_split(as_built(stored, current.values()))


def as_built(stored: list[Task], built: Iterable[Task]) -> list[Task]:
    """Return the stored tasks, as the builder's own objects where it still has them: JSON loses types."""
    own = {task.id: task for task in built}
    return [
        replace(same, split=task.split)
        if (same := own.get(task.id)) and _content(same) == _content(task) and not task.is_model_labelled
        else task
        for task in stored
    ]


def _content(task: Task) -> bytes:
    return encode([task.input, None if task.is_model_labelled else task.answer])
