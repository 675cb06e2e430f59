"""Turns rated turns into samples for a step: episodes to study, and held-back turns to test on."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

from clawloop.agent.stages import prompt_of
from clawloop.config.llm import Role
from clawloop.core.messages import Message, Tool
from clawloop.core.task import FULL_REWARD, Outcome, Split
from clawloop.traces.history import as_said, dialogue, fingerprints
from clawloop.traces.store import HELD_BACK, NEWEST_HELD_BACK, Database, read_pieces, role_in

MAX_FAILURES, MAX_SUCCESSES = 48, 16
"""The most failures and successes that one step studies. Further failures wait for the next."""
JUDGED_PER_CONVERSATION = 4
MAX_JUDGED = 256
MAX_LOGGED = 256
MAX_UNRATED = 64

_UNDRAWN = "FROM turns WHERE reward IS NOT NULL AND sample IS NULL"
_UNJUDGED = f"""FROM turns WHERE next IS NOT NULL AND judged = 0
    AND conversation NOT IN (SELECT conversation {_UNDRAWN} AND rated_by = 'feedback')"""


@dataclass(frozen=True)
class StoredTurn:
    id: str
    version: int
    messages: list[Message]
    tools: list[Tool] | None
    options: dict[str, Any]
    reply: Message
    finish_reason: str | None
    next: list[Message]
    reward: float | None
    feedback: str
    model: object = None
    """The model that the request asked for."""


@dataclass(frozen=True)
class LiveSample:
    number: int
    split: Split
    reward: float
    """The mean reward of the sample's rated turns."""
    worst: StoredTurn
    """The turn that is replayed."""
    last: StoredTurn
    remarks: list[tuple[Message, float, str]]
    """Each rated reply, its reward, and what was said of it."""
    role: Role = "task"


class Counts(NamedTuple):
    waiting: int
    unjudged: int


def count(db: Database) -> Counts:
    waiting = f"SELECT conversation {_UNDRAWN} UNION SELECT conversation FROM samples WHERE step IS NULL"
    unjudged = f"SELECT conversation {_UNJUDGED} EXCEPT SELECT * FROM ({waiting})"
    return Counts(
        *(db.execute(f"SELECT count(*) FROM ({rows})").fetchone()[0] for rows in (waiting, unjudged))
    )


def count_held_back(db: Database) -> int:
    return len(db.execute(NEWEST_HELD_BACK).fetchall())


def turns_to_judge(db: Database) -> list[str]:
    """Return a few turns of each conversation, so that a long tool loop does not cost its length squared."""
    rows = db.execute(f"SELECT n, id, conversation, next {_UNJUDGED} ORDER BY conversation DESC").fetchall()
    chosen: list[str] = []

    def priority(row: sqlite3.Row) -> tuple[bool, int]:
        return read_pieces(db, row["conversation"], row["next"].split()[-1])[0]["role"] == "user", row["n"]

    for _, group in groupby(rows, itemgetter("conversation")):
        if len(chosen) >= MAX_JUDGED:
            break
        turns = sorted(group, key=priority, reverse=True)
        chosen += [turn["id"] for turn in turns[:JUDGED_PER_CONVERSATION]]
        skipped = [[turn["n"]] for turn in turns[JUDGED_PER_CONVERSATION:]]
        db.executemany("UPDATE turns SET judged = 1 WHERE n = ?", skipped)
    return chosen


def read_turn(db: Database, completion_id: str) -> StoredTurn | None:
    row = db.execute("SELECT * FROM turns WHERE id = ?", [completion_id]).fetchone()
    return _turn(db, row) if row else None


def give_verdict(db: Database, completion_id: str, verdict: Outcome | None) -> None:
    rating = [verdict.reward, verdict.feedback, "judge"] if verdict else [None, None, None]
    db.execute(
        "UPDATE turns SET reward = ?, feedback = ?, rated_by = ?, judged = 1 WHERE id = ? AND reward IS NULL",
        [*rating, completion_id],
    )


def draw(db: Database) -> list[float]:
    """Make a sample of each conversation's newly rated turns. Return the rewards of all waiting samples."""
    columns = "n, conversation, asked, reward, rated_by, version < 0 AS is_bare"
    rows = db.execute(f"SELECT {columns} {_UNDRAWN} ORDER BY conversation, n")
    episodes = [_counted(list(turns)) for _, turns in groupby(rows.fetchall(), itemgetter("conversation"))]
    assigner = _SplitAssigner(db)
    # In order of reward, so that each split gets its share of failures.
    for turns in sorted(episodes, key=_mean_reward):
        worst = min(reversed(turns), key=itemgetter("reward"))
        # What is learned reaches only the task's model, so another's turns are neither studied nor tested on.
        conversation = worst["conversation"]
        split = assigner.split_for(worst) if role_in(db, conversation) == "task" else None
        # The holdout's turns are never studied: the bare agent's failures are mostly fixed already.
        number = db.execute(
            """INSERT INTO samples (conversation, worst_turn, asked, reward, split, studied)
                VALUES (?, ?, ?, ?, ?, ?)""",
            [conversation, worst["n"], worst["asked"], _mean_reward(turns), split, worst["is_bare"]],
        ).lastrowid
        db.execute("UPDATE conversations SET split = coalesce(split, ?) WHERE id = ?", [split, conversation])
        db.execute(
            """UPDATE turns SET judged = judged OR next IS NOT NULL,
                sample = CASE WHEN reward IS NOT NULL THEN coalesce(sample, ?) END WHERE conversation = ?""",
            [number, conversation],
        )
    return [reward for (reward,) in db.execute("SELECT reward FROM samples WHERE step IS NULL")]


