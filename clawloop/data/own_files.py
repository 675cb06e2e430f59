"""Reading the files of `playbook.files`, and naming them as a patch does."""

import os
from collections.abc import Sequence
from pathlib import Path

from clawloop.agent.files import SourceFile
from clawloop.core.errors import ConfigError
from clawloop.core.files import reading, too_large
from clawloop.core.imports import CODE_SUFFIXES

MAX_BYTES = 2**18
_WITH_SYNTAX = (*CODE_SUFFIXES, ".json", ".yaml", ".yml", ".toml", ".ipynb")
"""A line that is added to a prompt in such a file could break the file."""


def read_files(paths: Sequence[str]) -> tuple[SourceFile, ...]:
    """Return the files, each named by its path in their repository, or outside one from the cwd.

    A link stands for its target, since that is what a patch changes.
    """
    files = [*dict.fromkeys(Path(path).resolve() for path in paths)]
    texts = [*map(read_source, files)]
    if len(roots := set(map(repository_of, files))) > 1:
        raise ConfigError("playbook.files: one patch cannot span repositories; name the files of one")
    if not (root := next(iter(roots), None)):
        root = Path(os.path.commonpath([Path.cwd(), *(file.parent for file in files)]))
    if twin := next((file for n, file in enumerate(files) if texts[n] in texts[:n]), None):
        raise ConfigError(f"playbook.files: {twin} has the text of another, so no request tells them apart")
    return tuple(
        SourceFile(f.relative_to(root).as_posix(), text) for f, text in zip(files, texts, strict=True)
    )


def read_source(path: Path) -> str:
    """Return a file's exact text. Only UTF-8 reads the same to git and to every agent."""
    if path.name.lower().endswith(_WITH_SYNTAX):
        raise ConfigError(
            f"playbook.files: {path} is code or data; move its prompt to a text file, and name that"
        )
    with reading(path), path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large(path, MAX_BYTES)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"playbook.files: {path} is not UTF-8 text; save it as UTF-8")
    if "\r" in text and "\n" not in text:
        raise ConfigError(f"playbook.files: {path} is one line to git; save it with LF or CRLF line ends")
    if not any(map(str.isalpha, text)):
        raise ConfigError(f"playbook.files: {path} has no words to recognise it by; write a line in it")
    return text


def repository_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)


def in_workspace(paths: Sequence[str]) -> dict[str, str]:
    """Return each file's text by its path in a workspace, where a coding agent looks for it.

    The workspace stands for the folder that holds them all, and their `skills` or hidden folders.
    """
    files, projects = [*map(Path, paths)], []
    for file in files:
        folder = next((each.parent for each in file.parents[:3] if each.name == "skills"), file.parent)
        projects.append(folder.parent if folder.name.startswith(".") else folder)
    return {file.relative_to(os.path.commonpath(projects)).as_posix(): read_source(file) for file in files}
