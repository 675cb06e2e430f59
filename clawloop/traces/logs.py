"""Reads log files into rated turns.

The files are read twice: first for what each turn is and how it was rated, then for the text of the turns
that were chosen. So memory grows with the number of turns, and not with their length.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import Message, counted
from clawloop.core.stats import grouped
from clawloop.data.rows import fold_name
from clawloop.data.values import plain
from clawloop.traces import importers
from clawloop.traces.importers.entries import NO_CONTENT, Call, Exchange, Rating
from clawloop.traces.index import Account, Index, IndexedTurn, fingerprints_of
from clawloop.traces.redaction import redact
from clawloop.traces.scales import Scale, opinion_of, reward_of, scale_of

BROKEN = "a line that is not valid JSON"

_HOW_TO_RECORD = {
    importers.GENAI: "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY (in older "
    "instrumentations, true) where the application runs, or else export its log events with its spans",
    importers.OPENINFERENCE: "unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and their kin",
    importers.LANGFUSE: "export the input and output fields too, and do not mask them",
    importers.LANGSMITH: "export the inputs and outputs too, and unset LANGSMITH_HIDE_INPUTS and _OUTPUTS",
}
_EXAMPLE = (
    '{"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}], "rating": 1}'
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Logs:
    path: Path
    scores_path: Path | None = None
    reward_key: str | None = None
    scale: Scale | None = None
    encoding: str | None = None


class Feedback(NamedTuple):
    reward: float
    comment: str = ""
    correction: Message | None = None


class RatedTurn(NamedTuple):
    conversation: str
    exchange: Exchange
    feedback: Feedback


def read_logs(
    logs: Logs, max_turns: int | None, secrets: Sequence[str] = ()
) -> tuple[list[RatedTurn], Account]:
    """Return the rated turns, redacted. Of more than `max_turns`, a sample by conversation."""
    account = Account()
    turns = _indexed(logs, account)
    rated = _feedback_by_turn(turns, logs, account)
    account.turns, account.conversations = len(turns), len({turn.conversation for turn in turns})
    account.opinions = Counter(opinion_of(feedback.reward) for feedback in rated.values())
    account.comments = sum(bool(feedback.comment) for feedback in rated.values())
    account.corrections = sum(bool(feedback.correction) for feedback in rated.values())
    account.distinct_prompts = len({turn.asked for turn in rated})
    if not rated:
        raise _nothing_found(logs, account)

    chosen = []
    for turn, exchange in _with_text(logs, _sample(rated, max_turns)):
        logged = plain([exchange, rated[turn]], turn.where)
        clean = redact(logged, secrets)
        account.redacted += clean != logged
        chosen.append(RatedTurn(digest(turn.conversation), Exchange(*clean[0]), Feedback(*clean[1])))
    account.tasks = len(chosen)
    return chosen, account


def _indexed(logs: Logs, account: Account) -> list[IndexedTurn]:
    index = Index(account)
    for source, read in ((logs.path, importers.entries_in), (logs.scores_path, importers.scores_in)):
        records = (
            importers.records_in(source, logs.encoding, lambda at: account.skip(BROKEN, at)) if source else ()
        )
        for where, record in records:
            for found in read(record, logs.reward_key):
                index.add(where, found)
    if broken := account.skipped[BROKEN]:
        log.warning("Left out %s: %s.", counted(broken, "broken line"), account.places_of(BROKEN))
    return index.turns()


def _feedback_by_turn(turns: list[IndexedTurn], logs: Logs, account: Account) -> dict[IndexedTurn, Feedback]:
    """Return the feedback on each rated turn.

    The latest rating of a turn stands. A correction with no rating is a thumb down.
    """
    name = account.rating_name = _rating_name(turns, logs.reward_key)
    for turn in turns:
        turn.ratings = [*_those_named(name, turn, logs.reward_key, account)]
    scale = logs.scale or scale_of([rating.value for turn in turns for _, rating in turn.ratings])
    rated = {}
    for turn in turns:
        reward, comment, correction = None, "", None
        for where, rating in turn.ratings:
            if rating.value is not None and (own := reward_of(rating.value, scale)) is None:
                account.skip(
                    f"a rating that is no thumb, nor a number from {scale[0]:g} to {scale[1]:g}", where
                )
                continue
            if rating.value is not None:
                reward, comment = own, comment if reward in (None, own) else ""
            comment, correction = rating.comment or comment, rating.correction or correction
        if reward is not None or correction:
            rated[turn] = Feedback(reward or 0.0, comment, correction)
        else:
            account.skip("a turn with no rating", turn.where)
    return rated


def _those_named(
    name: str, turn: IndexedTurn, reward_key: str | None, account: Account
) -> Iterator[tuple[str, Rating]]:
    for where, rating in turn.ratings:
        if rating.by_model and not reward_key:
            account.skip("a rating that a model gave; env_config.reward_key can name it", where)
        elif not rating.name or fold_name(rating.name) == fold_name(name):
            yield where, rating
        elif rating.value is None:
            yield where, rating._replace(comment="")
        else:
            account.skip("a rating under another name", where)


def _rating_name(turns: list[IndexedTurn], reward_key: str | None) -> str:
    ratings = [
        rating for turn in turns for _, rating in turn.ratings if rating.name and rating.value is not None
    ]
    names = Counter(rating.name for rating in ratings if reward_key or not rating.by_model)
    if reward_key and names and fold_name(reward_key) not in map(fold_name, names):
        raise ConfigError(
            f"env_config.reward_key: no rating is named {reward_key!r}; {did_you_mean(reward_key, names)}"
        )
    if not reward_key and len(set(map(fold_name, names))) > 1:
        listed = ", ".join(f"{name!r} ({count:,})" for name, count in names.most_common(10))
        raise ConfigError(
            f"env_config.reward_key: the logs have several ratings: {listed}; name the one to learn from"
        )
    return reward_key or next(iter(names), "")


def _sample(rated: dict[IndexedTurn, Feedback], size: int | None) -> list[IndexedTurn]:
    """Return up to `size` turns, sampled by conversation. The order of the files does not matter."""
    conversations = grouped((digest(turn.conversation), turn) for turn in rated)
    return [turn for name in sorted(conversations) for turn in conversations[name]][:size]


def _with_text(logs: Logs, turns: list[IndexedTurn]) -> Iterator[tuple[IndexedTurn, Exchange]]:
    places = {turn.where for turn in turns}
    wanted = grouped(((turn.where, turn.span.id, turn.answered), turn) for turn in turns)
    for source in filter(None, (logs.path, logs.scores_path)):
        for where, record in importers.records_in(source, logs.encoding, lambda where: None):
            for _, call in importers.entries_in(record, logs.reward_key) if where in places else ():
                if isinstance(call, Call) and (
                    found := wanted.get((where, call.span.id, fingerprints_of(call.exchange)[1]))
                ):
                    yield found.pop(0), call.exchange
        if not any(wanted.values()):
            return
    raise ConfigError(f"{logs.path}: it changed while it was read, or is a pipe; name a copy of it")


def _nothing_found(logs: Logs, account: Account) -> ConfigError:
    if account.turns:
        named = f" named {logs.reward_key!r}" if logs.reward_key else ""
        problem = f"none of its {counted(account.turns, 'turn')} has a rating{named}"
        remedy = "name its field in env_config.reward_key, or a file of ratings in env_config.scores_path"
    elif account.skipped[NO_CONTENT] and (
        remedies := [_HOW_TO_RECORD[f] for f in account.formats if f in _HOW_TO_RECORD]
    ):
        problem, remedy = "its model calls have no message content", f"to record it, {remedies[0]}"
    else:
        problem = "holds no conversation"
        remedy = f"give an export of OpenTelemetry, Phoenix, Langfuse or LangSmith, or rows like {_EXAMPLE}"
    skipped = "".join(f"\n  Skipped: {text}" for text in account.skips())
    return ConfigError(f"{logs.path}: {problem}; {remedy}{skipped}")
