"""Scoring an agent without training it, and without writing to any run directory."""

from itertools import product
from os import PathLike
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from clawloop.agent.embedding import calls_ahead, embed_ahead
from clawloop.config.constraints import Limit, limits_of
from clawloop.config.draft import Overrides
from clawloop.core.concurrency import run_blocking
from clawloop.core.errors import ConfigError
from clawloop.core.events import Listener, Notice, PhaseStarted, print_event
from clawloop.core.files import expand_home
from clawloop.core.messages import counted
from clawloop.core.task import SPLITS, Task
from clawloop.grading.config import GRADERS_VERSION
from clawloop.launch.invocation import Invocation, recording_stops
from clawloop.launch.loaded import LoadedAgent, Selection, Source, task_key
from clawloop.launch.program import watching_program
from clawloop.launch.settling import uses_mocks
from clawloop.launch.validation import Setup
from clawloop.llm.default_budget import default_budget_notice
from clawloop.llm.ledger import Ledger
from clawloop.llm.local.torchrun import join_process_group
from clawloop.measure.comparison import reward_range, with_errors_as
from clawloop.measure.constraints import failure_of, score_limit
from clawloop.measure.scores import Measurement, measure
from clawloop.rollout.engine import Engine
from clawloop.runs.episodes import episode_key
from clawloop.runs.evaluation import EvaluationManifest, check_output, open_evaluation, saving
from clawloop.runs.result import Evaluation

ON_NEW_TASKS = "add --split all, and for tasks that were not learned from, env_config.path=NEW_FILE too"


def evaluate(
    source: Source,
    overrides: Overrides = (),
    *,
    split: Selection = "test",
    output: str | PathLike[str] | None = None,
    min_reward: float | None = None,
    on_event: Listener = print_event,
) -> Evaluation:
    """Score the agent that a config starts from, or that a run learned. Works inside an event loop too.

    `output` is a folder that keeps the episodes, so that none is paid for twice. Bad config or input raises
    a `ValueError`. A failure, a reward below `min_reward` or a broken constraint has the status `failed`.
    """
    check_split(split)
    evaluation, agent = Evaluation(split=split), LoadedAgent.load(source, overrides)
    folder = None if output is None else expand_home(output)
    run_blocking(evaluate_into(evaluation, agent, split, on_event, output=folder, min_reward=min_reward))
    return evaluation


async def evaluate_into(
    evaluation: Evaluation,
    agent: LoadedAgent,
    selection: Selection | set[str],
    emit: Listener,
    *,
    output: Path | None = None,
    min_reward: float | None = None,
    ledger: Ledger | None = None,
) -> None:
    """Score it on a split, or on the tasks with these keys. The caller holds the result if interrupted."""
    setup = agent.setup
    if output:
        check_output(output)
    evaluation.dry_run, evaluation.grader = uses_mocks(setup), setup.grader
    is_compared = not isinstance(selection, str)  # `compare` has its own checks
    limits = [] if is_compared else limits_of(setup.config.constraints)
    measured = baseline = None
    with recording_stops(evaluation):
        async with Invocation(setup.config, emit) as invocation:
            invocation.ledger = ledger or invocation.ledger
            program = await invocation.enter_async_context(watching_program(setup, output))
            tasks = agent.all_tasks((engine := await open_engine(agent, invocation)).tasks)
            if isinstance(selection, str):
                tasks = agent.select(tasks, selection)
            else:
                tasks = [task for task in tasks if task_key(task) in selection]
            if selection == "test" and (seen := set(agent.trained_on(tasks))):
                emit(Notice(f"Left out {counted(len(seen), 'task')} that the agent has learned from."))
                tasks = [task for task in tasks if task.id not in seen]
            if not tasks:
                why = f", since {agent.why_no_test}" if agent.why_no_test else ""
                raise ConfigError(f"--split: there are no {evaluation.split} tasks{why}; {ON_NEW_TASKS}")
            baseline = _baseline_for(limits, agent, tasks)
            folder = output or Path(invocation.enter_context(TemporaryDirectory()))
            measured = await _score(evaluation, agent, tasks, invocation, engine, folder, program.digest)
    if limits and evaluation.status != "failed" and not evaluation.dry_run:
        _check_limits(evaluation, limits, measured, baseline)
    if min_reward is not None and evaluation.status != "failed":
        _check_min_reward(evaluation, measured, min_reward)


async def open_engine(agent: LoadedAgent, invocation: Invocation) -> Engine:
    join_process_group()
    await invocation.open_clients(agent.clients)
    if agent.run:
        invocation.reuse_embeddings(agent.run)
    folder = agent.run.path if agent.run else Path(invocation.enter_context(TemporaryDirectory()))
    return await invocation.open_engine(agent.setup, folder)


