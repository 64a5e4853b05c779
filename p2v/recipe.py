"""Recipes: TOML files of settings, each extending one parent."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from p2v.errors import P2VError, blaming, nearest
from p2v.settings import FIELDS, Settings, checked, flatten

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
COMMAND_LINE = "command line"
MAX_NESTING = 32
MAX_BYTES = 1 << 20


def shipped_names() -> list[str]:
    paths = (path for path in SHIPPED.rglob("*.toml") if path.parent.name != "overlays")
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in paths)


def find(name: str, beside: Path | None = None) -> Path:
    """A path, relative to the file that names it if there is one, or else a shipped recipe."""
    stem = name.removesuffix(".toml")
    folder = beside.parent if beside else Path()
    shipped = SHIPPED / f"{stem.removeprefix('recipes/')}.toml"
    places = [folder / (name if name.lower().endswith(".toml") else f"{name}.toml"), shipped]
    if beside and beside.is_relative_to(SHIPPED.resolve()):
        places = [shipped]
    for path in places:
        # A user's small.toml may extend the shipped "small".
        if path.is_file() and (path.resolve() != beside or path == shipped):
            return path.resolve()
    if not beside and Path(name).is_dir():
        raise P2VError(f"{name} is a folder, not a recipe. Name a recipe, and pass the folder to --data.")
    where = f"{beside}: " if beside else ""
    raise P2VError(f"{where}no recipe {name}. The nearest shipped one is {nearest(stem, shipped_names())}.")


def name_of(path: Path) -> str:
    """What runs of this recipe are called: `small`, or `table5-decoder`."""
    if path.is_relative_to(SHIPPED.resolve()):
        return "-".join(path.relative_to(SHIPPED.resolve()).with_suffix("").parts)
    return path.stem


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise P2VError(f"{path} is larger than the 1 MB that a recipe may be.")
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise P2VError(f"{path} is not valid TOML in UTF-8: {error}") from None


@dataclass(frozen=True)
class Layer:
    """Some settings, and who gave them."""

    source: str
    changes: dict[str, Any]
    epochs: int | None = None  # --epochs
    is_recipe: bool = False

    def essence(self) -> tuple[dict[str, Any], int | None]:
        """What it asks for, without how this machine gets through it, and with its data as a full path."""
        changes = {key: value for key, value in self.changes.items() if not key.startswith("machine.")}
        data = {"data.name": os.path.realpath(changes["data.name"])} if "data.name" in changes else {}
        return changes | data, self.epochs

    def applied_to(self, settings: Settings, steps_per_epoch: int | None) -> Settings:
        """A new length scales the schedule that is inherited. Lengths that this layer gives mean what they say."""
        changes = dict(self.changes)
        if "train.learning_rate" in changes:  # a rate wins over an inherited one for starting from scratch
            changes.setdefault("train.scratch_learning_rate", 0.0)
        if "train.steps" in changes:  # a number of steps means what it says
            changes.setdefault("train.follow_data", False)
        steps, epochs = changes.get("train.steps"), changes.get("train.epochs")
        if self.epochs is not None:
            settings = settings.resized(self.epochs)
        if epochs and settings.train.steps:  # the inherited epochs were never a length of their own
            settings = settings.resized(epochs)
        if not steps or not steps_per_epoch:
            return settings.replace(changes)
        fitting = max(1, round(steps / steps_per_epoch))
        if changes["train.follow_data"]:  # between so many steps and so many epochs
            fitting = max(1, round(math.sqrt(steps / steps_per_epoch * (epochs or settings.train.epochs))))
        if epochs:  # a schedule of its own, to be fitted to the steps
            return settings.replace(changes).resized(fitting).replace({"train.steps": steps})
        return settings.resized(fitting).replace(changes)


@dataclass(frozen=True)
class Recipe:
    """Layers of settings, of which the last wins."""

    name: str
    layers: tuple[Layer, ...]

    def changed(self, changes: dict[str, Any], source: str = COMMAND_LINE, epochs: int | None = None) -> "Recipe":
        with blaming(source):
            Settings().replace(changes).resized(1 if epochs is None else epochs)
        return Recipe(self.name, (*self.layers, Layer(source, changes, epochs)))

    def settings(self, steps_per_epoch: int | None = None) -> Settings:
        """Without the size of an epoch, a length in steps is left as it is."""
        settings = Settings()
        for layer in self.layers:
            settings = layer.applied_to(settings, steps_per_epoch)
        return settings


def load(name: str | Path, children: tuple[Path, ...] = ()) -> Recipe:
    path = find(str(name), children[-1] if children else None)
    if path in children or len(children) >= MAX_NESTING:
        raise P2VError(f"{path}: `extends` runs in a circle, or deeper than {MAX_NESTING} recipes.")
    table = read_toml(path)
    if not table:
        raise P2VError(f'{path} is empty. A recipe needs at least a line such as extends = "small".')
    if "columns" in table:
        raise P2VError(f"{path} is a study. Run it with: p2v ablate {name}")
    row = table.pop("row", {})
    if isinstance(row, dict) and row.get("scratch"):
        raise P2VError(f"{path} is a row without pre-training. Run: p2v finetune --scratch --task TASK")
    parent = table.pop("extends", None)
    if parent == "" or not isinstance(parent, str | None):
        raise P2VError(f'{path}: `extends` names one recipe, as in extends = "point2vec".')
    inherited = load(parent, (*children, path)).layers if parent else ()
    with blaming(path):
        changes = {key: checked(key, value) for key, value in flatten(table)}
    return Recipe(name_of(path), (*inherited, Layer(str(path), changes, is_recipe=True)))


def shipped(name: str) -> Recipe:
    """Never a file of the user's that has the same name."""
    return load(SHIPPED / f"{name}.toml")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` words. Values are TOML, but text needs no quotes."""
    changes = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise P2VError(f"--set {assignment}: write key=value, as in --set mask.ratio=0.5.")
        try:
            is_text = key in FIELDS and FIELDS[key].type is str
            changes[key] = text.strip("\"'") if is_text else tomli.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            changes[key] = text
    return changes
