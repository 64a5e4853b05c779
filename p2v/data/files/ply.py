"""PLY, through plyfile: clouds, meshes and Gaussian splats."""

import io
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from p2v.data.files.content import CUT_SHORT, Content, from_columns
from p2v.data.files.meshes import as_text
from p2v.data.files.options import FileOptions, check_limit
from p2v.data.files.polygons import Rows, triangulate
from p2v.errors import P2VError, require
from p2v.outputs import STAMP

LEAST_OPACITY = 0.05
_CORNERS = ("vertex_indices", "vertex_index")

Element = dict[str, Any]  # an array per property; for a list, its values and its sizes


def read_ply(path: Path, options: FileOptions) -> Content:
    plyfile, data = require("plyfile", "formats", "Reading .ply files"), path.read_bytes()
    if not (end := re.search(rb"end_header[ \t]*(\r\n|\n|\r)", data[: 1 << 20])):
        raise P2VError(CUT_SHORT if data.lstrip().startswith(b"ply") else "lacks the PLY header")
    # Remarks and names may hold any bytes, and the library takes only ASCII.
    lines = [line.strip() for line in as_text(data[: end.end()]).split("\n")]
    header = "".join(f"{line}\n" for line in lines if line and not line.startswith(("comment", "obj_info")))
    header = header.encode("ascii", "backslashreplace").decode()
    counts = {name: int(count) for name, count in re.findall(r"element\s+(\S+)\s+(\d+)", header)}
    check_limit(counts.get("vertex", 0))
    if not counts.get("vertex"):
        raise P2VError("has no points")
    if counts.get("tristrips"):
        raise P2VError("holds triangle strips; export it with plain faces")
    if counts["vertex"] + counts.get("face", 0) > len(data):
        raise P2VError(CUT_SHORT)
    read = _text_elements if re.search(r"format\s+ascii", header) else _binary_elements
    elements = read(plyfile, header, counts, data[end.end() :])

    content = from_columns(_scalars(elements["vertex"]))
    face = elements.get("face", {})
    if face:
        if not (corners := next((face[name] for name in _CORNERS if name in face), None)):
            raise P2VError(f"has faces without {_CORNERS[0]}; export it again")
        content.faces, polygon = triangulate(content.points, *corners)
        content.face_columns = {name: values[polygon] for name, values in _scalars(face).items()}
    if {"opacity", "scale_0"} <= content.columns.keys():  # a Gaussian splat, whose opacities are logits
        content.invalid["transparent"] = content.columns["opacity"] < np.log(LEAST_OPACITY / (1 - LEAST_OPACITY))
    if STAMP.encode() in data[: end.end()]:  # what p2v predicted is no truth
        content.columns = {}
    return content


def _scalars(element: Element) -> Element:
    return {name: values for name, values in element.items() if not isinstance(values, tuple)}


def _described(plyfile: ModuleType, header: str) -> list[Any]:
    """The elements and their properties, without any rows."""
    return plyfile.PlyData.read(io.BytesIO(re.sub(r"(element\s+\S+\s+)\d+", r"\g<1>0", header).encode())).elements


def _text_elements(plyfile: ModuleType, header: str, counts: dict[str, int], body: bytes) -> dict[str, Element]:
    """A column at a time, where plyfile takes a value at a time and a minute for a million faces."""
    lines, start = [line for line in as_text(body).split("\n") if line.strip()], 0
    elements: dict[str, Element] = {}
    for element in _described(plyfile, header):
        own, start = lines[start : start + counts[element.name]], start + counts[element.name]
        if element.name in ("vertex", "face") and counts[element.name]:
            if len(own) < counts[element.name]:
                raise P2VError(CUT_SHORT)
            rows, elements[element.name] = Rows(own), {}
            for entry in element.properties:
                values: Any = rows.column()
                if isinstance(entry, plyfile.PlyListProperty):
                    values = rows.lists(sizes := values.astype(np.int64)), sizes
                elif entry.dtype()[1:] in ("u1", "u2"):  # the type tells the range of a colour
                    values = values.astype(entry.dtype())
                elements[element.name][entry.name] = values
    return elements


def _binary_elements(plyfile: ModuleType, header: str, counts: dict[str, int], body: bytes) -> dict[str, Element]:
    with tempfile.TemporaryFile() as file:  # the library is fast only on a file that it can map
        file.write(header.encode() + body)
        for size in (3, 4, None):  # and only if told how many corners all faces have
            file.seek(0)
            lengths = {"face": {**dict.fromkeys(_CORNERS, size), "texcoord": 2 * size}} if size else {}
            with suppress(plyfile.PlyElementParseError):
                found = plyfile.PlyData.read(file, known_list_len=lengths)
                return {element.name: _arrays(element.data) for element in found if element.count}
    raise P2VError(CUT_SHORT)


def _arrays(table: np.ndarray) -> Element:
    arrays: Element = {}
    for name in table.dtype.names or ():
        values = np.array(table[name])
        if values.dtype == object:
            arrays[name] = np.concatenate(values), np.array([len(row) for row in values])
        else:
            arrays[name] = (values.ravel(), np.full(len(values), values.shape[1])) if values.ndim == 2 else values
    return arrays
