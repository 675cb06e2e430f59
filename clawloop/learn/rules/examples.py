"""Choosing which train tasks to offer as worked examples."""

from collections.abc import Iterable

from clawloop.agent.examples import example_from, example_of
from clawloop.core.episode import Episode
from clawloop.core.messages import count_message_tokens
from clawloop.core.task import Task
from clawloop.learn.rules.edits import Edit


def from_successes(successes: Iterable[Episode]) -> list[Edit]:
    """Return the clean ones as examples, shortest first, since every later call pays for an example."""
    offers = [
        Edit(op="add", task_id=episode.task_id, messages=turns)
        for episode in successes
        if (episode.reward or 0) > 0 and (turns := example_from(episode))
    ]
    return sorted(offers, key=lambda offer: count_message_tokens(offer.messages or []))


def from_answers(failed: Iterable[Task]) -> list[Edit]:
    """Known answers, which teach even where the agent has never succeeded."""
    return [Edit(op="add", task_id=task.id, messages=turns) for task in failed if (turns := example_of(task))]
