"""Finding the answers that a reply marks, past its thinking, without using the expected answer."""

import re
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

TAIL_CHARS = 20_000
"""How much of a reply's end is searched, which bounds the time that any reply can take."""

ANSWER_WORD = r"answers?|antwort|réponse|respuesta|resposta|risposta|ответ|答案|答え|回答|正解|정답"
CORRECTION = re.compile(
    r"\b(?:wait ?[,.!]|actually,|oops|sorry,|correction:|i meant?\b|mistake\b|(?:final|correct) answer\b)",
    re.IGNORECASE,
)
HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternative(?:ly)?|otherwise|also|too|could|might|may)\b", re.IGNORECASE
)
DENIAL_BEFORE = re.compile(
    r"(?:\b(?:not|nicht|keine?|pas|não|no es|non è|не)(?: an?| the| be)?"
    r"|n't(?: be)?|!=|≠|\\neq|不是|并非|而非) ?\Z",
    re.IGNORECASE,
)
DENIAL_AFTER = re.compile(
    r"\)? ?(?:(?:is|are) (?:wrong|incorrect)|では(?:な|ありません)|じゃな|[이가] 아[니닙]|是错|は違|değil)",
    re.IGNORECASE,
)
THINKING_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning|scratchpad|analysis)>", re.IGNORECASE)
SENTENCE_END = re.compile(r"(?:\n|[.!?]\**\s|[。！？])(?!\W{0,8}(?:or|alternatively)\b)", re.IGNORECASE)

_FINAL_CHANNEL = "<|channel|>final<|message|>"
_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?(\{)| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"<answer>([^<]*)</answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#| *\**(?:\d+[.):] +\**)?[A-Za-z]{2})\s*")  # not a Markdown heading
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")
_PHRASE = re.compile(
    rf"""(?<!this\ )(?<!that\ )(?<![a-z])(?:{ANSWER_WORD})[*_" ]{{0,4}}
    (?:(?:is|are|ist|es|est|(?:would|will|should|must)\ be)\b[*_ ]{{0,4}}:?|[:=：是は은]|(?=\n))
    (?:\*\*(?=\s))?\s*(?:(?:\\\[|\$\$)\s*)?""",
    re.IGNORECASE | re.VERBOSE,
)
_OR_AFTER = re.compile(r"(?:\W{0,8}or\b[a-z ,$*]{0,20}|\$?, (?=\d+(?:,|\.?$)))(-?\d[\d,./]*)", re.IGNORECASE)
_OR_BEFORE = re.compile(r"(?<![\w}])(-?\d[\d,./]*)\$?,? or (?:maybe )?(?:\$|\\\()?$")


class NoAnswer(Exception):
    """The reply gives no single answer. The message is feedback for the reflector."""


class SeveralAnswers(NoAnswer):
    def __init__(self) -> None:
        super().__init__("The reply gives several answers; only a single one gets credit.")


class Unclear(NoAnswer):
    """The reply may give an answer, but no rule can read it with certainty."""

    def __init__(self) -> None:
        super().__init__("The reply's answer cannot be read with certainty, so it gets no credit.")


class Mention(NamedTuple):
    """A possible answer, and its place in a reply."""

    name: str
    start: int
    end: int


def without_thinking(reply: str) -> str:
    """Return a reply without its thinking. An unclosed block runs to the end, and the reverse."""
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


def without_calculator_notes(text: str) -> str:
    """Return a worked solution without notes like GSM8K's `<<2+2=4>>`, which a model would imitate."""
    return _CALCULATOR_NOTE.sub("", text)


def tail(reply: str) -> str:
    return reply if len(reply) <= TAIL_CHARS else re.sub(r"^\S*", "", reply[-TAIL_CHARS:])


def marked_answers(reply: str, cut_off: bool = False) -> list[str]:
    """Return the answers that the reply marks explicitly. In order of priority: a box, ####, "answer is".

    Marks before a correction or before the words "final answer" are intermediate results, and are skipped.
    """
    text = tail(reply)
    starts = [each.start() for each in CORRECTION.finditer(text) if each[0].lower() != "final answer"]
    start = max(starts, default=0)
    for position in dict.fromkeys([max(start, text.lower().find("final answer", start)), start, 0]):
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
            earlier = _OR_BEFORE.search(text, max(0, box.start() - 60), box.start())
            if other := earlier or _OR_AFTER.match(text, position):
                yield other[1]
            yield content


def _statements_after(mark: re.Pattern[str], text: str, cut_off: bool) -> Iterator[str]:
    position, last_digit = 0, max(map(text.rfind, "0123456789"))
    while match := mark.search(text, position):
        end = SENTENCE_END.search(text, match.end())
        if cut_off and not end:  # "the answer is 4" may be a truncated 42
            return
        position = end.start() if end else len(text)
        statement = text[match.end() : position]
        # A list under "Answer:" is either reasoning or several guesses; if digits follow, skip this mark.
        if statement.strip() and not ("\n" in match[0] and last_digit >= position):
            yield statement


def last_offered(text: str, marked: Sequence[Mention], if_none: str) -> str:
    """Return the one answer that is marked after the last correction. Raises `NoAnswer`."""
    corrections = CORRECTION.finditer(text, 0, marked[-1].end if marked else 0)
    corrected = max((each.start() for each in corrections), default=0)
    if len(names := {name for name, _, end in marked if end > corrected}) > 1:
        raise Unclear
    return only(names, if_none)


def only(names: Set[str], if_none: str) -> str:
    """Return the single name, or raise `NoAnswer` if there are none or several."""
    if len(names) != 1:
        raise SeveralAnswers if names else NoAnswer(if_none)
    return min(names)
