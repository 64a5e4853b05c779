"""Point clouds as text tables, in the dialects that scanners and spreadsheets write."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from p2v.data.files.content import (
    COULD_BE_NUMBERED,
    Content,
    NoShape,
    are_coordinates,
    check_first_column,
    find_axes,
    stated_names,
)
from p2v.data.files.options import FileOptions, check_limit
from p2v.data.files.values import is_wanted
from p2v.errors import P2VError

HEAD_LINES = 200
SAMPLE_ROWS = 12
MAX_LINE = 1 << 16
DELIMITERS = (";", "\t", "|", ",", None)  # None: any white space
_NUMBER = re.compile(r"[-+−]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_HAS_NUMBER = re.compile(r"\d|nan", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind"}
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+")


@dataclass
class _Dialect:
    delimiter: str | None
    start: int  # the first line of data
    decimal_comma: bool
    names: list[str]  # of all columns; without a header, their numbers
    columns: list[int]  # those to read: x, y, z, then labels and other inputs, then the row number if there is one
    in_degrees: bool
    named: bool
    numbered: bool
    first_in_doubt: bool  # three more columns could be the point


def _head(file: TextIO) -> list[str]:
    return list(itertools.islice(iter(lambda: file.readline(MAX_LINE), ""), HEAD_LINES))


def is_no_cloud(path: Path, options: FileOptions, needs_fractions: bool) -> bool:
    """Whether the first lines show that a file is something else. A damaged cloud is left for reading to name."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = _head(file)
        dialect = _dialect(head, options)
        return needs_fractions and not (_parse(head[dialect.start :], 1, dialect)[:, :3] % 1).any(0).all()
    except NoShape:
        return True
    except (P2VError, OSError):
        return needs_fractions


def read_text(path: Path, options: FileOptions) -> Content:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = _head(file)
        dialect = _dialect(head, options)
        rest = iter(lambda: file.readlines(1 << 22), [])
        blocks, line, count = [], dialect.start + 1, 0
        for lines in itertools.chain([head[dialect.start :]], rest):
            blocks.append(_parse(lines, line, dialect))
            line, count = line + len(lines), count + len(blocks[-1])
            check_limit(count)
    table = np.concatenate(blocks)
    if dialect.numbered and (np.diff(table[:, -1]) <= 0).any():
        raise P2VError(COULD_BE_NUMBERED)
    if dialect.first_in_doubt:
        check_first_column(table[:, 0])
    if not dialect.named and len(dialect.names) == 3 and len(table) > 2 and (np.diff(table[:, 0]) == 1).all():
        raise NoShape("is a numbered list of two values; if the numbers are x, pass --columns x,y,z")
    axes = dialect.columns[:3]
    read = dict(zip(dialect.columns, table.T))
    first = 0 if dialect.named else axes[2] + 1
    others = {name: read.get(n) for n, name in enumerate(dialect.names) if n >= first and n not in axes}
    guessed = not dialect.named and len(dialect.names) > 3
    source = f"columns {axes[0] + 1}-{axes[2] + 1}" if guessed else ""
    if (
        options.columns
        and dialect.names != [name.strip() for name in options.columns.split(",")]
        and not options.labels
    ):
        source = "their own header, not --columns"
    return Content(table[:, :3], others, in_degrees=dialect.in_degrees, source=source)


def _fields(line: str, delimiter: str | None) -> list[str]:
    line = line.strip(" \r\n\x1a").partition("#")[0] if "#N/A" not in line else line.strip()
    if delimiter is None:
        return [field.strip("\"'") for field in line.split()]
    if '"' not in line:
        return [field.strip() for field in line.split(delimiter)]
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _is_row(fields: list[str]) -> bool:
    return len(fields) >= 3 and sum(bool(_NUMBER.fullmatch(field)) for field in fields) >= 3


