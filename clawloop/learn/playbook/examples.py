"""Choosing which of the agent's own successes to offer as a worked example."""

from collections.abc import Sequence

from clawloop.core.episode import Episode
from clawloop.core.messages import SYSTEM_ROLES, Message, count_message_tokens, text_of
from clawloop.learn.playbook.edits import Edit, gist


def offers_from(successes: Sequence[Episode]) -> list[Edit]:
    """The clean ones, shortest first, since every later call pays for an example."""
    offers = [
        Edit(op="add", task_id=episode.task_id, messages=turns)
        for episode in successes
        if (episode.reward or 0) > 0 and episode.finish_reason == "stop"
        if (turns := [message for message in episode.messages if message.get("role") not in SYSTEM_ROLES])
        if turns[0].get("role") == "user" and turns[-1].get("content")
        if not any(isinstance(message.get("content"), list) for message in turns)
    ]
    return sorted(offers, key=lambda offer: count_message_tokens(offer.messages or []))


def nearest_to(failures: Sequence[Episode], offers: Sequence[Edit]) -> Edit:
    """The offer whose question shares the most words with those that were failed."""
    failed = [_question_words(episode.messages) for episode in failures]

    def likeness(offer: Edit) -> float:
        words = _question_words(offer.messages or [])
        return sum(len(words & other) / (len(words | other) or 1) for other in failed)

    return max(offers, key=likeness)


def _question_words(messages: Sequence[Message]) -> set[str]:
    return set(gist(next((text_of(message) for message in messages if message.get("role") == "user"), "")))
