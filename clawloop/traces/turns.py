"""Records turns, joins them into conversations, and totals users' feedback in each arm."""

import json
import sqlite3
import time
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from clawloop.config.llm import Role
from clawloop.core.messages import Json, Message, render
from clawloop.traces.history import dialogue, fingerprints, text_digest
from clawloop.traces.redaction import redact
from clawloop.traces.store import Database, read_pieces, role_in
from clawloop.wire.format import ApiError, options_of

Arm = Literal["current", "holdout", "canary"]
DISTINCT_REPLY_CHARS = 60
_ROW_BYTES = 500
_PROMPT_CHARS = 2**17
_TURNS = """SELECT n, conversation, version, asked, next, seen, done
    FROM turns JOIN conversations ON conversation = conversations.id"""


class Assignment(NamedTuple):
    arm: Arm
    version: int
    """The active version. With the other fields, it names the period in which arms are comparable."""
    holdout_share: float
    canary: int | None
    """The version on trial."""
    canary_share: float


def assign(db: Database, conversation: int, assignment: Assignment, rater: str | None = None) -> None:
    same = " AND ".join(f"{name} IS ?" for name in Assignment._fields)
    add = f"INSERT INTO arms ({', '.join(Assignment._fields)}) VALUES (?, ?, ?, ?, ?)"
    known = db.execute(f"SELECT id FROM arms WHERE {same}", assignment).fetchone()
    arm = known["id"] if known else db.execute(add, assignment).lastrowid
    db.execute("INSERT INTO assignments (conversation, arm) VALUES (?, ?)", [conversation, arm])
    if rater and assignment.canary is not None:
        db.execute("INSERT INTO raters VALUES (?, ?)", [conversation, rater])


def recount(db: Database, conversation: int) -> None:
    """Update the totals of a conversation's arm.

    A conversation counts once, as the mean of its feedback. The judge's ratings never count.
    """
    if not (row := db.execute("SELECT * FROM assignments WHERE conversation = ?", [conversation]).fetchone()):
        return
    # A conversation that was moved to another version no longer speaks for its arm.
    query = """SELECT avg(reward) FROM turns WHERE conversation = :id AND rated_by = 'feedback'
        AND version = (SELECT version FROM turns WHERE conversation = :id ORDER BY n LIMIT 1)"""
    new, old = db.execute(query, {"id": conversation}).fetchone()[0], row["reward"] or 0.0
    if new is None or not _has_vote(db, conversation, row["arm"]):
        return
    db.execute("UPDATE assignments SET reward = ? WHERE conversation = ?", [new, conversation])
    db.execute(
        "UPDATE arms SET n = n + ?, total = total + ?, squares = squares + ? WHERE id = ?",
        [row["reward"] is None, new - old, new**2 - old**2, row["arm"]],
    )


def _has_vote(db: Database, conversation: int, arm: int) -> bool:
    """Whether this conversation counts in its arm.

    In a trial, each end user counts once in an arm, with the first conversation that they rate.
    """
    if not (
        known := db.execute("SELECT rater FROM raters WHERE conversation = ?", [conversation]).fetchone()
    ):
        return True
    vote = [arm, known["rater"], conversation]
    db.execute("INSERT OR IGNORE INTO votes VALUES (?, ?, ?)", vote)
    return bool(
        db.execute("SELECT 1 FROM votes WHERE (arm, rater, conversation) = (?, ?, ?)", vote).fetchone()
    )


@dataclass
class LiveTurn:
    """One request as its client sent it, and what came of it."""

    body: Json
    session: str | None = None
    ends_session: bool = False
    secrets: tuple[str, ...] = ()
    started: float = field(default_factory=time.time)
    version: int = 0
    assignment: Assignment | None = None
    """The arm that was drawn, if this turn begins a conversation."""
    rater: str | None = None
    """A digest of whom the request names as its end user, or else of its session."""
    role: Role = "task"
    id: str = ""
    reply: Message | None = None
    error: str | None = None
    finish_reason: str | None = None
    usage: Json | None = None

    @cached_property
    def said(self) -> list[Message]:
        return dialogue(self.body["messages"])

    @cached_property
    def prefixes(self) -> list[str]:
        return fingerprints(self.said)

    @cached_property
    def known(self) -> int:
        """The number of messages that are history: those up to the dialogue's last reply."""
        return next((n for n in range(len(self.said), 0, -1) if self.said[n - 1]["role"] == "assistant"), 0)


class Earlier(NamedTuple):
    """The state of a conversation that has already begun."""

    version: int
    goes_on: bool
    role: Role = "task"


def earlier(db: Database, turn: LiveTurn, max_silence: float) -> Earlier | None:
    if not (previous := _previous(db, turn, max_silence)):
        return None
    goes_on = _goes_on(previous, turn, max_silence)
    return Earlier(previous["version"], goes_on, role_in(db, previous["conversation"]))


def count_ever(db: Database) -> int:
    """Return the number of turns ever recorded, including those that have been dropped."""
    return int(db.execute("SELECT coalesce(max(n), 0) FROM turns").fetchall()[0][0])


def is_taken(db: Database, completion_id: str) -> bool:
    return bool(db.execute("SELECT 1 FROM turns WHERE id = ?", [completion_id]).fetchall())


def messages_of(db: Database, completion_id: str) -> list[Message] | None:
    """Return a finished turn's request messages, and then its reply."""
    query = "SELECT conversation, request || ' ' || reply FROM turns WHERE id = ? AND reply IS NOT NULL"
    rows = db.execute(query, [completion_id]).fetchall()
    return read_pieces(db, *rows[0])[2:] if rows else None