def check_split(split: object) -> None:
    if split not in (*SPLITS, "all"):
        raise ConfigError(f"split: must be test, val, train or all, not {split!r}")


def calls_within_budget(setup: Setup, episodes: int, other_calls: int = 0) -> int:
    calls = round(episodes * setup.needs.calls_per_episode) + other_calls
    if calls > (setup.config.budget.max_calls or calls):
        raise ConfigError(f"budget.max_calls: too few for these tasks; the least that would do is {calls}")
    return calls


async def _score(
    evaluation: Evaluation,
    agent: LoadedAgent,
    tasks: list[Task],
    invocation: Invocation,
    engine: Engine,
    folder: Path,
    program: str | None,
) -> Measurement | None:
    setup, policy, trials = agent.setup, agent.policy, agent.setup.needs.trials
    manifest = EvaluationManifest(
        conditions=agent.conditions(tasks, program),
        trained_on=agent.trained_on(tasks),
        graders_version=GRADERS_VERSION,
    )
    with open_evaluation(folder, manifest.conditions) as log:
        pairs = product(tasks, range(trials))
        unplayed = [task for task, n in pairs if episode_key(policy.version, task.id, n, 0) not in log]
        evaluation.reused, embedder = len(tasks) * trials - len(unplayed), invocation.clients.get("embedder")
        calls = calls_within_budget(setup, len(unplayed), calls_ahead(embedder, policy, unplayed))
        plan = f"Plan: {counted(len(tasks), 'task')} ({evaluation.split}). "
        plan += f"Expect about {counted(calls, 'model call')}."
        saved = f" {folder} has {counted(evaluation.reused, 'episode')} already." if evaluation.reused else ""
        invocation.expect(calls)
        limit = default_budget_notice(setup.config, calls)
        invocation.emit(Notice("\n".join(filter(None, [plan + saved, setup.grader_line, limit]))))
        invocation.emit(PhaseStarted("Evaluating", len(unplayed)))
        with saving(evaluation, folder, manifest, setup.config, tasks), recording_stops(evaluation):
            # A check hopes for full marks on every task, so only equal failures are worth a warning.
            runner = invocation.runner(engine, log, warns_up_to=0, if_no_call=setup.needs.if_no_call)
            try:
                await embed_ahead(embedder, policy, unplayed)
                measured = await measure(runner, policy, tasks, trials)
            finally:
                evaluation.errors, evaluation.usage = log.count.errors, invocation.ledger.usage
            for name, value in measured.score:
                setattr(evaluation, name, value)
            return measured
    return None


def _baseline_for(limits: list[Limit], agent: LoadedAgent, tasks: list[Task]) -> Measurement | None:
    """Return the run's baseline on these tasks. Raises `ConfigError` if a relative limit has none."""
    baseline = agent.stored_baseline(tasks) if limits else None
    problem = (
        "constraints.{0.metric}.{0.side}: there is no baseline on these tasks for {0.bound!r} to stand for; "
        "give a number, such as the baseline's in a run's summary, or set constraints.{0.metric}=null"
    )
    if baseline is None and (relative := [each for each in limits if each.is_relative]):
        raise ConfigError(*map(problem.format, relative))
    return baseline


def _check_limits(
    evaluation: Evaluation, limits: list[Limit], measured: Measurement | None, baseline: Measurement | None
) -> None:
    failure: str | None = f"no metric to check: {evaluation.message}"
    if measured:
        evaluation.constraints = [score_limit(limit, measured, baseline) for limit in limits]
        failure = failure_of(evaluation.constraints)
    if failure:
        evaluation.status, evaluation.message = "failed", failure


def _check_min_reward(evaluation: Evaluation, measured: Measurement | None, min_reward: float) -> None:
    """Fail unless the reward would be enough even if every error were a failure."""
    if measured is None or evaluation.reward is None:
        evaluation.status, evaluation.message = "failed", f"no reward to check: {evaluation.message}"
        return
    at_worst = fmean(with_errors_as(measured, reward_range(measured)[0]).rewards.values())
    if at_worst >= min_reward:
        return
    evaluation.status = "failed"
    evaluation.message = f"the reward, {evaluation.reward:.4g}, is below the {min_reward:g} that was asked"
    if evaluation.reward >= min_reward:
        evaluation.message = (
            f"{counted(evaluation.errors, 'episode')} errored, so the reward could be as low as "
            f"{at_worst:.4g}, below the {min_reward:g} that was asked; fix the errors, and run it again"
        )
