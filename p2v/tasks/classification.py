"""Shape classification."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.data.batches import Batch
from p2v.data.files.reading import Shape
from p2v.data.schema import Schema
from p2v.data.splits import Splits, Subset
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.hardware import Hardware, widened
from p2v.models.heads import class_head
from p2v.settings import Settings
from p2v.tasks.intervals import share_interval
from p2v.tasks.task import PART_SETTINGS, PRETEXT_SETTINGS, Metrics, Task, only_labelled, ranked_lines
from p2v.tasks.trust import temperature_of


@dataclass(frozen=True)
class Prediction:
    """A classifier's answer. `probabilities` has every class, the likeliest first."""

    label: str
    probability: float
    probabilities: dict[str, float]
    unfamiliar: bool | None = None  # unlike any shape that it was trained on

    def record(self) -> dict[str, Any]:
        return vars(self)

    def lines(self, top: int) -> list[dict[str, str]]:
        return ranked_lines(list(self.probabilities.items())[:top])


class Classifier(Task):
    targets = "classes"
    metrics: ClassVar = {
        "accuracy": "Accuracy",
        "voting_accuracy": "Accuracy with voting",
        "class_accuracy": "Mean class accuracy",
    }
    ignored = (*PRETEXT_SETTINGS, *PART_SETTINGS)
    outputs = ("probabilities", "embedding")

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.head = class_head(self.features, len(schema.classes), settings.head)

    def conclude(self, whole: Tensor) -> Tensor:
        return widened(self.head(whole))

    def logits(self, seen: Batch, centers: Tensor | None = None) -> Tensor:
        return self.conclude(self.embedding(seen, centers))

    def loss(self, batch: Batch) -> Tensor:
        smoothing = self.settings.head.label_smoothing
        return F.cross_entropy(self.logits(batch), batch["label"], label_smoothing=smoothing)

    def probabilities(self, seen: Batch, vote: int = 0) -> Tensor:
        """(B, classes). Votes share their points, and start sampling centers a golden ratio apart."""
        points, start = seen["points"], None
        if vote:
            start = torch.full(points.shape[:1], int(vote * 0.6180339887 % 1 * points.shape[1]), device=points.device)
        return self.logits(seen, self.backbone.centers(points, start)).softmax(1)

    def score(self, shapes: Subset, hardware: Hardware, votes: int = 1) -> Metrics:
        def later_votes(seen: Batch) -> Tensor:
            return torch.stack([self.probabilities(seen, number) for number in range(1, votes)]).sum(0)

        logits, _ = self.outputs_and_features(shapes, hardware)
        scores = self.scores_of(shapes, logits)
        if votes == 1:
            return scores
        ballots = logits.softmax(1) + self.scorer.per_shape(shapes, hardware, later_votes)
        by_votes = float((ballots.argmax(1).numpy() == shapes.labels).mean())
        return {"accuracy": scores["accuracy"], "voting_accuracy": by_votes} | scores

    def scores_of(self, shapes: Subset, outputs: Tensor) -> Metrics:
        classes, labels, names = self.schema.classes, shapes.labels, shapes.names
        logits, probabilities = outputs.numpy(), self.calibrated(outputs).numpy()
        predicted = logits.argmax(1)
        correct = predicted == labels
        per_class = {classes[label]: float(correct[labels == label].mean()) for label in np.unique(labels)}
        # The wider the margin by which another class wins, the likelier it is the label that is wrong.
        margins = logits.max(1) - logits[np.arange(len(labels)), labels]
        mistakes = [
            {
                "file": names[row],
                "label": classes[labels[row]],
                "predicted": classes[predicted[row]],
                "probability": float(probabilities[row].max()),
            }
            for row in np.argsort(-margins, kind="stable")
            if not correct[row]
        ]
        return {
            "accuracy": float(correct.mean()),
            "class_accuracy": sum(per_class.values()) / len(per_class),
            "accuracy_interval": share_interval(int(correct.sum()), len(shapes)),
            "correct": int(correct.sum()),
            "count": len(shapes),
            "per_class": per_class,
            "mistakes": mistakes,
        }

    def temperature(self, shapes: Subset, outputs: Tensor) -> float:
        return temperature_of(outputs, torch.from_numpy(shapes.labels))

    def calibrated(self, logits: Tensor) -> Tensor:
        return (logits / (self.trust.temperature if self.trust else 1)).softmax(1)

    def answers(self, seen: Batch, shapes: Sequence[Shape], category: str | None) -> list[Prediction]:
        logits, unfamiliar = self.concluded(seen)
        rows = self.calibrated(logits).tolist()
        rankings = (sorted(zip(self.schema.classes, row), key=lambda pair: -pair[1]) for row in rows)
        return [Prediction(*ranking[0], dict(ranking), flag) for ranking, flag in zip(rankings, unfamiliar)]

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        embedding = self.embedding(seen)
        return self.calibrated(self.conclude(embedding)), embedding

    @classmethod
    def usable(cls, shapes: Subset) -> Subset:
        if not shapes.store.schema.classes:
            raise _too_few_classes(shapes.store)
        return only_labelled(shapes, shapes.labels >= 0)

    @classmethod
    def splits(cls, store: Store, settings: Settings) -> Splits:
        data = super().splits(store, settings)
        if len(data.schema.classes) < 2:
            raise _too_few_classes(store)
        check_spelling(store)
        return data


def _too_few_classes(store: Store) -> P2VError:
    remedy = "Pass --targets, or sort the files into a folder per class. For a label per point, use --task segmentation"
    return P2VError(f"Classification needs two or more classes, and {store.name} lacks them. {remedy}.")


def check_spelling(store: Store) -> None:
    """train/chair beside test/chairs would be scored as always wrong."""
    train, val, test = (
        {store.schema.classes[label] for label in np.unique(Subset.of(store, side).labels) if label >= 0}
        for side in ("train", "val", "test")
    )
    for scored in (val, test):
        for name in sorted(scored - train):
            for twin in difflib.get_close_matches(name, sorted(train - scored), 1, 0.7):
                raise P2VError(
                    f"{store.name} has the class {twin} only for training, and {name} only for scoring. "
                    "If they are one class, give both folders one name; if not, move one out."
                )
