"""The table that `p2v label` writes and a user fills in. Rows are only ever added, so nothing typed is lost."""

import csv
import io
import os
from pathlib import Path

from p2v.data.files.finding import Finder
from p2v.data.sheets import Sheet
from p2v.errors import P2VError
from p2v.files import digest, replacing
from p2v.outputs import safe_stem
from p2v.tables import inert


class Worksheet:
    def __init__(self, path: Path, force: bool) -> None:
        if path.suffix.lower() != ".csv":
            raise P2VError(f"--out {path} must end in .csv.")
        self.path, self.pictures, self.force = path, path.with_name(f"{path.stem}-pictures"), force
        self.sheet = self._sheet(Finder([]))  # so that no work is done in vain

    def _sheet(self, finder: Finder) -> Sheet | None:
        if not self.path.is_file() or not self.path.stat().st_size:
            return None
        try:
            sheet = Sheet.read(self.path, finder)
            if not sheet.names_files:
                raise P2VError(
                    f"{self.path} has no column named file. Choose another --out, or replace it with --force."
                )
        except P2VError:
            if self.force:
                return None
            raise
        return sheet

    def listed(self, names: list[str]) -> list[int]:
        """Which of these shapes it has a row for."""
        finder = Finder(map(os.path.abspath, names))
        sheet = self.sheet = self._sheet(finder)
        meant = (finder.meant(sheet.file_of(row))[0] for row in sheet.rows) if sheet else ()
        return sorted({rows[0] for rows in meant if len(rows) == 1})

    def picture_of(self, name: str) -> Path:
        return self.pictures / f"{safe_stem(name)}-{digest(os.path.realpath(name))[:6]}.png"

    def add(self, names: list[str]) -> None:
        sheet, text = self.sheet, io.StringIO()
        header, file_column = (sheet.header, sheet.file_column) if sheet else (["file", "label", "picture"], 0)
        earlier = self.path.read_bytes() if sheet else b""
        ending = "\r\n" if b"\r\n" in earlier else "\n"
        writer = csv.writer(text, delimiter=sheet.delimiter if sheet else ",", lineterminator=ending)
        if not sheet:
            text.write("" if "".join(names).isascii() else "\ufeff")  # or Excel takes it for another encoding
            writer.writerow(header)
        elif not earlier.endswith((b"\n", b"\r")):
            text.write(ending)
        for name in names:
            picture = self.picture_of(name)
            shown = picture.relative_to(self.path.parent).as_posix() if picture.exists() else ""
            cells = [shown if column.lower() == "picture" else "" for column in header]
            cells[file_column] = name
            writer.writerow(map(inert, cells))
        with replacing(self.path) as temporary:
            temporary.write_bytes(earlier + text.getvalue().encode())
