"""No command replaces what it did not write for the same input, and none reads what p2v wrote as data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TOY, cloud, p2v, p2v_json, read_one, refusal, save

from p2v import P2VError
from p2v.outputs import Output


@pytest.mark.parametrize(
    "command",
    [
        ["export", "MODEL", "--out", "out.pt"],
        ["embed", "MODEL", "a.npy", "--out", "out.npz"],
        *(["plot", "features", "MODEL", "a.npy", "--out", f"out.{kind}"] for kind in ("png", "pdf", "svg")),
        ["plot", "curves", "MODEL", "--out", "out.png"],
    ],
    ids=lambda command: f"{command[0]} {command[-1]}",
)
def test_an_output_is_replaced_only_by_its_own_command_or_by_force(trained, command):
    save("a.npy", cloud())
    first, second = (
        [trained / name if word == "MODEL" else word for word in command] for name in ("backbone", "classifier")
    )
    p2v(*first)
    p2v(*first)
    before = Path(command[-1]).read_bytes()
    assert "--force" in refusal(*second) and Path(command[-1]).read_bytes() == before
    p2v(*second, "--force")
    assert Path(command[-1]).read_bytes() != before


def test_export_never_replaces_a_runs_checkpoint(trained):
    shutil.copytree(trained / "classifier", "run")
    assert "--force" in refusal("export", trained / "backbone", "--out", "run/checkpoint.pt")


@pytest.mark.parametrize(("command", "pattern"), [(["predict"], "predictions/*"), (["plot", "features"], "*.ply")])
def test_files_of_one_name_from_two_folders_both_keep_their_results(trained, command, pattern):
    for folder, size, force in (("monday", 100, False), ("tuesday", 120, False), ("tuesday", 120, True)):
        picture = ["--out", f"{folder}.png"] * (command[0] == "plot") + ["--force"] * force
        p2v(*command, trained / "segmenter", save(f"{folder}/scan.npy", cloud(points=size)).parent, *picture)
    assert sorted(len(read_one(path).content.points) for path in Path().glob(pattern)) == [100, 120]


def test_two_writers_of_one_file_neither_mix_nor_replace_each_other():
    ours, theirs = (Output.of(Path("parts.npz"), "embed", [folder], force=False) for folder in "ab")
    with pytest.raises(P2VError, match="--force"), ours.writing() as slow:
        slow.write_text(ours.stamp)
        with theirs.writing() as quick:
            quick.write_text(theirs.stamp)
    assert [path.read_text() for path in Path().iterdir()] == [theirs.stamp]


def test_outputs_are_never_taken_for_data(shapes):
    for path in shapes.glob("*/chair/*.npy"):
        save(Path(path.parts[-3], path.name), np.load(path))
    before = p2v_json("finetune", "small-segmentation", "--data", ".", "--scratch", *TOY, "--epochs", 2)
    (run,) = before["runs"]
    p2v("predict", run, "test")
    p2v("plot", "features", run, "train")
    p2v("embed", run, ".", "--out", "all.npz")
    assert len(np.load("all.npz")["files"]) == 6
    after = p2v_json("eval", run, "--data", ".")
    assert (after["count"], after["instance_miou"]) == (2, pytest.approx(before["instance_miou"]))
    assert "written by p2v" in refusal("eval", run, "--data", "predictions")
    assert read_one(next(Path("predictions").iterdir()).rename("renamed.ply")).cloud.parts is None
