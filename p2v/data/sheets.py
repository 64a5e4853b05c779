"""A table with a row per file, as spreadsheets save it."""

import csv
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from p2v.data.files.content import plain_name
from p2v.data.files.finding import Finder, has_shape_suffix
from p2v.errors import P2VError, first_line, require

MAX_BYTES = 1 << 28
_FILE_COLUMN = re.compile(r"(file|shape|scan)?(name|path)|files?")

Row = tuple[int, list[str]]  # with its number, as a spreadsheet shows it


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]  # without one, the columns' numbers
    rows: list[Row]
    file_column: int
    delimiter: str

    @classmethod
    def read(cls, path: Path, finder: Finder) -> "Sheet":
        """The files are what tells their column from the others, and a header from a first row."""
        if not path.is_file():
            raise P2VError(f"There is no table {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise P2VError(f"{path} is larger than the 256 MB that a table may be.")
        cells, delimiter = (_from_workbook(path), "") if path.suffix.lower() in (".xlsx", ".xlsm") else _from_text(path)
        width = max(map(len, cells), default=0)
        padded = ([cell.strip() for cell in row] + [""] * (width - len(row)) for row in cells)
        rows = [(number, row) for number, row in enumerate(padded, 1) if any(row)]
        first = next((place for place, (_, row) in enumerate(rows) if sum(map(bool, row)) > 1), None)  # below a title
        if first is None:
            raise P2VError(f"{path} needs two columns, such as file and label, with commas or semicolons between.")
        header, rows = rows[first][1], rows[first:]
        column = _file_column(header, rows, finder)
        if finder.meant(header[column])[0] or has_shape_suffix(header[column]):
            return cls(path, [str(number + 1) for number in range(width)], rows, column, delimiter)
        return cls(path, header, [row for row in rows[1:] if row[1] != header], column, delimiter)

    @property
    def names_files(self) -> bool:
        return any(_FILE_COLUMN.fullmatch(plain_name(name)) for name in self.header)

    def column(self, pattern: str) -> int | None:
        """The first whose name fits."""
        fitting = (n for n, name in enumerate(self.header) if re.fullmatch(pattern, plain_name(name)))
        return next((number for number in fitting if number != self.file_column), None)

    def file_of(self, row: Row) -> str:
        return re.sub(r"^'(?=[-=+@])", "", row[1][self.file_column])  # p2v's own guard against formulas


def _file_column(header: list[str], rows: list[Row], finder: Finder) -> int:
    """Row numbers and labels can look like the stems of numbered files, so a telling name comes first."""

    def merit(column: int) -> tuple[bool, bool, int]:
        found = {row for _, cells in rows[:2000] for row in finder.meant(cells[column])[0][:1]}
        name = plain_name(header[column])
        return bool(found) or name == "file", bool(_FILE_COLUMN.fullmatch(name)), len(found)

    return max(range(len(header)), key=merit)


def _from_text(path: Path) -> tuple[list[list[str]], str]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise P2VError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as XLSX.')
    text = re.sub(r"\Asep=.", "", text)  # a hint for Excel

    def parsed(delimiter: str, end: int | None = None) -> list[list[str]]:
        return list(csv.reader(io.StringIO(text[:end], newline=""), delimiter=delimiter, skipinitialspace=True))

    try:
        # A decimal comma splits rows too, but not the header, and it loses a tie.
        delimiter = max(";\t,", key=lambda delimiter: sum(len(row) > 1 for row in parsed(delimiter, 1 << 16)))
        rows = parsed(delimiter)
    except csv.Error as error:
        raise P2VError(f"{path} is not a table ({first_line(error)}). Save it as CSV again.") from None
    named = next((len(row) for row in rows if len(row) > 1), 0)
    for number, row in enumerate(rows, 1):
        if any(map(str.strip, row[named:])):
            raise P2VError(
                f"{path}, row {number}, has more cells than the header. Put quotes around any {delimiter!r}."
            )
    return rows, delimiter


def _from_workbook(path: Path) -> list[list[str]]:
    """Its first sheet, with formulas as their last results."""
    openpyxl = require("openpyxl", "formats", "Reading XLSX")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # which some programs state wrongly
            return [
                ["" if cell is None else re.sub(r"^(-?\d+)\.0$", r"\1", str(cell)) for cell in row]
                for row in sheet.values
            ]
    except Exception as error:
        raise P2VError(f"{path} is damaged or is not XLSX ({first_line(error)}). Save it again.") from None
