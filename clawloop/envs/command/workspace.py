"""The temporary folder of one episode, and the environment that programs get in it."""

import json
import os
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError
from clawloop.core.files import read_text
from clawloop.core.messages import shorten
from clawloop.core.processes import Finished, run_program
from clawloop.envs.command.config import ProgramConfig
from clawloop.envs.command.sandbox import Bubblewrap
from clawloop.grading.json import json_difference

MAX_FILE_BYTES = 16 * 2**20
_HARMLESS_VARIABLES = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
_QUOTE_CHARS = 400


class Workspace:
    def __init__(self, root: Path, config: ProgramConfig, bubblewrap: Bubblewrap | None) -> None:
        self.root = root
        self.folder = root / "workspace"
        """Where programs start, and the task's files are."""
        self._config, self._bubblewrap = config, bubblewrap
        own = {"HOME": root / "home", "TMPDIR": root / "tmp"}
        for folder in (self.folder, *own.values()):
            folder.mkdir()
        self.env = {name: str(folder) for name, folder in own.items()}
        self.env |= {n: os.environ[n] for n in (*_HARMLESS_VARIABLES, *config.pass_env) if n in os.environ}

    def add(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode(errors="replace"))
            if text.startswith("#!"):
                file.chmod(0o755)

    async def run(
        self, argv: Sequence[str], stdin: str, env: Mapping[str, str] | None = None, *, check: str = ""
    ) -> Finished:
        """Run a program in the sandbox, if there is one. `check` is its shell command, if it is a check."""
        wrapper = self._config.sandbox if isinstance(self._config.sandbox, list) else []
        sandbox = [word.replace("{root}", str(self.root)) for word in wrapper]
        if self._bubblewrap:
            sandbox = await in_thread(self._bubblewrap.prefix, self.root, check)
        return await run_program(
            [*sandbox, *argv],
            env={**self.env, **(env or {})},
            cwd=self.folder,
            stdin=stdin,
            seconds=self._config.timeout,
        )

    def check_file(self, name: str, expected: Any) -> str | None:
        """How a file differs from what the task expects, or None if it matches."""
        file = self.folder / name
        if expected is None:
            return f"{name} should not exist." if os.path.lexists(file) else None
        # A link could lead out of a sandbox, and a pipe would never end.
        if not (os.path.isfile(file) and file.resolve().is_relative_to(self.folder)):  # noqa: PTH113
            return f"{name} is missing."
        try:
            text = read_text(file, MAX_FILE_BYTES, quiet=True)
        except ConfigError:
            return f"{name} is not a readable text file of at most {MAX_FILE_BYTES >> 20} MiB."
        if isinstance(expected, str):
            wanted = None if _lines(text) == _lines(expected) else f"be {_quote(expected)}"
        elif "contains" in expected:
            wanted = next((f"contain {_quote(p)}" for p in expected["contains"] if p not in text), None)
        else:
            wanted = None if _is_json(text, expected["json"]) else f"be the JSON {_quote(expected['json'])}"
        return wanted and f"{name} should {wanted}, but it is {_quote(text)}."


@asynccontextmanager
async def open_workspace(config: ProgramConfig, bubblewrap: Bubblewrap | None) -> AsyncIterator[Workspace]:
    root = tempfile.TemporaryDirectory(prefix="clawloop-", ignore_cleanup_errors=True)
    try:
        yield Workspace(Path(os.path.realpath(root.name)), config, bubblewrap)  # noqa: ASYNC240
    finally:
        await in_thread(root.cleanup)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _is_json(text: str, expected: Any) -> bool:
    try:
        return json_difference(json.loads(text), expected) is None
    except (ValueError, RecursionError):
        return False


def _quote(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), _QUOTE_CHARS)
