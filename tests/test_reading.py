"""Files as people save them, and clouds as scanners deliver them."""

import gzip
import io
import json
import os
import random
import struct
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh
from helpers import cloud, read_one, save

from p2v import P2VError
from p2v.data.batches import densify
from p2v.data.files import cleaning, options
from p2v.data.files.content import Content
from p2v.data.files.options import FileOptions
from p2v.data.files.ordering import sorted_order
from p2v.data.files.parts import UNLABELLED, Parts

POINTS = cloud(points=60).round(4) * 10
ROWS = [[f"{value:.3f}" for value in row] for row in POINTS]
CORNERS = np.array([[x, y, z] for x in (0, 4) for y in (0, 2) for z in (0, 1)], float)
QUADS = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
TRIANGLES = np.array([triangle for a, b, c, d in QUADS for triangle in ([a, b, c], [c, d, a])])


def clean(content, up, points, labels=None):
    return cleaning.clean(content, Parts(labels), FileOptions(up, aligned=True, points=points))


def labels_of(shape):
    """The part labels of a cloud, in the order of its file."""
    if shape.cloud.parts is None:
        return None
    return shape.cloud.parts[np.linalg.norm(shape.original_points()[0][:, None] - shape.cloud.points, axis=2).argmin(1)]


def table(delimiter=" ", row=lambda number, fields: fields, end="\n"):
    return "".join(delimiter.join(row(number, fields)) + end for number, fields in enumerate(ROWS))


def commas(number, fields):
    return [field.replace(".", ",") for field in fields]


DIALECTS = {
    "spaces": table(),
    "padded": table("   ", lambda n, f: ["", *f, ""]),
    "commas": table(", "),
    "tabs and CRLF": table("\t", end="\r\n"),
    "old Mac": table(end="\r"),
    "semicolons and decimal commas": "x;y;z\n" + table(";", commas),
    "spaces and decimal commas": table(" ", commas),
    "quoted decimal commas": table(",", lambda n, f: [f'"{field}"' for field in commas(n, f)]),
    "trailing delimiter": "x,y,z,\n" + table(",", end=",\n"),
    "BOM": "\ufeff" + table(","),
    "blank rows": "\n\n" + table(",", end="\n,,\n\n"),
    "title": "Scan 3 of 12, taken 2024 01 05\nsep=,\n\n" + table(","),
    "CloudCompare": "//X Y Z R G B\n60\n" + table(" ", lambda n, f: [*f, "1", "2", "3"]),
    "count lines": "60\n" + table() + "60\n",
    "comments and a footer": "# made by hand\n" + table(end=" # ok\n") + "END\n",
    "named": "id,z,note,Y [m],X (m)\n" + table(",", lambda n, f: [str(n * 7), f[2], "a b", f[1], f[0]]),
    "pandas": ",0,1,2\n" + table(",", lambda n, f: [str(n), *f]),
    "pandas without index": "0,1,2\n" + table(","),
    "row numbers": table(" ", lambda n, f: [str(n + 1), *f]),
    "row names": table(" ", lambda n, f: [f"P{n}", *f]),
    "an organised scan": "nan nan nan\n" * 300 + table(),
    "COLMAP": "#   POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n"
    + table(" ", lambda n, f: [str(n * 37 % 101), *f, "9", "8", "7", "0.5", *["1", "2"] * (1 + n % 5)]),
    "missing values": table(",") + "1,,3\nnan,nan,nan\n1,2,N/A\n",
}


@pytest.mark.parametrize("name", DIALECTS)
def test_text_dialects_give_the_same_points(name):
    shape = read_one("scan.txt", DIALECTS[name])
    assert not shape.problem
    points = shape.content.points
    np.testing.assert_array_equal(points[np.isfinite(points).all(1)], np.array(ROWS, float))


