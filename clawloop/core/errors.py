"""The exception types, grouped by how a run reacts to them."""

import difflib
import importlib.util
import json
from collections.abc import Iterable

from clawloop.core.hiding import hidden


class ClawloopError(Exception):
    """An error whose message is all that the user needs: it is shown without a traceback."""


class ConfigError(ClawloopError, ValueError):
    """Bad config or input, found before anything is paid for. Exit 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"{len(self.problems)} problems:", *self.problems])


class MissingFile(ConfigError):
    """An input file is not there. A run that has stored its tasks can go on without it."""


class EpisodeError(ClawloopError):
    """One episode cannot be scored. The run goes on without it."""


class RunStopped(ClawloopError):
    """The run must stop. Episodes that this cuts short are not recorded."""


class RunFailed(RunStopped):
    """The run failed, as on a wrong key, a dead server or a full disk. Exit 1; it can be resumed."""


class BudgetExhausted(RunStopped):
    """The next call would exceed the budget."""


def describe(error: BaseException) -> str:
    """Return an error as one line that is safe to store. Our own errors are shown without a class name."""
    return hidden(str(error) if isinstance(error, ClawloopError) else f"{type(error).__name__}: {error}")


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the nearest valid one, or all of them if none is near."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise `ConfigError` with the install command if any module is missing. Imports none of them."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ConfigError(f"{purpose} needs {', '.join(missing)}: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return the pip command that adds an extra to this copy of clawloop, from wherever it was installed.

    The bare name is never used: on a package index it is not ours.
    """
    from importlib.metadata import distributions  # slow to import

    installed = next(iter(distributions(name="clawloop")), None)
    match json.loads((installed and installed.read_text("direct_url.json")) or "{}"):
        case {"url": url, "dir_info": {"editable": True}}:
            return f'pip install --editable "{url}[{extra}]"'
        case {"url": url, "vcs_info": {"vcs": vcs, "commit_id": commit}}:
            return f'pip install "clawloop[{extra}] @ {vcs}+{url}@{commit}"'
        case {"url": url}:
            return f'pip install "clawloop[{extra}] @ {url}"'
    return f'pip install ".[{extra}]", in a clone of clawloop'
