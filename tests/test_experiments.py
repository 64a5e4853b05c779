"""Fine-tuning, few-shot, evaluation, studies and reports, at toy size."""

import csv
import io
import json
import shutil
import subprocess
import time
from pathlib import Path

import lookalikes
import numpy as np
import pytest
import torch
from helpers import TEACHER, TOY, p2v, p2v_json, refusal, same_weights, save, start

import p2v as library
from p2v import recipe, tasks
from p2v.data.benchmarks import catalog
from p2v.experiments import study
from p2v.experiments.paper import paper_figures
from p2v.experiments.resolution import resolve
from p2v.tables import Figure, Table
from p2v.tasks.point2vec import Point2Vec
from p2v.tasks.pretext import MaskedPretext
from p2v.training.run import Run, runs_under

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
    p2v("pretrain", "recipes/point2vec.toml", *SHORT, *TEACHER)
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


HOLDING_OUT = ["--set", "eval.folds=0"]


def test_eval_never_scores_training_shapes(shapes):
    shutil.copytree(shapes / "train", "mine")
    scores = p2v_json("finetune", "small-classification", "--data", "mine", "--scratch", *SHORT, *HOLDING_OUT)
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
    model, ious = library.load(scores["runs"][0]), []
    for path in Path("chairs/test").iterdir():
        predicted, true = model.predict(path)[0].labels, np.load(path)[:, 3]
        overlaps = [
            ((predicted == part) & (true == part), (predicted == part) | (true == part)) for part in model.schema.parts
        ]
        ious.append(np.mean([both.sum() / either.sum() if either.any() else 1 for both, either in overlaps]))
    assert scores["count"] == 2 and scores["instance_miou"] == scores["class_miou"] == pytest.approx(
        np.mean(ious), abs=0.01
    )
    assert p2v_json("predict", scores["runs"][0], "chairs/test")[0]["label"] is None
    assert "--task segmentation" in refusal("finetune", "small-classification", "--data", "chairs", "--scratch")


@pytest.fixture(autouse=True)
def known_speed(monkeypatch):
    monkeypatch.setattr("p2v.experiments.timing.work_per_second", lambda *_: 1e11)


@pytest.mark.parametrize("name", study.PAPER_STUDIES)
def test_a_dry_run_needs_and_leaves_nothing(name):
    assert "needs data" in p2v("ablate", name, "--dry-run").stdout
    assert not list(Path().iterdir())


def test_tables_share_their_stages(benchmarks):
    assert len(p2v("ablate", "table5", "--dry-run", "--format", "csv").stdout.splitlines()) == 1 + 3 + 6
    output = p2v("ablate", "table5", *SHORT, *TEACHER).stdout
    assert "Not comparable" in output and "assumed" in output and "94.8" not in output
    assert p2v("ablate", "table3", "--dry-run", *SHORT, *TEACHER).stdout.count("finished") == 4
    p2v("ablate", "table3", *SHORT, *TEACHER)
    assert len(runs_under(Path("runs"))) == 10
    assert "already finished" in p2v("finetune", "--task", "modelnet40", *SHORT).stderr


@pytest.mark.parametrize("name", ["table1", "table7", "figure6"])
def test_every_other_kind_of_row_runs(benchmarks, name):
    rows = list(csv.reader(io.StringIO(p2v("ablate", name, *SHORT, *TEACHER, "--format", "csv").stdout)))
    record = json.loads(Path(f"runs/studies/{name}.json").read_text())
    expected = [
        [
            Run(Path("runs", cell["runs"][0])).results()[column["metric"]]
            for cell, column in zip(row["cells"], record["columns"])
        ]
        for row in record["rows"]
    ]
    np.testing.assert_allclose(
        [[float(cell) / 100 for cell in row[2:]] for row in rows if row[1] == "p2v"], expected, atol=1e-6
    )
    assert len(expected) == len(study.load(name).rows)
    if name == "figure6":
        p2v("plot", "efficiency", "--out", "efficiency.svg")
        assert "Point-MAE" in Path("efficiency.svg").read_text()


