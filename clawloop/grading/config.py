"""The registry of graders, the `env_config` keys that choose one, and the choice that `auto` makes."""

import re
from contextlib import suppress
from pkgutil import resolve_name
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, field_validator, model_validator

from clawloop.config.fields import Text, TextOrFunction
from clawloop.config.llm import Role
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.imports import import_function
from clawloop.data.rows import Column, as_text, items_in, parsed
from clawloop.grading.base import CustomGrader, Grader, judge_parameter
from clawloop.grading.criteria import CriteriaConfig
from clawloop.grading.numerals import as_number
from clawloop.llm.factory import Clients

AUTO = "auto"

_SHORT_ANSWER_CHARS = 60
_MOST_NUMERIC_LABELS = 10
_SET_NAMES = ("tags", "labels", "topics", "categories", "genres")
_CODE = re.compile(r"0\d[\d ]*")
_CODE_NAME = re.compile("zip|code$|phone|version")
_LETTERED = r"(?s)(^|\s)\(?A[.)]\s.*\s\(?B[.)]\s"


class Choice(NamedTuple):
    grader: str
    reason: str
    other: str | None = None
    """Another grader that is plausible, and when it is the right one."""


_NO_ANSWERS = Choice("contains", "no row has an answer to choose by")


def choose_grader(answers: Column, inputs: Column | None, *, has_options: bool = False) -> Choice:
    """Return the grader that takes a right answer in any usual wording."""
    if has_options:
        if any(isinstance(value := parsed(answer), list) and len(value) > 1 for answer in answers.values):
            return Choice("labels", "some answers are several options", "choice, if any one will do")
        return Choice("choice", "the answer is one of the options")
    if not answers.values:
        return _NO_ANSWERS
    if answers.all_match(r"^\(?[A-J]\)?$") and inputs and inputs.all_match(_LETTERED):
        return Choice("choice", "each answer is the letter of an option in its input")
    if answers.all_are(dict):
        return Choice("fields", "each answer is an object: a reply earns credit for each field")
    if answers.all_are(list):
        are_alternatives = answers.name.endswith(".text") or answers.key in ("answers", "aliases")
        if are_alternatives and all(isinstance(value, list) and value for value in answers.values):
            return Choice("contains", "each row lists its right answers", "labels, if all are needed")
        if _are_sets(answers):
            return Choice("labels", "the answers are lists of labels", "json, if their order counts")
        if all(isinstance(value, list) or value.startswith(('["', "[]", "[{")) for value in answers.values):
            return Choice("json", "each answer is a list", "labels, if its order is free")
    # Beside single answers, a list names several right ones.
    each = Column(answers.name, [a for v in answers.values for a in (v if isinstance(v, list) else [v])])
    # A stray cell like #N/A is then refused by its row, and does not loosen the grading of all the others.
    strays = sum(count for text, count in each.counts.items() if not as_number(text))
    if strays <= max(len(each.values) // 50, len(each.values) > 5) and not _are_class_numbers(each):
        if any(map(_CODE.fullmatch, each.counts)) or _CODE_NAME.search(each.key) or _are_versions(each):
            return Choice("contains", "the answers are codes", "number, if 02 is 2 and 3.10 is 3.1")
        return Choice("number", "the answers are numbers", "contains, since some are not" if strays else None)
    if all(isinstance(value, str) for value in answers.values) and _are_sets(answers):
        return Choice("labels", "the answers list labels that recur", "label, if each answer is one label")
    if each.is_labels:
        return Choice("label", "the answers are labels that recur")
    if each.length <= _SHORT_ANSWER_CHARS:
        return Choice("contains", "the answers are short free text; exact is stricter")
    return Choice("judge", "the answers are long free text, so a model compares each reply with its own")


def _are_sets(answers: Column) -> bool:
    """Whether the answers are sets of labels that recur, and not single names that have a comma."""
    sets = list(map(items_in, answers.values))
    items = Column(answers.name, [item for each in sets for item in each])
    if not items.is_labels or any(len(set(each)) < len(each) for each in sets):
        return False
    combinations = {frozenset(each) for each in sets}
    are_mixed = sum(map(len, combinations)) > len(items.counts) and len(set(map(len, combinations))) > 1
    is_plural = answers.key in _SET_NAMES and max(map(len, sets)) > 1
    return are_mixed or is_plural or (answers.all_are(list) and not items.all_match(r"^[\d.-]+$"))


def _are_versions(answers: Column) -> bool:
    """Whether two answers differ only as 3.1 and 3.10 do."""
    return any(re.fullmatch(r"\d+\.[1-9]0", text) and text[:-1] in answers.counts for text in answers.counts)


def _are_class_numbers(answers: Column) -> bool:
    is_few = len(answers.counts) <= _MOST_NUMERIC_LABELS
    return answers.is_labels and (is_few or answers.key not in ("answer", "solution"))


GRADERS_VERSION = 3
"""The version of the built-in graders. Raise it when one of them changes a grade."""
GRADERS = {
    "exact": "clawloop.grading.text:ExactGrader",
    "label": "clawloop.grading.label:LabelGrader",
    "labels": "clawloop.grading.labels:LabelsGrader",
    "choice": "clawloop.grading.label:ChoiceGrader",
    "fields": "clawloop.grading.fields:FieldsGrader",
    "contains": "clawloop.grading.text:ContainsGrader",
    "number": "clawloop.grading.number:NumberGrader",
    "regex": "clawloop.grading.text:RegexGrader",
    "json": "clawloop.grading.fields:JsonGrader",
    "judge": "clawloop.grading.judge:JudgeGrader",
}

Label = Annotated[
    Text, BeforeValidator(lambda label: as_text(label) if isinstance(label, int | float) else label)
]
"""A label as text, since YAML reads some as numbers or booleans."""


class GraderConfig(CriteriaConfig):
    grader: TextOrFunction = Field(
        default=AUTO,
        description=f"auto, which chooses from the answers; {', '.join(GRADERS)}; "
        "or your own module:function (from Python, the function itself).",
    )
    labels: Annotated[list[Label], Field(min_length=2)] | None = None
    """For label and labels: every label that a reply may choose. Unset, the distinct answers in the data."""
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
            from clawloop.grading.text import compile_pattern  # slow: it imports every grader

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
        """The clients that the grader and the criteria are known to call."""
        return ("judge",) if self.judge_calls else ()

    @property
    def judge_calls(self) -> int:
        """The most calls to the judge that a clear reply takes."""
        return len(self._grader_roles) + bool(self.criteria)

    @property
    def _grader_roles(self) -> tuple[Role, ...]:
        if self.is_custom:
            with suppress(ConfigError):  # it is reported when the grader is made
                return ("judge",) if judge_parameter(import_function(self.grader)) else ()
        return _grader_class(self.grader).roles if self.grader in GRADERS else ()

    @property
    def optional_roles(self) -> tuple[Role, ...]:
        """The clients that are used if they are set.

        A judge restates unclear replies. A user's function may take one, but may not be importable here.
        """
        return () if self.grader in ("exact", "regex", "fields", "json") else ("judge",)

    @property
    def needs_answer(self) -> bool:
        has_own_standard = self.rubric is not None or (self.grader == "judge" and bool(self.criteria))
        return not (self.is_custom or has_own_standard)

    def choose_grader(self) -> Choice:
        """Read the answers, and return the grader that fits them."""
        raise NotImplementedError

    def auto_choice(self) -> Choice:
        """Return the grader that `auto` stands for."""
        if (choice := self.choose_grader()) == _NO_ANSWERS and self.criteria:
            return Choice("judge", "no row has an answer, so the criteria alone count")
        return choice

    def settled(self) -> Self:
        """Return these settings with `auto` replaced by its choice."""
        return self.model_copy(update={"grader": self.auto_choice().grader}) if self.grader == AUTO else self

    def make_grader(self, clients: Clients) -> Grader:
        if self.is_custom:
            return CustomGrader(self.grader, clients)
        return _grader_class(self.grader)(clients=clients, **self._options())

    def _options(self) -> dict[str, Any]:
        return self.model_dump(
            include=set(GraderConfig.model_fields) - {"grader", "criteria"}, exclude_none=True
        )


def _grader_class(name: str) -> type[Grader]:
    grader: type[Grader] = resolve_name(GRADERS[name])
    return grader
