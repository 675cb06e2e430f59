"""Two agents run on the same tasks, and the paired difference between them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory

from clawloop.config.check import check
from clawloop.config.constraints import Constraint, Constraints, Limit, limits_of
from clawloop.config.draft import Draft, Override, Overrides, apply_override, listed
from clawloop.config.fields import Section
from clawloop.core.concurrency import run_blocking
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.core.events import Listener, Notice, print_event
from clawloop.core.files import expand_home
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.launch.evaluate import (
    ON_NEW_TASKS,
    calls_within_budget,
    check_split,
    evaluate_into,
    open_engine,
)
from clawloop.launch.invocation import Invocation, recording_stops
from clawloop.launch.loaded import LoadedAgent, Selection, Source, task_key
from clawloop.launch.resume import stored_setup
from clawloop.llm.ledger import Ledger
from clawloop.measure.comparison import Comparison, check_drop, error_note, flips, side_of, verdict_on
from clawloop.measure.constraints import failure_of, score_limit
from clawloop.report import check_page_path
from clawloop.report.pair import SideData, grading_notes, write_pair
from clawloop.report.stored_test import StoredTest, has_stored_test
from clawloop.runs.evaluation import SavedEvaluation, is_evaluation
from clawloop.runs.result import Agreement, Evaluation

FEWEST_CHECKED = 5
"""A check on fewer tasks, or on under half of those that were chosen, says nothing of the agent."""

log = logging.getLogger(__name__)


@dataclass
class LoadedSide:
    """One side of a comparison, before it is run."""

    letter: str
    name: str
    agent: LoadedAgent | SavedEvaluation
    tasks: dict[str, Task] = field(default_factory=dict)
    """All the tasks that it can be compared on, by key."""
    constraints: Mapping[str, Constraint] = field(default_factory=dict)

    @property
    def folder(self) -> Path | None:
        stored = self.agent if isinstance(self.agent, SavedEvaluation) else self.agent.run
        return stored.path if stored else None

    @property
    def has_fixed_split(self) -> bool:
        return isinstance(self.agent, SavedEvaluation) or self.agent.has_stored_tasks

    def selection(self, split: Selection | None) -> set[str]:
        tasks = list(self.tasks.values())
        if isinstance(self.agent, LoadedAgent):
            tasks = self.agent.select(tasks, split or "test")
        elif isinstance(self.agent, StoredTest):
            tasks = self.agent.scored
        elif split not in (None, "all", self.agent.result.split):
            tasks = [task for task in tasks if task.split == split]
        return set(map(task_key, tasks))

    def trained_on(self, keys: set[str]) -> set[str]:
        if isinstance(self.agent, SavedEvaluation):
            ids = set(self.agent.manifest.trained_on)
        else:
            ids = set(self.agent.trained_on([self.tasks[key] for key in keys]))
        return {key for key in keys if self.tasks[key].id in ids}


def compare(
    a: Source,
    b: Source,
    *,
    overrides_a: Overrides = (),
    overrides_b: Overrides = (),
    split: Selection | None = None,
    max_drop: float | None = None,
    page: str | PathLike[str] | None = None,
    on_event: Listener = print_event,
) -> Comparison:
    """Run two agents on the same tasks. `gain` is B less A. Works inside a running event loop too.

    Each is a config, a run directory, or the `output` of `evaluate`, which is not run again. Nor are
    two finished runs. Bad config or input raises a `ValueError`. A failure, a drop of more than
    `max_drop` or a constraint that B breaks has the status `failed`.
    """
    comparison, sides = Comparison(), load_sides(a, b, overrides_a, overrides_b, split)
    file = None if page is None else expand_home(page)
    run_blocking(compare_into(comparison, sides, split, on_event, max_drop=max_drop, page=file))
    return comparison


def load_sides(
    a: Source,
    b: Source,
    overrides_a: Overrides,
    overrides_b: Overrides,
    split: Selection | None,
    shared: Sequence[str] = (),
) -> tuple[LoadedSide, LoadedSide]:
    """Load both sides. `shared` overrides are for every side that is run, or else only set constraints.

    Only beside another run does a run stand for its stored test. Beside anything else it is run again, so
    that a check sees today's code.
    """
    paths = [each for each in (a, b) if isinstance(each, str | PathLike)]
    stored = [path for path in paths if has_stored_test(expand_home(path), split or "test")]
    if len(stored) == 2 and all(map(_sets_limit, [*listed(overrides_a), *listed(overrides_b), *shared])):
        first, second = (StoredTest(expand_home(path)) for path in stored)
        return (
            _saved_side("A", stored[0], first, [*shared, *listed(overrides_a)]),
            _saved_side("B", stored[1], second, [*shared, *listed(overrides_b)]),
        )
    return _load_side("A", a, overrides_a, shared), _load_side("B", b, overrides_b, shared)


def _sets_limit(override: Override) -> bool:
    """Whether it changes only what is checked, and so no episode."""
    return (override if isinstance(override, str) else override[0]).startswith("constraints")


class _Limits(Section):
    constraints: Constraints


def _saved_side(
    letter: str, source: str | PathLike[str], saved: SavedEvaluation, overrides: Sequence[Override]
) -> LoadedSide:
    draft = Draft({"constraints": saved.config.get("constraints")})
    for override in filter(_sets_limit, overrides):
        apply_override(draft, override)
    if (limits := check(_Limits, draft.data, draft)) is None or draft.problems:
        raise ConfigError(*draft.problems)
    tasks = {task_key(task): task for task in saved.tasks}
    return LoadedSide(letter, fspath(source), saved, tasks, limits.constraints)


def _load_side(letter: str, source: Source, overrides: Overrides, shared: Sequence[str]) -> LoadedSide:
    try:
        both = [*shared, *listed(overrides)]
        if isinstance(source, str | PathLike) and is_evaluation(path := expand_home(source)):
            if not all(map(_sets_limit, listed(overrides))):
                raise ConfigError(
                    f"{path} is a saved evaluation, which no override can change; name a config"
                )
            return _saved_side(letter, source, SavedEvaluation(path), both)
        config = (agent := LoadedAgent.load(source, both)).setup.config
        name = fspath(source) if isinstance(source, str | PathLike) else config.llm_clients["task"].model
        return LoadedSide(letter, name, agent, constraints=config.constraints)
    except ConfigError as error:
        raise ConfigError(*(f"{letter}: {problem}" for problem in error.problems)) from None


async def compare_into(
    comparison: Comparison,
    sides: tuple[LoadedSide, LoadedSide],
    split: Selection | None,
    emit: Listener,
    *,
    max_drop: float | None = None,
    page: Path | None = None,
) -> None:
    """Fill in the comparison. The sides take turns, so they can share a server or a GPU at full speed."""
    _check_options(sides, split, max_drop, page)
    limits = limits_of({**sides[0].constraints, **sides[1].constraints})
    checked_by = "--max-drop" if max_drop is not None else "constraints" if limits else None
    with recording_stops(comparison), TemporaryDirectory() as scratch:
        for side in sides:
            await _list_tasks(side)
        keys, wanted = _shared_tasks(sides, split, comparison.notes)
        if checked_by:
            _refuse_few(checked_by, len(keys), wanted, comparison.notes)
        ledger = _shared_ledger(sides, len(keys))
        sides_data: list[SideData] = []
        tasks = [task for key, task in sides[0].tasks.items() if key in keys]
        for side in sides:
            saved = await _run_side(comparison, side, keys, Path(scratch, side.letter), emit, ledger)
            if saved is None:
                break
            sides_data.append(SideData(saved, tasks))
        else:
            _conclude(comparison, sides, sides_data, max_drop)
            _check_limits(comparison, sides_data, limits)
            if page:
                _write_page(comparison, sides_data, page)
    if checked_by and comparison.status == "budget_exhausted":
        comparison.status, comparison.message = "failed", f"no gain to check: {comparison.message}"


def _check_options(
    sides: Sequence[LoadedSide], split: Selection | None, max_drop: float | None, page: Path | None
) -> None:
    check_split(split or "test")
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise ConfigError(f"--max-drop: must be 0 or more, like 0.05, not {max_drop}")
    if page:
        check_page_path(page)
        for side in sides:
            if side.folder and page.resolve().is_relative_to(side.folder.resolve()):
                raise ConfigError(f"--output: {page} is inside {side.letter}; name a file outside it")


async def _list_tasks(side: LoadedSide) -> None:
    """List the side's tasks, which also finds a missing key or a bad file before anything is paid for."""
    if isinstance(side.agent, LoadedAgent):
        async with Invocation(side.agent.setup.config, lambda event: None) as invocation:
            engine = await open_engine(side.agent, invocation)
            side.tasks = {task_key(task): task for task in side.agent.all_tasks(engine.tasks)}


