"""OBJ, OFF, STL, GLB, STEP and 3MF. Materials and textures are never opened.

trimesh reads the formats that hold only triangles. It cuts other polygons into fans, which is wrong for concave
ones, and misplaces OBJ's relative indices, so the two formats of plain rows are taken apart here. Binary STL is
one NumPy array.
"""

import dataclasses
import io
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from p2v.data.files.arrays import FREE_BYTES, MAX_EXPANSION
from p2v.data.files.content import CUT_SHORT, Content
from p2v.data.files.options import FileOptions, check_limit
from p2v.data.files.polygons import Rows, triangulate
from p2v.errors import P2VError, require

logging.getLogger("trimesh").setLevel(logging.CRITICAL)

# Extensions that change the geometry, and that trimesh passes over in silence.
_GLB_EXTENSIONS = {
    "draco_mesh_compression": "Draco compression",
    "meshopt_compression": "meshopt compression",
    "mesh_quantization": "quantised positions",
    "mesh_gpu_instancing": "GPU instancing",
}
_STL_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def as_text(content: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read()


def _without_comments(path: Path) -> str:
    return re.sub(r"#.*", "", as_text(path.read_bytes()))


def _vertices(lines: list[str], has_normals: bool = False) -> Content:
    """x, y and z, and a colour if every line goes on with one."""
    rows = Rows(lines)
    points = np.stack([rows.column() for _ in "xyz"], 1)
    names = ["nx", "ny", "nz"] * has_normals + ["red", "green", "blue"]
    names = names[: min(len(names), rows.remaining.min(initial=6)) // 3 * 3]
    return Content(points, {name: rows.column() for name in names})


def read_off(path: Path, options: FileOptions) -> Content:
    text = _without_comments(path)
    header = re.search(r"(N?)OFF\s*(\d+)\s+(\d+)(?:[ \t]+\d+)?", text)
    if not header:
        raise P2VError("lacks the OFF header")
    vertices, faces = int(header[2]), int(header[3])
    check_limit(vertices)
    lines = list(filter(str.strip, text[header.end() :].split("\n")))
    if len(lines) < vertices + faces:
        raise P2VError(CUT_SHORT)
    content, rows = _vertices(lines[:vertices], bool(header[1])), Rows(lines[vertices : vertices + faces])
    sizes = rows.column().astype(np.int64)
    content.faces = triangulate(content.points, rows.lists(sizes), sizes)[0] if faces else None
    return content


def read_obj(path: Path, options: FileOptions) -> Content:
    statements = re.findall(r"^[ \t]*([vf])[ \t]+(\S.*)", _without_comments(path).replace("\\\n", " "), re.MULTILINE)
    is_vertex = np.array([kind == "v" for kind, _ in statements], bool)
    content = _vertices([line for kind, line in statements if kind == "v"])
    if is_vertex.all():
        return content
    rows = Rows(re.sub(r"/\S*", "", "\n".join(line for kind, line in statements if kind == "f")).split("\n"))
    sizes = rows.remaining
    corners, vertices_so_far = rows.lists(sizes), is_vertex.cumsum()[~is_vertex].repeat(sizes)
    corners = np.where(corners < 0, vertices_so_far + corners, corners - 1)
    content.faces = triangulate(content.points, corners, sizes)[0]
    return content


def read_stl(path: Path, options: FileOptions) -> Content:
    content = path.read_bytes()
    if b"facet" in content[:1024].lower() and b"\0" not in content[:1024]:
        return _scene(as_text(content).encode(), "stl")
    count = int.from_bytes(content[80:84], "little")
    if len(content) < (end := 84 + count * _STL_FACET.itemsize):
        raise P2VError(CUT_SHORT)
    if len(content[end:].strip(b"\0")) > 8:  # more than padding or a line break
        raise P2VError(f"is longer than the {count:,} faces that its header states; export it again")
    check_limit(3 * count)
    points = np.frombuffer(content, _STL_FACET, count, offset=84)["corners"].reshape(-1, 3)
    return Content(points, faces=np.arange(len(points)).reshape(-1, 3))


def read_glb(path: Path, options: FileOptions) -> Content:
    content = path.read_bytes()
    if len(content) < int.from_bytes(content[8:12], "little") and content.startswith(b"glTF"):
        raise P2VError(CUT_SHORT)
    used = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")]).get("extensionsUsed", [])
    for extension in used:
        if feature := _GLB_EXTENSIONS.get(extension.partition("_")[2]):
            raise P2VError(f"uses {feature} ({extension}), which p2v does not read; export it without")
    return dataclasses.replace(_scene(content, "glb"), metres=1.0)


def read_step(path: Path, options: FileOptions) -> Content:
    """Meshed by OpenCASCADE, in millimetres."""
    cascadio, content = require("cascadio", "cad", "Reading STEP files"), path.read_bytes()
    if b"ISO-10303-21" not in content[:1024]:
        raise P2VError("is not STEP text (ISO 10303-21); export it again")
    if b"END-ISO-10303-21" not in content:
        raise P2VError(CUT_SHORT)
    with _silenced():
        meshed = cascadio.load(content, tol_linear=0.01, tol_angular=0.3, tol_relative=True, use_parallel=False)
    if not meshed or (found := _scene(meshed, "glb")).faces is None:
        raise P2VError("holds no surface that can be meshed; export its solids again")
    return dataclasses.replace(found, points=found.points * 1000, metres=0.001)


@contextmanager
def _silenced() -> Iterator[None]:
    """OpenCASCADE prints its complaints where a command's results go."""
    results = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


def read_3mf(path: Path, options: FileOptions) -> Content:
    for module in ("lxml", "networkx"):
        require(module, "cad", "Reading .3mf files")
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max(
            FREE_BYTES, MAX_EXPANSION * path.stat().st_size
        ):
            raise P2VError(f"unpacks to over {MAX_EXPANSION} times its size; save it as STL")
    return _scene(path.read_bytes(), "3mf")


def _scene(content: bytes, kind: str) -> Content:
    """Every body, placed by its node's transform."""
    trimesh = require("trimesh", "formats", f"Reading .{kind} files")
    scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
    bodies = [(scene.geometry[name], transform) for transform, name in nodes]
    bodies = [(body, transform) for body, transform in bodies if hasattr(body, "visual")]  # curves have none
    meshes = [(body, transform) for body, transform in bodies if len(getattr(body, "faces", ()))]
    points = [trimesh.transform_points(body.vertices, transform) for body, transform in meshes or bodies]
    if meshes:
        # A mirroring node turns its faces inside out.
        faces = [body.faces[:, :: -1 if np.linalg.det(transform) < 0 else 1] for body, transform in meshes]
        vertices, triangles = trimesh.util.append_faces(points, faces)
        found = Content(vertices, faces=triangles)
    else:
        found = Content(np.concatenate(points or [np.zeros((0, 3))]))
    if kind == "3mf":
        found.metres = trimesh.units.unit_conversion(scene.units or "millimeter", "meters")
    colours = [own for body, _ in meshes or bodies if (own := _vertex_colours(body.visual)) is not None]
    if colours and len(colours) == len(points):
        found.columns = {"colour": np.concatenate(colours)}
    return found


def _vertex_colours(visual: Any) -> np.ndarray | None:
    """A body with a material keeps them among its attributes."""
    colours = visual.vertex_colors if visual.kind == "vertex" else getattr(visual, "vertex_attributes", {}).get("color")
    return None if colours is None or not len(colours) else np.asarray(colours)[:, :3]
