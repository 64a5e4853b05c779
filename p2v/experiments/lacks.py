"""Everything that a plan lacks, said at once, with what is already here and would serve."""

import importlib.util
from contextlib import suppress
from pathlib import Path

from p2v import recipe, tasks
from p2v.data import shelf
from p2v.data.benchmarks import catalog
from p2v.data.naming import describe_missing, exists
from p2v.data.splits import Subset
from p2v.data.store import Store
from p2v.errors import P2VError, extra_command
from p2v.experiments.resolution import task_of
from p2v.experiments.stage import Stage
from p2v.inference import locating
from p2v.progress import notice
from p2v.training.run import RUNS, defining, runs_under

NO_START = "\0"  # stands for the paper's pre-training while there is none


def default_start() -> str:
    """The finished run of the point2vec recipe: the paper's own if there is one, else the newest."""
    runs = [run for run in runs_under(RUNS) if run.finished and run.record()["name"] == "point2vec"]
    if not runs:
        return NO_START
    paper = defining(recipe.shipped("point2vec").settings())
    run = max(runs, key=lambda run: (defining(run.settings()) == paper, run.checkpoint.stat().st_mtime))
    notice(f"Starting from {run.folder}, the finished run of recipes/point2vec.toml.")
    return str(run.folder)


def describe_lacks(stages: list[Stage], root: Path) -> str:
    absent = {stage.data: stage for stage in stages if not exists(stage.data)}
    benchmarks = [name for name in absent if name in catalog.content()["data"]]
    lacks = [describe_missing(name) for name in absent if name not in benchmarks]
    lacks += [_benchmarks(benchmarks)] if benchmarks else []
    if absent and (names := _prepared_for([task_of(stage.recipe) for stage in absent.values()])):
        lacks.append(f"Already prepared, and fit for --data: {', '.join(names)}.")
    for start in dict.fromkeys(stage.start for stage in stages if isinstance(stage.start, str)):
        if start == NO_START:
            lacks.append(_starts(root))
        elif not locating.exists(start):
            lacks.append(f"There is no model {start}. Pass base, a run, a checkpoint, or a name from: p2v data list")
    return "\n".join(lacks)


def describe_downloads(stages: list[Stage]) -> str:
    """Released weights do not hold a plan up, but a machine that is offline needs them beforehand."""
    starts = dict.fromkeys(stage.start for stage in stages if isinstance(stage.start, str))
    if not (names := [start for start in starts if locating.needs_download(start)]):
        return ""
    return f"Downloaded when first needed: {_with_sizes(names)}. Or now, with:\n  p2v data download {' '.join(names)}"


def _with_sizes(names: list[str]) -> str:
    return ", ".join(f"{name} ({_size(catalog.entries()[name]['megabytes'])})" for name in names)


def _size(megabytes: float) -> str:
    return f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{megabytes:.0f} MB"


def _benchmarks(names: list[str]) -> str:
    entries = [catalog.entries()[name] for name in names]
    commands = [f"p2v data download {' '.join(names)}"]
    on_drive = any("drive.google.com" in str(file["mirrors"][0]) for entry in entries for file in entry["files"])
    if on_drive and not importlib.util.find_spec("gdown"):
        commands.insert(0, extra_command("drive"))
    opening = f"Not prepared yet: {_with_sizes(names)}. Get that with:"
    return "\n  ".join([opening, *commands]) + "\nor pass --data FOLDER."


def _prepared_for(needs: list[type[tasks.Task]]) -> list[str]:
    names = []
    for path in shelf.declared():
        with suppress(P2VError):
            store = Store(path)
            for task in needs:
                task.usable(Subset.of(store, "train")[:0])  # which refuses data without its labels
            if "train" in store.splits:
                names.append(
                    f"{store.name if store.is_named else store.provenance.source} ({len(store.sizes):,} shapes)"
                )
    return names[:8]


def _starts(root: Path) -> str:
    finished = [run for run in runs_under(root) if run.finished]
    backbones = [str(run.folder) for run in finished if not tasks.kind_of(run.settings()).targets]
    released = catalog.entries()["point2vec-shapenet"]["megabytes"]
    state = "downloaded" if catalog.model_path("point2vec-shapenet").exists() else f"a download of {_size(released)}"
    choices = [(f"--checkpoint {folder}", "your own") for folder in backbones[:4]]
    choices = choices or [("--checkpoint runs/NAME", "your own, from: p2v pretrain RECIPE")]
    choices += [
        ("--checkpoint point2vec-shapenet", f"the authors' weights ({state})"),
        ("--checkpoint base", "the small built-in model"),
        ("--scratch", "random weights"),
    ]
    lines = [f"  {option:33} {meaning}" for option, meaning in choices]
    return "\n".join(
        [f"There is no finished run of recipes/point2vec.toml under {RUNS}/. Choose where to start:", *lines]
    )
