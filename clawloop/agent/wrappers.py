"""The forms in which tools wrap a text: line numbers, and JSON strings."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from clawloop.core.messages import json_or

_JSON_STRING = re.compile(r'(?<!\\)"(?:[^"\\\n]|\\.)*"')
_GUTTER = re.compile(r"( *L?)(\d+)(\t|→|[|:] ?)")
_NUMBERED_LINES = re.compile(rf"^{_GUTTER.pattern}.*(?:\n(?:{_GUTTER.pattern}.*|[ \t]{{7}}$))*", re.MULTILINE)


class Quoted(NamedTuple):
    """A JSON string, as many tools return."""

    start: int
    end: int
    text: str
    is_ascii: bool
    """Whether its writer escapes other characters."""

    def wrap(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=self.is_ascii)


class Numbered(NamedTuple):
    """Lines with consecutive numbers. `nl` leaves the empty ones without."""

    start: int
    lines: list[str]

    @property
    def end(self) -> int:
        return self.start + len("\n".join(self.lines))

    @property
    def gutters(self) -> list[re.Match[str]]:
        return [*filter(None, map(_GUTTER.match, self.lines))]

    @property
    def separator(self) -> str:
        return min((each[3] for each in self.gutters if each.string[each.end() :]), key=len, default="\t")

    @property
    def text(self) -> str:
        gutters, width = map(_GUTTER.match, self.lines), len(self.separator)
        return "".join(f"{each.string[each.end(2) + width :]}\n" if each else "\n" for each in gutters)

    @property
    def windows(self) -> list[slice]:
        first, last = int(self.gutters[0][2]), int(self.gutters[-1][2])
        is_search = first == last or self.separator == ":"
        return [] if is_search else [slice(first - 1, None), slice(first - 1, last)]

    def wrap(self, text: str) -> str:
        first, *_ = gutters = self.gutters
        # A tool may strip the start of its output, and only the lowest numbers are padded.
        model = gutters[min(1, len(gutters) - 1)]
        width, fill = model.end(2) * model[0].startswith((" ", "0")), "0" if model[2][0] == "0" else " "
        blank = next((line for line in self.lines if not line.strip()), None)
        lines: list[str] = []
        number, separator = int(first[2]), self.separator
        for line in text.removesuffix("\n").split("\n"):
            if blank is None or line:
                gutter = f"{model[1].strip()}{number}".rjust(width, fill) if lines else first[1] + first[2]
                line, number = f"{gutter}{separator}{line}", number + 1
            lines.append(line or blank or "")
        return "\n".join(lines)


def wrappers_in(text: str) -> Iterator[Quoted | Numbered]:
    """Yield each run of numbered lines, and then each JSON string of several lines."""
    yield from _numbered(text)
    is_ascii = text.isascii() and ("\\u" in text or '": ' in text)  # Python's writer, unlike the others
    for each in _JSON_STRING.finditer(text) if "\\n" in text else ():
        if "\\n" in each[0]:
            yield Quoted(*each.span(), json_or(each[0], ""), is_ascii)


def _numbered(text: str) -> Iterator[Numbered]:
    for block in _NUMBERED_LINES.finditer(text):
        start, count, offset, keyed = block.start(), 0, 0, []
        for line in block[0].split("\n"):
            if gutter := _GUTTER.match(line):
                count += 1
                offset = int(gutter[2][:9]) - count
            keyed.append((offset, line))
        for _, group in groupby(keyed, lambda each: each[0]):
            yield (numbered := Numbered(start, [line for _, line in group]))
            start = numbered.end + 1
