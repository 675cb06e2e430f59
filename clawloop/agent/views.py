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
_LINE_END = re.compile(r"[ \t]*(?:\r?\n|\Z)")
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


Stretch = dict[int, Span]
"""Where a text has pieces that follow one another with only space between, by each piece's position."""


class View(NamedTuple):
    pieces: tuple[Piece, ...]
    """Those of the whole file."""
    spans: dict[int, Span]
    """Where the message has each piece that it shows, by the piece's position."""
    is_whole: bool
    text: str
    """The text that `spans` are in."""
    doubtful: frozenset[int]
    """The pieces that a placeholder's value has too, so that it is not known which text is the file's."""

    @property
    def size(self) -> int:
        return _size(self.spans)

    @property
    def span(self) -> Span:
        return _start(self.spans), _end(self.spans)

    @property
    def spans_in_file(self) -> Iterator[Span]:
        """Yield the ranges of the file whose place in the text is known."""
        for is_doubtful, group in groupby(
            range(min(self.spans), max(self.spans) + 1), self.doubtful.__contains__
        ):
            if not is_doubtful:
                positions = [*group]
                yield self.pieces[positions[0]].start, self.pieces[positions[-1]].end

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
            spans = _joined(stretches := _earliest(pieces, first, text, start))
            visited.update((n, span[0]) for n, span in spans.items())
            is_whole = bool(worded) and worded[0] in spans and worded[-1] in spans
            if is_whole or _size(spans) >= READ_CHARS:
                spans, doubtful = _settled(stretches, pieces, text)
                visited.update((n, span[0]) for n, span in spans.items())
                yield View(pieces, spans, is_whole, text, doubtful)


def _earliest(pieces: Sequence[Piece], first: int, text: str, position: int) -> list[Stretch]:
    """Return the stretches from this piece on, with the shortest values between them."""
    stretches = [_stretch(pieces, first, text, position)]
    while _size(stretches[0]) > 3 and (more := _after_placeholder(pieces, stretches[-1], text)):
        stretches.append(more)
    return stretches


def _settled(
    earliest: list[Stretch], pieces: Sequence[Piece], text: str
) -> tuple[dict[int, Span], frozenset[int]]:
    """Return the pieces' places, and the pieces whose line could as well stand later, inside a value."""
    limit = _next_copy(earliest, pieces, text) if len(earliest) > 1 else len(text)
    stretches, may_move = [*earliest], [False] * len(earliest)
    for n in range(len(earliest) - 1, 0, -1):
        first, fit = min(earliest[n]), _fit(earliest[n], pieces, text)
        starts = _occurrences(pieces[first], text, _start(earliest[n]))
        places = (_stretch(pieces, first, text, start) for start in starts if start < limit)
        alike = (each for each in places if _end(each) <= limit and _fit(each, pieces, text) == fit)
        latest = max(alike, key=_start, default=earliest[n])
        if len(pieces) - 1 in latest and _SPACE.fullmatch(text, _end(latest), limit):
            stretches[n] = latest  # the file's end is the text's
        may_move[n], limit = latest != stretches[n], _start(latest)
    doubtful, is_doubtful = set[int](), False
    for stretch, moves in zip(stretches, may_move, strict=True):
        # Any text has many a comma, so after a value on the same line the first one counts.
        is_doubtful = moves and (is_doubtful or "\n" in pieces[min(stretch)].gap)
        doubtful.update(stretch if is_doubtful else ())
    return _joined(stretches), frozenset(doubtful)


def _next_copy(stretches: list[Stretch], pieces: Sequence[Piece], text: str) -> int:
    """Return where the text shows the same part of the file again, or else the text's end."""
    first, last = min(stretches[0]), max(stretches[-1])
    starts = _occurrences(pieces[first], text, _end(stretches[-1]))
    return next((at for at in starts if max(_earliest(pieces, first, text, at)[-1]) >= last), len(text))


def _stretch(pieces: Sequence[Piece], first: int, text: str, position: int) -> Stretch:
    spans = {}
    for n in range(first, len(pieces)):
        start = _SPACE.match(text, position).end()  # type: ignore[union-attr]
        if not (shown := next((each for each in pieces[n].spellings if text.startswith(each, start)), "")):
            break
        spans[n] = start, (position := start + len(shown))
    return spans


def _after_placeholder(pieces: Sequence[Piece], spans: Stretch, text: str) -> Stretch:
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


def _fit(spans: Stretch, pieces: Sequence[Piece], text: str) -> tuple[int, bool, bool]:
    """Rank the places of a stretch, since a value may hold its words too."""
    before, after = pieces[min(spans)], pieces[max(spans) + 1 : max(spans) + 2]
    starts_alike = text.endswith(before.gap.replace("\r", ""), 0, _start(spans))
    ends_alike = not (after and "\n" in after[0].gap) or bool(_LINE_END.match(text, _end(spans)))
    return len(spans), starts_alike, ends_alike


def _occurrences(piece: Piece, text: str, start: int) -> Iterator[int]:
    for spelling in piece.spellings:
        position = start - 1
        while (position := text.find(spelling, position + 1)) >= 0:
            yield position


def _has_words(piece: Piece) -> bool:
    return sum(map(str.isalpha, piece.text[:80])) > 3


def _joined(stretches: Iterable[Stretch]) -> dict[int, Span]:
    return {n: span for stretch in stretches for n, span in stretch.items()}


def _start(spans: dict[int, Span]) -> int:
    return spans[min(spans)][0]


def _end(spans: dict[int, Span]) -> int:
    return spans[max(spans)][1]


def _size(spans: dict[int, Span]) -> int:
    return sum(end - start for start, end in spans.values())


@lru_cache(maxsize=4096)
def unescaped(text: str) -> str:
    return _ESCAPED.sub(r"\1", text)
