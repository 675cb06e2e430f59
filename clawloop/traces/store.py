"""traffic.db: recorded conversations, in SQLite, so that memory stays flat and old traffic can be dropped."""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from clawloop.config.llm import Role
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.core.files import writing

P = ParamSpec("P")
T = TypeVar("T")
Database = sqlite3.Connection

TRAFFIC = "traffic.db"
HELD_BACK = 64
"""The number of newest held-back turns on which changes are tested."""

PAGE_BYTES = 4096
_PROTECTED_SHARE = 0.75
_SCHEMA = """
CREATE TABLE IF NOT EXISTS conversations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session TEXT,                       -- a digest of the session header
    seen REAL NOT NULL,
    done INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    split TEXT                          -- set by its first sample, for good
);
CREATE INDEX IF NOT EXISTS by_session ON conversations (session) WHERE session IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_age ON conversations (seen);

-- The conversations that another model than the task's answers.
CREATE TABLE IF NOT EXISTS routed (
    conversation INTEGER PRIMARY KEY REFERENCES conversations ON DELETE CASCADE
);

-- Every request repeats the history, so each message is stored once, and turns list digests.
CREATE TABLE IF NOT EXISTS pieces (
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    digest TEXT NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (conversation, digest)
);

CREATE TABLE IF NOT EXISTS turns (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,            -- the completion's
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    version INTEGER NOT NULL,
    request TEXT NOT NULL,              -- digests: options, tools, then each message, without the playbook
    reply TEXT,                         -- either this or an error
    error TEXT,
    finish_reason TEXT,
    usage TEXT,
    asked TEXT NOT NULL,                -- fingerprints: of the request's dialogue,
    answered TEXT,                      -- of that and the reply,
    reply_alone TEXT,                   -- and of a reply long enough to be told from others
    next TEXT,                          -- digests of the messages that followed the reply
    judged INTEGER NOT NULL DEFAULT 0,  -- the judge need not look at it again
    reward REAL,
    feedback TEXT,
    rated_by TEXT,                      -- feedback or judge
    sample INTEGER REFERENCES samples ON DELETE SET NULL
);
CREATE INDEX IF NOT EXISTS by_conversation ON turns (conversation);
CREATE INDEX IF NOT EXISTS by_history ON turns (answered, next IS NULL);
CREATE INDEX IF NOT EXISTS by_reply ON turns (reply_alone) WHERE reply_alone IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_sample ON turns (sample) WHERE sample IS NOT NULL;
CREATE INDEX IF NOT EXISTS undrawn ON turns (conversation) WHERE reward IS NOT NULL AND sample IS NULL;
CREATE INDEX IF NOT EXISTS unjudged ON turns (conversation) WHERE next IS NOT NULL AND judged = 0;

-- A rewarded episode: the rated turns of one conversation that one step takes in.
CREATE TABLE IF NOT EXISTS samples (
    n INTEGER PRIMARY KEY AUTOINCREMENT,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    worst_turn INTEGER NOT NULL,
    asked TEXT NOT NULL,
    reward REAL NOT NULL,
    split TEXT,
    step INTEGER,                       -- NULL while it waits
    studied INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS samples_by_conversation ON samples (conversation);
CREATE INDEX IF NOT EXISTS samples_by_question ON samples (asked);
CREATE INDEX IF NOT EXISTS waiting ON samples (conversation) WHERE step IS NULL;

-- The feedback on one arm in one period. These totals outlive the conversations that are dropped.
CREATE TABLE IF NOT EXISTS arms (
    id INTEGER PRIMARY KEY,
    arm TEXT NOT NULL,
    version INTEGER NOT NULL,
    holdout_share REAL NOT NULL,
    canary INTEGER,
    canary_share REAL NOT NULL,
    n INTEGER NOT NULL DEFAULT 0,
    total REAL NOT NULL DEFAULT 0,
    squares REAL NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS arms_by_version ON arms (version);

CREATE TABLE IF NOT EXISTS assignments (
    conversation INTEGER PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    arm INTEGER NOT NULL REFERENCES arms,
    reward REAL                         -- what it has added to its arm's total
);

-- Whose conversation it is, where that is known, while a version is on trial.
CREATE TABLE IF NOT EXISTS raters (
    conversation INTEGER PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    rater TEXT NOT NULL
);

-- The one conversation of each rater that counts in an arm. Like the totals, it outlives the conversation.
CREATE TABLE IF NOT EXISTS votes (
    arm INTEGER NOT NULL REFERENCES arms,
    rater TEXT NOT NULL,
    conversation INTEGER NOT NULL,
    PRIMARY KEY (arm, rater)
) WITHOUT ROWID;
"""
NEWEST_HELD_BACK = f"""
    SELECT * FROM samples WHERE n IN (SELECT min(n) FROM samples WHERE split = 'val' GROUP BY asked)
    ORDER BY n DESC LIMIT {HELD_BACK}"""


