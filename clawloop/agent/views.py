"""Finding a file's text in a message.

A view of a file is a run of its lines in order. It may be indented, have its placeholders filled, have line
numbers, or stand in a JSON string.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from clawloop.agent.passages import Span
from clawloop.agent.wrappers import Numbered, Quoted, wrappers_in

PLACEHOLDER = re.compile(
    r"\{\{[-#/>]? *[A-Za-z_][^{}\n]*\}\}|\{%.*?%\}|\{#.*?#\}|(?s:<!--.*?-->)|!`[^`\n]+`"
    r"|\$\{\w+\}|(?<!\$)\$\w+|%\(\w+\)[sd]|(?<!\{)\{(?:[A-Za-z_][\w.\[\]]*|\d*)(?:![rsa])?(?::[^{}\s]*)?\}"
)
"""What a program may replace or strip: the fields and tags of the usual template engines, and comments."""
FRONT_MATTER = re.compile(r"\A\ufeff?---[ \t]*\r?\n(.*?\n)---[ \t]*(?:\r?\n|\Z)", re.DOTALL)

READ_CHARS, QUOTED_CHARS, QUOTED_LINES = 40, 80, 3
"""How much of a file makes a partial view: in a tool's result, and in any other message."""

_PIECE = re.compile(r"\S(?:[^\r\n]*\S)?")
_SPACE = re.compile(r"\s*")
_ESCAPED = re.compile(r"([{}$%])\1")


class Piece(NamedTuple):
    """A placeholder, or the text of a line between placeholders, without the space around it."""

    start: int
    end: int
    text: str
    gap: str
    """The space before it."""
    is_placeholder: bool

    @property
    def spellings(self) -> list[str]:
        """As it is written, and as a template engine prints it."""
        return [self.text] if self.is_placeholder else [*dict.fromkeys([self.text, unescaped(self.text)])]


class View(NamedTuple):
    pieces: tuple[Piece, ...]
    """Those of the whole file."""
    spans: dict[int, Span]
    """Where the message has each piece that it shows, by the piece's position."""
    is_whole: bool
    text: str
    """The text that `spans` are in."""

    @property
    def size(self) -> int:
        return _size(self.spans)

    @property
    def span(self) -> Span:
        return self.spans[min(self.spans)][0], self.spans[max(self.spans)][1]

    @property
    def span_in_file(self) -> Span:
        return self.pieces[min(self.spans)].start, self.pieces[max(self.spans)].end

    @property
    def stretches(self) -> Iterator[str]:
        """Yield the long passages of the view that have no filled placeholder."""
        for _, group in groupby(enumerate(self.spans), lambda each: each[1] - each[0]):
            spans = [self.spans[n] for _, n in group]
            if spans[-1][1] - spans[0][0] >= QUOTED_CHARS:
                yield self.text[spans[0][0] : spans[-1][1]]

    @property
    def filled(self) -> frozenset[str]:
        """The placeholders in and beside the view that the message does not show."""
        near = range(max(0, min(self.spans) - 1), min(len(self.pieces), max(self.spans) + 2))
        pieces = (self.pieces[n] for n in near if n not in self.spans)
        return frozenset(piece.text for piece in pieces if piece.is_placeholder)


def views_in(text: str, files: tuple[str, ...], is_result: bool) -> Iterator[tuple[int, View]]:
    """Yield each view in a message's text, with the position of its file. `is_result` is for a tool's."""
    rest, wrappers = unwrapped(text, files, is_result)
    yield from plain_views(rest, files, is_result)
    for each in wrappers:
        yield from _views_inside(each, files, is_result)


@lru_cache(maxsize=1024)  # an agent sends its whole history again with each call
def unwrapped(text: str, files: tuple[str, ...], is_result: bool) -> tuple[str, list[Quoted | Numbered]]:
    """Return the wrappers that hold a view, after the text with those blanked out."""
    rest, found = text, []
    for each in wrappers_in(text):
        if "\0" not in (rest[each.start], rest[each.end - 1]) and any(_views_inside(each, files, is_result)):
            rest = rest[: each.start].ljust(each.end, "\0") + rest[each.end :]
            found.append(each)
    return rest, found


def _views_inside(
    wrapper: Quoted | Numbered, files: tuple[str, ...], is_result: bool
) -> Iterable[tuple[int, View]]:
    return (views_in if isinstance(wrapper, Quoted) else plain_views)(wrapper.text, files, is_result)


