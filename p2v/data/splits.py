"""Which shapes of a store a run trains on, and which it is scored on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from p2v.data.benchmarks.catalog import fold_name
from p2v.data.copies import Signed, held_out
from p2v.data.schema import Schema, plain_class
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.settings import Settings

FEWSHOT_TEST_SHAPES = 20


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
        return Signed.of(store.signatures[rows], store.metres[rows], store.labels[rows], bool(store.schema.parts))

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

    def occur_in(self, mementos: list[dict[str, Any]]) -> np.ndarray:
        found = np.zeros(len(self), bool)
        for memento in mementos:
            if "keys" in memento:  # format version 1
                found |= np.isin(self.store.keys[self.rows], memento["keys"])
                continue
            labels = np.array(memento["labels"])
            known = Signed(np.frombuffer(bytes.fromhex(memento["signatures"]), "<f4").reshape(len(labels), -1), labels)
            found |= (
                dataclasses.replace(self.signed, labels=self._positions_in(memento["classes"])).copies_in(known) >= 0
            )
        return found


@dataclass(frozen=True)
class Splits:
    train: Subset
    val: Subset
    test: Subset
    schema: Schema
    published_fold: bool = False


Usable = Callable[[Subset], Subset]  # the shapes that have the labels which a task needs


def select(store: Store, settings: Settings, usable: Usable) -> Splits:
    data = settings.data
    if data.way:
        return _fold(store, settings, usable)
    train, val, test = (usable(Subset.of(store, name)) for name in ("train", "val", "test"))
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
