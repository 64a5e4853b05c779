"""What the self-supervised tasks share: masking, a mask token, and a check that learning is healthy."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from p2v import fast
from p2v.data.batches import Batch
from p2v.data.schema import Schema
from p2v.data.splits import Splits, Subset
from p2v.geometry.points import squared_norm, take
from p2v.hardware import Hardware
from p2v.models.transformer import Transformer, normalized
from p2v.settings import Settings
from p2v.tasks.health import describe, linear_probe, spread_and_rank
from p2v.tasks.intervals import share_interval
from p2v.tasks.task import WHOLE_SHAPE_SETTINGS, Conflicts, Metrics, Task

HEALTH_SHAPES = 256
PROBE_SHAPES, INTERIM_PROBE_SHAPES = 12_000, 2000
CHECKING_SHARE = 0.04  # of the time


def masking_order(centers: Tensor, strategy: str) -> Tensor:
    """(B, T): an order of the patches whose tail is masked, so that "visible" is a slice."""
    order = torch.rand_like(centers[..., 0]).argsort(1)
    if strategy == "block":  # a random patch and its nearest neighbors
        return squared_norm(centers - take(centers, order[:, :1])).argsort(1, descending=True)
    return order


class Features(Task):
    """A backbone alone, judged by its features."""

    metrics: ClassVar = {"probe_accuracy": "Linear probe", "untrained_probe_accuracy": "Linear probe, random weights"}
    ignored: ClassVar[tuple[str, ...]] = ("head.", "eval.votes", *WHOLE_SHAPE_SETTINGS)
    outputs = ("embedding",)

    def collapsible(self, embeddings: Tensor, positions: Tensor) -> list[Tensor]:
        """Where a collapse would show: the patch tokens, then the targets if the task learns them."""
        return [normalized(embeddings)]

    @classmethod
    def least_interval(cls, shapes: int) -> float:
        """A check costs about as much as training on the shapes that it looks at."""
        return min(shapes, INTERIM_PROBE_SHAPES) / shapes / CHECKING_SHARE

    def evaluate(self, data: Splits, hardware: Hardware, final: bool) -> Metrics:
        def features(shapes: Subset) -> Tensor:
            return self.scorer.per_shape(shapes, hardware, self.embedding).float()

        def collapsible(seen: Batch) -> Tensor:
            embedded = self.backbone.embed(seen["points"], self.backbone.centers(seen["points"]))
            return torch.stack(self.collapsible(*embedded), 1).float()

        metrics: Metrics = {}
        states = self.eval().scorer.per_shape(data.train.at_most(HEALTH_SHAPES), hardware, collapsible)
        for name, state in zip(("token", "target"), states.unbind(1)):
            metrics[f"{name}_spread"], metrics[f"{name}_rank"] = spread_and_rank(state)
        train = data.train[data.train.labels >= 0].at_most(PROBE_SHAPES if final else INTERIM_PROBE_SHAPES)
        test = data.test[data.test.labels >= 0].at_most(PROBE_SHAPES // 3 if final else INTERIM_PROBE_SHAPES // 2)
        if len(data.schema.classes) > 1 and train and test:
            predicted = linear_probe(features(train), torch.from_numpy(train.labels), features(test))
            correct = int((predicted.numpy() == test.labels).sum())
            metrics |= {"probe_accuracy": correct / len(test), "count": len(test)}
            metrics["probe_accuracy_interval"] = share_interval(correct, len(test))
        return metrics

    @classmethod
    def remark(cls, metrics: Metrics) -> str:
        return describe(metrics)

    def conclusions(self, history: list[Metrics], data: Splits, hardware: Hardware) -> Metrics:
        if not any("probe_accuracy" in row for row in history):
            return {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            untrained = fast.rewritten(Features(self.settings, self.schema).to(hardware.device))
        return {"untrained_probe_accuracy": untrained.evaluate(data, hardware, final=True)["probe_accuracy"]}

    @classmethod
    def in_use(cls, settings: Settings, schema: Schema, weights: dict[str, Tensor]) -> Task:
        return Features(settings.replace({"model.patches": settings.eval.patches or settings.model.patches}), schema)

    def exported(self, seen: Batch, points: Tensor, category: Tensor | None) -> tuple[Tensor, ...]:
        return (self.embedding(seen),)


class MaskedPretext(Features):
    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        model = settings.model
        self.visible = model.patches - settings.masked_patches
        self.mask_token = nn.Parameter(torch.empty(model.dim).uniform_(-0.02, 0.02))
        self.decoder = None
        if settings.decoder.depth:
            self.decoder = Transformer(
                model.dim, settings.decoder.depth, model.heads, model.drop_path, model.attention_dropout
            )

    @classmethod
    def conflicts(cls, settings: Settings) -> Conflicts:
        if not 0 < settings.masked_patches < settings.model.patches:
            yield "mask.ratio", f"must mask some of the {settings.model.patches} patches and leave some visible"
        if not settings.decoder.depth and not settings.mask.shown_to_student:
            yield "decoder.depth", "leaves nothing to predict with. Raise it, or extend data2vec-pc"

    def shuffled_centers(self, points: Tensor) -> Tensor:
        """(B, T, 3), of which the first `visible` are shown to the student."""
        centers = self.backbone.centers(points)
        return take(centers, masking_order(centers, self.settings.mask.strategy))

    def with_mask_tokens(self, seen: Tensor) -> Tensor:
        """(B, visible, C) -> (B, T, C)."""
        masked = self.mask_token.expand(len(seen), self.settings.masked_patches, -1)
        return torch.cat([seen.to(masked.dtype), masked], 1)
