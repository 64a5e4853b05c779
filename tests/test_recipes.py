import random
from pathlib import Path

import pytest
from helpers import p2v, p2v_json, refusal

from p2v import P2VError, recipe
from p2v.experiments import study
from p2v.experiments.resolution import refuse_ignored, resolve
from p2v.settings import FIELDS, Settings

BACKBONE = {
    "model.depth": 12,
    "model.dim": 384,
    "model.heads": 6,
    "model.tokenizer_width": 128,
    "model.patch_size": 32,
}
COMMON = {**BACKBONE, "train.optimizer": "adamw", "train.weight_decay": 0.05, "data.fraction": 1}
TABLE_10 = {
    **COMMON,
    **{"train.epochs": 800, "train.warmup_epochs": 80, "mask.strategy": "random", "mask.ratio": 0.65},
    **{"teacher.tau_start": 0.9998, "teacher.tau_end": 0.99999, "teacher.warmup_epochs": 200},
    **{"teacher.target_layers": 6, "data.points": 1024, "model.patches": 64, "mask.count": 1},
}
TABLE_11 = {
    **COMMON,
    **{"train.epochs": 150, "train.batch_size": 32, "train.learning_rate": 3e-4, "train.warmup_epochs": 10},
    **{"model.drop_path": 0.2, "train.frozen_epochs": 100, "head.width": 256, "head.dropout": 0.5},
    "head.label_smoothing": 0.2,
}
TABLE_12 = {
    **COMMON,
    **{"train.epochs": 300, "train.batch_size": 16, "train.learning_rate": 2e-4, "train.warmup_epochs": 10},
    **{"data.points": 2048, "model.patches": 128, "head.dropout": 0.5, "head.label_smoothing": 0},
    **{"model.drop_path": 0.1, "train.frozen_epochs": 0},
}
EXPECTED = {
    "point2vec": {**TABLE_10, "train.learning_rate": 1e-3, "train.batch_size": 512, "decoder.depth": 4},
    "data2vec-pc": {**TABLE_10, "train.learning_rate": 2e-3, "train.batch_size": 2048, "decoder.depth": 0},
    "modelnet40": {**TABLE_11, "data.points": 1024, "model.patches": 64, "augment.rotate": False},
    "scanobjectnn": {**TABLE_11, "data.points": 2048, "model.patches": 128, "augment.rotate": True},
    "fewshot": {**TABLE_11, "train.learning_rate": 1e-3, "train.frozen_epochs": 0},
    "shapenetpart": TABLE_12,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_recipes_hold_the_papers_values(name):
    flat = recipe.load(f"recipes/{name}.toml").settings().flat()
    assert {key: flat[key] for key in EXPECTED[name]} == EXPECTED[name]


def test_from_scratch_raises_the_rate_and_freezes_nothing():
    train = resolve(recipe.load("modelnet40"), None).train
    assert (train.learning_rate, train.frozen_epochs) == (1e-3, 0)
    Path("gentle.toml").write_text('extends = "modelnet40"\ntrain.learning_rate = 1e-4')
    assert resolve(recipe.load("gentle.toml"), None).train.learning_rate == 1e-4


@pytest.mark.parametrize("name", recipe.shipped_names())
def test_every_shipped_file_loads(name):
    table = recipe.read_toml(recipe.find(name))
    if "columns" in table:
        loaded = study.load(name)
        assert all(len(row.about.paper) in (0, len(loaded.columns)) for row in loaded.rows)
        assert len(study.shrunk(loaded).rows) == len(loaded.rows)
    elif not table.get("row", {}).get("scratch"):
        refuse_ignored(recipe.load(name))
        assert resolve(recipe.load(name), None, shapes=9840).train.steps == 0


@pytest.mark.parametrize(
    ("name", "keys"),
    [("table5", None), ("table6", "mask."), ("table8", "teacher.warm"), ("table9", "teacher.target")],
)
def test_rows_differ_only_in_what_their_table_studies(name, keys):
    base, rows = recipe.load("point2vec").settings().flat(), study.load(name).rows
    assert len({row.recipe.settings() for row in rows}) == len(rows)
    changed = {key for row in rows for key, value in row.recipe.settings().flat().items() if base[key] != value}
    assert all(key.startswith(keys or ("mask.shown", "decoder.depth", "train.")) for key in changed)


def test_the_papers_figures_are_the_papers(shared):
    lines = (shared / "paper.txt").read_text().splitlines()
    for name in study.PAPER_STUDIES[:9]:
        loaded = study.load(name)
        for row in [*(row.about for row in loaded.rows), *loaded.quoted]:
            figures = [f"{value:.1f}" for value in row.paper if value == value]
            assert any(_in_order(figures, line) for line in lines if "\t" in line), (name, row.label)


def _in_order(words, line):
    return not words or (words[0] in line and _in_order(words[1:], line.partition(words[0])[2]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mask.ratoi = 0.5", "mask.ratoi. The nearest valid one is mask.ratio"),
        ("epochs = 3", "train.epochs"),
        ("mask.ratio = 65", "write mask.ratio=0.65"),
        ("mask.ratio = nan", "must lie between"),
        ("mask.ratio = 0.001", "must mask some"),
        ("train.epochs = 'many'", "must be a whole number"),
        ("train.epochs = true", "must be a whole number"),
        ("train.epochs = 5", "--epochs shortens both"),
        ("mask.strategy = 'blok'", "one of random, block"),
        ("model.heads = 5", "must divide model.dim=384"),
        ("extends = 'smal'", "nearest shipped one is small"),
        ("extends = 'other'", "circle"),
        ("extends = ['a']", "names one recipe"),
        ("[mask", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_recipe_fails_before_any_work(text, expected):
    Path("mine.toml").write_text(text)
    Path("other.toml").write_text("extends = 'mine'")
    message = refusal("pretrain", "mine.toml")
    assert "mine.toml" in message and expected in message
    assert not Path("runs").exists()


def test_nesting_has_a_limit():
    for number in range(40):
        Path(f"r{number}.toml").write_text(f"extends = 'r{number + 1}'" if number < 39 else "seed = 7")
    assert recipe.load("r20").settings().seed == 7
    with pytest.raises(P2VError, match="deeper than 32"):
        recipe.load("r0").settings()


def test_a_recipe_may_share_the_name_of_its_shipped_parent_and_come_from_notepad():
    Path("small.toml").write_bytes(b"\xef\xbb\xbfextends = 'small'\r\nseed = 3\r\n")
    assert (recipe.load("small").settings().seed, recipe.load("small").settings().model.dim) == (3, 128)


@pytest.mark.parametrize("seed", range(10))
def test_the_last_word_wins(seed):
    draw, expected = random.Random(seed), Settings().flat()
    keys = ["mask.ratio", "head.dropout", "model.drop_path", "teacher.tau_start", "data.fraction"]
    for level in range(4):
        layer = {key: round(draw.uniform(0.1, 0.8), 3) for key in draw.sample(keys, 2)}
        lines = [f"{key} = {value}" for key, value in layer.items()]
        Path(f"l{level}.toml").write_text("\n".join([f"extends = 'l{level - 1}'"] * bool(level) + lines))
        expected |= layer
    assert recipe.load("l2").changed(recipe.parse_assignments(lines)).settings().flat() == expected
    assert expected.keys() == FIELDS.keys()


def test_epochs_scale_the_warm_ups_and_freezing():
    short = recipe.load("modelnet40").changed({}, epochs=15).settings()
    assert (short.train.warmup_epochs, short.train.frozen_epochs) == (1, 10)
    assert recipe.load("point2vec").changed({}, epochs=8).settings().teacher.warmup_epochs == 2


@pytest.mark.parametrize(("shapes", "epochs"), [(9840, 15), (320, 460)])
def test_a_length_that_the_user_gives_means_what_it_says(shapes, epochs):
    Path("mine.toml").write_text('extends = "small"\ntrain.warmup_epochs = 5')
    for given in (recipe.load("mine.toml"), recipe.load("small").changed({"train.warmup_epochs": 5})):
        settings = resolve(given, None, shapes)
        assert (settings.train.epochs, settings.train.warmup_epochs) == (epochs, 5)
        assert settings.teacher.warmup_epochs == pytest.approx(epochs / 4)  # inherited, so in proportion
    assert resolve(
        recipe.load("small").changed({"train.epochs": 10}), None, shapes
    ).train.warmup_epochs == pytest.approx(1)


def test_a_classifier_is_not_told_apart_by_a_teacher(shapes):
    command = ["finetune", "small-classification", "--scratch", "--data", shapes, "--dry-run"]
    (stage,) = p2v_json(*command, "--set", "model.dim=8", "--set", "train.steps=500")
    assert (stage["settings"]["train.epochs"], stage["settings"]["teacher.warmup_epochs"]) == (500, 200)
    shown = p2v(*command, "--set", "model.dim=8").stdout
    assert "teacher" not in shown and "train.warmup_epochs" in shown and "About" in shown
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["pretrain", "point-mae"], "mask.count=2"),
        (["pretrain", "point-mae"], "mask.shown_to_student=true"),
        (["pretrain", "point-mae"], "decoder.attends_to=visible"),
        (["pretrain", "point-mae"], "teacher.tau_start=0.9"),
        (["pretrain", "small"], "head.width=8"),
        (["finetune", "small-classification", "--scratch"], "mask.ratio=0.65"),
        (["finetune", "small-segmentation", "--scratch"], "eval.votes=3"),
        (["ablate", "table1"], "eval.votes=3"),
        (["finetune", "--task", "modelnet40"], "train.scratch_learning_rate=0.1"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(words, key):
    assert f"would ignore {key.partition('=')[0]}" in refusal(*words, "--set", key)


def test_settings_of_few_shot_learning_go_only_with_it():
    fewshot = ["fewshot", "--way", 2, "--shot", 1, "--scratch"]
    assert "would be ignored in few-shot" in refusal(*fewshot, "--set", "data.holdout=0.5")
    assert "would be ignored outside few-shot" in refusal("pretrain", "small", "--set", "data.fold=3")


def test_another_tasks_sections_may_be_inherited_but_not_half_of_one():
    Path("fine.toml").write_text('extends = "small"\ntask = "point_mae"')
    assert "Not prepared" in refusal("pretrain", "fine.toml")
    Path("wrong.toml").write_text('extends = "small-fast"\ntask = "point_mae"')
    assert "would ignore mask.count" in refusal("pretrain", "wrong.toml")


def test_recipes_and_studies_are_listed():
    rows = [line.split(maxsplit=2) for line in p2v("recipes").stdout.splitlines()]
    assert ["point-mae", "point_mae", "Point-MAE on the same backbone, for Figure 6"] in [
        [*map(str.strip, row)] for row in rows
    ]
    assert {row[0] for row in rows if row} >= {"small-classification", *study.PAPER_STUDIES}


def test_few_shapes_get_few_health_checks_unless_asked():
    short = recipe.load("point2vec").changed({}, epochs=32)
    assert resolve(short, None, shapes=64).eval.every_epochs == 25
    assert resolve(short, None, shapes=41_952).eval.every_epochs == 2
    assert resolve(short.changed({"eval.every_epochs": 1}), None, shapes=64).eval.every_epochs == 1
