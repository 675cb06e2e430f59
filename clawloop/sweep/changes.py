"""Refusing whatever would make a study's trials incomparable: another config, or other data."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from clawloop.config.budget import BudgetConfig
from clawloop.config.check import nested_types
from clawloop.config.fields import anchor
from clawloop.config.stored import differences
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.data.files import data_files
from clawloop.launch.resume import changed_keys
from clawloop.launch.validation import Setup
from clawloop.runs.layout import PLAYBOOK, is_run
from clawloop.sweep.definition import Definition
from clawloop.sweep.spending import as_budget, caps_of


def refuse_changes(earlier: Definition, now: Definition, *, has_runs: bool = True) -> None:
    keys = list(differences(earlier.settings, now.settings, ("sweep",)))
    if list(earlier.settings.space) != list(now.settings.space):
        keys.append("sweep.space")
    if list(earlier.documents) != list(now.documents):
        keys.append("sweep.environments")
    for run in [] if keys else now.first_runs:
        old, new = (each.setup(now.probes()[0], run) for each in (earlier, now))
        keys += changed_keys(old, new)
        # A single run may be given more of these, but then trials could not be compared.
        keys += ["n_iterations"] * (old.config.n_iterations != new.config.n_iterations)
        may_set_budget = earlier.budget is not None and not (has_runs and caps_of(earlier.budget))
        keys += ["budget"] * (old.config.budget != new.config.budget and not may_set_budget)
    _refuse(keys, "another value")


def keep_shares(earlier: Definition, now: Definition) -> None:
    """Give later runs the caps that the earlier ones had. A larger budget then pays for more of them."""
    if earlier.budget is None:
        now.budget, now.share = None, BudgetConfig()
    else:
        now.share = as_budget(caps_of(now.share) | caps_of(earlier.share))


def refuse_edits(expected: Mapping[str, str], found: Mapping[str, str]) -> None:
    """Compares two results of `input_digests`. An input file may move, but not change."""
    edited = (label for label, now in found.items() if expected.get(label, now) != now)
    _refuse((label.split()[0] for label in edited), "other contents of this file")


def input_digests(definition: Definition) -> dict[str, str]:
    """Digests of the input files on this machine, by config key, environment and probe."""
    contents_of = cache(_contents)
    return {
        f"{key} {run.environment} {number}": contents
        for number, params in enumerate(definition.probes())
        for run in definition.first_runs
        for key, path in _input_paths(definition.setup(params, run))
        if (contents := contents_of(path)) is not None
    }


def _input_paths(setup: Setup) -> Iterator[tuple[str, Path | None]]:
    """Only each `…path` that is declared an `InputPath`: the runs may write to any other."""
    start = setup.config.playbook.start_from
    yield "playbook.start_from", Path(start, PLAYBOOK if is_run(Path(start)) else "") if start else None
    for name, field in type(setup.env_config).model_fields.items() if setup.env_config else ():
        marks = (*field.metadata, *nested_types(field.annotation))
        if name.endswith("path") and any(getattr(mark, "func", None) is anchor for mark in marks):
            path = getattr(setup.env_config, name)
            yield f"env_config.{name}", path and Path(path)


def _contents(path: Path | None) -> str | None:
    """A digest of a file, or of a folder's data files. None if it cannot be read: its run will say why."""
    if path is None:
        return "unset"
    try:
        if not path.is_dir():
            return _hash(path) if path.is_file() else None
        return digest({file.relative_to(path).as_posix(): _hash(file) for file in data_files(path)})
    except OSError:
        return None


def _hash(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:16]


def _refuse(keys: Iterable[str], what: str) -> None:
    remedy = "restore it, or start another study with --study and output_dir"
    if problems := [f"{key}: the study's trials ran with {what}; {remedy}" for key in dict.fromkeys(keys)]:
        raise ConfigError(*problems)
