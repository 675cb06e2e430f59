"""Telling whether the user's own code has changed since a directory's episodes were run.

That code is a program, a metric, an environment or a grader, with the files that it imports or names.
A variable or a data file that changes while episodes run is the program's output, and no part of it.
"""

import ast
import asyncio
import hashlib
import inspect
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from pydantic import Field

from clawloop.config.draft import checksum_of
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.core.files import write_atomically
from clawloop.core.imports import CODE_SUFFIXES, MAX_TEXT_BYTES, SourceFinder, is_users, loaded_function
from clawloop.envs.command.config import CommandConfig, ProgramConfig
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.function.config import FunctionConfig
from clawloop.launch.in_memory import checksums_in_memory
from clawloop.launch.validation import Setup
from clawloop.runs.evaluation import is_evaluation
from clawloop.runs.layout import PROGRAM, TASKS, is_run
from clawloop.runs.result import Stored
from clawloop.runs.stored import read_model
from clawloop.traces.redaction import secrets_among

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


class ProgramFiles(Stored):
    """The contents of program.json. Names are relative to the first entry file, so a project can move."""

    hashes: dict[str, str] = Field(default_factory=dict)
    outputs: list[str] = Field(default_factory=list)
    """Files and variables that the program writes. One that was there before keeps the hash that it had."""
    variables: dict[str, str] = Field(default_factory=dict)
    """The checksum of each variable of `pass_env` that is no secret, or that a given function reads."""


class Program:
    """The user's code as it is now. `folder` is the directory whose episodes it runs, if there is one."""

    def __init__(self, setup: Setup, folder: Path | None = None) -> None:
        self._entries, self._folder = [*dict.fromkeys(_entry_files(setup))], folder
        data = [
            v for k, v in (setup.config.env_config or {}).items() if k.endswith("path") and type(v) is str
        ]
        self._task_files = [Path(path).absolute() for path in data if Path(path).suffix not in CODE_SUFFIXES]
        has_record = folder and (folder / PROGRAM).is_file()
        self._earlier = read_model(folder / PROGRAM, ProgramFiles) if folder and has_record else None
        earlier, self._stamps = self._earlier or ProgramFiles(), self._find()
        hashes = {
            name: _hash(file) for name, (file, _) in self._stamps.items() if name not in earlier.outputs
        }
        self._setup, self._variables = setup, _variables(setup)
        self._files = ProgramFiles(
            hashes=_with_first_values(hashes, earlier.hashes, earlier.outputs),
            outputs=earlier.outputs,
            variables=_with_first_values(self._variables, earlier.variables, earlier.outputs),
        )
        self._is_saved = False

    @property
    def digest(self) -> str | None:
        """A hash of all its files and variables. None if the user has no code in this setup."""
        parts = self._files.hashes | self._files.variables
        return digest(sorted(parts.items())) if parts else None

    def refuse_changes(self) -> None:
        earlier, variables = self._earlier or self._files, self._files.variables
        changed = sorted(_differing(earlier.hashes, self._files.hashes))
        changed += [name for name, value in variables.items() if earlier.variables.get(name, value) != value]
        if changed:
            raise ConfigError(
                f"{', '.join(changed[:5])}: changed since this run began, so its episodes would come from "
                "two programs; restore it, or start a new run. If the change can alter no reward, delete "
                f"{self._folder}/{PROGRAM} and resume"
            )

    async def watch(self) -> None:
        """Record its outputs until cancelled, so that even a run that is killed knows them."""
        pause = _FIRST_PAUSE
        while self._entries:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            self.record(await in_thread(self._find))

    def record(self, stamps: dict[str, tuple[Path, object]] | None = None) -> None:
        """Note what it has written since it started, and store the record once the directory is in use.

        Variables are read only at the end, which has no `stamps`: a process that is killed loses them too.
        """
        outputs: set[str] = set()
        if stamps is None:
            stamps, outputs = self._find(), _differing(self._variables, _variables(self._setup))
        outputs |= {name for name in _differing(self._stamps, stamps) if not name.endswith(CODE_SUFFIXES)}
        if not outputs <= set(self._files.outputs):
            self._files.outputs, self._is_saved = sorted({*self._files.outputs, *outputs}), False
        has_program = self._entries or self._files.variables
        if has_program and not self._is_saved and self._folder and (self._folder / TASKS).exists():
            with suppress(RunFailed):  # a full disk is reported by the episodes
                write_atomically(self._folder / PROGRAM, [self._files.model_dump_json(indent=2).encode()])
                self._is_saved = True

    def _find(self) -> dict[str, tuple[Path, object]]:
        stamps: dict[str, tuple[Path, object]] = {}
        for file in SourceFinder(self._is_left_out).files_of(self._entries) if self._entries else ():
            with suppress(OSError):
                stat = file.stat()
                stamps[self._name(file)] = file, (stat.st_mtime_ns, stat.st_size)
        return stamps

    def _name(self, file: Path) -> str:
        return os.path.relpath(file, self._entries[0].parent)

    def _is_left_out(self, path: Path) -> bool:
        """Return whether a file is no part of the program: tasks, or clawloop's configs and directories."""
        if path in self._entries:
            return False
        folder = path if path.is_dir() else path.parent
        return path in self._task_files or is_run(folder) or is_evaluation(folder) or _is_config(path)


