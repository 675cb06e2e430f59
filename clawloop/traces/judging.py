"""The judge of recorded conversations, and of new replies to their requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from clawloop.core.messages import SYSTEM_ROLES, Message, render, shorten
from clawloop.core.task import Outcome
from clawloop.grading.judge import judge
from clawloop.llm.client import LLMClient
from clawloop.traces.history import as_said

RECENT_MESSAGES = 8
MESSAGE_CHARS = 6_000

_REPLAY = """Grade only the assistant's last reply, by how well it would serve this user. If it calls tools, \
grade the choice of call: none was run. The reference is no answer, but an account of an earlier reply to \
the same request and of how that was received. Use it to learn what this user wants. A reply that repeats a \
fault named there is low, and one that mends it or keeps what was liked is high."""


_BLIND = """Grade only the assistant's last reply, by how well it would serve this user. If it calls tools, \
grade the choice of call. Score above 0.5 if the user would rate it up, and below 0.5 if down."""
_HINDSIGHT = """Grade only the assistant's last reply, by what happened after it: the messages that follow \
it are the user's reaction, or the results of its tool calls. Thanks, or work that goes on from it, is high. \
A correction, a complaint, the same request again, or a call that failed by its own fault is low. If what \
follows says nothing about the reply, give null as the score."""


@dataclass(frozen=True)
class ReplyJudge:
    """Scores replies to recorded requests, for `serve` and the `traces` environment alike."""

    client: LLMClient
    rubric: str | None

    async def score_replay(self, request: Sequence[Message], reply: Message, reference: str) -> Outcome:
        """Score a new reply, given the `reception` of the recorded one."""
        return await self._score(_REPLAY, [*_excerpt(request), reply], reference)

    async def score_blind(self, request: Sequence[Message], reply: Message) -> Outcome:
        """Score a recorded reply without being told how it was received."""
        return await self._score(_BLIND, [*_excerpt(request), reply])

    async def score_in_hindsight(
        self, request: Sequence[Message], reply: Message, following: Sequence[Message]
    ) -> Outcome:
        """Score a recorded reply by the messages that followed it."""
        later = map(brief, [reply, *following[-RECENT_MESSAGES:]])
        return await self._score(_HINDSIGHT, [*_excerpt(request), *later])

    async def _score(
        self, instructions: str, conversation: Sequence[Message], reference: str | None = None
    ) -> Outcome:
        wishes = f"\n\nWhat the operator wants of a reply: {self.rubric}" if self.rubric else ""
        return await judge(self.client, instructions + wishes, conversation, reference)


def reception(
    reply: Message, reward: float, comment: str, *, following: str = "", correction: str = ""
) -> str:
    """Return an account of a recorded reply and how it was received, for the judge of a replay."""
    lines = {
        "The earlier reply": render(reply),
        "Its rating, from 0 to 1": f"{reward:g}",
        "What was said of it": comment,
        "What followed": following,
        "The right reply, as the user corrected it": correction,
    }
    return "\n".join(f"{label}: {shorten(text, MESSAGE_CHARS)}" for label, text in lines.items() if text)


def _excerpt(messages: Sequence[Message]) -> list[Message]:
    """Return the agent's instructions, the user's first and latest requests, and the last few messages."""
    said = as_said(messages)
    asks = [n for n, message in enumerate(said) if message["role"] == "user"]
    recent = range(len(said))[-RECENT_MESSAGES:]
    kept = {*recent, *asks[:1], *asks[-1:], *([0] if said and said[0]["role"] in SYSTEM_ROLES else [])}
    return [brief(said[n]) for n in sorted(kept)]


def brief(message: Message) -> Message:
    role, _, text = render(message).partition(": ")
    return {"role": role, "content": shorten(text, MESSAGE_CHARS)}
