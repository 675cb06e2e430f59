"""Which arm each conversation was drawn for, and the running totals of users' feedback in each arm."""

from typing import Literal, NamedTuple

from clawloop.traces.store import Database

Arm = Literal["current", "holdout", "canary"]


class Assignment(NamedTuple):
    arm: Arm
    version: int
    """The one in force. With the other fields, it names the period in which arms are comparable."""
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
    """A conversation counts once, as the mean of its feedback. The judge's ratings never count."""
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
    """In a trial, each end user counts once in an arm, with the first conversation that they rate."""
    if not (
        known := db.execute("SELECT rater FROM raters WHERE conversation = ?", [conversation]).fetchone()
    ):
        return True
    vote = [arm, known["rater"], conversation]
    db.execute("INSERT OR IGNORE INTO votes VALUES (?, ?, ?)", vote)
    return bool(
        db.execute("SELECT 1 FROM votes WHERE (arm, rater, conversation) = (?, ?, ?)", vote).fetchone()
    )