def _shared_tasks(
    sides: tuple[LoadedSide, LoadedSide], split: Selection | None, notes: list[str]
) -> tuple[set[str], int]:
    """Return the tasks to compare on, and how many the first side that chooses would have had.

    A run or a saved evaluation fixes the split. Between two configs, A's holds.
    """
    a, b = sides
    if not (common := a.tasks.keys() & b.tasks.keys()):
        raise ConfigError(
            f"A and B have no task in common: A has {len(a.tasks):,} and B {len(b.tasks):,}, and none is the "
            "same in id, input and answer. Give both the same data, columns and input_template"
        )
    selections = [side.selection(split) for side in sides if side.has_fixed_split] or [a.selection(split)]
    keys, wanted = common.intersection(*selections), set[str]().union(*selections)
    if missing := len(wanted - common):
        notes.append(f"Left out {counted(missing, 'task')} that only one side has.")
    if elsewhere := len((wanted & common) - keys):
        notes.append(f"Left out {counted(elsewhere, 'task')} that the other side has in another split.")
    for side in sides:
        if not (trained := side.trained_on(keys)):
            continue
        if split in (None, "test"):
            keys -= trained
            notes.append(f"Left out {counted(len(trained), 'task')} that {side.letter} has learned from.")
        else:
            notes.append(
                f"{side.letter} has learned from {len(trained):,} of these tasks, which flatters it."
            )
    for side in sides:
        if not keys and isinstance(side.agent, LoadedAgent) and (why := side.agent.why_no_test):
            raise ConfigError(f"{side.letter} holds no task out, since {why}; {ON_NEW_TASKS}")
    if not keys:
        raise ConfigError(
            f"A and B share {counted(len(common), 'task')}, but none that is "
            f"{'held out from both' if split in (None, 'test') else f'in the {split} split of both'}. Train "
            "with the same splits and splits.seed, name new tasks with an override like "
            "env_config.test_path=FILE, or add --split all to compare on tasks that were learned from"
        )
    return keys, len(selections[0])


