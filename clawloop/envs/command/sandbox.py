"""Confining a program with bubblewrap. It sees the system, its own files and its episode's folder."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from clawloop.core.errors import ConfigError
from clawloop.core.processes import which
from clawloop.core.source_files import CODE_SUFFIXES, SourceFinder, paths_in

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
    """`programs` and `scripts` can be read, with what they need. `answers` never can."""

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
        """Return the words that confine a command to `root`. A task's check also sees what it names."""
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
        """Whether it is a file of tasks, or in a directory that stores episodes."""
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
    """Yield the words that cover each path, wherever a visible folder would show it."""
    for path in paths:
        for folder in visible:
            if path.exists() and path.is_relative_to(real := folder.resolve()):
                shown_at = str(folder / path.relative_to(real))
                yield from ("--tmpfs", shown_at) if path.is_dir() else ("--ro-bind", os.devnull, shown_at)
