"""Loading the `module:function` that a config names, and finding the files of a user's program."""

import ast
import fnmatch
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from clawloop.core.errors import ConfigError, describe

_NO_MODULE = "__python__"


class FunctionReference(str):
    """The `module:function` name of a function given from Python, which also holds the function.

    A stored config keeps the name alone. A lambda or closure has no module, so only this object can load it.
    """

    function: Callable[..., Any]

    @classmethod
    def to(cls, function: Callable[..., Any]) -> Self:
        module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "function")
        is_importable = getattr(sys.modules.get(module), name, None) is function
        reference = cls(f"{module if is_importable else _NO_MODULE}:{name.strip('<>')}")
        reference.function = function
        return reference

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a callable object may hold a model, a lock or state that its owner reads


def make_importable(folder: Path) -> None:
    """Let `folder` hold users' modules. It goes last, so it cannot shadow an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def module_folders(references: Iterable[object]) -> list[str]:
    """Return the folders that the `module:function` references among these were imported from."""
    names = [
        text.partition(":")[0].partition(".")[0]
        for text in references
        if isinstance(text, str) and ":" in text
    ]
    files = [Path(file) for name in names if (file := getattr(sys.modules.get(name), "__file__", None))]
    return sorted({str(file.parents[file.stem == "__init__"]) for file in files})


def loaded_function(value: object) -> object:
    """Return the function of an already imported `module:function`, or None for any other value."""
    if not isinstance(value, str):
        return None
    module, _, name = value.partition(":")
    found = getattr(value, "function", None) or getattr(sys.modules.get(module), name.partition(".")[0], None)
    return found if callable(found) else None


def import_function(reference: str, key: str = "env_config.grader") -> Callable[..., Any]:
    if isinstance(reference, FunctionReference):
        return reference.function
    module, _, name = reference.partition(":")
    make_importable(Path.cwd())
    importlib.invalidate_caches()
    try:
        function: object = reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        if module in (_NO_MODULE, "__main__"):
            raise ConfigError(
                f"{reference!r} was defined in a notebook or script, and a run stores no code. From Python, "
                f"pass the function again: in the config, or as the override {{'{key}': function}}. "
                f"Or put it in a module, and add {key}=module:function"
            ) from None
        raise ConfigError(
            f"cannot load {reference!r} ({describe(error)}); write module:function, with the module "
            "installed, in the working directory or beside the config"
        ) from error
    if not callable(function):
        raise ConfigError(f"{reference!r} is not a function")
    return function


def source_of(function: Any) -> list[object]:
    """Return what identifies a function: its module's source, its own, and its closure's plain values."""
    parts: list[object] = []
    with suppress(OSError, TypeError):  # a notebook's module has no text
        parts.append(inspect.getsource(inspect.getmodule(function) or function))
    try:
        parts.append(inspect.getsource(function))
        values = inspect.getclosurevars(function).nonlocals.values()
    except (OSError, TypeError, ValueError):
        return [*parts, repr(function)]
    return [*parts, *(value for value in values if isinstance(value, str | int | float))]


CODE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".lua", ".php")
MAX_TEXT_BYTES = 2**20

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml")
_MAX_FOLDER_FILES = 500
_NOT_USERS = (Path(__file__).parents[1], Path(os.__file__).parent)
"""The folders of clawloop and of the standard library."""
_PATH = re.compile(r"""(?<=["'`])[\w-]{1,200}(?=["'`])|[\w*-]{0,200}[./][\w./*-]{1,200}""")
"""A quoted word, or a word with a dot or a slash in it."""


class Mentions(NamedTuple):
    modules: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()


class SourceFinder:
    """One search for a program's files. It caches folder listings, so make a new one to see changes."""

    def __init__(self, is_left_out: Callable[[Path], bool] = lambda path: False) -> None:
        self._is_left_out, self._names_in = is_left_out, cache(_names_in)
        self._import_folders = [Path(folder).absolute() for folder in sys.path]

    def files_of(self, entries: Iterable[Path]) -> set[Path]:
        """Return the entry files, and each file of the user's that they import or name, directly or not."""
        found: set[Path] = set()
        for entry in entries:
            queue = [entry]
            while queue:
                if (file := queue.pop()) in found or self._is_left_out(file):
                    continue
                found.add(file)
                modules, paths = _mentions(file)
                folders = [*dict.fromkeys([file.parent, entry.parent])]
                queue += (each for module in modules for each in self.module_files(module, folders))
                queue += (each for path in paths for folder in folders for each in self._named(path, folder))
        return found

    def module_files(self, module: str, folders: list[Path]) -> list[Path]:
        """Return the user's files that importing a module runs. A relative name starts in `folders[0]`."""
        parts = module.lstrip(".").split(".")
        if level := len(module) - len(module.lstrip(".")):
            folders = [folders[0], *folders[0].parents][level - 1 : level]
        elif parts[0] in sys.stdlib_module_names:
            return []
        else:
            folders = [*folders, *self._import_folders]
        for folder in folders:
            if not self._names_in(folder).isdisjoint((parts[0], f"{parts[0]}.py")):
                packages = [folder.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                files = (file for path in packages for file in (Path(f"{path}.py"), path / "__init__.py"))
                if existing := [file for file in files if file.name in self._names_in(file.parent)]:
                    return existing if is_users(folder / parts[0]) else []
        return []

    def _named(self, word: str, folder: Path) -> Iterator[Path]:
        """Yield the files that a word may stand for: a file, a script, a folder's, or those of a pattern."""
        word = word.removeprefix(str(folder)).lstrip("/")  # also the rest of f"{HERE}/prompt.txt"
        if re.fullmatch(r"\.\w+", word):  # the rest of f"{language}.txt"
            word = f"*{word}"
        parent, _, name = word.rstrip("/").rpartition("/")
        start = Path(os.path.normpath(folder / parent)) if parent else folder
        if "*" in name:
            names = sorted(fnmatch.filter(self._names_in(start), name))[:_MAX_FOLDER_FILES]
        else:
            names = [name, *(name + suffix for suffix in CODE_SUFFIXES if parent)]
        for path in (start / each for each in names if each in self._names_in(start)):
            if path.is_file():
                yield path
            elif not folder.is_relative_to(path):  # a folder's code counts only if it is imported or named
                files = (file for file in self._files_under(path) if file.suffix not in CODE_SUFFIXES)
                yield from islice(files, _MAX_FOLDER_FILES)

    def _files_under(self, folder: Path) -> Iterator[Path]:
        names = self._names_in(folder)
        if "pyvenv.cfg" not in names and is_users(folder) and not self._is_left_out(folder):
            for path in (folder / name for name in sorted(names)):
                if path.is_file():
                    yield path
                elif not path.is_symlink():
                    yield from self._files_under(path)


@lru_cache(maxsize=4096)
def is_users(path: Path) -> bool:
    """Whether a path lies outside Python, installed packages and clawloop."""
    is_installed = not {"site-packages", "dist-packages", "node_modules"}.isdisjoint(path.parts)
    return not (is_installed or any(path.is_relative_to(folder) for folder in _NOT_USERS))


def paths_in(text: str) -> set[str]:
    """Return the words of a text that may name a file or a folder."""
    return {word for word in _PATH.findall(text) if re.search(r"\w", word)}


def _names_in(folder: Path) -> frozenset[str]:
    with suppress(OSError, ValueError):
        names = os.listdir(folder)  # noqa: PTH208
        return frozenset(name for name in names if not name.startswith((".", "__pycache__")))
    return frozenset()


def _mentions(file: Path) -> Mentions:
    with suppress(OSError):
        may_be_code = file.suffix in ("", *CODE_SUFFIXES, *_SETTINGS_SUFFIXES)
        if may_be_code and file.is_file() and (stat := file.stat()).st_size <= MAX_TEXT_BYTES:
            return _read_mentions(file, stat.st_mtime_ns, stat.st_size)
    return Mentions()


@lru_cache(maxsize=1024)
def _read_mentions(file: Path, *stamp: int) -> Mentions:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if file.suffix == ".py" or re.match(r"#!.*python", text):
        with suppress(SyntaxError, ValueError, RecursionError):
            return _python_mentions(ast.parse(text))
    return Mentions(paths=frozenset(paths_in(text) if file.suffix or text.startswith("#!") else ()))


def _python_mentions(tree: ast.AST) -> Mentions:
    modules, paths, docstrings = set[str](), set[str](), set[ast.AST]()
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                modules.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                package = "." * node.level + (f"{node.module}." if node.module else "")
                modules.update(package + alias.name for alias in node.names)
            case ast.Expr(value=ast.Constant() as docstring):
                docstrings.add(docstring)
            case ast.Constant(value=str(text)) if node not in docstrings:
                paths |= paths_in(f'"{text}"')
                if re.fullmatch(r"[\w ./-]{1,200}\.\w+", text):  # a name with spaces
                    paths.add(text)
    return Mentions(frozenset(modules), frozenset(paths))