def _shared_ledger(sides: Sequence[LoadedSide], tasks: int) -> Ledger | None:
    """Return one ledger for both sides if they have the same budget, which then bounds the whole command."""
    setups = [side.agent.setup for side in sides if isinstance(side.agent, LoadedAgent)]
    budgets = [setup.config.budget for setup in setups]
    is_shared = len(budgets) == 2 and budgets[0] == budgets[1] and any(cap for _, cap in budgets[0])
    for setup in setups:
        calls_within_budget(setup, tasks * setup.needs.trials * (2 if is_shared else 1))
    return Ledger(budgets[0]) if is_shared else None


def _refuse_few(key: str, shared: int, wanted: int, notes: Sequence[str]) -> None:
    if shared < (least := max(FEWEST_CHECKED, math.ceil(wanted / 2))):
        problem = f"{key}: A and B share {counted(shared, 'task')} to check, and a drop elsewhere would pass"
        raise ConfigError(
            " ".join([f"{problem}; give both the same tasks, at least {least:,} of them.", *notes])
        )


async def _run_side(
    comparison: Comparison,
    side: LoadedSide,
    keys: set[str],
    folder: Path,
    emit: Listener,
    ledger: Ledger | None,
) -> SavedEvaluation | None:
    """Run one side and return its saved evaluation, or None if it stopped early. `comparison` says why."""
    if isinstance(side.agent, SavedEvaluation):
        return side.agent
    emit(Notice(f"Running {side.letter}: {side.name}"))
    evaluation = Evaluation(split="shared")
    try:
        await evaluate_into(evaluation, side.agent, keys, emit, output=folder, ledger=ledger)
    finally:
        comparison.usage = ledger.usage if ledger else comparison.usage + evaluation.usage
    if evaluation.status == "completed":
        return SavedEvaluation(folder)
    comparison.status, comparison.message = evaluation.status, f"{side.letter}: {evaluation.message}"
    return None


