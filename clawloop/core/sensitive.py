"""Finding credentials and personal details in text: keys, passwords, addresses and account numbers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, cast

# Each pattern follows a literal: finding those is ten times as fast as one pattern with many branches.
_SHAPES = {
    "sk-": r"[\w-]{16,}|(?=[a-zA-Z_-]{0,15}\d)[\w-]{8,}",  # self-hosted gateways have short keys
    "rk- xai- pplx- nvapi- tvly- glpat- pypi- xoxb- xoxp- xapp-": r"[\w-]{16,}",
    "sk_ rk_": r"(?=live_|test_|[a-zA-Z_]{0,99}\d)\w{16,}",
    "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ whsec_": r"\w{16,}",
    "hf_ gsk_ npm_ r8_": r"[A-Za-z0-9]{20,}",
    "AKIA ASIA": r"[A-Z0-9]{16}",
    "AIza ya29.": r"[\w-]{30,}",
    "eyJ": r"[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",
    "-----BEGIN": r" [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:[\w+/=\s:,]|\\[nr]|-(?!-))*+"
    r"(?:-----END[A-Z ]{0,50}-----)?",
}
# The secret is the group. It stops short of quotes, so that JSON inside a string stays valid.
_QUOTED = r"""[\\"']{0,2} {0,3}[:=] {0,3}\\?["']([^"'\\\n]{4,})"""
_NO_WORD = r"""(?=[^\s"'\\]{0,200}\d|[a-z/+]{20})"""
_BARE = r"(?:=|(?: {0,3}[:=] {0,3}| is )" + _NO_WORD + r""")(?![\w.]{0,99}\()([^\s"'\\,;&()]{6,})"""
_PLACES = {
    "secret token password passwd passphrase": f"(?:{_QUOTED}|{_BARE})",
    "key": r"(?:(?<=apikey)|(?<=api.key)|(?<=(?:access|secret)key)|(?<=(?:access|secret).key)"
    f"|(?<=private.key))(?:{_QUOTED}|{_BARE})",
    "bearer": r" {1,3}(?=[\w.~+/=-]{0,19}[\d_=-]|[\w.~+/=-]{20})([\w.~+/=-]{8,})",
    "authorization": r"""[\\"']{0,2}: ?[\\"']{0,2}(?:basic|token|bearer) ([\w.~+/=-]+)""",
    "curl": r""" [^\n]{0,200}?(?<= )(?:-u|--user) [\\"']{0,2}[\w.@-]{0,100}:([^\s"'\\]+)""",
    "://": r"""[^\s:/@"']{0,100}:([^\s/@"'\\]{1,200})@""",
}


def _starts_a_word(literal: str) -> str:
    escaped = re.escape(literal)
    return rf"{escaped}(?:(?<![\w-]{escaped})|(?<=\\[nrt]{escaped}))"


_BY_SHAPE = [
    (literal, f"{_starts_a_word(literal)}(?:{rest})")
    for literals, rest in _SHAPES.items()
    for literal in literals.split()
]
_BY_PLACE = [(literal, literal + rest) for literals, rest in _PLACES.items() for literal in literals.split()]


def credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each key, token or password, in no order. Spans may overlap."""
    lowered = text.encode("ascii", "replace").lower().decode()  # unlike `lower`, it moves no character
    for rules, searched in ((_BY_SHAPE, text), (_BY_PLACE, lowered)):
        for literal, pattern in rules:
            if literal in searched:
                matches = re.finditer(pattern, searched, re.ASCII)  # compiled on first use: most never are
                yield from (found.span(found.lastindex or 0) for found in matches)


def spliced(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Return `text` with each span replaced. Spans that overlap become one, with the first one's text."""
    pieces, position = [], 0
    for start, end, new in sorted(changes):
        if start >= position:
            pieces += [text[position:start], new]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


Kind = Literal["email", "phone", "card", "iban", "account"]

_ROLES = re.compile(
    r"(support|help(desk)?|billing|sales|info|contact|hello|service|care|team|admin|legal|privacy|security"
    r"|returns|refunds|orders|accounts|abuse|press|hr|it|no-?reply|customer.?(care|service|support))@"
)
_START = r"(?:(?<![\w\\])|(?<=\\[nrt]))"  # a tool call's arguments are JSON, with escaped line breaks
_EMAIL = re.compile(
    r"(?:(?<![a-z0-9À-ɏ_.%+\\-])|(?<=\\[nrt]))[a-z0-9À-ɏ_.%+-]{1,64}+(?:'[a-z0-9_.-]{1,64})?"
    r"@(?:[a-z0-9À-ɏ-]{1,63}\.){1,8}(?!png|jpe?g)[a-z]{2,24}",
    re.IGNORECASE,
)
_MANY_DIGITS = re.compile(r"[0-9](?:[ ()./\xa0–-]{0,3}+[0-9]){6}")
_IBAN_START = re.compile(r"[0-9](?<=[A-Za-z]{2}.)[0-9]")
_IBAN = re.compile(
    rf"{_START}[a-z]{{2}}\d\d(?: ?[a-z0-9]{{4}}){{2,7}}(?: ?[a-z0-9]{{1,3}})?\b", re.IGNORECASE | re.ASCII
)
_NUMBER = re.compile(
    rf"(?=[\d+(]){_START}(?<!\d[.:/-])(?<![$€£])(?<![A-Z]-)"
    r"[+(]{0,2}\d++(?:(?:\)[ -]?| ?\(| - |[ ./\xa0–-])\d++)*",
    re.ASCII,
)
"""Groups of digits. A number that counts starts at a space in it, and ends with a group."""
_LINK = r"(?:[\W_]{0,6}(?:numbers?|num|nr|no|is|was|me|us|back|at|on|to|my))*\.?[\s:#=*(\"'\\-]{0,6}$"
_CUE = re.compile(
    rf"""(?<![a-z])(?:
        (?P<phone>(?:tele|cell)?(?:ph|f)one?|t[eé]l|tel[eé]fono|mobile?|cell|fax|whatsapp|call|my[ ]number
            |(?:text|reach|ring|contact)[ ](?:me|us))
        |(?P<card>card|visa|mastercard|amex)
        |(?P<account>account|acct|iban|routing|passport|ssn|social[ ]security|licen[cs]e)
        |(?P<id>(?:order|invoice|ticket|tracking|ref|reference|serial|isbn|sku|transaction)(?:[\W_]?id)?)
    ){_LINK}""",
    re.VERBOSE,
)
"""The words that say what the number after them is."""
_END = r"(?!\d|[.:/-]\d)"
_FORMS = [
    (cast(Kind, kind), re.compile(rf"(?:{form}){_END}", re.ASCII))
    for kind, form in [
        ("card", r"[2-6]\d{3}([ .\xa0–-])(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5})"),
        ("card", r"3[47]\d{13}|(?:4\d|5[1-5]|2[2-7]|35|6\d)\d{14}"),
        ("account", r"\d{3}-\d\d-\d{4}"),
        ("phone", r"(?!\+\d+\.\d+(?![.\d]))\(?\+[1-9](?:\D{0,3}\d){8,14}"),
        ("phone", r"(?:1[ .-]?)?(?:\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}([.-])\d{3}\1|[2-9]\d\d \d{3}[ -])\d{4}"),
        ("phone", r"\(?(?:00[1-9]\d? ?\d|0[1-9])\d{0,4}(?:(?:\) ?|[ ./-])\d{2,8}){1,4}|\(?0[1-9]\d{8,9}"),
    ]
]
_ANY_FORM = re.compile(rf"[+(]{{0,2}}\d(?:\D{{0,3}}\d){{6,18}}{_END}", re.ASCII)
_DATE = re.compile(r"(?:\d\d?([./ -])\d\d?\1(?:19|20)\d\d|(?:19|20)\d\d([./-])\d\d?\2\d\d?)(?!\d)")
_SHORT_DATE = re.compile(r"\d\d([./-])\d\d\1\d\d(?![\d./-])|\d+\.\d+$")
_MINUTES = re.compile(r":\d")
_SHORTEST_NATIONAL = 9


class Detail(NamedTuple):
    kind: Kind
    start: int
    end: int
    text: str

    @property
    def key(self) -> str:
        """The comparison key, equal however the detail is written. A phone's omits its country and area."""
        if self.kind == "email":
            return self.text.lower()
        characters = "".join(filter(str.isalnum, self.text)).upper()
        return characters[-7:] if self.kind == "phone" else characters

    @property
    def is_role_address(self) -> bool:
        """Whether this is a department's address, like support@, and not a person's."""
        return bool(_ROLES.match(self.key))


@lru_cache(maxsize=16)  # a row's texts are asked about several times
def details_in(text: str) -> Sequence[Detail]:
    """Return the personal details of a text in order, none overlapping another."""
    found = [Detail("email", *each.span(), each[0]) for each in _EMAIL.finditer(text)] if "@" in text else []
    if _MANY_DIGITS.search(text):
        found += [*_ibans(text), *_numbers(text)]
    details: list[Detail] = []
    for detail in sorted(found, key=lambda detail: detail.start):
        if not details or detail.start >= details[-1].end:
            details.append(detail)
    return details


def luhn_sum(digits: str) -> int:
    """Return the checksum that is 0 for a card number."""
    return sum(sum(divmod(int(digit) << n % 2, 10)) for n, digit in enumerate(reversed(digits))) % 10


def iban_sum(iban: str) -> int:
    """Return the checksum that is 1 for an IBAN."""
    return int("".join(str(int(each, 36)) for each in iban[4:] + iban[:4] if each != " ")) % 97


def _ibans(text: str) -> Iterator[Detail]:
    for found in _IBAN.finditer(text) if _IBAN_START.search(text) else ():
        iban = found[0]
        while len(iban.replace(" ", "")) >= 15:
            if iban_sum(iban) == 1 and _MANY_DIGITS.search(iban) and (iban.isupper() or iban.islower()):
                yield Detail("iban", found.start(), found.start() + len(iban), iban)
                break
            iban = iban.rpartition(" ")[0]  # the match may have run on into the next word


def _numbers(text: str) -> Iterator[Detail]:
    for run in _NUMBER.finditer(text):
        if not _MANY_DIGITS.search(run[0]):
            continue
        before = text[max(0, run.start() - 40) : run.start()].lower()
        cue = said.lastgroup if (said := _CUE.search(before)) else None
        end = run.end() + 2 * bool(_MINUTES.match(text, run.end()))
        starts = [run.start(), *(run.start() + space.end() for space in re.finditer(" ", run[0]))]
        formed = [detail for start in starts if (detail := _by_form(text, start, end))]
        if cue == "id":  # it labels only the first number, and none with a country code
            yield from (each for each in formed if each.start > run.start() or "+" in each.text)
        elif formed:
            yield from formed
        elif cue and (found := _ANY_FORM.match(text, run.start(), end)) and not _is_date(found[0]):
            yield Detail(cast(Kind, cue), *found.span(), found[0])


def _by_form(text: str, start: int, end: int) -> Detail | None:
    for kind, form in _FORMS:
        if found := form.match(text, start, end):
            digits = re.sub(r"\D", "", found[0])
            is_odd_phone = len(digits) < _SHORTEST_NATIONAL or _is_date(found[0])
            if not (luhn_sum(digits) if kind == "card" else is_odd_phone):
                return Detail(kind, *found.span(), found[0])
    return None


def _is_date(number: str) -> bool:
    return bool(_DATE.match(number) or _SHORT_DATE.match(number))