@asynccontextmanager
async def watching_program(
    setup: Setup, folder: Path | None, *, is_resumed: bool = False
) -> AsyncIterator[Program]:
    """Keep a record of the user's code in `folder`. A resumed run whose code has changed is refused.

    The exception is a dataset's own grader that calls no judge: it grades the stored replies again.
    """
    program, settings = Program(setup, folder), setup.env_config
    if is_resumed and not (isinstance(settings, DatasetConfig) and not settings.roles):
        program.refuse_changes()
    watcher = asyncio.create_task(program.watch())
    try:
        yield program
    finally:
        watcher.cancel()
        program.record()


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> set[str]:
    return {name for name in {*before, *now} if before.get(name) != now.get(name)}


def _with_first_values(now: dict[str, str], earlier: dict[str, str], outputs: list[str]) -> dict[str, str]:
    """Return the hashes, with each output as it was before the program first ran."""
    kept = {name: earlier[name] for name in outputs if name in earlier}
    return {name: value for name, value in now.items() if name not in outputs} | kept


def _entry_files(setup: Setup) -> Iterator[Path]:
    if isinstance(setup.env_config, FunctionConfig):
        setup.env_config.functions()  # imports their modules
    if isinstance(settings := setup.env_config, CommandConfig):
        yield from settings.entry_files()
    for function in [setup.builder, *map(loaded_function, (setup.config.env_config or {}).values())]:
        module = function and inspect.getmodule(getattr(function, "func", function))
        if (file := getattr(module, "__file__", None)) and is_users(Path(file).absolute()):
            yield Path(file).absolute()


def _variables(setup: Setup) -> dict[str, str]:
    if isinstance(settings := setup.env_config, FunctionConfig):
        functions = {"env_config.program": settings.program, "env_config.metric": settings.metric}
        return {
            f"{name} in {key}" if name else key: checksum
            for key, function in functions.items()
            for name, checksum in checksums_in_memory(loaded_function(function)).items()
        }
    names = setup.env_config.pass_env if isinstance(setup.env_config, ProgramConfig) else []
    values = {name: os.environ.get(name, "") for name in names}
    return {
        f"${name}": checksum_of(value) for name, value in values.items() if not secrets_among({name: value})
    }


def _is_config(file: Path) -> bool:
    with suppress(OSError):
        if file.suffix in (".yaml", ".yml", ".json") and file.stat().st_size <= MAX_TEXT_BYTES:
            return b"llm_clients" in file.read_bytes()
    return False


def _hash(file: Path) -> str:
    """Hash a file. Of the running script only the definitions count, since the rest holds its settings."""
    try:
        if str(file) == getattr(sys.modules["__main__"], "__file__", None):
            body = ast.parse(file.read_bytes()).body
            code = [ast.dump(node) for node in body if hasattr(node, "name") and node.name != "main"]
            return digest(code)
        with file.open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()[:16]
    except (OSError, SyntaxError):
        return "unreadable"
