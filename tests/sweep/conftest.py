import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.commands import free_port


class Postgres:
    """A real server on 127.0.0.1, which a test may crash and start again."""

    password = "pw-for-tests"

    def __init__(self, programs, folder):
        self._programs, self._data = programs, folder / "data"
        self._options = {"cwd": folder, "check": True, "stdout": subprocess.DEVNULL}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            self._options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        self._port = free_port()
        self.url = f"postgresql://me:{self.password}@127.0.0.1:{self._port}/postgres"
        self._run(
            "initdb", "-U", "me", "-A", "password", "--pwfile", "password", "-E", "UTF8", "--no-locale", "-N"
        )

    @property
    def is_up(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        if not self.is_up:
            settings = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
            self._run("pg_ctl", "-w", "-l", "server.log", "-o", settings, "start")

    def crash(self):
        if self.is_up:
            self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def _run(self, program, *args):
        subprocess.run([self._programs / program, "-D", self._data, *args], **self._options)


@pytest.fixture(scope="session")
def postgres_server():
    candidates = [
        os.environ.get("POSTGRES_BIN"),
        *Path("/usr/lib/postgresql").glob("*/bin"),
        os.getenv("PATH"),
    ]
    initdb = shutil.which("initdb", path=os.pathsep.join(map(str, filter(None, candidates))))
    if not initdb:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no PostgreSQL; source .ci/setup/postgres.sh")
    with tempfile.TemporaryDirectory() as folder:
        yield (server := Postgres(Path(initdb).parent, Path(folder)))
        server.crash()


@pytest.fixture
def postgres(postgres_server):
    """The server, running, even if the last test left it down."""
    postgres_server.start()
    return postgres_server
