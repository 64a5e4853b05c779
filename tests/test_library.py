"""A parts library: verdicts, duplicates, keeping a collection current, and CAD formats."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pye57
import pytest
import trimesh
from helpers import ROOT, cloud, p2v, p2v_json, read_one, refusal, save, turn
from matplotlib.image import imread

import p2v as library
from p2v.geometry.bodies import Body, Probes
from p2v.geometry.boxes import within_reach
from p2v.geometry.verdicts import compare
from p2v.inference import packing, updating
from p2v.plots.shading import shaded


def ring(radius, sides, center=(0, 0)):
    angles = np.arange(sides) * 2 * np.pi / sides
    return np.stack([np.cos(angles), np.sin(angles)], 1) * radius + center


def extruded(outline, holes, height):
    import mapbox_earcut

    loops = [np.array(outline, float), *holes]
    ends = np.cumsum([len(loop) for loop in loops]).astype(np.uint32)
    faces = mapbox_earcut.triangulate_float64(np.concatenate(loops), ends).reshape(-1, 3).astype(int)
    edges = np.concatenate([np.arange(end - len(loop), end) for loop, end in zip(loops, ends)])
    following = np.concatenate([np.roll(np.arange(end - len(loop), end), -1) for loop, end in zip(loops, ends)])
    top = int(ends[-1])
    walls = [
        np.stack(corners, 1) for corners in ([edges, following, edges + top], [following, following + top, edges + top])
    ]
    vertices = np.concatenate([np.column_stack([np.concatenate(loops), np.full(top, z)]) for z in (0, height)])
    return trimesh.Trimesh(vertices, np.concatenate([faces, faces + top, *walls]), process=False)


def flange(holes=4, sides=48, hole=3.0, thickness=8.0, left_out=0):
    bolts = [ring(hole, sides // 2, center) for center in ring(38, holes)[left_out:]]
    return extruded(ring(50, sides), [ring(15, sides), *bolts], thickness)


def hook():
    """Unlike its mirror image."""
    arm = trimesh.creation.box((6, 6, 30)).apply_translation((33, 3, 15))
    return trimesh.util.concatenate(extruded([(0, 0), (40, 0), (40, 8), (8, 8), (8, 25), (0, 25)], [], 5), arm)


def placed(mesh, seed, scale=1.0):
    return trimesh.Trimesh(mesh.vertices * scale @ turn(seed) + 100 * seed, mesh.faces, process=False)


def body(mesh):
    mesh.export("part.stl")
    return read_one("part.stl", aligned=False).cloud.body()[0]


def die(pips):
    bumps = [trimesh.creation.box((0.4, 0.4, 0.4)).apply_translation(place) for place in pips]
    return trimesh.util.concatenate([trimesh.creation.box((10, 10, 10)), *bumps])


CASES = {
    "meshed anew": (flange(sides=32), flange(sides=120), "same"),
    "seven holes, one missing in both": (flange(7, left_out=1), flange(7, 60, left_out=1), "same"),
    "a cube with marks": (*[die([(5, 1, 2), (3, 5, 0)])] * 2, "same"),
    "a ball": (trimesh.creation.icosphere(3), trimesh.creation.uv_sphere(count=(24, 24)), "same"),
    "more holes": (flange(4), flange(6), "similar"),
    "one tiny hole fewer in a sheet": (flange(8, hole=0.15, thickness=0.2), flange(8, 48, 0.15, 0.2, 1), "similar"),
    "a deeper groove": (
        *(extruded([(0, 0), (100, 0), (100, 40), (50, low), (0, 40)], [], 60) for low in (28, 29)),
        "similar",
    ),
    "wider holes": (flange(hole=3), flange(hole=3.5), "similar"),
    "a sheet 3% thicker": (flange(thickness=1), flange(thickness=1.03), "similar"),
    "1% larger": (flange(sides=120), flange(sides=120).apply_scale(1.01), "scaled"),
    "mirrored": (hook(), hook().apply_scale([-1, 1, 1]), "mirrored"),
    "its own mirror image": (flange(5), flange(5, 60).apply_scale([-1, 1, 1]), "same"),
}


@pytest.mark.parametrize("case", CASES)
def test_verdicts_in_any_pose_and_either_way_round(case):
    first, second, verdict = CASES[case]
    for seed in range(1, 3):
        ours, theirs = body(placed(first, seed)), body(placed(second, seed + 10))
        assert (compare(ours, theirs).verdict, compare(theirs, ours).verdict) == (verdict, verdict)


def test_the_tolerance_can_be_set():
    assert compare(body(flange(hole=3)), body(flange(hole=3.5)), tolerance=0.01).verdict == "same"


def test_distances_to_a_mesh_are_exact():
    box, points = trimesh.creation.box(), np.random.default_rng(0).uniform(-0.7, 0.7, (2000, 3))
    outside = np.abs(points) - 0.5
    expected = np.linalg.norm(outside.clip(0), axis=1) - outside.max(1).clip(None, 0)
    steps, faces = Body(box.vertices, box.faces, 1).closest(Probes(points, 0 * points, np.zeros(2000)), 0.1)
    np.testing.assert_array_equal(faces >= 0, expected <= 0.1)
    np.testing.assert_allclose(np.linalg.norm(steps, axis=1)[faces >= 0], expected[faces >= 0], atol=1e-9)


def test_the_search_for_neighbors_misses_none_and_compares_few():
    vectors = np.random.default_rng(0).normal(size=(4000, 3))
    blocks = list(within_reach(vectors, vectors, 0.1))
    found = sum(np.isfinite(squares).sum() for _, _, squares in blocks)
    assert found == sum((np.linalg.norm(vectors - vector, axis=1) <= 0.1).sum() for vector in vectors)
    assert sum(squares.size for _, _, squares in blocks) < 4000**2 / 5


@pytest.fixture
def parts():
    meshes = {
        "flange4": flange(),
        "flange4-again": placed(flange(sides=80), 1),
        "flange4-turned": placed(flange(), 2),
        "flange6": flange(6),
        "flange8": flange(8),
        "hook": hook(),
        "hook-inches": placed(hook(), 3, 1 / 25.4),
        "hook-left": placed(hook().apply_scale([-1, 1, 1]), 4),
    }
    Path("library").mkdir()
    for name, mesh in meshes.items():
        mesh.export(f"library/{name}.stl")
    p2v("embed", "base", "library", "--out", "parts.npz")


def test_a_query_finds_its_part_first_although_the_files_have_moved(parts):
    shutil.rmtree("library")
    placed(flange(6, 100), 5).export("new.stl")
    (found,) = p2v_json("search", "parts.npz", "new.stl", "--top", 3, "--picture", "matches.png")
    assert [match["verdict"] for match in found["matches"]] == ["same", "similar", "similar"]
    assert (found["matches"][0]["file"], found["matches"][0]["scale"]) == ("library/flange6.stl", 1)
    red, green, _ = imread("matches.png")[..., :3].reshape(-1, 3).T
    assert (red > green + 0.3).sum() > 20  # where the other flanges' holes differ

    placed(hook(), 6, 1 / 25.4).export("inches.stl")
    assert "scaled ×25.4 (inches and millimetres)" in p2v("search", "parts.npz", "inches.stl").stdout
    (found,) = p2v_json("search", "parts.npz", "inches.stl", "--units", "in", "--top", 3)
    verdicts = {Path(match["file"]).stem: match["verdict"] for match in found["matches"]}
    assert verdicts == {"hook": "same", "hook-left": "mirrored", "hook-inches": "scaled"}
    least = sorted(match["similarity"] for match in found["matches"])[-1]
    (fewer,) = p2v_json("search", "parts.npz", "inches.stl", "--threshold", least)
    assert 0 < len(fewer["matches"]) < 5 and all(match["similarity"] > least - 1e-5 for match in fewer["matches"])
    strict = p2v("search", "parts.npz", "new.stl", "--threshold", 1)
    assert "nothing above the threshold" in strict.stdout and "hides library/flange6.stl" in strict.stderr


def test_a_library_is_not_read_again_nor_mixed_up_with_another(parts):
    assert "0 added, 0 changed" in p2v("embed", "base", "library", "--out", "parts.npz").stdout
    shutil.move("library", "offline")
    Path("new").mkdir()
    hook().apply_scale(2).export("new/hook.stl")
    assert "p2v data preprocess" in refusal("embed", "base", "new", "--out", "parts.npz", "--units", "in")
    assert "9 shapes: 1 added" in p2v("embed", "base", "new", "--out", "parts.npz").stdout


@pytest.mark.parametrize("aligned", [[], ["--aligned"]])
@pytest.mark.parametrize("said_by", ["embed", "preprocess"])
def test_queries_and_further_files_stand_like_the_collection(said_by, aligned):
    for number, name in enumerate(["scans/a", "scans/b", "more/c"]):
        save(f"{name}.npy", cloud(number=number)[:, [2, 0, 1]])
    shutil.copy("scans/b.npy", "query.npy")
    options = ["--up", "z", *aligned]
    if said_by == "preprocess":
        p2v("data", "preprocess", "scans", *options)
    p2v("embed", "base", "scans", "--out", "all.npz", *options * (said_by == "embed"))
    p2v("embed", "base", "more", "--out", "all.npz")
    for query, copy in (("query.npy", "scans/b.npy"), ("more/c.npy", "more/c.npy")):
        (found,) = p2v_json("search", "all.npz", query, "--top", 1)
        assert (found["matches"][0]["file"], found["matches"][0]["similarity"]) == (copy, pytest.approx(1, abs=1e-5))
    expected = library.load("base").embed("more", up="z", aligned=bool(aligned))
    np.testing.assert_allclose(np.load("all.npz")["embeddings"][2:], expected, atol=1e-4)


def test_a_collection_keeps_the_units_of_its_first_folder():
    for number, name in enumerate(["scans/a", "scans/b", "more/c"]):
        save(f"{name}.npy", cloud(number=number))
    shutil.copy("scans/b.npy", "query.npy")
    p2v("data", "preprocess", "scans", "--units", "m")
    p2v("embed", "base", "scans", "--out", "all.npz")
    assert "another --units" in refusal("embed", "base", "more", "--out", "all.npz", "--units", "mm")
    p2v("embed", "base", "more", "--out", "all.npz", "--units", "m")
    (found,) = p2v_json("search", "all.npz", "query.npy", "--top", 1)
    assert found["matches"][0]["verdict"] == "same"


def test_clouds_are_the_same_only_if_they_could_be_samples_of_one_surface():
    def sampled(mesh, seed, count=3000):
        points = trimesh.sample.sample_surface(placed(mesh, seed), count, seed=seed)[0]
        return read_one(save("cloud.npy", points), points=count).cloud.body()[0]

    ours = sampled(hook(), 1)
    assert compare(ours, sampled(hook(), 2)).verdict == compare(ours, body(hook())).verdict == "same"
    assert compare(ours, sampled(hook().apply_scale([1, 1, 1.15]), 2)).verdict == "similar"
    assert compare(sampled(hook(), 1, 150), sampled(hook(), 2, 150)).verdict == "similar"


def test_duplicates_are_groups_with_their_relatives_apart(parts):
    pairs = csv.DictReader(io.StringIO(p2v("search", "parts.npz", "--duplicates", "--csv").stdout))
    found = [(pair["verdict"], Path(pair["match"]).stem, Path(pair["file"]).stem) for pair in pairs]
    assert found == [
        ("same", "flange4-again", "flange4-turned"),
        ("same", "flange4-again", "flange4"),
        ("mirrored", "hook-left", "hook"),
        ("scaled", "hook-inches", "hook-left"),
    ]
    assert "Groups of the same part: 1" in p2v("search", "parts.npz", "--duplicates").stdout


@pytest.mark.parametrize("option", ["--threshold=95", "--threshold=nan", "--tolerance=2", "--tolerance=nan", "--top=3"])
def test_a_senseless_option_is_refused(option):
    assert option.partition("=")[0] in refusal("search", "parts.npz", "--duplicates", option)


@pytest.mark.parametrize("level", ["shape", "patch", "point"])
def test_an_updated_collection_equals_a_fresh_one_and_reads_only_what_changed(trained, level, monkeypatch):
    monkeypatch.setattr(packing, "SMALL_BYTES", 0)

    def embed(*folders, out="all.npz"):
        return p2v("embed", trained / "backbone", *folders, "--out", out, "--level", level)

    for number, name in enumerate(["old/a", "old/b", "old/c", "old/d", "week/a"]):
        save(f"{name}.npy", cloud(number=number, points=100 + number))
    embed("old")
    assert "5 shapes: 1 added, 0 changed, 0 dropped" in embed("week").stdout
    Path("old/b.npy").unlink()
    save("old/c.npy", cloud("mug"))
    save("old/bb.npy", cloud("vase"))
    result = embed("old")
    assert "5 shapes: 1 added, 1 changed, 1 dropped" in result.stdout and "Read 2 shapes" in result.stderr
    shutil.move("old", "moved")
    assert "5 shapes: 0 added, 0 changed, 0 dropped, 4 moved" in embed("moved").stdout
    embed("week", "moved", out="fresh.npz")
    updated, fresh = np.load("all.npz"), np.load("fresh.npz")
    for name in set(fresh) - {"stamp"}:
        same = np.testing.assert_allclose if fresh[name].dtype.kind == "f" else np.testing.assert_array_equal
        same(updated[name], fresh[name], **{"atol": 1e-5} if fresh[name].dtype.kind == "f" else {})


def test_an_interrupted_embedding_keeps_its_whole_files(trained, monkeypatch):
    for name in "abc":
        save(f"stacks/{name}.npy", np.stack([cloud(number=ord(name) + row) for row in range(3)]))
    monkeypatch.setattr(updating, "SAVE_SECONDS", -1)
    real = updating.Update._add

    def dying(self, spool, shape, *rest):
        if shape.name.endswith("b.npy[2]"):
            raise KeyboardInterrupt
        real(self, spool, shape, *rest)

    command = ["embed", trained / "backbone", "stacks", "--out", "all.npz"]
    with monkeypatch.context() as patch:
        patch.setattr(updating.Update, "_add", dying)
        p2v(*command, status=130)
    assert "9 shapes: 6 added" in p2v(*command).stdout
    np.testing.assert_allclose(np.load("all.npz")["embeddings"], library.load(command[1]).embed("stacks"), atol=1e-5)


def test_a_collection_of_format_version_1_is_added_to():
    shutil.copytree(ROOT / "tests/format_1", "old")
    before = dict(np.load("old/collection.npz"))
    assert all(pair["verdict"] == "similar" for pair in p2v_json("search", "old/collection.npz", "--duplicates"))
    p2v("embed", "old/finished", save("new.npy", cloud()), "--out", "old/collection.npz")
    after = np.load("old/collection.npz")
    assert after["files"].tolist() == [*before["files"], "new.npy"]
    np.testing.assert_array_equal(after["embeddings"][:-1], before["embeddings"])
    assert p2v_json("search", "old/collection.npz", "new.npy")[0]["matches"][0]["verdict"] == "same"


def step_triangle(unit):
    """A flat face with the corners (0, 0), (3, 0) and (0, 4)."""
    lines = []
    for first, (x, y) in zip((20, 30, 40), [(0, 0), (3, 0), (0, 4)]):
        following = first % 40 + 10 + 10 * (first == 40)
        lines += [
            f"#{first}=CARTESIAN_POINT('',({x}.,{y}.,0.));#{first + 1}=VERTEX_POINT('',#{first});",
            f"#{first + 2}=POLYLINE('',(#{first},#{following}));",
            f"#{first + 3}=EDGE_CURVE('',#{first + 1},#{following + 1},#{first + 2},.T.);",
            f"#{first + 4}=ORIENTED_EDGE('',*,*,#{first + 3},.T.);",
        ]
    return f"""ISO-10303-21;
