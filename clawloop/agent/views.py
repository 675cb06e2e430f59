"""Finding a file's text in a message, and making it read as it would once the file is edited.

A view of a file is a run of its lines in order. It may be indented, have its placeholders filled, have line
numbers, or stand in a JSON string.
"""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from clawloop.agent.passages import Span
from clawloop.core.messages import json_or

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
_NEXT_LINE = re.compile(r"\s*\n([^\r\n]+)")
_ESCAPED = re.compile(r"([{}$%])\1")
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_GUTTER = re.compile(r"( *L?)(\d+)(\t|→|[|:] ?)")
_NUMBERED_LINES = re.compile(rf"^{_GUTTER.pattern}.*(?:\n(?:{_GUTTER.pattern}.*|[ \t]{{7}}$))*", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w/.])\d{1,6}(?=p?\b(?![-/.]\w))")

Splice = tuple[int, int, str]


class Revision(NamedTuple):
    old: str
    new: str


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
        return [self.text] if self.is_placeholder else [*dict.fromkeys([self.text, _unescaped(self.text)])]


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


def views_in(text: str, files: Sequence[str], *, is_result: bool) -> Iterator[tuple[int, View]]:
    """Yield each view in a message's text, with the position of its file. `is_result` is for a tool's."""
    for wrapped in _wrapped(text, files, is_result):
        yield from views_in(wrapped.text, files, is_result=is_result)
        text = text[: wrapped.start] + "\0" * (wrapped.end - wrapped.start) + text[wrapped.end :]
    yield from _plain_views(text, tuple(files), is_result)


def revised(text: str, files: Sequence[Revision], call: str | None = None) -> str:
    """Return a message's text as it would be with the new files. A view of a new file stays as it is.

    `call` has the arguments of the tool that returned the text. They may say which lines were asked for.
    """
    return _revised(text, files, call is not None, _windows(call or ""))


def _revised(text: str, files: Sequence[Revision], is_result: bool, windows: list[slice]) -> str:
    olds, rest, splices = tuple(file.old for file in files), text, []
    for each in _wrapped(text, olds, is_result):
        if (new := _revised(each.text, files, is_result, windows + each.windows)) != each.text:
            splices.append((each.start, each.end, each.wrap(new)))
        rest = rest[: each.start] + "\0" * (each.end - each.start) + rest[each.end :]
    for position, view in _plain_views(rest, olds, is_result):
        if (file := files[position]).old != file.new and not _is_of(file.new, view):
            splices += _same_lines(rest, view, file, windows) or _edits(rest, view, file)
    result, end = "", 0
    for start, stop, new in sorted(set(splices)):
        if start >= end:
            result, end = result + text[end:start] + new, stop
    return result + text[end:]


# Finding views


@lru_cache(maxsize=64)
def _pieces(file: str) -> tuple[Piece, ...]:
    found: list[Piece] = []
    end = int(file.startswith("\ufeff"))
    for field in [*PLACEHOLDER.finditer(file), None]:
        for each in filter(None, (*_PIECE.finditer(file, end, field.start() if field else len(file)), field)):
            found.append(Piece(*each.span(), each[0], file[end : each.start()], each is field))
            end = each.end()
    return tuple(found)


@lru_cache(maxsize=256)
def _plain_views(text: str, files: tuple[str, ...], is_result: bool) -> list[tuple[int, View]]:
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
    pieces, body = _pieces(file), head.end() if (head := FRONT_MATTER.match(file)) else 0
    worded = [n for n, p in enumerate(pieces) if p.start >= body and not p.is_placeholder and _has_words(p)]
    visited: set[tuple[int, int]] = set()
    for first, piece in enumerate(pieces):
        for start in _occurrences(piece, text, 0):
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
def _unescaped(text: str) -> str:
    return _ESCAPED.sub(r"\1", text)


# Editing a view


def _is_of(file: str, view: View) -> bool:
    """Whether the whole of this other file explains more of the text that the view is in."""
    start, end = view.span
    others = (other for _, other in _plain_views(view.text, (file,), False) if other.is_whole)
    return any(other.size > view.size and other.span[0] < end and start < other.span[1] for other in others)


