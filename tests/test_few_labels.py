"""From a folder and a table to answers: label, fine-tune, review, predict."""

import csv
import io
import shutil
from pathlib import Path

import laspy
import numpy as np
import openpyxl
import pytest
import torch
from helpers import TOY, cloud, p2v, p2v_json, refusal, same_weights, save

import p2v as library
from p2v import recipe
from p2v.data.naming import open_data
from p2v.data.splits import select
from p2v.data.targets import Targets, with_targets
from p2v.errors import P2VError, Stopped
from p2v.experiments import holding_out
from p2v.inference.choosing import most_typical
from p2v.tasks.intervals import resampled_interval, share_interval
from p2v.tasks.trust import reach_of, temperature_of

QUICK = ["--scratch", *TOY, "--set", "head.width=16", "--set", "train.steps=40", "--set", "train.learning_rate=0.01"]
PROPORTIONS = {"rod": (1, 0.05, 0.05), "plate": (1, 1, 0.02), "cube": (1, 1, 1)}


def box(kind, number, count=96):
    draws = np.random.default_rng([len(kind) + ord(kind[0]), number])
    return draws.random((count, 3)) * PROPORTIONS[kind] * draws.uniform(0.9, 1.1, 3)


def flat_folder(kinds=("rod", "plate"), each=8):
    """Files named 000.npy and so on, with what each really is."""
    truth = {f"{row:03}.npy": kinds[row % len(kinds)] for row in range(each * len(kinds))}
    for row, (name, kind) in enumerate(truth.items()):
        save(f"scans/{name}", box(kind, row))
    return truth


def write_table(rows, path="labels.csv", header="file,label"):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def joined(text, column="", as_numbers=False, path="t.csv"):
    if text is not None:
        Path(path).write_bytes(text.encode() if isinstance(text, str) else text)
    return with_targets(open_data("scans"), Targets(path, column, as_numbers))


def labels_of(store):
    return {name: store.schema.classes[label] for name, label in zip(store.names, store.labels) if label >= 0}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n000.npy,rod\n001.npy,Plätte\n",
        "\ufeffFile;Class\r\n000.npy;rod\r\n001.npy;Plätte\r\n;\r\n",
        'sep=;\nSurvey of May;;\n\nname;label;notes\n000;rod;"a; b"\n001;Plätte;\n002;;unsure\n',
        "label\tpath\n rod \tC:\\data\\scans\\000.NPY\nPlätte\t./scans/001.npy\n",
        ",file,label\n0,001.npy,Plätte\n1,000.npy,rod\n2,002.npy,#N/A\n",
        "id,kind\n0,rod\n1,Plätte\n",
        "000.npy,rod\r001.npy,Plätte",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text):
    flat_folder(each=2)
    assert labels_of(joined(text)) == {"000.npy": "rod", "001.npy": "Plätte"}


def test_a_workbook_gives_numbers_and_names_as_they_were_typed():
    flat_folder(each=2)
    book = openpyxl.Workbook()
    for row in (["File", "Height (m)"], [0, 1.5], ["001.npy", 20], [None, None], [2, None]):
        book.active.append(row)
    book.save("t.xlsx")
    np.testing.assert_array_equal(joined(None, as_numbers=True, path="t.xlsx").numbers, [1.5, 20, np.nan, np.nan])
    np.testing.assert_array_equal(joined("file;h\n000;1,250\n001;-2\n", as_numbers=True).numbers[:2], [1.25, -2])


