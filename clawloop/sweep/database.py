"""Optuna's storage on SQLite or PostgreSQL, with several of its calls made one transaction."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.orm import Session

from clawloop.core.errors import ClawloopError, ConfigError, RunFailed
from clawloop.core.files import PRIVATE_FILE, expand_home, open_private

LOCK_SECONDS = 60

_LOCK_ID = int.from_bytes(b"clawloop")
_REFUSALS = ("authentication failed", "no password", "does not exist", "pg_hba", "unable to open", "readonly")
_CONNECT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "sqlite": {"timeout": LOCK_SECONDS},
    "postgresql": {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000},
}


class DatabaseUnavailable(RunFailed):
    """A temporary failure, worth retrying."""


class Database:
    def __init__(self, address: str | Path, *, create: bool = False) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self._url = url = _parse(address)
            self._options = {"connect_args": _CONNECT_ARGUMENTS[url.get_backend_name()]}
            self._engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=-1, **self._options)
        except (ArgumentError, ValueError):  # their messages may hold the password
            raise ConfigError(
                "--storage: must be like sqlite:///study.db or postgresql://user@host/database, "
                "with any password in PGPASSWORD"
            ) from None
        sqlalchemy.event.listen(self._engine, "handle_error", self._raise_outage)
        self._create = create
        self._storage: RDBStorage | None = None
        self._file = Path(str(url.database)) if url.get_backend_name() == "sqlite" else None

    def __str__(self) -> str:
        """Return the URL without its password."""
        url = self._url._replace(drivername=self._url.get_backend_name(), password=None)
        return str(url.difference_update_query(["password", "sslpassword"]))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, exclusive: bool = True) -> Iterator[RDBStorage]:
        """Open one atomic transaction. If `exclusive`, other workers' exclusive ones wait for it."""
        try:
            with ExitStack() as stack:
                if self._file and not (self._create or self._file.is_file()):
                    raise ConfigError(f"--storage: {self._file}: no such file; run `clawloop sweep` first")
                if self._file and exclusive:
                    stack.enter_context(FileLock(f"{self._file}.lock", LOCK_SECONDS, mode=PRIVATE_FILE))
                    if not self._file.exists():
                        os.close(open_private(self._file, os.O_CREAT | os.O_WRONLY))
                connection = stack.enter_context(self._engine.begin())
                if not self._file and exclusive:
                    connection.exec_driver_sql(  # a frozen worker must not keep the lock
                        f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS}s'"
                    )
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_ID})")
                storage = self._storage = self._storage or self._open(connection)
                # In a session on our connection, Optuna's commits wait for ours.
                session = Session(connection, join_transaction_mode="rollback_only")
                storage.scoped_session.registry.set(session)
                stack.callback(storage.scoped_session.remove)
                yield storage
        except Timeout:
            raise DatabaseUnavailable(f"{self} is locked by another process") from None
        except OSError as error:
            raise ConfigError(f"--storage: cannot use {self} ({error.strerror}); check its folder") from None
        except (DBAPIError, StorageInternalError) as error:
            raise self._explain(error) from None

    def _open(self, connection: sqlalchemy.Connection) -> RDBStorage:
        """Open Optuna's storage.

        Runs under the lock, since two processes that create the tables both fail.
        """
        if not (self._create or sqlalchemy.inspect(connection).has_table("studies")):
            raise ConfigError(f"--storage: {self} holds no study; run `clawloop sweep` first")
        template = self._url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
        try:
            storage = RDBStorage(template, dict(self._options), skip_table_creation=not self._create)
        except RuntimeError as error:  # Optuna's own tables are of another version
            raise ConfigError(f"--storage: {error}") from None
        storage.engine.dispose()
        return storage

    def _raise_outage(self, context: sqlalchemy.engine.ExceptionContext) -> None:
        """Raise an outage as our own error, since Optuna would retry it inside the broken transaction."""
        failure = context.sqlalchemy_exception
        if failure and isinstance(error := self._explain(failure), DatabaseUnavailable):
            raise error from None

    def _explain(self, error: Exception) -> ClawloopError:
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        reason = str(getattr(cause, "orig", cause)).strip().partition("\n")[0]
        lost = isinstance(cause, OperationalError | InterfaceError) or getattr(
            cause, "connection_invalidated", False
        )
        if lost and not any(words in reason for words in _REFUSALS):
            return DatabaseUnavailable(f"the database {self} is away ({reason})")
        return ConfigError(f"--storage: {self} refused ({reason}); check the URL and its access")


def _parse(address: str | Path) -> sqlalchemy.URL:
    if isinstance(address, Path):
        return sqlalchemy.URL.create("sqlite", database=str(address))
    url = sqlalchemy.make_url(address)
    if url.drivername == "sqlite" and url.database and url.database != ":memory:":
        file = expand_home(url.database)
        return url.set(database=str(file.absolute()))
    if url.get_backend_name() in ("postgres", "postgresql") and "@" not in (url.host or ""):
        return url.set(drivername="postgresql+psycopg")
    raise ValueError("neither SQLite nor PostgreSQL")