@pytest.mark.parametrize("seed", range(20))
def test_dialects_combine(seed):
    draw = random.Random(seed)
    delimiter, points = (
        draw.choice([" ", "\t", ";", ","]),
        np.random.default_rng(seed).normal(size=(300, 3)) * 10.0**seed,
    )
    style = draw.choice(["{!r}", "{:.17e}", "{:+.17E}"])
    body = [delimiter.join(map(style.format, row)) for row in points.tolist()]
    body = [line.replace(".", ",") for line in body] if delimiter != "," and draw.random() < 0.5 else body
    body.insert(draw.randrange(300), "")
    head = draw.sample(["A title", "300", "", "# remark", delimiter.join("XYZ")], draw.randrange(4))
    np.testing.assert_array_equal(
        read_one("a.csv", draw.choice(["\n", "\r\n"]).join(head + body)).content.points, points
    )


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", "x,y,z\n" + table(",", commas), "semicolons"),
        ("a.csv", table(",", commas), "semicolons"),
        ("a.csv", table(";") + "1,234.5;2;3\n", "thousands"),
        ("a.csv", "a,b,c,d\n" + table(",", lambda n, f: [*f, "0.5"]), "no columns named x, y and z"),
        ("a.csv", "x,y,z\n" + '700,"1,654",66\n"2,718",286,1\n' * 20, "thousands"),
        ("a.xyz", table(" ", lambda n, f: [f"{8.5 + n * 1e-6}", f"{47 + n % 7 * 1e-5}", f[2]]), "lon,lat,z"),
        ("a.xyz", table(" ", lambda n, f: [str(n * 37 % 101), *f]), "--columns id,x,y,z"),
        ("a.xyz", table(" ", lambda n, f: [f"{8.5 + n * 5e-5}", f"{47 + n % 7 * 3e-4}", f"{n % 4 / 2}"]), "lon,lat,z"),
        ("a.csv", "id,class,weight\n" + table(","), "--columns"),
        ("a.csv", table(",", lambda n, f: [str(n), *f[:2]]), "numbered list"),
        ("a.xyz", table(" ", lambda n, f: [str(n % 2), *f]), "--columns id,x,y,z"),
        ("a.xyz", table(" ", lambda n, f: [f"{1.6e9 + n / 100:.2f}", *f]), "--columns id,x,y,z"),
        ("a.xyz", "time u v w\n" + table(" ", lambda n, f: ["0.5", *f]), "no columns named x, y and z"),
        ("a.bin", b"\0" * 1600, "--columns x,y,z,intensity"),
        ("a.xyz.gz", gzip.compress(table().encode())[:-30], "cut short"),
        ("a.xyz", table(" ", lambda n, f: [str(n % 20), *f]), "could be x, or a number"),
        ("a.xyz", table() + "1.5 2.5\n", "line 61"),
        ("a.csv", "x,y,z\nabout 1.5,2.5,3.5\n" + table(","), "line 2"),
        ("a.xyz", table().encode("utf-16"), "UTF-8"),
        ("a.xyz", "1 " * 40_000, "one point per line"),
        ("a.xyz", "", "is empty"),
        ("a.xyz", "<!DOCTYPE html><html>Sign in</html>", "no rows"),
        ("a.xyz", "1 2 3\n" * 100, "all identical"),
        ("a.xyz", "nan nan nan\n" * 100, "no finite points"),
        ("a.xyz", "1 2 3\n4 5 7\n", "only 2 usable points"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 1 1\n2 2 2\n3 0 1 2\n", "no area"),
        ("a.off", "OFF\n3 2 0\n0 0 0\n1 0 1\n2 2 2\n3 0 1 2\n", "cut short"),
        ("a.off", "OFF\n999999999999 1 0\n", "limit"),
        ("a.ply", "ply\nformat binary_little_endian 1.0\nelement vertex 9999999999\nend_header\n", "limit"),
        (
            "a.ply",
            "ply\nformat ascii 1.0\nelement vertex 99\n"
            + "".join(f"property float {a}\n" for a in "xyz")
            + "end_header\n"
            + table(),
            "cut short",
        ),
        ("a.stl", b"\0" * 80 + struct.pack("<I", 9) + b"\0" * 60, "cut short"),
        ("a.npy", b"\x80\x04not an array", "pickled"),
        ("a.las", "junk", "damaged"),
        ("a.step", "junk", "not STEP text"),
        ("a.sldprt", "junk", "not a format"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_cause(name, content, reason):
    assert reason in read_one(name, content).problem


def test_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(options, "MAX_POINTS", 50)
    assert "the limit is 50" in read_one("a.xyz", table()).problem


@pytest.mark.parametrize("seed", range(4))
def test_mangled_text_gives_a_cloud_or_a_reason_of_ours(seed):
    draw = random.Random(seed)
    for text in DIALECTS.values():
        characters = list(text)
        for _ in range(draw.choice([1, 10, 300])):
            characters[draw.randrange(len(characters))] = draw.choice(
                ['"', ",", ";", "\n", "", "e", "-", "²", "#", "9" * 400, " "]
            )
        shape = read_one("a.txt", "".join(characters))
        assert "damaged" not in shape.problem
        assert shape.problem or np.isfinite(shape.cloud.points).all()


def test_labels_by_name_and_on_request():
    named = "part;x;y;z\n" + table(";", lambda n, f: [str(n % 3), *f])
    for content, asked in (
        (named, {}),
        (named.replace("part", "Scalar_Classification"), {}),
        (named.replace("part", "semantic_id"), {}),
        (named.replace("part", "kind"), {"labels": "kind"}),
        (named.replace("part", "kind"), {"labels": "1"}),
        (table(" ", lambda n, f: [*f, str(n % 3), "0.5"]), {"labels": "4"}),
        (table(" ", lambda n, f: [str(n % 3), *f[::-1]]), {"columns": "label,z,y,x"}),
    ):
        np.testing.assert_array_equal(labels_of(read_one("a.txt", content, **asked)), np.arange(60) % 3)
    twice = read_one("a.csv", "x,y,z,class,segment\n" + table(",", lambda n, f: [*f, str(n % 2), str(n % 3)])).cloud
    assert twice.parts is None and twice.label_choices == ["class", "segment"]
    gaps = labels_of(read_one("a.csv", "x,y,z,label\n" + table(",", lambda n, f: [*f, "nan" if n < 5 else "1"])))
    assert gaps.tolist() == [UNLABELLED] * 5 + [1] * 55


@pytest.mark.parametrize("name", ["a.xyz", "a.npy"])
def test_an_unnamed_column_is_labels_only_for_a_segmenter_and_only_in_patches(name):
    points, random = cloud(points=500), np.random.default_rng(0)
    parts, intensity = points[:, 1] > 0.5, random.integers(16, size=500)
    assert read_one(save(name, np.column_stack([points, parts]))).cloud.parts is None
    np.testing.assert_array_equal(labels_of(read_one(name, guess_labels=True)), parts)
    shaded = (30 + 12 * points[:, 1] + random.normal(size=500)).astype(int)
    for columns in ([intensity], [shaded], [parts * 255] * 3):
        assert read_one(save(name, np.column_stack([points, *columns])), guess_labels=True).cloud.parts is None


@pytest.mark.parametrize("side", ["a.seg", "a.labels", "a_labels.txt", "a.label.npy", "a.txt", "../labels/a.txt"])
def test_labels_in_a_file_beside_the_points(side):
    save("points/a.pts", POINTS)
    write = save if side.endswith(".npy") else lambda path, labels: np.savetxt(save(path, labels), labels, "%d")
    write(Path("points", side), np.arange(60) % 3)
    np.testing.assert_array_equal(labels_of(read_one("points/a.pts")), np.arange(60) % 3)
    write(Path("points", side), np.arange(59))
    assert "has 59 rows" in read_one("points/a.pts").problem


def ply(kind, faces):
    order = {"binary_big_endian": ">", "binary_little_endian": "<"}.get(kind)
    header = f"ply\nformat {kind} 1.0\nelement vertex 8\n" + "".join(f"property double {axis}\n" for axis in "xyz")
    header += f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    if not order:
        return header + off_body(faces)
    body = b"".join(struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces)
    return header.encode() + CORNERS.astype(f"{order}f8").tobytes() + body


def off_body(faces, colour=""):
    lines = [" ".join(map(str, corner)) + colour for corner in CORNERS] + [
        " ".join(map(str, [len(f), *f])) for f in faces
    ]
    return "\n".join(lines) + "\n"


MIXED = [*QUADS[:3], *TRIANGLES[6:].tolist()]
MESHES = {
    "glued.off": "OFF8 6 0\n" + off_body(QUADS),
    "coloured.off": "# a box\nCOFF\n# counts\n8 9 0\n" + off_body(MIXED, " 255 0 0 255"),
    "ascii.ply": ply("ascii", MIXED),
    "big.ply": ply("binary_big_endian", QUADS),
    "mixed.ply": ply("binary_little_endian", MIXED),
    "material.OBJ": "mtllib gone.mtl\n# café\nusemtl gone\n".encode("latin-1")
    + "".join(
        [
            *(f"v {x} {y} {z}\n" for x, y, z in CORNERS),
            *("f " + " ".join(str(n + 1) for n in q) + "\n" for q in QUADS),
        ]
    ).encode(),
    "solid.STL": b"solid box".ljust(80)
    + struct.pack("<I", 12)
    + b"".join(struct.pack("<12fH", 0, 0, 0, *CORNERS[face].ravel(), 0) for face in TRIANGLES[::-1]),
}


@pytest.mark.parametrize("name", MESHES)
def test_one_mesh_in_any_format_gives_one_cloud(name):
    expected, shape = clean(Content(CORNERS, faces=TRIANGLES), None, 512), read_one(name, MESHES[name])
    assert not shape.problem
    np.testing.assert_array_equal(shape.cloud.points, expected.points)


def test_a_mesh_saved_in_other_units_and_single_precision_gives_the_same_cloud():
    tilted = CORNERS + np.random.default_rng(0).normal(0, 1e-4, CORNERS.shape)
    first, second = (
        clean(Content(v, faces=TRIANGLES), None, 4096) for v in (tilted, (tilted * 25.4).astype(np.float32))
    )
    np.testing.assert_allclose(first.points, second.points, atol=1e-5)


def test_meshes_are_sampled_by_area():
    box = clean(Content(CORNERS, faces=TRIANGLES), None, 4096)
    points = box.frame.to_file(box.points)
    on_faces = [
        np.isclose(np.abs(points[:, axis] - size / 2), size / 2, atol=1e-4).mean()
        for axis, size in enumerate((4, 2, 1))
    ]
    np.testing.assert_allclose(on_faces, np.array([2, 4, 8]) / 14, atol=0.01)


def test_glb_nodes_are_placed():
    import trimesh

    scene = trimesh.Scene()
    for shift in (0, 10):
        scene.add_geometry(
            trimesh.Trimesh(CORNERS, TRIANGLES),
            transform=trimesh.transformations.translation_matrix([0, shift, 0]),
        )
    assert np.ptp(read_one("a.glb", scene.export(file_type="glb")).content.points, axis=0).tolist() == [
        4,
        12,
        1,
    ]


@pytest.mark.parametrize("suffix", ["las", "laz", "pcd", "npz", "h5", "npy"])
def test_scan_and_array_formats(suffix):
    path, labels = Path(f"scan.{suffix}"), np.arange(60) % 4
    if suffix in ("las", "laz"):
        import laspy

        header = laspy.LasHeader(point_format=3)
        header.scales = np.full(3, 1e-4)
        scan = laspy.LasData(header)
        scan.xyz, scan.classification = POINTS, labels
        scan.write(path)
    elif suffix == "pcd":
        header = "VERSION .5\nFIELDS x y z label\nSIZE 8 8 8 4\nTYPE F F F U\nCOUNT 1 1 1 1\n"
        header += "WIDTH 60\nHEIGHT 1\nPOINTS 60\nDATA ascii\n"
        path.write_text(header + table(" ", lambda n, f: [*f, str(n % 4), ""]))
    elif suffix == "npz":
        np.savez(path, xyz=POINTS, normals=-POINTS, label=labels, note=np.array({}, object))
    elif suffix == "h5":
        with h5py.File(path, "w") as file:
            file["points"], file["label"] = POINTS, labels
    else:
        save(path, np.column_stack([POINTS, labels]))
    how = {"las": {"labels": "classification"}, "laz": {"labels": "Classification"}, "npy": {"labels": "4"}}
    shape = read_one(path, **how.get(suffix, {}))
    np.testing.assert_allclose(shape.content.points, POINTS, atol=1e-3)
    np.testing.assert_array_equal(labels_of(shape), labels)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(P2VError, match=r"-m pip install .*laspy.*plyfile.*trimesh"):
        read_one("a.las", "x")


@pytest.mark.parametrize("size", [200, 3000])
def test_cleaning_ignores_units_offset_order_repeats_and_strays(size):
    points, random = cloud(points=size).round(2), np.random.default_rng(0)
    expected = clean(Content(points), None, 512)
    messy = np.concatenate([points, points[:70], [[np.nan, 0, 0], [0, np.inf, 0], [90, 0, 0], [0, -400, 0]]])
    result = clean(Content(random.permutation(messy) * 1000 + [512695, 5648349, 241]), None, 512)
    np.testing.assert_allclose(result.points, expected.points, atol=1e-6)
    assert Counter(result.dropped) - Counter(expected.dropped) == {"not finite": 2, "repeated": 70, "stray": 2}


def test_a_thin_pole_is_no_stray():
    pole = np.linspace([0, 1, 0], [0, 12, 0], 30)
    assert not clean(Content(np.concatenate([cloud(points=3000), pole])), None, 512).dropped


@pytest.mark.parametrize(
    ("up", "turn"), [("z", [[1, 0, 0], [0, 0, 1], [0, -1, 0]]), ("x", [[0, -1, 0], [1, 0, 0], [0, 0, 1]])]
)
def test_the_up_axis_is_rotated_not_mirrored(up, turn):
    assert np.linalg.det(turn) == pytest.approx(1)
    lying = cloud() @ turn
    upright = clean(Content(lying), up, 512)
    np.testing.assert_allclose(upright.points, clean(Content(cloud()), "y", 512).points, atol=1e-6)
    np.testing.assert_allclose(upright.frame.to_file(np.zeros(3)), lying.mean(0))


def test_filling_in_keeps_the_points_and_stays_on_a_plane():
    flat = (cloud(points=50) * [1, 0, 1]).astype(np.float32)
    filled, parents = densify(flat, 256)
    assert len(np.unique(filled, axis=0)) == 256 and not filled[:, 1].any()
    np.testing.assert_array_equal(filled[:50], flat[parents[:50]])


def test_a_detached_cluster_and_a_labelled_point_are_no_strays():
    body, random = cloud(points=2000), np.random.default_rng(0)
    points = np.concatenate([body, random.normal([12, 0, 0], 0.05, (15, 3)), [[0, 60, 0], [0, 0, -70]]])
    assert clean(Content(points), None, 4096).dropped == {"stray": 2}
    labels = np.array([0] * 2000 + [1] * 15 + [2, UNLABELLED], np.int32)
    assert Counter(clean(Content(points), None, 4096, labels).parts.tolist()) == {0: 2000, 1: 15, 2: 1}


def test_missing_depth_is_dropped_and_a_true_point_at_the_origin_stays():
    scan = POINTS + np.array([0, 0, 30])
    filled = clean(Content(np.concatenate([scan, np.zeros((40, 3))])), None, 512)
    assert filled.dropped == {"without depth (0 0 0)": 40}
    np.testing.assert_array_equal(filled.points, clean(Content(scan), None, 512).points)
    lattice = np.indices((4, 4, 4)).reshape(3, -1).T
    assert clean(Content(np.tile(lattice, (3, 1))), None, 512).dropped == {"repeated": 128}


L_SHAPE = np.array(
    [[4, 0, 0], [4, 1, 0], [1, 1, 0], [1, 3, 0], [0, 3, 0], [0, 0, 0], [2, 0, 1], [3, 0, 1], [3, 0, 2]], float
)
VERTEX_LINES = [" ".join(map(str, corner)) for corner in L_SHAPE]
POLYGONS = [[0, 1, 2, 3, 4, 5], [6, 7, 8]]


def polygon_ply(kind, faces_first=False, labels=False):
    vertex = "element vertex 9\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    face = "element face 2\nproperty list uchar int vertex_index\n" + "property uchar label\n" * labels
    rows = [[len(polygon), *polygon, *[7 + number] * labels] for number, polygon in enumerate(POLYGONS)]
    bodies = [L_SHAPE.astype("<f4").tobytes(), b"".join(struct.pack(f"<B{r[0]}i{'B' * labels}", *r) for r in rows)]
    if kind == "ascii":
        bodies = [
            "".join(f"{line}\r\n" for line in lines).encode()
            for lines in (VERTEX_LINES, [" ".join(map(str, r)) for r in rows])
        ]
    order = slice(None, None, -1 if faces_first else 1)
    header = f"ply\nformat {kind} 1.0\ncomment H\xf6he\n{''.join([vertex, face][order])}element edge 0\nend_header\n"
    return header.encode("latin-1") + b"".join(bodies[order])


CONCAVE = {
    "a.off": "\n".join(["OFF", "9 2 0", *VERTEX_LINES, "6 0 1 2 3 4 5 255 0 0", "3 6 7 8"]),
    "a.obj": "".join(f"v {line}\n" for line in VERTEX_LINES) + "f 1/1 2/1 3/1 4/1 \\\n5/1 6/1\nf 7//1 8//1 9//1",
    "relative.obj": "\n".join(
        [
            *(f"v {line}" for line in VERTEX_LINES[:6]),
            "f -6 -5 -4 -3 -2 -1",
            *(f"v {line}" for line in VERTEX_LINES[6:]),
            "f -3 -2 -1",
        ]
    ),
    "ascii.ply": polygon_ply("ascii"),
    "binary.ply": polygon_ply("binary_little_endian"),
    "faces-first.ply": polygon_ply("binary_little_endian", faces_first=True),
    "a.ply.gz": gzip.compress(polygon_ply("binary_little_endian")),
}


@pytest.mark.parametrize("name", CONCAVE)
def test_concave_polygons_cover_their_true_surface(name):
    sampled = read_one(name, CONCAVE[name], points=4096).cloud
    x, y, z = sampled.frame.to_file(sampled.points).T
    assert not ((x > 1.001) & (y > 1.001)).any()
    assert (z > 0.5).mean() == pytest.approx(0.5 / 6.5, abs=0.002)


@pytest.mark.parametrize("kind", ["ascii", "binary_little_endian"])
def test_labels_on_faces(kind):
    sampled = read_one("a.ply", polygon_ply(kind, labels=True)).cloud
    np.testing.assert_array_equal(sampled.parts, 7 + (sampled.frame.to_file(sampled.points)[:, 2] > 0.5))


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def cloud_ply(more_properties, rows):
    header = f"ply\nformat ascii 1.0\nelement vertex {len(rows)}\n" + "".join(f"property double {a}\n" for a in "xyz")
    return header + more_properties + "end_header\n" + "".join(" ".join(map(str, row)) + "\n" for row in rows)


PADDED_PCD = "FIELDS x y z _ _\nSIZE 8 8 8 1 1\nTYPE F F F U U\nCOUNT 1 1 1 0 8\nWIDTH 60\nHEIGHT 1\nDATA binary\n"
FORMS = {
    "channels-first.npy": npy(np.vstack([POINTS.T, -POINTS.T])),
    "batch-of-one.npy": npy(POINTS.T[None]),
    "structured.npz": npz(scan=np.rec.fromarrays(POINTS.T, names="X,Y,Z")),
    "columns.npz": npz(**dict(zip("zxy", POINTS.T[[2, 0, 1]]))),
    "padded.pcd": PADDED_PCD.encode() + np.column_stack([POINTS, np.zeros(60)]).tobytes(),
    "lists.ply": cloud_ply(
        "property list uchar int view\n", [[*p, n % 3, *[5] * (n % 3)] for n, p in enumerate(POINTS)]
    ),
    "accents.ply": cloud_ply("property float scalar_Höhe\n", [[*p, 0.5] for p in POINTS]),
    "splat.ply": cloud_ply(
        "property float opacity\nproperty float scale_0\n",
        [[*p, 3, 0] for p in POINTS] + [[*p, -7, 0] for p in -POINTS],
    ),
    "a.xyz.gz": gzip.compress("\n".join(" ".join(map(str, point)) for point in POINTS).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_that_real_tools_write(name):
    np.testing.assert_array_equal(read_one(name, FORMS[name]).cloud.points, clean(Content(POINTS), None, 512).points)


def test_raw_floats_with_their_columns_and_labels():
    Path("a.label").write_bytes((np.arange(60) % 3 + (9 << 16)).astype("<u4").tobytes())
    shape = read_one("a.bin", np.column_stack([POINTS, np.ones(60)]).astype("<f4").tobytes(), columns="x,y,z,i")
    np.testing.assert_allclose(shape.content.points, POINTS, rtol=1e-6)
    np.testing.assert_array_equal(labels_of(shape), np.arange(60) % 3)


def test_an_organised_scan_is_one_cloud_and_never_a_stack():
    rows, columns = np.indices((48, 64))
    image = np.stack([columns, rows, 90 + 5 * np.sin(rows / 9) * np.cos(columns / 7)], 2)
    image[5:9, 20:30] = np.nan
    assert len(read_one(save("a.npy", image), points=8192).cloud.points) == 48 * 64 - 40
    scrambled = np.random.default_rng(0).permutation(np.where(rows[..., None] < 20, np.nan, image).reshape(-1, 3))
    assert "organised scan or a stack" in read_one(save("a.npy", scrambled.reshape(48, 64, 3))).problem


def write_las(path, points, system=None, scales=(1e-4, 1e-4, 1e-4), **columns):
    import laspy
    import pyproj

    header = laspy.LasHeader(point_format=6 if system != "keys" else 3)
    header.scales, header.offsets = np.array(scales), points[0]
    if system:
        header.add_crs(pyproj.CRS("EPSG:4326" if system == "keys" else system))
    scan = laspy.LasData(header)
    scan.xyz = points
    for name, values in columns.items():
        scan[name] = values
    scan.write(path)
    return path


def test_withheld_and_noise_returns_are_dropped():
    flags = {"withheld": np.arange(69) >= 65, "classification": np.array([1] * 60 + [7] * 2 + [18] * 3 + [1] * 4)}
    scan = read_one(write_las("a.las", np.concatenate([POINTS, POINTS[:9] + 1]), **flags)).cloud
    assert scan.dropped == {"withheld": 4, "noise": 5} and len(scan.points) == 60 and scan.parts is None


@pytest.mark.parametrize("form", ["EPSG:4326", "keys", "header", "columns", "feet"])
def test_degrees_and_mixed_units_become_one_unit(form):
    metres = POINTS - np.median(POINTS, 0)
    degrees = metres / [111_319.49 * np.cos(np.radians(47)), 111_319.49, 1] + [8.5, 47, 400]
    if form == "feet":  # across, with heights in metres
        shape = read_one(write_las("a.las", metres / [0.3048006, 0.3048006, 1], "EPSG:2263+5703"))
    elif form == "header":
        shape = read_one("a.csv", "lat,lon,alt\n" + "\n".join(f"{y},{x},{z}" for x, y, z in degrees))
    elif form == "columns":
        shape = read_one(save("a.npy", degrees), columns="lon,lat,z")
    else:
        shape = read_one(write_las("a.las", degrees, form, (1e-10, 1e-10, 1e-4)))
    np.testing.assert_allclose(
        shape.original_points()[0], clean(Content(POINTS), None, 512).frame.to_cloud(POINTS), atol=1e-3
    )


def test_a_glb_extension_that_changes_the_geometry_is_named():
    description = json.dumps({"extensionsUsed": ["KHR_materials_unlit", "EXT_mesh_gpu_instancing"]}).encode()
    content = b"glTF" + struct.pack("<III", 2, 20 + len(description), len(description)) + b"JSON" + description
    assert "GPU instancing" in read_one("a.glb", content).problem


def test_a_pipe_is_refused_without_waiting():
    os.mkfifo("a.xyz")
    assert "pipe" in read_one("a.xyz").problem


@pytest.mark.parametrize("levels", [1, 3, 12, 10**6])
def test_points_are_ordered_as_lexsort_does(levels):
    points = np.random.default_rng(0).integers(levels, size=(2000, 3)) / 7
    order, is_new = sorted_order(points.T)
    np.testing.assert_equal(points[order], points[np.lexsort(points.T[::-1])])
    np.testing.assert_equal(points[order[is_new]], np.unique(points, axis=0))


def test_binary_stl_may_be_padded_but_not_hold_more_faces_than_it_states():
    box = trimesh.creation.box((1, 2, 3)).export(file_type="stl")
    Path("whole.stl").write_bytes(box)
    Path("padded.stl").write_bytes(b"solid " + box[6:] + b"\r\n")
    Path("miscounted.stl").write_bytes(box[:80] + (5).to_bytes(4, "little") + box[84:])
    np.testing.assert_equal(read_one("whole.stl").cloud.bounds, [[-0.5, -1, -1.5], [0.5, 1, 1.5]])
    np.testing.assert_equal(read_one("padded.stl").cloud.points, read_one("whole.stl").cloud.points)
    assert "longer than the 5 faces" in read_one("miscounted.stl").problem
