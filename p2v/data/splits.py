"""Which shapes of a store a run trains on, and which it is scored on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from p2v.data.benchmarks.catalog import fold_name
from p2v.data.copies import Signed, folds_of, held_out
from p2v.data.schema import Schema, plain_class
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.settings import Settings

FEWSHOT_TEST_SHAPES = 20
ENOUGH_TO_HOLD_OUT = 500  # shapes. A fifth of fewer leaves an accuracy open by ten points and more


@dataclass(frozen=True)
class Subset:
    """Some of a store's shapes."""

    store: Store
    rows: np.ndarray
    labels: np.ndarray  # positions in the model's classes; -1 without a label

    @classmethod
    def of(cls, store: Store, *splits: str) -> "Subset":
        rows = np.concatenate([store.splits.get(name, np.zeros(0, int)) for name in splits])
        return cls(store, rows, store.labels[rows])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> "Subset":
        return Subset(self.store, self.rows[index], self.labels[index])

    def at_most(self, count: int) -> "Subset":
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    @property
    def signed(self) -> Signed:
        store, rows = self.store, self.rows
        groups = None if store.groups is None else store.groups[rows]
        return Signed.of(
            store.signatures[rows], store.metres[rows], store.labels[rows], bool(store.schema.parts), groups
        )

    @property
    def names(self) -> list[str]:
        return [self.store.names[row] for row in self.rows]

    @property
    def numbers(self) -> np.ndarray:
        assert self.store.numbers is not None
        return self.store.numbers[self.rows]

    def _positions_in(self, classes: list[str]) -> np.ndarray:
        """Each shape's class among other classes, by name; -1 if it has none, or they lack it."""
        known = {plain_class(name): number for number, name in enumerate(classes)}
        positions = [known.get(plain_class(name), -1) for name in self.store.schema.classes]
        return np.array([*positions, -1])[self.store.labels[self.rows]]

    def labelled_as(self, classes: list[str]) -> "Subset":
        """The same shapes with their classes matched to a model's, by name."""
        own = self.store.schema.classes
        if not own or not classes:
            return self
        positions = self._positions_in(classes)
        if unknown := [own[label] for label in np.unique(self.store.labels[self.rows][positions < 0])]:
            raise P2VError(
                f"The model does not know these classes of {self.store.name}: {', '.join(unknown[:8])}. "
                f"It knows {', '.join(classes[:8])}{', ...' if classes[8:] else ''}. Fine-tune it on this data."
            )
        return Subset(self.store, self.rows, positions)

    def memento(self) -> dict[str, Any]:
        """What a checkpoint keeps of its training shapes, to know them and their copies again."""
        signed = self.signed
        signatures = signed.signatures.astype("<f4").tobytes().hex()
        return {"signatures": signatures, "labels": signed.labels.tolist(), "classes": self.store.schema.classes}

    def rows_in(self, memento: dict[str, Any]) -> np.ndarray:
        """For each shape, the row of a copy among a memento's shapes, or -1."""
        if "keys" in memento:  # format version 1, which kept no order
            return np.isin(self.store.keys[self.rows], memento["keys"]) - 1
        labels = np.array(memento["labels"])
        known = Signed(np.frombuffer(bytes.fromhex(memento["signatures"]), "<f4").reshape(len(labels), -1), labels)
        # In a table, another label than in training is a correction, and the shape is still the same.
        ours = np.full(len(self), -1) if self.store.targets_digest else self._positions_in(memento["classes"])
        return dataclasses.replace(self.signed, labels=ours).copies_in(known)

    def occur_in(self, mementos: list[dict[str, Any]]) -> np.ndarray:
        """Whether each shape, a copy of it or another of its group is among theirs."""
        found = np.zeros(len(self), bool)
        for memento in mementos:
            found |= self.rows_in(memento) >= 0
        groups = self.store.groups
        return found if groups is None else np.isin(groups[self.rows], groups[self.rows][found])


@dataclass(frozen=True)
class Splits:
    train: Subset
    val: Subset
    test: Subset
    schema: Schema
    published_fold: bool = False
    folds: list[np.ndarray] = field(default_factory=list)  # of `train`, if cross-validation stands in for `test`


Usable = Callable[[Subset], Subset]  # the shapes that have the labels which a task needs


def select(store: Store, settings: Settings, usable: Usable) -> Splits:
    data = settings.data
    if data.way:
        return _fold(store, settings, usable)
    train, val, test = (usable(Subset.of(store, name)) for name in ("train", "val", "test"))
    asks_for_a_share = data.holdout or data.labels_per_class or data.fraction < 1
    is_too_few = store.provenance.split_is_drawn and len(train) + len(test) < ENOUGH_TO_HOLD_OUT
    if settings.eval.folds and is_too_few and not asks_for_a_share:
        return _for_cross_validation(usable(Subset.of(store, "train", "test")), settings.eval.folds)
    if data.holdout and train:
        held = held_out(train.signed, store.keys[train.rows], data.holdout)
        train, test = train[~held], train[held]
    if data.fraction < 1:
        train = train.at_most(max(1, round(data.fraction * len(train))))
    if data.labels_per_class and train:
        train = _per_class(train, data.labels_per_class, np.random.default_rng(settings.seed))
    if not len(train):
        raise P2VError(f"{store.name} has no training shapes. Put some under train/, or drop the split folders.")
    return Splits(train, val, test, store.schema)


def _for_cross_validation(shapes: Subset, count: int) -> Splits:
    shapes = shapes[np.argsort(shapes.store.keys[shapes.rows], kind="stable")]  # so that names make no difference
    folds = folds_of(shapes.signed, shapes.store.keys[shapes.rows], count)
    if len(folds) < 2:
        raise P2VError("The labelled shapes are all copies or in one group, so none can be held out. Label others too.")
    return Splits(shapes, shapes[:0], shapes[:0], shapes.store.schema, folds=folds)


def _per_class(shapes: Subset, count: int, random: np.random.Generator) -> Subset:
    members = (np.flatnonzero(shapes.labels == label) for label in np.unique(shapes.labels))
    return shapes[np.sort(np.concatenate([random.permutation(rows)[:count] for rows in members]))]


def _fold(store: Store, settings: Settings, usable: Usable) -> Splits:
    """A published few-shot fold if the store has it, or else one drawn by the same protocol."""
    way, shot, fold = settings.data.way, settings.data.labels_per_class, settings.data.fold
    name = fold_name(way, shot, fold)
    train, test = Subset.of(store, f"{name}_train"), Subset.of(store, f"{name}_test")
    published = bool(train)
    if not published:
        random = np.random.default_rng([settings.seed, way, shot, fold])
        train, test = (usable(Subset.of(store, side)) for side in ("train", "test"))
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
