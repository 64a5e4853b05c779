"""Which shapes of a store a run trains on, and which it is scored on."""

import dataclasses
import re
from dataclasses import dataclass

import numpy as np

from p2v.data.labels import UNLABELLED
from p2v.data.store import Schema, Store
from p2v.errors import P2VError
from p2v.progress import notice
from p2v.settings import Settings

FEWSHOT_TEST_SHAPES = 20


@dataclass(frozen=True)
class Shapes:
    store: Store
    rows: np.ndarray
    labels: np.ndarray  # positions in the model's classes; -1 without a label

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> "Shapes":
        return Shapes(self.store, self.rows[index], self.labels[index])

    def at_most(self, count: int) -> "Shapes":
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    def without(self, keys: list[int]) -> "Shapes":
        return self[~np.isin(self.store.keys[self.rows], keys)]

    def labelled_as(self, classes: list[str]) -> "Shapes":
        """The same shapes with their classes matched to a model's, by name."""
        own = self.store.schema.classes
        if not own or not classes:
            return self
        known = {plain_class(name): number for number, name in enumerate(classes)}
        positions = np.array([known.get(plain_class(name), -1) for name in own])
        stored = self.store.labels[self.rows]
        if unknown := [own[label] for label in np.unique(stored) if positions[label] < 0]:
            raise P2VError(
                f"The model does not know these classes of {self.store.name}: {', '.join(unknown[:8])}. "
                f"It knows {', '.join(classes[:8])}{', ...' if classes[8:] else ''}. Fine-tune it on this data."
            )
        return Shapes(self.store, self.rows, positions[stored])


def plain_class(name: str) -> str:
    """`Night stand` is `night_stand`, but `A` is not `a`, nor `-1` `_1`."""
    return re.sub(r"(?<=\w)[ -](?=\w)", "_", name.casefold()) if len(name) > 1 else name


@dataclass(frozen=True)
class Splits:
    train: Shapes
    val: Shapes
    test: Shapes
    schema: Schema
    published_fold: bool = False


def split(store: Store, *names: str) -> Shapes:
    rows = np.concatenate([store.splits.get(name, np.zeros(0, int)) for name in names])
    return Shapes(store, rows, store.labels[rows])


def count(splits: dict[str, np.ndarray], side: str) -> int:
    """The shapes on one side, over all few-shot folds if there are any."""
    return sum(len(rows) for name, rows in splits.items() if name.endswith(side))


def fold_name(way: int, shot: int, fold: int) -> str:
    return f"{way}way_{shot}shot_{fold}"


def select(store: Store, settings: Settings) -> Splits:
    data = settings.data
    check_labels(store, settings.task, classes_needed=2)
    if data.way:
        return _fold(store, settings)
    train, val, test = (usable(split(store, name), settings.task) for name in ("train", "val", "test"))
    if data.holdout and train:
        held = held_out(train.labels, store.keys[train.rows], data.holdout)
        train, test = train[~held], train[held]
    if data.fraction < 1:
        train = train.at_most(max(1, round(data.fraction * len(train))))
    if data.labels_per_class and train:
        train = _per_class(train, data.labels_per_class, np.random.default_rng(settings.seed))
    if not len(train):
        raise P2VError(f"{store.name} has no training shapes. Put some under train/, or drop the split folders.")
    return Splits(train, val, test, store.schema)


def usable(shapes: Shapes, task: str) -> Shapes:
    """The shapes that have the labels which a task needs."""
    store, labelled = shapes.store, np.ones(len(shapes), bool)
    if task in ("classification", "segmentation") and store.schema.classes:
        labelled &= shapes.labels >= 0
    if task == "segmentation" and store.parts is not None:
        labelled &= store.parts[store.offsets[shapes.rows]] != UNLABELLED
    if not labelled.all():
        example = store.names[shapes.rows[~labelled][0]]
        notice(f"Left out for lack of labels: {(~labelled).sum():,} shapes, such as {example}.")
    return shapes[labelled]


def check_labels(store: Store, task: str, classes_needed: int) -> None:
    if task == "classification" and len(store.schema.classes) < classes_needed:
        remedy = "Use --task segmentation" if store.schema.parts else "Sort the files into a folder per class"
        raise P2VError(f"Classification needs two or more classes, and {store.name} lacks them. {remedy}.")
    if task == "segmentation" and len(store.schema.parts) < classes_needed:
        raise P2VError(
            f"Segmentation needs a part label per point, and {store.name} has none. Name the column or "
            "property `label`, or run: p2v data preprocess SOURCE --labels NAME_OR_COLUMN_NUMBER"
        )


def held_out(labels: np.ndarray, keys: np.ndarray, share: float) -> np.ndarray:
    """`share` of each class: at least one shape of two, and never the only one.

    The choice goes by content, so identical shapes stay together and added files move few others.
    """
    chosen = []
    for label in np.unique(labels):
        distinct = np.unique(keys[labels == label])
        chosen.append(distinct[: min(max(1, round(share * len(distinct))), len(distinct) - 1)])
    return np.isin(keys, np.concatenate(chosen))


def _per_class(shapes: Shapes, count: int, random: np.random.Generator) -> Shapes:
    members = (np.flatnonzero(shapes.labels == label) for label in np.unique(shapes.labels))
    return shapes[np.sort(np.concatenate([random.permutation(rows)[:count] for rows in members]))]


def _fold(store: Store, settings: Settings) -> Splits:
    """A published few-shot fold if the store has it, or else one drawn by the same protocol."""
    way, shot, fold = settings.data.way, settings.data.labels_per_class, settings.data.fold
    name = fold_name(way, shot, fold)
    train, test = split(store, f"{name}_train"), split(store, f"{name}_test")
    published = bool(train)
    if not published:
        random = np.random.default_rng([settings.seed, way, shot, fold])
        train, test = (usable(split(store, side), settings.task) for side in ("train", "test"))
        enough = [label for label in np.unique(test.labels) if (train.labels == label).sum() >= shot]
        if len(enough) < way:
            raise P2VError(
                f"{way}-way {shot}-shot needs {way} classes with {shot} training shapes and a test shape; "
                f"{store.name} has {len(enough)}. Lower --way or --shot."
            )
        chosen = random.choice(enough, way, replace=False)
        train = _per_class(train[np.isin(train.labels, chosen)], shot, random)
        test = _per_class(test[np.isin(test.labels, chosen)], FEWSHOT_TEST_SHAPES, random)
    classes = [store.schema.classes[label] for label in np.unique(train.labels)]
    schema = dataclasses.replace(store.schema, classes=classes, benchmark=store.schema.benchmark if published else None)
    return Splits(train.labelled_as(classes), train[:0], test.labelled_as(classes), schema, published)