def test_shipped_studies_shrink_onto_own_data(shapes):
    assert [row.recipe.settings().teacher.target_layers for row in study.shrunk(study.load("table9")).rows] == [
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
    latex = p2v("report", "mine.toml", "--format", "latex").stdout
    assert r"{[}red{]} 50\% =1+1" in latex and r"\toprule" in latex and "paper" not in latex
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
    first = recipe.load("point2vec").settings()
    second = resolve(recipe.load("modelnet40"), first)

    def figures(pretraining=first, finetuning=second, benchmark="modelnet40"):
        chain = [(pretraining, "shapenet55"), (finetuning, benchmark)]
        return paper_figures([{"settings": settings.flat(), "benchmark": name} for settings, name in chain])

    assert figures(finetuning=second.replace({"seed": 5})) == pytest.approx(
        {"accuracy": 0.947, "voting_accuracy": 0.948}
    )
    assert figures(benchmark=None) is figures(first.resized(80)) is figures(finetuning=second.resized(15)) is None


def test_quoted_rows_and_the_papers_figures_appear_when_comparable(benchmarks, monkeypatch):
    monkeypatch.setattr("p2v.experiments.report.paper_figures", lambda lineage: {"class_miou": 0.846})
    lines = [line.split() for line in p2v("ablate", "table1", *SHORT, *TEACHER).stdout.splitlines()]
    assert ["Point-M2AE", "quoted", "84.9", "86.5"] in lines and ["point2vec", "paper", "84.6"] in lines


def test_text_stays_text_in_csv():
    table = Table("", ["file", "value"], [["=1+1", "-0.5"], ['a,"b"', "@x"]])
    assert list(csv.reader(io.StringIO(table.csv())))[1:] == [["'=1+1", "-0.5"], ['a,"b"', "'@x"]]


@pytest.mark.parametrize("job", ["pretrain", "modelnet40", "scanobjectnn", "shapenetpart", "predict", "fps"])
def test_bench_runs_each_job(job):
    figures = p2v_json("bench", job, "--steps", 1, "--batch-size", 2, *TOY, *TEACHER * (job in ("pretrain", "fps")))
    assert figures["job"] == job and figures["clouds_per_second"] * figures["step_seconds"] == pytest.approx(2)


def test_all_that_a_command_lacks_is_said_at_once(shapes):
    p2v("data", "preprocess", shapes, "--name", "mine")
    message = refusal("finetune", "--task", "modelnet40")
    assert all(words in message for words in ("modelnet40 (435 MB)", "mine (60 shapes)", "--checkpoint", "--scratch"))
    message = refusal("ablate", "table5")
    assert "p2v data download shapenet55 modelnet40 scanobjectnn-pb_t50_rs" in message and "(8.4 GB)" in message


def stages(*words):
    return [row[1] for row in csv.reader(io.StringIO(p2v("ablate", *words, "--dry-run", "--format", "csv").stdout))][1:]


@pytest.mark.parametrize(
    "more", [[], ["--seed", 3], ["--epochs", 9], ["--batch-size", 4], ["--set", "model.drop_path=0"]]
)
def test_released_weights_stay_in_use_after_any_override(more):
    names = [name.partition(",")[0] for name in stages("table3", "--released", *more)]
    assert names == ["modelnet40-scratch", "modelnet40-from-data2vec-pc", "modelnet40-from-point2vec"]


def test_released_weights_are_fine_tuned_and_never_silently_dropped(benchmarks, trained, monkeypatch):
    monkeypatch.setattr(catalog, "model_path", lambda name: trained / "backbone/checkpoint.pt")
    p2v("ablate", "table3", "--released", "--seed", 3, *SHORT)
    starts = {(run.record()["parent"] or {}).get("name") for run in runs_under(Path("runs"))}
    assert starts == {None, "data2vec-pc-shapenet"}  # the two are one file here, so the second run is the first
    for words in (["table3", "--small"], ["table3", "--set", "pretrain.seed=1"], ["faster"]):
        assert "--released" in refusal("ablate", *words, "--released")


def test_weights_that_are_yet_to_be_downloaded_are_listed_with_their_sizes():
    ahead = "p2v data download data2vec-pc-shapenet point2vec-shapenet"
    for text in (refusal("ablate", "table3", "--released"), p2v("ablate", "table3", "--released", "--dry-run").stderr):
        assert "point2vec-shapenet (435 MB)" in text and ahead in text
    catalog.model_path("point2vec-shapenet").parent.mkdir(parents=True)
    catalog.model_path("point2vec-shapenet").touch()
    assert "point2vec-shapenet" not in refusal("ablate", "table3", "--released")


def test_absurd_numbers_of_runs_are_refused_at_once():
    assert "1000" in p2v("finetune", "--task", "modelnet40", "--seeds", 10**9, status=2).stderr
    assert "1000" in p2v("ablate", "table3", "--seeds", 10**9, status=2).stderr
    Path("many.toml").write_text("seeds = 1000000000" + STUDY.replace('"blocks.toml", ', ""))
    assert "between 1 and 5,000" in refusal("ablate", "many.toml")


def test_a_sweep_is_one_line_and_its_runs_are_reported_by_what_differs(shapes):
    sweep = "seeds = 2\nsweep.mask.ratio = [0.4, 0.8]"
    Path("masks.toml").write_text(sweep + STUDY.replace('"blocks.toml", ', "") + '[[columns]]\nmetric = "seconds"')
    result = p2v("ablate", "masks.toml", "--data", shapes, *SHORT)
    assert "small, mask.ratio=0.4" in result.stdout and "paper" not in result.stdout
    rows = list(csv.DictReader(io.StringIO(p2v("report", "runs", "--format", "csv").stdout)))
    assert [(row["Runs"], row["mask.ratio"]) for row in rows] == [("2", "")] * 3 + [("1", "0.4"), ("1", "0.8")]
    pair = [run.results() for run in runs_under(Path("runs")) if "scratch" in run.folder.name]
    expected = [
        50 * sum(r["accuracy"] for r in pair),
        np.std([100 * r["accuracy"] for r in pair], ddof=1),
        sum(r["seconds"] for r in pair),
    ]
    assert [float(rows[2][key]) for key in ("%", "% std", "Seconds")] == pytest.approx(expected, abs=1e-5)
    assert "mask.ratio=0.8" in p2v("report", "runs/small-ratio-0.4", "runs/small-ratio-0.8").stdout
    p2v("plot", "curves", "masks.toml", "--out", "curves.svg")
    picture = Path("curves.svg").read_text()
    assert picture.count('id="axes_') == 2 and "Accuracy (%)" in picture and "loss" in picture


def test_a_study_under_other_settings_keeps_both_tables(shapes):
    Path("mine.toml").write_text(STUDY.replace('"small", "blocks.toml", ', ""))
    for more in ([], ["--seeds", 2], ["--set", "head.width=8"]):
        p2v("ablate", "mine.toml", "--data", shapes, *SHORT, *more)
    assert p2v("report", "mine.toml").stdout.count("Mine") == 2


def test_a_study_reports_its_overall_progress(shapes, own_study, monkeypatch):
    monkeypatch.setattr("p2v.cli.display.PLAIN_LINE_SECONDS", 0)
    said = p2v("ablate", "mine.toml", "--data", shapes, *SHORT).stderr.splitlines()
    overall = [line for line in said if line.startswith("All stages") and line.endswith("left")]
    shares = [int(line.split()[2].rstrip("%,")) for line in overall]
    assert shares == sorted(shares) and shares[0] < 20 and shares[-1] == 100


def test_the_small_overlay_keeps_what_a_table_studies():
    rows = [row.recipe.settings(307) for row in study.shrunk(study.load("table8")).rows]
    assert [row.teacher.warmup_epochs / row.train.epochs for row in rows] == pytest.approx([0.1, 0.2, 0.25, 0.375, 0.5])
    assert rows[2] == recipe.load("small").settings(307).replace({"data.name": "shapenet55"})


def test_a_new_task_needs_only_its_class_and_a_line_in_the_table(shapes, monkeypatch):
    class Centers(MaskedPretext):
        def loss(self, batch):
            centers = self.shuffled_centers(batch["points"])
            return (self.backbone(batch["points"], centers)[..., :3] - centers).square().mean()

    monkeypatch.setitem(tasks.TASKS, "centers", Centers)
    Path("mine.toml").write_text('extends = "small"\ntask = "centers"')
    assert "probe_accuracy" in p2v_json("pretrain", "mine.toml", "--data", shapes, *SHORT)
    monkeypatch.delitem(tasks.TASKS, "centers")
    assert (
        p2v_json("finetune", "small-classification", "--data", shapes, "--checkpoint", "runs/mine", *SHORT)["count"]
        == 20
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles():
    rows = [[name, Figure("7.4 ± 2.1", 7.4, 2.1)] for name in ("[a] 50%", "* b_c & ${d}~^\\", "pièce 椅子 Ω")]
    body = Table("Table #1", ["<name>", "%"], rows, ["Mean ± deviation."]).latex()
    Path("t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-interaction=nonstopmode", "t.tex"], capture_output=True)
    assert result.returncode == 0, result.stdout
