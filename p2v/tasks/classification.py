"""Shape classification."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.data.batches import Batch
from p2v.data.splits import Shapes
from p2v.data.store import Schema
from p2v.data.views import fixed_sample, vote_start
from p2v.geometry.points import unit_sphere
from p2v.hardware import Hardware, widened
from p2v.models.backbone import max_and_mean
from p2v.models.heads import class_head
from p2v.settings import Settings
from p2v.tasks.task import Metrics, Task


class Classification(Task):
    headline = "accuracy"

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.head = class_head(settings.model.dim, len(schema.classes), settings.head)

    def logits(self, points: Tensor, centers: Tensor | None = None) -> Tensor:
        return widened(self.head(max_and_mean(self.backbone(points, centers))))

    def loss(self, batch: Batch) -> Tensor:
        smoothing = self.settings.head.label_smoothing
        return F.cross_entropy(self.logits(batch["points"]), batch["label"], label_smoothing=smoothing)

    def probabilities(self, batch: Batch, vote: int = 0) -> Tensor:
        """(B, classes). Votes share their points, and differ in where the sampling of centers starts."""
        points = unit_sphere(fixed_sample(batch, self.settings.data))
        start = vote_start(torch.full_like(batch["count"], points.shape[1]), vote) if vote else None
        return self.logits(points, self.backbone.centers(points, start)).softmax(1)

    def predicted(self, shapes: Shapes, hardware: Hardware, votes: int = 1) -> Tensor:
        """(shapes, 2): the class by the first vote alone, and by all votes."""

        def vote(batch: Batch) -> Tensor:
            ballots = torch.stack([self.probabilities(batch, number) for number in range(votes)])
            return torch.stack([ballots[0].argmax(1), ballots.mean(0).argmax(1)], 1)

        return self.over(shapes, hardware, vote, "sample")

    def score(self, shapes: Shapes, hardware: Hardware, votes: int = 1) -> Metrics:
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


TASK = Classification
