"""A number per shape, such as a height or a volume."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.files.reading import Shape
from p2v.data.schema import Schema
from p2v.data.splits import Splits, Subset
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.hardware import widened
from p2v.models.heads import class_head
from p2v.progress import notice
from p2v.settings import Settings
from p2v.tables import Figure
from p2v.tasks.intervals import resampled_interval
from p2v.tasks.task import PART_SETTINGS, PRETEXT_SETTINGS, Metrics, Task, only_labelled

WIDE_RANGE = 10  # positive numbers that differ by more than this factor are learned as logarithms
WORST = 10  # how many of the largest errors are named


@dataclass(frozen=True)
class Estimate:
    value: float
    unfamiliar: bool | None = None

    def record(self) -> dict[str, Any]:
        return vars(self)

    def lines(self, top: int) -> list[dict[str, str]]:
        return [{"value": Figure(f"{self.value:.4g}", self.value)}]


class Regressor(Task):
    targets = "numbers"
    metrics: ClassVar = {
        "r2": "R²",
        "mae": "Mean absolute error",
        "mean_guess_r2": "R² of guessing the mean",
        "mean_guess_mae": "Error of guessing the mean",
    }
    amounts = tuple(metrics)
    ignored = (*PRETEXT_SETTINGS, *PART_SETTINGS, "head.label_smoothing", "eval.votes", "data.labels_per_class")
    outputs = ("value", "embedding")

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.head = class_head(self.features, 1, settings.head)
        # Quantities grow as a power of size, which a straight path carries beyond the sizes in training.
        self.straight = nn.Linear(self.features, 1, bias=False)
        nn.init.zeros_(self.straight.weight)
        self.scale = schema.numbers or {"mean": 0.0, "center": 0.0, "deviation": 1.0, "logarithmic": False}

    def standardized(self, whole: Tensor) -> Tensor:
        return widened(self.head(whole) + self.straight(whole))

    def loss(self, batch: Batch) -> Tensor:
        numbers = batch["number"].log() if self.scale["logarithmic"] else batch["number"]
        wanted = (numbers - self.scale["center"]) / self.scale["deviation"]
        return F.smooth_l1_loss(self.standardized(self.embedding(batch))[:, 0], wanted, beta=0.1)

    def conclude(self, whole: Tensor) -> Tensor:
        values = self.standardized(whole) * self.scale["deviation"] + self.scale["center"]
        return values.exp() if self.scale["logarithmic"] else values

    def scores_of(self, shapes: Subset, outputs: Tensor) -> Metrics:
        true, estimates = shapes.numbers, outputs[:, 0].double().numpy()
        pairs, guesses = (np.column_stack([true, said]) for said in (estimates, 0 * true + self.scale["mean"]))
        names, worst = shapes.names, np.argsort(-np.abs(estimates - true), kind="stable")[:WORST]
        return {
            "r2": _r2(pairs),
            "mae": _mae(pairs),
            "mean_guess_r2": _r2(guesses),
            "mean_guess_mae": _mae(guesses),
            "r2_interval": resampled_interval(pairs, _r2),
            "mae_interval": resampled_interval(pairs, _mae),
            "count": len(shapes),
            "mistakes": [{"file": names[row], "value": true[row], "predicted": estimates[row]} for row in worst],
        }

    def answers(self, seen: Batch, shapes: Sequence[Shape], category: str | None) -> list[Estimate]:
        values, unfamiliar = self.concluded(seen)
        return [Estimate(*pair) for pair in zip(values[:, 0].tolist(), unfamiliar)]

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        embedding = self.embedding(seen)
        return self.conclude(embedding)[:, 0], embedding

    @classmethod
    def usable(cls, shapes: Subset) -> Subset:
        if shapes.store.numbers is None:
            raise P2VError("Regression needs a number per file. Pass a table of them with --targets FILE.")
        return only_labelled(shapes, ~np.isnan(shapes.numbers))

    @classmethod
    def splits(cls, store: Store, settings: Settings) -> Splits:
        data = super().splits(store, settings)
        numbers = data.train.numbers
        if numbers.min() == numbers.max():
            raise P2VError(f"All training shapes have the number {numbers[0]:g}, so there is nothing to learn.")
        if not store.schema.units:
            notice("Without --units the model sees no real size, so it can learn only what proportions tell.")
        logarithmic = bool(0 < WIDE_RANGE * numbers.min() < numbers.max())
        learned = np.log(numbers) if logarithmic else numbers
        scale = {
            "mean": numbers.mean(),
            "center": learned.mean(),
            "deviation": learned.std(),
            "logarithmic": logarithmic,
        }
        schema = dataclasses.replace(data.schema, numbers={key: float(value) for key, value in scale.items()})
        return dataclasses.replace(data, schema=schema)


def _mae(pairs: np.ndarray) -> float:
    true, said = pairs.T
    return float(np.abs(said - true).mean())


def _r2(pairs: np.ndarray) -> float:
    true, said = pairs.T
    variance = true.var()
    return float(1 - np.square(said - true).mean() / variance) if variance else 0.0
