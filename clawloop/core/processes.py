"""Starting and stopping child processes. None outlives this process, even after `kill -9`."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError

KEPT_BYTES = 1 << 20
"""How much of the end of each output stream is kept."""
SUPERVISOR = Path(__file__).with_name("supervisor.py")
SUPERVISED = os.name == "posix"


class Subprocess:
    """A child process that exchanges lines over pipes. `stop` ends it and all its descendants.

    `env` is its whole environment. `grace` is how many seconds it gets to exit once its stdin is closed.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: Path | None = None,
        stdin: IO[bytes] | int = subprocess.PIPE,
        stderr: int | None = None,
        grace: float = 0.0,
    ) -> None:
        # Some builds of Python need this to start, and the supervisor is a Python script.
        loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        watched, held = os.pipe()
        self._keepalive = os.fdopen(held, "wb")
        supervisor = [sys.executable, "-I", "-S", str(SUPERVISOR), str(watched), str(grace)]
        with os.fdopen(watched, "rb"):
            self._popen = subprocess.Popen(
                [*supervisor, *argv] if SUPERVISED else argv,
                env={**loader, **env},
                cwd=cwd,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                pass_fds=[watched] if SUPERVISED else [],
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self._grace = grace

    async def exchange(self, line: str | None = None) -> str:
        """Send `line`, if given, and read one line back. Returns "" if the process has exited."""
        assert self._popen.stdin and self._popen.stdout  # noqa: PT018
        if line is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._popen.stdin.fileno(), f"{line}\n".encode())
        return (await in_thread(self._popen.stdout.readline)).decode(errors="replace")

    async def stop(self) -> None:
        """Send SIGTERM after `grace`, and SIGKILL two seconds later, even if this call is cancelled."""
        self._keepalive.close()
        if self._popen.stdin:
            self._popen.stdin.close()
        await in_thread(self._reap)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def _reap(self) -> None:
        with self._popen:  # waits, and closes the pipes
            try:
                self._popen.wait(None if SUPERVISED else self._grace)
            except subprocess.TimeoutExpired:
                self._popen.kill()


class CapturedProcess(Subprocess):
    """An outside program that gets its input at the start, and whose output is collected as it runs."""

    def __init__(
        self, argv: Sequence[str], *, env: Mapping[str, str], cwd: Path | None = None, stdin: str = ""
    ) -> None:
        if not SUPERVISED:
            raise ConfigError(f"running {argv[0]} needs Linux or macOS; on Windows, use WSL")
        with tempfile.TemporaryFile() as source:
            source.write(stdin.encode(errors="replace"))
            source.seek(0)
            super().__init__(argv, env=env, cwd=cwd, stdin=source, stderr=subprocess.PIPE)
        self.stdout, self.stderr = _Tail(self._popen.stdout), _Tail(self._popen.stderr)

    @property
    def returncode(self) -> int | None:
        """The exit code, or None while it runs.

        As in a shell: 127 if it could not start, 128 + N on signal N.
        """
        if self._popen.poll() is not None:
            self._reap()  # so that its last output has been read
        return self._popen.returncode

    async def wait(self) -> int:
        """Wait until the program and all its descendants have exited, and its output is complete."""
        await in_thread(self._reap)
        return self._popen.returncode

    def _reap(self) -> None:
        self._popen.wait()
        for tail in (self.stdout, self.stderr):
            tail.reader.join(5)  # a process that we may not signal could hold the pipe for ever


@dataclass(frozen=True)
class Finished:
    returncode: int | None
    """The exit code, or None if it ran out of time."""
    stdout: str
    stderr: str


async def run_program(
    argv: Sequence[str], *, env: Mapping[str, str], cwd: Path | None = None, stdin: str = "", seconds: float
) -> Finished:
    """Run a program to its end, or for `seconds`."""
    returncode = None
    async with CapturedProcess(argv, env=env, cwd=cwd, stdin=stdin) as child:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                returncode = await child.wait()
    return Finished(returncode, child.stdout.text(), child.stderr.text())


def which(name: str) -> str | None:
    """Return a program's absolute path.

    Symlinks are kept: resolving one would take Python out of its venv.
    """
    return (path := shutil.which(name)) and str(Path(path).absolute())


def unproxied(env: Mapping[str, str], host: str) -> dict[str, str]:
    """Return variables that make a program bypass proxies for `host`.

    Clients differ in the spelling they read.
    """
    hosts = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), host]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


class _Tail:
    """The end of a pipe's output. A thread drains the pipe, so that its writer never blocks."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._kept = bytearray()
        self.reader = threading.Thread(target=self._drain, args=[pipe], daemon=True)
        self.reader.start()

    def text(self) -> str:
        return bytes(self._kept).decode(errors="replace")

    def _drain(self, pipe: IO[bytes]) -> None:
        with pipe:
            while block := os.read(pipe.fileno(), 1 << 16):
                self._kept += block
                del self._kept[:-KEPT_BYTES]
