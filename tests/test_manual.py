"""The manual's `sh` and `python` blocks, in order, with every recipe shrunk to a toy."""

import re
import shlex
import shutil
from pathlib import Path

import lookalikes
import numpy as np
import pytest
import trimesh
from helpers import ROOT, TOY_SETTINGS, p2v, save

from p2v import recipe
from p2v.data.benchmarks import download
from p2v.experiments.resolution import task_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def toy_world(shapes, monkeypatch):
    real = recipe.load

    def load(name, children=()):
        loaded = real(name, children)
        if children:
            return loaded
        toy = {**TOY_SETTINGS, "head.width": 16, "teacher.target_layers": 2}
        used = {key: value for key, value in toy.items() if not key.startswith(task_of(loaded).ignored)}
        return recipe.Recipe(loaded.name, (*loaded.layers, recipe.Layer("toy", used, epochs=1, is_recipe=True)))

    def fetch(name):
        return Path("data")

    monkeypatch.setattr(recipe, "load", load)
    monkeypatch.setattr(download, "fetch", fetch)
    monkeypatch.setattr("p2v.cli.data._agree", lambda *_: None)
    lookalikes.everything(Path("data"))
    lookalikes.fewshot(Path("data"), way=10, shot=10, folds=1)
    for folder in shapes.glob("*/*"):
        shutil.copytree(folder, Path("parts", folder.name, folder.parent.name))
    Path("library").mkdir()
    for name, extents in (("library/a", (1, 2, 3)), ("library/b", (1, 2, 4)), ("new-bracket", (3, 1, 2))):
        trimesh.creation.box(extents).export(f"{name}.stl")
    scans = {f"scans/{path.name}": path for path in sorted(shapes.glob("train/[bc][eh]*/*"))}
    for name, path in scans.items():
        save(name, np.load(path)[:, :3])
    Path("labels.csv").write_text(
        "file,label\n" + "".join(f"{name},{path.parent.name}\n" for name, path in scans.items())
    )
    Path("heights.csv").write_text("file,height\n" + "".join(f"{name},{row}\n" for row, name in enumerate(scans)))
    for split in ("train", "test"):
        shutil.copytree(shapes / split / "airplane", Path("cars", split))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, toy_world):
    namespace, ran = {}, 0
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, namespace)
        elif language == "toml":
            Path(text.split()[1]).write_text(text)  # its first line is a comment with its name
        for words in (shlex.split(line, comments=True) for line in text.splitlines() if line.startswith("p2v ")):
            p2v(*words[1:], *["--folds", 1] * (words[1] == "fewshot"), *["--seeds", 1] * (words[1] == "ablate"))
            ran += 1
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
