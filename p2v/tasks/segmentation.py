"""Part segmentation."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.files.options import FileOptions
from p2v.data.files.parts import UNLABELLED
from p2v.data.files.reading import Shape
from p2v.data.schema import Schema
from p2v.data.splits import Splits, Subset
from p2v.data.store import Store
from p2v.data.views import placed
from p2v.errors import P2VError
from p2v.geometry.points import take
from p2v.hardware import Hardware, on_cpu, widened
from p2v.models.heads import PartHead
from p2v.models.transformer import normalized
from p2v.settings import Settings
from p2v.tasks.classification import check_spelling
from p2v.tasks.intervals import resampled_interval
from p2v.tasks.task import PRETEXT_SETTINGS, WHOLE_SHAPE_SETTINGS, Metrics, Task, only_labelled, ranked_lines, singly


@dataclass(frozen=True)
class Segmentation:
    """A segmenter's answer for each input point (each vertex, of a mesh), in the input's order.

    Points that are not finite get the label -1 and the probability 0. `category` is None for a model
    without categories.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    category: str | None
    category_probability: float
    unfamiliar: bool | None = None

    def record(self) -> dict[str, Any]:
        whole = {"label": self.category, "probability": self.category_probability, "unfamiliar": self.unfamiliar}
        return {**whole, "points": len(self.labels)}

    def lines(self, top: int) -> list[dict[str, str]]:
        if self.category is None:
            return [{"label": "", "probability": ""}]
        return ranked_lines([(self.category, self.category_probability)])


def overlaps(predicted: Tensor, true: Tensor, counted: Tensor, parts: int) -> Tensor:
    """(B, 3, parts): how many points of each part are found, are in either labelling, and truly have it."""

    def tally(labels: Tensor, where: Tensor) -> Tensor:
        return labels.new_zeros(len(labels), parts).scatter_add_(1, labels, where.long())

    both, truly = tally(true, counted & (predicted == true)), tally(true, counted)
    return torch.stack([both, truly + tally(predicted, counted) - both, truly], 1)


