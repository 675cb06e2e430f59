"""Nearest examples in a run with a teacher, where a task with no known answer is shown by a success."""

from dataclasses import replace

from clawloop.agent.examples import example_from, example_of
from clawloop.core.events import Notice, PhaseStarted
from clawloop.data.splits import clusters_of
from clawloop.learn.examples.learner import nearest_examples
from clawloop.learn.experience import Experience
from clawloop.learn.state import RunState
from clawloop.learn.teacher.successes import successes
from clawloop.rollout.engine import Job


async def find_nearest_examples(experience: Experience, state: RunState, k: int) -> None:
    """Put them in force. Once stored they stay, since every later episode is keyed on them."""
    if not (k and experience.teacher) or state.policy.nearest:
        return
    baseline, played = state.checkpoint.start.student, {}
    if unknown := [task for task in experience.train if not example_of(task)]:
        state.emit(PhaseStarted("Finding worked examples"))
        experience.budget.reserve_for(baseline)
        played = await successes(experience, [Job(task, baseline) for task in unknown])
    turns = {id: example for id, episode in played.items() if (example := example_from(episode))}
    if nearest := nearest_examples(clusters_of(experience.train), k, turns, baseline.nearest):
        state.adopt(replace(state.policy, nearest=nearest))
        state.save()
    else:
        state.emit(Notice("No nearest examples: no train task has a known answer, or a success in text."))
