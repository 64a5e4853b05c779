"""What `--use` asks for besides the coordinates: colour, intensity, normals, or any named column."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from p2v.data.files.content import Content, plain_name
from p2v.data.files.options import FileOptions
from p2v.data.files.parts import could_be_labels
from p2v.errors import P2VError

WIDTHS = {"colour": 3, "normals": 3}  # every other input is one number
# The names under which formats keep an input: one column for each of its numbers, or one array for all.
_SPELLINGS: dict[str, list[tuple[str, ...]]] = {
    "colour": [
        ("red", "green", "blue"),
        ("r", "g", "b"),
        ("diffusered", "diffusegreen", "diffuseblue"),
        ("rf", "gf", "bf"),
        ("fdc0", "fdc1", "fdc2"),
        *((name,) for name in ("rgb", "rgba", "color", "colors", "colour", "colours")),
    ],
    "normals": [("nx", "ny", "nz"), ("normalx", "normaly", "normalz"), ("normal",), ("normals",)],
    "intensity": [(name,) for name in ("intensity", "intensities", "i", "reflectance", "remission", "strength")],
}
_HARMONIC = 0.28209479  # a Gaussian splat keeps its colour as a multiple of this, around grey


def width(inputs: tuple[str, ...]) -> int:
    return sum(WIDTHS.get(name, 1) for name in inputs)


def spans(inputs: tuple[str, ...]) -> dict[str, slice]:
    """Where each input lies among a point's values."""
    return {name: slice(width(inputs[:number]), width(inputs[: number + 1])) for number, name in enumerate(inputs)}


def _spellings(name: str) -> list[tuple[str, ...]]:
    return _SPELLINGS.get(name, [(plain_name(name),)])


def is_wanted(column: str, options: FileOptions) -> bool:
    """Whether a reader should load this column."""
    is_input = any(plain_name(column) in spelling for name in options.inputs for spelling in _spellings(name))
    return is_input or could_be_labels(column, options)


def _found(name: str, columns: Mapping[str, Any]) -> dict[str, Any] | None:
    plain = {plain_name(column): values for column, values in columns.items()}
    spelling = next((spelling for spelling in _spellings(name) if set(spelling) <= plain.keys()), None)
    return {column: plain[column] for column in spelling} if spelling else None


def unused_inputs(content: Content, options: FileOptions) -> list[str]:
    """Colour or intensity that a file has, and that nobody asked for."""
    found = {name: _found(name, content.columns) for name in ("colour", "intensity") if name not in options.inputs}
    return [name for name, columns in found.items() if columns and any(map(_varies, columns.values()))]


def _varies(column: np.ndarray | None) -> bool:
    return column is None or bool((column[:: 1 + len(column) // 256] != column[0]).any())


def point_values(name: str, columns: Mapping[str, Any], rows: int) -> np.ndarray | None:
    """(rows, width) of one input, if these columns have it. Colour and intensity run from 0 to 1."""
    if not (found := _found(name, columns)):
        return None
    values = np.column_stack([np.asarray(column).reshape(rows, -1) for column in found.values()])
    if values.dtype.kind not in "fiub":
        raise P2VError(f"has {name} that is not numbers")
    if name == "colour" and values.shape[1] == 1:
        values = _unpacked(values[:, 0])
    if values.shape[1] < width((name,)) or (values.shape[1] > 1 and name not in WIDTHS):
        raise P2VError(f"has {values.shape[1]} numbers per point in {name}, not {width((name,))}")
    values = values[:, : width((name,))]
    if "fdc0" in found:
        return (0.5 + _HARMONIC * values).clip(0, 1)
    return values / _full_scale(name, values) if name in ("colour", "intensity") else values.astype(np.float64)


def _unpacked(packed: np.ndarray) -> np.ndarray:
    """PCL's 0xRRGGBB, in an integer or in the bits of a float."""
    is_number = packed.dtype.kind != "f" or bool((np.nan_to_num(packed) % 1 == 0).all() and np.nanmax(packed) > 0)
    bits = packed.astype(np.int64) if is_number and np.nanmin(packed) >= -(2**31) else packed.astype("<f4").view("<u4")
    return (bits[:, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)


def _full_scale(name: str, values: np.ndarray) -> int:
    """The type tells where it can. Many writers put 8-bit colours into 16-bit fields, so there the values do."""
    if values.dtype == np.uint8:
        return 255
    if values.dtype == np.uint16 and name == "intensity":
        return 65535
    highest = np.nanmax(np.abs(values), initial=0)
    return 1 if highest <= 1.001 and values.dtype.kind == "f" else 255 if highest <= 255 else 65535


def lacking(name: str, content: Content) -> P2VError:
    unnamed = any(re.fullmatch(r"\d+", column) for column in content.columns)
    others = f" (it has {', '.join(list(content.columns)[:8])})" if content.columns and not unnamed else ""
    remedy = "; name its columns, as in --columns x,y,z,r,g,b" if unnamed else ""
    return P2VError(f"has no {name}, which the model takes as an input{others}{remedy}")