HEADER;FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));ENDSEC;
DATA;
#1=APPLICATION_CONTEXT('');#2=PRODUCT_CONTEXT('',#1,'');#3=PRODUCT('a','a','',(#2));
#4=PRODUCT_DEFINITION_FORMATION('','',#3);#5=PRODUCT_DEFINITION_CONTEXT('',#1,'design');
#6=PRODUCT_DEFINITION('','',#4,#5);#7=PRODUCT_DEFINITION_SHAPE('','',#6);#8=SHAPE_DEFINITION_REPRESENTATION(#7,#58);
#9=(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({unit},.METRE.));
#10=(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT((#9))REPRESENTATION_CONTEXT('',''));
{chr(10).join(lines)}
#50=EDGE_LOOP('',(#24,#34,#44));#51=FACE_OUTER_BOUND('',#50,.T.);#52=AXIS2_PLACEMENT_3D('',#20,$,$);#53=PLANE('',#52);
#55=ADVANCED_FACE('',(#51),#53,.T.);#56=OPEN_SHELL('',(#55));#57=SHELL_BASED_SURFACE_MODEL('',(#56));
#58=MANIFOLD_SURFACE_SHAPE_REPRESENTATION('',(#57),#10);
ENDSEC;
END-ISO-10303-21;
"""


@pytest.mark.parametrize(("unit", "millimetres"), [(".MILLI.", 1), (".CENTI.", 10)])
def test_step_is_read_in_millimetres(unit, millimetres):
    shape = read_one("a.STEP", step_triangle(unit))
    np.testing.assert_allclose(shape.cloud.bounds, [[0, 0, 0], [3 * millimetres, 4 * millimetres, 0]], atol=1e-4)


def test_a_damaged_step_file_is_named_and_prints_nothing_else(capfd):
    assert "cut short" in read_one("a.stp", step_triangle(".MILLI.")[:-40]).problem
    assert "no surface" in read_one("b.stp", step_triangle(".MILLI.").replace("#55=", "#55=((")).problem
    assert capfd.readouterr().out == ""


def test_3mf_and_e57_state_their_units():
    hook().export("a.3mf")
    assert read_one("a.3mf", units="m").cloud.body()[0].size == pytest.approx(body(hook()).size)
    points = cloud()
    with pye57.E57("a.e57", "w") as file:
        for half, shift in ((points[:100], 0.0), (points[100:], 5.0)):
            columns = {f"cartesian{axis}": values - shift for axis, values in zip("XYZ", half.T)}
            file.write_scan_raw(columns, translation=np.full(3, shift), rotation=np.array([1.0, 0, 0, 0]))
    shape = read_one("a.e57")
    np.testing.assert_allclose(shape.content.points, points, atol=1e-5)
    assert shape.content.metres == 1


def test_a_shaded_square_covers_its_share_of_the_picture():
    corners = np.array([[-0.51, -0.51, 0], [0.51, -0.51, 0], [0.51, 0.51, 0], [-0.51, 0.51, 0]])
    assert (shaded(corners, np.array([[0, 1, 2], [0, 2, 3]]), 100).min(2) < 0.9).mean() == pytest.approx(
        0.25, abs=0.011
    )


def test_real_step_files_find_their_stl(shared):
    folder = shared / "data/cad_library"
    meshes = {path.stem: path for path in folder.glob("stl/**/*.stl")}
    for path in sorted(folder.glob("step/**/ISO4032*.step"))[:4]:
        ours, theirs = (read_one(file, aligned=False).cloud.body()[0] for file in (path, meshes[path.stem]))
        assert compare(ours, theirs).verdict == "same"
    assert path
