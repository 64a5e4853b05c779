"""Predicting, embedding, searching, plotting and exporting."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import plyfile
import pytest
import torch
from helpers import TOY, cloud, p2v, p2v_json, read_one, refusal, save, scores_on

import p2v as library
from p2v.data.naming import open_data
from p2v.training.checkpoint import Checkpoint


@pytest.mark.parametrize("name", ["backbone", "classifier"])  # random and farthest point sampling
@pytest.mark.parametrize("size", [40, 64, 500, 9000])
def test_results_ignore_units_offset_order_dirt_and_batch(trained, name, size, capsys):
    model, points = library.load(trained / name), cloud(points=size)
    moved = np.random.default_rng(0).permutation(points) * 1000 + [512695, 5648349, 241]
    dirty = np.concatenate([points, points[:9], [[np.nan] * 3, [70, 0, 0]]])
    wide = torch.from_numpy(np.column_stack([points, points]))
    originals = [array.copy() for array in (moved, dirty)]
    embedded = model.embed([moved, cloud("lamp", points=777), dirty, wide, save("a.xyz", points)])
    np.testing.assert_allclose(embedded[[0, 2, 3, 4]], model.embed(points).repeat(4, 0), atol=2e-5)
    np.testing.assert_allclose(model.embed(points[:, [0, 2, 1]] * [1, -1, 1], up="z")[0], embedded[0], atol=2e-5)
    assert not np.allclose(embedded[0], embedded[1], atol=1e-2)
    np.testing.assert_equal([moved, dirty], originals)
    assert capsys.readouterr() == ("", "")


def test_flat_and_integer_clouds_work_and_degenerate_ones_are_refused(trained):
    model, lattice = library.load(trained / "classifier"), np.indices((12, 9, 1)).reshape(3, -1).T
    first, second = model.predict([lattice, lattice[::-1] * 0.1])
    assert first.probabilities == pytest.approx(second.probabilities, abs=1e-5)
    assert sum(first.probabilities.values()) == pytest.approx(1)
    for bad, reason in ((np.ones((99, 3)), "identical"), (lattice[:5], "only 5"), (lattice[:, :2], "3 or more")):
        with pytest.raises(library.P2VError, match=f"Cloud 1 .*{reason}"):
            model.predict([lattice, bad])


def test_levels_and_the_backbone(trained):
    model, state = library.load(trained / "backbone"), torch.get_rng_state()
    clouds = [cloud(points=100), cloud(points=50)]
    assert model.embed(clouds, "patch").shape == (2, 8, 16) and model.embed([]).shape == (0, 32)
    assert [features.shape for features in model.embed(clouds, "point")] == [(100, 16), (50, 16)]
    assert torch.equal(state, torch.get_rng_state())
    model.backbone.train()(torch.randn(2, 70, 3)).square().sum().backward()
    assert all(weight.grad is not None for weight in model.backbone.parameters())


def test_predict_agrees_with_eval_and_goes_on_after_a_broken_file(trained, shapes):
    answers = p2v_json("predict", trained / "classifier", shapes / "test")
    accuracy = np.mean([answer["label"] == Path(answer["file"]).parent.name for answer in answers])
    assert accuracy == p2v_json("eval", trained / "classifier", "--data", shapes)["accuracy"]
    save("=1+1.npy", cloud(points=40))
    Path("[red].xyz").touch()
    result = p2v("predict", trained / "classifier", "[red].xyz", "=1+1.npy", "--csv", "--top", 2, status=3)
    assert [line[:10] for line in result.stdout.splitlines()] == ["file,label", "'=1+1.npy,", "'=1+1.npy,"]
    assert all(words in result.stderr for words in ("[red].xyz is empty", "Incomplete", "Up axis: y", "has 40 points"))


def test_a_backbone_says_what_can_predict(trained, shapes):
    assert "p2v finetune" in refusal("predict", trained / "backbone", shapes)


def test_predictions_follow_the_up_axis_of_the_training_files(shapes):
    command = ["finetune", "small-classification", "--scratch", "--data", shapes, *TOY, "--epochs", 1, "--aligned"]
    p2v(*command, "--out", "unknown")
    assert "no stated up axis" in refusal("predict", "unknown", shapes, "--up", "z")
    p2v(*command, "--out", "z-up", "--up", "z")
    other = ["finetune", "small-classification", "--data", shapes / "train", "--checkpoint", "z-up", *TOY, "--aligned"]
    assert "z up, aligned" in p2v(*other, "--epochs", 1).stderr
    assert p2v_json("predict", "z-up", shapes / "test") == p2v_json("predict", "z-up", shapes / "test", "--up", "z")
    shutil.copytree(shapes / "test", "new")
    assert "Up axis: z" in p2v("eval", "z-up", "--data", "new").stderr
    assert open_data("new").schema.up is None
    assert scores_on("z-up", "new") == scores_on("z-up", shapes, "--up", "z")


def test_segmentation_labels_every_original_point_in_place(trained):
    points = np.concatenate([cloud(points=9000), [[np.nan] * 3, [90, 0, 0]]]) + np.array([512695, 5648349, 241])
    paths = [save("a/scan.npy", points), save("b/scan.npy", points[::-1])]
    answers = p2v_json("predict", trained / "segmenter", *paths)
    first, second = (plyfile.PlyData.read(answer["output"])["vertex"] for answer in answers)
    np.testing.assert_array_equal(np.column_stack([first[axis] for axis in "xyz"]), points)
    np.testing.assert_array_equal(first["label"], second["label"][::-1])
    assert np.flatnonzero(library.load(trained / "segmenter").predict(points)[0].labels == -1).tolist() == [9000]
    (given,) = library.load(trained / "segmenter").predict(cloud(), category="airplane")
    assert given.category == "airplane" and set(given.labels) <= {4, 8, 9}


def test_embed_search_and_duplicates(trained, shapes):
    shutil.copytree(shapes / "test", "parts")
    shutil.copytree(trained / "backbone", "model")
    save("parts/zz.xyz", np.load("parts/mug/mug_000.npy")[::-1, :3] * 25.4)
    for _ in range(2):  # the second time, the collection lies among its inputs
        p2v("embed", "model", "parts", "--out", "parts/all.npz")
    assert len(open_data("parts").sizes) == 21 and not open_data("parts").provenance.skipped
    with np.load("parts/all.npz", allow_pickle=False) as arrays:
        np.testing.assert_allclose(
            arrays["embeddings"], library.load("model").embed(arrays["files"].tolist()), atol=1e-5
        )
    (found,) = p2v_json("search", "parts/all.npz", shapes / "test/lamp/lamp_001.npy", "--top", 3)
    assert len(found["matches"]) == 3 and found["matches"][0] == {
        "file": "parts/lamp/lamp_001.npy",
        "similarity": pytest.approx(1),
        "verdict": "same",
        "scale": 1,
        "mirrored": False,
    }
    (pair,) = p2v_json("search", "parts/all.npz", "--duplicates", "--threshold", 0.99999)
    assert p2v_json("search", "parts/all.npz", "--duplicates")[0] == pair
    assert (pair["file"], pair["match"]) == ("parts/mug/mug_000.npy", "parts/zz.xyz")
    assert (pair["verdict"], pair["scale"]) == ("scaled", pytest.approx(25.4))
    p2v("export", "model", "--out", "slim.pt")
    shutil.copy(trained / "classifier/checkpoint.pt", "model")
    assert "other weights" in refusal("search", "parts/all.npz", "parts/zz.xyz")
    p2v("search", "parts/all.npz", "parts/zz.xyz", "--model", "slim.pt")
    assert all(name.startswith("backbone.") for name in torch.load("slim.pt", weights_only=True)["weights"])


def test_embedding_patches_and_points(trained):
    points = cloud() * 9 + 5
    paths = [save("a.npy", points), save("b.npy", points[:70])]
    for level in ("patch", "point"):
        p2v("embed", trained / "backbone", *paths, "--out", f"{level}.npz", "--level", level, "--up", "z")
    patches, per_point = np.load("patch.npz"), np.load("point.npz")
    assert per_point["offsets"].tolist() == [0, 200, 270]
    distances = np.linalg.norm(patches["centers"][0][:, None] - points, axis=2)
    assert distances.min(1).max() < 1e-4
    np.testing.assert_allclose(per_point["embeddings"][distances.argmin(1)], patches["embeddings"][0], atol=1e-3)


@pytest.mark.parametrize("name", ["backbone", "classifier", "segmenter"])
def test_onnx_equals_p2v(trained, name):
    import onnxruntime

    p2v("export", trained / name, "--out", "model.onnx")
    session, model = onnxruntime.InferenceSession("model.onnx"), library.load(trained / name)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    for batch, size in ((1, 64), (3, 300), (2, 9000)):
        points = np.stack([cloud("lamp", number, size) * 7 + 3 for number in range(batch)]).astype(np.float32)
        outputs = session.run(
            None, {"points": points} | ({"category": np.full(batch, -1)} if name == "segmenter" else {})
        )
        if name == "segmenter":
            np.testing.assert_allclose(
                outputs[0].max(2), [answer.probabilities for answer in model.predict(points)], atol=1e-4
            )
        else:
            np.testing.assert_allclose(outputs[-1], model.embed(points), atol=1e-4)
        if name == "classifier":
            expected = [[answer.probabilities[label] for label in model.classes] for answer in model.predict(points)]
            np.testing.assert_allclose(outputs[0], expected, atol=1e-5)


def test_onnx_and_python_take_the_options_of_the_command_line(trained):
    import onnxruntime

    points, model = cloud().astype(np.float32), library.load(trained / "backbone")
    numbered = np.column_stack([np.arange(200) * 37 % 211, points])
    p2v("embed", model.name, save("a.npy", numbered), "--out", "a.npz", "--up", "z", "--columns", "id,x,y,z")
    p2v("export", model.name, "--out", "model.onnx", "--up", "z")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"points": points[None]})
    in_python = model.embed(numbered, up="z", columns="id,x,y,z")
    np.testing.assert_allclose([exported, in_python], [np.load("a.npz")["embeddings"]] * 2, atol=1e-4)


def test_every_command_names_the_kinds_of_file_that_it_left_out(trained):
    save("parts/a.npy", cloud())
    Path("parts/bracket.sldprt").write_text("a native CAD file")
    for command in (["embed", "--out", "a.npz"], ["predict"], ["plot", "features"]):
        assert "Files left out: .sldprt (bracket.sldprt)." in p2v(*command, trained / "classifier", "parts").stderr


def test_pictures(trained, shapes):
    odd = save("$x_[red]%.npy", np.load(shapes / "test/mug/mug_000.npy"))
    for words, text in (
        (["curves", trained / "backbone"], "loss"),
        (["confusion", trained / "classifier", "--data", shapes], "of 20 correct"),
        (["features", trained / "backbone", odd], odd.name),
        (["parts", trained / "segmenter", shapes / "test"], "truth"),
        (["masking", odd, "--set", "mask.strategy=block"], "visible patches"),
    ):
        p2v("plot", *words, "--out", "picture.svg", "--force")
        assert text in Path("picture.svg").read_text()
    assert len(read_one(odd.with_suffix(".features.ply")).content.points) == 160


def authors_checkpoint(run):
    """A classifier's weights under the authors' names."""
    names = {
        "lift": "first_conv.0",
        "norm1": "first_conv.1",
        "widen": "first_conv.3",
        "mix": "second_conv.0",
        "norm2": "second_conv.1",
        "project": "second_conv.3",
    }
    renames = {f"backbone.tokenizer.{ours}": f"tokenizer.embedding.{theirs}" for ours, theirs in names.items()}
    renames |= {
        "backbone.position": "pos_embedding",
        "backbone.": "",
        "head.": "cls_head.",
        "qkv": "attn.qkv",
    }
    renames |= {"merge": "attn.proj", "expand": "mlp.fc1", "contract": "mlp.fc2"}
    state = {}
    for name, tensor in Checkpoint.read(run / "checkpoint.pt").weights.items():
        for ours, theirs in renames.items():
            name = name.replace(ours, theirs)
        state[name] = tensor[..., None] if "conv" in name and tensor.ndim == 2 else tensor
    options = {"encoder_heads": 2, "num_points": 64, "tokenizer_num_groups": 8, "tokenizer_group_size": 8}
    return {"state_dict": state, "hyper_parameters": options}


def test_the_authors_format_loads_strictly(trained):
    content = authors_checkpoint(trained / "classifier")
    torch.save(content, "theirs.ckpt")
    theirs, ours = (library.load(path).network for path in ("theirs.ckpt", trained / "classifier"))
    seen = {"points": torch.rand(1, 64, 3)}
    assert torch.equal(theirs.logits(seen), ours.logits(seen))
    del content["state_dict"]["encoder.blocks.1.mlp.fc1.bias"]
    torch.save(content, "theirs.ckpt")
    with pytest.raises(library.P2VError, match=r"blocks\.1\.expand\.bias is missing"):
        library.load("theirs.ckpt")


def test_the_authors_classes_and_broken_statistics(trained, caplog):
    caplog.set_level(logging.INFO, "p2v")
    content = authors_checkpoint(trained / "classifier")
    content["state_dict"] |= {"cls_head.8.weight": torch.ones(15, 16), "cls_head.8.bias": torch.ones(15)}
    content["state_dict"]["tokenizer.embedding.first_conv.1.running_var"][0] = torch.nan
    for folder, first_class in (("./data/ScanObjectNN", "bag"), ("./data/screws", "0"), ("", "bag")):
        torch.save({**content, "datamodule_hyper_parameters": {"data_dir": folder}}, "theirs.ckpt")
        model = library.load("theirs.ckpt")
        assert model.classes[0] == first_class and ("are taken to be" in caplog.text) == (not folder)
    assert model.predict(cloud())[0].probability == pytest.approx(1 / 15) and "are reset" in caplog.text


def test_bad_checkpoints_are_refused_and_run_no_code(trained):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    good = trained / "classifier/checkpoint.pt"
    torch.save({"state_dict": Code()}, "code.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "unrelated.pt")
    torch.save({**torch.load(good), "format_version": 99}, "newer.pt")
    Path("short.pt").write_bytes(good.read_bytes()[:9000])
    for name, reason in (
        ("code", "never runs"),
        ("unrelated", "neither"),
        ("newer", "Upgrade"),
        ("short", "cut short"),
    ):
        with pytest.raises(library.P2VError, match=reason):
            library.load(f"{name}.pt")
    assert not Path("ran").exists()
