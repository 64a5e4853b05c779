"""A study as read from TOML: rows of pre-trainings, and columns of fine-tunings."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from p2v import recipe
from p2v.errors import P2VError, nearest
from p2v.experiments.stages import starting_from
from p2v.experiments.summary import SCORES
from p2v.settings import Settings, flatten

Entry = TypeVar("Entry")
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
    set: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    about: RowTable
    settings: Settings | None  # None: no pre-training


@dataclass(frozen=True)
class Column:
    name: str
    about: ColumnTable
    settings: Settings | None


@dataclass(frozen=True)
class Study:
    name: str
    about: StudyTable
    rows: list[Row]
    columns: list[Column]
    quoted: list[RowTable]


def _typed(kind: type[Entry], table: Any, path: Path) -> Entry:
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
        if outer is int and value < 1:
            raise P2VError(f"{path}: {key}={value} must be at least 1.")
    return kind(**table)


def load(name: str) -> Study:
    path = recipe.find(name)
    table = recipe.read_toml(path)
    if not table.get("rows") or not table.get("columns"):
        raise P2VError(f"{path} is not a study: it needs `rows` and [[columns]]. Studies: {', '.join(PAPER_STUDIES)}")
    about = _typed(StudyTable, table, path)
    rows = [_row(recipe.find(row, path)) for row in about.rows]
    columns = [_column(_typed(ColumnTable, column, path), path) for column in about.columns]
    study = Study(recipe.name_of(path), about, rows, columns, [_typed(RowTable, row, path) for row in about.quoted])
    with recipe.blaming(path):
        return changed(study, dict(flatten(about.set)))


def _row(path: Path) -> Row:
    about, name = _typed(RowTable, recipe.read_toml(path).get("row", {}), path), recipe.name_of(path)
    about = dataclasses.replace(about, label=about.label or name)
    settings = None if about.scratch else recipe.load(path)
    # A row that repeats a main recipe takes its name, so that `p2v finetune` finds the run.
    return Row(
        next((main for main in ("point2vec", "data2vec-pc") if settings == _shipped(main)), name),
        about,
        settings,
    )


@functools.cache
def _shipped(name: str) -> Settings:
    return recipe.load(recipe.SHIPPED / f"{name}.toml")


def _column(about: ColumnTable, study: Path) -> Column:
    if about.metric not in (*SCORES, "seconds"):
        raise P2VError(f"{study}: unknown metric {about.metric}. The nearest is {nearest(about.metric, SCORES)}.")
    about = dataclasses.replace(about, title=about.title or about.metric)
    if not about.recipe:
        return Column("", about, None)
    path = recipe.find(about.recipe, study)
    settings = recipe.load(path)
    with recipe.blaming(study):
        settings = recipe.apply(settings, dict(flatten(about.set))).validate()
    return Column(finetuning_name(recipe.name_of(path), settings), about, settings)


def finetuning_name(name: str, settings: Settings) -> str:
    data = settings.data
    if data.way:
        return f"{name}-{data.way}way-{data.labels_per_class}shot"
    return data.name if name == "scanobjectnn" and data.name.startswith(name) else name


def changed(study: Study, changes: dict[str, Any], epochs: int | None = None) -> Study:
    """Keys apply to every stage, unless they begin with `pretrain.` or `finetune.`."""

    def change(entry: Any, stage: str, other: str) -> Any:
        own = {key.removeprefix(stage): value for key, value in changes.items() if not key.startswith(other)}
        if entry.settings is None:
            Settings().replace(own)  # still check the keys
            return entry
        settings = entry.settings if epochs is None else entry.settings.resized(epochs)
        return dataclasses.replace(entry, settings=recipe.apply(settings, own).validate())

    rows = [change(row, "pretrain.", "finetune.") for row in study.rows]
    columns = [change(column, "finetune.", "pretrain.") for column in study.columns]
    return dataclasses.replace(study, rows=rows, columns=columns)


def shrunk(study: Study) -> Study:
    """The same questions at the size of the small recipes."""
    rows = [
        Row(
            f"small-{row.name}".removesuffix("-point2vec"),
            row.about,
            row.settings and _small_pretraining(row.settings),
        )
        for row in study.rows
    ]
    columns = [
        Column(f"small-{column.name}", column.about, column.settings and _small_finetuning(column.settings))
        for column in study.columns
    ]
    return dataclasses.replace(study, name=f"{study.name}-small", rows=rows, columns=columns)


def _small_pretraining(settings: Settings) -> Settings:
    """`small`, with whatever sets the row's method apart from `point2vec`."""
    paper, small = _shipped("point2vec"), _shipped("small")
    if settings.model.dim == small.model.dim:
        return settings
    if settings.supervised:
        length = {"train.steps": small.train.steps, "train.batch_size": small.train.batch_size}
        return _small_finetuning(settings).replace({**length, "eval.votes": 1})
    reference = paper.flat()
    changes = {
        key: value
        for key, value in settings.flat().items()
        if value != reference[key] and not key.startswith(("train.", "model.", "eval.", "data.name"))
    }
    for key in changes.keys() & {"decoder.depth", "teacher.target_layers"}:
        changes[key] = math.ceil(changes[key] * small.flat()[key] / reference[key])
    return small.replace({**changes, "data.name": settings.data.name}).validate()


