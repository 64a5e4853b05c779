"""Part segmentation."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.splits import Shapes
from p2v.data.store import Schema
from p2v.data.views import fixed_sample
from p2v.hardware import Hardware, on_cpu, widened
from p2v.models.backbone import max_and_mean
from p2v.models.heads import PartHead
from p2v.models.transformer import normalized
from p2v.settings import Settings
from p2v.tasks.encoded import Encoded, encode
from p2v.tasks.task import Metrics, Task


def shape_iou(predicted: Tensor, true: Tensor, counted: Tensor, allowed: Tensor) -> Tensor:
    """(B,) mean IoU over each shape's `allowed` parts. A part absent from both sides scores 1."""

    def tally(parts: Tensor, where: Tensor) -> Tensor:
        return torch.zeros_like(allowed, dtype=torch.long).scatter_add_(1, parts, where.long())

    both = tally(true, counted & (predicted == true))
    either = tally(true, counted) + tally(predicted, counted) - both
    return (torch.where(either > 0, both / either, 1) * allowed).sum(1) / allowed.sum(1)


class Segmentation(Task):
    headline = "instance_miou"
    allowed: Tensor  # (categories, parts)
    part_values: Tensor

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        categories, depth = len(schema.class_parts), settings.model.depth
        self.fetched = {-(-depth * third // 3) - 1 for third in (1, 2, 3)}  # blocks 4, 8 and 12 of 12
        self.head = PartHead(settings.model.dim, categories, len(schema.parts), settings.head)
        # Trained beside the model without touching it, so that predicting needs no category.
        self.guess = nn.Linear(2 * settings.model.dim, categories) if categories > 1 else None
        allowed = [[part in own for part in range(len(schema.parts))] for own in schema.class_parts]
        self.register_buffer("allowed", torch.tensor(allowed), persistent=False)
        self.register_buffer("part_values", torch.tensor(schema.parts, dtype=torch.int32), persistent=False)

    def before_step(self, epoch: float) -> bool:
        changed = super().before_step(epoch)
        self.backbone.encoder.norm.requires_grad_(False)  # unused: the head reads the blocks directly
        return changed

    def tokens(self, points: Tensor, centers: Tensor) -> Tensor:
        states = self.backbone.encoder.states(*self.backbone.embed(points, centers))
        layers = [normalized(state) for number, state in enumerate(states) if number in self.fetched]
        return torch.stack(layers).mean(0)

    def one_hot(self, category: Tensor) -> Tensor:
        every = torch.arange(len(self.allowed), device=category.device)
        return (category[:, None] == every).to(self.head.combine.weight.dtype)

    def loss(self, batch: Batch) -> Tensor:
        points, category = batch["points"], batch["label"].clamp(min=0)
        centers = self.backbone.centers(points)
        tokens = self.tokens(points, centers)
        logits = widened(self.head(tokens, centers, points, self.one_hot(category)))
        parts = torch.bucketize(batch["parts"], self.part_values)
        smoothing = self.settings.head.label_smoothing
        loss = F.cross_entropy(logits.flatten(0, 1), parts.flatten(), label_smoothing=smoothing)
        if self.guess is None:
            return loss
        guessing = F.cross_entropy(widened(self.guess(max_and_mean(tokens.detach()))), category)
        return loss + (guessing - guessing.detach())

    def encode(self, batch: Batch) -> Encoded:
        pooled = {**batch, "points": batch["points"][:, : max(self.schema.pool, self.settings.data.points)]}
        return encode(self.backbone, fixed_sample(pooled, self.settings.data), self.tokens)

    def piece_probabilities(self, shapes: Encoded, points: Tensor, category: Tensor) -> Tensor:
        """(B, N, parts) among the category's parts, for points in the store's coordinates."""
        placed = (points - shapes.origin) / shapes.radius
        logits = widened(self.head(shapes.tokens, shapes.centers, placed, self.one_hot(category)))
        return logits.masked_fill(~self.allowed[category][:, None], -torch.inf).softmax(2)

    def probabilities(self, shapes: Encoded, points: Tensor, category: Tensor) -> Iterator[Tensor]:
        """The same for any number of points, a piece at a time."""
        for piece in points.split(max(1, (2**13 if on_cpu(points) else 2**18) // len(points)), 1):
            yield self.piece_probabilities(shapes, piece, category)

    def category_probabilities(self, shapes: Encoded) -> Tensor:
        if self.guess is not None:
            return widened(self.guess(max_and_mean(shapes.tokens))).softmax(1)
        # The authors' models have no guess. Show no preference, and see whose parts they predict.
        undecided = shapes.tokens.new_full((shapes.tokens.shape[0], len(self.allowed)), 1 / len(self.allowed))
        logits = widened(self.head(shapes.tokens, shapes.centers, shapes.centers, undecided))
        return F.normalize(logits.softmax(2).mean(1) @ self.allowed.T.to(logits.dtype), p=1)

    def score(self, shapes: Shapes, hardware: Hardware, votes: int = 1) -> Metrics:
        def iou(batch: Batch) -> Tensor:
            category = batch["label"].clamp(min=0)
            pieces = self.probabilities(self.encode(batch), batch["points"], category)
            predicted = torch.cat([piece.argmax(2) for piece in pieces], 1)
            counted = torch.arange(predicted.shape[1], device=predicted.device) < batch["stored"][:, None]
            true = torch.bucketize(batch["parts"], self.part_values)
            return shape_iou(predicted, true, counted, self.allowed[category])

        ious, categories = self.over(shapes, hardware, iou, points="all").double(), shapes.labels.clip(0)
        names = self.schema.classes or ["all"]
        per_class = {names[label]: ious[categories == label].mean().item() for label in sorted(set(categories))}
        return {
            "instance_miou": ious.mean().item(),
            "class_miou": sum(per_class.values()) / len(per_class),
            "count": len(shapes),
            "per_class": per_class,
        }


TASK = Segmentation
