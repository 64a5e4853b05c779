"""An embedded collection: an NPZ file that is written as a stream, and searched by cosine similarity."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from p2v.data.files.options import FileOptions
from p2v.data.files.reading import Shape
from p2v.errors import P2VError
from p2v.files import FORMAT_VERSION, check_version
from p2v.inference.model import Model, patch_centers, point_features
from p2v.outputs import Output
from p2v.progress import track

DUPLICATE_SHARE = 0.04


def write_collection(output: Output, model: Model, shapes: Iterable[Shape], level: str, given: FileOptions) -> int:
    """The number of shapes written. Vectors wait on disk, since NPY needs their number first."""
    files, lengths, centers, row_shape = [], [0], [], ()
    with output.writing() as temporary, tempfile.TemporaryFile(dir=temporary.parent) as vectors:
        for shape, encoded in model.encoded(shapes):
            tokens = encoded["whole" if level == "shape" else "tokens"]
            lengths.append(0)
            for piece in point_features(shape, encoded) if level == "point" else [tokens.cpu().numpy()]:
                vectors.write(piece.astype("<f4").tobytes())
                lengths[-1], row_shape = lengths[-1] + len(piece), piece.shape[1:]
            files.append(shape.name)
            centers += [patch_centers(shape, encoded)] if level == "patch" else []
        if not files:
            raise P2VError("No shape could be read, so nothing was written.")
        location = Path(model.name).resolve() if Path(model.name).exists() else model.name
        facts = {"model": str(location), "fingerprint": model.fingerprint(), "level": level, "up": given.up or ""}
        facts["units"] = given.units or ""
        extras = {"patch": {"centers": centers}, "point": {"offsets": np.cumsum(lengths)}}.get(level, {})
        with temporary.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, files=files, stamp=output.stamp.encode(), **facts, **extras)  # type: ignore[arg-type]
        with (
            zipfile.ZipFile(temporary, "a") as archive,
            archive.open("embeddings.npy", "w", force_zip64=True) as entry,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": (sum(lengths), *row_shape)}
            np.lib.format.write_array_header_1_0(entry, header)
            vectors.seek(0)
            shutil.copyfileobj(vectors, entry)
    return len(files)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


class Collection:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with np.load(path) as arrays:
                version, level = int(arrays["format_version"]), str(arrays["level"])
                self.model, self.fingerprint = str(arrays["model"]), str(arrays["fingerprint"])
                # Queries are taken to be like the collection's own files.
                self.usual = FileOptions(up=str(arrays["up"]) or None, units=str(arrays.get("units", "")) or None)
                self.files: list[str] = arrays["files"].tolist()
                embeddings = arrays["embeddings"] if level == "shape" else None
        except (ValueError, KeyError, TypeError, EOFError, IsADirectoryError, zipfile.BadZipFile):
            raise P2VError(f"{path} is damaged or is not a collection. Make one with: p2v embed") from None
        check_version(version, path)
        if embeddings is None:
            raise P2VError(
                f"{path} has a vector per {level}, and search needs one per shape. Embed with --level shape."
            )
        self.vectors = _unit(embeddings)

    def check_model(self, model: Model) -> None:
        if model.fingerprint() != self.fingerprint:
            raise P2VError(
                f"{model.name} has other weights than those that made {self.path}, so their vectors cannot be "
                "compared. Pass the original with --model, or embed the collection again."
            )

    def nearest(self, model: Model, shapes: Iterable[Shape], top: int) -> Iterator[tuple[str, list[tuple[str, float]]]]:
        for shape, encoded in model.encoded(shapes):
            similarities = self.vectors @ _unit(encoded["whole"].cpu().numpy())[0]
            best = np.argpartition(-similarities, min(top, len(similarities)) - 1)[:top]
            best = best[np.lexsort((best, -similarities[best]))]
            yield shape.name, [(self.files[row], min(1.0, float(similarities[row]))) for row in best]

    def duplicate_threshold(self) -> float:
        """Models differ in how close they put all shapes, so "near" is a share of the mean distance."""
        mean_distance = 1 - float(np.square(self.vectors.mean(0, dtype=np.float64)).sum())
        return 1 - max(DUPLICATE_SHARE * mean_distance, 1e-5)

    def duplicates(self, threshold: float) -> list[tuple[str, str, float]]:
        """Each shape with the most similar one before it, so that n copies give n - 1 pairs."""
        pairs = []
        with track("Comparing", len(self.files), "shapes") as advance:
            for start in range(0, len(self.files), 512):
                block = self.vectors[start : start + 512]
                similarities = block @ self.vectors[: start + len(block)].T
                similarities[:, start:][np.triu_indices(len(block))] = -np.inf
                for row, other in enumerate(similarities.argmax(1)):
                    if (similarity := min(1.0, float(similarities[row, other]))) >= threshold:
                        pairs.append((self.files[start + row], self.files[other], similarity))
                advance(len(block), "")
        return sorted(pairs, key=lambda pair: -pair[2])
