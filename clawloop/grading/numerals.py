"""Parsing numbers from prose, Markdown and LaTeX into exact fractions, without `eval`."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

MAX_DIGITS = 400
"""The limit on a number's length and exponent. A larger one is not read."""

_SCALES = {
    "%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator notes
        (r"\\(?:begin|end)\{(?:align|equation)[a-z*]*\}|&(?==)|(?<=\d):00\b", ""),
        (r"\{,\}|,\\!", ","),
        (r"\\[,;: ]|\\q?quad|[^\S\n]", " "),
        (r"\\(?:text[a-z]{0,6}|math[a-z]{2,3}|mbox) ?\{([^{}]{0,200})\}", r" \1 "),
        (r"\^ ?\{? ?\\circ ?\}?|°|(?<=[a-z]{2}) ?\^\{?[23]\}?|(?<= m) ?\^\{?[23]\}?", " "),
        (r"\\(?:left|right|displaystyle)\b|\\[!()\[\]$]|[$€£¥₹`]|\*\*(?!\d)|(?<!\d)\*\*|__", ""),
        (r"(?<![\w)*])\*(?! )([^*\n]{1,80})(?<! )\*(?![\w(])", r"\1"),  # italics
        (r"\b(?:USD|EUR|GBP|Rs\.?) ?(?=\d)|\\(?=%)", ""),
        (r"[−–]", "-"),
        (r"\\times|\\cdot|[×·]", "*"),
        (r"\\div|÷", "/"),
        (r"\\approx|\\[Rr]ightarrow|\\implies|[-=]>|[≈→⇒]", "="),
        (r"(?<=[\w}])(?=\\[dtc]?frac)", " "),
        (r"\\[dtc]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?(-?[\d.,]+) ?\}|(\d))", r"\1\2/\3\4"),
        (r" {2,}", " "),
        (r"(^|[=:(] ?|\bis )- (?=\d+(?:\.\d+)?/)", r"\1-"),  # the sign of a \frac
    ]
]
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_DECIMAL = r"(?:\d{1,3}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3}|(?:\ \d{3})+(?!/))(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)%])-|\bnegative\ )?(?<![\d_])(?<!\d\.)(?<![a-z])
    (?:(?P<whole>\d+)\ (?=\d+/\d))?
    (?P<top>{_DECIMAL})
    (?:\ ?/\ ?(?P<bottom>-?(?:{_DECIMAL})))?
    (?:(?:e|\ ?\*\ ?10\^\{{?)(?P<exponent>[-+]?\d+)\}}?)?
    (?:\ ?(?P<scale>%|(?:{"|".join(_SCALES)})\b))?""",
    re.VERBOSE | re.IGNORECASE,
)
# Other letters after a number are algebra, as in `2 x` and `3 pi`.
_UNIT = re.compile(r"(?: (?:[^\W\d_]{3,}|[ckm]m|[km]g|m[lL]|ft|in|lb|oz|[mgshL])(?:/[a-z]+)?)*\.?")
_ONES = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_WORDS = {word: n for n, word in enumerate(_ONES)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_SPELLED = re.compile(
    rf"\b(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_ONES[1:10])})|{'|'.join(_WORDS)})\b", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Number:
    """A number and its place in a text."""

    readings: tuple[Fraction, ...]
    """Its possible values: 50% is both 50 and 0.5. Empty for 1/0 or 1e999999."""
    start: int
    end: int

    def equals(self, other: "Number", tolerance: float = 0.0) -> bool:
        """Whether two numbers agree within `tolerance`, or to six decimals and four significant digits.

        So 0.333333 is 1/3.
        """
        mine, theirs = self.readings, other.readings
        if len(mine) == len(theirs):  # 5% is not 5 million, nor 0.05%
            mine, theirs = mine[-1:], theirs[-1:]
        return any(
            a == b or abs(a - b) <= max(Fraction(str(tolerance)), min(Fraction(5, 10**7), abs(b) / 10**4))
            for a in mine
            for b in theirs
        )


def strip_markup(text: str) -> str:
    """Drop Markdown, currency signs and LaTeX's typesetting, and spell operators and fractions one way."""
    text = _VULGAR.sub(lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/"), text)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text.strip()


def in_digits(text: str) -> str:
    """Write the numbers from zero to ninety-nine in digits."""
    return _SPELLED.sub(lambda m: str(sum(_WORDS.get(w, 0) for w in re.split("[- ]", m[0].lower()))), text)


def find_numbers(plain: str) -> list[Number]:
    """Return every number in a text that has been through `strip_markup`."""
    return [Number(_readings(match), *match.span()) for match in _NUMBER.finditer(plain)]


def as_number(text: str) -> Number | None:
    """Parse `text` as a single number; only markup and a unit may surround it."""
    plain = strip_markup(text)
    numbers = find_numbers(plain)
    if len(numbers) != 1 or numbers[0].start or not numbers[0].readings:
        return None
    if _UNIT.fullmatch(plain, numbers[0].end):
        return numbers[0]
    without_text = re.sub(r"\\(?:text|mbox) ?\{[^{}]*\}(?:\^\d)?", "", text)
    return numbers[0] if without_text != text and as_number(without_text) else None


def _readings(match: re.Match[str]) -> tuple[Fraction, ...]:
    if len(match[0]) > MAX_DIGITS or abs(exponent := int(match["exponent"] or 0)) > MAX_DIGITS:
        return ()
    if match[0].isdecimal():  # most numbers need none of the slow arithmetic below
        return (Fraction(int(match[0])),)
    whole, top, bottom = (
        Fraction(re.sub("[, ]", "", match[part] or default))
        for part, default in [("whole", "0"), ("top", "0"), ("bottom", "1")]
    )
    if not bottom:
        return ()
    value = (whole + top / bottom) * Fraction(10) ** exponent * (-1 if match["minus"] else 1)
    scale = _SCALES.get((match["scale"] or "").lower())
    return (value, value * scale) if scale else (value,)
