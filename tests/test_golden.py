"""Against the outputs of the authors' code, and on real files."""

import h5py
import numpy as np
import pytest
import torch
from helpers import p2v, p2v_json

import p2v as library
from p2v import fast, tasks
from p2v.data.prepare import prepare
from p2v.data.reading import Item, Options, holds_shapes, read
from p2v.geometry.points import take
from p2v.tasks.segmentation import shape_iou
from p2v.training.authors import renamed
from p2v.training.checkpoint import Checkpoint


def golden(shared, name):
    arrays = {key: torch.from_numpy(value) for key, value in np.load(shared / f"golden/{name}.npz").items()}
    return Checkpoint.read(shared / f"golden/{name}.ckpt"), arrays


def assert_close(actual, expected, tolerance=2e-4):
    scale = expected.abs().max().item() + 1e-3
    torch.testing.assert_close(actual.flatten(), expected.flatten(), atol=tolerance * scale, rtol=0, check_dtype=False)


@pytest.fixture(params=["plain", "fast"])
def form(request):
    """In float32, PyTorch's BatchNorm over so many rows rounds enough to flip a maximum."""
    return fast.rewritten if request.param == "fast" else torch.nn.Module.double


@pytest.mark.parametrize("name", ["point2vec", "data2vec_pc"])
def test_pretraining(shared, name, form):
    checkpoint, expected = golden(shared, name)
    backbone = form(checkpoint.task()).backbone
    assert_close(backbone.centers(expected["points"]), expected["centers"])
    settings = checkpoint.settings.replace({"model.drop_path": 0, "model.attention_dropout": 0})
    task = form(tasks.build(settings, checkpoint.schema))
    task.load_state_dict(checkpoint.weights)
    loss = task.loss_at(expected["points"], take(expected["centers"], expected["mask"].int().argsort(dim=1)))
    loss.backward()
    assert_close(loss, expected["loss"], 1e-5)
    gradients = {renamed(key[5:]): value for key, value in expected.items() if key.startswith("grad/")}
    ours = {key: weight.grad for key, weight in task.named_parameters() if weight.grad is not None}
    assert ours.keys() == gradients.keys()
    for key, gradient in gradients.items():
        assert_close(ours[key], gradient)
    statistics = {renamed(key[6:]): value for key, value in expected.items() if key.startswith("after/")}
    for key in [key for key in statistics if "running" in key]:
        assert_close(task.state_dict()[key], statistics[key], 1e-5)
    assert_close(backbone(expected["points"]), expected["eval_tokens"])
    embedded = library.load(shared / f"golden/{name}.ckpt").embed(expected["points"])
    assert_close(torch.from_numpy(embedded), expected["eval_embedding"])


def test_classifier(shared, form):
    checkpoint, expected = golden(shared, "classifier")
    assert_close(form(checkpoint.task()).logits(expected["points"]), expected["logits"])


def test_classifier_on_the_whole_test_split(shared):
    scores = p2v_json("eval", shared / "golden/classifier.ckpt", "--data", shared / "data/modelnet40_1024")
    assert (scores["correct"], scores["count"]) == (pytest.approx(2115, abs=2), 2468)


def test_segmenter(shared, form):
    checkpoint, expected = golden(shared, "segmenter")
    task, points, category = form(checkpoint.task()), expected["points"], expected["category"]
    encoded = task.encode({"points": points})
    logits = task.head(encoded.tokens, encoded.centers, points.double(), task.one_hot(category))
    assert_close(logits.log_softmax(2), expected["log_probabilities"])
    predicted = torch.cat(list(task.probabilities(encoded, points, category)), 1).argmax(2)
    ious = shape_iou(predicted, expected["parts"], predicted >= 0, task.allowed[category])
    assert_close(ious, expected["shape_iou"], 1e-3)
    assert library.load(shared / "golden/segmenter.ckpt").predict(points[0])[0].category in checkpoint.schema.classes


def test_a_segmenter_trained_in_fp16_interpolates_with_that_epsilon(shared):
    torch.save({**torch.load(shared / "golden/segmenter.ckpt"), "NativeMixedPrecisionPlugin": {}}, "half.ckpt")
    assert library.load("half.ckpt").task.head.epsilon == torch.finfo(torch.float16).eps


@pytest.mark.parametrize(("points", "least"), [(512, 0.82), (256, 0.62), (128, 0.56)])
def test_sparse_clouds(shared, points, least):
    model = library.load(shared / "golden/classifier.ckpt")
    with h5py.File(shared / "data/modelnet40_1024/ply_data_test0.h5") as file:
        answers, labels = model.predict(file["data"][:400, :points]), file["label"][:400, 0]
    assert np.mean([answer.label == model.classes[label] for answer, label in zip(answers, labels)]) >= least


def test_sample_files_are_read_or_refused_for_a_right_reason(shared):
    paths = [path for path in (shared / "data/formats").glob("*/*") if holds_shapes(path)]
    shapes = [shape for path in paths for shape in read(Item(path, path.name), Options(None, 8192))]
    problems = {shape.name: shape.problem for shape in shapes if shape.problem}
    assert "before the vertices" in problems.pop("platonic_shelf.ply")
    assert all("usable points" in problem for problem in problems.values()), problems
    assert set(problems) == {
        "autzen.pts",
        "bunny_8.pts",
        "crlf_test.txt",
        "utm17_1.txt",
        "diamond.xyz",
        "points_ascii.ply",
    }
    clouds = {shape.name: shape.cloud for shape in shapes}
    same = (clouds[f"platonic_shelf_{kind}.ply"].points for kind in ("ascii", "big_endian"))
    np.testing.assert_allclose(*same, atol=1e-4)


def test_real_layouts(shared):
    found = {store.provenance.layout: store for store in prepare(shared / "data/layouts", {})}
    sizes = {name: {split: len(rows) for split, rows in store.splits.items()} for name, store in found.items()}
    assert sizes == {
        "modelnet40-resampled": {"train": 4, "test": 2},
        "shapenetpart": {"train": 2, "test": 2},
        "shapenetcore": {"train": 6},
    }
    assert "also occur in test, as published" in " ".join(found["shapenetpart"].provenance.notes)
    assert "212e0563" in p2v("data", "preprocess", shared / "data/layouts", status=3).stderr
