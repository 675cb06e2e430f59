"""A training run, from its config to its stored result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from clawloop.agent.policy import Policy
from clawloop.agent.protection import refuse_unmatched
from clawloop.agent.schemas import output_of
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.core.events import Listener, Notice, Planned
from clawloop.core.files import expand_home
from clawloop.core.messages import count_message_tokens, count_tokens, counted
from clawloop.core.task import Split, Task
from clawloop.data.own_files import read_files
from clawloop.data.splits import Splits, target_sizes
from clawloop.envs.stub import build_stub
from clawloop.launch.invocation import Invocation, recording_stops
from clawloop.launch.program import watching_program
from clawloop.launch.regrade import regrade
from clawloop.launch.resume import latest_run_of, refuse_changes, resumed_splits
from clawloop.launch.settling import (
    NOTICE,
    as_dry_run,
    settle_dtypes,
    settle_examples,
    settle_grader,
    uses_mocks,
)
from clawloop.launch.splitting import folds_of, learned_from, new_splits, read_tasks
from clawloop.launch.validation import Setup, fold_conflicts, set_up
from clawloop.learn.budget import Budget
from clawloop.learn.experience import Experience, Expert, logged_failures
from clawloop.learn.files.editing import refuse_unseen
from clawloop.learn.learner import Learner, Workload
from clawloop.learn.plan import Plan, dollar_estimate
from clawloop.learn.registry import LEARNERS, first_policy, has_expert, learners_of
from clawloop.learn.rules.texts import own_texts_in
from clawloop.learn.state import RunState
from clawloop.learn.training import cross_validate, learn_and_test
from clawloop.llm.local.torchrun import join_process_group
from clawloop.measure.agreement import check_judge
from clawloop.report import try_to_report
from clawloop.rollout.engine import Engine
from clawloop.rollout.runner import Runner
from clawloop.runs.directory import RunDir, refuse_if_served
from clawloop.runs.layout import RESULT
from clawloop.runs.lineage import line_to
from clawloop.runs.result import Result
from clawloop.runs.starting import earlier_tasks, starting_policy
from clawloop.runs.tracking import tracking
from clawloop.runs.writer import RunWriter, new_run_path

_SEND_ONLY_THEIR_TASKS = ("dataset", "math", "traces")
"""The environments that add no prompts or tools. For any other, the first episodes are checked."""


def check_protect(config: TrainConfig, tasks: Iterable[Task]) -> None:
    """Raise `ConfigError` for a protected passage that no request of the run can hold."""
    if config.env_type in _SEND_ONLY_THEIR_TASKS:
        sent = (own_texts_in(t.input, t.metadata.get("tools") if t.is_logged else None) for t in tasks)
        output = output_of(config.llm_clients["task"].extra_body)
        own = [config.system_prompt, *own_texts_in(None, [output] if output else None)]
        own += [file.text for file in read_files(config.playbook.files if config.playbook.protect else ())]
        refuse_unmatched(config.playbook.protect, chain(own, chain.from_iterable(sent)))


_GUESSED_TASKS = 100
SMALL_TEST = 50
"""The test size below which a gain's interval is seldom narrower than 0.15 on each side."""


