"""A sweep as stored in its study, without API keys, and the checks that keep its trials comparable."""

import copy
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, JsonValue

from clawloop.config.budget import BudgetConfig
from clawloop.config.check import as_data, check, nested_types, references_of
from clawloop.config.draft import (
    Draft,
    apply_override,
    dotted,
    escape,
    read_unresolved,
    resolve_draft,
)
from clawloop.config.fields import Origin, anchor
from clawloop.config.secrets import env_reference, is_secret, secrets_in, without_url_passwords
from clawloop.config.stored import differences
from clawloop.config.sweep import NAME, Range, SweepConfig, label_of, shareable, size_of
from clawloop.config.tree import KeyPath, leaves, map_strings, with_values
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.core.hiding import without_passwords
from clawloop.core.imports import make_importable
from clawloop.data.files import data_files
from clawloop.launch.resume import changed_keys
from clawloop.launch.validation import Setup, check_draft, roles_of
from clawloop.runs.layout import PLAYBOOK, is_run
from clawloop.runs.migrations import STUDY_REVISION, upgrade_trial_config
from clawloop.runs.result import Stored
from clawloop.runs.writer import RUNS_FOLDER
from clawloop.sweep.records import FORMAT, Params, as_budget, caps_of, describe_params, share_of

MAX_PROBLEMS = 20

_SPACE = ("sweep", "space")


class Run(NamedTuple):
    environment: str
    seed: int

    def __str__(self) -> str:
        return f"{self.environment}-seed{self.seed}"


class Definition(Stored):
    format: int = FORMAT
    revision: int = 1
    """The revision of the defaults that its documents were written for."""
    id: str
    """A random id that tells this study's folders from those of an earlier one with its name."""
    name: str
    home: str
    """Where the runs go, on machines that have this folder."""
    folder: str
    """Where the config's relative paths start, on machines that have this folder."""
    overridden: list[str]
    documents: dict[str, dict[str, Any]]
    """Each environment's config, with `${…}` unresolved: no variable's value is stored."""
    settings: SweepConfig
    seed: int
    inputs: dict[str, str] = Field(default_factory=dict)
    """Digests of the input files, as the study's trials found them."""
    references: list[str] = Field(default_factory=list)
    """The choices in the space that are a `${…}`, for each worker to resolve. Any other text is literal."""
    budget: BudgetConfig | None = None
    """The budget of the whole sweep. None in a study of the first release, where each run has its own."""
    share: BudgetConfig = Field(default_factory=BudgetConfig)
    """Each run's share of the budget."""

    @property
    def shares(self) -> int:
        """The number of budget shares: one for each run of each trial, and of the winner's test."""
        return (self.settings.trials + 1) * len(self.runs)

    @property
    def runs(self) -> list[Run]:
        """A trial's runs, seed by seed, so that pruning sees every environment as early as possible."""
        return [Run(name, seed) for seed in self.settings.seeds for name in self.documents]

    @property
    def first_runs(self) -> list[Run]:
        """One run for each environment, with the first seed."""
        return [Run(name, self.settings.seeds[0]) for name in self.documents]

    @property
    def literal_keys(self) -> list[str]:
        """Config keys with a literal secret, which is not stored and so is unknown to other workers."""
        found = [*map(secrets_in, self.documents.values()), secrets_in(as_data(self.settings.space))]
        keys = {dotted(path) for some in found for path, key in some if not env_reference(key)}
        for settings in (*self.documents.values(), as_data(self.settings.space)):
            stored = dict(leaves(without_url_passwords(settings)))
            keys |= {dotted(path) for path, leaf in leaves(settings) if stored[path] != leaf}
        return sorted(keys)

    def stored(self) -> dict[str, Any]:
        data: dict[str, Any] = shareable(self.model_dump(mode="json"))
        return data

    def setup(self, params: Params, run: Run) -> Setup:
        folder = Path(self.folder) if Path(self.folder).is_dir() else Path.cwd()
        make_importable(folder)
        document = copy.deepcopy(self.documents[run.environment]) | {"seed": run.seed}
        draft = Draft(document, Origin(folder, frozenset(self.overridden)))
        for key in sorted(params, key=lambda key: key.count(".")):
            _set(draft, key, map_strings(self._with_secrets(key, params[key]), self._as_text, (key,)))
        setup = check_draft(upgrade_trial_config(resolve_draft(draft), self.revision, roles_of))
        if not setup.config.splits.has_test:
            key, remedy = ("folds", "remove it") if setup.config.splits.folds else ("test", "raise it")
            raise ConfigError(f"splits.{key}: a sweep needs test tasks that no trial has seen; {remedy}")
        if setup.config.splits.seed is None:  # or one seed's val would hold another's test tasks
            setup.config.splits.seed = self.seed
        for name, cap in caps_of(self.budget).items() if self.budget else ():
            if getattr(setup.config.budget, name) == cap:  # else the space or the environment caps this run
                setattr(setup.config.budget, name, getattr(self.share, name))
        return setup

    def grid_point(self, number: int) -> Params:
        """Return the grid's point with this number. The last key changes fastest."""
        point: Params = {}
        for key, dimension in reversed(self.settings.space.items()):
            number, index = divmod(number, int(size_of(dimension)))
            point[key] = shareable(dimension[index])
        return dict(reversed(point.items()))

    def probes(self) -> list[Params]:
        """Return points that together cover every choice and both ends of every range."""
        values = {
            key: shareable(dimension.ends if isinstance(dimension, Range) else dimension)
            for key, dimension in self.settings.space.items()
        }
        first = {key: options[0] for key, options in values.items()}
        return [first, *(first | {key: value} for key, options in values.items() for value in options[1:])]

    def _with_secrets(self, key: str, value: JsonValue) -> JsonValue:
        choices = self.settings.space[key]
        if isinstance(choices, Range):
            return value
        return next(choice for choice in choices if label_of(choice) == label_of(value))

    def _as_text(self, path: KeyPath, text: str) -> str:
        """Escape a value of the space, which is already resolved unless it reads the environment."""
        is_reference = is_secret(path[-1], text) or without_passwords(text) in self.references
        return text if is_reference else escape(text)


