"""Finding the final answer in a reply, past its thinking. The expected answer has no part in the search."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from clawloop.grading.numerals import Number, find_numbers, in_digits, strip_markup

TAIL_CHARS = 20_000
"""How much of a reply's end is searched, which bounds the time that any reply can take."""
MAX_STATEMENT_CHARS = 2_000

_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?(\{)| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"<answer>([^<]*)</answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#| *\**(?:\d+[.):] +\**)?[A-Za-z]{2})\s*")  # not a Markdown heading
_PHRASE = re.compile(
    r"""(?<!this\ )(?<!that\ )\banswers?\b[*_" ]{0,4}
    (?:(?:is|are|(?:would|will|should|must)\ be)\b[*_ ]{0,4}:?|[:=]|(?=\n))
    (?:\*\*(?=\s))?\s*(?:(?:\\\[|\$\$)\s*)?""",
    re.IGNORECASE | re.VERBOSE,
)
_FINAL = re.compile(r"\bfinal answer\b", re.IGNORECASE)
_CORRECTION = re.compile(r"\b(?:wait[,.!]|actually,|correction:|mistake\b|correct answer\b)", re.IGNORECASE)
_OTHERWISE = r"\W{0,8}(?:or|alternatively)\b"
_SENTENCE_END = re.compile(rf"(?:\n|[.!?]\**\s)(?!{_OTHERWISE})|[;,] (?=the answer is)", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    rf"(?:{_OTHERWISE}[a-z ,$*]{{0,20}}|\$?, (?=\d+(?:,|\.?$)))(-?\d[\d,./]*)", re.IGNORECASE
)
_ALTERNATIVE_BEFORE = re.compile(r"(?<![\w}])(-?\d[\d,./]*)\$?,? or (?:maybe )?(?:\$|\\\()?$")
_GUESS = re.compile(r"\b(?:maybe|perhaps|(?:could|might|may) (?:also )?be)\b", re.IGNORECASE)
_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_HEADING = re.compile(r"step \d|\d+[.)] |.*:$", re.IGNORECASE)
_BOLD = re.compile(r"(?<!\d)\*\*([^*\n]+)\*\*")
_CONCLUSION = re.compile(r"=|\b(?:so|therefore|thus|hence|total|finally)\b", re.IGNORECASE)
_LIST_ITEM = re.compile(r"(?:[-*•] |\w[.)] )?(-?[\d.,/]+)(?: ?[a-z%]+)?[.,;]?")

_ASIDE = re.compile(r"(?<=[\w%]) \((?!or\b|[\d., ]+\))[^()]*\)(?=[ a-z]*[.!]?$)", re.IGNORECASE)
_OPERATOR_BEFORE = re.compile(r"(?:[\w)] ?[+*/<>]|[\d)] ?-|\d x|\d:(?! )|[{^√±≤≥]|\\[a-z]+|sqrt) ?\(?-?$")
_OPERATOR_AFTER = re.compile(r" ?(?:[-+*/x] ?[\d(]|\^|\*\*|\\[a-z]|[π√²³]|pi\b)|[xyzink]\b|:\d")
_NEGATED = re.compile(r"(?:\bnot|n't(?: be)?|!=|≠|\\neq) $", re.IGNORECASE)
_CONTEXT_BEFORE = re.compile(
    r"(?:\b(?:in|for|per|after|over|on|at|by|from|with|every|each|all|the|these|and|plus|minus|times"
    r"|to [a-z]+|first|last|next|(?<!total) of)|[-+*]) $"
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be)"
    r"(?:\W+(?:it|is|s|also|be|even|else|about|could|might|the|answer|[a-z] =))*\W*$",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"(?: ?[a-z]+)?(?:[,;]| ?[|/]|,? and) ?| | to | \(")


class NoAnswer(Exception):
    """The reply gives no single answer. The message is feedback for the reflector."""


class SeveralAnswers(NoAnswer):
    def __init__(self) -> None:
        super().__init__("The reply gives several answers; only a single one gets credit.")


def marked_answers(reply: str, cut_off: bool = False) -> list[str]:
    """Return the answers that the reply marks explicitly. In order of priority: a box, ####, "answer is".

    Marks before a correction or before the words "final answer" are intermediate results, and are skipped.
    """
    text = _tail(reply)
    start = max((match.start() for match in _CORRECTION.finditer(text)), default=0)
    final = _FINAL.search(text, start)
    for position in dict.fromkeys([final.start() if final else start, start, 0]):
        rest = text[position:]
        found = (
            [*boxed(rest), *_TAG.findall(rest)]
            or list(_statements_after(_HASHES, rest, cut_off))
            or list(_statements_after(_PHRASE, rest, cut_off))
        )
        if found:
            return list(dict.fromkeys(answer.strip() for answer in found))
    return []


