"""The temporary folder of one episode, and the bubblewrap sandbox that confines programs to it."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError
from clawloop.core.files import read_text
from clawloop.core.imports import CODE_SUFFIXES, SourceFinder, paths_in
from clawloop.core.messages import shorten
from clawloop.core.processes import Finished, run_program, which
from clawloop.envs.command.config import ProgramConfig
from clawloop.grading.fields import json_difference

_SYSTEM = [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store")]
_SETTINGS = [
    Path("/etc", name)
    for name in (
        *("alternatives", "ld.so.cache", "localtime", "passwd", "group", "nsswitch.conf", "hosts"),
        *("resolv.conf", "ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "os-release"),
    )
]
_PARTS_OF_INSTALL = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg", "ssl/cacert.pem", "ssl/cert.pem")
# The network is shared, since the model is reached over loopback.
_ISOLATION = "--unshare-all --share-net --die-with-parent --new-session --cap-drop ALL"
_OWN_FOLDERS = "--proc /proc --dev /dev --tmpfs /tmp"
_MOST_LINKS = 10


class Bubblewrap:
    """A sandbox that can read `programs`, `scripts` and their dependencies, but never `answers`."""

    def __init__(self, programs: Iterable[str], scripts: Iterable[Path], answers: Iterable[str]) -> None:
        self._answers = [Path(path).resolve() for path in answers]
        self._visible = self._needed_by(programs, scripts)
        self._bwrap = which("bwrap") or ""
        if problem := (self._problem() if self._bwrap else "bwrap is not on PATH"):
            raise ConfigError(
                f"env_config.sandbox: the agent cannot be confined here ({problem}). Install bubblewrap, "
                "which needs Linux with user namespaces. Or set env_config.sandbox: none, which lets the "
                "agent read and change all your files"
            )

    def prefix(self, root: Path, check: str = "") -> list[str]:
        """Return the bwrap command that confines a program to `root`.

        A check also sees the files it names.
        """
        named = [Path(word) for word in paths_in(check) if word.startswith("/") and Path(word).is_file()]
        programs = filter(None, map(which, re.findall(r"[\w./+-]+", check)))
        visible = sorted(self._visible | self._needed_by(programs, named))
        system = [path for path in (*_SYSTEM, *_SETTINGS) if path.exists()]
        # A project may lie inside the system's folders, as under /usr/src/app.
        private = [path for path in (Path.home(), Path.cwd()) if len(path.parts) > 3]
        words = [self._bwrap, *_ISOLATION.split(), *_OWN_FOLDERS.split(), *_shown(system)]
        words += [*_hidden(private, system), *_shown(visible), *_hidden(self._answers, [*system, *visible])]
        return [*words, "--bind", str(root), str(root), "--"]

    def _needed_by(self, programs: Iterable[str], scripts: Iterable[Path]) -> set[Path]:
        scripts = [script for script in scripts if script.is_file()]
        files = SourceFinder(self._holds_answers).files_of(scripts)
        packages = (folder / "node_modules" for script in scripts for folder in script.parents)
        installs = (path for program in programs for path in _install_of(Path(program)))
        paths = {path for path in (*files, *packages, *installs) if path.exists()}
        covered = {*paths, *(folder for folder in _SYSTEM if not Path.cwd().is_relative_to(folder))}
        return {path for path in paths if covered.isdisjoint(path.parents)}

    def _holds_answers(self, path: Path) -> bool:
        """Whether a path is a file of tasks, or lies in a directory that stores episodes."""
        is_task = any(map(path.resolve().is_relative_to, self._answers)) and path.suffix not in CODE_SUFFIXES
        return is_task or ((path if path.is_dir() else path.parent) / "episodes.jsonl").exists()

    def _problem(self) -> str | None:
        with tempfile.TemporaryDirectory(prefix="clawloop-") as root:
            argv = [*self.prefix(Path(root).resolve()), "/bin/sh", "-c", ":"]
            try:
                tried = subprocess.run(argv, capture_output=True, text=True, timeout=60, env={}, cwd=root)
            except (OSError, subprocess.TimeoutExpired) as error:
                return str(error)
        return (tried.stderr.strip() or "bwrap failed") if tried.returncode else None


def _install_of(program: Path, links: int = _MOST_LINKS) -> Iterator[Path]:
    """Yield what a program needs to run: its installation, and those of its link's target and interpreter."""
    yield program
    if program.parent.name == "bin":  # never the whole prefix, which may be the user's home
        yield from (program.parents[1] / part for part in _PARTS_OF_INSTALL)
    yield from (folder for folder in program.parents if folder.name == "node_modules")
    with suppress(OSError):
        if links and program.is_symlink():
            yield from _install_of(Path(os.path.normpath(program.parent / program.readlink())), links - 1)
        elif links:
            with program.open("rb") as file:
                shebang = re.match(rb"#! *(?:\S*/env +)?(\S+)", file.readline(300))
            if shebang and (interpreter := which(os.fsdecode(shebang[1]))):
                yield from _install_of(Path(interpreter), links - 1)


def _shown(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        yield from ("--ro-bind", str(path), str(path))


def _hidden(paths: Iterable[Path], visible: Sequence[Path]) -> Iterator[str]:
    """Yield the bwrap arguments that hide each path, wherever a visible folder would show it."""
    for path in paths:
        for folder in visible:
            if path.exists() and path.is_relative_to(real := folder.resolve()):
                shown_at = str(folder / path.relative_to(real))
                yield from ("--tmpfs", shown_at) if path.is_dir() else ("--ro-bind", os.devnull, shown_at)


MAX_FILE_BYTES = 16 * 2**20
_HARMLESS_VARIABLES = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
_QUOTE_CHARS = 400


class Workspace:
    def __init__(self, root: Path, config: ProgramConfig, bubblewrap: Bubblewrap | None) -> None:
        self.root = root
        self.folder = root / "workspace"
        """The programs' working directory, which holds the task's files."""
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
        """Return how a file differs from what the task expects, or None if it matches."""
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