@lru_cache(maxsize=64)
def pieces_of(file: str) -> tuple[Piece, ...]:
    found: list[Piece] = []
    end = int(file.startswith("\ufeff"))
    for field in [*PLACEHOLDER.finditer(file), None]:
        for each in filter(None, (*_PIECE.finditer(file, end, field.start() if field else len(file)), field)):
            found.append(Piece(*each.span(), each[0], file[end : each.start()], each is field))
            end = each.end()
    return tuple(found)


@lru_cache(maxsize=1024)
def plain_views(text: str, files: tuple[str, ...], is_result: bool) -> list[tuple[int, View]]:
    """Return the views that share no text. Where files have lines in common, the longest view wins."""
    found = [(n, view) for n, file in enumerate(files) for view in _runs(text, file)]
    views, taken = [], bytearray(len(text))
    for n, view in sorted(found, key=lambda each: (-each[1].size, not each[1].is_whole)):
        is_long = view.size >= QUOTED_CHARS and len(view.spans) >= QUOTED_LINES
        is_view = view.is_whole or is_long or (is_result and view.size >= READ_CHARS)
        if is_view and all(taken.find(1, *span) < 0 for span in view.spans.values()):
            views.append((n, view))
            for start, end in view.spans.values():
                taken[start:end] = b"\1" * (end - start)
    return views


def _runs(text: str, file: str) -> Iterator[View]:
    pieces, body = pieces_of(file), head.end() if (head := FRONT_MATTER.match(file)) else 0
    worded = [n for n, p in enumerate(pieces) if p.start >= body and not p.is_placeholder and _has_words(p)]
    visited: set[tuple[int, int]] = set()
    for first, piece in enumerate(pieces):
        # Any text has many a bracket or dash, so a view does not start with one.
        for start in _occurrences(piece, text, 0) if len(piece.text) > 3 or not first else ():
            if (first, start) in visited:
                continue
            spans = _stretch(pieces, first, text, start)
            while _size(spans) > 3 and (more := _after_placeholder(pieces, spans, text)):
                spans |= more
            visited.update((n, span[0]) for n, span in spans.items())
            is_whole = bool(worded) and worded[0] in spans and worded[-1] in spans
            if is_whole or _size(spans) >= READ_CHARS:
                yield View(pieces, spans, is_whole, text)


def _stretch(pieces: Sequence[Piece], first: int, text: str, position: int) -> dict[int, Span]:
    """Return where the pieces from `first` on follow one another, with only space between."""
    spans = {}
    for n in range(first, len(pieces)):
        start = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        if not (shown := next((each for each in pieces[n].spellings if text.startswith(each, start)), "")):
            break
        spans[n] = start, (position := start + len(shown))
    return spans


def _after_placeholder(pieces: Sequence[Piece], spans: dict[int, Span], text: str) -> dict[int, Span]:
    """Return the stretch that follows the value of the next placeholder. A tag may skip a whole block."""
    last, has_tag = next(reversed(spans)), False
    if last + 1 == len(pieces) or not pieces[last + 1].is_placeholder:
        return {}
    for n, (before, piece) in enumerate(pairwise(pieces[last + 1 :]), last + 2):
        has_tag |= before.text.startswith(("{%", "{{#"))
        if piece.is_placeholder or not before.is_placeholder:
            continue
        stretches = (_stretch(pieces, n, text, start) for start in _occurrences(piece, text, spans[last][1]))
        best = max(stretches, key=lambda each: _fit(each, pieces, text), default={})
        is_complete = best and all(each.is_placeholder for each in pieces[max(best) + 1 : max(best) + 2])
        if is_complete or _size(best) >= READ_CHARS // 2:
            return best
        if not has_tag:
            break
    return {}


def _fit(spans: dict[int, Span], pieces: Sequence[Piece], text: str) -> tuple[int, bool, bool]:
    """Rank the places of a stretch, since a value may hold its words too."""
    first, last = min(spans), len(pieces) - 1
    is_spaced_alike = text.endswith(pieces[first].gap.replace("\r", ""), 0, spans[first][0])
    return len(spans), is_spaced_alike, last in spans and bool(_SPACE.fullmatch(text, spans[last][1]))


def _occurrences(piece: Piece, text: str, start: int) -> Iterator[int]:
    for spelling in piece.spellings:
        position = start - 1
        while (position := text.find(spelling, position + 1)) >= 0:
            yield position


def _has_words(piece: Piece) -> bool:
    return sum(map(str.isalpha, piece.text[:80])) > 3


def _size(spans: dict[int, Span]) -> int:
    return sum(end - start for start, end in spans.values())


@lru_cache(maxsize=4096)
def unescaped(text: str) -> str:
    return _ESCAPED.sub(r"\1", text)
