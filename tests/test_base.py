"""The built-in model, the shapes that it is made from, and the recipes that start from it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import TOY, cloud, p2v, p2v_json, refusal, save, turn

import p2v as library
from p2v import recipe
from p2v.data import generated
from p2v.data.generated import store
from p2v.data.generated.sketch import ROUND, Sketch
from p2v.experiments.resolution import resolve
from p2v.inference.locating import BASE_FILE
from p2v.tasks.segmentation import overlaps, pooled_ious, shape_iou
from p2v.training.run import defining


def test_base_is_small_and_is_what_its_recipe_makes_from_generated_shapes_alone():
    (training,) = library.load("base").checkpoint.lineage
    assert BASE_FILE.stat().st_size < 10e6 and training["settings"]["data.name"] == store.NAME
    assert defining(library.load("base").settings) == defining(resolve(recipe.load("base"), None, store.SHAPES))


def test_base_takes_shapes_to_lie_as_it_is_told():
    model, points = library.load("base"), cloud("chair", 1, 1024)
    heading, tilted = points @ generated.turn(1, 1.0), points @ turn(1)

    def agree(other, **options):
        return np.allclose(*model.embed([points, other], **options), atol=1e-3)

    assert agree(tilted) and agree(heading, up="y") and not agree(tilted, up="y")
    assert not agree(heading, up="y", aligned=True)
    z_up = points[:, [0, 2, 1]] * [1, -1, 1]
    np.testing.assert_allclose(model.embed(z_up, up="z"), model.embed(points, up="y"), atol=1e-3)


def test_a_collection_keeps_its_orientation_for_queries():
    for number in range(3):
        save(f"base/{number}.npy", cloud("lamp", number, 1024))  # a folder of that name hides nothing
    for options in ([], ["--up", "y"], ["--aligned"]):
        p2v("embed", "base", "base", "--out", "all.npz", "--force", *options)
        (found,) = p2v_json("search", "all.npz", "base/1.npy", "--up", "y")
        assert found["matches"][0]["file"] == "base/1.npy"
        assert found["matches"][0]["similarity"] == pytest.approx(1, abs=1e-5)


def test_small_recipes_start_from_base_and_the_papers_do_not(shapes):
    options = ["--data", shapes, "--set", "train.steps=1", "--batch-size", 8]
    assert "starts from base" in p2v("finetune", "small-classification", *options, "--out", "tuned").stderr
    p2v("pretrain", "small-fast", "--checkpoint", "base", *options, "--epochs", 1, "--out", "more")
    base = library.load("base").backbone.encoder.blocks[0].qkv.weight
    for run in ("tuned", "more"):
        assert (library.load(run).backbone.encoder.blocks[0].qkv.weight - base).abs().max() < base.std() / 2
    assert "Choose where to start" in refusal("finetune", "--task", "modelnet40", *options)


def test_pretraining_base_generates_its_shapes(monkeypatch, shapes):
    monkeypatch.setattr(store, "SHAPES", 40)
    p2v("pretrain", "base", *TOY, "--set", "machine.resident_gb=1e-9")
    assert library.load("runs/base").schema.orientation == "open"
    assert "--checkpoint base" in refusal("pretrain", "base", "--data", shapes)


def test_the_length_follows_the_square_root_of_the_data_unless_it_is_given():
    def steps(chosen, shapes):
        return resolve(chosen, None, shapes).train.epochs * (shapes // 32)

    small = recipe.load("small-classification")
    assert steps(small, 32 * 4) == pytest.approx(2 * steps(small, 32), rel=0.02)
    assert steps(small.changed({"train.steps": 60}), 32) == steps(small.changed({"train.steps": 60}), 128) == 60


def test_a_cut_leaves_a_hole_with_a_wall_and_points_spread_by_area():
    sketch = Sketch("", 0)
    sketch.prism("body", (0, 0, 0), (2, 1, 2))
    sketch.cut((0, 0, 0), (1, 1.2, 1), ROUND)
    points, _ = sketch.surface(40_000, np.random.default_rng(0))
    radii = np.hypot(points[:, 0], points[:, 2])
    assert radii.min() > 0.499 and np.abs(points[:, 1]).max() < 0.501
    on_wall = (radii < 0.51) & (np.abs(points[:, 1]) < 0.499)
    assert on_wall.mean() == pytest.approx(np.pi / (16 + np.pi - np.pi / 2), abs=0.01)


def test_every_generated_shape_is_repeatable_and_fills_the_unit_sphere():
    shapes = store.GeneratedStore()
    for row in range(0, 10 * len(store.MIX)):
        points = shapes.cloud(row * 1001)["points"]
        assert np.linalg.norm(points, axis=1).max() == pytest.approx(1) and len(np.unique(points, axis=0)) >= 64
    assert np.array_equal(points, shapes.cloud(row * 1001)["points"])


def test_naming_the_commonest_part_everywhere_scores_badly_when_pooled():
    true = torch.tensor([[0] * 8 + [part] * 2 for part in (1, 2, 3)])
    counts = overlaps(torch.zeros_like(true), true, true >= 0, 4).numpy()
    assert pooled_ious(counts) == {0: 0.8, 1: 0, 2: 0, 3: 0}
    assert shape_iou(counts, np.ones((3, 4))) == pytest.approx(0.7)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_lanes_and_packed_weights_change_no_answer_and_outlive_no_call(two_threads):
    model, clouds = library.load("base"), [cloud(number=number, points=1024) for number in range(75)]
    together = model.embed(clouds)
    np.testing.assert_allclose(together[[0, 40, 74]], [model.embed(clouds[row])[0] for row in (0, 40, 74)], atol=1e-4)
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 2
    model.backbone.encoder.blocks[0].expand.weight.data.zero_()
    edited = model.embed(clouds)
    np.testing.assert_allclose(edited[74], model.embed(clouds[74])[0], atol=1e-4)
    assert np.abs(edited - together).max() > 0.05


def test_a_hook_sees_whole_batches_in_order(two_threads):
    model, sizes = library.load("base"), []
    model.backbone.tokenizer.register_forward_hook(lambda module, inputs, tokens: sizes.append(len(tokens)))
    model.embed([cloud(number=number, points=1024) for number in range(40)])
    assert sizes == [32, 8]