def _dialect(head: list[str], options: FileOptions) -> _Dialect:
    if not any(line.strip() for line in head):
        raise P2VError("is empty")
    if "\0" in "".join(head[:3]):
        raise P2VError("is not UTF-8 text (UTF-16, or binary); save it as UTF-8")
    if any(len(line) == MAX_LINE for line in head):
        raise P2VError(f"has a line of over {MAX_LINE:,} characters; write one point per line")
    # The end of the head shows the dialect best: a title may hold anything.
    sample = list(itertools.islice(filter(_HAS_NUMBER.search, reversed(head)), SAMPLE_ROWS))[::-1]
    readings = [list(filter(_is_row, (_fields(line, delimiter) for line in sample))) for delimiter in DELIMITERS]
    delimiter, rows = max(zip(DELIMITERS, readings), key=lambda reading: len(reading[1]))
    if not rows:
        raise NoShape("has no rows of three or more numbers")
    typical = rows[len(rows) // 2]
    start = next(number for number, line in enumerate(head) if _resembles(_fields(line, delimiter), typical))
    filled = [field for field in _fields(head[start], delimiter) if field]
    if filled == [str(number) for number in range(len(filled))] and len(sample) == SAMPLE_ROWS:
        start += 1  # pandas names unnamed columns 0, 1, 2
    rows = list(filter(_is_row, (_fields(line, delimiter) for line in head[start : start + SAMPLE_ROWS]))) or rows
    width = int(np.median([len(row) - (row[-1] == "") for row in rows]))
    names = _header(head[:start], delimiter, width, is_ragged=len({len(row) for row in rows}) > 2)
    if options.columns and not names:
        names = stated_names(options.columns, width)
    row_number: list[int] = []
    if named := find_axes(names):
        axes, in_degrees = named
        if options.labels and options.labels.isdecimal() and 0 < int(options.labels) <= len(names):
            names[int(options.labels) - 1] = options.labels
    else:
        _check_unnamed(head[:start], delimiter, width)
        (axes, row_number), in_degrees = _unnamed_axes(rows, width), False
        names = [str(number + 1) for number in range(width)]
    wanted = [number for number, name in enumerate(names[:width]) if is_wanted(name, options)]
    wanted += [width - 1] if options.guess_labels and not named and width - 1 not in axes else []
    decimal_comma = _has_decimal_commas(rows + readings[DELIMITERS.index(delimiter)], axes, delimiter)
    following = [
        [_number(row[n], True) if n < len(row) else None for n in range(axes[0] + 1, axes[0] + 4)] for row in rows
    ]
    in_doubt = not named and not row_number and are_coordinates(np.array(following, float))
    columns = axes + wanted + row_number
    return _Dialect(
        delimiter, start, decimal_comma, names, columns, in_degrees, bool(named), bool(row_number), in_doubt
    )


def _resembles(fields: list[str], typical: list[str]) -> bool:
    """Whether a line is a point, if perhaps a damaged one, and not a title."""
    ours, theirs = ([bool(_NUMBER.fullmatch(field)) for field in row] for row in (fields, typical))
    if len(ours) == len(theirs) and sum(ours) >= max(2, sum(theirs) - 1):
        return True
    return sum(ours) >= 3 and ours[:3] == theirs[:3]


def _has_decimal_commas(rows: list[list[str]], columns: list[int], delimiter: str | None) -> bool:
    values = [row[column] for row in rows for column in columns if column < len(row)]
    with_comma = next((value for value in values if "," in value and _NUMBER.fullmatch(value)), None)
    if with_comma and any("." in value for value in values):
        raise P2VError(f"mixes commas and points in numbers such as {with_comma}; save it without thousands separators")
    # With decimal commas, 700 and 1,654 would both have one, or 1,654 would at times be shorter.
    bare = [value for value in values if re.fullmatch(r"-?[1-9]\d*", value)]
    if with_comma and bare and all(_THOUSANDS.fullmatch(value) for value in values if "," in value):
        raise P2VError(f"has numbers such as {with_comma} and {bare[0]}; save it without thousands separators")
    if delimiter == "," and not with_comma and not any("." in field for row in rows for field in row):
        # 1,05,2,5,3,75 is three numbers. Whole numbers are not written with leading zeros.
        halves = next((row for row in rows if len(row) > 3 and any(re.match(r"0\d", f) for f in row[1:])), None)
        if halves:
            raise P2VError(f"uses commas within and between numbers ({','.join(halves)}); save it with semicolons")
    return with_comma is not None


def _unnamed_axes(rows: list[list[str]], width: int) -> tuple[list[int], list[int]]:
    """The columns of x, y and z, and that of the row numbers if the first rows seem to have them."""
    numeric = [n for n in range(width) if any(n < len(row) and _NUMBER.fullmatch(row[n]) for row in rows)]
    if len(numeric) < 3:
        raise P2VError("has rows of differing lengths; give every point its x, y and z")
    firsts = [row[numeric[0]] for row in rows]
    counts_rows = all(first.isdecimal() for first in firsts) and set(np.diff([*map(float, firsts)])) == {1}
    if counts_rows and len(numeric) > 3:
        return numeric[1:4], numeric[:1]
    return numeric[:3], []


def _header(above: list[str], delimiter: str | None, width: int, is_ragged: bool) -> list[str]:
    """The column names, if a line above the data names the coordinates."""
    for line in reversed(above):
        line = re.sub(r"\s*(\(.*?\)|\[.*?\])", "", line.lstrip("#/% "))  # units
        for separator in (delimiter, ",", None):
            names = _fields(line, separator)
            if not (found := find_axes(names)):
                continue
            if len(names) >= width or is_ragged or (delimiter != "," and found[0] == [0, 1, 2]):
                if width <= len(names) <= width + 1 or delimiter is not None or is_ragged:
                    return names
                continue  # a sentence about x, y and z
            raise P2VError(
                f"names {len(names)} columns but has {width}; if it has decimal commas, save it with semicolons"
            )
    return []


def _check_unnamed(above: list[str], delimiter: str | None, width: int) -> None:
    """A header that names other things than coordinates is that of another kind of table."""
    names = _fields(above[-1], delimiter) if above else []
    is_header = len(names) == width and all(re.search("[a-zA-Z]", name) for name in names)
    if delimiter is None:  # then a title has as many fields as it has words
        is_header = is_header and width > 3 and not (names[0].istitle() and names[-1].islower())
    if is_header and (width > 3 or len({name.rstrip("0123456789") for name in names}) > 1):  # V1, V2, V3 say nothing
        raise NoShape(f"has no columns named x, y and z (it has {', '.join(names[:6])}); name them with --columns")


def _parse(lines: list[str], first_line: int, dialect: _Dialect) -> np.ndarray:
    if not (dialect.decimal_comma and dialect.delimiter == ",") and any(map(_has_content, lines)):
        tidy = [line.replace(",", ".") for line in lines] if dialect.decimal_comma else lines
        try:
            return np.loadtxt(tidy, delimiter=dialect.delimiter, usecols=dialect.columns, quotechar='"', ndmin=2)
        except ValueError:
            pass  # something in this block needs a closer look
    return np.array(list(_parse_slowly(lines, first_line, dialect))).reshape(-1, len(dialect.columns))


def _has_content(line: str) -> bool:
    return bool(line.partition("#")[0].strip())


def _parse_slowly(lines: list[str], first_line: int, dialect: _Dialect) -> Iterator[list[float]]:
    for number, line in enumerate(lines, first_line):
        fields = _fields(line, dialect.delimiter)
        filled = [field for field in fields if field]
        is_count = len(filled) == 1 and filled[0].isdecimal()
        is_remark = line.lstrip().startswith(("//", "%")) or sum(map(bool, map(_NUMBER.fullmatch, filled))) < 2
        if is_count or (is_remark and not (filled and _NUMBER.fullmatch(filled[0]))):
            continue
        values = [_number(fields[n], dialect.decimal_comma) if n < len(fields) else None for n in dialect.columns]
        if None in values[:3]:
            raise P2VError(f"line {number} is not a point ({line.strip()[:60]}); repair or remove it")
        yield [np.nan if value is None else value for value in values]


def _number(field: str, decimal_comma: bool) -> float | None:
    if field.lower() in _MISSING:
        return np.nan
    try:
        return float((field.replace(",", ".") if decimal_comma else field).replace("−", "-"))
    except ValueError:
        return None
