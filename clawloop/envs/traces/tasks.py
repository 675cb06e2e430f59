"""From rated turns to tasks. The input is what the model was sent, and the metadata what came of it."""

from clawloop.core.digest import digest
from clawloop.core.messages import Message, render, text_of
from clawloop.core.stats import grouped
from clawloop.core.task import LOGGED_REPLY, Task
from clawloop.data.sources import numbered
from clawloop.traces.logs import RatedTurn
from clawloop.traces.scales import opinion_of


def tasks_of(turns: list[RatedTurn]) -> list[Task]:
    """Ids depend on content alone."""
    repeats = grouped((digest(turn.exchange, turn.feedback), _task(turn)) for turn in turns)
    return [task for name, tasks in repeats.items() for task in numbered(name, tasks)]


def as_text(reply: Message | None) -> str:
    return render(reply).partition(": ")[2] if reply else ""


def _task(turn: RatedTurn) -> Task:
    exchange, feedback = turn.exchange, turn.feedback
    opinion = opinion_of(feedback.reward)
    right = feedback.correction or (exchange.reply if opinion == "liked" else None)
    metadata = {
        "tools": exchange.tools,
        "response_format": exchange.response_format,
        LOGGED_REPLY: exchange.reply,
        "rating": feedback.reward,
        "comment": feedback.comment,
        "correction": as_text(feedback.correction),
    }
    # A call stays a message: as text, it would be shown as a worked example and imitated as text.
    answer = text_of(right) if right and not right.get("tool_calls") else right
    return Task("", exchange.messages, answer, metadata, group=turn.conversation, category=opinion)