def read_definition(file: Path, overrides: Sequence[str] = (), name: str | None = None) -> Definition:
    """Read a sweep from a config.

    Raises one `ConfigError` for all the problems that the space's keys and values would cause.
    """
    raw = read_unresolved(file, overrides)
    config, origin = check_draft(resolve_draft(copy.deepcopy(raw))).config, raw.origin
    if config.sweep is None or origin is None:
        raise ConfigError(f"sweep: {file} has none; add one, like sweep: {{space: {{n_iterations: [2, 4]}}}}")
    if not NAME.fullmatch(name := name or _as_name(file.stem)):
        raise ConfigError(f"--study: {name!r} cannot name a folder; use up to 64 letters, digits, - and _")
    base = {key: value for key, value in raw.data.items() if key not in ("sweep", "output_dir")}
    changes = _environments(raw.data, config.sweep.environments) or {_as_name(config.env_type): {}}
    home = config.output_dir or RUNS_FOLDER / f"sweep-{name}"
    written = {key[2:]: each.text for key, each in references_of(config).items() if key[:2] == _SPACE}
    definition = Definition(
        revision=STUDY_REVISION,
        id=secrets.token_hex(3),
        name=name,
        home=str(expand_home(home).absolute()),
        folder=str(origin.folder),
        overridden=sorted(origin.overridden & _strings_in(raw.data)),
        documents={label: _changed(base, change) for label, change in changes.items()},
        settings=config.sweep.model_copy(
            update={
                "space": with_values(config.sweep.space, written),
                "environments": {label: {} for label in changes},
                "seeds": config.sweep.seeds or [config.seed],
            }
        ),
        seed=config.seed,
        references=[*map(without_passwords, written.values())],
        budget=config.budget,
    )
    definition.share = share_of(config.budget, definition.shares)
    _refuse_bad_points(definition, definition.probes())
    _widen_to_floats(definition)
    if definition.settings.sampler == "grid":
        _refuse_bad_points(definition, map(definition.grid_point, range(definition.settings.trials)))
    return definition


