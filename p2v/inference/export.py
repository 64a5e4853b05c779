"""A model as one ONNX graph, from raw points to answers."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from p2v import fast
from p2v.data.cloud import SHUFFLE_MODULUS, SHUFFLE_STEP, TO_Y_UP
from p2v.errors import require
from p2v.files import replacing
from p2v.geometry.points import bounding_sphere, squared_norm, take, tie_break
from p2v.geometry.sampling import farthest_points_plain, outermost
from p2v.inference.model import Model
from p2v.models.backbone import max_and_mean
from p2v.tasks.classification import Classification
from p2v.tasks.encoded import Encoded
from p2v.tasks.segmentation import Segmentation


@torch.library.custom_op("p2v::farthest_points", mutates_args=())
def _farthest(points: Tensor, bias: Tensor, start: Tensor, count: int) -> Tensor:
    """Opaque to the exporter, which would unroll a thousand picks. onnx_sampling.py has its ONNX form."""
    return farthest_points_plain(points, count, start)


@_farthest.register_fake
def _(points: Tensor, bias: Tensor, start: Tensor, count: int) -> Tensor:
    return start.new_empty(points.shape[0], count)


def _sampled(points: Tensor, start: Tensor, count: int) -> Tensor:
    return take(points, _farthest(points, tie_break(points), start, count))


def _ascending(keys: Tensor) -> Tensor:
    return keys.topk(keys.shape[-1], largest=False).indices  # ONNX keeps ties in order


class _Graph(nn.Module):
    """`clean`, `fixed_sample` and the model, for clouds with nothing to drop or fill in."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.task, self.data, self.schema = fast.rewritten(model.checkpoint.task()), model.settings.data, model.schema

    def forward(self, points: Tensor, category: Tensor | None = None) -> tuple[Tensor, ...]:
        axes, signs = TO_Y_UP[self.schema.up or "y"]
        points = torch.stack([points[..., axis] * sign for axis, sign in zip(axes, signs)], 2).double()
        center, radius = bounding_sphere(points)
        stored = ((points - center) / radius).float().double()
        sample = self._sample(points, stored)
        origin, radius = bounding_sphere(sample)
        sample = (sample - origin) / radius
        backbone = self.task.backbone
        centers = _sampled(sample, outermost(sample), backbone.patches)
        if isinstance(self.task, Segmentation):
            encoded = Encoded(self.task.tokens(sample, centers), centers, origin, radius)
            guessed = self.task.category_probabilities(encoded).argmax(1)
            category = guessed if category is None else torch.where(category < 0, guessed, category)
            return self.task.piece_probabilities(encoded, stored, category), category
        embedding = max_and_mean(backbone(sample, centers))
        if isinstance(self.task, Classification):
            return self.task.head(embedding).softmax(1), embedding
        return (embedding,)

    def _sample(self, points: Tensor, stored: Tensor) -> Tensor:
        both = torch.cat([points, stored], 2)
        for axis in (2, 1, 0):
            both = take(both, _ascending(both[..., axis]))
        shuffle = _ascending(torch.arange(points.shape[1]) * SHUFFLE_STEP % SHUFFLE_MODULUS)
        if self.data.sampling == "random":
            return both[..., 3:].index_select(1, shuffle[: self.data.points])
        pooled = both[..., 3:].index_select(1, shuffle[: torch.sym_min(points.shape[1], self.schema.pool)])
        return _sampled(pooled, (squared_norm(pooled) - tie_break(pooled)).argmax(1), self.data.points)


def export_onnx(model: Model, path: Path) -> None:
    for package in ("onnx", "onnxscript"):
        require(package, "export", "ONNX export")
    from p2v.inference import onnx_sampling

    schema, task, size = model.schema, model.settings.task, model.settings.data.points
    free = torch.export.Dim.DYNAMIC
    inputs, shapes = {"points": torch.rand(2, size + 7, 3)}, [{0: free, 1: free}]
    if task == "segmentation" and len(schema.classes) > 1:
        inputs, shapes = {**inputs, "category": torch.zeros(2, dtype=torch.long)}, [*shapes, {0: free}]
    outputs = {
        "classification": ["probabilities", "embedding"],
        "segmentation": ["probabilities", "category_used"],
    }
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Graph(model).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs.get(task, ["embedding"]),
            dynamic_shapes=shapes,
            opset_version=18,
            custom_translation_table={torch.ops.p2v.farthest_points.default: onnx_sampling.farthest_points},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    facts = {"classes": model.classes, "parts": schema.parts if task == "segmentation" else []}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    program.model.metadata_props.update(task=task, up=schema.up or "", min_points=str(size))
    with replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
