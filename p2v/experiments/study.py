"""A study as read from TOML: rows of pre-trainings, and columns of fine-tunings."""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args, get_origin

from p2v import recipe, tasks
from p2v.errors import P2VError, blaming, nearest
from p2v.experiments.overlay import overlaid
from p2v.experiments.plan import MAX_STAGES
from p2v.experiments.requests import finetuning_name
from p2v.experiments.resolution import task_of
from p2v.recipe import Recipe
from p2v.settings import checked, flatten

PAPER_STUDIES = (*(f"table{number}" for number in range(1, 10)), "figure3", "figure6")


@dataclass(frozen=True)
class RowTable:
    """The `[row]` table of a recipe, or a `[[quoted]]` entry of a study."""

    label: str = ""
    paper: list[float] = field(default_factory=list)  # in percent, a value per column; nan if there is none
    paper_deviation: list[float] = field(default_factory=list)
    scratch: bool = False
    assumed: bool = False  # the paper does not give this row's settings

    def figures(self, column: int, metric: str) -> dict[str, float]:
        given = {metric: self.paper[column:], f"{metric}_std": self.paper_deviation[column:]}
        return {key: values[0] / 100 for key, values in given.items() if values and not math.isnan(values[0])}


@dataclass(frozen=True)
class ColumnTable:
    title: str = ""
    recipe: str = ""  # empty: the metric is the pre-training's own
    metric: str = "accuracy"
    folds: int = 1
    set: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyTable:
    title: str = ""
    rows: list[str] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)
    quoted: list[dict[str, Any]] = field(default_factory=list)
    seeds: int = 1
    pretrain_each_seed: bool = False
    sweep: dict[str, Any] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    about: RowTable
    recipe: Recipe | None  # None: no pre-training


@dataclass(frozen=True)
class Column:
    name: str
    about: ColumnTable
    recipe: Recipe | None


@dataclass(frozen=True)
class Study:
    name: str
    about: StudyTable
    rows: list[Row]
    columns: list[Column]
    quoted: list[RowTable]


