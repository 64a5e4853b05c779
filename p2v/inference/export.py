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
from p2v.data.files.options import METRES, FileOptions
from p2v.data.files.ordering import SHUFFLE_MODULUS, SHUFFLE_STEP, TIE_STEPS
from p2v.data.files.values import spans, width
from p2v.errors import require
from p2v.geometry.points import bounding_sphere, squared_norm, take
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

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        schema, points = self.task.schema, turned(inputs["points"], self.up).double()
        center, radius = bounding_sphere(points)
        cloud = ((points - center) / radius).float()
        order = self._canonical_order(points - center)
        batch = {"points": take(cloud, order), "count": torch.full(points.shape[:1], order.shape[1])}
        if schema.units:
            batch["metres"] = radius.flatten().float() * METRES[schema.units]
        if schema.use:
            own = {name: inputs["values"][..., span] for name, span in spans(tuple(schema.use)).items()}
            values = [turned(numbers, self.up) if name == "normals" else numbers for name, numbers in own.items()]
            batch["values"] = take(torch.cat(values, 2), order)
        return self.task.exported(self.task.view(batch), cloud, inputs.get("category"))

    def _canonical_order(self, points: Tensor) -> Tensor:
        """That of data/files/ordering.py, as far as a model reads."""
        keys = [points[..., axis] for axis in (2, 1, 0)]
        if self.task.schema.needs_posing:
            distances = squared_norm(points)
            keys.append((distances * (TIE_STEPS / distances.amax(1, keepdim=True)) + 0.318).floor())
        order = _ascending(keys[0])
        for key in keys[1:]:
            order = order.gather(1, _ascending(key.gather(1, order)))
        shuffle = _ascending(torch.arange(points.shape[1]) * SHUFFLE_STEP % SHUFFLE_MODULUS)
        return order.index_select(1, shuffle[: torch.sym_min(points.shape[1], self.width)])


def export_onnx(model: Model, output: Output, up: str | None) -> None:
    for package in ("onnx", "onnxscript"):
        require(package, "export", "ONNX export")
    from p2v.inference import onnx_sampling

    model = model.settled(FileOptions(up=up).orientation, up)
    schema, task, size, up = model.schema, model.task, model.settings.data.points, up or model.schema.up
    schema.check_up(up, "its input")
    free = torch.export.Dim.DYNAMIC
    inputs = {"points": torch.rand(2, size + 7, 3)}
    inputs |= {"values": torch.rand(2, size + 7, width(tuple(schema.use)))} if schema.use else {}
    inputs |= {"category": torch.zeros(2, dtype=torch.long)} if len(task.categories()) > 1 else {}
    shapes = {name: dict.fromkeys(range(min(tensor.ndim, 2)), free) for name, tensor in inputs.items()}
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Graph(model, up).eval(),
            (inputs, {}),  # a last dictionary would be taken for keywords
            input_names=list(inputs),
            output_names=list(task.outputs),
            dynamic_shapes=(shapes,),
            opset_version=18,
            custom_translation_table={torch.ops.p2v.farthest_points.default: onnx_sampling.farthest_points},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    facts = {"classes": model.classes, "parts": schema.parts if task.labels_points else [], "use": schema.use}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    program.model.metadata_props.update(task=model.settings.task, up=up or "", min_points=str(size), stamp=output.stamp)
    program.model.metadata_props.update(orientation=schema.orientation, units=schema.units or "")
    with output.writing() as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
