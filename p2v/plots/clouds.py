"""Pictures of clouds: masking (Figure 4), features as colours (Figure 5) and parts (Figure 7)."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from p2v.data.batches import Batch, collate
from p2v.data.files.content import Content
from p2v.data.files.frame import turned
from p2v.data.files.parts import UNLABELLED
from p2v.data.files.reading import Shape
from p2v.data.schema import Schema
from p2v.data.views import view
from p2v.errors import P2VError, require
from p2v.files import replacing
from p2v.geometry.grouping import nearest_points
from p2v.geometry.points import take
from p2v.geometry.sampling import farthest_points, outermost
from p2v.inference.model import Model, features_at, point_features
from p2v.inference.ply import part_colors, write_ply
from p2v.outputs import OutputFolder
from p2v.plots.canvas import figure
from p2v.plots.shading import BACK, FRONT, shaded
from p2v.settings import Settings
from p2v.tasks.pretext import masking_order

Panel = tuple[str, np.ndarray, np.ndarray]  # title, y-up points, colours
MAX_DRAWN = 20_000
BLUE, ORANGE = (0.2, 0.45, 0.8), (0.95, 0.5, 0.1)


def _grid(panels: Sequence[Panel], columns: int) -> Any:
    rows = math.ceil(len(panels) / columns)
    drawn = figure(2.1 * columns, 2.2 * rows)
    for number, (title, points, colors) in enumerate(panels, 1):
        shown = np.flatnonzero((np.abs(points) < 1.5).all(1))  # no strays, and nothing that is not finite
        shown = np.random.default_rng(0).permutation(shown)[:MAX_DRAWN]
        x, y, depth = FRONT @ points[shown].T
        order = np.argsort(depth)
        axes = drawn.add_subplot(rows, columns, number, aspect="equal", xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
        axes.scatter(x[order], y[order], min(12, 300 / len(shown) ** 0.5), colors[shown][order], linewidths=0)
        axes.set_title(title, fontsize=9)
        axes.axis("off")
    return drawn


def _title(shape: Shape) -> str:
    return Path(shape.name).name[-28:]


def masking(shapes: Sequence[Shape], settings: Settings) -> Any:
    """What each method's student gets to see."""
    panels: list[Panel] = []
    torch.manual_seed(settings.seed)
    visible = settings.model.patches - settings.masked_patches
    for shape in shapes:
        assert shape.cloud
        points = view(collate([shape.cloud.arrays()], [1], settings.data.points), settings.data, Schema())["points"]
        centers = take(points, farthest_points(points, settings.model.patches, outermost(points)))
        centers = take(centers, masking_order(centers, settings.mask.strategy))
        seen = points[0, nearest_points(centers[:, :visible], points, settings.model.patch_size).unique()].numpy()
        leaked = centers[0, visible:].numpy()
        blue = np.tile(BLUE, (points.shape[1], 1))
        panels += [
            (_title(shape), points[0].numpy(), blue),
            (
                "data2vec-pc: masked centres leak",
                np.vstack([seen, leaked]),
                np.vstack([blue[: len(seen)], [ORANGE] * len(leaked)]),
            ),
            ("point2vec: visible patches only", seen, blue[: len(seen)]),
        ]
    return _grid(panels, 3)


def _as_colors(encoded: Batch) -> Batch:
    """The tokens' three principal components, each stretched to 0..1."""
    tokens = encoded["tokens"][0].cpu() - encoded["tokens"][0].cpu().mean(0)
    axes = torch.linalg.svd(tokens, full_matrices=False).Vh[:3]
    components = tokens @ axes.T
    components = components * (components**3).sum(0).sign()  # the sign of an axis is arbitrary
    low, high = components.aminmax(dim=0)
    return {**encoded, "tokens": ((components - low) / (high - low).clamp(min=1e-9))[None].to(encoded["tokens"])}


def features(model: Model, shapes: Sequence[Shape], outputs: OutputFolder) -> Any:
    panels = []
    for shape, encoded in model.encoded(shapes):
        assert shape.content and shape.cloud
        colored = _as_colors(encoded)
        colors = np.concatenate(list(point_features(shape, colored))).clip(0, 1)
        write_ply(outputs.output_for(shape.name, ".features.ply"), shape.content, colors)
        # A mesh's vertices are not its shape, so the picture shows its sampled surface.
        points = shape.cloud.points[:MAX_DRAWN]
        panels.append((_title(shape), points, features_at(points, colored).clip(0, 1)))
    return _grid(panels, min(len(panels), 4))


def parts(model: Model, shapes: Sequence[Shape]) -> Any:
    if not model.task.labels_points:
        raise P2VError(f"{model.name} is not a segmenter. Train one with: p2v finetune --task segmentation")
    panels: list[Panel] = []
    shown: set[int] = set()
    for shape, answer in model.predictions(map(_as_its_cloud, shapes)):
        assert shape.cloud
        points, truth = shape.cloud.points, shape.cloud.parts
        if truth is not None:
            panels.append((f"{_title(shape)}: truth", points, part_colors(truth)))
        title = _title(shape) if truth is None else f"predicted, {(answer.labels == truth).mean():.0%} agree"
        panels.append((title, points, part_colors(answer.labels)))
        shown.update(np.unique(answer.labels).tolist(), [] if truth is None else np.unique(truth).tolist())
    drawn, labels = _grid(panels, min(len(panels), 4)), sorted(shown)
    patches = require("matplotlib.patches", "plot", "Plotting")
    entries = [
        patches.Patch(color=color, label="unlabelled" if label == UNLABELLED else str(label))
        for label, color in zip(labels, part_colors(np.array(labels)))
    ]
    drawn.legend(
        handles=entries, title="Part", loc="outside lower center", ncols=min(2 * len(panels), 8), frameon=False
    )
    return drawn


def save_portrait(shape: Shape, path: Path) -> None:
    """From two sides and with its extent, to tell what it is."""
    assert shape.cloud and shape.content
    image, draw = (require(f"PIL.{name}", "plot", "Drawing shapes") for name in ("Image", "ImageDraw"))
    faces = shape.content.faces if shape.content.faces is not None and len(shape.content.faces) else None
    points = shape.cloud.points[:MAX_DRAWN] if faces is None else shape.original_points()[0]
    if shape.cloud.orientation == "any":  # most such files are z-up
        points = turned(points, "z")
    views = np.hstack([shaded(points @ side.T, faces, 256) for side in (FRONT, BACK)])
    picture = image.fromarray((255 * views).astype(np.uint8))
    extent = " x ".join(f"{length:.3g}" for length in np.ptp(shape.cloud.bounds, axis=0))
    draw.Draw(picture).text((6, 4), extent, "black", font_size=14)
    with replacing(path) as temporary:
        picture.save(temporary, "png")


def _as_its_cloud(shape: Shape) -> Shape:
    """So that a segmenter labels the clean points, or a mesh's sampled surface, and not what the file lists."""
    assert shape.cloud
    return dataclasses.replace(shape, content=Content(shape.cloud.frame.to_file(shape.cloud.points)))
