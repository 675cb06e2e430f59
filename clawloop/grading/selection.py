"""Finding which of several named answers a reply chooses, without using the expected answer.

Each mention is ranked by the words around it, and the highest rank decides.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import pairwise

from clawloop.core.messages import shorten
from clawloop.grading.answers import (
    CORRECTION,
    SENTENCE_END,
    Mention,
    NoAnswer,
    SeveralAnswers,
    supersedes,
    without_thinking,
)

MAX_CHARS = 40_000
"""The most characters read of a reply. The middle of a longer one is skipped."""
_CONTEXT_CHARS = 100

_ESCAPE = re.compile(
    r"\\u([0-9a-fA-F]{4})|\\(?=[^\w\s]|_)|\\(?:text|math)[a-z]{0,4}(?=\{)|\r|</?(?:b|strong|code)>"
)
_MARKUP = re.compile(r"""[*`"“”„«»「」【】\[\]{}$\\)]|(?<![^\W_])['_]+|['_]+(?![^\W_])|\((?=\W{0,4}\Z)""")
_BULLET = r"[ >#|]*(?:(?:[-+•]|\d{1,3}\.?) +)?"
_LINE_START = re.compile(rf"(?:\A|\n){_BULLET}(?:(?:option|choice) )?\Z")
_NEXT_ITEM = re.compile(rf"[ ,]*\n{_BULLET}")
_SENTENCE_START = re.compile(r"(?:\A|\n|[.!。] )[ #>]*(?:(?:option|choice) )?\Z")
_LINE_END = re.compile(r"[ .!。]*(?:\n|\Z)")
_TITLE = re.compile(r"\n(?:#|[^\n]{0,80}:\**\n|\**(?:explanation|reason|why))", re.IGNORECASE)
_SHORT_ANSWER = re.compile(
    r"\b(?:answer|label|category|intent)[*\" ]{0,3}:[*`\"\s]{0,6}[\w-]+(?: [\w-]+)?[*`\"]{0,2}(?:[.,}\n]|\Z)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W_]+")


class Rank(IntEnum):
    LISTED = auto()
    """In a list of the options, or in a question."""
    NAMED = auto()
    QUOTED = auto()
    PREDICATE = auto()
    BOLD = auto()
    HEADING = auto()
    """Heads a line, as in "B) Paris" and "Yes, because"."""
    OPINION = auto()
    MARKED = auto()
    """Follows "Answer:", or stands alone at the reply's start or end."""
    FINAL = auto()


@dataclass
class Claim:
    """One mention, or several that are joined, as in "A or B"."""

    names: set[str]
    start: int
    end: int
    before: str
    after: str
    rank: Rank = Rank.NAMED

    @classmethod
    def of(cls, text: str, mention: Mention) -> "Claim":
        name, start, end = mention
        before, after = text[max(0, start - _CONTEXT_CHARS) : start], text[end : end + _CONTEXT_CHARS]
        return cls({name}, start, end, _bare(before), _bare(after))

    @property
    def is_denied(self) -> bool:
        return bool(DENIAL_BEFORE.search(self.before) or DENIAL_AFTER.match(self.after))

    @property
    def is_beside_or(self) -> bool:
        return bool(OR_BEFORE.search(self.before) or OR_AFTER.match(self.after))


