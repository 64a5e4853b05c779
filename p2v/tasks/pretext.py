"""What the self-supervised tasks share: masking, a mask token, and a check that learning is healthy."""

import torch
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.splits import Shapes, Splits
from p2v.data.store import Schema
from p2v.data.views import fixed_sample
from p2v.geometry.points import squared_norm, take, unit_sphere
from p2v.hardware import Hardware
from p2v.models.backbone import max_and_mean
from p2v.models.transformer import Transformer, normalized
from p2v.settings import Settings
from p2v.tasks.health import describe, linear_probe, spread_and_rank
from p2v.tasks.task import Metrics, Task

HEALTH_SHAPES = 256
PROBE_SHAPES = 12_000


def masking_order(centers: Tensor, strategy: str) -> Tensor:
    """(B, T): an order of the patches whose tail is masked, so that "visible" is a slice."""
    order = torch.rand_like(centers[..., 0]).argsort(1)
    if strategy == "block":  # a random patch and its nearest neighbors
        return squared_norm(centers - take(centers, order[:, :1])).argsort(1, descending=True)
    return order


class Features(Task):
    """A backbone alone, judged by its features."""

    headline = "probe_accuracy"

    def watch(self, embeddings: Tensor, positions: Tensor) -> list[Tensor]:
        """Where a collapse would show: the patch tokens, then the targets if the task learns them."""
        return [normalized(embeddings)]

    def evaluate(self, data: Splits, hardware: Hardware, final: bool) -> Metrics:
        def points(batch: Batch) -> Tensor:
            return unit_sphere(fixed_sample(batch, self.settings.data))

        def features(shapes: Shapes) -> Tensor:
            return self.over(shapes, hardware, lambda batch: max_and_mean(self.backbone(points(batch))).float())

        def watch(batch: Batch) -> Tensor:
            sample = points(batch)
            embedded = self.backbone.embed(sample, self.backbone.centers(sample))
            return torch.stack(self.watch(*embedded), 1).float()

        metrics: Metrics = {}
        states = self.over(data.train.at_most(HEALTH_SHAPES), hardware, watch)
        for name, state in zip(("token", "target"), states.unbind(1)):
            metrics[f"{name}_spread"], metrics[f"{name}_rank"] = spread_and_rank(state)
        train = data.train[data.train.labels >= 0].at_most(PROBE_SHAPES if final else PROBE_SHAPES // 6)
        test = data.test[data.test.labels >= 0].at_most(PROBE_SHAPES // (3 if final else 12))
        if len(data.schema.classes) > 1 and train and test:
            predicted = linear_probe(features(train), torch.from_numpy(train.labels), features(test))
            metrics |= {
                "probe_accuracy": float((predicted.numpy() == test.labels).mean()),
                "count": len(test),
            }
        return metrics

    def remark(self, metrics: Metrics) -> str:
        return describe(metrics)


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

    def shuffled_centers(self, points: Tensor) -> Tensor:
        """(B, T, 3), of which the first `visible` are shown to the student."""
        centers = self.backbone.centers(points)
        return take(centers, masking_order(centers, self.settings.mask.strategy))

    def with_mask_tokens(self, seen: Tensor) -> Tensor:
        """(B, visible, C) -> (B, T, C)."""
        masked = self.mask_token.expand(len(seen), self.settings.masked_patches, -1)
        return torch.cat([seen.to(masked.dtype), masked], 1)
