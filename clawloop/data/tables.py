"""Rows from a grid of cells under a header: CSV and its kin, and the sheets of a workbook."""

import csv
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from clawloop.core.errors import ConfigError, did_you_mean, require_extra
from clawloop.core.files import reading, too_large
from clawloop.core.messages import counted
from clawloop.data.layouts import in_splits
from clawloop.data.rows import MAX_BYTES, SPLIT_NAMES, Row, Wanted, as_text, fold_name
from clawloop.data.values import plain

MAX_TITLE_ROWS = 50

_DELIMITERS = ",;\t|"
_STARTS_QUOTED = re.compile(r'(?:^|\t) *"')
_WELL_QUOTED = re.compile(r'(?:(?: *"(?:[^"]|"")*+"|(?! *")[^\t]*+)(?:\t|$))*+')

log = logging.getLogger(__name__)


class Header(NamedTuple):
    fit: tuple[int, ...]
    """How likely this row is to be the header. Higher is likelier."""
    skipped: int
    """The number of rows above the header, or above the data if the file has no header."""
    names: list[str]


def csv_rows(path: Path, lines: Iterator[str], wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = list(islice(lines, MAX_TITLE_ROWS + 1))
    delimiter, header = _find_delimiter(head, wanted)
    refuse_twin_columns(header, wanted, f"{path}, line {header.skipped + 1}")
    body: Iterator[str] = chain(head[header.skipped :], lines)
    if delimiter == "\t":
        body = _with_quotes_as_text(body, len(header.names))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header.skipped + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ConfigError(f'{where}: bad quotes ({error}); close each ", and double any inside') from None
        if any(cells[len(header.names) :]):
            raise ConfigError(
                f"{where}: more cells than the header's {len(header.names)}; "
                f'put "quotes" around text that holds {delimiter!r}'
            )
        yield from table_row(header, cells, where)


def _find_delimiter(head: list[str], wanted: Wanted) -> tuple[str, Header]:
    """Return the delimiter that finds the wanted columns, or else splits every line alike, and its header."""
    # Where two fit alike, as they can with no header, a comma before a space is punctuation.
    preferred = "\t;|" if all(", " in line for line in head) else "\t"
    records = {delimiter: _starts(head, delimiter) for delimiter in _DELIMITERS}
    headers = {delimiter: find_header(each, wanted) for delimiter, each in records.items()}

    def fit(delimiter: str) -> tuple[Any, ...]:
        own, widths = headers[delimiter].fit, {len(cells) for cells in records[delimiter] if any(cells)}
        return own[:1], len(widths) == 1 and widths != {1}, own[:4], delimiter in preferred, own

    return (best := max(_DELIMITERS, key=fit)), headers[best]


def _with_quotes_as_text(lines: Iterator[str], width: int) -> Iterator[str]:
    """Yield a TSV's lines, quoted where a cell merely starts with a quotation: most TSVs quote nothing."""
    is_open = False
    for line, following in pairwise(chain(lines, [""])):
        is_whole = not is_open and all(each.count("\t") == width - 1 for each in (line, following or line))
        if is_whole and _STARTS_QUOTED.search(line) and not _WELL_QUOTED.fullmatch(line.rstrip("\n")):
            line = '"' + line.rstrip("\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
        is_open ^= bool(is_open or _STARTS_QUOTED.search(line)) and line.count('"') % 2 == 1
        yield line


def table_row(header: Header, cells: list[str], where: str) -> Iterator[Row]:
    """Yield the row, unless it is blank or repeats the header. Drops unnamed columns, like pandas' index."""
    if any(cells) and cells != header.names:
        cells += [""] * (len(header.names) - len(cells))
        yield Row({name: cell for name, cell in zip(header.names, cells, strict=False) if name}, where)


def find_header(head: Sequence[list[str]], wanted: Wanted) -> Header:
    """Return the first row that names the most wanted columns, or else the first as wide as the data."""
    widths = Counter(width for cells in head if (width := _width(cells)))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    steady = widths[usual] if usual > 1 else 0
    filled = median_low([sum(map(bool, cells)) for cells in head if any(cells)] or [0])
    if wanted.by_position and not (head and _is_numbered(head[0], wanted)):
        return Header((0, 1, steady), 0, [str(n) for n in range(usual)])

    def candidate(skipped: int, cells: list[str]) -> Header:
        names = {fold_name(cell) for cell in cells} - {""}
        known = wanted.among(cells)
        spans = steady if not known and _width(cells) >= usual and len(names) >= filled - 1 else 0
        early = -skipped if names else -len(head)
        return Header((known, bool(known) or len(names) > 1, spans, early, len(names)), skipped, cells)

    candidates = (candidate(skipped, cells) for skipped, cells in enumerate(head))
    return max(candidates, key=lambda header: header.fit, default=Header((), 0, []))


def _is_numbered(cells: list[str], wanted: Wanted) -> bool:
    """Whether a first row is a header of numbers, as pandas writes for columns with no names."""
    names = [cell for cell in cells if cell]
    is_plain = len(wanted.names) > 1 or names == list(map(str, range(len(names))))
    return is_plain and wanted.among(cells) == len(wanted.names)


def refuse_twin_columns(header: Header, wanted: Wanted, where: str) -> None:
    for name in wanted.names:
        if sum(fold_name(cell) == name for cell in header.names) > 1:
            raise ConfigError(f"{where}: two columns are named {name!r}; rename one")


def _starts(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return the record that would start on each line: a title may open a quote that it never closes."""
    readers = (csv.reader(lines[n:], delimiter=delimiter, skipinitialspace=True) for n in range(len(lines)))
    return [[cell.strip() for cell in next(reader, [])] for reader in readers]


def _width(cells: Iterable[str]) -> int:
    return max((n for n, cell in enumerate(cells, 1) if cell), default=0)


def workbook_rows(path: Path, wanted: Wanted, sheet: str | None) -> Iterator[Row]:
    """Yield the rows of the named sheet, or else of every sheet that has the columns."""
    grids = _read_sheets(path, sheet)
    headers = {name: find_header(grid[: MAX_TITLE_ROWS + 1], wanted).names for name, grid in grids.items()}
    if (
        not any(map(wanted.among, headers.values())) and grids
    ):  # then the largest sheet says what the columns are
        columns = Wanted([name for name in headers[max(grids, key=lambda name: len(grids[name]))] if name])
    else:
        columns = wanted
    known = {name: columns.among(names) for name, names in headers.items()}
    most = max(known.values(), default=0)
    least = most if columns is wanted else min(most, 2)
    chosen = [name for name in grids if name.lower() in SPLIT_NAMES or known[name] >= least]
    if others := [f"{name!r} ({counted(len(grids[name]), 'row')})" for name in grids if name not in chosen]:
        log.warning(
            "%s: left out the sheet %s, whose columns differ. To read it, set env_config.sheet "
            "(for init, --sheet).",
            *(path, ", ".join(others)),
        )
    rows = {name: _sheet_rows(grids[name], wanted, f"{path}, sheet {name!r}") for name in chosen}
    yield from in_splits(rows, str(path))


def _sheet_rows(grid: list[list[str]], wanted: Wanted, where: str) -> Iterator[Row]:
    header = find_header(grid[: MAX_TITLE_ROWS + 1], wanted)
    refuse_twin_columns(header, wanted, where)
    for number, cells in enumerate(grid[header.skipped :], header.skipped + 1):
        yield from table_row(header, cells, f"{where}, row {number}")


def _read_sheets(path: Path, only: str | None) -> dict[str, list[list[str]]]:
    """Return the sheets that are visible and not empty."""
    require_extra("excel", f"{path}: a workbook", "python_calamine")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with reading(path), path.open("rb") as file:
            _check_size(path)
            book = CalamineWorkbook.from_filelike(file)
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
            if (
                fold_name(sheet.name) == fold_name(only)
                if only
                else sheet.visible == SheetVisibleEnum.Visible
            )
        ]
        if only and not names:
            hint = did_you_mean(only, book.sheet_names)
            raise ConfigError(f"{path}: no sheet {only!r} for env_config.sheet; {hint}")
        merges = path.suffix.lower() != ".ods"  # calamine cannot read that format's merged cells
        return {name: grid for name in names if (grid := _grid(book, name, merges=merges))}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path}: not a readable workbook ({error}); save it again as .xlsx") from None


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise too_large(path, MAX_BYTES)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise too_large(path, MAX_BYTES, unpacked=True)


def _grid(book: Any, name: str, *, merges: bool) -> list[list[str]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    grid = [list(map(_as_shown, cells)) for cells in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():  # a label over its rows
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return grid


def _as_shown(cell: Any) -> str:
    """Return a cell as the workbook shows it. Every number is a float, shown to 15 digits."""
    value = float(f"{cell:.15g}") if isinstance(cell, float) and not cell.is_integer() else cell
    return as_text(plain(value, "", typed=True)).strip()
