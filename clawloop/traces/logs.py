"""Reads log files into rated turns.

The files are read twice: first for where each turn stands and how it was rated, then for the text of the
turns that were chosen. So time and memory grow with the number of turns, and hardly with their length.
"""

import gc
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import Message, counted
from clawloop.core.stats import grouped
from clawloop.data.rows import fold_name
from clawloop.data.values import plain
from clawloop.traces.account import Account
from clawloop.traces.history import text_digest
from clawloop.traces.importers import BROKEN, entries_in, otlp, platforms
from clawloop.traces.importers.entries import NO_CONTENT, Entry, Exchange, once_each
from clawloop.traces.importers.files import records_in
from clawloop.traces.importers.requests import RequestReader
from clawloop.traces.index import Index, IndexedTurn, Place
from clawloop.traces.redaction import redactor
from clawloop.traces.replays import Replay, Replays, conversations_of, lacks_tools
from clawloop.traces.scales import Scale, opinion_of, reward_of, scale_of

UNRATED = "a turn with no rating"
TURNS_AT_FIRST = 100
"""The turns of one conversation that a sample takes before it takes the later ones of any."""

_HOW_TO_RECORD = {
    otlp.GENAI: "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY (in older "
    "instrumentations, true) where the application runs, or else export its log events with its spans",
    otlp.OPENINFERENCE: "unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and their kin",
    platforms.LANGFUSE: "export the input and output fields too, and do not mask them",
    otlp.VERCEL: "leave recordInputs and recordOutputs on",
    otlp.ADK: "unset ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS",
    platforms.AGENTS: "trace it with OpenInference or LangSmith: its span of a call holds only its id",
    platforms.LANGSMITH: "export the inputs and outputs too, and unset LANGSMITH_HIDE_INPUTS and _OUTPUTS",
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
    replay_without: Sequence[str] = ()


class Feedback(NamedTuple):
    reward: float
    comment: str = ""
    correction: Message | None = None


class RatedTurn(NamedTuple):
    conversation: str
    exchange: Exchange
    feedback: Feedback


@contextmanager
def _without_gc() -> Iterator[None]:
    """Pause the cycle collector, which would walk the growing index again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def read_logs(
    logs: Logs, max_turns: int | None, secrets: Sequence[str] = ()
) -> tuple[list[RatedTurn], Account]:
    """Return the rated turns, redacted. Of more than `max_turns`, a sample by conversation."""
    account = Account()
    turns = _indexed(logs, account)
    rated = _feedback_by_turn(turns, logs, account)
    chosen = _chosen(logs, turns, rated, max_turns, account)
    if not chosen:
        raise _nothing_found(logs, account, len(turns))
    rewards = Counter(feedback.reward for feedback in rated.values())
    for reward, count in rewards.items():
        account.opinions[opinion_of(reward)] += count
    account.turns = len(turns)
    account.comments = sum(1 for feedback in rated.values() if feedback.comment)
    account.corrections = sum(1 for feedback in rated.values() if feedback.correction)
    conversations = conversations_of(chosen)
    account.tasks, account.conversations = len(chosen), len(set(conversations.values()))
    account.distinct_prompts = len({replay.asked for replay in chosen.values()})
    account.without_tools = sum(lacks_tools(replay.exchange) for replay in chosen.values())

    redact, result = redactor(secrets), []
    clean = once_each(lambda value: redact(plain(value, str(logs.path))))
    for turn, ((messages, *rest), *_) in chosen.items():
        logged = plain([rest, rated[turn]], turn.where)
        cleaned, (others, feedback) = [*map(clean, messages)], redact(logged)
        account.redacted += cleaned != messages or [others, feedback] != logged
        result.append(RatedTurn(digest(conversations[turn]), Exchange(cleaned, *others), Feedback(*feedback)))
    return result, account


def _scan(logs: Logs, only: Collection[str] | None = None) -> Iterator[tuple[Place, Entry]]:
    """Yield each entry in the logs, or `only` those at some locations."""
    before, number, reward_key = "", 0, logs.reward_key
    for source, is_score in ((logs.path, False), (logs.scores_path, True)):
        for where, record in records_in(source, logs.encoding) if source else ():
            if only is None or where in only:
                before, number = where, number if where == before else 0  # a line may hold many records
                for entry in entries_in(record, reward_key, is_score=is_score):
                    yield (where, number := number + 1), entry


def _indexed(logs: Logs, account: Account) -> list[IndexedTurn]:
    index = Index(account)
    for place, entry in _scan(logs):
        index.add(place, entry)
    if broken := account.skipped[BROKEN]:
        log.warning("Left out %s: %s.", counted(broken, "broken line"), account.places_of(BROKEN))
    turns = index.turns()
    account.formats = [*dict.fromkeys(turn.format for turn in turns)]
    return turns


def _feedback_by_turn(turns: list[IndexedTurn], logs: Logs, account: Account) -> dict[IndexedTurn, Feedback]:
    """Return the feedback on each rated turn.

    The latest rating of a turn stands. A correction with no rating is a thumb down.
    """
    ratings = [rating for turn in turns for _, rating in turn.ratings if rating.value is not None]
    if not logs.reward_key:
        ratings = [rating for rating in ratings if not rating.by_model]
    names = Counter([rating.name for rating in ratings if rating.name])
    name = account.rating_name = _rating_name(names, logs.reward_key)
    wanted = {"", name, *(each for each in names if fold_name(each) == fold_name(name))}
    scale = logs.scale or scale_of({rating.value for rating in ratings if rating.name in wanted})
    reward_for, rated = lru_cache(None, typed=True)(partial(reward_of, scale=scale)), {}
    for turn in turns:
        reward, comment, correction = None, "", None
        for where, (its_name, value, its_comment, its_correction, by_model) in turn.ratings:
            if by_model and not logs.reward_key:
                account.skip("a rating that a model gave; env_config.reward_key can name it", where)
            elif value is None:
                comment = its_comment or comment if its_name in wanted else comment
                correction = its_correction or correction
            elif its_name not in wanted:
                account.skip("a rating under another name", where)
            elif (own := reward_for(value)) is None:
                account.skip(
                    f"a rating that is no thumb, nor a number from {scale[0]:g} to {scale[1]:g}", where
                )
            else:
                comment = its_comment or (comment if reward in (None, own) else "")
                reward, correction = own, its_correction or correction
        if reward is not None or correction:
            rated[turn] = Feedback(reward or 0.0, comment, correction)
        else:
            account.skip(UNRATED, turn.where)
    return rated


def _rating_name(names: Counter[str], reward_key: str | None) -> str:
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


def _chosen(
    logs: Logs,
    turns: list[IndexedTurn],
    rated: dict[IndexedTurn, Feedback],
    size: int | None,
    account: Account,
) -> dict[IndexedTurn, Replay]:
    """Return up to `size` turns that can be replayed. Those that cannot are counted, and leave `rated`."""
    notes = [logs.reward_key.partition(".")[0]] if logs.reward_key else []
    replays = Replays(partial(_scan, logs), turns, RequestReader([*logs.replay_without, *notes]))
    size, waiting, spare = size or len(rated), _in_sample_order(rated), 0
    chosen: dict[object, tuple[IndexedTurn, Replay]] = {}
    while len(chosen) < size and (batch := [*islice(waiting, size - len(chosen) + spare)]):
        spare = 2 * spare + size // 2  # each batch reads the files again
        for turn, replay in replays.read(batch):
            if isinstance(replay, str):
                account.skip(replay, turn.where)
                del rated[turn]
                continue
            key = (turn.span.trace, turn.span.id, replay.answered) if turn.span.id else turn
            if twin := chosen.get(key):
                account.skip("a call that was logged twice", turn.where)
                del rated[twin[0]]
            chosen[key] = turn, replay
            if len(chosen) == size:
                break
    return dict(chosen.values())


def _in_sample_order(rated: Collection[IndexedTurn]) -> Iterator[IndexedTurn]:
    """Yield the turns by conversation, in an order that does not depend on the files'."""
    groups = grouped((turn.group, turn) for turn in rated)
    names, start = sorted(groups, key=text_digest), 0
    while names:
        for name in names:
            yield from groups[name][start : start + TURNS_AT_FIRST]
        start += TURNS_AT_FIRST
        names = [name for name in names if len(groups[name]) > start]


def _nothing_found(logs: Logs, account: Account, turns: int) -> ConfigError:
    remedies = [_HOW_TO_RECORD[format] for format in account.formats if format in _HOW_TO_RECORD]
    if not turns:
        problem = "holds no conversation"
        remedy = f"give an export of OpenTelemetry, Phoenix, Langfuse or LangSmith, or rows like {_EXAMPLE}"
    elif account.skipped[UNRATED] == turns:
        named = f" named {logs.reward_key!r}" if logs.reward_key else ""
        problem = f"none of its {counted(turns, 'turn')} has a rating{named}"
        remedy = "name its field in env_config.reward_key, or a file of ratings in env_config.scores_path"
    elif account.skipped[NO_CONTENT] and remedies:
        problem, remedy = "its model calls have no message content", f"to record it, {remedies[0]}"
    else:
        problem, remedy = "none of its rated turns can be replayed", "see why below"
    skipped = "".join(f"\n  Skipped: {text}" for text in account.skips())
    return ConfigError(f"{logs.path}: {problem}; {remedy}{skipped}")