async def train_into(
    result: Result,
    config: TrainConfig,
    *,
    dry_run: bool,
    resume: bool,
    emit: Listener,
    vectors_from: RunDir | None = None,
) -> None:
    """Train, with a result that the caller still holds if it is interrupted."""
    setup = as_dry_run(set_up(config)) if dry_run else set_up(config)
    for learner in learners_of(setup.config):
        learner.check_installed()
    join_process_group()
    config = setup.config
    result.dry_run = uses_mocks(setup)
    with recording_stops(result):
        async with Invocation(config, emit) as invocation:
            path = (
                Path(invocation.enter_context(TemporaryDirectory())) if dry_run else _run_path(setup, resume)
            )
            refuse_if_served(path)
            run = invocation.claim(path, resume=resume)
            settle_dtypes(config, path if run.is_under_way else None)
            setup = settle_grader(setup, path if run.is_under_way else None)
            result.grader = setup.grader
            # What earlier invocations paid for is shown even if this one cannot begin, as on a full disk.
            result.episodes, result.usage = run.episodes.count, invocation.ledger.usage
            if run.is_under_way:
                stored = run.checkpoint()
                result.iterations, result.edits = stored.steps // len(LEARNERS[config.mode]), stored.edits
                with suppress(ConfigError):  # edits are kept after the last checkpoint
                    if (last := run.result()) and last.edits.tried == stored.edits.tried:
                        result.edits = last.edits
                settle_examples(config, path)
                refuse_changes(run, setup)
            if not dry_run:
                await invocation.enter_async_context(
                    watching_program(setup, path, is_resumed=run.is_under_way)
                )
                invocation.emit = await invocation.enter_async_context(tracking(config, path, result, emit))
                invocation.enter_context(recording_stops(result))  # before the trackers get the result
            await invocation.open_clients(setup.clients())
            invocation.reuse_embeddings(run, vectors_from)
            engine = await invocation.open_engine(setup, path)
            splits, plan, state = _begin(setup, run, engine, invocation.emit, result.split)
            invocation.expect(plan.expected_calls)
            await regrade(run, setup, chain(*splits.values()), invocation.emit)
            result.run_dir = None if dry_run else str(path)
            result.folds = config.splits.folds
            for learner in learners_of(config):
                learner.describe(state.policy, result)

            up_to, if_no_call = -math.inf if result.dry_run else math.inf, setup.needs.if_no_call
            runner = invocation.runner(engine, run.episodes, warns_up_to=up_to, if_no_call=if_no_call)
            runner.skipped_groups = state.checkpoint.skipped_groups
            with _storing(result, run, invocation, runner), recording_stops(result):
                await _train(setup, invocation, plan, splits, runner, state, result)


async def _train(
    setup: Setup,
    invocation: Invocation,
    plan: Plan,
    splits: Splits,
    runner: Runner,
    state: RunState,
    result: Result,
) -> None:
    """Do all that calls a model, in a run that is open and planned."""
    config, clients, history = setup.config, invocation.clients, setup.needs.history

    def make_learners(state: RunState) -> list[Learner]:
        return [learner(config, clients, state) for learner in learners_of(config)]

    learners = make_learners(state)
    for learner in learners:
        splits = await learner.prepare_tasks(splits, runner)
    folds = folds_of(setup, splits)
    experience = Experience(
        runner,
        Budget(invocation.ledger, runner, clients["task"], state.checkpoint),
        splits["train"],
        splits["val"],
        config.episodes_per_iter,
        is_step_size_fixed=not config.is_planned("episodes_per_iter"),
        max_iterations=config.max_iterations,
        recorded=logged_failures(history, [*splits["train"], *splits["val"]]) if history else (),
        val_is_readable=state.checkpoint.val_is_readable,
        answers_are_replies=setup.needs.examples,
        expert=next((learner for learner in learners if isinstance(learner, Expert)), None),
    )
    if history and history.judge_checks:
        held_out = [*chain(*splits.values())] if folds else splits[result.split] or splits["val"]
        await check_judge(history, held_out, clients["judge"], config, state.run, state.emit, result)
    if folds:
        await cross_validate(plan, learners, make_learners, experience, state, folds, result)
    else:
        test = splits[result.split] if config.splits.test else []
        await learn_and_test(plan, learners, experience, state, test, result)
    runner.require_a_call()  # a run with no test split has not been measured
    if not result.dry_run and result.split == "test":
        result.advice = list(_advice(plan.workload, splits["train"], state.run))


def _advice(workload: Workload, train: Sequence[Task], run: RunWriter) -> Iterator[str]:
    """Yield the settings that would serve a finished run better. Calls no model."""
    config, tested, total = workload.config, workload.tested, sum(workload.sizes.values())
    for learner in learners_of(config):
        yield from learner.advice(workload, train, run)
    if not (config.splits.folds or any(fold_conflicts(config))) and 0 < tested < min(SMALL_TEST, total / 2):
        yield f"splits.folds=5 in place of splits.test would measure on all {total:,} tasks, not {tested}"


