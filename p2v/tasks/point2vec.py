"""Point2Vec and data2vec-pc: a student predicts an EMA teacher's features for masked patches.

`loss_at` follows Listing 1 of the paper.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from p2v.data.batches import Batch
from p2v.data.schema import Schema
from p2v.geometry.points import take
from p2v.hardware import widened
from p2v.models.transformer import Transformer, normalized
from p2v.settings import Settings
from p2v.tasks.pretext import MaskedPretext, masking_order
from p2v.tasks.task import Conflicts


class Point2Vec(MaskedPretext):
    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        dim = settings.model.dim
        self.teacher: Transformer = copy.deepcopy(self.backbone.encoder).requires_grad_(False).eval()
        layers = [] if self.decoder else [nn.Linear(dim, dim), nn.GELU()]
        self.regressor = nn.Sequential(*layers, nn.Linear(dim, dim))

    def loss(self, batch: Batch) -> Tensor:
        return self.loss_at(batch["points"], self.shuffled_centers(batch["points"]))

    def loss_at(self, points: Tensor, centers: Tensor) -> Tensor:
        """The first `visible` centers are visible, and the rest are masked."""
        if self.settings.mask.count > 1:
            return self.loss_over_masks(points, centers)
        embeddings, positions = self.backbone.embed(points, centers, self.visible)
        targets = self.teacher_targets(embeddings, positions, skip=self.visible)
        predictions = self.predict(embeddings[:, : self.visible], positions)
        return F.smooth_l1_loss(widened(predictions), targets, beta=2.0)

    def loss_over_masks(self, points: Tensor, centers: Tensor) -> Tensor:
        """Several masks per cloud share one pass through tokenizer and teacher, as in data2vec 2.0."""
        mask = self.settings.mask
        embeddings, positions = self.backbone.embed(points, centers)
        targets = self.teacher_targets(embeddings, positions, skip=0)
        order = masking_order(centers.repeat_interleave(mask.count, 0), mask.strategy)
        order = order.unflatten(0, (-1, mask.count))  # (B, masks, T)
        predictions = self.predict(
            take(embeddings, order[..., : self.visible]).flatten(0, 1), take(positions, order).flatten(0, 1)
        )
        return F.smooth_l1_loss(widened(predictions), take(targets, order[..., self.visible :]).flatten(0, 1), beta=2.0)

    @torch.no_grad()
    def teacher_targets(self, embeddings: Tensor, positions: Tensor, skip: int) -> Tensor:
        """The normalised average of the teacher's last blocks, for all but the first `skip` patches."""
        unused = self.settings.model.depth - self.settings.teacher.target_layers
        states = self.teacher.states(embeddings.detach(), positions.detach(), skip)
        layers = [normalized(widened(state)) for number, state in enumerate(states) if number >= unused]
        return normalized(sum(layers[1:], layers[0]) / len(layers))

    def predict(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        """(B, masked, C), from the embeddings of the visible patches and the positions of all."""
        student, decoder, visible = self.backbone.encoder, self.decoder, self.visible
        if decoder is None:  # data2vec-pc: the masked positions give the shape away to the student
            return self.regressor(student(self.with_mask_tokens(embeddings), positions, skip=visible))
        if self.settings.mask.shown_to_student:  # the same with a decoder (Table 5)
            tokens = student(self.with_mask_tokens(embeddings), positions)
            return self.regressor(decoder(tokens, positions, skip=visible))
        return self.decode(student(embeddings, positions[:, :visible]), positions)

    def decode(self, seen: Tensor, positions: Tensor) -> Tensor:
        """(B, masked, C), from the student's tokens for the visible patches."""
        decoder, visible = self.decoder, self.visible
        assert decoder is not None
        if self.settings.decoder.attends_to == "visible":
            queries, context = positions[:, visible:], seen + positions[:, :visible]
            return self.regressor(decoder(self.mask_token.expand_as(queries), queries, context=context))
        return self.regressor(decoder(self.with_mask_tokens(seen), positions, skip=visible))

    def tau(self, epoch: float) -> float:
        teacher = self.settings.teacher
        warmed = min(epoch / teacher.warmup_epochs, 1) if teacher.warmup_epochs else 1
        return teacher.tau_start + (teacher.tau_end - teacher.tau_start) * warmed

    @torch.no_grad()
    def after_step(self, epoch: float) -> None:
        average = get_ema_multi_avg_fn(self.tau(epoch))
        average(list(self.teacher.parameters()), list(self.backbone.encoder.parameters()), None)

    def adopt(self, backbone_weights: dict[str, Tensor], its_inputs: list[str]) -> None:
        super().adopt(backbone_weights, its_inputs)
        self.teacher.load_state_dict(self.backbone.encoder.state_dict())

    def train(self, mode: bool = True) -> "Point2Vec":
        super().train(mode)
        self.teacher.eval()  # it never drops anything
        return self

    def collapsible(self, embeddings: Tensor, positions: Tensor) -> list[Tensor]:
        return [*super().collapsible(embeddings, positions), self.teacher_targets(embeddings, positions, skip=0)]

    @classmethod
    def conflicts(cls, settings: Settings) -> Conflicts:
        yield from super().conflicts(settings)
        if settings.teacher.target_layers > settings.model.depth:
            yield "teacher.target_layers", f"must not exceed model.depth={settings.model.depth}"
        if settings.mask.shown_to_student and settings.decoder.attends_to != "all":
            yield "decoder.attends_to", "has no effect with mask.shown_to_student. Drop one of them"
