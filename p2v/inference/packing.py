"""NPZ files larger than memory: read by mapping them, and written piece by piece."""

import struct
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

SMALL_BYTES = 1 << 20  # such arrays are simply read


def mapped_arrays(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            with archive.open(info) as member:
                if info.compress_type or info.file_size < SMALL_BYTES:
                    arrays[name] = np.lib.format.read_array(member)
                    continue
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                within = member.tell()
            if dtype.hasobject:
                raise ValueError("pickled objects")
            raw.seek(info.header_offset + 26)  # where a ZIP entry states the lengths of its name and extras
            start = info.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))) + within
            arrays[name] = np.asarray(np.memmap(raw, dtype, "r", start, shape))
    return arrays


def add_array(archive: zipfile.ZipFile, name: str, pieces: Iterable[np.ndarray]) -> None:
    """The pieces, one after another, as one array."""
    pieces = list(pieces)
    dtype = np.result_type(*{piece.dtype for piece in pieces})
    header = {"descr": dtype.str, "fortran_order": False, "shape": (sum(map(len, pieces)), *pieces[0].shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
        np.lib.format.write_array_header_1_0(entry, header)
        for piece in pieces:
            for start in range(0, len(piece), 1 << 14):
                entry.write(piece[start : start + (1 << 14)].astype(dtype).tobytes())


class Spool:
    """Arrays that grow on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, tuple[IO[bytes], np.ndarray]] = {}

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *error: Any) -> None:
        for file, _ in self._files.values():
            file.close()

    def append(self, name: str, rows: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = tempfile.TemporaryFile(dir=self.folder), rows[:0]  # noqa: SIM115
        self._files[name][0].write(rows.tobytes())

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name, (file, empty) in self._files.items():
            file.flush()
            arrays[name] = np.memmap(file, empty.dtype, "r").reshape(-1, *empty.shape[1:]) if file.tell() else empty
        return arrays
