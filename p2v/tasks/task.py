"""What the rest of p2v asks of a task. Only `loss` has no default."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import Shape
from p2v.data.files.values import spans, width
from p2v.data.schema import Schema
from p2v.data.splits import Splits, Subset, select
from p2v.data.store import Store
from p2v.data.views import SIZE_FEATURES, for_whole_shapes, view
from p2v.geometry.points import take
from p2v.hardware import Hardware, widened
from p2v.models.backbone import Backbone, max_and_mean
from p2v.progress import notice
from p2v.settings import Settings
from p2v.tables import Figure
from p2v.tasks.scoring import Scorer
from p2v.tasks.trust import Trust

Metrics = dict[str, Any]
Conflicts = Iterator[tuple[str, str]]  # a setting, and what is wrong with it

PRETEXT_SETTINGS = ("mask.", "decoder.", "teacher.", "eval.patches")
WHOLE_SHAPE_SETTINGS = ("data.targets", "data.target_column", "eval.folds", "augment.drop_patches")
PART_SETTINGS = ("head.interpolation_epsilon", "head.offsets", "head.points", "head.balance")
SIZE_WEIGHT = 0.2  # so that a few numbers of size are heard among many of shape


class Answer(Protocol):
    """What a model says of one shape."""

    def record(self) -> dict[str, Any]:
        """For JSON."""

    def lines(self, top: int) -> list[dict[str, str]]:
        """For a table: its cells by column, on up to `top` lines."""


def ranked_lines(ranking: Iterable[tuple[str, float]]) -> list[dict[str, str]]:
    return [{"label": label, "probability": Figure(f"{share:.1%}", share)} for label, share in ranking]


def only_labelled(shapes: Subset, labelled: np.ndarray) -> Subset:
    if not labelled.all() and not shapes.store.targets_digest:  # a table has said so already
        notice(f"Left out for lack of labels: {(~labelled).sum():,} shapes, such as {shapes[~labelled].names[0]}.")
    return shapes[labelled]


def singly(batch: Batch) -> Iterator[Batch]:
    """Each cloud as a batch of one."""
    return (dict(zip(batch, rows)) for rows in zip(*(tensor.split(1) for tensor in batch.values())))


class Task(nn.Module):
    targets: ClassVar[str | None] = None  # what it learns to predict, if anything
    metrics: ClassVar[dict[str, str]] = {}  # keys and titles
    amounts: ClassVar[tuple[str, ...]] = ()  # the metrics that are no shares, and so not shown in percent
    ignored: ClassVar[tuple[str, ...]] = ()  # settings, or sections of them, that mean nothing to it
    file_options: ClassVar[FileOptions] = FileOptions()  # how it has files read
    outputs: ClassVar[tuple[str, ...]] = ()  # the names of what `exported` returns
    labels_points: ClassVar[bool] = False  # whether its answers have `labels`, one for each point of the input

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__()
        self.settings, self.schema = settings, schema
        self.backbone = Backbone(settings.model, width(tuple(schema.use)))
        self.features = 2 * settings.model.dim + SIZE_FEATURES * bool(schema.units)  # of a whole shape
        self.scorer = Scorer(settings.data, schema)
        # How a function of fixed-size views is called in prediction. On a card, it is replayed from a CUDA graph.
        self.repeated: Callable[[Callable[[Batch], Tensor], Batch], Tensor] = _call
        self.trust: Trust | None = None  # once it is trained
        self._encoder_trains = True

    # Before training

    @classmethod
    def conflicts(cls, settings: Settings) -> Conflicts:
        yield from ()

    @classmethod
    def usable(cls, shapes: Subset) -> Subset:
        """The shapes that have the labels it needs."""
        return shapes

    @classmethod
    def splits(cls, store: Store, settings: Settings) -> Splits:
        """What it trains and is scored on. Data that it cannot learn from is refused."""
        return select(store, settings, cls.usable)

    def adopt(self, backbone_weights: dict[str, Tensor], its_inputs: list[str]) -> None:
        """Start from another model's backbone. Inputs that it never saw begin with no effect."""
        theirs = backbone_weights["tokenizer.lift.weight"]
        lift, known = F.pad(theirs[:, :3], (0, self.backbone.channels - 3)), spans(tuple(its_inputs))
        for name, span in spans(tuple(self.schema.use)).items():
            if name in known:
                lift[:, 3:][:, span] = theirs[:, 3:][:, known[name]]
        self.backbone.load_state_dict({**backbone_weights, "tokenizer.lift.weight": lift})

    # Training

    def view(self, batch: Batch, augmented: bool = False) -> Batch:
        return view(batch, self.settings.data, self.schema, self.settings.augment if augmented else None)

    def described(self, tokens: Tensor, seen: Batch) -> Tensor:
        """(B, features): the maximum and mean of a shape's tokens and, if size is an input, that."""
        if not self.schema.units:
            return max_and_mean(tokens)
        weight = SIZE_WEIGHT * self.settings.model.dim**0.5
        return torch.cat([max_and_mean(tokens), (weight * seen["size"]).to(tokens.dtype)], 1)

    def embedding(self, seen: Batch, centers: Tensor | None = None) -> Tensor:
        if centers is None and self.training and (dropped := self.settings.augment.drop_patches):
            centers = self.backbone.centers(seen["points"])
            kept = math.ceil((1 - dropped) * centers.shape[1])
            centers = take(centers, torch.rand_like(centers[..., 0]).topk(kept, sorted=False).indices)
        return self.described(self.backbone(seen["points"], centers), seen)

    def conclude(self, whole: Tensor) -> Tensor:
        """(B, outputs): what it says of whole shapes, from their embeddings."""
        return whole[:, :0]

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.view(batch, augmented=True))

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def before_step(self, epoch: float) -> bool:
        """Freeze or unfreeze the Transformer. True if that changed which weights train."""
        trains = epoch >= self.settings.train.frozen_epochs
        changed, self._encoder_trains = trains != self._encoder_trains, trains
        if changed:
            self.backbone.encoder.requires_grad_(trains)
        return changed

    def after_step(self, epoch: float) -> None:
        pass

    # Scoring

    @classmethod
    def headline(cls, scores: Iterable[str]) -> str:
        """The metric that comes first among some scores; empty if they have none."""
        return next((key for key in scores if key in cls.metrics), "")

    @classmethod
    def least_interval(cls, shapes: int) -> float:
        """In epochs of so many shapes, between evaluations that the user did not ask for."""
        return 0

    def evaluate(self, data: Splits, hardware: Hardware, final: bool) -> Metrics:
        """Scores on the test split. A `validation` score, if there is one, chooses the epoch to keep."""
        metrics = self.score(data.test, hardware, self.settings.eval.votes if final else 1) if data.test else {}
        if data.val:
            scores = self.score(data.val, hardware)
            metrics["validation"] = scores[self.headline(scores)]
        return metrics

    def score(self, shapes: Subset, hardware: Hardware, votes: int = 1) -> Metrics:
        return self.scores_of(shapes, self.outputs_and_features(shapes, hardware)[0])

    def scores_of(self, shapes: Subset, outputs: Tensor) -> Metrics:
        raise NotImplementedError

    def outputs_and_features(self, shapes: Subset, hardware: Hardware) -> tuple[Tensor, Tensor]:
        rows = self.eval().scorer.per_shape(shapes, hardware, self._outputs_and_features)
        return rows[:, : -self.features], rows[:, -self.features :]

    def _outputs_and_features(self, seen: Batch) -> Tensor:
        whole = self.embedding(seen)
        return torch.cat([self.conclude(whole), widened(whole)], 1)

    def temperature(self, shapes: Subset, outputs: Tensor) -> float:
        """What calibrates its probabilities, judging by held-out shapes."""
        return 1.0

    def matched(self, shapes: Subset) -> Subset:
        """Another data set's usable shapes, with their labels in this model's terms."""
        return self.usable(shapes).labelled_as(self.schema.classes)

    @classmethod
    def remark(cls, metrics: Metrics) -> str:
        """A line worth showing after an evaluation, if any."""
        return ""

    def conclusions(self, history: list[Metrics], data: Splits, hardware: Hardware) -> Metrics:
        """What a finished run's results hold besides its last scores."""
        logged = {key: [row[key] for row in history if key in row] for key in self.metrics if "voting" not in key}
        return {
            "best_on_test": {key: max(values) for key, values in logged.items() if values and key not in self.amounts}
        }

    # In use

    @classmethod
    def in_use(cls, settings: Settings, schema: Schema, weights: dict[str, Tensor]) -> "Task":
        """What is left of it once it is trained, ready for these weights."""
        return cls(settings, schema)

    def answers(self, seen: Batch, shapes: Sequence[Shape], category: str | None) -> list[Any]:
        """An `Answer` for each cloud of a view."""
        raise NotImplementedError

    def concluded(self, seen: Batch) -> tuple[Tensor, Sequence[bool | None]]:
        """The outputs for each cloud of a view, and whether it is unfamiliar."""
        rows = self.repeated(self._outputs_and_features, for_whole_shapes(seen))
        return rows[:, : -self.features], self.unfamiliar(rows[:, -self.features :])

    def unfamiliar(self, features: Tensor) -> Sequence[bool | None]:
        """None from a model that has no record of its training shapes."""
        return self.trust.is_unfamiliar(features) if self.trust else [None] * len(features)

    def categories(self) -> list[str]:
        """What a user may tell it about a shape."""
        return []

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        """The outputs of the ONNX graph, from a view and all of its clouds' points."""
        raise NotImplementedError


def _call(function: Callable[[Batch], Tensor], seen: Batch) -> Tensor:
    return function(seen)
