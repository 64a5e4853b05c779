"""Coloured PLY files, in the input's own coordinates and order."""

import colorsys

import numpy as np

from p2v.data.files.content import Content
from p2v.outputs import Output


def part_colors(labels: np.ndarray) -> np.ndarray:
    """(N, 3) in 0..1. A label keeps its colour everywhere; negative ones are grey."""
    values, positions = np.unique(labels, return_inverse=True)
    palette = [
        colorsys.hsv_to_rgb((0.58 + 0.382 * v) % 1, 0.7 * (v >= 0), 0.9 - 0.12 * (v % 3)) for v in values.tolist()
    ]
    return np.array(palette, np.float32)[positions]


def write_ply(output: Output, content: Content, colors: np.ndarray, labels: np.ndarray | None = None) -> None:
    types = {"double": "<f8", "uchar": "u1", "int": "<i4"}
    columns = [("double", axis, values) for axis, values in zip("xyz", content.points.T)]
    columns += [("uchar", name, values * 255) for name, values in zip(("red", "green", "blue"), colors.T)]
    columns += [] if labels is None else [("int", "label", labels)]
    vertices = np.empty(len(colors), [(name, types[kind]) for kind, name, _ in columns])
    for _, name, values in columns:
        vertices[name] = values
    header = ["ply", "format binary_little_endian 1.0", f"comment {output.stamp}", f"element vertex {len(vertices)}"]
    header += [f"property {kind} {name}" for kind, name, _ in columns]
    faces = np.empty(0 if content.faces is None else len(content.faces), [("count", "u1"), ("corners", "<i4", 3)])
    if len(faces):
        faces["count"], faces["corners"] = 3, content.faces
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with output.writing() as temporary, temporary.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        file.write(vertices.data)
        file.write(faces.data)