def _small_finetuning(settings: Settings) -> Settings:
    kept = {key: value for key, value in settings.flat().items() if key.startswith("data.") or key == "eval.votes"}
    del kept["data.points"], kept["data.sampling"]
    return _shipped(f"small-{settings.task}").replace(kept)


def on_data(study: Study, data: str) -> Study:
    """Every stage on the user's data. The paper's columns that then ask the same thing become one."""
    study = changed(study, {"data.name": data})
    columns: dict[str | int, Column] = {}
    for number, column in enumerate(study.columns):
        about, settings = column.about, column.settings
        if settings and study.name.removesuffix("-small") in PAPER_STUDIES:
            way, shot = settings.data.way, settings.data.labels_per_class
            title = f"{way}-way {shot}-shot" if way else SCORES[about.metric]
            columns.setdefault(title, Column(column.name, dataclasses.replace(about, title=title), settings))
        else:
            columns[number] = column
    return dataclasses.replace(study, name=f"{study.name}-{Path(data).resolve().stem}", columns=list(columns.values()))


def _protocol(lineage: list[dict[str, Any]]) -> list[Any] | None:
    """What must be equal for two results to be comparable. None if any data is not as published."""
    if not all(entry.get("benchmark") for entry in lineage):
        return None
    free = ("seed", "data.fold", "data.name", "machine.")
    flats = [Settings().replace(entry["settings"]).flat() for entry in lineage]
    return [
        (entry["benchmark"], {key: value for key, value in flat.items() if not key.startswith(free)})
        for entry, flat in zip(lineage, flats)
    ]


@functools.cache
def _paper_results() -> list[tuple[list[Any] | None, dict[str, float]]]:
    results = []
    for study in (load(str(recipe.SHIPPED / f"{name}.toml")) for name in PAPER_STUDIES):
        for row in study.rows:
            for number, column in enumerate(study.columns):
                assert column.settings
                first = [starting_from(row.settings, None)] if row.settings else []
                chain = [*first, starting_from(column.settings, row.settings)]
                lineage = [{"settings": settings.flat(), "benchmark": settings.data.name} for settings in chain]
                results.append((_protocol(lineage), row.about.figures(number, column.about.metric)))
    return results


def paper_figures(lineage: list[dict[str, Any]]) -> dict[str, float] | None:
    """What the paper reports for exactly this data and these settings. None if it did not run them."""
    protocol = _protocol(lineage)
    matches = [figures for known, figures in _paper_results() if known == protocol] if protocol else []
    return {key: value for figures in matches for key, value in figures.items()} if matches else None