def boxed(text: str) -> Iterator[str]:
    """Yield the contents of each closed `\\boxed{…}`, and any number joined to it by "or"."""
    position = 0
    while box := _BOX.search(text, position):
        position, depth = box.end(), int(bool(box[1]))
        while depth and (brace := _BRACE.search(text, position)):
            position, depth = brace.end(), depth + {"{": 1, "}": -1}.get(brace[0], 0)
        if depth:
            return
        if content := box[2] or text[box.end() : position - 1].strip():
            earlier = _ALTERNATIVE_BEFORE.search(text, max(0, box.start() - 60), box.start())
            if other := earlier or _ALTERNATIVE.match(text, position):
                yield other[1]
            yield content


def final_number(reply: str, question: str = "", cut_off: bool = False) -> tuple[Number, str]:
    """Return the reply's final number, and how it was written. Raises `NoAnswer`.

    A number repeated from the `question` is context and not the answer, like the 9 in "$18 for 9 eggs".
    """
    text = _tail(reply)
    if not _DIGIT.search(text):
        text = in_digits(text)
    marked = [
        plain for answer in marked_answers(text, cut_off) if find_numbers(plain := strip_markup(answer))
    ]
    if cut_off and not marked:
        raise NoAnswer("It had not stated a final answer.")
    given = {number.readings for number in find_numbers(strip_markup(question[-TAIL_CHARS:]))}
    found = [_pick(statement, given, bool(marked)) for statement in marked or _conclusions(text)]
    if not found:
        raise NoAnswer("The reply gives no number as its answer.")
    if not all(number.equals(found[-1][0]) for number, _ in found[:-1]):
        raise SeveralAnswers
    return found[-1]


def _tail(reply: str) -> str:
    return reply if len(reply) <= TAIL_CHARS else re.sub(r"^\S*", "", reply[-TAIL_CHARS:])


def _statements_after(mark: re.Pattern[str], text: str, cut_off: bool) -> Iterator[str]:
    position, last_digit = 0, max(map(text.rfind, "0123456789"))
    while match := mark.search(text, position):
        end = _SENTENCE_END.search(text, match.end())
        if cut_off and not end:  # "the answer is 4" may be a truncated 42
            return
        position = end.start() if end else len(text)
        statement = text[match.end() : position]
        # A list under "Answer:" is either reasoning or several guesses; if digits follow, skip this mark.
        if statement.strip() and not ("\n" in match[0] and last_digit >= position):
            yield statement


def _conclusions(text: str) -> list[str]:
    """Return the last sentence that has a number, or its bold part; or the last two of a run of guesses."""
    lines = [line for line in text.splitlines() if line.strip()]
    items = [_LIST_ITEM.fullmatch(strip_markup(line)) for line in lines[-2:]]
    if len(items) == 2 and all(item and find_numbers(item[1]) for item in items):
        return [item[1] for item in items if item]
    sentences = reversed(_SENTENCE_END.split(text))
    numeric = (s for s in sentences if _DIGIT.search(s) and find_numbers(strip_markup(s)))
    if (last := next(numeric, None)) is None:
        return []
    if _GUESS.search(last) and _GUESS.search(previous := next(numeric, "")):
        return [strip_markup(previous), strip_markup(last)]
    if not (_GUESS.search(last) or " or " in last):
        if bold := _bold_numbers(last):
            return [strip_markup(last if len(bold) > 1 else bold[0][1])]
        if len(bold := _bold_numbers(text)) == 1 and not _CONCLUSION.search(text, bold[0].end()):
            return [strip_markup(bold[0][1])]
    return [strip_markup(last).removeprefix("- ")]


def _bold_numbers(text: str) -> list[re.Match[str]]:
    return [b for b in _BOLD.finditer(text) if not _HEADING.match(b[1]) and find_numbers(strip_markup(b[1]))]


