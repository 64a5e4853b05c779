"""Fine-tuning, few-shot, evaluation, studies and reports, at toy size."""

import csv
import io
import shutil
import time
from pathlib import Path

import lookalikes
import numpy as np
import pytest
import torch
from helpers import TOY, p2v, p2v_json, refusal, same_weights, save, start

from p2v import recipe
from p2v.experiments import study
from p2v.experiments.stages import starting_from
from p2v.tables import Table
from p2v.tasks.point2vec import Point2Vec
from p2v.training.run import runs_under

SHORT = [*TOY, "--epochs", 1]
STUDY = """
title = "Mine"
rows = ["small", "blocks.toml", "scratch"]
[[columns]]
recipe = "small-classification"
"""


@pytest.fixture(scope="module")
def prepared_benchmarks(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("P2V_DATA", str(root / "prepared"))
        p2v("data", "preprocess", lookalikes.everything(root / "data"))
    return root / "prepared"


@pytest.fixture
def benchmarks(prepared_benchmarks, monkeypatch):
    monkeypatch.setenv("P2V_DATA", str(prepared_benchmarks))


def test_the_default_start_is_the_point2vec_run_and_never_random_weights(benchmarks):
    command = ["finetune", "--task", "scanobjectnn", "--variant", "pb_t50_rs", *SHORT]
    message = refusal(*command)
    assert "--scratch" in message and "--checkpoint point2vec-shapenet" in message
    p2v("pretrain", "recipes/point2vec.toml", *SHORT)
    result = p2v(*command)
    assert "Starting from runs/point2vec" in result.stderr and "Not comparable" in result.stdout
    assert "87.5" not in result.stdout


def test_sizes_come_from_the_checkpoint(shapes, trained):
    command = [
        "finetune",
        "small-classification",
        "--data",
        shapes,
        "--checkpoint",
        trained / "backbone",
        "--epochs",
        1,
    ]
    p2v(*command, "--set", "data.points=64")
    assert runs_under(Path("runs"))[0].record()["settings"]["model.dim"] == 16
    assert "model.dim=16, not 32" in refusal(*command, "--set", "model.dim=32")


def test_seeds_give_mean_and_deviation(shapes):
    command = ["finetune", "small-classification", "--data", shapes, "--scratch", *SHORT, "--out", "many"]
    scores = p2v_json(*command, "--seeds", 3)
    each = [run.results()["accuracy"] for run in runs_under(Path("many"))]
    assert (scores["accuracy"], scores["accuracy_std"]) == pytest.approx((np.mean(each), np.std(each, ddof=1)))
    assert not same_weights("many/seed0", "many/seed1")
    p2v("plot", "curves", "many", "--out", "curves.svg")
    assert "3 runs" in Path("curves.svg").read_text()


def test_fewshot_says_which_folds_it_used(benchmarks, shapes):
    command = ["fewshot", "--way", 2, "--shot", 3, "--folds", 2, "--scratch", *SHORT]
    assert [p2v_json(*command)[key] for key in ("folds", "count")] == ["published", 8]
    drawn = p2v_json(*command, "--data", shapes)
    assert (drawn["folds"], drawn["count"], len(drawn["runs"])) == ("drawn", 4, 2)
    classes = [torch.load(Path(run, "checkpoint.pt"))["schema"]["classes"] for run in drawn["runs"]]
    assert classes[0] != classes[1]
    assert "Lower --way or --shot" in refusal(*command, "--data", shapes, "--shot", 9)


@pytest.mark.parametrize(("name", "key"), [("classifier", "accuracy"), ("segmenter", "instance_miou")])
def test_eval_repeats_the_runs_score_and_matches_classes_by_name(shapes, trained, name, key):
    expected = runs_under(trained / name)[0].results()
    assert p2v_json("eval", trained / name, "--data", shapes)[key] == pytest.approx(expected[key])
    for kept in ("vase", "chair"):
        shutil.copytree(shapes / "test" / kept, Path("subset", kept.title()))
    scores = p2v_json("eval", trained / name, "--data", "subset")
    assert scores["count"] == 4
    assert scores["per_class"] == pytest.approx({kept: expected["per_class"][kept] for kept in ("chair", "vase")})
    Path("subset/Vase").rename("subset/urn")
    assert "urn" in refusal("eval", trained / name, "--data", "subset")


def test_eval_never_scores_training_shapes(shapes):
    shutil.copytree(shapes / "train", "mine")
    scores = p2v_json("finetune", "small-classification", "--data", "mine", "--scratch", *SHORT)
    save("mine/mug/new.npy", np.load(shapes / "test/mug/mug_000.npy"))
    assert p2v_json("eval", scores["runs"][0], "--data", "mine", "--votes", 3)["count"] == scores["count"] + 1
    shutil.copytree("mine", "declared/test")
    assert p2v_json("eval", scores["runs"][0], "--data", "declared")["count"] == scores["count"] + 1
    shutil.copytree(shapes / "test", "declared/train")
    further = ["finetune", "small-classification", "--data", "declared", "--checkpoint", scores["runs"][0], *SHORT]
    assert p2v_json(*further, "--up", "y")["count"] == scores["count"] + 1


def test_segmentation_without_categories_and_with_any_label_values(shapes):
    for path in shapes.glob("*/chair/*.npy"):
        save(Path("chairs", path.parts[-3], path.name), np.load(path) * [1, 1, 1, 100])
    scores = p2v_json("finetune", "small-segmentation", "--data", "chairs", "--scratch", *SHORT)
    assert scores["count"] == 2 and 0 < scores["instance_miou"] == scores["class_miou"] < 1
    assert p2v_json("predict", scores["runs"][0], "chairs/test")[0]["label"] is None
    assert "--task segmentation" in refusal("finetune", "small-classification", "--data", "chairs", "--scratch")


@pytest.mark.parametrize("name", study.PAPER_STUDIES)
def test_a_dry_run_needs_and_leaves_nothing(name):
    assert "needs data" in p2v("ablate", name, "--dry-run").stdout
    assert not list(Path().iterdir())


def test_tables_share_their_stages(benchmarks):
    assert len(p2v("ablate", "table5", "--dry-run", "--format", "csv").stdout.splitlines()) == 1 + 3 + 6
    output = p2v("ablate", "table5", *SHORT).stdout
    assert "Not comparable" in output and "assumed" in output and "94.8" not in output
    assert p2v("ablate", "table3", "--dry-run", *SHORT).stdout.count("finished") == 4
    p2v("ablate", "table3", *SHORT)
    assert len(runs_under(Path("runs"))) == 10
    assert "already finished" in p2v("finetune", "--task", "modelnet40", *SHORT).stderr


@pytest.mark.parametrize("name", ["table1", "table7", "figure6"])
def test_every_other_kind_of_row_runs(benchmarks, name):
    rows = list(csv.reader(io.StringIO(p2v("ablate", name, *SHORT, "--format", "csv").stdout)))
    ours = [row for row in rows if row[1] == "p2v"]
    assert len(ours) == len(study.load(name).rows) and all(0 <= float(cell) <= 100 for row in ours for cell in row[2:])
    if name == "figure6":
        p2v("plot", "efficiency", "--out", "efficiency.svg")
        assert "Point-MAE" in Path("efficiency.svg").read_text()


def test_shipped_studies_shrink_onto_own_data(shapes):
    assert [row.settings.teacher.target_layers for row in study.shrunk(study.load("table9")).rows] == [
        1,
        1,
        2,
        3,
        4,
    ]
    header = p2v("ablate", "table6", "--small", "--data", shapes, *SHORT, "--format", "csv").stdout.splitlines()[0]
    assert header == "Row,Source,Accuracy with voting,Accuracy"
    p2v("plot", "curves", "table6")
    assert "is a file" in refusal("report", next(Path("runs").glob("*/results.json")))


def test_own_columns_of_one_title_stay_apart():
    Path("two.toml").write_text(STUDY.replace('"blocks.toml", ', "") + '[[columns]]\nrecipe = "classification"\n')
    assert len(study.on_data(study.load("two.toml"), "parts").columns) == 2


def test_a_study_of_few_shot_folds(shapes):
    Path("few.toml").write_text(
        STUDY.replace('"blocks.toml", ', "") + "folds = 2\nset.data = { way = 3, labels_per_class = 2 }"
    )
    assert "±" in p2v("ablate", "few.toml", "--data", shapes, *SHORT).stdout
    assert {run.results()["count"] for run in runs_under(Path("runs")) if "fold" in run.folder.name} == {6}


@pytest.fixture
def own_study():
    Path("mine.toml").write_text(STUDY)
    Path("blocks.toml").write_text('extends = "small"\nmask.strategy = "block"\nrow.label = "[red] 50% =1+1"')


def test_a_failed_row_does_not_lose_the_others(shapes, own_study, monkeypatch):
    command, real = ["ablate", "mine.toml", "--data", shapes, *SHORT], Point2Vec.loss
    with monkeypatch.context() as patch:
        patch.setattr(
            Point2Vec,
            "loss",
            lambda task, batch: real(task, batch) / (task.settings.mask.strategy == "random"),
        )
        assert "[red] 50% =1+1 failed" in p2v(*command, status=1).stdout
    assert p2v(*command).stderr.count("already finished") == 3
    assert r"{[}red{]} 50\% =1+1" in p2v("report", "mine", "--format", "latex").stdout
    assert r"| \[red\] 50% =1+1 |" in p2v("report", "--format", "markdown").stdout


def test_a_killed_study_ends_with_the_same_table(shapes, own_study):
    command = ["ablate", "mine.toml", "--data", shapes, *TOY, "--epochs", 4]
    process = start(*command)
    while len(list(Path("runs").glob("*/run.json"))) < 3 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert "to do" in p2v("report").stdout
    assert p2v(*command).stdout == p2v(*command, "--out", "whole").stdout


def test_a_wrong_study_names_the_key():
    Path("mine.toml").write_text(STUDY.replace('"blocks.toml", ', "").replace("recipe =", "recipy ="))
    assert "recipy. The nearest valid one is recipe" in refusal("ablate", "mine.toml")


def test_the_papers_figure_needs_the_papers_data_and_settings():
    first = recipe.load("point2vec")
    second = starting_from(recipe.load("modelnet40"), first)

    def figures(pretraining=first, finetuning=second, benchmark="modelnet40"):
        chain = [(pretraining, "shapenet55"), (finetuning, benchmark)]
        return study.paper_figures([{"settings": settings.flat(), "benchmark": name} for settings, name in chain])

    assert figures(finetuning=second.replace({"seed": 5})) == pytest.approx(
        {"accuracy": 0.947, "voting_accuracy": 0.948}
    )
    assert figures(benchmark=None) is figures(first.resized(80)) is figures(finetuning=second.resized(15)) is None


def test_quoted_rows_and_the_papers_figures_appear_when_comparable(benchmarks, monkeypatch):
    monkeypatch.setattr("p2v.experiments.report.paper_figures", lambda lineage: {"class_miou": 0.846})
    lines = [line.split() for line in p2v("ablate", "table1", *SHORT).stdout.splitlines()]
    assert ["Point-M2AE", "quoted", "84.9", "86.5"] in lines and ["point2vec", "paper", "84.6"] in lines


def test_text_stays_text_in_csv():
    table = Table("", ["file", "value"], [["=1+1", "-0.5"], ['a,"b"', "@x"]])
    assert list(csv.reader(io.StringIO(table.csv())))[1:] == [["'=1+1", "-0.5"], ['a,"b"', "'@x"]]


@pytest.mark.parametrize("job", ["pretrain", "modelnet40", "scanobjectnn", "shapenetpart", "predict", "fps"])
def test_bench_runs_each_job(job):
    figures = p2v_json("bench", job, "--steps", 1, "--batch-size", 2, *TOY)
    assert figures["job"] == job and figures["clouds_per_second"] > 0 < figures["peak_memory_bytes"]