def shape_iou(counts: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """(B,) ShapeNetPart's mean IoU over each shape's `allowed` parts. A part absent from both sides scores 1."""
    both, either = counts[:, 0], counts[:, 1]
    return (np.where(either > 0, both / either.clip(1), 1) * allowed).sum(1) / allowed.sum(1)


def pooled_ious(counts: np.ndarray) -> dict[int, float]:
    """Of each part that occurs, over the points of all shapes together."""
    both, either, _ = counts.sum(0)
    return {part: float(both[part] / either[part]) for part in np.flatnonzero(either).tolist()}


def _pooled_miou(counts: np.ndarray) -> float:
    return statistics.fmean(pooled_ious(counts).values())


def _point_accuracy(counts: np.ndarray) -> float:
    return float(counts[:, 0].sum() / counts[:, 2].sum())


class Segmenter(Task):
    targets = "parts"
    metrics: ClassVar = {
        "instance_miou": "Instance mIoU",
        "class_miou": "Class mIoU",
        "pooled_miou": "Mean IoU of the parts",
        "point_accuracy": "Point accuracy",
    }
    ignored = (*PRETEXT_SETTINGS, *WHOLE_SHAPE_SETTINGS, "eval.votes")
    file_options = FileOptions(guess_labels=True)
    outputs = ("probabilities", "category_used")
    labels_points = True
    allowed: Tensor  # (categories, parts)
    part_values: Tensor

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        categories, depth = len(schema.class_parts), settings.model.depth
        self.fetched = {-(-depth * third // 3) - 1 for third in (1, 2, 3)}  # blocks 4, 8 and 12 of 12
        more = self.features - 2 * settings.model.dim
        self.head = PartHead(settings.model.dim, categories, len(schema.parts), settings.head, more)
        # Trained beside the model without touching it, so that predicting needs no category.
        self.guess = nn.Linear(self.features, categories) if categories > 1 else None
        allowed = [[part in own for part in range(len(schema.parts))] for own in schema.class_parts]
        self.register_buffer("allowed", torch.tensor(allowed), persistent=False)
        self.register_buffer("part_values", torch.tensor(schema.parts, dtype=torch.int32), persistent=False)

    def before_step(self, epoch: float) -> bool:
        changed = super().before_step(epoch)
        self.backbone.encoder.norm.requires_grad_(False)  # unused: the head reads the blocks directly
        return changed

    def encoded(self, seen: Batch) -> Batch:
        """The view with its `centers`, `tokens` and `whole`, ready for any number of points to be labelled."""
        centers = self.backbone.centers(seen["points"])
        states = self.backbone.encoder.states(*self.backbone.embed(seen["points"], centers))
        layers = [normalized(state) for number, state in enumerate(states) if number in self.fetched]
        tokens = torch.stack(layers).mean(0)
        return {**seen, "centers": centers, "tokens": tokens, "whole": self.described(tokens, seen)}

    def embedding(self, seen: Batch, centers: Tensor | None = None) -> Tensor:
        return self.encoded(seen)["whole"]

    def logits(self, encoded: Batch, points: Tensor, category: Tensor) -> Tensor:
        one_hot = category[:, None] == torch.arange(len(self.allowed), device=category.device)
        dtype = next(self.head.parameters()).dtype
        return widened(self.head(encoded["tokens"], encoded["centers"], points, one_hot.to(dtype), encoded["whole"]))

    def loss(self, batch: Batch) -> Tensor:
        encoded, category = self.encoded(batch), batch["label"].clamp(min=0)
        head, points, values = self.settings.head, batch["points"][..., :3], batch["parts"]
        if 0 < head.points < points.shape[1]:
            some = torch.rand_like(points[..., 0]).topk(head.points, sorted=False).indices
            points, values = take(points, some), values.gather(1, some)
        logits = self.logits(encoded, points, category).flatten(0, 1)
        parts = torch.bucketize(values, self.part_values).masked_fill(values == UNLABELLED, -1).flatten()
        weights = None
        if head.balance:
            counts = logits.new_zeros(logits.shape[1]).scatter_add_(0, parts.clamp(min=0), (parts >= 0).to(logits))
            weights = (counts + len(parts) / 100) ** -head.balance
        loss = F.cross_entropy(logits, parts, weights, ignore_index=-1, label_smoothing=head.label_smoothing)
        if self.guess is None:
            return loss
        guessing = F.cross_entropy(widened(self.guess(encoded["whole"].detach())), category)
        return loss + (guessing - guessing.detach())

    def probabilities(self, encoded: Batch, points: Tensor, category: Tensor) -> Tensor:
        """(B, N, parts) among the category's parts, for points in the cloud's coordinates."""
        logits = self.logits(encoded, placed(points, encoded), category)
        return logits.masked_fill(~self.allowed[category][:, None], -torch.inf).softmax(2)

    def best_parts(self, encoded: Batch, points: Tensor, category: Tensor) -> Iterator[Tensor]:
        """Each point's highest probability and its part, (B, N) each. Any number of points go a piece at a time."""
        pieces = points.split(max(1, (2**13 if on_cpu(points) else 2**18) // len(points)), 1)
        best = [self.probabilities(encoded, piece, category).max(2) for piece in pieces]
        return (torch.cat(column, 1) for column in zip(*best))

    def category_probabilities(self, encoded: Batch) -> Tensor:
        tokens, centers = encoded["tokens"], encoded["centers"]
        if self.guess is not None:
            return widened(self.guess(encoded["whole"])).softmax(1)
        # The authors' models have no guess. Show no preference, and see whose parts they predict.
        undecided = tokens.new_full((tokens.shape[0], len(self.allowed)), 1 / len(self.allowed))
        logits = widened(self.head(tokens, centers, centers, undecided, encoded["whole"]))
        return F.normalize(logits.softmax(2).mean(1) @ self.allowed.T.to(logits.dtype), p=1)

    def score(self, shapes: Subset, hardware: Hardware, votes: int = 1) -> Metrics:
        def count(seen: Batch) -> Tensor:
            _, predicted = self.best_parts(self.encoded(seen), seen["cloud"], seen["label"].clamp(min=0))
            is_own = torch.arange(predicted.shape[1], device=predicted.device) < seen["stored"][:, None]
            true = torch.bucketize(seen["parts"], self.part_values).clamp(max=len(self.part_values) - 1)
            return overlaps(predicted, true, is_own & (seen["parts"] != UNLABELLED), len(self.part_values))

        counts = self.eval().scorer.per_shape(shapes, hardware, count, whole=True).numpy()
        names, categories = self.schema.classes or ["all"], shapes.labels.clip(0)
        ious = shape_iou(counts, self.allowed.cpu().numpy()[categories])
        per_class = {names[label]: float(ious[categories == label].mean()) for label in sorted(set(categories))}
        by_shape = {"instance_miou": float(ious.mean()), "class_miou": statistics.fmean(per_class.values())}
        pooled = {"pooled_miou": _pooled_miou(counts), "point_accuracy": _point_accuracy(counts)}
        details = {"count": len(shapes), "per_class": per_class}
        if shapes.store.schema.benchmark:
            return by_shape | pooled | details
        # ShapeNetPart's rule rewards never naming a rare part, so elsewhere it comes last.
        return {
            **(pooled | by_shape | details),
            "per_part": {str(self.schema.parts[part]): iou for part, iou in pooled_ious(counts).items()},
            "pooled_miou_interval": resampled_interval(counts, _pooled_miou),
            "point_accuracy_interval": resampled_interval(counts, _point_accuracy),
        }

    def categories(self) -> list[str]:
        return self.schema.classes

    def answers(self, seen: Batch, shapes: Sequence[Shape], category: str | None) -> list[Segmentation]:
        return [self._answer(one, shape, category) for one, shape in zip(singly(self.encoded(seen)), shapes)]

    def _answer(self, encoded: Batch, shape: Shape, category: str | None) -> Segmentation:
        device = encoded["points"].device
        if category is None:
            certainty, chosen = self.category_probabilities(encoded).max(1)
        else:
            certainty, chosen = torch.ones(1), torch.tensor([self.schema.classes.index(category)], device=device)
        points, usable = shape.original_points()
        best = self.best_parts(encoded, torch.from_numpy(points)[None].to(device), chosen)
        probabilities, parts = (column[0].cpu().numpy() for column in best)
        name = self.schema.classes[int(chosen)] if self.schema.classes else None
        labels = np.where(usable, np.array(self.schema.parts)[parts], -1)
        return Segmentation(labels, probabilities * usable, name, float(certainty), *self.unfamiliar(encoded["whole"]))

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        encoded = self.encoded(seen)
        guessed = self.category_probabilities(encoded).argmax(1)
        category = guessed if category is None else torch.where(category < 0, guessed, category)
        return self.probabilities(encoded, points, category), category

    @classmethod
    def in_use(cls, settings: Settings, schema: Schema, weights: dict[str, Tensor]) -> Task:
        segmenter = cls(settings, schema)
        if "guess.weight" not in weights:
            segmenter.guess = None
        return segmenter

    @classmethod
    def usable(cls, shapes: Subset) -> Subset:
        store = shapes.store
        if store.parts is None:
            raise _no_parts(shapes)
        labelled = np.maximum.reduceat(store.parts, store.offsets[:-1])[shapes.rows] != UNLABELLED
        return only_labelled(shapes, labelled & (shapes.labels >= 0) if store.schema.classes else labelled)

    @classmethod
    def splits(cls, store: Store, settings: Settings) -> Splits:
        data = super().splits(store, settings)
        if len(data.schema.parts) < 2:
            raise P2VError(f"Segmentation needs two or more parts, and all points of {store.name} have one.")
        check_spelling(store)
        return data

    def matched(self, shapes: Subset) -> Subset:
        shapes, theirs = self.usable(shapes), shapes.store.schema
        if unknown := sorted(set(theirs.parts) - set(self.schema.parts)):
            raise P2VError(f"The model does not know the part labels {unknown[:8]}. Fine-tune it on this data.")
        if len(self.schema.classes) < 2:
            return Subset(shapes.store, shapes.rows, np.zeros(len(shapes), int))
        if not theirs.classes:
            example = self.schema.classes[0]
            raise P2VError(f"The model needs each shape's category. Sort the files into folders such as {example}/.")
        return shapes.labelled_as(self.schema.classes)


def _no_parts(shapes: Subset) -> P2VError:
    choices = shapes.store.provenance.label_choices
    remedy = "Name the column or property `label`, or pass --labels NAME_OR_COLUMN_NUMBER"
    if choices:
        remedy = f"If one of its columns ({', '.join(choices)}) is the label, say which, as in --labels {choices[0]}"
    return P2VError(f"Segmentation needs a part label per point, and {shapes.store.name} has no clear one. {remedy}.")
