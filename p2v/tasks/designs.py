"""Point2Vec on generated shapes, which also learns to tell their designs apart. This makes the built-in model.

Point2Vec alone describes patches well. Knowing which shapes are variants of each other teaches what matters about
a whole one, which is what a search and a few labels rely on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.generated.store import NAME
from p2v.data.schema import Schema
from p2v.hardware import widened
from p2v.settings import Settings
from p2v.tasks.point2vec import Point2Vec
from p2v.tasks.task import Conflicts

SHARPNESS = 12  # turns cosines into logits
DESIGN_WEIGHT, FAMILY_WEIGHT = 0.05, 0.1  # beside Point2Vec's loss


class Point2VecWithDesigns(Point2Vec):
    ignored = (*Point2Vec.ignored, "mask.count", "mask.shown_to_student")
    family_of: Tensor

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        names = [design.partition(" ")[0] for design in schema.classes]
        families = sorted(set(names))
        self.register_buffer("family_of", torch.tensor([*map(families.index, names)]), persistent=False)
        self.norm = nn.BatchNorm1d(self.features)
        self.designs = nn.Linear(self.features, len(names), bias=False)
        self.families = nn.Linear(self.features, len(families))

    def loss(self, batch: Batch) -> Tensor:
        embeddings, positions = self.backbone.embed(batch["points"], self.shuffled_centers(batch["points"]))
        targets = self.teacher_targets(embeddings, positions, skip=self.visible)
        seen = self.backbone.encoder(embeddings[:, : self.visible], positions[:, : self.visible])
        predictions, whole = self.decode(seen, positions), self.described(seen, batch)
        cosines = F.normalize(self.norm(whole)) @ F.normalize(self.designs.weight).T
        design, family = batch["label"], self.family_of[batch["label"]]
        return (
            F.smooth_l1_loss(widened(predictions), targets, beta=2.0)
            + DESIGN_WEIGHT * F.cross_entropy(SHARPNESS * widened(cosines), design)
            + FAMILY_WEIGHT * F.cross_entropy(widened(self.families(whole)), family, label_smoothing=0.1)
        )

    @classmethod
    def conflicts(cls, settings: Settings) -> Conflicts:
        yield from super().conflicts(settings)
        if settings.data.name != NAME:
            yield "data.name", "has no designs. For your own files, run: p2v pretrain small-fast --checkpoint base"
