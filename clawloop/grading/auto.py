"""`grader: auto`: choosing a grader from the answers. `clawloop init dataset --from` chooses with it too."""

from typing import NamedTuple

from clawloop.data.columns import Column
from clawloop.grading.numerals import as_number

AUTO = "auto"

_SHORT_ANSWER_CHARS = 60
_MOST_NUMERIC_LABELS = 10
_LETTERED = r"(?s)(^|\s)\(?A[.)]\s.*\s\(?B[.)]\s"


class Choice(NamedTuple):
    grader: str
    reason: str


def choose_grader(answers: Column, inputs: Column | None, *, has_options: bool = False) -> Choice:
    """Return the grader that takes a right answer in any usual wording."""
    if has_options:
        return Choice("choice", "the answer is one of the options")
    if not answers.values:
        return Choice("contains", "no row has an answer to choose by")
    if answers.all_match(r"^\(?[A-J]\)?$") and inputs and inputs.all_match(_LETTERED):
        return Choice("choice", "each answer is the letter of an option in its input")
    if answers.all_are(dict):
        return Choice("fields", "each answer is an object: a reply earns credit for each field")
    if answers.all_are(list):
        are_alternatives = answers.name.endswith(".text") or answers.key in ("answers", "aliases")
        if are_alternatives and all(isinstance(value, list) and value for value in answers.values):
            return Choice("contains", "each row lists the answers that are accepted")
        if all(isinstance(value, list) or value.startswith(('["', "[]", "[{")) for value in answers.values):
            return Choice("json", "each answer is a list")
    # Beside single answers, a list names several right ones.
    each = Column(answers.name, [a for v in answers.values for a in (v if isinstance(v, list) else [v])])
    if all(as_number(text) is not None for text in each.counts) and not _are_class_numbers(each):
        return Choice("number", "each answer is a number")
    if each.is_labels:
        return Choice("label", "the answers are labels that recur")
    if each.length <= _SHORT_ANSWER_CHARS:
        return Choice("contains", "the answers are short free text; exact is stricter")
    return Choice("judge", "the answers are long free text, so a model compares each reply with its own")


def _are_class_numbers(answers: Column) -> bool:
    is_few = len(answers.counts) <= _MOST_NUMERIC_LABELS
    return answers.is_labels and (is_few or answers.key not in ("answer", "solution"))
