"""A model as one ONNX graph, from raw points to answers."""

import contextlib
import io
import json
import logging
import warnings

import torch
from torch import Tensor, nn

from p2v import fast
from p2v.data.batches import width_of
from p2v.data.files.frame import turned
from p2v.data.files.ordering import SHUFFLE_MODULUS, SHUFFLE_STEP
from p2v.errors import require
from p2v.geometry.points import bounding_sphere, take
from p2v.geometry.sampling import farthest_points_plain
from p2v.inference.model import Model
from p2v.outputs import Output


@torch.library.custom_op("p2v::farthest_points", mutates_args=())
def _farthest(points: Tensor, bias: Tensor, start: Tensor, count: int) -> Tensor:
    """Opaque to the exporter, which would unroll a thousand picks. onnx_sampling.py has its ONNX form."""
    return farthest_points_plain(points, count, start)


@_farthest.register_fake
def _(points: Tensor, bias: Tensor, start: Tensor, count: int) -> Tensor:
    return start.new_empty(points.shape[0], count)


def _ascending(keys: Tensor) -> Tensor:
    return keys.topk(keys.shape[-1], largest=False).indices  # ONNX keeps ties in order


class _Graph(nn.Module):
    """Cleaning, for clouds with nothing to drop or fill in, and then the task's view and outputs."""

    def __init__(self, model: Model, up: str | None) -> None:
        super().__init__()
        self.task, self.up = fast.rewritten(model.checkpoint.task()), up
        self.width = width_of(model.settings.data, model.schema.pool)

    def forward(self, points: Tensor, category: Tensor | None = None) -> tuple[Tensor, ...]:
        points = turned(points, self.up).double()
        center, radius = bounding_sphere(points)
        cloud = ((points - center) / radius).float()
        both = torch.cat([points, cloud.double()], 2)
        for axis in (2, 1, 0):
            both = take(both, _ascending(both[..., axis]))
        order = _ascending(torch.arange(points.shape[1]) * SHUFFLE_STEP % SHUFFLE_MODULUS)
        kept = both[..., 3:].index_select(1, order[: torch.sym_min(points.shape[1], self.width)])
        batch = {"points": kept, "count": torch.full(points.shape[:1], kept.shape[1])}
        return self.task.exported(self.task.view(batch), cloud, category)


def export_onnx(model: Model, output: Output, up: str | None) -> None:
    for package in ("onnx", "onnxscript"):
        require(package, "export", "ONNX export")
    from p2v.inference import onnx_sampling

    schema, task, size, up = model.schema, model.task, model.settings.data.points, up or model.schema.up
    schema.check_up(up, "its input")
    free = torch.export.Dim.DYNAMIC
    inputs, shapes = {"points": torch.rand(2, size + 7, 3)}, [{0: free, 1: free}]
    if len(task.categories()) > 1:
        inputs, shapes = {**inputs, "category": torch.zeros(2, dtype=torch.long)}, [*shapes, {0: free}]
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Graph(model, up).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(task.outputs),
            dynamic_shapes=shapes,
            opset_version=18,
            custom_translation_table={torch.ops.p2v.farthest_points.default: onnx_sampling.farthest_points},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    facts = {"classes": model.classes, "parts": schema.parts if task.labels_points else []}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    program.model.metadata_props.update(task=model.settings.task, up=up or "", min_points=str(size), stamp=output.stamp)
    with output.writing() as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