def _conclude(
    comparison: Comparison,
    sides: Sequence[LoadedSide],
    sides_data: Sequence[SideData],
    max_drop: float | None,
) -> None:
    a, b = (side.measurement for side in sides_data)
    comparison.dry_run = any(side.saved.result.dry_run for side in sides_data)
    comparison.gain = b.gain_over(a)
    if comparison.gain is None:
        raise RunFailed("no task has a reward on both sides; see the errors above")
    comparison.a, comparison.b = side_of(sides[0].name, a, b), side_of(sides[1].name, b, a)
    comparison.verdict, comparison.flipped = verdict_on(a, b), flips(a, b)
    comparison.notes += filter(
        None, [error_note("A", a, b), error_note("B", b, a), *grading_notes(*sides_data)]
    )
    comparison.notes += filter(None, [*map(_judge_note, sides), _nearest_note(sides), _stored_note(sides)])
    if any(agreement and agreement.warning for agreement in map(_agreement, sides)):
        comparison.verdict = "unclear"
        if max_drop is not None:
            raise RunFailed(
                "no gain to check: the judge was not shown to agree with users better than chance"
            )
    if max_drop is not None:
        comparison.check = drop = check_drop(a, b, max_drop)
        if not drop.passed:
            comparison.status = "failed"
            comparison.message = (
                f"B is worse than A by {-drop.gain.mean:.4g}, and at most {max_drop:g} is allowed"
            )
            if errors := comparison.a.errors + comparison.b.errors:
                comparison.message += f"; that counts {counted(errors, 'errored episode')} against B"


def _check_limits(comparison: Comparison, sides_data: Sequence[SideData], limits: Sequence[Limit]) -> None:
    a, b = (side.measurement for side in sides_data)
    comparison.constraints = [] if comparison.dry_run else [score_limit(limit, b, a) for limit in limits]
    if failure := failure_of(comparison.constraints):
        comparison.status = "failed"
        comparison.message = "; and ".join(filter(None, [comparison.message, failure]))


def _agreement(side: LoadedSide) -> Agreement | None:
    """Return how well the side's judge agreed with users in its run, unless an override names another."""
    if isinstance(agent := side.agent, StoredTest):
        return agent.run_result.judge_agreement
    if not (isinstance(agent, LoadedAgent) and agent.run and (result := agent.run.result())):
        return None
    judges = [each.clients().get("judge") for each in (agent.setup, stored_setup(agent.run.path))]
    return result.judge_agreement if len({judge and judge.model for judge in judges}) == 1 else None


def _judge_note(side: LoadedSide) -> str | None:
    if not (agreement := _agreement(side)):
        return None
    warning = f" Warning: {agreement.warning}." if agreement.warning else ""
    return f"The judge of {side.letter}'s run {agreement}.{warning}"


def _nearest_note(sides: Sequence[LoadedSide]) -> str | None:
    configs = [s.agent for s in sides if isinstance(s.agent, LoadedAgent) and not s.agent.policy.nearest]
    if len({agent.setup.config.playbook.fixed_nearest for agent in configs}) < 2:
        return None
    return (
        "Neither side was shown nearest examples, since only a run has them. To measure them, run the config "
        "with n_iterations=0, and compare with that run."
    )


def _stored_note(sides: Sequence[LoadedSide]) -> str | None:
    if not all(isinstance(side.agent, StoredTest) for side in sides):
        return None
    return (
        "These are the runs' own stored scores, and the interval does not cover the luck of training. "
        "To run the agents again, compare their `clawloop eval RUN_DIR --output FOLDER`."
    )


def _write_page(comparison: Comparison, sides_data: Sequence[SideData], page: Path) -> None:
    try:
        write_pair(comparison, sides_data, page)
        comparison.page = str(page)
    except RunFailed as error:  # the comparison is paid for, and must still be returned
        log.warning("No page was written: %s", error)
