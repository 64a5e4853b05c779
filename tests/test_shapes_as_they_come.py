"""Orientation, real size, and inputs beyond the coordinates."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import trimesh
from helpers import (
    TOY,
    TOY_SCHEMA,
    cloud,
    p2v,
    p2v_json,
    read_one,
    refusal,
    save,
    scores_on,
    toy_batch,
    toy_settings,
    turn,
)

import p2v as library
from p2v import fast, tasks
from p2v.data.schema import Schema
from p2v.data.views import view
from p2v.geometry.alignment import arranged, own_axes
from p2v.hardware import Hardware
from p2v.training.step import Step

SHORT = [*TOY, "--epochs", 2]
HEADING = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])  # about z


def jittered(name="chair", number=0, points=200):
    """Without repeated points, whose ties rounding would settle."""
    return cloud(name, number, points) + np.random.default_rng(number).normal(0, 0.003, (points, 3))


@pytest.mark.parametrize("seed", range(4))
def test_axes_follow_flat_faces_where_principal_axes_say_nothing(seed):
    cube = trimesh.sample.sample_surface(trimesh.creation.box(), 1024, seed=seed)[0]
    axes = own_axes(torch.from_numpy((cube - cube.mean(0)) @ turn(seed))[None], upright=False)[0]
    assert np.abs(axes.numpy() @ turn(seed).T).max(1).min() > np.cos(np.radians(8))
    assert axes.det() == pytest.approx(1)


@pytest.mark.parametrize("upright", [True, False])
def test_a_pose_never_mirrors(upright):
    turns = arranged(torch.randn(200, 30, 3) ** 3, upright, doubt=0.1)
    assert (turns.det() == 1).all() and (turns[:, 1, 1] == 1).all() == upright


@pytest.mark.parametrize("sampling", ["random", "farthest"])
@pytest.mark.parametrize(("options", "free", "told"), [([], turn(0), None), (["--up", "z"], HEADING, turn(0))])
def test_results_depend_only_on_what_was_stated(shapes, trained, options, free, told, sampling):
    """From a backbone that knew only aligned shapes."""
    command = ["finetune", "small-classification", "--data", shapes, "--checkpoint", trained / "backbone", *SHORT]
    (run,) = p2v_json(*command, *options, "--set", f"data.sampling={sampling}")["runs"]
    model = library.load(run)
    for size in (40, 64, 9000):
        points = jittered("mug", 1, size)
        first, turned, mirrored = model.embed([points, points @ free, points * [-1, 1, 1]])
        np.testing.assert_allclose(turned, first, atol=1e-4)
        assert not np.allclose(mirrored, first, atol=1e-2)
    assert told is None or not np.allclose(model.embed(points @ told)[0], first, atol=1e-2)
    for path in shapes.glob("test/*/*"):
        save(Path("turned", *path.parts[-2:]), np.load(path)[:, :3] @ free)
    assert scores_on(run, "turned") == scores_on(run, shapes)


def test_a_turned_mesh_gives_the_same_result(shapes):
    (run,) = p2v_json("pretrain", "small", "--data", shapes, *SHORT)["runs"]
    mesh = trimesh.creation.icosphere(2)
    vertices = mesh.vertices * np.random.default_rng(0).uniform(0.8, 1.2, (len(mesh.vertices), 1)) * [1, 2, 3]
    np.savez("a.npz", points=vertices, faces=mesh.faces)
    np.savez("b.npz", points=vertices @ turn(0), faces=mesh.faces[::-1])
    np.testing.assert_allclose(*library.load(run).embed(["a.npz", "b.npz"]), atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_turned_washer_gives_the_same_points(seed):
    angles = np.arange(40) * np.pi / 20
    rim = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    quads = [(i, (i + 1) % 40, 40 + (i + 1) % 40, 40 + i) for i in range(40)]
    quads = [np.roll(quad, first) for quad, first in zip(quads, np.random.default_rng(0).integers(2, size=40))]
    faces = np.array(quads)[:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3)
    trimesh.Trimesh(np.concatenate([rim, rim / 2]), faces).export("a.stl")
    trimesh.Trimesh(np.concatenate([rim, rim / 2]) @ turn(seed), faces[::-1]).export("b.stl")
    points, turned = (read_one(name, aligned=False).cloud.points for name in ("a.stl", "b.stl"))
    np.testing.assert_allclose(points @ turn(seed), turned, atol=1e-5)


def test_parts_and_patches_stay_in_the_files_own_coordinates(shapes):
    (run,) = p2v_json("finetune", "small-segmentation", "--scratch", "--data", shapes, *SHORT)["runs"]
    points = jittered()
    first, turned = library.load(run).predict([points, points @ turn(1)])
    np.testing.assert_allclose(first.probabilities, turned.probabilities, atol=1e-4)
    p2v("embed", run, save("a.npy", points @ turn(1)), "--level", "patch", "--out", "a.npz")
    assert np.linalg.norm(np.load("a.npz")["centers"][0][:, None] - points @ turn(1), axis=2).min(1).max() < 1e-4


@pytest.fixture
def two_sizes():
    """The very same shapes in both classes, in millimetres."""
    for number, size in enumerate(np.random.default_rng(0).uniform(0.95, 1.05, 30)):
        for name, scale in (("small", 100), ("large", 125)):
            points = jittered("vase", number % 3)
            save(
                f"mine/{name}/{number}.npy",
                points * size * scale / np.linalg.norm(points - points.mean(0), axis=1).max(),
            )
    return ["finetune", "small-classification", "--scratch", "--data", "mine", *TOY, "--set", "train.steps=60"]


def test_classes_that_differ_only_in_size(two_sizes):
    said = p2v("data", "preprocess", "mine").stderr
    assert "60 shapes also occur under another class" in said and "--units" in said and "60 shapes (no test" in said
    scores = p2v_json(*two_sizes, "--units", "mm")
    assert scores["accuracy"] == 1 and scores["count"] >= 10
    model, large = library.load(scores["runs"][0]), np.load("mine/large/0.npy")
    (in_mm,), (in_inches,) = model.predict(large), model.predict(large / 25.4, units="in")
    assert in_mm.label == "large" and in_inches.probability == pytest.approx(in_mm.probability, abs=1e-4)
    trimesh.PointCloud(large / 1000).export("metres.glb")  # which states its own units
    assert model.predict("metres.glb")[0].probability == pytest.approx(in_mm.probability, abs=1e-3)
    said = p2v("predict", model.name, save("huge.npy", large * 50)).stderr
    assert "Units: mm, like the model's" in said and "far outside the sizes" in said
    assert "far outside" not in p2v("eval", model.name, "--data", "mine").stderr


POINTS = jittered(points=60)
COLOURS = np.random.default_rng(0).integers(256, size=(60, 3))
PACKED = (COLOURS @ [1 << 16, 1 << 8, 1]).astype("<u4")


def rows(*columns):
    return "\n".join(" ".join(map(str, row)) for row in zip(*POINTS.T, *columns)) + "\n"


def ply(kind, names):
    properties = [*(f"property double {axis}" for axis in "xyz"), *(f"property {kind} {name}" for name in names)]
    return "\n".join(["ply", "format ascii 1.0", "element vertex 60", *properties, "end_header", ""])


def pcd(kind, data):
    return f"FIELDS x y z rgb\nSIZE 8 8 8 4\nTYPE F F F {kind}\nWIDTH 60\nHEIGHT 1\nDATA {data}\n"


COLOURED = {
    "8.ply": ply("uchar", ["red", "green", "blue"]) + rows(*COLOURS.T),
    "16.ply": ply("ushort", ["red", "green", "blue"]) + rows(*COLOURS.T * 257),
    "splat.ply": ply("float", ["f_dc_0", "f_dc_1", "f_dc_2"]) + rows(*(COLOURS.T / 255 - 0.5) / 0.28209479),
    "unit.xyz": "//X Y Z R G B\n" + rows(*COLOURS.T / 255),
    "integer.pcd": pcd("U", "ascii") + rows(PACKED),
    "float.pcd": pcd("F", "binary").encode() + np.rec.fromarrays([*POINTS.T, PACKED]).tobytes(),
    "points.obj": "".join(f"v {line}\n" for line in rows(*COLOURS.T / 255).splitlines()),
}


@pytest.mark.parametrize("name", [*COLOURED, "a.npz", "a.glb", "8.las", "16.las"])
def test_colour_is_the_same_from_every_format(name):
    if name.endswith(".las"):
        import laspy

        scan = laspy.create(point_format=3)
        scan.header.scales = np.full(3, 1e-6)
        scan.xyz = POINTS
        scan.red, scan.green, scan.blue = COLOURS.T * (257 if name == "16.las" else 1)
        scan.write(name)
    elif name == "a.npz":
        np.savez(name, points=POINTS, colors=COLOURS)
    elif name == "a.glb":
        trimesh.PointCloud(POINTS, COLOURS.astype(np.uint8)).export(name)
    shape = read_one(name, COLOURED.get(name), use="color")
    source = np.linalg.norm(shape.cloud.points[:, None] - shape.original_points()[0], axis=2).argmin(1)
    np.testing.assert_allclose(shape.cloud.values, COLOURS[source] / 255, atol=1e-5)
    assert read_one(name).cloud.unused == ["colour"]


def test_meshes_give_normals_and_blended_colours():
    box = trimesh.creation.box((1, 2, 3))
    box.visual.vertex_colors = np.repeat(255 * (box.vertices[:, :1] > 0), 3, 1).astype(np.uint8)
    box.export("box.ply")
    sampled = read_one("box.ply", use="normals,colour", up="z").cloud
    points = sampled.frame.to_file(sampled.points)
    np.testing.assert_allclose(sampled.values[:, 0], points[:, 0] + 0.5, atol=1e-4)
    outward = np.isclose(np.abs(points), [0.5, 1, 1.5], atol=1e-4) * np.sign(points)
    np.testing.assert_allclose(sampled.values[:, 3:], outward[:, [0, 2, 1]] * [1, 1, -1], atol=1e-5)


@pytest.mark.parametrize("orientation", ["aligned", "upright", "any"])
@pytest.mark.parametrize("augmented", [True, False])
def test_normals_follow_every_augmentation(orientation, augmented):
    settings, normal = toy_settings("point2vec", augment__scale_min=0.3), torch.tensor([0.6, 0.48, 0.64])
    points = toy_batch()["points"]
    batch = {**toy_batch(), "points": points - (points @ normal)[..., None] * normal, "values": normal.expand(8, 80, 3)}
    schema = Schema(orientation=orientation, use=["normals"])
    points, normals = view(batch, settings.data, schema, settings.augment if augmented else None)["points"].split(3, 2)
    assert (points * normals).sum(2).abs().max() < 5e-3 < normals.norm(dim=2).min()


RICH = Schema(**{**vars(TOY_SCHEMA), "orientation": "any", "units": "m", "log_size": [0, 1, -2, 2]})
RICH = Schema(**{**vars(RICH), "use": ["intensity", "normals"], "value_moments": [[0, 1]] * 4})


def rich_batch():
    return {**toy_batch(), "values": torch.randn(8, 80, 4), "metres": torch.ones(8)}


def test_a_backbone_starts_out_unchanged_by_new_inputs_and_both_forms_learn_them():
    plain, rich = (tasks.build(toy_settings("modelnet40", seed=n), s) for n, s in enumerate((TOY_SCHEMA, RICH)))
    rich.adopt(plain.backbone.state_dict(), [])
    points = torch.randn(2, 64, 7)
    torch.testing.assert_close(rich.eval().backbone(points), plain.eval().backbone(points[..., :3]))
    gradients = []
    for form in (rich.double(), fast.rewritten(rich)):
        tokens = form.train().backbone.tokenizer(points.double().unflatten(1, (8, 8)))
        gradients += torch.autograd.grad(tokens.sin().sum(), form.backbone.tokenizer.lift.weight)
    torch.testing.assert_close(*gradients)
    assert gradients[0][:, 3:].abs().min() > 0


@pytest.mark.parametrize("name", ["point2vec-fast", "point-mae", "modelnet40", "shapenetpart"])
def test_every_task_trains_on_all_of_it_without_waiting_for_the_host(name):
    task = tasks.build(toy_settings(name), RICH)
    step = Step(task, Hardware.choose("cpu", "bf16"), 1)
    step(rich_batch(), 0)
    assert step.counters["good_steps"] == 1
    assert task.to("meta")({key: tensor.to("meta") for key, tensor in rich_batch().items()}).is_meta


def test_colour_from_files_to_answers_and_onnx():
    for number in range(20):
        for name, red in (("red", 200), ("blue", 20)):
            points = jittered("vase", 2 * number + (name == "red"))
            Path("mine", name).mkdir(parents=True, exist_ok=True)
            np.savez(
                f"mine/{name}/{number}.npz",
                points=points,
                rgb=np.tile([red, 50, 220 - red], (200, 1)) + points * 9 // 1 % 9,
            )
    command = ["finetune", "small-classification", "--scratch", "--data", "mine", *TOY, "--set", "train.steps=60"]
    command += ["--set", "eval.folds=0"]
    assert "All files have colour, which goes unused" in p2v(*command, "--set", "train.steps=1").stderr
    scores = p2v_json(*command, "--use", "colour", "--units", "cm")
    (run,) = scores["runs"]
    assert scores["accuracy"] == p2v_json("eval", run, "--data", "mine")["accuracy"] == 1
    assert "a.npy has no colour" in refusal("predict", run, save("a.npy", points))
    with np.load("mine/red/3.npz") as file:
        points, values = file["points"].astype(np.float32), (file["rgb"] / 255).astype(np.float32)
    p2v("export", run, "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["use"]) == ["colour"]
    _, exported = session.run(
        None, {"points": np.stack([points, points @ turn(2)], dtype="f4"), "values": np.stack([values] * 2)}
    )
    model = library.load(run)
    expected = [*model.embed("mine/red/3.npz"), *model.embed(np.c_[points, values], columns="x,y,z,r,g,b")]
    np.testing.assert_allclose(exported, expected, atol=1e-3)
