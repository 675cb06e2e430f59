"""Finding keys, tokens and passwords in text, by their shape or their label."""

import re
from collections.abc import Iterable, Iterator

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
    (literal, re.compile(f"{_starts_a_word(literal)}(?:{rest})", re.ASCII))
    for literals, rest in _SHAPES.items()
    for literal in literals.split()
]
_BY_PLACE = [
    (literal, re.compile(literal + rest, re.ASCII))
    for literals, rest in _PLACES.items()
    for literal in literals.split()
]


def credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each one stands, in no order. They may overlap."""
    lowered = text.encode("ascii", "replace").lower().decode()  # unlike `lower`, it moves no character
    for rules, searched in ((_BY_SHAPE, text), (_BY_PLACE, lowered)):
        for literal, pattern in rules:
            if literal in searched:
                yield from (found.span(found.lastindex or 0) for found in pattern.finditer(searched))


def spliced(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Return `text` with each span replaced. Spans that overlap become one, with the first one's text."""
    pieces, position = [], 0
    for start, end, new in sorted(changes):
        if start >= position:
            pieces += [text[position:start], new]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