def _pick(statement: str, given: set[tuple[Fraction, ...]], marked: bool) -> tuple[Number, str]:
    """Return the number that one statement asserts."""
    if len(statement) > MAX_STATEMENT_CHARS:
        statement = statement[-MAX_STATEMENT_CHARS:].partition(" ")[2]
    if find_numbers(shorter := _ASIDE.sub("", statement)):
        statement = shorter
    numbers = find_numbers(statement)

    def before(number: Number) -> str:
        return statement[max(0, number.start - 16) : number.start]

    def is_asserted(number: Number) -> bool:
        """Whether a number is stated as a result: not an operand, negated, or copied from the question."""
        is_whole = any(reading.denominator == 1 for reading in number.readings)
        return not (
            _OPERATOR_BEFORE.search(before(number))
            or _OPERATOR_AFTER.match(statement, number.end)
            or _NEGATED.search(before(number))
            or (is_whole and number.readings in given and "/" in statement[number.start : number.end])
        )

    if not (asserted := list(filter(is_asserted, numbers))):
        raise NoAnswer("The reply does not end on a worked-out number.")
    results = [number for number in asserted if before(number).rstrip().endswith("=")]

    def is_context(number: Number) -> bool:
        """Whether a number is context, like the 3 in "18 eggs in 3 days".

        After a result, one clue is enough.
        """
        if before(number).endswith((" is ", " are ", " be ")):
            return False
        clues = [number.readings in given, _CONTEXT_BEFORE.search(before(number))]
        return any(clues) if results and number.start > results[-1].start else all(clues)

    candidates = [number for number in asserted if not is_context(number)]
    choice = asserted[0] if marked and asserted[0].start == 0 else (candidates or asserted)[-1]
    if _has_alternative(choice, [n for n in numbers if not _NEGATED.search(before(n))], statement):
        raise SeveralAnswers
    return choice, statement[choice.start : choice.end]


def _has_alternative(choice: Number, numbers: list[Number], statement: str) -> bool:
    """Whether another number is offered beside this one, after an "or" or in a list."""

    def listed(left: Number, right: Number) -> bool:
        return bool(_SEPARATOR.fullmatch(statement, left.end, right.start)) and not left.equals(right)

    pairs = list(pairwise(numbers))
    # One comma is not yet a list where the sentence goes on: "after selling 5, 18 eggs are left".
    goes_on = len(statement[choice.end :].split()) > 1 and sum(listed(*pair) for pair in pairs) < 2
    return any(
        _HEDGE.search(statement, left.end, right.start)
        or (listed(left, right) and not (choice is right and goes_on and statement[left.end] == ","))
        for left, right in pairs
        if choice in (left, right) and not left.equals(right)
    )


THINKING_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning|scratchpad|analysis)>", re.IGNORECASE)
_FINAL_CHANNEL = "<|channel|>final<|message|>"

CORRECTION = re.compile(
    r"""(?:^|[\n.!?,;:…—–(-]|\bbut\b|\bno\b|\boh\b)[ *_]{0,4}
    (?:wait(?=\ ?[,.!:…—–-]|\ no\b)|actually|oops|sorry|correction|scratch\ that|i\ meant?\b|or\ rather
      |on\ (?:second\ thoughts?|reflection)|let\ me\ (?:correct|reconsider|revise)|i\ was\ wrong
      |(?:my|i\ made\ an?)\ (?:mistake|error))
    |等等|不对|更正|訂正""",
    re.IGNORECASE | re.VERBOSE,
)
_TURN = re.compile(
    r"\b(?:but|however|so|therefore|thus|hence|final|finally|overall|instead|corrected|revised)\b",
    re.IGNORECASE,
)
_OFFERS_ANOTHER = re.compile(
    r"\b(?:or|alternative(?:ly)?|otherwise|maybe|perhaps|possibly|also)\b", re.IGNORECASE
)
SENTENCE_END = re.compile(r"[.!?](?=[\s*_\"')]|$)|[\n。！？]")


class Mention(NamedTuple):
    """A possible answer, and its place in a reply."""

    name: str
    start: int
    end: int


def without_thinking(reply: str) -> str:
    """Return a reply without its thinking blocks.

    A block that is never closed runs to the end, and one that was never opened starts at the top.
    """
    reply = reply.rpartition(_FINAL_CHANNEL)[2]
    kept: list[str] = []
    position, is_thinking = 0, False
    for tag in THINKING_TAG.finditer(reply):
        if not is_thinking:
            kept.append(reply[position : tag.start()])
            if tag[1]:
                kept.clear()
        position, is_thinking = tag.end(), not tag[1]
    return "\n".join(kept if is_thinking else [*kept, reply[position:]])


def supersedes(between: str) -> bool:
    """Whether an answer replaces the one before it, given the text between them. If not, both are offered."""
    if CORRECTION.search(between):
        return True
    pieces = SENTENCE_END.split(between)
    sentences = [n for n, piece in enumerate(pieces[1:-1], 1) if len(piece.split()) >= 3]
    lead_in = " ".join(pieces[max(sentences, default=-1) + 1 :])
    return not _OFFERS_ANOTHER.search(lead_in) and bool(sentences or _TURN.search(between))


def still_offered(text: str, mentions: Sequence[Mention]) -> set[str]:
    """Return the names that are still offered at the end of the text."""
    names: set[str] = set()
    position = 0
    for name, start, end in mentions:
        if names and supersedes(text[position:start]):
            names.clear()
        names.add(name)
        position = end
    return names
