"""OBJ, OFF, STL and GLB. Materials and textures are never opened.

trimesh reads the formats that hold only triangles. It cuts other polygons into fans, which is wrong for concave
ones, and misplaces OBJ's relative indices, so the two formats of plain rows are taken apart here.
"""

import io
import json
import logging
import re
from pathlib import Path

import numpy as np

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


def as_text(content: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read()


def _without_comments(path: Path) -> str:
    return re.sub(r"#.*", "", as_text(path.read_bytes()))


def _first_three(lines: list[str]) -> np.ndarray:
    rows = Rows(lines)
    return np.stack([rows.column() for _ in "xyz"], 1)


def read_off(path: Path, options: FileOptions) -> Content:
    text = _without_comments(path)
    header = re.search(r"OFF\s*(\d+)\s+(\d+)(?:[ \t]+\d+)?", text)
    if not header:
        raise P2VError("lacks the OFF header")
    vertices, faces = int(header[1]), int(header[2])
    check_limit(vertices)
    lines = [line for line in text[header.end() :].split("\n") if line.strip()]
    if len(lines) < vertices + faces:
        raise P2VError(CUT_SHORT)
    points, rows = _first_three(lines[:vertices]), Rows(lines[vertices : vertices + faces])
    sizes = rows.column().astype(np.int64)
    return Content(points, faces=triangulate(points, rows.lists(sizes), sizes)[0] if faces else None)


def read_obj(path: Path, options: FileOptions) -> Content:
    statements = re.findall(r"^[ \t]*([vf])[ \t]+(\S.*)", _without_comments(path).replace("\\\n", " "), re.MULTILINE)
    is_vertex = np.array([kind == "v" for kind, _ in statements], bool)
    points = _first_three([line for kind, line in statements if kind == "v"])
    if is_vertex.all():
        return Content(points)
    rows = Rows(re.sub(r"/\S*", "", "\n".join(line for kind, line in statements if kind == "f")).split("\n"))
    sizes = rows.remaining
    corners, vertices_so_far = rows.lists(sizes), is_vertex.cumsum()[~is_vertex].repeat(sizes)
    corners = np.where(corners < 0, vertices_so_far + corners, corners - 1)
    return Content(points, faces=triangulate(points, corners, sizes)[0])


def read_stl(path: Path, options: FileOptions) -> Content:
    content = path.read_bytes()
    if b"facet" in content[:1024].lower() and b"\0" not in content[:1024]:
        content = as_text(content).encode()
    elif len(content) < 84 + 50 * int.from_bytes(content[80:84], "little"):
        raise P2VError(CUT_SHORT)
    return _scene(content, "stl")


def read_glb(path: Path, options: FileOptions) -> Content:
    content = path.read_bytes()
    if len(content) < int.from_bytes(content[8:12], "little") and content.startswith(b"glTF"):
        raise P2VError(CUT_SHORT)
    used = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")]).get("extensionsUsed", [])
    for extension in used:
        if feature := _GLB_EXTENSIONS.get(extension.partition("_")[2]):
            raise P2VError(f"uses {feature} ({extension}), which p2v does not read; export it without")
    return _scene(content, "glb")


def _scene(content: bytes, kind: str) -> Content:
    """Every body, placed by its node's transform."""
    trimesh = require("trimesh", "formats", f"Reading .{kind} files")
    scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    bodies = []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        body = scene.geometry[name]
        bodies.append((trimesh.transform_points(body.vertices, transform), getattr(body, "faces", ())))
    if meshes := [body for body in bodies if len(body[1])]:
        points, faces = trimesh.util.append_faces(*zip(*meshes))
        return Content(points, faces=faces)
    return Content(np.concatenate([points for points, _ in bodies] or [np.zeros((0, 3))]))
