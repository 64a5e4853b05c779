"""The Python interface: `p2v.load(...)` and the model that it returns."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from p2v import fast
from p2v.data.batches import Batch, collate, to_device, width_of
from p2v.data.files.options import NOTHING, FileOptions
from p2v.data.files.reading import Shape, read
from p2v.data.schema import Schema
from p2v.data.views import placed, unplaced, view
from p2v.errors import P2VError, nearest
from p2v.fast.capture import CapturedPrediction
from p2v.fast.stream import Stream
from p2v.files import digest
from p2v.geometry.grouping import interpolate
from p2v.hardware import Hardware
from p2v.inference.inputs import Inputs, all_readable
from p2v.inference.locating import read_model
from p2v.models.backbone import Backbone
from p2v.tasks.task import singly
from p2v.training.checkpoint import Checkpoint

CloudLike = np.ndarray | Tensor | str | os.PathLike[str]
Clouds = CloudLike | Iterable[CloudLike]
LEVELS = ("shape", "patch", "point")
SEEN_IN_VIEWS = ("orientation", "log_size", "use", "value_moments")


def load(model: str | os.PathLike[str], device: str | None = None, precision: str | None = None) -> "Model":
    """Open `base`, a run folder, a checkpoint (p2v's or the authors'), or a released model by name.

    The device defaults to the best one present. The precision defaults to fp32, in which a result
    does not depend on what else is in the batch.
    """
    hardware = Hardware.choose(device, precision or "fp32")
    return Model(read_model(Path(model)), hardware, os.fspath(model))


class Model:
    """A trained model. Clouds are (N, 3 or more) arrays, tensors or paths, in any units and of any sizes.

    `up` names the clouds' vertical axis, and defaults to that of the model's training files. It and the
    other `options`, such as `units` and `columns`, are those of the command line.
    A cloud that cannot be used raises `P2VError`.
    """

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, name: str) -> None:
        self.checkpoint, self.hardware, self.name = checkpoint.slim(), hardware, name
        self.settings, self.schema = checkpoint.settings, checkpoint.schema
        self.network = checkpoint.task().to(hardware.device)
        self._built_from: Any = None
        self._follow_changes()

    @property
    def backbone(self) -> Backbone:
        """An ordinary `nn.Module` from y-up clouds in the unit sphere (B, N, 3) to tokens (B, T, C)."""
        return self.network.backbone

    @property
    def classes(self) -> list[str]:
        """A classifier's classes, or a segmenter's categories."""
        return self.schema.classes if self.task.targets else []

    @overload
    def embed(
        self, clouds: Clouds, level: Literal["shape", "patch"] = ..., up: str | None = ..., **options: Any
    ) -> np.ndarray: ...
    @overload
    def embed(
        self, clouds: Clouds, level: Literal["point"], up: str | None = ..., **options: Any
    ) -> list[np.ndarray]: ...
    def embed(self, clouds: Clouds, level: str = "shape", up: str | None = None, **options: Any) -> Any:
        """Features per shape (B, 2C), per patch (B, T, C), or per point: an (N, C) array for each cloud."""
        if level not in LEVELS:
            raise P2VError(f"The level is one of {', '.join(LEVELS)}, not {level}.")
        encoded = self.encoded(self._shapes(clouds, FileOptions(up=up, **options)))
        if level == "point":
            return [np.concatenate(list(point_features(shape, found))) for shape, found in encoded]
        rows = [found["whole" if level == "shape" else "tokens"][0].cpu().numpy() for _, found in encoded]
        width = (self.task.features,) if level == "shape" else (self.backbone.patches, self.backbone.dim)
        return np.array(rows, np.float32).reshape(-1, *(rows[0].shape if rows else width))

    def predict(self, clouds: Clouds, up: str | None = None, category: str | None = None, **options: Any) -> list[Any]:
        """Per cloud: a classifier's `Prediction`, a regression's `Estimate`, or a segmenter's `Segmentation`.

        A segmenter works out each cloud's `category` unless it is given.
        """
        return [answer for _, answer in self.predictions(self._shapes(clouds, FileOptions(up=up, **options)), category)]

    # What follows serves the commands, which stream shapes and go on after a broken file.

    def settled(self, orientation: str, up: str | None = None) -> "Model":
        """For files that lie like this. Only `base` leaves that open; any other model stays as it was trained."""
        if (schema := self.schema.settled(orientation, up)) == self.schema:
            return self
        return Model(dataclasses.replace(self.checkpoint, schema=schema), self.hardware, self.name)

    def fingerprint(self) -> str:
        """Equal for models that embed alike."""
        data, model = self.settings.data, self.settings.model
        sizes = [data.points, data.sampling, self.schema.pool, model.heads, self.backbone.patches, model.patch_size]
        more = {key: value for key, value in self.schema.essentials().items() if key in SEEN_IN_VIEWS}
        more |= {"mean_of_blocks": True} if model.mean_of_blocks else {}
        return digest([self.checkpoint.digest(), sizes, *([more] if more else [])])

    @property
    def assumptions(self) -> FileOptions:
        return self.task.file_options.or_else(self.schema.assumptions())

    def required(self, given: FileOptions) -> FileOptions:
        """The given options, with what this model needs of every file."""
        if given.use and given.inputs != tuple(self.schema.use):
            takes = " and ".join(self.schema.use) or "only coordinates"
            raise P2VError(f"{self.name} takes {takes}. Leave out --use, or fine-tune it with --use {given.use}.")
        return self.schema.requirements().or_else(given)

    def inputs(self, given: FileOptions, usual: FileOptions = NOTHING) -> Inputs:
        return Inputs(self.required(given), usual.or_else(self.assumptions), self.schema)

    def _shapes(self, clouds: Clouds, given: FileOptions) -> Iterator[Shape]:
        inputs = self.inputs(given)

        def shapes(number: int, cloud: Any) -> Iterable[Shape]:
            if isinstance(cloud, str | os.PathLike):
                return (shape for entry in inputs.entries([cloud]) for shape in read(entry))
            try:
                points = np.asarray(cloud.detach().cpu().double() if isinstance(cloud, Tensor) else cloud)
            except ValueError:
                raise P2VError(f"Cloud {number} has rows of differing lengths.") from None
            return [inputs.shape_of(points, f"Cloud {number}")]

        is_single = isinstance(clouds, str | os.PathLike) or getattr(clouds, "ndim", 3) < 3
        listed: Any = [clouds] if is_single else clouds
        every = itertools.chain.from_iterable(itertools.starmap(shapes, enumerate(listed)))
        return all_readable(inputs.counting(every, self.settings.data.points))

    def _follow_changes(self) -> None:
        """The user may have hooked, swapped or moved parts of the backbone since the last call."""
        if self._built_from != (configuration := fast.configuration(self.network)):
            self._built_from, self.task = configuration, fast.rewritten(self.network)
            self._is_changed = bool(fast.changed_parts(self.network))
            if self.hardware.cuda and not self._is_changed:
                self.task.repeated = CapturedPrediction()
        self.network.eval()
        self.task.eval()

    def _each[Row](
        self, shapes: Iterable[Shape], compute: Callable[[Batch, Sequence[Shape]], Iterable[Row]]
    ) -> Iterator[tuple[Shape, Row]]:
        """Each shape with its row of what `compute` makes of some shapes and their view."""

        def rows(group: list[Shape], part: slice) -> Iterable[Row]:
            return compute(self._view(group[part]), group[part])

        self._follow_changes()
        if self.hardware.cuda:  # kernels launch on the current card, which another model may have changed
            torch.cuda.set_device(self.hardware.device)
        with Stream(self.hardware, in_order=self._is_changed) as stream:
            for _, alike in itertools.groupby(shapes, self.schema_for):
                for group in _in_batches(alike, stream.batch_size):
                    yield from zip(group, stream.rows(functools.partial(rows, group), len(group)))

    def _view(self, shapes: list[Shape]) -> Batch:
        data, width = self.settings.data, width_of(self.settings.data, self.schema.pool)
        clouds = [shape.cloud for shape in shapes if shape.cloud]
        arrays = [{name: own[:width] for name, own in cloud.arrays().items() if name != "parts"} for cloud in clouds]
        batch = collate(arrays, [cloud.metres for cloud in clouds], data.points)
        return view(to_device(batch, self.hardware.device), data, self.schema_for(shapes[0]))

    def schema_for(self, shape: Shape) -> Schema:
        assert shape.cloud
        return self.schema.settled(shape.cloud.orientation)

    def encoded(self, shapes: Iterable[Shape]) -> Iterator[tuple[Shape, Batch]]:
        """Each shape with its view, `centers`, `tokens` and features as a `whole`, as a batch of one."""

        def encode(seen: Batch, _: Sequence[Shape]) -> Iterator[Batch]:
            centers = self.task.backbone.centers(seen["points"])
            tokens = self.task.backbone(seen["points"], centers).float()
            return singly(seen | {"centers": centers, "tokens": tokens, "whole": self.task.described(tokens, seen)})

        return self._each(shapes, encode)

    def check_predicts(self, category: str | None = None) -> None:
        if not self.task.targets:
            raise P2VError(
                f"{self.name} is a pre-trained backbone: it can embed and search, but knows no labels. To predict, "
                f"fine-tune it:\n  p2v finetune small-classification --data FOLDER --checkpoint {self.name}"
            )
        if category is not None and not self.task.categories():
            raise P2VError(f"{self.name} is not a segmenter with categories. Leave out the category.")
        if category is not None and category not in self.task.categories():
            raise P2VError(f"The model has no category {category}. The nearest is {nearest(category, self.classes)}.")

    def predictions(self, shapes: Iterable[Shape], category: str | None = None) -> Iterator[tuple[Shape, Any]]:
        self.check_predicts(category)
        return self._each(shapes, lambda seen, group: self.task.answers(seen, group, category))


def _in_batches(shapes: Iterable[Shape], size: int) -> Iterator[list[Shape]]:
    """Fewer at a time if their files are large."""
    group: list[Shape] = []
    for shape in shapes:
        group.append(shape)
        if len(group) == size or sum(len(member.content.points) for member in group if member.content) > 1 << 22:
            yield group
            group = []
    yield from [group] if group else []


def features_at(points: np.ndarray, encoded: Batch) -> np.ndarray:
    """(N, C): one shape's tokens, interpolated to points in its cloud's coordinates."""
    places = placed(torch.from_numpy(points)[None].to(encoded["tokens"].device), encoded)
    return interpolate(encoded["tokens"], encoded["centers"], places)[0].cpu().numpy()


def point_features(shape: Shape, encoded: Batch) -> Iterator[np.ndarray]:
    """(N, C) for all of the input's points, in pieces. Points that are not finite get zeros."""
    points, usable = shape.original_points()
    for start in range(0, len(points), 1 << 15):
        piece = slice(start, start + (1 << 15))
        yield features_at(points[piece], encoded) * usable[piece, None]


def patch_centers(shape: Shape, encoded: Batch) -> np.ndarray:
    """(T, 3), in the input's coordinates."""
    assert shape.cloud
    return shape.cloud.frame.to_file(unplaced(encoded["centers"], encoded)[0].cpu().numpy())
