"""Mesh and scan formats, through the libraries of the `formats` extra."""

import io
import logging
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from p2v.data.cloud import Geometry, check_limit
from p2v.data.labels import find_labels
from p2v.errors import P2VError, require

logging.getLogger("trimesh").setLevel(logging.CRITICAL)
logging.getLogger("laspy").setLevel(logging.CRITICAL)


def _library(name: str, path: Path) -> ModuleType:
    return require(name, "formats", f"Reading {path.suffix} files")


def _from_columns(names: Any, fetch: Callable[[str], Any], labels: str | None, faces: Any = None) -> Geometry:
    points = np.stack([np.ravel(fetch(axis)) for axis in "xyz"], 1)
    return Geometry(points, faces, find_labels(names, fetch, points, labels))


def _triangles(faces: Any, path: Path) -> np.ndarray | None:
    if faces is None or not len(faces):
        return None
    return _library("trimesh", path).geometry.triangulate_quads(faces)


def read_mesh(path: Path, labels: str | None) -> Geometry:
    """OBJ, STL and GLB: every body, placed by its node's transform. Materials are never opened."""
    trimesh = _library("trimesh", path)
    content, kind = path.read_bytes(), path.suffix.lower()[1:]
    if kind == "obj" or (kind == "stl" and _is_ascii_stl(content)):
        content = _as_text(content).encode()
    elif kind == "stl" and len(content) < 84 + 50 * int.from_bytes(content[80:84], "little"):
        raise P2VError("is cut short; copy it again")
    scene = trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)
    bodies = []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        body = scene.geometry[name]
        bodies.append((trimesh.transform_points(body.vertices, transform), getattr(body, "faces", ())))
    meshes = [body for body in bodies if len(body[1])]
    if meshes:
        return Geometry(*trimesh.util.append_faces(*zip(*meshes)))
    return Geometry(np.concatenate([points for points, _ in bodies] or [np.zeros((0, 3))]))


def _is_ascii_stl(content: bytes) -> bool:
    return b"facet" in content[:1024].lower() and b"\0" not in content[:1024]


def _as_text(content: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read()


def read_off(path: Path, labels: str | None) -> Geometry:
    # trimesh's own comment stripping repeats text, which shifts the rows that follow.
    text = re.sub(r"#.*", "", _as_text(path.read_bytes()))
    header = re.search(r"OFF\s*(\d+)\s+(\d+)", text)
    if not header:
        raise P2VError("lacks the OFF header")
    check_limit(int(header[1]))
    mesh = _library("trimesh.exchange.off", path).load_off(io.StringIO(text))
    if len(mesh["faces"]) < int(header[2]):
        raise P2VError("is cut short; copy it again")
    return Geometry(mesh["vertices"], mesh["faces"])


def read_ply(path: Path, labels: str | None) -> Geometry:
    ply = _library("trimesh.exchange.ply", path)
    with path.open("rb") as file:
        header = _as_text(file.read(1 << 16).partition(b"end_header")[0])
        if declared := re.search(r"element vertex (\d+)", header):
            check_limit(int(declared[1]))
        file.seek(0)
        try:
            mesh = ply.load_ply(file, fix_texture=False, skip_materials=True)
        except ValueError:
            if "format binary" not in header or not re.search(r"element face [1-9]", header):
                raise
            return _read_polygon_ply(path, header, labels)
    elements = mesh["metadata"]["_ply_raw"]
    if not elements.get("vertex", {}).get("length"):
        raise P2VError("has no points")
    vertex, faces = elements["vertex"], _triangles(mesh.get("faces"), path)
    geometry = _from_columns(vertex["properties"], vertex["data"].__getitem__, labels, faces)
    missing_faces = elements.get("face", {}).get("length", 0) > (0 if faces is None else len(faces))
    if len(geometry.points) < vertex["length"] or missing_faces:
        raise P2VError("is cut short; copy it again")
    return geometry


def _read_polygon_ply(path: Path, header: str, labels: str | None) -> Geometry:
    """Binary PLY with polygons of mixed sizes, which meshio reads and trimesh does not."""
    if header.find("element face") < header.find("element vertex"):
        raise P2VError("is binary PLY with mixed polygons listed before the vertices; save it as ASCII or triangles")
    mesh = _library("meshio", path).ply.read(path)
    faces = _triangles([face for block in mesh.cells for face in block.data], path)
    return Geometry(mesh.points, faces, find_labels(mesh.point_data, mesh.point_data.get, mesh.points, labels))


def read_pcd(path: Path, labels: str | None) -> Geometry:
    pypcd4 = _library("pypcd4", path)
    content = path.read_bytes()
    if declared := re.search(rb"POINTS (\d+)", content[:4096]):
        check_limit(int(declared[1]))
    # Older versions only lack fields that are optional, but the library insists on the number.
    content = re.sub(rb"VERSION 0?\.[56]", b"VERSION 0.7", content[:4096], count=1) + content[4096:]
    if b"DATA ascii" in content[:4096]:  # it also takes a trailing space for a column
        content = "\n".join(" ".join(line.split()) for line in _as_text(content).split("\n")).encode()
    cloud = pypcd4.PointCloud.from_fileobj(io.BytesIO(content))
    if cloud.pc_data.size < cloud.metadata.points:
        raise P2VError("is cut short; copy it again")
    return _from_columns(cloud.fields, cloud.pc_data.__getitem__, labels)


def read_las(path: Path, labels: str | None) -> Geometry:
    with _library("laspy", path).open(path) as file:
        check_limit(file.header.point_count)
        declared, scan = file.header.point_count, file.read()
    if len(scan.points) < declared:
        raise P2VError("is cut short; copy it again")
    points = np.asarray(scan.xyz)
    return Geometry(points, None, find_labels(scan.point_format.dimension_names, scan.__getitem__, points, labels))


READERS: dict[str, Callable[[Path, str | None], Geometry]] = {
    ".ply": read_ply,
    ".off": read_off,
    ".obj": read_mesh,
    ".stl": read_mesh,
    ".glb": read_mesh,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
}
