"""A collection: an NPZ file with each shape's embedding and geometry, so that a search needs none of the files."""

import zipfile
from pathlib import Path

import numpy as np

from p2v.data.files.options import FileOptions
from p2v.data.files.signatures import LENGTH
from p2v.errors import P2VError
from p2v.files import check_version
from p2v.geometry.bodies import Body
from p2v.inference.model import Model
from p2v.inference.packing import mapped_arrays

Columns = dict[str, np.ndarray]


def offsets_by_column(level: str) -> dict[str, str]:
    """The arrays in which a shape has many rows, each with the array that says where they begin."""
    geometry = {"vertices": "vertex_offsets", "faces": "face_offsets"}
    return {"shape": geometry, "point": {"embeddings": "offsets"}}.get(level, {})


class Collection:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            arrays = mapped_arrays(path)
            version, self.level = int(arrays["format_version"]), str(arrays["level"])
            self.model, self.fingerprint = str(arrays["model"]), str(arrays["fingerprint"])
            self.orientation = str(arrays.get("orientation", "aligned"))
            # Queries and further files are taken to be like the collection's own.
            self.usual = FileOptions(up=str(arrays["up"]) or None, units=str(arrays.get("units", "")) or None)
            self.files, self.embeddings = arrays["files"], arrays["embeddings"]
        except (ValueError, KeyError, TypeError, EOFError, IsADirectoryError, zipfile.BadZipFile):
            raise P2VError(f"{path} is damaged or is not a collection. Make one with: p2v embed") from None
        check_version(version, path)
        self.columns = arrays if "paths" in arrays else _without_geometry(len(self.files)) | arrays

    def body(self, row: int) -> Body | None:
        """None for a shape from format version 1."""
        vertices, faces = (
            np.array(self.columns[name][slice(*self.columns[offsets][row : row + 2])])
            for name, offsets in offsets_by_column("shape").items()
        )
        return Body(vertices, faces, float(self.columns["millimetres"][row])) if len(vertices) else None

    def check_searchable(self) -> None:
        if self.level != "shape":
            raise P2VError(
                f"{self.path} has a vector per {self.level}, and search needs one per shape. Embed with --level shape."
            )

    def check_model(self, model: Model) -> None:
        if model.fingerprint() != self.fingerprint:
            raise P2VError(
                f"{model.name} has other weights than those that made {self.path}, so their vectors cannot be "
                "compared. Pass the original with --model, or embed the collection again."
            )


def _without_geometry(count: int) -> Columns:
    """What format version 1 lacks."""
    return {
        **dict.fromkeys(("paths", "versions"), np.full(count, "")),
        **dict.fromkeys(("millimetres", "sizes"), np.full(count, np.nan)),
        **dict.fromkeys(("vertex_offsets", "face_offsets"), np.zeros(count + 1, np.int64)),
        "signatures": np.full((count, LENGTH), np.nan, np.float32),
        "vertices": np.zeros((0, 3), np.float32),
        "faces": np.zeros((0, 3), np.int32),
    }
