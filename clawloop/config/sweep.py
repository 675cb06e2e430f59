"""The settings of a search over configs."""

import json
import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    Tag,
    field_validator,
    model_validator,
)

from clawloop.config.fields import MAY_CHANGE, PositiveInt, Section
from clawloop.config.secrets import is_secret, without_secrets, without_url_passwords

MAX_TRIALS = 10_000
NAME = re.compile(r"\w[\w.-]{0,63}")
"""A valid study or environment name. Each is also used as a folder name."""

_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")
_NOT_A_SETTING = {
    "seed": "list seeds under sweep.seeds",
    "output_dir": "each run gets its own folder",
    "sweep": "a sweep cannot search itself",
}


class Range(Section):
    """Numbers from low to high, inclusive. Integers if low, high, step and the key's type all are."""

    low: int | float
    high: int | float
    step: int | float | None = None
    """The distance between values. A grid needs it, unless the values are integers."""
    log: bool = False
    """Sample each order of magnitude equally often."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        if self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("a log range must start above 0, and takes no step")
        if self.step is not None and not 0 < self.step <= self.high - self.low:
            raise ValueError("step must be more than 0, and at most high minus low")
        return self

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(number, float) for number in (self.low, self.high, self.step))

    @property
    def size(self) -> float:
        if self.step is None and not self.is_whole:
            return math.inf
        return int((_exact(self.high) - _exact(self.low)) / _exact(self.step or 1)) + 1

    @property
    def ends(self) -> list[int | float]:
        return [self.low, self.high] if self.size == math.inf else [self[0], self[int(self.size) - 1]]

    def __getitem__(self, index: int) -> int | float:
        value = _exact(self.low) + index * _exact(self.step or 1)
        return int(value) if self.is_whole else float(value)


def _exact(number: float) -> Decimal:
    return Decimal(str(number))  # so that three steps of 0.1 are 0.3


def _kind(value: object) -> str | None:
    if isinstance(value, Range) or (isinstance(value, dict) and value.keys() & {"low", "high"}):
        return "a range"
    return "a list" if isinstance(value, list) and value else None


Dimension = Annotated[
    Annotated[list[JsonValue], Tag("a list")] | Annotated[Range, Tag("a range")],
    Discriminator(
        _kind,
        custom_error_type="dimension",
        custom_error_message="must be choices like [2, 4] or a range like {low: 0, high: 1}, under a "
        "dotted key like playbook.max_edits",
    ),
]


def size_of(dimension: Dimension) -> float:
    return dimension.size if isinstance(dimension, Range) else len(dimension)


def shareable(value: Any) -> Any:
    """Return a copy that a study may store: with no key written out, and no password in a URL."""
    return without_url_passwords(without_secrets(value))


def label_of(value: JsonValue) -> str:
    """Return a value as the JSON text that a study stores."""
    return json.dumps(shareable(value), sort_keys=True, ensure_ascii=False)


class SweepConfig(Section):
    """The search that `clawloop sweep` runs. Other commands ignore it."""

    space: dict[str, Dimension]
    """Maps each dotted config key to a list of choices, or a range."""
    sampler: Literal["grid", "random", "tpe"] = "grid"
    """How points are chosen: grid tries each, random draws them, tpe moves towards good trials."""
    max_trials: Annotated[PositiveInt | None, Field(le=MAX_TRIALS), MAY_CHANGE] = None
    """The number of trials. Failed and pruned ones count, and retries do not. Unset, the whole grid."""
    environments: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """Maps a name of yours to the keys that differ from this config. Unset, only this environment."""
    seeds: list[NonNegativeInt] = Field(default_factory=list)
    """The seeds with which every trial runs each environment. Unset, only this config's seed."""
    prune: Annotated[bool, MAY_CHANGE] = False
    """End a trial whose runs so far are below the median of the finished trials at that stage."""
    heartbeat_seconds: PositiveFloat = 15.0
    """Seconds between a worker's heartbeats. After four are missed, its trial counts as lost."""
    max_retries: Annotated[NonNegativeInt, MAY_CHANGE] = 2
    """How many times a lost trial is retried."""

    @property
    def size(self) -> float:
        sizes = list(map(size_of, self.space.values()))
        return math.inf if math.inf in sizes else math.prod(sizes)

    @property
    def trials(self) -> int:
        return int(min(self.size, self.max_trials or MAX_TRIALS))

    @field_validator("space")
    @classmethod
    def _has_settings(cls, space: dict[str, Any]) -> dict[str, Any]:
        if not space:
            raise ValueError("is empty; name a key and its choices, like playbook.max_edits: [2, 4]")
        for key, dimension in space.items():
            _check_key(key)
            if key in ("env_type", "splits.seed"):
                raise ValueError(f"{key} would rank trials on different tasks; use sweep.environments")
            if isinstance(dimension, list) and len(set(map(label_of, dimension))) < len(dimension):
                raise ValueError(f"{key} has the same choice twice; keep one")
        return space

    @field_validator("environments")
    @classmethod
    def _has_names(cls, environments: dict[str, Any]) -> dict[str, Any]:
        for name, settings in environments.items():
            if not NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a folder; use up to 64 letters, digits, - and _")
            for key in settings:
                _check_key(key)
        return environments

    @field_validator("seeds")
    @classmethod
    def _are_distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("has the same seed twice; keep one")
        return seeds

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        endless = [key for key, dimension in self.space.items() if size_of(dimension) == math.inf]
        if self.sampler == "grid" and endless:
            raise ValueError(f"a grid needs a step for {endless[0]}; add one, or use sampler random or tpe")
        if self.max_trials is None and self.sampler != "grid":
            raise ValueError(f"sampler {self.sampler} needs max_trials; add it")
        if self.max_trials is None and self.size > MAX_TRIALS:
            raise ValueError(f"the grid has more than {MAX_TRIALS:,} points; shrink it, or use sampler tpe")
        if self.prune and len(self.environments) < 2 and len(self.seeds) < 2:
            raise ValueError("prune ends a trial between its runs, so it needs more seeds or environments")
        return self


def _check_key(key: str) -> None:
    parts = key.split(".")
    if not _KEY.fullmatch(key):
        raise ValueError(f"{key!r} is not a config key; write it like playbook.max_edits")
    if is_secret(parts[-1]):
        raise ValueError(f"{key} would be stored; put it inside a mapping, like {{model: …, api_key: …}}")
    if remedy := _NOT_A_SETTING.get(parts[0]):
        raise ValueError(f"{key} cannot be set here: {remedy}")