def record(db: Database, turn: LiveTurn, max_silence: float) -> None:
    if previous := _previous(db, turn, max_silence):
        conversation = previous["conversation"]
    else:
        start = "INSERT INTO conversations (session, seen) VALUES (?, ?)"
        conversation = db.execute(start, [turn.session, turn.started]).lastrowid
        if conversation and turn.assignment:
            assign(db, conversation, turn.assignment, turn.rater)
        if turn.role != "task":
            db.execute("INSERT INTO routed VALUES (?)", [conversation])
    pieces = _Pieces(db, conversation, turn.secrets)
    body, asked, reply = turn.body, turn.prefixes[-1], turn.reply
    model = {"model": body["model"]} if "model" in body else {}
    row = {
        "id": turn.id,
        "conversation": conversation,
        "version": turn.version,
        "request": pieces.keep([options_of(body) | model, body.get("tools"), *body["messages"]]),
        "reply": reply and pieces.keep([reply]),
        "error": redact(turn.error, turn.secrets),
        "finish_reason": turn.finish_reason,
        "usage": turn.usage and json.dumps(turn.usage),
        "asked": asked,
        "answered": reply and fingerprints([reply], asked)[-1],
        "reply_alone": reply and _alone(reply),
    }
    db.execute(f"INSERT INTO turns ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])
    # The same question again is a retry, and no reaction.
    if previous and previous["next"] is None and previous["asked"] != asked and turn.said[turn.known :]:
        db.execute(
            "UPDATE turns SET next = ? WHERE n = ? AND reply IS NOT NULL",
            [pieces.keep(turn.said[turn.known :]), previous["n"]],
        )
    db.execute(
        "UPDATE conversations SET seen = ?, done = ?, bytes = bytes + ? WHERE id = ?",
        [time.time(), turn.ends_session, pieces.size + _ROW_BYTES, conversation],
    )


class _Pieces:
    """A conversation's messages. Each is redacted and stored once, however often it is sent."""

    def __init__(self, db: Database, conversation: int, secrets: tuple[str, ...]) -> None:
        self.size = 0
        """The bytes that have been added."""
        self._db = db
        self._conversation = conversation
        self._secrets = secrets
        query = "SELECT group_concat(digest, ' ') FROM pieces WHERE conversation = ?"
        self._stored = set((db.execute(query, [conversation]).fetchone()[0] or "").split())

    def keep(self, pieces: list[Any]) -> str:
        """Store the pieces, and return the digests by which `read_pieces` finds them."""
        digests = []
        for text in map(json.dumps, pieces):
            digests.append(name := text_digest(text))
            if name not in self._stored:
                self._stored.add(name)
                clean = (_redacted_often if len(text) <= _PROMPT_CHARS else _redacted)(text, self._secrets)
                self._db.execute("INSERT INTO pieces VALUES (?, ?, ?)", [self._conversation, name, clean])
                self.size += len(clean)
            self.size += len(name) + 1
        return " ".join(digests)


def _redacted(piece: str, secrets: tuple[str, ...]) -> str:
    return json.dumps(redact(json.loads(piece), secrets))


_redacted_often = lru_cache(maxsize=64)(_redacted)  # every conversation brings the same prompt and tools


def give_feedback(db: Database, completion_id: str, reward: float, text: str) -> None:
    """Store a user's rating of a turn, replacing any earlier one or the judge's.

    Repeating it changes nothing.
    """
    turn = db.execute("SELECT * FROM turns WHERE id = ?", [completion_id]).fetchone()
    if turn is None:
        raise ApiError(
            404, "unknown_id", "no stored completion has this id; it may be too old, or a side turn"
        )
    if turn["error"]:
        raise ApiError(
            409, "no_reply", f"that completion did not finish ({turn['error']}), so it has no reward"
        )
    if (turn["reward"], turn["feedback"], turn["rated_by"]) != (reward, text, "feedback"):
        db.execute("DELETE FROM samples WHERE n = ?", [turn["sample"]])
        db.execute(
            "UPDATE turns SET reward = ?, feedback = ?, rated_by = 'feedback', judged = 1 WHERE n = ?",
            [reward, text, turn["n"]],
        )
        recount(db, turn["conversation"])


def _previous(db: Database, turn: LiveTurn, max_silence: float) -> sqlite3.Row | None:
    """Return the previous turn: found by history, else by session, else by the last reply alone."""

    def find(condition: str, *values: object, limit: int = 1) -> list[sqlite3.Row]:
        return db.execute(f"{_TURNS} WHERE {condition} LIMIT {limit}", values).fetchall()

    if turn.known:
        # Of conversations that began alike, one that has not gone on yet.
        order = "ORDER BY next IS NULL DESC, n DESC"
        if found := find(f"answered = ? AND +session IS ? {order}", turn.prefixes[turn.known], turn.session):
            return found[0]
    if turn.session:
        latest = "(SELECT max(id) FROM conversations WHERE session = ?)"
        found = find(f"conversation = {latest} ORDER BY reply IS NULL, n DESC", turn.session)
        return found[0] if found and _goes_on(found[0], turn, max_silence) else None
    # Agents also cut and rewrite old turns.
    if turn.known and (reply := _alone(turn.said[turn.known - 1])):
        found = find("reply_alone = ? AND session IS NULL", reply, limit=2)
        return found[0] if len(found) == 1 else None
    return None


def _goes_on(previous: sqlite3.Row, turn: LiveTurn, max_silence: float) -> bool:
    return not previous["done"] and turn.started - previous["seen"] < max_silence


def _alone(reply: Message) -> str | None:
    return fingerprints([reply])[-1] if len(render(reply)) >= DISTINCT_REPLY_CHARS else None