def _environments(raw: dict[str, Any], names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the environments' overrides with `${…}` unresolved, since they are stored."""
    try:
        return {name: dict(raw["sweep"]["environments"][name]) for name in names}
    except (TypeError, ValueError):
        raise ConfigError(
            "sweep.environments: a ${…} cannot stand for a whole environment; write its keys out"
        ) from None


def _refuse_bad_points(definition: Definition, points: Iterable[Params]) -> None:
    problems: dict[str, str] = {}
    for params in points:
        for run in definition.first_runs:
            try:
                definition.setup(params, run)
            except ConfigError as error:
                where = f" in {run.environment}" if len(definition.documents) > 1 else ""
                for problem in error.problems:
                    problems.setdefault(problem, f"sweep{where}, at {describe_params(params)}: {problem}")
        if len(problems) >= MAX_PROBLEMS:
            break
    if problems:
        raise ConfigError(*problems.values())


def _widen_to_floats(definition: Definition) -> None:
    """Make an integer range continuous if its key is a float, like a temperature from 0 to 1."""
    settings = definition.settings
    config = as_data(definition.setup(definition.probes()[0], definition.runs[0]).config)
    for key, dimension in settings.space.items():
        if isinstance(dimension, Range) and dimension.is_whole:
            value = reduce(
                lambda node, k: node.get(k) if isinstance(node, dict) else None, key.split("."), config
            )
            if isinstance(value, float):
                settings.space[key] = dimension.model_copy(update={"low": float(dimension.low)})
    draft = Draft({})
    check(SweepConfig, as_data(settings), draft, ("sweep",))
    if draft.problems:
        raise ConfigError(*draft.problems)


def _changed(document: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    draft = Draft(copy.deepcopy(document))
    if changes.get("env_type", document["env_type"]) != document["env_type"]:
        draft.data.pop("env_config", None)
    for key, value in changes.items():
        _set(draft, key, value)
    if draft.problems:
        raise ConfigError(*draft.problems)
    return draft.data


def _set(draft: Draft, key: str, value: JsonValue) -> None:
    apply_override(draft, f"{key}={json.dumps(value, ensure_ascii=False)}")


def _strings_in(data: dict[str, Any]) -> set[str]:
    """Return every string that is not a secret."""
    strings: set[str] = set()
    map_strings(data, lambda path, text: None if is_secret(path[-1], text) else strings.add(text))
    return strings


def _as_name(text: str) -> str:
    return "".join(char if char.isalnum() or char == "_" else "-" for char in text).strip("-")[:64] or "sweep"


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
    """Raise if two results of `input_digests` differ. An input file may move, but not change."""
    edited = (label for label, now in found.items() if expected.get(label, now) != now)
    _refuse((label.split()[0] for label in edited), "other contents of this file")


def input_digests(definition: Definition) -> dict[str, str]:
    """Return digests of the input files on this machine, by config key, environment and probe."""
    contents_of = cache(_contents)
    return {
        f"{key} {run.environment} {number}": contents
        for number, params in enumerate(definition.probes())
        for run in definition.first_runs
        for key, path in _input_paths(definition.setup(params, run))
        if (contents := contents_of(path)) is not None
    }


def _input_paths(setup: Setup) -> Iterator[tuple[str, Path | None]]:
    """Yield the input paths by key. Only an `InputPath` counts, since the runs may write to any other."""
    start = setup.config.playbook.start_from
    yield "playbook.start_from", Path(start, PLAYBOOK if is_run(Path(start)) else "") if start else None
    for name, field in type(setup.env_config).model_fields.items() if setup.env_config else ():
        marks = (*field.metadata, *nested_types(field.annotation))
        if name.endswith("path") and any(getattr(mark, "func", None) is anchor for mark in marks):
            path = getattr(setup.env_config, name)
            yield f"env_config.{name}", path and Path(path)


def _contents(path: Path | None) -> str | None:
    """Return a digest of a file, or of a folder's data files.

    None if it cannot be read: its run will say why.
    """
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