def _counted(turns: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """Return the turns whose ratings count.

    The user's feedback, where there is any, overrides the judge's ratings.
    """
    return [turn for turn in turns if turn["rated_by"] == "feedback"] or turns


def _mean_reward(turns: list[sqlite3.Row]) -> float:
    return fmean(turn["reward"] for turn in turns)


class _SplitAssigner:
    """Holds back every other new question until there are plenty to test changes on, and then one in four."""

    def __init__(self, db: Database) -> None:
        self._db = db
        query = "SELECT count(DISTINCT asked) FROM samples WHERE split = ?"
        self._train, self._val = (db.execute(query, [split]).fetchone()[0] for split in ("train", "val"))

    def split_for(self, turn: sqlite3.Row) -> Split | None:
        """Return the split for a turn's sample.

        A conversation and a question each stay in one split. A sample that would bridge them has none.
        """
        query = "SELECT split FROM conversations WHERE id = ? UNION SELECT split FROM samples WHERE asked = ?"
        rows = self._db.execute(query, [turn["conversation"], turn["asked"]])
        known: list[Split] = [split for (split,) in rows if split]
        if known:
            return known[0] if len(known) == 1 else None
        plenty = HELD_BACK // 2
        if self._val < min(self._train, plenty + max(0, self._train - plenty) // 3):
            self._val += 1
            return "val"
        self._train += 1
        return "train"


def held_back(db: Database) -> list[LiveSample]:
    return [_sample(db, row) for row in db.execute(NEWEST_HELD_BACK).fetchall()]


def to_study(db: Database, val: Sequence[LiveSample]) -> list[LiveSample]:
    """Return the worst unstudied train samples and some good ones. None has seen a held-back turn."""
    unseen = {fingerprints(dialogue([*each.worst.messages, each.worst.reply]))[-1] for each in val}
    chosen: list[LiveSample] = []
    for comparison, limit in (("<", MAX_FAILURES), (">=", MAX_SUCCESSES)):
        unstudied = f"split = 'train' AND NOT studied AND reward {comparison} {FULL_REWARD}"
        rows = db.execute(f"SELECT * FROM samples WHERE {unstudied} ORDER BY reward, n DESC").fetchall()
        samples = (_sample(db, row) for row in rows)
        usable = (each for each in samples if unseen.isdisjoint(fingerprints(dialogue(each.last.messages))))
        chosen += islice(usable, limit)
    return chosen


def unrated_prompts(db: Database) -> list[str]:
    """Return the system prompts of the newest requests that have no reward."""
    query = (
        f"SELECT conversation, request FROM turns WHERE reward IS NULL ORDER BY n DESC LIMIT {MAX_UNRATED}"
    )
    rows = db.execute(query).fetchall()
    # A request's pieces are its options, its tools, and then its messages.
    starts = (read_pieces(db, id, " ".join(request.split()[2:6])) for id, request in rows)
    return [prompt_of(as_said(messages)) for messages in starts]


def waiting(db: Database) -> list[LiveSample]:
    rows = db.execute(f"SELECT * FROM samples WHERE step IS NULL ORDER BY n DESC LIMIT {MAX_LOGGED}")
    return [_sample(db, row) for row in reversed(rows.fetchall())]


def close_step(db: Database, step: int, studied: Sequence[LiveSample]) -> None:
    """Mark the waiting samples as used by this step.

    Successes that the step passed over are not kept for the next, which will have its own.
    """
    db.execute("UPDATE samples SET step = ? WHERE step IS NULL", [step])
    db.executemany("UPDATE samples SET studied = 1 WHERE n = ?", [[each.number] for each in studied])
    if studied:
        db.execute("UPDATE samples SET studied = 1 WHERE NOT studied AND reward >= ?", [FULL_REWARD])


def _sample(db: Database, row: sqlite3.Row) -> LiveSample:
    turns = _counted(db.execute("SELECT * FROM turns WHERE sample = ? ORDER BY n", [row["n"]]).fetchall())
    worst = _turn(db, next(turn for turn in turns if turn["n"] == row["worst_turn"]))
    last = worst if turns[-1]["id"] == worst.id else _turn(db, turns[-1])
    remarks = [(*read_pieces(db, t["conversation"], t["reply"]), t["reward"], t["feedback"]) for t in turns]
    role = role_in(db, row["conversation"])
    return LiveSample(row["n"], row["split"] or "val", row["reward"], worst, last, remarks, role)


def _turn(db: Database, row: sqlite3.Row) -> StoredTurn:
    (options, tools, *messages), (reply,), following = (
        read_pieces(db, row["conversation"], row[column]) for column in ("request", "reply", "next")
    )
    return StoredTurn(
        id=row["id"],
        version=row["version"],
        messages=messages,
        tools=tools,
        model=options.get("model"),
        options={key: value for key, value in options.items() if key != "model"},
        reply=reply,
        finish_reason=row["finish_reason"],
        next=following,
        reward=row["reward"],
        feedback=row["feedback"] or "",
    )
