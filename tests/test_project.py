"""The shape of the project: imports, help, the wheel, stored formats and disks."""

import ast
import io
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import laspy
import numpy as np
import pytest
import typer
from helpers import ROOT, TOY, cloud, p2v, p2v_json, refusal, same_weights, start
from rich.console import Console

import p2v as library
from p2v import recipe, settings
from p2v.cli import app, display
from p2v.training.run import Run

LAYERS = [
    ["errors", "progress", "tables"],
    ["files", "settings", "distributed", "cards"],
    ["recipe", "hardware", "outputs"],
    ["geometry"],
    ["data"],
    ["models"],
    ["fast"],
    ["tasks"],
    ["training"],
    ["inference"],
    ["experiments"],
    ["plots"],
    ["cli"],
]
STORED = ROOT / "tests/format_1"


def test_imports_point_downward_and_only_the_command_line_prints():
    height = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "p2v").rglob("*.py"):
        own = Path(path.relative_to(ROOT / "p2v").parts[0]).stem
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if own in height else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                    assert own == "cli" or top not in ("rich", "typer"), path
                    if top == "p2v" and rest[0] not in (own, "__version__"):
                        assert height[rest[0]] < height[own], f"{path} imports {rest[0]}"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "p2v", "--help"]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in imported and not {"torch", "numpy", "h5py"} & imported


def commands(command, words=()):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*words, name))


@pytest.mark.parametrize("words", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_every_help_has_an_example(words):
    assert " ".join(["Example: p2v", *words]) in p2v(*words, "--help").stdout


def test_an_option_that_is_its_own_metavar_is_named():
    """Typer 0.27 would spell it in capitals."""
    for path in (ROOT / "p2v/cli").glob("*.py"):
        declared = re.findall(r'(\w+)(?::| =) Annotated\[[^\]]*?Option\(\s*metavar="(\w+)"', path.read_text("utf-8"))
        assert [name for name, metavar in declared if name.upper() == metavar] == [], path


def test_a_narrow_terminal_wraps_prose_at_words_and_leaves_commands_whole(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=24, height=24)
    monkeypatch.setattr(display, "_errors", terminal)
    display.fail("This study needs data [now].\n  p2v data download scanobjectnn")
    lines = [line.rstrip() for line in terminal.file.getvalue().splitlines()]
    assert lines == ["Error: This study needs", "data [now].", "  p2v data download scanobjectnn"]


def test_every_setting_is_documented():
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    assert [key for key in settings.FIELDS if f"`{key}`" not in page] == []


def test_the_wheel_runs_the_demo_without_the_checkout_or_any_extra():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("point2vec-*.whl"))) as wheel:
        wheel.extractall("site")
    assert len(list(Path("site/p2v/recipes").rglob("*.toml"))) == len(list(recipe.SHIPPED.rglob("*.toml")))
    assert not [path for path in Path("site").rglob("*.py") if path.stem in ("plain", "compare", "gpu_check")]
    for extra in ("trimesh", "plyfile", "pypcd4", "laspy", "matplotlib", "onnx", "onnxscript", "gdown", "triton"):
        Path(f"site/{extra}.py").write_text("raise ImportError")
    script = "from p2v import cli; cli.demo.SHAPES_PER_CLASS.update(train=6, test=2); print(cli.__file__); cli.main()"
    command = [sys.executable, "-c", script, "demo", "--set", "train.steps=4"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": "site"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(words in result.stdout for words in ("site", "Linear probe", "labels per class"))


def test_format_version_1_opens_and_resumes():
    """Never regenerate tests/format_1: it stands for what users have on disk."""
    shutil.copytree(STORED, "old")
    expected = np.load("old/expected.npz")
    assert np.allclose(library.load("old/finished").embed(expected["cloud"]), expected["embedding"], atol=1e-4)
    assert p2v_json("eval", "old/finished", "--data", "old/store.h5")["count"] == 4
    assert "old/finished" in p2v("report", "old").stdout
    assert p2v_json("search", "old/collection.npz", "old/shape.npy", "--model", "old/finished")[0]["matches"]
    assert "Resuming" in p2v("pretrain", "old/stopped.toml", "--data", "old/store.h5", "--out", "old/stopped").stderr


def test_a_run_of_format_version_1_resumes_though_its_recipe_has_changed():
    shutil.copytree(STORED / "stopped", "runs/stopped")
    shutil.copy(STORED / "store.h5", ".")
    Path("stopped.toml").write_text((STORED / "stopped.toml").read_text().replace("epochs = 4", "epochs = 9"))
    assert "such as train.epochs=4" in p2v("pretrain", "stopped.toml", "--data", "store.h5").stderr
    assert Run(Path("runs/stopped")).results()["epoch"] == 4


@pytest.mark.parametrize("limit", [20_000, 140_000])  # within preparing, and within a checkpoint
def test_a_full_disk_loses_nothing(shapes, limit):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    command = ["pretrain", "small", "--data", shapes / "train/mug" if limit > 10**5 else shapes, *TOY, "--epochs", 2]
    process = start(*command, "--out", "run", preexec_fn=small_disk)
    errors = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in errors and "Free some space" in errors
    assert not list(Path().rglob("*.tmp"))
    p2v(*command, "--out", "run")
    p2v(*command, "--out", "fresh")
    assert same_weights("run", "fresh")


def test_a_read_only_folder_is_named(shapes, trained, monkeypatch):
    real = Path.open

    def guarded(path, mode="r", *args, **options):  # permissions mean nothing to root, as which CI runs
        if "locked" in path.parts and set(mode) & set("wa+"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", guarded)
    assert "--out" in refusal("pretrain", "small", "--data", shapes, *TOY, "--out", "locked")
    assert "locked/slim.pt: Permission denied" in refusal("export", trained / "backbone", "--out", "locked/slim.pt")


def test_oversized_input_is_refused_under_a_memory_cap():
    Path("big").mkdir()
    with Path("big/huge.npy").open("wb") as file:  # sparse, so it takes no space
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (201 * 10**6, 3)})
        file.truncate(file.tell() + 201 * 10**6 * 6)
    Path("big/huge.ply").write_text("ply\nformat ascii 1.0\nelement vertex 900000000\nend_header\n")
    with h5py.File("big/hollow.h5", "w") as file:
        file.create_dataset("points", (170 * 10**6, 3), "f8", chunks=True)
    header = laspy.LasHeader(point_format=3)
    scan = laspy.LasData(header)
    scan.xyz = cloud()
    scan.write("big/boast.laz")
    with Path("big/boast.laz").open("rb+") as file:
        file.seek(107)  # the number of points
        file.write((199 * 10**6).to_bytes(4, "little"))
    np.save("big/fine.npy", cloud())
    cap = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))}
    process = start("data", "preprocess", "big", env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}, **cap)
    said = process.communicate()[1]
    assert (
        said.count("the limit is 200,000,000") == 2 and "boast.laz is cut short" in said and "hollow.h5 claims" in said
    )
