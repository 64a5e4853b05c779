"""Files as people save them, and clouds as scanners deliver them."""

import random
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cloud, save

from p2v import P2VError
from p2v.data import cloud as cleaning
from p2v.data.cloud import Geometry, clean, densify
from p2v.data.reading import Item, Options, read

POINTS = cloud(points=60).round(4) * 10
ROWS = [[f"{value:.3f}" for value in row] for row in POINTS]
CORNERS = np.array([[x, y, z] for x in (0, 4) for y in (0, 2) for z in (0, 1)], float)
QUADS = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
TRIANGLES = np.array([triangle for a, b, c, d in QUADS for triangle in ([a, b, c], [c, d, a])])


def read_one(path, content=None, labels=None):
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    (shape,) = read(Item(Path(path), str(path)), Options(None, 512, labels, with_labels=True))
    return shape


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
    "missing values": table(",") + "1,,3\nnan,nan,nan\n1,2,N/A\n",
}


@pytest.mark.parametrize("name", DIALECTS)
def test_text_dialects_give_the_same_points(name):
    shape = read_one("scan.txt", DIALECTS[name])
    assert not shape.problem
    points = shape.geometry.points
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
        read_one("a.csv", draw.choice(["\n", "\r\n"]).join(head + body)).geometry.points, points
    )


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", "x,y,z\n" + table(",", commas), "semicolons"),
        ("a.csv", table(",", commas), "semicolons"),
        ("a.csv", table(";") + "1,234.5;2;3\n", "thousands"),
        ("a.csv", "a,b,c,d\n" + table(",", lambda n, f: [*f, "0.5"]), "no columns named x, y and z"),
        ("a.csv", "lat,lon,alt\n" + table(","), "latitude"),
        ("a.xyz", table(" ", lambda n, f: [str(n % 20), *f]), "could be x or a row number"),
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
        ("a.step", "junk", "not a format"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_cause(name, content, reason):
    assert reason in read_one(name, content).problem


def test_text_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_POINTS", 50)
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


def test_labels_by_name_by_place_and_on_request():
    labels = np.arange(60) % 3
    named = "part;x;y;z\n" + table(";", lambda n, f: [str(n % 3), *f])
    for content, asked in (
        (named, None),
        (named.replace("part", "kind"), "kind"),
        (table(" ", lambda n, f: [*f, f"{n % 3}.000000"]), None),
        (table(" ", lambda n, f: [*f, str(n % 3), "0.5"]), "4"),
    ):
        np.testing.assert_array_equal(read_one("a.txt", content, asked).geometry.labels, labels)
    assert read_one("a.txt", table(" ", lambda n, f: [*f, "0.5"])).geometry.labels is None
    assert read_one("a.txt", table(" ", lambda n, f: [*f, "1", "2", "3"])).geometry.labels is None
    assert read_one("a.txt", "".join(f"{n}.5 1 2 {n}\n" for n in range(99))).geometry.labels is None  # intensity
    assert "no column colour" in read_one("a.txt", named, "colour").problem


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
    expected, shape = clean(Geometry(CORNERS, TRIANGLES), None, 512), read_one(name, MESHES[name])
    assert not shape.problem
    np.testing.assert_array_equal(shape.cloud.points, expected.points)


def test_a_mesh_saved_in_other_units_and_single_precision_gives_the_same_cloud():
    tilted = CORNERS + np.random.default_rng(0).normal(0, 1e-4, CORNERS.shape)
    first, second = (clean(Geometry(v, TRIANGLES), None, 4096) for v in (tilted, (tilted * 25.4).astype(np.float32)))
    np.testing.assert_allclose(first.points, second.points, atol=1e-5)


def test_meshes_are_sampled_by_area():
    box = clean(Geometry(CORNERS, TRIANGLES), None, 4096)
    points = box.points * box.radius + box.center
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
    assert np.ptp(read_one("a.glb", scene.export(file_type="glb")).geometry.points, axis=0).tolist() == [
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
    geometry = read_one(path, labels="classification" if suffix in ("las", "laz") else None).geometry
    np.testing.assert_allclose(geometry.points[:, :3], POINTS, atol=1e-3)
    np.testing.assert_array_equal(geometry.labels, labels)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(P2VError, match=r"-m pip install .*laspy.*trimesh"):
        read_one("a.las", "x")


@pytest.mark.parametrize("size", [200, 3000])
def test_cleaning_ignores_units_offset_order_repeats_and_strays(size):
    points, random = cloud(points=size).round(2), np.random.default_rng(0)
    expected = clean(Geometry(points), None, 512)
    messy = np.concatenate([points, points[:70], [[np.nan, 0, 0], [0, np.inf, 0], [90, 0, 0], [0, -400, 0]]])
    result = clean(Geometry(random.permutation(messy) * 1000 + [512695, 5648349, 241]), None, 512)
    np.testing.assert_allclose(result.points, expected.points, atol=1e-6)
    assert result.dropped - expected.dropped == {"not finite": 2, "repeated": 70, "stray": 2}


def test_a_thin_pole_is_no_stray():
    pole = np.linspace([0, 1, 0], [0, 12, 0], 30)
    assert not clean(Geometry(np.concatenate([cloud(points=3000), pole])), None, 512).dropped


@pytest.mark.parametrize(
    ("up", "turn"), [("z", [[1, 0, 0], [0, 0, 1], [0, -1, 0]]), ("x", [[0, -1, 0], [1, 0, 0], [0, 0, 1]])]
)
def test_the_up_axis_is_rotated_not_mirrored(up, turn):
    assert np.linalg.det(turn) == pytest.approx(1)
    lying = cloud() @ turn
    upright = clean(Geometry(lying), up, 512)
    np.testing.assert_allclose(upright.points, clean(Geometry(cloud()), "y", 512).points, atol=1e-6)
    np.testing.assert_allclose(upright.center, lying.mean(0))


def test_filling_in_keeps_the_points_and_stays_on_a_plane():
    flat = (cloud(points=50) * [1, 0, 1]).astype(np.float32)
    filled, parents = densify(flat, 256)
    assert len(np.unique(filled, axis=0)) == 256 and not filled[:, 1].any()
    np.testing.assert_array_equal(filled[:50], flat[parents[:50]])
