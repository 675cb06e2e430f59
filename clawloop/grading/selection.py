"""Finding which of several named answers a reply chooses, without using the expected answer.

A name counts only in a form that is known to assert it, like "Answer: X" or X on a line of its own. Wording
that no form covers, in any language, makes the reply `Unclear`. So a gap in these patterns is never a guess.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from clawloop.core.messages import shorten
from clawloop.grading.answers import (
    ANSWER_WORD,
    CORRECTION,
    DENIAL_AFTER,
    DENIAL_BEFORE,
    HEDGE,
    Mention,
    Unclear,
    without_thinking,
)

MAX_CHARS = 40_000
"""The most characters read of a reply. The middle of a longer one is skipped."""
_CONTEXT_CHARS = 120

_ESCAPE = re.compile(
    r"\\u([0-9a-fA-F]{4})|\\(?=[^\w\s]|_)|\\(?:text|math)[a-z]{0,4}(?=\{)|\r|</?(?:b|strong|code)>"
)
_MARKUP = re.compile(r"""[◆*`"“”„«»「」【】\[\]{}$\\#]|(?<![^\W_])['_]+|['_]+(?![^\W_])|\((?=\W{0,4}\Z)""")

# The patterns below match a reply in lower case, without markup, and with ◆ for each name.
_BULLET = r"[ >|]*(?:(?:[-+•]|\d{1,3}[.)]) +)?"
_OR = r"(?:or|and|nor|oder|ou|o|или|或者?|还是|または)"
_JOINED = re.compile(
    rf"(?<=not )◆(?=, ◆)|◆(?:\)? ?(?:[,/|&、] ?|\n{_BULLET}(?=◆[.)]?(?:\n|\Z)))◆)*"
    rf"(?:\)?,? ?\(?{_OR} ?(?:maybe |possibly |an? )?◆)*"
)
_IS = r"(?:is|'s|(?:would|will|should|must) be)"
_FILLER = r"(?:\s*\b(?:an?|the|option|choice|clearly|definitely|probably|most|likely|overall|ein|eine)\b)*\s*"
_NOUN = r"label|choice|option|category|class|classification|intent|verdict|sentiment|rating|queue|topic|issue"
_MARK = re.compile(
    rf"(?:(?<![a-z])(?:{ANSWER_WORD}|{_NOUN})(?: ?(?:{_IS}|ist|est?|[éè]) ?:?| ?[:=>|\n是为は은])"
    rf"|boxed|\A\s*\w+(?<!s):){_FILLER}\Z"
)
_ASSERTS = re.compile(
    rf"(?:(?:\b|(?=')){_IS}|\b(?:as|about|under|like|say|think|choose|pick|select|go with|so|therefore|thus"
    r"|get|meant|leaves|leaving)|[:=→]|◆,? ?(?:but|sondern|而?是|это|ではなく|[이가] 아니라)"
    # In other languages only a whole sentence will do, since `_DOUBT` knows none of their words.
    rf"|(?:\A|[\n。]|\. )(?:das ist|es|é|c'est|это|选|这(?:[条个篇][^不未非]{{1,3}})?是)){_FILLER}\Z"
)
_CLOSES = re.compile(
    rf"\)| ?(?:\Z|[\n.,;:!(<|。、—–]|- |[\U0001f300-\U0001faff]|(?:because|since|as|here|to me|in this"
    rf"|rather|instead|out of|{_NOUN})\b|/\d"
    r"|(?:です|입니다|的)(?:\Z|[.。!\n]))"
)
_PRAISED = re.compile(
    r" (?:is (?:the )?(?:correct|right|best|answer|more accurate)|fits(?: best)?)(?: \w+)?(?:[.,!\n]|\Z)"
)
NEGATION = re.compile(r"n't\b|\b(?:not|never|neither|nor|cannot)\b")
_DOUBT = re.compile(
    rf"{NEGATION.pattern}|\b(?:no|none|than|instead|unlike|except|anything|if|unless|whether|despite|although"
    r"|though|while|doubt|wrong|incorrect|unlikely|worst|least|tempt\w+|first|initial\w*|some|avoid)\b"
)
_RETRACTS = re.compile(r"\b(?:wait\b|scratch that|(?:i was|that's|that is) wrong|none of)")
_CLAUSE = re.compile(r"[.!?]\s|[\n。、,;(—–]| - |\b(?=but\b|so\b|sondern\b)")
_SENTENCE = re.compile(r"[.!?]\s|。|\n(?=.)")
_LINE_START = re.compile(rf"(?:\A|\n|[.!。] ){_BULLET}(?:option )?\Z")
_LINE_END = re.compile(r"\)?[ .!。]*(?:\n|\Z)")
_HEADS = re.compile(  # a full stop, or an explanation in English
    r"(?![^\n.]*\b(?:wrong|incorrect)\.?$)(?:\)?[.。]|(?:[),:(]| [(—–-]|(?= because| since))"
    r"[^\n]*\b(?:the|there|this|an?|it|is|s?he|not|because)\b)"
)


class Rank(IntEnum):
    DOUBTED = auto()
    """In a clause that denies, supposes or asks something."""
    NAMED = auto()
    STATED = auto()
    """Ends a clause like "so it is X"."""
    MARKED = auto()
    """Follows "Answer:", or stands alone at the reply's start or end."""


class Claim(NamedTuple):
    """One mention, or several that are joined, as in "A or B"."""

    names: frozenset[str]
    start: int
    before: str
    after: str

    @property
    def clause(self) -> str:
        """The words of its clause that come before it."""
        return _CLAUSE.split(self.before.rstrip() + " ")[-1]

    @property
    def is_heading(self) -> bool:
        is_inline = re.match(r"\)\.? ", self.after) and self.before.endswith(" ")
        return bool(is_inline or (_LINE_START.search(self.before) and re.match(r"[).,。:]| \W", self.after)))

    @property
    def is_hedged(self) -> bool:
        return bool(re.search(rf"\bor{_FILLER}\Z", self.before) or re.match(r"\)?,? \(?or\b", self.after))

    @property
    def is_denied(self) -> bool:
        return bool(DENIAL_BEFORE.search(self.before) or DENIAL_AFTER.match(self.after))

    @property
    def is_doubted(self) -> bool:
        key, colon, rest = self.clause.rpartition(":")
        words = rest if colon and len(key.split()) > 2 else self.clause
        supposes = re.match(r"\W*(?:if|unless)\b", _SENTENCE.split(self.before)[-1])
        return bool(supposes or _DOUBT.search(words) or self.after.startswith("?"))


def normalised(text: str) -> str:
    """Return text with one spelling for full-width forms, apostrophes, and Markdown and JSON escapes."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins escaped surrogate pairs
    return unicodedata.normalize("NFKC", text).replace("’", "'").replace("‘", "'").strip()


def readable(reply: str) -> str:
    """Return the part of a reply in which mentions are searched, normalised."""
    return normalised(shorten(without_thinking(reply), MAX_CHARS))


def choose(text: str, mentions: Iterable[Mention], cut_off: bool = False) -> frozenset[str]:
    """Return the names that the text settles on: one, several if it hedges, or none. Raises `Unclear`."""
    masked, claims = claims_in(text, list(mentions))
    are_listed = len({claim.names for claim in claims if claim.is_heading}) > 1
    ranked = [(_rank(claim, are_listed), claim) for claim in claims if not claim.is_denied]
    if not ranked:
        return frozenset()
    last_stated = max((claim.start for rank, claim in ranked if rank >= Rank.STATED), default=0)
    corrected = max((each.start() for each in CORRECTION.finditer(masked, 0, last_stated)), default=0)
    ranked = [(rank, claim) for rank, claim in ranked if claim.start >= corrected]
    top, chosen = max(ranked, key=lambda each: each[0])
    if top < (Rank.MARKED if cut_off else Rank.STATED) or _RETRACTS.search(masked, chosen.start):
        raise Unclear
    has_rival = any(_is_rival(*each, top, chosen) for each in ranked if each[1].names != chosen.names)
    is_taken_back = any(c.start > chosen.start and c.names == chosen.names and c.is_denied for c in claims)
    if has_rival or is_taken_back or (len(chosen.names) == 1 and chosen.is_hedged):
        raise Unclear
    return chosen.names


def claims_in(text: str, mentions: Sequence[Mention]) -> tuple[str, list[Claim]]:
    """Return the text with ◆ for each mention, and the claims that they make."""
    gaps = zip([0, *(each.end for each in mentions)], [*(each.start for each in mentions), None], strict=True)
    masked = "◆".join(re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", text[a:b])) for a, b in gaps)
    masked = re.sub(r"◆\)(?= [A-Z\d])", "◆).", masked).lower()  # "B) Paris" is a choice; "B) ist falsch" not
    names = (mention.name for mention in mentions)
    return masked, [
        Claim(
            frozenset(next(names) for _ in range(run[0].count("◆"))),
            run.start(),
            masked[max(0, run.start() - _CONTEXT_CHARS) : run.start()],
            masked[run.end() : run.end() + _CONTEXT_CHARS],
        )
        for run in _JOINED.finditer(masked)
    ]


def _rank(claim: Claim, are_listed: bool) -> Rank:
    if claim.is_doubted:
        return Rank.DOUBTED
    before, after = claim.before, claim.after
    is_first, is_last = not re.search(r"[^\W\d]|◆", before), not re.search(r"[\w◆]", after)
    is_last &= not re.fullmatch(r"◆\. ", before)
    stands_alone = _LINE_START.search(before) and _LINE_END.match(after) and (is_first or is_last)
    if stands_alone or (is_first and _HEADS.match(after) and not are_listed):
        return Rank.MARKED
    if _CLOSES.match(after) and _MARK.search(before):
        return Rank.MARKED
    if claim.is_heading and (are_listed or ":\n" in before[-3:]) and not is_last:
        return Rank.NAMED
    ends_soon = is_last or (is_first and re.fullmatch(r"[^,、;:()—–-]{0,12}", after))
    is_whole_clause = ends_soon and not claim.clause.strip()
    if _PRAISED.match(after) or (_CLOSES.match(after) and (_ASSERTS.search(before) or is_whole_clause)):
        return Rank.STATED
    return Rank.NAMED


def _is_rival(rank: Rank, claim: Claim, top: Rank, chosen: Claim) -> bool:
    """Whether another name may be what the reply means. After a marked answer, most are its explanation."""
    if rank == top or claim.start < chosen.start:
        return rank == top
    is_offered = HEDGE.search(claim.clause) or re.match(
        r"[^\n.,]*\b(?:also|as well|too\.|better)", claim.after
    )
    ends_sentence = re.match(r"(?:\)|です|입니다|的)?(?:[.!。\n]|\Z)", claim.after)
    return rank > Rank.DOUBTED and bool(
        top < Rank.MARKED or rank == Rank.STATED or is_offered or ends_sentence
    )
