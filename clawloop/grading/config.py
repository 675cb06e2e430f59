"""The registry of graders, and the `env_config` keys that choose one."""

import re
from contextlib import suppress
from pkgutil import resolve_name
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, field_validator, model_validator

from clawloop.config.fields import Section, Text, TextOrFunction
from clawloop.config.llm import Role
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.imports import import_function
from clawloop.data.rows import as_text
from clawloop.grading.auto import AUTO, Choice
from clawloop.grading.base import Grader
from clawloop.grading.custom import CustomGrader, judge_parameter
from clawloop.grading.regex import compile_pattern
from clawloop.llm.factory import Clients

GRADERS_VERSION = 2
"""Raise it when a built-in grader changes a grade."""
GRADERS = {
    "exact": "clawloop.grading.exact:ExactGrader",
    "label": "clawloop.grading.label:LabelGrader",
    "choice": "clawloop.grading.choice:ChoiceGrader",
    "fields": "clawloop.grading.fields:FieldsGrader",
    "contains": "clawloop.grading.contains:ContainsGrader",
    "number": "clawloop.grading.number:NumberGrader",
    "regex": "clawloop.grading.regex:RegexGrader",
    "json": "clawloop.grading.json:JsonGrader",
    "judge": "clawloop.grading.judge:JudgeGrader",
}

Label = Annotated[
    Text, BeforeValidator(lambda label: as_text(label) if isinstance(label, int | float) else label)
]
"""YAML reads some labels as numbers or booleans."""


class GraderConfig(Section):
    grader: TextOrFunction = Field(
        default=AUTO,
        description=f"auto, which chooses from the answers; {', '.join(GRADERS)}; "
        "or your own module:function (from Python, the function itself).",
    )
    labels: Annotated[list[Label], Field(min_length=2)] | None = None
    """For label: every label that a reply may choose. Unset, the distinct answers in the data."""
    tolerance: NonNegativeFloat | None = None
    """For number: the largest accepted difference from the answer."""
    pattern: Text | None = None
    """For regex: its first group extracts the answer from a reply. Unset, each row's answer is a pattern."""
    rubric: Text | None = None
    """For judge: describes a good reply. With a rubric, rows need no answer."""

    @field_validator("grader")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in (known := (AUTO, *GRADERS)) and not re.fullmatch(r"[\w.]+:[\w.]+", name):
            raise ValueError(f"unknown grader {name!r}; {did_you_mean(name, [*known, 'module:function'])}")
        return name

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            compile_pattern(pattern)
        return pattern

    @model_validator(mode="after")
    def _options_fit_grader(self) -> Self:
        for option in self._options():
            users = [name for name in GRADERS if option in _grader_class(name).__dataclass_fields__]
            if self.grader == AUTO:
                self.grader = users[0]
            if self.grader not in users:
                only = " or ".join(users)
                raise ValueError(f"{option} is only used by grader: {only}; set that, or remove {option}")
        return self

    @property
    def is_custom(self) -> bool:
        return self.grader not in (AUTO, *GRADERS)

    @property
    def roles(self) -> tuple[Role, ...]:
        """The clients that the grader is known to call."""
        if self.is_custom:
            with suppress(ConfigError):  # it is reported when the grader is made
                return ("judge",) if judge_parameter(import_function(self.grader)) else ()
        return _grader_class(self.grader).roles if self.grader in GRADERS else ()

    @property
    def optional_roles(self) -> tuple[Role, ...]:
        """The judge of a user's function. A stored one cannot always be imported to see if it takes one."""
        return ("judge",) if self.is_custom else ()

    @property
    def needs_answer(self) -> bool:
        return not self.is_custom and self.rubric is None

    def choose_grader(self) -> Choice:
        """Read the answers, and return the grader that `auto` stands for."""
        raise NotImplementedError

    def settled(self) -> Self:
        """Return these settings with `auto` replaced by its choice."""
        return (
            self.model_copy(update={"grader": self.choose_grader().grader}) if self.grader == AUTO else self
        )

    def make_grader(self, clients: Clients) -> Grader:
        if self.is_custom:
            return CustomGrader(self.grader, clients)
        return _grader_class(self.grader)(clients=clients, **self._options())

    def _options(self) -> dict[str, Any]:
        return self.model_dump(include=set(GraderConfig.model_fields) - {"grader"}, exclude_none=True)


def _grader_class(name: str) -> type[Grader]:
    grader: type[Grader] = resolve_name(GRADERS[name])
    return grader