def _typed[Entry](kind: type[Entry], table: Any, path: Path) -> Entry:
    types: dict[str, Any] = {entry.name: entry.type for entry in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if not isinstance(table, dict):
        raise P2VError(f"{path}: expected a table with keys such as {', '.join(types)}.")
    for key, value in table.items():
        if key not in types:
            raise P2VError(f"{path}: unknown key {key}. The nearest valid one is {nearest(key, types)}.")
        outer = get_origin(types[key]) or types[key]
        inner = get_args(types[key])[0] if outer is list else None
        allowed = (int, float) if inner is float else get_origin(inner) or inner
        if type(value) is not outer or (allowed and not all(isinstance(entry, allowed) for entry in value)):
            raise P2VError(f"{path}: {key}={value!r} must be of type {types[key] if inner else outer.__name__}.")
        if outer is int and not 1 <= value <= MAX_STAGES:
            raise P2VError(f"{path}: {key}={value} must lie between 1 and {MAX_STAGES:,}.")
    return kind(**table)


def load(name: str) -> Study:
    path = recipe.find(name)
    about = _about(path)
    quoted = [_typed(RowTable, row, path) for row in about.quoted]
    study = Study(recipe.name_of(path), about, rows_of(path), columns_of(path), quoted)
    return _swept(changed(study, dict(flatten(about.set)), str(path)), dict(flatten(about.sweep)), str(path))


def _about(path: Path) -> StudyTable:
    table = recipe.read_toml(path)
    if not table.get("rows") or not table.get("columns"):
        raise P2VError(
            f"{path} is not a study: it needs `rows` and [[columns]]. See the shipped ones with: p2v recipes"
        )
    return _typed(StudyTable, table, path)


def rows_of(path: Path) -> list[Row]:
    # A row that repeats a main recipe takes its name, so that `p2v finetune` finds the run.
    names = {recipe.shipped(name).settings(): name for name in ("point2vec", "data2vec-pc")}
    rows = []
    for row in (recipe.find(name, path) for name in _about(path).rows):
        about, name = _typed(RowTable, recipe.read_toml(row).get("row", {}), row), recipe.name_of(row)
        about, own = dataclasses.replace(about, label=about.label or name), None if about.scratch else recipe.load(row)
        rows.append(Row(names.get(own.settings(), name) if own else name, about, own))
    return rows


def columns_of(path: Path) -> list[Column]:
    return [_column(_typed(ColumnTable, column, path), path) for column in _about(path).columns]


def _column(about: ColumnTable, study: Path) -> Column:
    metrics = [*tasks.metric_titles(), "seconds"]
    if about.metric not in metrics:
        raise P2VError(f"{study}: unknown metric {about.metric}. The nearest is {nearest(about.metric, metrics)}.")
    about = dataclasses.replace(about, title=about.title or about.metric)
    if not about.recipe:
        return Column("", about, None)
    own = recipe.load(recipe.find(about.recipe, study)).changed(dict(flatten(about.set)), str(study))
    if about.metric not in (*task_of(own).metrics, "seconds"):
        choices = ", ".join(task_of(own).metrics)
        raise P2VError(f"{study}: {about.recipe} has no {about.metric}. Set `metric` to one of: {choices}.")
    return Column(finetuning_name(own.name, own.settings()), about, own)


def _reaches(key: str, part: Row | Column) -> bool:
    """A key applies to every stage that it means something to, or with `pretrain.` or `finetune.` to one kind."""
    other_kind = "finetune." if isinstance(part, Row) else "pretrain."
    if part.recipe is None or key.startswith(other_kind):
        return False
    return not _bare(key).startswith(task_of(part.recipe).ignored)


def _bare(key: str) -> str:
    return key.removeprefix("pretrain.").removeprefix("finetune.")


def _changed[Part: (Row, Column)](part: Part, changes: dict[str, Any], source: str, epochs: int | None = None) -> Part:
    own = {_bare(key): value for key, value in changes.items() if _reaches(key, part)}
    return dataclasses.replace(part, recipe=part.recipe and part.recipe.changed(own, source, epochs))


def _check(study: Study, key: str, value: Any, source: str) -> None:
    with blaming(source):
        checked(_bare(key), value)
        if not any(_reaches(key, part) for parts in (study.rows, study.columns) for part in parts):
            raise P2VError(f"every stage of {study.name} would ignore {key}. Leave it out.")


def changed(study: Study, changes: dict[str, Any], source: str, epochs: int | None = None) -> Study:
    for key, value in changes.items():
        _check(study, key, value, source)
    rows = [_changed(row, changes, source, epochs) for row in study.rows]
    columns = [_changed(column, changes, source, epochs) for column in study.columns]
    return dataclasses.replace(study, rows=rows, columns=columns)


def _swept(study: Study, sweep: dict[str, Any], source: str) -> Study:
    """Each key multiplies the rows that it reaches by its values or, if it reaches none, the columns."""
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise P2VError(f"{source}: sweep.{key} takes a list of values, as in sweep.mask.ratio = [0.45, 0.65].")
        if len(study.rows) * len(study.columns) * len(values) > MAX_STAGES:
            raise P2VError(f"{source}: the sweep makes over {MAX_STAGES:,} trainings. Ask for fewer values.")
        for value in values:
            _check(study, key, value, source)
        field_name = "rows" if any(_reaches(key, row) for row in study.rows) else "columns"
        variants = (_variants(part, key, values, source) for part in getattr(study, field_name))
        study = dataclasses.replace(study, **{field_name: list(itertools.chain(*variants))})  # type: ignore[arg-type]
    return study


def _variants[Part: (Row, Column)](part: Part, key: str, values: list[Any], source: str) -> list[Part]:
    if not _reaches(key, part):
        return [part]
    variants = []
    for value in values:
        caption = "label" if isinstance(part, Row) else "title"
        about = dataclasses.replace(part.about, **{caption: f"{getattr(part.about, caption)}, {_bare(key)}={value}"})  # type: ignore[arg-type]
        name = f"{part.name}-{key.rpartition('.')[2]}-{Path(str(value)).name}"
        variants.append(dataclasses.replace(_changed(part, {key: value}, source), name=name, about=about))
    return variants


def shrunk(study: Study) -> Study:
    """The same questions at the size of the small recipes."""
    rows = [
        Row(
            f"small-{row.name}".removesuffix("-point2vec"),
            row.about,
            row.recipe and overlaid(row.recipe, "small", True),
        )
        for row in study.rows
    ]
    columns = [
        Column(f"small-{column.name}", column.about, column.recipe and overlaid(column.recipe, "small", False))
        for column in study.columns
    ]
    return dataclasses.replace(study, name=f"{study.name}-small", rows=rows, columns=columns)


def on_data(study: Study, data: str) -> Study:
    """Every stage on the user's data. The paper's columns that then ask the same thing become one."""
    study = changed(study, {"data.name": data}, recipe.COMMAND_LINE)
    columns: dict[str | int, Column] = {}
    for number, column in enumerate(study.columns):
        if column.recipe and study.name.removesuffix("-small") in PAPER_STUDIES:
            few = column.recipe.settings().data
            title = (
                f"{few.way}-way {few.labels_per_class}-shot" if few.way else tasks.metric_titles()[column.about.metric]
            )
            columns.setdefault(
                title, Column(column.name, dataclasses.replace(column.about, title=title), column.recipe)
            )
        else:
            columns[number] = column
    return dataclasses.replace(study, name=f"{study.name}-{Path(data).resolve().stem}", columns=list(columns.values()))
