"""Parsing numbers from prose, Markdown and LaTeX into exact fractions, without `eval`."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import product

MAX_DIGITS = 400
"""The limit on a number's length and exponent. A larger one is not read."""
MAX_SCALE_WORDS = 8

DECIMAL_COMMA = re.compile(
    r"(?<![\d.,(])(?:\d{1,3}(?:\.\d{3})+,\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}|0,\d+|\d+,(?:\d\d?|\d{4,}))(?![.,]?\d)"
)
"""A numeral whose shape shows that its decimal mark is a comma."""

_LOCALES = "en de fr es pt it nl pl cs sv da fi hu ro tr ru uk el id vi th hi fa ar he ja ko zh zh_Hant"
_POINT_WORDS = re.compile(r"(?i:\b(?:the|and|of|to|it|is|are|has|she|he|they|what|how)\b)|[\u2e80-\ud7ff]+")
_COMMA_WORDS = re.compile(
    r"(?<!\\)\b(?:(?i:der|die|das|ist|sind|und|er|sie|ergebnis|antwort"
    r"|de|el|la|le|les|es|est|son|il|het|een|adalah|cevap)\b|[a-z]*[ß-öø-ɏ]|[Ά-ӿ]{2})"
)
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator notes
        (r"\\(?:begin|end)\{(?:align|equation)[a-z*]*\}|&(?==)|(?<=\d):00\b", ""),
        (r"\{,\}|,\\!|٬|(?<=\d)['’](?=\d{3}\b)", ","),
        (r"٫|(?<=\d)．(?=\d)", "."),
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
_DECIMAL = (
    r"(?<![,(])(?:\d{1,3}(?:[.\ ]\d{3})+|\d+),\d+(?![.,]?\d)|[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\d)"
    r"|(?:\d{1,3}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3}|(?:\ \d{3})+(?!/))(?!\d)|\d+)(?:\.\d+)?|\.\d+"
)
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![a-z\d)%])-|\bnegative\ )?(?<![\d_])(?<!\d\.)(?<![a-z])
    (?:(?P<whole>\d+)\ (?=\d+/\d))?
    (?P<top>{_DECIMAL})
    (?:\ ?/\ ?(?P<bottom>-?(?:{_DECIMAL})))?
    (?:(?:e|\ ?\*\ ?10\^\{{?)(?P<exponent>[-+]?\d+)\}}?)?
    (?P<percent>\ ?(?:[%％]|percent\b))?""",
    re.VERBOSE | re.IGNORECASE,
)
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WORD_NEXT = re.compile(r" ?[^\W\d_]")
# Other letters after a number are algebra, as in `2 x` and `3 pi`.
_UNIT = re.compile(
    r"[\u2e80-\ud7ff]{0,2}(?: (?:[^\W\d_]{3,}|[ckm]m|[km]g|m[lL]|ft|in|lb|oz|[mgshL])(?:/[a-z]+)?)*\.?"
)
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
    doubtful: tuple[Fraction, ...] = ()
    """Values that it may stand for, but gets no credit for: in English, 1.234 as a thousand and more."""

    def may_equal(self, other: "Number", tolerance: float = 0.0) -> bool:
        pairs = [*product(self.doubtful, other.readings), *product(self.readings, other.doubtful)]
        return any(_are_close(a, b, tolerance) for a, b in pairs)

    def equals(self, other: "Number", tolerance: float = 0.0) -> bool:
        """Whether two numbers agree within `tolerance`, or to six decimals and four significant digits.

        So 0.333333 is 1/3.
        """
        mine, theirs = self.readings, other.readings
        if len(mine) == len(theirs):  # 5% is not 0.05%
            mine, theirs = mine[-1:], theirs[-1:]
        return any(_are_close(a, b, tolerance) for a in mine for b in theirs)


def _are_close(a: Fraction, b: Fraction, tolerance: float) -> bool:
    return a == b or abs(a - b) <= max(Fraction(str(tolerance)), min(Fraction(5, 10**7), abs(b) / 10**4))


def strip_markup(text: str) -> str:
    """Drop Markdown, currency signs and LaTeX's typesetting, and spell operators and fractions one way."""
    text = _VULGAR.sub(lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/"), text)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text.strip()


def in_digits(text: str) -> str:
    """Write the numbers from zero to ninety-nine in digits."""
    return _SPELLED.sub(lambda m: str(sum(_WORDS.get(w, 0) for w in re.split("[- ]", m[0].lower()))), text)


def decimal_mark(text: str) -> str | None:
    """Return the decimal mark that a text's numerals or its language suggest, if they do."""
    lead = len(DECIMAL_COMMA.findall(text) + _COMMA_WORDS.findall(text)) - len(_POINT_WORDS.findall(text))
    return "," if lead > 0 else "." if lead < 0 else None


def find_numbers(plain: str, mark: str | None = ".", question: str = "") -> list[Number]:
    """Return every number in a text that has been through `strip_markup`.

    `mark` decides what 1.234 and 1,234 are. If the `question` asks for millions, "3 million" is also 3.
    """
    numbers, position = [], 0
    while match := _NUMBER.search(plain, position):
        numbers.append(_scaled(_read(match, mark), plain, question))
        position = numbers[-1].end
    return numbers


def as_number(text: str, mark: str = ".") -> Number | None:
    """Parse `text` as a single number; only markup and a unit may surround it."""
    plain = strip_markup(text)
    numbers = find_numbers(plain, mark) if _NUMBER.match(plain) else []
    if len(numbers) != 1 or not numbers[0].readings:
        return None
    without_text = re.sub(r"\\(?:text|mbox) ?\{[^{}]*\}(?:\^\d)?", "", text)
    is_alone = _UNIT.fullmatch(plain, numbers[0].end) or (without_text != text and as_number(without_text))
    return numbers[0] if is_alone else None


def _read(match: re.Match[str], mark: str | None) -> Number:
    if len(match[0]) > MAX_DIGITS or abs(exponent := int(match["exponent"] or 0)) > MAX_DIGITS:
        return Number((), *match.span())
    if match[0].isdecimal():  # most numbers need none of the slow arithmetic below
        return Number((Fraction(int(match[0])),), *match.span())
    if not (bottom := _value(match["bottom"] or "1", mark)):
        return Number((), *match.span())

    def values(mark: str | None) -> tuple[Fraction, ...]:
        size = (int(match["whole"] or 0) + _value(match["top"], mark) / bottom) * Fraction(10) ** exponent
        value = -size if match["minus"] else size
        return (value, value / 100) if match["percent"] else (value,)

    if not _EITHER_MARK.fullmatch(match["top"]):
        return Number(values(mark), *match.span())
    if mark is None and match["top"].endswith(".000"):  # as likely 70,000 as 70
        return Number((), *match.span(), doubtful=values(".") + values(","))
    return Number(values(mark), *match.span(), doubtful=values("." if mark == "," else ","))


def _value(numeral: str, mark: str | None) -> Fraction:
    has_comma = mark == "," if _EITHER_MARK.fullmatch(numeral) else re.search(r"^[^,]*,\d+$|\..*\.", numeral)
    return Fraction(re.sub("[. ]" if has_comma else "[, ]", "", numeral).replace(",", "."))


def _scaled(number: Number, plain: str, question: str) -> Number:
    """Return the number with the words of scale after it, and the terms that go on, as in 1億2000万."""
    if len(number.readings) != 1 or not _WORD_NEXT.match(plain, number.end):
        return number
    pattern, scales = _scale_words()
    terms, end, words = [abs(number.readings[0])], number.end, list[str]()
    while (word := pattern.match(plain, end)) and len(words) < MAX_SCALE_WORDS:
        words.append(word[1])
        scale, end, value = scales.get(word[1].casefold(), 1), word.end(), terms.pop()
        while terms and terms[-1] < scale:
            value += terms.pop()
        terms.append(value * scale)
        more = _NUMBER.match(plain, end + plain.startswith(" ", end))
        is_term = more and more[0].isdecimal() and len(more[0]) < MAX_DIGITS and int(more[0]) < scale
        if more and is_term and (more.start() == end or pattern.match(plain, more.end())):
            terms, end = [*terms, Fraction(int(more[0]))], more.end()
    if not words:
        return number
    total = sum(terms, Fraction()) * (-1 if number.readings[0] < 0 else 1)
    is_unit = re.search(rf"(?<!\d)(?<!\d ){re.escape(words[0])}", question, re.IGNORECASE)
    doubtful = tuple(value * total / number.readings[0] for value in number.doubtful)
    return Number((*(number.readings if is_unit else ()), total), number.start, end, doubtful)


@cache
def _scale_words() -> tuple[re.Pattern[str], dict[str, int]]:
    """Return a pattern for the words that multiply a number, like "Millionen" and "万", and their values."""
    from babel import Locale  # slow to import

    scales = {"hundred": 100, "dozen": 12, "lakh": 10**5, "crore": 10**7, "百": 100, "千": 1000, "백": 100}
    for name in _LOCALES.split():  # where they disagree, as on "billion", the first decides
        for forms in Locale.parse(name).compact_decimal_formats.values():
            for size, form in (each for by_size in forms.values() for each in by_size.items()):
                word = " ".join(form.pattern.replace("0", "").replace("'", "").split()).rstrip(".").casefold()
                if "0" in form.pattern and (len(word) > 2 or word >= "\u2e80"):  # "M" may be metres
                    scales.setdefault(word, int(size) // 10 ** (form.pattern.count("0") - 1))
    words = (re.escape(w) + r"(?![^\W\d])" * (w < "\u2e80") for w in sorted(scales, key=len, reverse=True))
    return re.compile(f" ?({'|'.join(words)})", re.IGNORECASE), scales
