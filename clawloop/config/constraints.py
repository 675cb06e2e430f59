"""`constraints`: the floors and ceilings that an agent's metrics must keep to."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema, model_validator

from clawloop.config.fields import Section, Text

COSTS = ("output_tokens", "usd")
"""The metrics that every episode has, beside its grader's. They count the agent's own calls."""

_RELATIVE = re.compile(r"baseline(?:([+-]\d*\.?\d+)(%?))?")


def _check_bound(value: object) -> float | str:
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    if isinstance(value, str) and _RELATIVE.fullmatch(text := value.replace(" ", "")):
        return text
    raise ValueError(f"must be a number, or like baseline, baseline-0.05 or baseline+20%, not {value!r}")


Bound = Annotated[
    float | str,
    PlainValidator(_check_bound),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}]}),
]


class Constraint(Section):
    """The range of a metric's mean, over the tasks that report it."""

    min: Bound | None = None
    """The floor: a number, or one relative to the baseline's mean, like baseline or baseline-0.05."""
    max: Bound | None = None
    """The ceiling: a number, or one relative to the baseline's mean, like baseline or baseline+20%."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs min or max, like {min: baseline}")
        if isinstance(self.min, float) and isinstance(self.max, float) and self.min > self.max:
            raise ValueError("min is above max; swap them")
        return self


def _without_nulls(value: object) -> object:
    """An override can only replace a value, so null is how it removes one constraint, or all."""
    if isinstance(value, dict):
        return {metric: each for metric, each in value.items() if each is not None}
    return {} if value is None else value


Constraints = Annotated[dict[Text, Constraint], BeforeValidator(_without_nulls)]


class Limit(NamedTuple):
    """One side of a constraint."""

    metric: str
    side: Literal["min", "max"]
    bound: float | str

    def __str__(self) -> str:
        bound = self.bound if self.is_relative else f"{self.bound:,g}"
        return f"{self.metric} at {'least' if self.side == 'min' else 'most'} {bound}"

    @property
    def is_relative(self) -> bool:
        return isinstance(self.bound, str)

    @property
    def sign(self) -> int:
        """1 if more of the metric is safer, and -1 if less is."""
        return 1 if self.side == "min" else -1

    def given(self, baseline: float) -> float:
        """Return the bound as a number, for this value of the baseline's."""
        if not isinstance(self.bound, str):
            return self.bound
        match = _RELATIVE.fullmatch(self.bound)
        assert match
        return baseline + float(match[1] or 0) * (abs(baseline) / 100 if match[2] else 1)


def limits_of(constraints: Mapping[str, Constraint]) -> list[Limit]:
    return [
        Limit(metric, side, bound)
        for metric, constraint in constraints.items()
        for side in ("min", "max")
        if (bound := getattr(constraint, side)) is not None
    ]
