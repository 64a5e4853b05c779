"""Point clouds as text tables, in the dialects that scanners and spreadsheets write."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from p2v.data.cloud import Geometry, check_limit
from p2v.data.labels import LABEL_NAMES, as_labels, plain_name, unnamed_labels
from p2v.errors import P2VError

HEAD_LINES = 200
SAMPLE_ROWS = 12
MAX_LINE = 1 << 16
DELIMITERS = (";", "\t", "|", ",", None)  # None: any white space
_NUMBER = re.compile(r"[-+−]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_HAS_NUMBER = re.compile(r"\d|nan", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind"}
_AXES = [
    re.compile(rf"(pos|position|point|coord)?{axis}(coord|coordinate|pos|m|mm|cm)?|points{number}|{names}")
    for number, (axis, names) in enumerate([("x", "easting"), ("y", "northing"), ("z", "elevation|height")])
]


class NoTable(P2VError):
    """The text is prose or a list, not a damaged cloud."""


@dataclass
class _Dialect:
    delimiter: str | None
    start: int  # the first line of data
    decimal_comma: bool
    columns: list[int]  # x, y, z, then the label and the row number if there are any
    label: Literal["named", "last", None]
    numbered: bool


def read_text(path: Path, labels: str | None) -> Geometry:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = list(itertools.islice(iter(lambda: file.readline(MAX_LINE), ""), HEAD_LINES))
        dialect = _dialect(head, labels, path.suffix.lower())
        rest = iter(lambda: file.readlines(1 << 22), [])
        blocks, line, count = [], dialect.start + 1, 0
        for lines in itertools.chain([head[dialect.start :]], rest):
            blocks.append(_parse(lines, line, dialect))
            line, count = line + len(lines), count + len(blocks[-1])
            check_limit(count)
    table = np.concatenate(blocks)
    points = table[:, :3]
    if dialect.numbered and (np.diff(table[:, -1]) <= 0).any():
        raise P2VError("has a first column that could be x or a row number; name the columns in a line such as x y z i")
    if dialect.label == "last":
        return Geometry(points, None, unnamed_labels(table[:, 3], points))
    return Geometry(points, None, as_labels(table[:, 3], points, labels) if dialect.label else None)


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


def _dialect(head: list[str], labels: str | None, suffix: str) -> _Dialect:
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
        raise NoTable("has no rows of three or more numbers")
    typical = rows[len(rows) // 2]
    start = next(number for number, line in enumerate(head) if _resembles(_fields(line, delimiter), typical))
    filled = [field for field in _fields(head[start], delimiter) if field]
    if filled == [str(number) for number in range(len(filled))] and len(sample) == SAMPLE_ROWS:
        start += 1  # pandas names unnamed columns 0, 1, 2
    rows = list(filter(_is_row, (_fields(line, delimiter) for line in head[start : start + SAMPLE_ROWS]))) or rows
    width = int(np.median([len(row) - (row[-1] == "") for row in rows]))
    names = _header(head[:start], delimiter, width)
    axes, row_number = (_named_axes(names), []) if names else _unnamed_axes(rows, width)
    label = _label_column(names, axes, width, labels, suffix)
    either_end = rows + readings[DELIMITERS.index(delimiter)]
    return _Dialect(
        delimiter,
        start,
        decimal_comma=_has_decimal_commas(either_end, axes, delimiter),
        columns=axes + label + row_number,
        label=None if not label else "named" if names or labels else "last",
        numbered=bool(row_number),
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
    if delimiter == "," and not with_comma and not any("." in field for row in rows for field in row):
        # 1,05,2,5,3,75 is three numbers. Whole numbers are not written with leading zeros.
        halves = next((row for row in rows if len(row) > 3 and any(re.match(r"0\d", f) for f in row[1:])), None)
        if halves:
            raise P2VError(f"uses commas within and between numbers ({','.join(halves)}); save it with semicolons")
    return with_comma is not None


def _named_axes(names: list[str]) -> list[int]:
    found = [[n for n, name in enumerate(names) if axis.fullmatch(name)] for axis in _AXES]
    exact = [[n for n, name in enumerate(names) if name == axis] for axis in "xyz"]
    if any(len(literal) > 1 for literal in exact):
        raise P2VError("names two columns alike; keep one each of x, y and z")
    return [(literal or matches)[0] for literal, matches in zip(exact, found)]


def _unnamed_axes(rows: list[list[str]], width: int) -> tuple[list[int], list[int]]:
    """The columns of x, y and z, and that of the row numbers if the first rows seem to have them."""
    numeric = [n for n in range(width) if any(n < len(row) and _NUMBER.fullmatch(row[n]) for row in rows)]
    if len(numeric) < 3:
        raise P2VError("has rows of differing lengths; give every point its x, y and z")
    firsts = [row[numeric[0]] for row in rows]
    counts_rows = all(first.isdecimal() for first in firsts) and set(np.diff([*map(float, firsts)])) == {1}
    return (numeric[1:4], numeric[:1]) if counts_rows and len(numeric) > 3 else (numeric[:3], [])


def _header(above: list[str], delimiter: str | None, width: int) -> list[str]:
    """The column names, if a line above the data names x, y and z."""
    for line in reversed(above):
        line = re.sub(r"\s*(\(.*?\)|\[.*?\])", "", line.lstrip("#/% "))  # units
        for separator in (delimiter, ",", None):
            names = [plain_name(field) for field in _fields(line, separator)]
            if {"lat", "latitude"} & set(names) and "x" not in names:
                raise P2VError("holds latitude and longitude; project it to metres first")
            if all(any(axis.fullmatch(name) for name in names) for axis in _AXES):
                if len(names) >= width or (delimiter != "," and names[:3] == ["x", "y", "z"]):
                    if width <= len(names) <= width + 1 or delimiter is not None:
                        return names
                    continue  # a sentence about x, y and z
                raise P2VError(
                    f"names {len(names)} columns but has {width}; if it has decimal commas, save it with semicolons"
                )
    last = _fields(above[-1], delimiter) if above else []
    if delimiter and width > 3 and len(last) == width and all(re.search("[a-zA-Z]", name) for name in last):
        raise P2VError(f"has no columns named x, y and z (it has {', '.join(last[:6])}); rename them")
    return []


def _label_column(names: list[str], columns: list[int], width: int, labels: str | None, suffix: str) -> list[int]:
    if labels and labels.isdecimal() and 0 < int(labels) <= width:
        return [int(labels) - 1]
    wanted = [plain_name(labels)] if labels else LABEL_NAMES
    if named := [names.index(name) for name in wanted if name in names]:
        return named[:1]
    if labels:
        raise P2VError(f"has no column {labels}")
    ends_in_colour = width == 6 or (suffix == ".pts" and width == 7)
    return [] if names or ends_in_colour or width - 1 in columns else [width - 1]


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
        values = [_number(fields[n], dialect) if n < len(fields) else None for n in dialect.columns]
        if None in values[:3]:
            raise P2VError(f"line {number} is not a point ({line.strip()[:60]}); repair or remove it")
        yield [np.nan if value is None else value for value in values]


def _number(field: str, dialect: _Dialect) -> float | None:
    if field.lower() in _MISSING:
        return np.nan
    try:
        return float((field.replace(",", ".") if dialect.decimal_comma else field).replace("−", "-"))
    except ValueError:
        return None
