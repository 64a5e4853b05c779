"""Against the outputs of the authors' code, and on real files."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import p2v, p2v_json, refusal

import p2v as library
from p2v import fast, tasks
from p2v.data.files.listing import list_shapes, walk
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import read
from p2v.data.naming import declare, open_data
from p2v.geometry.points import take
from p2v.tasks.segmentation import overlaps, shape_iou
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
    """The plain form runs in float64, since in float32 its tokenizer's smallest gradients are off by 1e-3."""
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
    assert_close(form(checkpoint.task()).logits(expected), expected["logits"])


def test_classifier_on_the_whole_test_split(shared):
    scores = p2v_json("eval", shared / "golden/classifier.ckpt", "--data", shared / "data/modelnet40_1024")
    assert (scores["correct"], scores["count"]) == (pytest.approx(2115, abs=2), 2468)


def test_segmenter(shared, form):
    checkpoint, expected = golden(shared, "segmenter")
    task, points, category = form(checkpoint.task()), expected["points"], expected["category"]
    encoded = task.encoded(task.view({"points": points, "count": None}))
    logits = task.logits(encoded, points.double(), category)
    assert_close(logits.log_softmax(2), expected["log_probabilities"])
    predicted = task.probabilities(encoded, points, category).argmax(2)
    counts = overlaps(predicted, expected["parts"], predicted >= 0, task.allowed.shape[1]).numpy()
    assert_close(torch.from_numpy(shape_iou(counts, task.allowed[category].numpy())), expected["shape_iou"], 1e-3)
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
    entries = list_shapes(walk(shared / "data/formats"), shared / "data/formats", FileOptions()).entries
    shapes = {entry.path.name: shape for entry in entries for shape in read(entry)}
    problems = {name: shape.problem for name, shape in shapes.items() if shape.problem}
    assert all("usable points" in problem for problem in problems.values()), problems
    assert set(problems) == {
        "autzen.pts",
        "bunny_8.pts",
        "crlf_test.txt",
        "utm17_1.txt",
        "diamond.xyz",
        "points_ascii.ply",
    }
    first, *others = (shapes[f"platonic_shelf{kind}.ply"].cloud.points for kind in ("", "_ascii", "_big_endian"))
    np.testing.assert_allclose(others, [first] * 2, atol=1e-4)


REFUSED = {
    "glb-draco": "Draco",
    "glb-gpu-instancing": "instancing",
    "kitti-bin": "--columns x,y,z,intensity",
    "organised-hw3": "organised scan",
    "thousands-commas": "thousands separators",
}


def test_reported_files_are_read_right_or_refused_for_their_true_cause(shared):
    folders = sorted(path for path in (shared / "data/reported").iterdir() if path.is_dir())
    assert len(folders) == 25
    for folder in folders:
        (path,) = (path for path in folder.iterdir() if "clean" not in path.name and path.suffix != ".seg")
        if folder.name in REFUSED:
            assert REFUSED[folder.name] in refusal("data", "preprocess", path), folder.name
            continue
        stored, clean = open_data(str(path)).cloud(0), np.load(folder / "clean.npy")
        points, parts = stored["points"], stored.get("parts")
        clean = clean - clean.mean(0)
        distances = torch.cdist(torch.tensor(points * np.linalg.norm(clean, axis=1).max()), torch.tensor(clean))
        is_mesh, scale = len(clean) == 8000, np.ptp(clean, axis=0).max()
        assert is_mesh or len(points) == len(clean), folder.name
        worst = max(distances.amin(0).max(), distances.amin(1).max())
        assert worst < scale * (0.05 if is_mesh else 1e-3), folder.name
        if (folder / "clean_labels.txt").exists():
            expected = np.loadtxt(folder / "clean_labels.txt")
            if is_mesh:
                assert (parts == 1).mean() == pytest.approx(expected.mean(), abs=0.02)
            else:
                assert (parts.clip(-1) == expected[distances.argmin(1)]).all(), folder.name
        else:
            assert parts is None, folder.name


def test_modelnet_meshes_give_one_answer_through_every_command(shared):
    model, meshes = shared / "golden/classifier.ckpt", shared / "data/modelnet10_meshes"
    answers = p2v_json("predict", model, *meshes.glob("*/test"))
    correct = sum(answer["label"] == Path(answer["file"]).parts[-3] for answer in answers)
    assert correct == p2v_json("eval", model, "--data", meshes)["correct"] == 42
    (alone,) = library.load(model).predict(answers[7]["file"])
    assert alone.probabilities == pytest.approx(answers[7]["probabilities"], abs=1e-5)


def test_real_layouts(shared):
    found = {store.provenance.layout: store for store in declare(shared / "data/layouts")}
    sizes = {name: {split: len(rows) for split, rows in store.splits.items()} for name, store in found.items()}
    assert sizes == {
        "modelnet40-resampled": {"train": 4, "test": 2},
        "shapenetpart": {"train": 2, "test": 2},
        "shapenetcore": {"train": 6},
    }
    assert "also occur in test, as published" in " ".join(found["shapenetpart"].provenance.notes)
    assert "212e0563" in p2v("data", "preprocess", shared / "data/layouts", status=3).stderr
