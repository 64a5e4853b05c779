"""What MODEL means: a run folder, a checkpoint file, `base`, or the name of a released model."""

import dataclasses
from pathlib import Path

from p2v import recipe
from p2v.data.benchmarks import catalog
from p2v.errors import P2VError
from p2v.progress import notice
from p2v.training.checkpoint import Checkpoint
from p2v.training.run import Run, runs_under

BASE = "base"
BASE_FILE = Path(__file__).parent.parent / "base.pt"


def is_name(model: str | Path) -> bool:
    """Whether a model goes by its name. A folder of other things that is called `base` hides nothing."""
    path = Path(model)
    if str(model) == BASE:
        return not path.is_file() and not Run(path).checkpoint.is_file()
    return str(model) in catalog.content()["models"] and not path.exists()


def exists(model: str | Path) -> bool:
    return is_name(model) or Path(model).expanduser().exists()


def needs_download(model: str) -> bool:
    return model != BASE and is_name(model) and not catalog.model_path(model).exists()


def read_model(model: str | Path) -> Checkpoint:
    path, names = Path(model).expanduser(), ", ".join([BASE, *catalog.content()["models"]])
    if is_name(model):
        return Checkpoint.read(BASE_FILE) if str(model) == BASE else _released(str(model))
    if not path.exists():
        raise P2VError(f"There is no model {model}. Pass a run folder, a checkpoint, or one of: {names}")
    if path.is_dir():
        if not Run(path).checkpoint.is_file():
            inside = [str(run.folder) for run in runs_under(path) if run.checkpoint.is_file()]
            remedy = f"Pass one of its runs, such as {inside[0]}" if inside else "Train it first"
            raise P2VError(f"{path} has no checkpoint. {remedy}.")
        path = Run(path).checkpoint
    checkpoint = Checkpoint.read(path)
    if checkpoint.training and not Run(path.parent).finished:
        notice(f"{model} is unfinished: these are its weights at step {checkpoint.training['step']:,}.")
        return dataclasses.replace(checkpoint, lineage=[{**entry, "benchmark": None} for entry in checkpoint.lineage])
    return checkpoint


def _released(name: str) -> Checkpoint:
    entry = catalog.entries()[name]
    if needs_download(name):
        from p2v.data.benchmarks.download import fetch

        notice(f"Downloading {name}. {catalog.content()['terms'][entry['terms']]['text']}")
        fetch(name)
    checkpoint = Checkpoint.read(catalog.model_path(name), is_released=True)
    if "recipe" not in entry:
        return checkpoint
    settings = recipe.shipped(entry["recipe"]).settings()
    return dataclasses.replace(checkpoint, lineage=[{"settings": settings.flat(), "benchmark": settings.data.name}])
