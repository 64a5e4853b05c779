"""No score counts a shape, or a copy of one, whose label was trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from helpers import TOY, cloud, p2v, p2v_json, save, turn

from p2v.data import generated
from p2v.data.files.signatures import LENGTH, TOLERANCE, copies_among
from p2v.data.naming import open_data

SHORT = [*TOY, "--epochs", 1]


COPIES = {
    "three decimals": lambda points, seed: points.round(3),
    "four decimals": lambda points, seed: points.round(4),
    "turned": lambda points, seed: (points @ turn(seed) * 25.4 + 100).round(2),
}


@pytest.mark.parametrize("size", [100, 12_000])
@pytest.mark.parametrize("how", COPIES)
def test_copies_of_test_shapes_are_left_out_of_training(how, size):
    random = np.random.default_rng(0)
    for name in generated.CLASSES:
        for number in range(3):
            points = cloud(name, number, size) + random.normal(0, 0.01, (size, 3))
            save(f"mine/train/{name}/{number}.npy", points)
        save(f"mine/test/{name}/copy.npy", COPIES[how](points, number))
    store = open_data("mine")
    assert sorted(Path(store.names[row]).stem for row in store.splits["train"]) == ["0"] * 10 + ["1"] * 10


def test_meshes_are_known_again_when_meshed_anew_and_turned():
    def parts(sections):
        return {
            "cube": trimesh.creation.box(),
            "plate": trimesh.creation.box((4, 2, 0.2)),
            "washer": trimesh.creation.annulus(0.5, 1, 0.2, sections=sections),
            "pin": trimesh.creation.cylinder(0.2, 3, sections=sections),
            "cone": trimesh.creation.cone(1, 2, sections=sections),
        }

    for side in ("train", "test"):
        Path("mine", side).mkdir(parents=True)
    for seed, ((name, coarse), fine) in enumerate(zip(parts(48).items(), parts(131).values())):
        coarse.export(f"mine/train/{name}.stl")
        coarse.copy().apply_scale((1.1, 1, 1)).export(f"mine/train/{name}-wider.stl")
        fine = fine.subdivide().subdivide()
        trimesh.Trimesh(fine.vertices @ turn(seed), fine.faces).export(f"mine/test/{name}.obj")
    store = open_data("mine")
    kept = {Path(store.names[row]).stem for row in store.splits["train"]}
    assert kept - {"pin-wider"} == {"cube-wider", "plate-wider", "washer-wider", "cone-wider"}


def test_the_search_for_copies_equals_comparing_every_pair():
    random = np.random.default_rng(0)
    known = random.normal(0, 0.02, (3000, LENGTH))
    queries = known[:1000] + random.normal(0, TOLERANCE, (1000, LENGTH))
    is_copy = np.array([np.sqrt(np.square(known - query).mean(1)).min() <= TOLERANCE for query in queries])
    assert 0.3 < is_copy.mean() < 0.7
    np.testing.assert_array_equal(copies_among(queries, known), np.where(is_copy, np.arange(1000), -1))


def test_a_drawn_split_keeps_copies_together():
    for number in range(20):
        for name in ("chair", "lamp"):
            save(f"mine/{name}/{number}.npy", cloud(name, number))
            save(f"mine/{name}/{number}.turned.npy", COPIES["turned"](cloud(name, number), number))
    store = open_data("mine")
    train, test = ({store.names[row].partition(".")[0] for row in store.splits[side]} for side in ("train", "test"))
    assert (len(train), len(test), len(store.splits["test"])) == (32, 8, 16)


def test_one_shape_under_two_classes_is_reported_and_stays():
    for name, scale in (("train/small/0", 1), ("train/large/0", 9), ("test/large/1", 10), ("test/small/1", 1.1)):
        save(f"mine/{name}.npy", cloud() * scale)
    assert "under another class" in p2v("data", "preprocess", "mine").stderr
    assert len(open_data("mine").splits["train"]) == 2


def test_eval_leaves_out_copies_of_training_shapes(trained, shapes):
    shutil.copytree(shapes / "test", "mine")
    for seed, path in enumerate(shapes.glob("train/mug/*")):
        save(Path("mine/mug", path.name), COPIES["turned"](np.load(path)[:, :3], seed))
    assert p2v_json("eval", trained / "classifier", "--data", "mine")["count"] == 20


def test_test_shapes_that_were_pre_trained_on_are_mentioned(shapes):
    for path in shapes.glob("*/*/*.npy"):
        save(Path("all", path.name), np.load(path))
    for data, met in (("all", True), (shapes, False)):
        (run,) = p2v_json("pretrain", "small", "--data", data, *SHORT)["runs"]
        said = p2v("finetune", "small-classification", "--data", shapes, "--checkpoint", run, *SHORT).stderr
        assert ("20 of the 20 scored shapes were pre-trained on" in said) == met == ("pre-trained on" in said)


def test_a_segmenter_is_not_scored_on_its_training_shapes_under_another_class(trained, shapes):
    shutil.copytree(shapes / "train/chair", "mine/bench")
    shutil.copytree(shapes / "test/sofa", "mine/sofa")
    assert p2v_json("eval", trained / "segmenter", "--data", "mine")["count"] == 2
