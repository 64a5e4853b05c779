"""Point-MAE on the same backbone: reconstruct the points of masked patches."""

from torch import Tensor, nn

from p2v.data.batches import Batch
from p2v.data.schema import Schema
from p2v.geometry.grouping import patches_around
from p2v.geometry.points import squared_norm
from p2v.hardware import widened
from p2v.models.backbone import position_network
from p2v.settings import Settings
from p2v.tasks.pretext import MaskedPretext


def chamfer(predicted: Tensor, true: Tensor) -> Tensor:
    """The mean squared distance to the nearest point of the other patch, summed over both directions."""
    distances = squared_norm(predicted[..., None, :] - true[..., None, :, :])  # (B, T, K, K)
    return distances.min(-1).values.mean() + distances.min(-2).values.mean()


class PointMAE(MaskedPretext):
    ignored = (*MaskedPretext.ignored, "teacher.", "mask.count", "mask.shown_to_student", "decoder.attends_to")

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.decoder_position = position_network(settings.model.dim, settings.model.octaves)
        self.reconstruct = nn.Linear(settings.model.dim, 3 * settings.model.patch_size)

    def loss(self, batch: Batch) -> Tensor:
        assert self.decoder is not None
        backbone, visible = self.backbone, self.visible
        centers = self.shuffled_centers(batch["points"])
        patches = patches_around(centers, batch["points"], backbone.patch_size)
        embeddings = backbone.tokenize(patches, visible)
        seen = backbone.encoder(embeddings[:, :visible], backbone.position(centers[:, :visible]))
        decoded = self.decoder(self.with_mask_tokens(seen), self.decoder_position(centers), skip=visible)
        return chamfer(widened(self.reconstruct(decoded)).unflatten(2, (-1, 3)), patches[:, visible:, :, :3])