class Store:
    """The traffic database.

    Jobs run in order, on one thread, each as a transaction: once done, it survives `kill -9`.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.path = folder / TRAFFIC
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "clawloop-store")
        with writing(self.path):
            self.path.touch(mode=0o600)
        try:
            self._db = self._connect()
            self._db.executescript(f"""
                PRAGMA page_size = {PAGE_BYTES}; PRAGMA secure_delete = ON;
                PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = {max_bytes // 8};
                PRAGMA wal_autocheckpoint = {min(4000, max_bytes // 8 // PAGE_BYTES)};
                BEGIN; {_SCHEMA} COMMIT;""")
            self.reader = self._connect()
            """A connection for the serving thread's quick look-ups, which never wait for a job."""
        except sqlite3.Error as error:
            raise ConfigError(f"{self.path}: {error}; move it away to go on without that traffic") from None

    def submit(
        self, job: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        def transaction() -> T:
            try:
                with self._db:
                    result = job(self._db, *args, **kwargs)
                self._make_room()
            except sqlite3.Error as error:
                raise RunFailed(f"cannot write {self.path}: {error}; make room or fix its access") from error
            return result

        return self._thread.submit(transaction)

    async def run(self, job: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a job and return its result. It completes even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.submit(job, *args, **kwargs)))

    def close(self) -> None:
        self._thread.shutdown()
        self.reader.close()
        self._db.close()

    def _connect(self) -> Database:
        db = sqlite3.connect(self.path, timeout=1, check_same_thread=False)
        db.row_factory = sqlite3.Row
        return db

    def _make_room(self) -> None:
        room = self._max_bytes * 3 // 4  # the rest is for the write-ahead log
        if self._db.execute("PRAGMA page_count").fetchone()[0] * PAGE_BYTES <= room:
            return
        with self._db:
            _drop_oldest(self._db, room - min(room // 10, 2**22))
        self._db.executescript("PRAGMA incremental_vacuum")


@contextmanager
def reading(database: Path) -> Iterator[Database]:
    """Yield a read-only snapshot of a store, whatever its server writes or drops meanwhile."""
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as db:
            db.row_factory = sqlite3.Row
            db.execute("BEGIN")
            yield db
    except sqlite3.Error as error:
        raise ConfigError(f"{database}: cannot be read ({error}); restore it, or fix its access") from None


def stored_bytes(db: Database) -> int:
    pages, free = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count"))
    return int(pages - free) * PAGE_BYTES


def _drop_oldest(db: Database, room: int) -> None:
    """Drop the oldest conversations until the store fits in `room`.

    Conversations that learning still needs go last, unless they would leave no room for new ones.
    """
    needed = db.execute(f"""
        SELECT id, bytes FROM conversations WHERE id IN (
            SELECT conversation FROM turns WHERE reward IS NOT NULL AND sample IS NULL
            UNION SELECT conversation FROM samples WHERE step IS NULL OR (split = 'train' AND NOT studied)
            UNION SELECT conversation FROM ({NEWEST_HELD_BACK})
        ) ORDER BY seen DESC""").fetchall()
    totals = accumulate(row["bytes"] for row in needed)
    spared = {
        row["id"] for row, total in zip(needed, totals, strict=True) if total <= room * _PROTECTED_SHARE
    }
    for keep in (spared, set()):
        if stored_bytes(db) <= room:
            return
        with closing(db.execute("SELECT id FROM conversations ORDER BY seen")) as oldest:
            for (conversation,) in oldest:
                if conversation not in keep:
                    db.execute("DELETE FROM conversations WHERE id = ?", [conversation])
                    if stored_bytes(db) <= room:
                        return


def role_in(db: Database, conversation: int) -> Role:
    """Return the role of the model that answers a conversation."""
    is_routed = db.execute("SELECT 1 FROM routed WHERE conversation = ?", [conversation]).fetchall()
    return "teacher" if is_routed else "task"


def read_pieces(db: Database, conversation: int, digests: str | None) -> list[Any]:
    query = "SELECT json FROM pieces WHERE conversation = ? AND digest = ?"
    return [json.loads(db.execute(query, [conversation, d]).fetchone()[0]) for d in (digests or "").split()]
