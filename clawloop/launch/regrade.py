"""Grading a resumed run's stored replies again, so that no old grade is paired with a new one."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from clawloop.core.digest import digest
from clawloop.core.episode import Episode
from clawloop.core.errors import ConfigError, EpisodeError, describe
from clawloop.core.events import Listener, Notice
from clawloop.core.imports import import_function, source_of
from clawloop.core.messages import counted, text_of
from clawloop.core.task import Outcome, Task
from clawloop.envs.command.config import ProgramConfig
from clawloop.envs.command.tasks import as_graded
from clawloop.envs.dataset.chats import EXPECTS_CALL
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.grading.base import CORRECT, Grader, accepted, expectation, fold
from clawloop.grading.config import GRADERS, GRADERS_VERSION, GraderConfig
from clawloop.grading.metrics import READ_BY_JUDGE, TEACHER_ANSWER
from clawloop.launch.program import Program
from clawloop.launch.validation import Setup
from clawloop.runs.journal import read_as
from clawloop.runs.layout import EPISODES
from clawloop.runs.writer import RunWriter

Regrader = Callable[[Grader, Task, Episode], Awaitable[Outcome | None]]


async def regrade(run: RunWriter, setup: Setup, tasks: Iterable[Task], emit: Listener) -> None:
    """Grade the stored replies again if the grader has changed. Calls no model, so a judge's grades stay."""
    settings, changed, source = setup.env_config, {}, None
    is_old = run.manifest.graders_version < GRADERS_VERSION
    if isinstance(settings, DatasetConfig) and settings.is_custom:
        # The first release stored the part before the plus sign.
        source = f"{_source_hash(settings.grader)}+{Program(setup, run.path).digest}"
        if run.has_rewards and not settings.roles and not source.startswith(run.manifest.grader_source or ""):
            emit(Notice(f"The code of {settings.grader} has changed, so it grades the stored replies again."))
            changed = await _changed_outcomes(run, settings, tasks, _grade_by_function)
    elif isinstance(settings, DatasetConfig):
        changed = await _changed_outcomes(run, settings, tasks, _grade_reply)
    elif isinstance(settings, ProgramConfig) and settings.grader in GRADERS and is_old:
        changed = await _changed_outcomes(run, settings, tasks, _grade_program)
    if changed:
        run.update_manifest(regraded_after_step=run.checkpoint().steps)
        run.replace_outcomes(changed)
        emit(Notice(f"Regraded the stored replies: {counted(len(changed), 'reward')} changed."))
    run.update_manifest(graders_version=GRADERS_VERSION, grader_source=source)


def _source_hash(reference: str) -> str:
    """Hash the grader's source, without the address in an object's repr, which differs in each process."""
    return digest(re.sub(r" at 0x\w+", "", repr(source_of(import_function(reference)))))


async def _changed_outcomes(
    run: RunWriter, settings: GraderConfig, tasks: Iterable[Task], grade: Regrader
) -> dict[int, Outcome]:
    """Return the outcomes that differ now, by each episode's offset."""
    if settings.roles or not run.has_rewards:
        return {}
    grader, by_id, changed = settings.make_grader({}), {task.id: task for task in tasks}, {}
    for offset, episode in read_as(run.path / EPISODES, Episode.model_validate):
        is_graded = episode.reward is not None and not episode.metrics.keys() & {
            TEACHER_ANSWER,
            READ_BY_JUDGE,
        }
        task = by_id.get(episode.task_id)
        if is_graded and episode.messages and task and EXPECTS_CALL not in task.metadata:
            with suppress(EpisodeError):  # a pattern that timed out
                if (outcome := await grade(grader, task, episode)) and outcome.reward != episode.reward:
                    changed[offset] = outcome
    return changed


async def _grade_reply(grader: Grader, task: Task, episode: Episode) -> Outcome:
    return await grader.grade(task, _last_reply(episode), episode.finish_reason == "length")


async def _grade_by_function(grader: Grader, task: Task, episode: Episode) -> Outcome:
    try:
        return await _grade_reply(grader, task, episode)
    except Exception as error:
        raise ConfigError(
            f"env_config.grader: it fails on a stored reply to task {task.id} ({describe(error)}); fix it"
        ) from error


async def _grade_program(grader: Grader, task: Task, episode: Episode) -> Outcome | None:
    """Grade the model's last reply in place of the program's output, which is not stored.

    Its workspace is gone too. The feedback on its files and its check follows the grader's, if they failed.
    """
    asked = as_graded(task)
    passed = episode.feedback.startswith(CORRECT)
    _, graded, other_failures = episode.feedback.partition(CORRECT if passed else expectation(asked.answer))
    if not task.answer["grades_reply"] or not graded or other_failures:
        return None
    if episode.feedback.startswith("The agent was stopped"):
        return None
    if passed and not any(fold(answer) in fold(_last_reply(episode)) for answer in accepted(asked.answer)):
        return None  # the program printed something else
    return await _grade_reply(grader, asked, episode)


def _last_reply(episode: Episode) -> str:
    return text_of(episode.messages[-1])
