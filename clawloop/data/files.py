"""Reading a data file of any supported format, and finding such files in a folder."""

import bz2
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from clawloop.core.errors import ConfigError
from clawloop.core.files import decode, encoding_of, reading, too_large
from clawloop.core.stats import grouped
from clawloop.core.task import Split
from clawloop.data.frames import arrow_file_rows
from clawloop.data.layouts import Layouts
from clawloop.data.rows import MAX_BYTES, SPLIT_NAMES, Row, Wanted
from clawloop.data.tables import csv_rows, workbook_rows

UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_SAMPLE_BYTES, _BUFFER_BYTES = 2**17, 2**16
_UNDECODED = re.compile("[\udc80-\udcff]")
_FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\S{0,20}")
_NAME_IT = "set env_config.encoding (for init, --encoding) to one like utf-8 or windows-1250"

log = logging.getLogger(__name__)


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield each line of a text file, which may be compressed, with its line end as \\n."""
    with reading(path), ExitStack() as stack:
        try:
            file = _open(path, stack)
            codec = encoding or _codec_of(file, path)
            file.seek(0)
            text = stack.enter_context(io.TextIOWrapper(file, codec, errors="surrogateescape"))
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise ConfigError(
                        f"{path}, line {number}: holds a NUL byte, so this is not a text file; delete that "
                        f"byte, save the file as UTF-8 text, or {_NAME_IT}"
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    raise ConfigError(f"{path}, line {number}: not {codec}; retype that line, or {_NAME_IT}")
                yield (line.lstrip("\ufeff") if number == 1 else line).rstrip("\x1a")
        except UnicodeError:
            raise ConfigError(f"{path}: not {codec} text; {_NAME_IT}") from None
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise ConfigError(f"{path}: cannot be unpacked ({error}); copy or compress it again") from None


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    """Open a file's unpacked bytes, after checking that they are within the size limit."""
    file: IO[bytes] = stack.enter_context(path.open("rb", buffering=_BUFFER_BYTES))
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read(MAX_BYTES + 1))
    if unpack := UNPACKERS.get(path.suffix.lower()):
        file = stack.enter_context(unpack(file))
    file.seek(MAX_BYTES)
    if file.read(1):
        raise too_large(path, MAX_BYTES, unpacked=bool(unpack))
    file.seek(0)
    return file


def _codec_of(file: IO[bytes], path: Path) -> str:
    """Return the encoding of a file, from its first line and the next ones that are not plain ASCII."""
    sample = bytearray(first := file.readline())
    is_wide = b"\0" in first  # UTF-16
    while len(sample) <= _SAMPLE_BYTES and (block := file.read(_BUFFER_BYTES) + file.readline()):
        if is_wide or not block.isascii():
            sample += b"".join(line for line in io.BytesIO(block) if is_wide or not line.isascii())
    if (codec := encoding_of(data := bytes(sample))) is None:
        raise ConfigError(f"{path}: not a text file; save it as UTF-8 text, or {_NAME_IT}")
    if not codec.startswith("utf") and (word := _FOREIGN_WORD.search(decode(data, codec))):
        log.warning(
            "%s is not UTF-8, and was read as %s, which gives %r. If that is wrong, %s.",
            *(path, codec, word[0], _NAME_IT),
        )
    return codec


_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_BETWEEN_ITEMS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_BLOCK_CHARS = 2**20


def json_rows(path: Path, lines: Iterator[str], wanted: Wanted) -> Iterator[Row]:
    values = _values(path, lines)
    first = list(islice(values, 2))
    layouts = Layouts(wanted)
    if len(first) == 1 and (rows := layouts.in_document(first[0][1], str(path))) is not None:
        return rows
    return layouts.in_items(chain(first, values))


def _values(
    path: Path, lines: Iterator[str], between: re.Pattern[str] = _BETWEEN_VALUES
) -> Iterator[tuple[str, Any]]:
    """Yield each top-level JSON value and its location, whether it takes one line or several."""
    decoder = json.JSONDecoder(strict=False)
    text, start, end, line = "", 0, 0, 1
    while gap := between.match(text, end):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The value may go on below. Reading four times as much keeps the retries linear.
            if more := _take(lines, max(_BLOCK_CHARS, 4 * (len(text) - start))):
                text, start, end = text[start:] + more, 0, 0
                continue
            if start == len(text):
                return
            # A JSONL row that lacks its end is only noticed on the next line.
            noticed = line + text.count("\n", start, error.pos)
            place = line if text[start] == "{" and line > 1 else noticed
            raise ConfigError(
                f"{path}, line {place}: not valid JSON ({error.msg}: line {noticed} column {error.colno}); "
                "fix or delete it"
            ) from None
        except (RecursionError, ValueError):
            raise ConfigError(
                f"{path}, line {line}: too deep, or a number is too long; simplify it"
            ) from None
        yield f"{path}, line {line}", value


def _take(lines: Iterator[str], chars: int) -> str:
    taken = []
    while chars > 0 and (line := next(lines, None)) is not None:
        taken.append(line)
        chars -= len(line)
    return "".join(taken)


