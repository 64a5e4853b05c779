"""The Python interface: `p2v.load(...)` and the model that it returns."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from p2v import fast
from p2v.data.batches import Batch, collate, to_device
from p2v.data.cloud import Geometry, normalize, turned_back
from p2v.data.reading import Options, Shape, cleaned, read
from p2v.data.views import fixed_sample
from p2v.errors import P2VError, nearest
from p2v.fast.capture import Captured
from p2v.files import digest
from p2v.hardware import Hardware
from p2v.inference.inputs import find_items, with_notices
from p2v.inference.locating import read_model
from p2v.models.backbone import Backbone, max_and_mean
from p2v.tasks.classification import Classification
from p2v.tasks.encoded import Encoded, encode
from p2v.tasks.segmentation import Segmentation as SegmentationTask
from p2v.training.checkpoint import Checkpoint

CloudLike = np.ndarray | Tensor | str | os.PathLike[str]
Clouds = CloudLike | Iterable[CloudLike]
LEVELS = ("shape", "patch", "point")


@dataclass(frozen=True)
class Prediction:
    """A classifier's answer. `probabilities` has every class, the likeliest first."""

    label: str
    probability: float
    probabilities: dict[str, float]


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


def load(model: str | os.PathLike[str], device: str | None = None, precision: str | None = None) -> "Model":
    """Open a run folder, a checkpoint (p2v's or the authors'), or a released model by name.

    The device defaults to the best one present. The precision defaults to fp32, in which a result
    does not depend on what else is in the batch.
    """
    hardware = Hardware.choose(device, precision or "fp32")
    return Model(read_model(Path(model)), hardware, os.fspath(model))