def _edits(text: str, view: View, file: Revision) -> Iterator[Splice]:
    """Yield each of the file's changes that lies in the view, and that the text does not have yet."""
    pieces, spans = view.pieces, view.spans
    newline, indent = _layout(text, view, file.old)
    is_unescaped = any(end - start < len(pieces[n].text) for n, (start, end) in spans.items())
    for first, stop, old, new in _hunks(file, view.filled):
        left, right = spans.get(first - 1), spans.get(stop)
        if first < stop:
            if not all(n in spans for n in range(first, stop)):
                continue
            start, end = spans[first][0], spans[stop - 1][1]
        elif len(spans) < 2 and not view.is_whole:  # a search found this line, and would not find the new one
            continue
        elif left:
            start = end = left[1]
        elif right and (first == 0 or pieces[first - 1].is_placeholder):
            start = end = right[0]
        else:
            continue
        # Beside a piece that is shown, the space between is known. Elsewhere only its change is made.
        if left:
            start = left[1]
        else:
            old, new = old[(same := _common(old, new)) :], new[same:]
            start -= len(gap) if text.endswith(gap := old[: len(old) - len(old.lstrip())], 0, start) else 0
        if right:
            end = right[0]
        else:
            same = _common(old[::-1], new[::-1])
            old, new = old[: len(old) - same], new[: len(new) - same]
            end += len(gap) if text.startswith(gap := old[len(old.rstrip()) :], end) else 0
        new = re.sub(r"\r?\n(?=(\r?\n)?)", lambda m: newline + indent * (not m[1]), new)
        new = _unescaped(new) if is_unescaped else new
        if not _is_there(new.strip(), text, start, end):
            yield start, end if right else _past_lines_of(new, text, end), new


@lru_cache(maxsize=256)
def _hunks(file: Revision, filled: frozenset[str]) -> list[tuple[int, int, str, str]]:
    """Return each range of changed pieces, with the old and new text between the pieces on either side."""

    def keys(pieces: Sequence[Piece]) -> list[tuple[int, str]]:  # so that no change crosses a filled value
        counts = accumulate(piece.is_placeholder and piece.text in filled for piece in pieces)
        return [(count, piece.text) for count, piece in zip(counts, pieces, strict=True)]

    def between(text: str, first: int, stop: int) -> str:
        pieces = _pieces(text)
        start = pieces[first - 1].end if first else int(text.startswith("\ufeff"))
        return text[start : pieces[stop].start if stop < len(pieces) else None]

    opcodes = SequenceMatcher(None, keys(_pieces(file.old)), keys(_pieces(file.new)), False).get_opcodes()
    hunks = []
    for tag, a, b, c, d in opcodes:
        # Between equal pieces, the space may have changed.
        ranges = [(a + n, a + n, c + n, c + n) for n in range(1, b - a)] if tag == "equal" else [(a, b, c, d)]
        hunks += [(i, j, between(file.old, i, j), between(file.new, k, m)) for i, j, k, m in ranges]
    return [hunk for hunk in hunks if hunk[2] != hunk[3]]


def _common(first: str, second: str) -> int:
    """Return how much space both start with."""
    pairs = enumerate(zip(f"{first}.", f"{second}.", strict=False))
    return next(n for n, (a, b) in pairs if a != b or not a.isspace())


def _layout(text: str, view: View, file: str) -> tuple[str, str]:
    """Return the view's line end, and the indent that it adds to the file's."""
    for (n, before), (m, after) in pairwise(view.spans.items()):
        if m == n + 1 and "\n" in (own := file[view.pieces[n].end : view.pieces[m].start]):
            gap = text[before[1] : after[0]]
            indent = gap.rpartition("\n")[2].removesuffix(own.rpartition("\n")[2])
            return "\r\n" if "\r" in gap else "\n", indent if "\n" in gap else ""
    return "\r\n" if text.startswith("\r", view.span[1]) else "\n", ""