_JSON = (".jsonl", ".json", ".ndjson")
_TEXT = (*_JSON, ".csv", ".tsv")
_ARROW = (".parquet", ".pq", ".arrow", ".feather")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_UNSUPPORTED = (".numbers", ".zip", ".tar", ".tgz", ".zst", ".7z", ".pkl", ".pickle")
_HUGGING_FACE_OWN = re.compile(r"(state|dataset_(dict|infos?))\.json|cache-\w+\.arrow")
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


def read_rows(
    path: Path, columns: Collection[str] = (), encoding: str | None = None, sheet: str | None = None
) -> Iterator[Row]:
    """Yield every row of a file, one at a time.

    The expected `columns` help to find the header, or the rows.
    """
    suffix, wanted = _format(path), Wanted(columns)
    if suffix in _UNSUPPORTED or (suffix != path.suffix.lower() and suffix in (*_ARROW, *_WORKBOOKS)):
        raise ConfigError(f"{path}: cannot be read; unpack it, or save the rows as JSONL, CSV or Parquet")
    if suffix in _ARROW:
        rows = arrow_file_rows(path, wanted)
    elif suffix in _WORKBOOKS:
        rows = workbook_rows(path, wanted, sheet)
    else:
        rows = _text_rows(path, wanted, encoding)
    if (first := next(rows, None)) is None:
        raise ConfigError(f"{path}: has no rows; add one for each task")
    folder = path.parent
    yield from (replace(row, folder=folder) for row in chain([first], rows))


def json_lines_of(path: Path, encoding: str | None) -> Iterator[str] | None:
    """Return a file's lines if it is JSON text, else None."""
    if _format(path) in (*_ARROW, *_WORKBOOKS, *_UNSUPPORTED):
        return None
    is_json, lines = _sniffed(path, encoding)
    return lines if is_json else None


def json_items(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Return each item of a JSON array, or each document, with its location."""
    return _values(path, lines, _BETWEEN_ITEMS)


def files_by_split(source: Path) -> dict[Split | None, list[Path]]:
    """Return the data files by split. A folder has splits if it has a `train` file or subfolder."""
    named: dict[Split | None, list[Path]] = defaultdict(list)
    shards = (path for path in source.glob("data/*") if _SHARD.search(path.name))  # the Hub's layout
    for child in sorted([*source.glob("*"), *shards]):
        if (split := split_named_by(child)) and (child.is_dir() or _is_data(child)):
            named[split].append(child)
    if "train" not in named:
        return {None: files_of(source)}
    others = [path for path in sorted(source.glob("[!.~]*")) if _is_data(path) and not split_named_by(path)]
    _warn_of(
        [path for path in others if not _HUGGING_FACE_OWN.fullmatch(path.name)],
        "since beside train only val and test are read; to read it too, move it into a folder named train",
    )
    return {
        split: _originals([f for path in paths for f in files_of(path)]) for split, paths in named.items()
    }


def split_named_by(path: Path) -> Split | None:
    return SPLIT_NAMES.get(_SHARD.sub("", _unpacked(path).stem).lower())


def files_of(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if files := data_files(source):
        return files
    raise ConfigError(f"{source}: holds no JSONL, JSON, CSV, Parquet or Excel file; name one")


def data_files(folder: Path) -> list[Path]:
    _warn_of(files_in(folder, (".zip", ".tar", ".tgz", ".zst", ".7z")), "which cannot be read; unpack it")
    files = list(filter(_is_data, files_in(folder, (*_TEXT, *_ARROW, *_WORKBOOKS, *UNPACKERS))))
    if any(_format(file) in _ARROW for file in files):
        files = [file for file in files if not _HUGGING_FACE_OWN.fullmatch(file.name)]
    return _originals(files)


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return matching files at any depth. Skips hidden ones, such as editors' locks and stale copies."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]


def _originals(files: list[Path]) -> list[Path]:
    """Return the files without copies: of a.jsonl, a.jsonl.gz and a.xlsx, only the plain text is read."""
    kept = []
    for first, *copies in grouped(
        (_unpacked(file).with_suffix(""), file)
        for file in sorted(files, key=lambda f: f.suffix.lower() not in _TEXT)
    ).values():
        kept += [first, *(copy for copy in copies if copy.suffix.lower() in _TEXT)]
        _warn_of(
            [copy for copy in copies if copy not in kept],
            f"as a copy of {first.name}; to read it too, rename it",
        )
    return sorted(kept)


def _warn_of(left_out: list[Path], why: str) -> None:
    if left_out:
        more = f" and {len(left_out) - 3:,} more" if len(left_out) > 3 else ""
        log.warning("Left out %s%s, %s.", ", ".join(map(str, left_out[:3])), more, why)


def _text_rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[Row]:
    is_json, lines = _sniffed(path, encoding)
    return (json_rows if is_json else csv_rows)(path, lines, wanted)


def _sniffed(path: Path, encoding: str | None) -> tuple[bool, Iterator[str]]:
    """Return whether a text file is JSON, and its lines."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, 100))
    start = "".join(line[:1000] for line in head)
    is_json = _format(path) in _JSON or re.match(r'\s*(?:\[\s*)?\{\s*"', start)
    return bool(is_json), chain(head, lines)


def _is_data(path: Path) -> bool:
    return _format(path) in _TEXT or path.suffix.lower() in (*_ARROW, *_WORKBOOKS)


def _format(path: Path) -> str:
    return _unpacked(path).suffix.lower()


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in UNPACKERS else path