class Model:
    """A trained model. Clouds are (N, 3 or more) arrays, tensors or paths, in any units and of any sizes.

    `up` names the clouds' vertical axis. It defaults to that of the model's training files.
    A cloud that cannot be used raises `P2VError`.
    """

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, name: str) -> None:
        self.checkpoint, self.hardware, self.name = checkpoint.slim(), hardware, name
        self.settings, self.schema = checkpoint.settings, checkpoint.schema
        self.network = checkpoint.task().to(hardware.device)
        self.batch_size = 128 if hardware.cuda else 32
        self._built_from: Any = None
        self._follow_changes()

    def _follow_changes(self) -> None:
        """The user may have hooked, swapped or moved parts of the backbone since the last call."""
        if self._built_from == (configuration := fast.configuration(self.network)):
            return
        self._built_from, self.task = configuration, fast.rewritten(self.network)
        if isinstance(task := self.task, Classification):
            self._classify: Callable[[Batch], Tensor] = task.probabilities
            if self.hardware.cuda and not fast.changed_parts(self.network):
                self._classify = Captured(task.probabilities, "prediction")

    @property
    def backbone(self) -> Backbone:
        """A plain `nn.Module` from y-up clouds in the unit sphere (B, N, 3) to tokens (B, T, C)."""
        return self.network.backbone

    @property
    def classes(self) -> list[str]:
        """A classifier's classes, or a segmenter's categories."""
        return self.schema.classes if self.settings.supervised else []

    @overload
    def embed(self, clouds: Clouds, level: Literal["shape", "patch"] = ..., up: str | None = ...) -> np.ndarray: ...
    @overload
    def embed(self, clouds: Clouds, level: Literal["point"], up: str | None = ...) -> list[np.ndarray]: ...
    def embed(self, clouds: Clouds, level: str = "shape", up: str | None = None) -> Any:
        """Features per shape (B, 2C), per patch (B, T, C), or per point: an (N, C) array for each cloud."""
        if level not in LEVELS:
            raise P2VError(f"The level is one of {', '.join(LEVELS)}, not {level}.")
        encoded = self.encoded(self._shapes(clouds, up))
        if level == "point":
            return [np.concatenate(list(self.point_features(shape, found, up))) for shape, found in encoded]
        tokens = (found.tokens for _, found in encoded)
        rows = [(max_and_mean(one) if level == "shape" else one)[0].cpu().numpy() for one in tokens]
        width = (2 * self.backbone.dim,) if level == "shape" else (self.backbone.patches, self.backbone.dim)
        return np.array(rows, np.float32).reshape(-1, *width)

    def predict(self, clouds: Clouds, up: str | None = None, category: str | None = None) -> list[Any]:
        """A `Prediction` per cloud from a classifier, or a `Segmentation` from a segmenter.

        A segmenter works out each cloud's `category` unless it is given.
        """
        return [answer for _, answer in self.predictions(self._shapes(clouds, up), up, category)]

    # What follows serves the commands, which stream shapes and go on after a broken file.

    def fingerprint(self) -> str:
        """Equal for models that embed alike."""
        data, model = self.settings.data, self.settings.model
        sizes = [data.points, data.sampling, self.schema.pool, model.heads, model.patches, model.patch_size]
        return digest([self.checkpoint.digest(), sizes])

    def reading_options(self, up: str | None) -> Options:
        if up in ("x", "z") and self.schema.up is None:
            raise P2VError(
                f"{self.name} was trained on files with no stated up axis, so there is nothing to turn yours to. "
                "Leave out --up if they stand like the training files, or train again with --up."
            )
        return Options(up or self.schema.up, self.schema.pool)

    def _shapes(self, clouds: Clouds, up: str | None) -> Iterator[Shape]:
        options = self.reading_options(up)
        single = isinstance(clouds, str | os.PathLike) or getattr(clouds, "ndim", 3) < 3

        def shapes(number: int, cloud: Any) -> Iterable[Shape]:
            if isinstance(cloud, str | os.PathLike):
                return (shape for item in find_items([cloud]) for shape in read(item, options))
            try:
                points = np.asarray(cloud.detach().cpu().double() if isinstance(cloud, Tensor) else cloud)
            except ValueError:
                raise P2VError(f"Cloud {number} has rows of differing lengths.") from None
            return [cleaned(Shape(f"Cloud {number}", None, None, Geometry(points)), options)]

        listed: Any = [clouds] if single else clouds
        for shape in itertools.chain.from_iterable(itertools.starmap(shapes, enumerate(listed))):
            if shape.problem:
                raise P2VError(f"{shape.name} {shape.problem}.")
            yield shape

    def _batches(self, shapes: Iterable[Shape]) -> Iterator[tuple[Sequence[Shape], Batch]]:
        self._follow_changes()
        self.network.eval()
        self.task.eval()
        if self.hardware.cuda:  # kernels launch on the current card, which another model may have changed
            torch.cuda.set_device(self.hardware.device)
        points = self.settings.data.points
        used = points if self.settings.data.sampling == "random" else max(points, self.schema.pool)
        group: list[Shape] = []
        for shape in itertools.chain(with_notices(shapes, points), [None]):
            group += [shape] if shape else []
            held = sum(len(member.geometry.points) for member in group if member.geometry)
            if group and (shape is None or len(group) == self.batch_size or held > 1 << 22):
                batch = collate([(member.cloud.points[:used], None) for member in group if member.cloud], points)
                yield group, to_device(batch, self.hardware.device)
                group = []

    def encoded(self, shapes: Iterable[Shape]) -> Iterator[tuple[Shape, Encoded]]:
        """Each shape with its tokens, as a batch of one."""
        for group, batch in self._batches(shapes):
            with torch.no_grad(), self.hardware.autocast():
                encoded = encode(self.task.backbone, fixed_sample(batch, self.settings.data))
            yield from zip(group, encoded.singly())

    def _original_points(self, shape: Shape, up: str | None) -> tuple[Tensor, np.ndarray]:
        """All of the input's points in the clean cloud's coordinates (1, N, 3), and which are finite."""
        assert shape.geometry and shape.cloud
        with np.errstate(all="ignore"):
            points = normalize(
                shape.geometry.points[:, :3], shape.cloud.center, shape.cloud.radius, up or self.schema.up
            )
        finite = np.isfinite(points).all(1)
        points = np.nan_to_num(points).clip(-1e3, 1e3)
        return torch.from_numpy(points)[None].to(self.hardware.device), finite

    def point_features(self, shape: Shape, encoded: Encoded, up: str | None) -> Iterator[np.ndarray]:
        """(N, C) in pieces. Points that are not finite get zeros."""
        points, finite = self._original_points(shape, up)
        for start in range(0, len(finite), 1 << 15):
            piece = slice(start, start + (1 << 15))
            yield encoded.at(points[:, piece])[0].cpu().numpy() * finite[piece, None]

    def patch_centers(self, shape: Shape, encoded: Encoded, up: str | None) -> np.ndarray:
        """(T, 3), in the input's coordinates."""
        assert shape.cloud
        centers = (encoded.centers * encoded.radius + encoded.origin)[0].cpu().double().numpy()
        return turned_back(centers, up or self.schema.up) * shape.cloud.radius + shape.cloud.center

    def check_predicts(self, category: str | None = None) -> None:
        if not self.settings.supervised:
            raise P2VError(
                f"{self.name} is a pre-trained backbone: it can embed and search, but knows no labels. To predict, "
                f"fine-tune it:\n  p2v finetune small-classification --data FOLDER --checkpoint {self.name}"
            )
        if category is not None and not (isinstance(self.task, SegmentationTask) and self.classes):
            raise P2VError(f"{self.name} is not a segmenter with categories. Leave out the category.")
        if category is not None and category not in self.classes:
            raise P2VError(f"The model has no category {category}. The nearest is {nearest(category, self.classes)}.")

    def predictions(
        self, shapes: Iterable[Shape], up: str | None, category: str | None = None
    ) -> Iterator[tuple[Shape, Any]]:
        self.check_predicts(category)
        answers: list[Any]
        for group, batch in self._batches(shapes):
            with torch.no_grad(), self.hardware.autocast():
                if isinstance(self.task, SegmentationTask):
                    encoded = self.task.encode(batch).singly()
                    answers = [self._segment(*pair, up, category) for pair in zip(group, encoded)]
                else:
                    answers = [self._ranked(row) for row in self.class_probabilities(batch).tolist()]
            yield from zip(group, answers)

    def class_probabilities(self, batch: Batch) -> Tensor:
        # A captured call reuses its tensors, so they must outlive a caller's inference mode.
        with torch.inference_mode(False), torch.no_grad(), self.hardware.autocast():
            if not self.hardware.cuda:
                return self._classify(batch)
            # Sampled first and padded to a power of two, clouds of any sizes share a few captured shapes.
            clouds = len(batch["points"])
            rows = torch.arange(1 << (clouds - 1).bit_length(), device=self.hardware.device) % clouds
            return self._classify({"points": fixed_sample(batch, self.settings.data)[rows]})[:clouds]

    def _ranked(self, probabilities: list[float]) -> Prediction:
        ranked = sorted(zip(self.classes, probabilities), key=lambda pair: -pair[1])
        return Prediction(*ranked[0], dict(ranked))

    def _segment(self, shape: Shape, encoded: Encoded, up: str | None, category: str | None) -> Segmentation:
        assert isinstance(self.task, SegmentationTask)
        if category is None:
            certainty, chosen = self.task.category_probabilities(encoded).max(1)
        else:
            chosen = torch.tensor([self.classes.index(category)], device=self.hardware.device)
            certainty = torch.ones(1)
        points, finite = self._original_points(shape, up)
        best = [piece[0].max(1) for piece in self.task.probabilities(encoded, points, chosen)]
        probabilities, parts = (torch.cat(column).cpu().numpy() for column in zip(*best))
        labels = np.where(finite, np.array(self.schema.parts)[parts], -1)
        name = self.classes[int(chosen)] if self.classes else None
        return Segmentation(labels, probabilities * finite, name, float(certainty))