@pytest.mark.parametrize(
    ("text", "as_numbers", "words"),
    [
        ("file,label\n000.npy,Plätte\n".encode("cp1252"), False, "CSV UTF-8"),
        ("file,label\n000.npy,rod\n".encode("utf-16"), False, "CSV UTF-8"),
        ("file,species,height\n000.npy,oak,3\n", False, "--target-column"),
        ("file,label\n000.npy,#REF!\n", False, "formula"),
        ("file,label\nother.npy,rod\n", False, "No row"),
        ("file,label\n000.npy,\n", False, "Fill it in"),
        ("file,label,split\n000.npy,rod,later\n", False, "row 2"),
        ('file,volume\n000.npy,"1,250"\n001.npy,700\n', True, "thousands"),
        ("file;volume\n000.npy;1.250\n001.npy;700\n", True, "thousands"),
        ("file,volume\n000.npy,1,5\n", True, "more cells"),
        ("file,volume\n000.npy,1\n001.npy,12 m\n", True, "row 3"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, as_numbers, words):
    flat_folder(each=2)
    with pytest.raises(P2VError, match=words):
        joined(text, as_numbers=as_numbers)


def test_rows_that_mean_no_one_file_are_named_and_label_nothing():
    for number, name in enumerate(["a/x.npy", "b/x.npy", "a/y.npy", "a/z.npy"]):
        save(f"scans/{name}", box("cube", number))
    store = joined("file,label\nx,one\nb/x,two\ngone.npy,one\ny,one\ny.npy,three\nz,one\nz,two\n")
    assert labels_of(store) == {"b/x.npy": "two", "a/y.npy": "three"}
    said = " ".join(store.description())
    assert all(words in said for words in ("suffix: x (row 2)", "gone.npy (row 4)", "each other: z (row 7)"))


def test_a_row_for_another_folders_file_labels_nothing_here():
    flat_folder(each=1)
    save("other/000.npy", box("cube", 0))
    shutil.copy("scans/001.npy", "other")
    assert labels_of(joined("file,label\nother/000.npy,cube\nother/001.npy,plate\n")) == {"001.npy": "plate"}


def test_groups_stay_on_one_side_and_the_table_decides_the_split():
    truth = flat_folder(each=12)
    groups = {name: f"object {row // 4}" for row, name in enumerate(truth)}
    write_table([(name, truth[name], groups[name]) for name in truth], "t.csv", "file,label,group")
    data = select(joined(None), recipe.load("small-classification").settings(), lambda shapes: shapes)
    per_fold = [{groups[name] for name in data.train[rows].names} for rows in data.folds]
    assert len(per_fold) == 5 and sum(map(len, per_fold)) == 6 and len(data.train) == 24

    rows = [(name, truth[name], groups[name], "Test" if name == "000.npy" else "") for name in truth]
    write_table(rows, "t.csv", "file,label,group,split")
    splits = joined(None).splits
    assert splits["test"].tolist() == [0] and splits["train"].tolist() == list(range(4, 24))


def test_few_labels_are_cross_validated_reviewed_and_all_trained_on():
    truth = flat_folder(each=10)
    rows = [(name, "plate" if name == "004.npy" else kind) for name, kind in list(truth.items())[:16]]
    write_table(rows, "scans/mine.csv")
    command = ["finetune", "small-classification", "--data", "scans", "--targets", "scans/mine.csv", *QUICK]
    command += ["--aligned", "--set", "train.steps=80", "--set", "train.learning_rate=0.003", "--batch-size", 16]
    scores = p2v_json(*command, "--out", "run")
    assert (scores["count"], scores["correct"], scores["cross_validation_folds"]) == (16, 15, 5)
    assert scores["accuracy_interval"] == pytest.approx([0.7167, 0.9889], abs=1e-4)
    assert [(entry["file"], entry["predicted"]) for entry in scores["mistakes"]] == [("004.npy", "rod")]
    assert len(library.load("run").checkpoint.lineage[-1]["labelled"]["labels"]) == 16
    again = p2v_json("eval", "run", "--data", "scans")
    assert all(again[key] == scores[key] for key in ("accuracy", "count", "mistakes"))

    write_table(list(truth.items()), "scans/mine.csv")
    corrected = p2v("eval", "run", "--data", "scans")
    unseen = list(truth)[16:]
    answers = library.load("run").predict([f"scans/{name}" for name in unseen])
    right = 16 + sum(answer.label == truth[name] for name, answer in zip(unseen, answers))
    assert f"20 shapes, {right} correct" in corrected.stdout and "Updating" not in corrected.stderr
    assert "trained on 16 of these" in corrected.stderr
    assert "the table has changed" in refusal(*command, "--out", "run")

    save("new/rod.npy", box("rod", 99) * [10, 20, 30] + [512_000, 5_648_000, 240])
    save("new/cube.npy", box("cube", 99))
    cube, rod = csv.DictReader(io.StringIO(p2v("predict", "run", "new", "--csv").stdout))
    assert (cube["unfamiliar"], rod["label"]) == ("true", "rod")
    points = np.load("new/rod.npy")
    assert [float(rod[axis]) for axis in "xyz"] == pytest.approx((points.min(0) + points.max(0)) / 2, abs=1e-5)
    assert [float(rod[f"extent_{axis}"]) for axis in "xyz"] == pytest.approx(np.ptp(points, axis=0), abs=1e-5)
    assert not any(answer.unfamiliar for answer in library.load("run").predict("scans/000.npy"))
    assert "--csv > answers.csv" in refusal("predict", "run", "new", "--out", "answers")
    assert "not both" in refusal("predict", "run", "new", "--csv", "--json")


def test_a_run_stopped_among_its_folds_ends_as_one_that_was_not(monkeypatch):
    write_table(flat_folder(each=3).items())
    command = ["finetune", "small-classification", "--data", "scans", "--targets", "labels.csv", *QUICK]
    command += ["--set", "train.steps=3", "--set", "eval.folds=3"]
    whole, real, calls = p2v_json(*command, "--out", "whole"), holding_out.strangeness, []

    def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise Stopped("Stopped.", 2)
        return real(*arguments)

    monkeypatch.setattr(holding_out, "strangeness", stopping)
    p2v(*command, "--out", "stopped", status=130)
    assert p2v_json(*command, "--out", "stopped")["mistakes"] == whole["mistakes"] and len(calls) == 4
    assert same_weights("whole", "stopped") and not Path("stopped", holding_out.FOLDS).exists()
    assert torch.equal(*(library.load(run).checkpoint.trust.held_out for run in ("whole", "stopped")))


def test_regression_learns_a_volume_from_real_size():
    sides = np.geomspace(1, 10, 24)
    for number, side in enumerate(sides):
        save(f"scans/{number}.npy", box("cube", number) * side)
    write_table([(number, side**3) for number, side in enumerate(sides)], header="file,volume")
    options = ["--data", "scans", "--targets", "labels.csv", "--units", "m", "--set", "eval.folds=3", "--out", "run"]
    scores = p2v_json("finetune", "--task", "regression", *QUICK, "--set", "train.steps=60", *options)
    assert scores["mean_guess_mae"] == pytest.approx(np.abs(sides**3 - np.mean(sides**3)).mean())
    assert scores["mae"] < scores["mean_guess_mae"] / 2 and scores["count"] == 24
    assert p2v_json("eval", "run", "--data", "scans")["r2"] == pytest.approx(scores["r2"])
    (answer,) = p2v_json("predict", "run", save("new.npy", box("cube", 99) * 4000), "--units", "mm")
    assert answer["value"] == pytest.approx(64, rel=0.5)
    assert "--targets" in refusal("finetune", "--task", "regression", "--data", "scans")

    for table, option in (("labels.csv", []), ("other.csv", ["--targets", "other.csv"])):
        write_table([(number, -1, side**3) for number, side in enumerate(sides)], table, "file,value,volume")
        assert p2v_json("eval", "run", "--data", "scans", *option)["mae"] == pytest.approx(scores["mae"])
    assert p2v_json("eval", "run", "--data", "scans", "--target-column", "value")["mae"] > 2 * scores["mae"]


def test_eval_scores_a_segmenter_on_the_column_that_it_learned():
    for folder, header in (("both", "x,y,z,side,label"), ("renamed", "x,y,z,label,height")):
        for number in range(6):
            points = box("cube", number)
            path = Path(folder, "test" if number < 2 else "train", f"{number}.csv")
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(path, np.column_stack([points, points[:, :2] > 0.5]), "%g", ",", header=header, comments="")
    options = ["--data", "both", "--labels", "side", "--set", "train.steps=5", "--out", "run"]
    scores = p2v_json("finetune", "small-segmentation", *QUICK, *options)
    for folder in ("both", "renamed"):
        assert p2v_json("eval", "run", "--data", folder)["per_part"] == pytest.approx(scores["per_part"])


def test_an_interval_does_not_depend_on_the_order_of_the_shapes():
    rows = np.random.default_rng(0).normal(size=(30, 2))
    assert resampled_interval(rows, np.mean) == resampled_interval(rows[::-1], np.mean)


def test_intervals_and_temperatures_are_the_known_ones():
    assert share_interval(20, 20) == pytest.approx([0.8389, 1], abs=1e-4)
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 4)
    assert temperature_of(logits / 3, torch.multinomial(logits.softmax(1), 1)[:, 0]) == pytest.approx(1 / 3, rel=0.06)
    sure = torch.eye(2).repeat(9, 1)
    assert (sure / temperature_of(sure, sure.argmax(1))).softmax(1).max() == pytest.approx(19 / 20, abs=0.01)


def test_one_odd_shape_does_not_make_everything_familiar():
    ordinary = torch.linspace(0.4, 0.6, 19)
    assert 0.57 < reach_of(torch.cat([ordinary, torch.tensor([5.0])])) < 0.66


def test_each_cluster_gets_a_label_before_any_gets_a_second():
    torch.manual_seed(0)
    clusters = torch.tensor([0] * 200 + [1] * 20 + [2] * 10 + [3] * 5)
    features = 10 * torch.eye(4)[clusters] + 0.1 * torch.randn(len(clusters), 4)
    assert clusters[most_typical(features, [], 4)].tolist() == [0, 1, 2, 3]
    assert clusters[most_typical(features, [0, 225], 2)].tolist() == [1, 3]


def test_label_adds_to_what_was_typed_and_never_repeats_a_shape():
    truth = flat_folder(kinds=list(PROPORTIONS), each=3)
    advice = p2v("label", "base", "scans", "--count", 3, "--out", "labels.csv", "--units", "m").stdout
    assert "--data scans --targets labels.csv --units m" in " ".join(advice.split())
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert {truth[Path(row["file"]).name] for row in rows} == set(PROPORTIONS)
    assert all(Path(row["picture"]).read_bytes().startswith(b"\x89PNG") and not row["label"] for row in rows)
    typed = "\ufeffnotes;file;label" + "".join(
        f'\r\n"hé; ok";{row["file"]};{number}' for number, row in enumerate(rows)
    )
    Path("labels.csv").write_bytes(typed.encode())
    shutil.move("scans", "moved")
    p2v("label", "base", "moved", "--count", 100, "--out", "labels.csv")
    text = Path("labels.csv").read_bytes().decode()
    assert text.startswith(typed + "\r\n")
    assert sorted(Path(line.split(";")[-2]).name for line in text.splitlines()[1:]) == list(truth)
    Path("other.csv").write_text("part,price\nbolt,3\n")
    assert "--force" in refusal("label", "base", "moved", "--out", "other.csv")


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_segmented_survey_comes_back_as_it_was_with_labels(trained, suffix):
    import pyproj

    header = laspy.LasHeader(point_format=6, version="1.4")
    header.offsets, header.scales = [512_000, 5_648_000, 0], [0.001] * 3
    header.add_crs(pyproj.CRS(25832))
    header.add_extra_dim(laspy.ExtraBytesParams("label", "uint8"))
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = (cloud() + header.offsets).T
    scan.intensity = scan.gps_time = scan.label = np.arange(200)
    scan.classification = np.where(np.arange(200) == 5, 7, 2)
    Path("in").mkdir()
    scan.write(f"in/a{suffix}")
    for _ in range(2):
        (answer,) = p2v_json("predict", trained / "segmenter", "in", "--out", "in")
    back = laspy.read(answer["output"])
    assert answer["output"] == f"in/a.parts{suffix}" and back.header.parse_crs().to_epsg() == 25832
    assert all(np.array_equal(back[name], scan[name]) for name in scan.point_format.dimension_names)
    expected = library.load(trained / "segmenter").predict(f"in/a{suffix}")[0].labels
    assert np.array_equal(back["predicted_label"], expected) and expected[5] == -1


def test_a_picture_of_parts_has_a_legend_and_the_truth_under_the_models_own_column():
    for number in range(4):
        points = box("rod", number)
        Path("rods").mkdir(exist_ok=True)
        table = np.column_stack([points, 7 + (points[:, 0] > 0.5)])
        np.savetxt(f"rods/{number}.csv", table, delimiter=",", header="x,y,z,zone", comments="")
    p2v("finetune", "small-segmentation", "--data", "rods", "--labels", "zone", *QUICK, "--set", "train.steps=2")
    p2v("plot", "parts", "runs/small-segmentation-scratch", "rods/0.csv", "--out", "parts.svg")
    drawn = Path("parts.svg").read_text()
    assert all(f"<!-- {words} -->" in drawn for words in ("0.csv: truth", "Part", "7", "8"))