def normalised(text: str) -> str:
    """Return text with one spelling for full-width forms, apostrophes, and Markdown and JSON escapes."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins escaped surrogate pairs
    return unicodedata.normalize("NFKC", text).replace("’", "'").replace("‘", "'").strip()


def readable(reply: str) -> str:
    """Return the part of a reply in which mentions are searched, normalised."""
    return normalised(shorten(without_thinking(reply), MAX_CHARS))


def choose(text: str, mentions: Iterable[Mention], *, explicit: bool = False) -> set[str]:
    """Return the names that the text settles on: one, several if it hedges, or none.

    With `explicit`, as for a reply that was cut off, a name in passing does not count.
    """
    every_claim = _claims(text, mentions)
    claims = [claim for claim in every_claim if not claim.is_denied]
    for claim in claims:
        claim.rank = _rank(text, claim)
    _rank_headings(text, claims, explicit)
    if not (claims := _since_correction(text, claims)):
        return set()
    top = max(claim.rank for claim in claims)
    ending = _bare(text[claims[-1].end :])
    if RETRACTION.search(ending):
        return set()
    if top < Rank.HEADING and (explicit or ABSTENTION.search(ending) or _marks_another(text, every_claim)):
        return set()
    chosen = [claim for claim in claims if claim.rank == top]
    if top >= Rank.PREDICATE and top not in (Rank.BOLD, Rank.HEADING):
        replaced = [n for n, (a, b) in enumerate(pairwise(chosen), 1) if supersedes(text[a.end : b.start])]
        chosen = chosen[max(replaced, default=0) :]
    names = set().union(*(claim.names for claim in [*chosen, *_alternatives(text, chosen[-1], claims)]))
    if len(names) == 1 and all(claim.is_beside_or for claim in chosen):
        raise SeveralAnswers  # the alternative is none of the options
    return names


def only(names: set[str], if_none: str) -> str:
    """Return the single name, or raise `NoAnswer` if there are none or several."""
    if len(names) != 1:
        raise SeveralAnswers if names else NoAnswer(if_none)
    return min(names)


def _bare(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", text)).lower()


def _claims(text: str, mentions: Iterable[Mention]) -> list[Claim]:
    claims: list[Claim] = []
    for claim in (Claim.of(text, mention) for mention in mentions):
        if claims and _are_joined(text, last := claims[-1], claim):
            last.names |= claim.names
            last.end, last.after = claim.end, claim.after
        else:
            claims.append(claim)
    return claims


def _are_joined(text: str, left: Claim, right: Claim) -> bool:
    if text[left.end : right.start] == ") ":  # an option's own text: "C) A and B"
        return False
    between = _bare(text[left.end : right.start])
    if _NEXT_ITEM.fullmatch(between):
        return bool(_LINE_START.search(left.before) and _LINE_END.match(right.after))
    if len(between) > _CONTEXT_CHARS or not (joiner := JOINER.fullmatch(between)):
        return False
    if joiner["or"]:
        return True
    # A comma may start a new clause: "not A, B" and "A, and B is wrong".
    ends_item = CLAUSE_END_AFTER.match(right.after) or re.match(r" (?:or|and|are)\b|\?", right.after)
    return bool(ends_item) and not ("," in between and DENIAL_BEFORE.search(left.before))


def _rank(text: str, claim: Claim) -> Rank:
    sentence = SENTENCE_END.split(claim.before.rstrip() + " ")[-1]
    if claim.after.startswith("?"):
        return Rank.LISTED
    if HEDGE_BEFORE.search(claim.before):
        return Rank.NAMED
    rank = _rank_by_words(text, claim)
    if rank == Rank.MARKED and FINAL_BEFORE.search(sentence):
        return Rank.FINAL
    is_list = len(claim.names) > 2 or (len(claim.names) > 1 and LIST_BEFORE.search(sentence))
    if is_list and not MARK_BEFORE.search(claim.before):
        return Rank.LISTED
    if SUPPOSITION.search(sentence.rpartition(", ")[2] if text[claim.start - 1] == '"' else sentence):
        return min(rank, Rank.PREDICATE if rank >= Rank.OPINION else Rank.NAMED)
    return rank


def _rank_by_words(text: str, claim: Claim) -> Rank:
    before, after = claim.before, claim.after
    opening = text[max(0, claim.start - 3) : claim.start]
    ends_clause = bool(CLAUSE_END_AFTER.match(after)) or text[claim.end : claim.end + 1] in (")", "]")
    is_first = claim.start < _CONTEXT_CHARS and not _WORD.search(before) and _LINE_END.match(after)
    is_last = len(text) - claim.end < _CONTEXT_CHARS and not _WORD.search(after)
    if MARK_BEFORE.search(before):
        return Rank.MARKED if ends_clause or "*" in opening or ":" in before[-3:] else Rank.OPINION
    if is_first or (is_last and _SENTENCE_START.search(before)):
        return Rank.MARKED
    if VERDICT_AFTER.match(after) or (ends_clause and OPINION_BEFORE.search(before)):
        return Rank.OPINION
    if ends_clause and _LINE_START.search(before):
        return Rank.OPINION if TICK_AFTER.match(after) else Rank.HEADING
    if _is_bold(text, claim):
        return Rank.BOLD
    if ends_clause and PREDICATE_BEFORE.search(before):
        return Rank.PREDICATE
    return Rank.QUOTED if opening.endswith(tuple("`\"'“«「(")) else Rank.NAMED


def _is_bold(text: str, claim: Claim) -> bool:
    return text[max(0, claim.start - 3) : claim.start].rstrip("(").endswith(("**", "__"))


def _rank_headings(text: str, claims: Sequence[Claim], explicit: bool) -> None:
    """Demote lines headed by different names to a list of the options, unless one stands out."""
    if not (headings := [claim for claim in claims if claim.rank == Rank.HEADING]):
        return
    first, last = headings[0], headings[-1]
    opens_reply = first.start < _CONTEXT_CHARS and not _WORD.search(first.before)
    bold = [claim for claim in headings if _is_bold(text, claim)]
    if all(claim.names == first.names for claim in headings):
        apart = first if opens_reply or not explicit else None
    elif opens_reply and _TITLE.search(text, first.end, headings[1].start):
        apart = first
    elif [claim.names for claim in headings].count(last.names) == 2 and headings[-2].names != first.names:
        apart = last
    else:
        apart = bold[0] if len(bold) == 1 else None
    for claim in headings:
        claim.rank = Rank.HEADING if claim is apart else Rank.LISTED


def _marks_another(text: str, claims: Sequence[Claim]) -> bool:
    """Whether the last marked answer is none of the options, like "Label: politics"."""
    marks = list(_SHORT_ANSWER.finditer(text))
    return bool(marks) and not any(marks[-1].start() < claim.start < marks[-1].end() for claim in claims)


def _since_correction(text: str, claims: list[Claim]) -> list[Claim]:
    """Return the claims after the last correction that is followed by a new answer."""
    first = corrected = 0
    for n, (previous, claim) in enumerate(pairwise(claims), 1):
        ends = [match.end() for match in CORRECTION.finditer(text, previous.end, claim.start)]
        corrected = n if ends else corrected
        follows_at_once = ends and len(_WORD.findall(text, ends[-1], claim.start)) <= 1
        if claim.rank >= Rank.PREDICATE or (follows_at_once and CLAUSE_END_AFTER.match(claim.after)):
            first = corrected
    return claims[first:]


def _alternatives(text: str, chosen: Claim, claims: Sequence[Claim]) -> Iterator[Claim]:
    """Yield other claims that are offered beside the chosen one."""
    for previous, claim in pairwise(claims):
        between = text[previous.end : claim.start]
        if claim is chosen and len(previous.names) == 1 and previous.rank > Rank.LISTED:
            if not _WORD.search(between):
                yield previous
        elif claim.start > chosen.start and not DISMISSAL_AFTER.match(claim.after):
            same_sentence = previous is chosen and not SENTENCE_END.search(between.lstrip("."))
            after_or = (
                same_sentence and OR_BEFORE.search(claim.before) and not re.search(r"\bno|n't", between)
            )
            if after_or or HEDGE_BEFORE.search(claim.before) or HEDGE_AFTER.match(claim.after):
                yield claim


def _cue(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.VERBOSE)


_NOUN = r"""(?:answer|label|choice|option|category|class|classification|intent|verdict|decision|prediction
    |sentiment|rating|result|conclusion|output|queue|topic
    |antwort|réponse|respuesta|resposta|risposta|ответ)"""
_FILLER = r"""(?:\ ?\b(?:an?|the|option|choice|letter|label|category|intent|clearly|definitely|probably|most
    |likely|mostly|indeed|still|simply|therefore|thus|then|actually|really|overall|mainly)\b[:,]?)*\ ?\Z"""
_IS = r"(?:is|'s|(?:would|will|should|must|has\ to|seems\ to|appears\ to)\ be|remains|ist|est|es|é|è)"

MARK_BEFORE = _cue(
    rf"""(?:\b{_NOUN}(?:(?:\ (?:here|for|to|of|that)\b[^.:\n]{{0,40}}?)?\ ?{_IS}\ ?:?
        |\ ?(?:[:=>—–→\n-]|=>|->))
    |\bboxed|^\#{{4}}|(?:答案|答え|回答|正解|类别|分类|标签|정답|답)[是为為は은:]{{0,2}}|选择?)
    [\s>-]*{_FILLER}"""
)
"""Words that mark an answer, like "Answer:" and "the label is"."""
FINAL_BEFORE = _cue(r"\b(?:final|corrected|revised)\b|最终|最終")
OPINION_BEFORE = _cue(
    rf"""\b(?:say|choose|chose|pick|select|go(?:ing)?\ (?:with|for)|opt\ for|lean(?:ing)?\ towards?
    |leav(?:es|ing)
    |i\ (?:think|believe|guess)(?:\ (?:it|this|that)\ ?{_IS})?|best\ (?:fit|match)\ ?(?:is|:)
    |(?:classif|categori[sz]|label|tag|mark|rat|rout)\w*(?:\ \w+){{0,3}}\ (?:as|under|to)
    |(?:so|therefore|thus|hence|overall),?(?:\ (?:it|this|that|the\ \w+)(?:\ \w+)?\ ?{_IS})?):?{_FILLER}"""
)
"""Words that state an opinion, like "I'd go with" and "so it is"."""
PREDICATE_BEFORE = _cue(
    rf"""(?:(?:\b|(?=')){_IS}|\b(?:but|about|under|concerns|belongs\ (?:to|in)|matches|fits|get|это)
    |[是は:=→]|[-=]>)\s*{_FILLER}"""
)
"""Words that introduce a predicate, like "this is" and any "Key:"."""
VERDICT_AFTER = _cue(
    r"""\ ?(?:(?:is|seems|looks|would\ be|must\ be)\ (?:\w+ly\ )?(?:the\ |my\ )?(?:only\ |most\ |more\ )?
    (?:correct|right|best|better|answer|closest|appropriate|accurate)\b
    |(?:fits|matches|works)\ (?:best|better)|best\ \w+s\b|it\ is[.!])"""
)
TICK_AFTER = _cue(r"[^\n]*?(?:[✓✔✅]|(?:[-–—:(.,←]|\bis)\ ?(?:the\ )?(?:correct\b(?!\?)|right[.!]))")
"""An item of a list that is marked as the right one."""

DENIAL_BEFORE = _cue(
    r"""(?:(?:\b(?:not|never|cannot|neither|nor|than|instead\ of|unlike|except|as\ opposed\ to
        |nothing\ to\ do|rul(?:e[sd]?|ing)\ out|(?:eliminat|exclud)(?:e[sd]?|ing)
        |nicht|keine?|pas|não|не|no\ es)|n't)
    (?:\ (?:an?|the|be|to|as|of|it|it's|is|this|that|with|really|quite|very|exactly|about|under|like|think
        |believe|say|call|seem|appear|look|sound|fall|classify|classified|consider|considered|choose|pick|go
        |mention|related|case|option|choice|label|answer)\b){0,6}
    |\bno|(?:不是|并非|而非|不属于|不选|不|非))\ ?\Z"""
)
DENIAL_AFTER = _cue(
    r"""\ ?(?:(?:is|are|seems|was|would\ be|can\ be)\ (?:\w+ly\ |also\ |both\ |all\ )?
        (?:wrong|incorrect|out\b(?!\ of)|ruled\ out|eliminated|excluded|tempting|unlikely|irrelevant)
    |(?:is|are|does|do|would|can|ca)\ ?(?:not|n't)\ (?:be\ |quite\ |really\ )?(?:the\ |an?\ )?
        (?:correct|right|answer|it\b|best|relevant|appropriate|applicable|fit|apply|match|work\b)
    |[:—–-]\ (?:wrong|incorrect)[.\n]|fails?\b|では(?:ない|ありません)|じゃない|不对|不正确|错误)"""
)
HEDGE_BEFORE = _cue(
    rf"""(?:\b(?:maybe|perhaps|possibly|alternatively|otherwise
    |(?:could|might|may)\ (?:also\ |equally\ |well\ )?be)
    |(?:^|[.!?,;\n]\ ?)or),?(?:\ (?:it|it's|is|even))*{_FILLER}"""
)
HEDGE_AFTER = _cue(
    r"""\ ?(?:is\ (?:also|equally)\ (?:possible|correct|right|likely|valid)
    |(?:could|might|may)\ also\ (?:fit|apply|be)|(?:works|fits|applies)\ (?:too|as\ well))"""
)
DISMISSAL_AFTER = _cue(r"[^.\n]*?\b(?:but|however|yet)\b")
OR_BEFORE = _cue(rf"\bor(?:\ maybe|\ perhaps)?{_FILLER}")
OR_AFTER = _cue(r",?\ ?\(?or\b(?!\ rather|\ not\b|\ at\ least|\ more\ \w+ly)")
SUPPOSITION = _cue(
    r"""\b(?:if|unless|whether|suppose|at\ first|initially|tempted|tempting
    |(?:might|may|could|would)\ (?:think|argue)|some\ (?:\w+\ )?say
    |alternative|runner-up|second\ (?:best|choice)|confidence|wrong|incorrect)\b
    (?!.*\b(?:but|so|therefore)\b)"""
)
"""Words that make the rest of a sentence a supposition, and not a choice."""
LIST_BEFORE = _cue(
    r"\b(?:options|choices|labels|categories|classes|intents|candidates|between|among|one\ of)\b"
)

CLAUSE_END_AFTER = _cue(
    r"""\ ?(?:\Z|[\n.,;:!(<|。、—–]|-\ |[^\x00-ɏ]
    |(?:because|since|as|given|due|based|which|here|over|overall|i
        |category|label|intent|class|queue|issue)\b)"""
)
JOINER = _cue(
    r"""[ ,;/|&、(]*(?:(?:and/or|and|nor|vs\.?|(?P<or>or|oder|ou|или|或者?|还是|または))[ ,]*)?
    (?:(?:maybe|perhaps|possibly|option|choice|an?|the)\ ?)*"""
)
"""The text between two items of a list."""
ABSTENTION = _cue(
    r"""\bnone\ (?:of\ (?:the|these|them|those)\b(?!\ other|\ rest|\ remaining)
        |fits?\b|appl|is\ (?:correct|right))
    |\b(?:cannot|can't|unable\ to)\ (?:decide|tell|determine|say|choose)\b"""
)
RETRACTION = _cue(
    r"""\b(?:scratch\ that|i\ was\ wrong
    |(?:wait|no|actually|sorry),?\ that(?:'s|\ is)\ (?:wrong|incorrect|not\ right))"""
)
