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
from p2v.data.views import for_whole_shapes
from p2v.errors import P2VError
from p2v.hardware import Hardware, widened
from p2v.models.heads import class_head
from p2v.progress import notice
from p2v.settings import Settings
from p2v.tasks.task import Metrics, Task


@dataclass(frozen=True)
class Prediction:
    """A classifier's answer. `probabilities` has every class, the likeliest first."""

    label: str
    probability: float
    probabilities: dict[str, float]

    def record(self) -> dict[str, Any]:
        return vars(self)

    def ranking(self) -> list[tuple[str, float]]:
        return list(self.probabilities.items())


class Classifier(Task):
    targets = "classes"
    metrics: ClassVar = {
        "accuracy": "Accuracy",
        "voting_accuracy": "Accuracy with voting",
        "class_accuracy": "Mean class accuracy",
    }
    ignored = ("mask.", "decoder.", "teacher.", "head.interpolation_epsilon")
    outputs = ("probabilities", "embedding")

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.head = class_head(self.features, len(schema.classes), settings.head)

    def logits(self, seen: Batch, centers: Tensor | None = None) -> Tensor:
        return widened(self.head(self.described(self.backbone(seen["points"], centers), seen)))

    def loss(self, batch: Batch) -> Tensor:
        smoothing = self.settings.head.label_smoothing
        return F.cross_entropy(self.logits(batch), batch["label"], label_smoothing=smoothing)

    def probabilities(self, seen: Batch, vote: int = 0) -> Tensor:
        """(B, classes). Votes share their points, and start sampling centers a golden ratio apart."""
        points, start = seen["points"], None
        if vote:
            start = torch.full(points.shape[:1], int(vote * 0.6180339887 % 1 * points.shape[1]), device=points.device)
        return self.logits(seen, self.backbone.centers(points, start)).softmax(1)

    def predicted(self, shapes: Subset, hardware: Hardware, votes: int = 1) -> Tensor:
        """(shapes, 2): the class by the first vote alone, and by all votes."""

        def vote(seen: Batch) -> Tensor:
            ballots = torch.stack([self.probabilities(seen, number) for number in range(votes)])
            return torch.stack([ballots[0].argmax(1), ballots.mean(0).argmax(1)], 1)

        return self.eval().scorer.per_shape(shapes, hardware, vote)

    def score(self, shapes: Subset, hardware: Hardware, votes: int = 1) -> Metrics:
        labels = torch.from_numpy(shapes.labels)
        correct, correct_by_votes = (labels == self.predicted(shapes, hardware, votes).T).double()
        per_class = {self.schema.classes[label]: correct[labels == label].mean().item() for label in labels.unique()}
        return {
            "accuracy": correct.mean().item(),
            **({"voting_accuracy": correct_by_votes.mean().item()} if votes > 1 else {}),
            "class_accuracy": sum(per_class.values()) / len(per_class),
            "correct": int(correct.sum()),
            "count": len(shapes),
            "per_class": per_class,
        }

    def answers(self, seen: Batch, shapes: Sequence[Shape], category: str | None) -> list[Prediction]:
        rows = self.repeated(self.probabilities, for_whole_shapes(seen)).tolist()
        rankings = (sorted(zip(self.schema.classes, row), key=lambda pair: -pair[1]) for row in rows)
        return [Prediction(*ranking[0], dict(ranking)) for ranking in rankings]

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        embedding = self.described(self.backbone(seen["points"]), seen)
        return self.head(embedding).softmax(1), embedding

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
    remedy = "Sort the files into a folder per class or, for a label per point, use --task segmentation"
    return P2VError(f"Classification needs two or more classes, and {store.name} lacks them. {remedy}.")


def only_labelled(shapes: Subset, labelled: np.ndarray) -> Subset:
    if not labelled.all():
        example = shapes.store.names[shapes.rows[~labelled][0]]
        notice(f"Left out for lack of labels: {(~labelled).sum():,} shapes, such as {example}.")
    return shapes[labelled]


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
