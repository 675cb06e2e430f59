"""Making a message read as it would if the files that it shows were edited."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from clawloop.agent.views import Piece, View, pieces_of, plain_views, unescaped, unwrapped
from clawloop.agent.wrappers import Quoted

_NEXT_LINE = re.compile(r"\s*\n([^\r\n]+)")
_NUMBER = re.compile(r"(?<![\w/.])\d{1,6}(?=p?\b(?![-/.]\w))")

Splice = tuple[int, int, str]


class Revision(NamedTuple):
    old: str
    new: str


def revised(text: str, files: Sequence[Revision], call: str | None = None) -> str:
    """Return a message's text as it would be with the new files. A view of a new file stays as it is.

    `call` has the arguments of the tool that returned the text. They may say which lines were asked for.
    """
    return _revised(text, files, call is not None, _windows(call or ""))


def _revised(text: str, files: Sequence[Revision], is_result: bool, windows: list[slice]) -> str:
    rest, wrappers = unwrapped(text, tuple(file.old for file in files), is_result)
    splices = [*_splices(rest, files, is_result, windows)]
    for each in wrappers:
        if isinstance(each, Quoted):
            new = _revised(each.text, files, is_result, windows)
        else:
            new = _spliced(each.text, _splices(each.text, files, is_result, windows + each.windows))
        splices += [(each.start, each.end, each.wrap(new))] * (new != each.text)
    return _spliced(text, splices)


def _splices(text: str, files: Sequence[Revision], is_result: bool, windows: list[slice]) -> Iterator[Splice]:
    for position, view in plain_views(text, tuple(file.old for file in files), is_result):
        if (file := files[position]).old != file.new and not _is_patched(file, view):
            yield from _same_lines(view, file, windows) or _edits(view, file)


def _spliced(text: str, splices: Iterable[Splice]) -> str:
    result, end = "", 0
    for start, stop, new in sorted(set(splices)):
        if start >= end:
            result, end = result + text[end:start] + new, stop
    return result + text[end:]


def _is_patched(file: Revision, view: View) -> bool:
    """Whether the view lies in the whole new file, which explains more text, or text that the old lacks."""
    start, end = view.span
    return any(
        new.size > view.size or any(new.pieces[n].text not in file.old for n in new.spans)
        for _, new in plain_views(view.text, (file.new,), False)
        if new.is_whole and new.span[0] < end and start < new.span[1]
    )


def _edits(view: View, file: Revision) -> Iterator[Splice]:
    """Yield each of the file's changes that lies in the view, and that the text does not have yet."""
    pieces, text = view.pieces, view.text
    spans = {n: span for n, span in view.spans.items() if n not in view.doubtful}
    newline, indent = _layout(view)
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
        new = unescaped(new) if is_unescaped else new
        if not _is_there(new.strip(), text, start, end):
            yield start, end if right else _past_lines_of(new, text, end), new


@lru_cache(maxsize=256)
def _hunks(file: Revision, filled: frozenset[str]) -> list[tuple[int, int, str, str]]:
    """Return each range of changed pieces, with the old and new text between the pieces on either side."""

    def keys(pieces: Sequence[Piece]) -> list[tuple[int, str]]:  # so that no change crosses a filled value
        counts = accumulate(piece.is_placeholder and piece.text in filled for piece in pieces)
        return [(count, piece.text) for count, piece in zip(counts, pieces, strict=True)]

    def between(text: str, first: int, stop: int) -> str:
        pieces = pieces_of(text)
        start = pieces[first - 1].end if first else int(text.startswith("\ufeff"))
        return text[start : pieces[stop].start if stop < len(pieces) else None]

    opcodes = SequenceMatcher(None, keys(pieces_of(file.old)), keys(pieces_of(file.new)), False).get_opcodes()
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


def _layout(view: View) -> tuple[str, str]:
    """Return the view's line end, and the indent that it adds to the file's."""
    for (n, before), (m, after) in pairwise(view.spans.items()):
        if m == n + 1 and "\n" in (own := view.pieces[m].gap):
            gap = view.text[before[1] : after[0]]
            indent = gap.rpartition("\n")[2].removesuffix(own.rpartition("\n")[2])
            return "\r\n" if "\r" in gap else "\n", indent if "\n" in gap else ""
    return "\r\n" if view.text.startswith("\r", view.span[1]) else "\n", ""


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


def _same_lines(view: View, file: Revision, windows: list[slice]) -> list[Splice]:
    """If the view is one of the ranges of lines, return the splice that shows that range of the new file."""
    (start, end), text, found = view.span, view.text, []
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