def _begin(
    setup: Setup, run: RunWriter, engine: Engine, emit: Listener, scored_on: Split
) -> tuple[Splits, Plan, RunState]:
    """Split the tasks, say what the run will cost, and store what resuming it takes."""
    config, resumed, source = setup.config, run.is_under_way, setup.config.playbook.start_from
    offered = [] if resumed else read_tasks(engine.tasks)
    if engine.account:
        emit(Notice(engine.account))
    splits = resumed_splits(run, setup, engine.tasks) if resumed else new_splits(setup, offered, source)
    if resumed:
        start, first = (stored := run.checkpoint()).start, stored.policy
    else:
        _refuse_seen_test(source, [*chain(*splits.values())] if config.splits.folds else splits["test"])
        start = starting_policy(config)
        first = start.student if setup.builder is build_stub else first_policy(config, splits["train"], start)
    plan = _plan(setup, splits, start, first)
    if not resumed:
        for learner in learners_of(config) if plan.workload.splits else ():
            learner.check_tasks(plan.workload)
        plan.check_budget()
        check_protect(config, chain(*splits.values()))
        if config.playbook.files and config.env_type in _SEND_ONLY_THEIR_TASKS:
            refuse_unseen(start, tasks=chain(*splits.values()))
    text = f"{NOTICE}\n{plan}" if uses_mocks(setup) else str(plan)
    text = "\n".join(filter(None, [text, setup.grader_line, dollar_estimate(plan)]))
    emit(Planned(text, dict(plan.workload.sizes), plan.expected_calls))

    checkpoint = run.begin(config, chain(*splits.values()), start, first)
    if not resumed:
        run.remember_earlier(earlier_tasks(source, offered))
        run.update_manifest(earlier_runs=line_to(source))
        is_relied_on = scored_on == "val" or any(learner.needs_unseen_val for learner in learners_of(config))
        checkpoint.val_is_readable = not (is_relied_on or any(task.split == "val" for task in offered))
        run.save(checkpoint)
    run.remember_modules([config.env_type, *(config.env_config or {}).values()])
    if resumed:
        emit(Notice(f"Resuming {run.path}: {run.episodes.count.total:,} episodes are already paid for."))
    return splits, plan, RunState(run, checkpoint, emit)


@contextmanager
def _storing(result: Result, run: RunWriter, invocation: Invocation, runner: Runner) -> Iterator[None]:
    try:
        yield
    finally:
        result.episodes, result.usage = run.episodes.count, invocation.ledger.usage
        result.skipped_groups = runner.skipped_groups
        try:
            for role, client in invocation.clients.items():
                run.remember_refused(role, client.backend.refused_fields())
            run.write(RESULT, result)
        except RunFailed:
            if result.status not in ("failed", "interrupted"):  # else the first cause is the one to tell
                raise
        else:
            if result.run_dir:
                try_to_report(run.path)


def _refuse_seen_test(start: str | None, test: list[Task]) -> None:
    if seen := learned_from(start, test):
        raise ConfigError(
            f"playbook.start_from: its agent has learned from {counted(len(seen), 'task')} that this run "
            f"would test on, like {seen[0]!r}; test on new tasks, or use splits.test in place of folds"
        )


def _run_path(setup: Setup, resume: bool) -> Path:
    if setup.config.output_dir:
        return expand_home(setup.config.output_dir)
    return latest_run_of(setup) if resume else new_run_path(setup.config.env_type)


def _plan(setup: Setup, splits: Splits, start: Policy, first: Policy) -> Plan:
    config, needs = setup.config, setup.needs
    if setup.builder is build_stub:
        held_out = sum(size for size in (config.splits.val, config.splits.test) if isinstance(size, int))
        sizes = target_sizes(needs.tasks or _GUESSED_TASKS + 2 * held_out, config.splits)
        return Plan(Workload(config, needs, sizes, has_expert(config)), is_guess=needs.tasks is None)
    sizes = {split: len(tasks) for split, tasks in splits.items()}
    inputs = fmean(map(_input_tokens, splits["test"] or splits["train"]))
    workload = Workload(config, needs, sizes, has_expert(config), splits, first)
    return Plan(workload, count_tokens(start.system_prompt) + inputs)


def _input_tokens(task: Task) -> int:
    match task.input:
        case str(text):
            return count_tokens(text)
        case [{"role": _}, *_] as chat if all(isinstance(message, dict) for message in chat):
            return count_message_tokens(chat)
    return 0