def _is_there(new: str, text: str, start: int, end: int) -> bool:
    """Whether the text has the new words at this place already, and more of them than the old explain."""
    reach = len(new) + 8 * (start == end)
    found = text.find(new, max(0, start - reach), end + reach) if new else -1
    return found >= 0 and (found < start or found + len(new) > end)


def _past_lines_of(new: str, text: str, end: int) -> int:
    """Move `end` past the lines that an earlier patch has added, so that none is there twice."""
    lines = {line.strip() for line in new.splitlines()[1:]} - {""}
    while (line := _NEXT_LINE.match(text, end)) and line[1].strip() in lines:
        end = line.end()
    return end


def _windows(call: str) -> list[slice]:
    """Return the ranges of lines that the numbers in a call may ask for, as in sed, head and tail."""
    numbers = [n for n in map(int, _NUMBER.findall(call)[:6]) if n]
    pairs = [pair for a, b in pairwise(numbers) for pair in ((a, b), (b, a))]
    return [
        *(slice(first - 1, last) for first, last in pairs),
        *(slice(first - base, first - base + count) for base in (1, 0) for first, count in pairs),
        *(each for n in numbers for each in (slice(n), slice(n - 1, None), slice(-n, None))),
    ]


def _same_lines(text: str, view: View, file: Revision, windows: list[slice]) -> list[Splice]:
    """If the view is one of the ranges of lines, return the splice that shows that range of the new file."""
    (start, end), found = view.span, []
    sources = (each.removeprefix("\ufeff") for each in file)
    lines = [
        re.findall(r".*\n|.+", each if "\r" in text else each.replace("\r\n", "\n"))
        for each in (sources if windows else ())
    ]
    for window in windows:
        old, new = ("".join(each[window]) for each in lines)
        for shown in old, new:
            for trim in str, str.rstrip, str.strip:
                part = trim(shown)
                if (at := text.find(part, max(0, end - len(part)), start + len(part))) >= 0:
                    found.append((len(shown.strip()), (at, at + len(part), trim(new))))
    return [max(found, key=lambda each: each[0])[1]] if found else []


# Views inside line numbers or JSON


class _Quoted(NamedTuple):
    """A JSON string, as many tools return."""

    start: int
    end: int
    text: str
    is_ascii: bool
    """Whether its writer escapes other characters."""

    @property
    def windows(self) -> list[slice]:
        return []

    def wrap(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=self.is_ascii)


class _Numbered(NamedTuple):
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
        lines, number, separator = [], int(first[2]), self.separator
        for line in text.removesuffix("\n").split("\n"):
            if blank is None or line:
                gutter = f"{model[1].strip()}{number}".rjust(width, fill) if lines else first[1] + first[2]
                line, number = f"{gutter}{separator}{line}", number + 1
            lines.append(line or blank or "")
        return "\n".join(lines)


def _wrapped(text: str, files: Sequence[str], is_result: bool) -> Iterator[_Quoted | _Numbered]:
    """Yield the numbered lines and JSON strings that hold a view."""
    strings = (each for each in _JSON_STRING.finditer(text) if "\\n" in each[0]) if "\\n" in text else ()
    is_ascii = text.isascii() and ("\\u" in text or '": ' in text)  # Python's writer, unlike the others
    quoted = (_Quoted(*each.span(), json_or(each[0], ""), is_ascii) for each in strings)
    taken: list[Span] = []
    for each in (*_numbered(text), *quoted):
        is_free = not any(start < each.end and each.start < end for start, end in taken)
        if is_free and next(views_in(each.text, files, is_result=is_result), None):
            taken.append((each.start, each.end))
            yield each


def _numbered(text: str) -> Iterator[_Numbered]:
    for block in _NUMBERED_LINES.finditer(text):
        start, count, offset, keyed = block.start(), 0, 0, []
        for line in block[0].split("\n"):
            if gutter := _GUTTER.match(line):
                count += 1
                offset = int(gutter[2][:9]) - count
            keyed.append((offset, line))
        for _, group in groupby(keyed, lambda each: each[0]):
            yield (numbered := _Numbered(start, [line for _, line in group]))
            start = numbered.end + 1
