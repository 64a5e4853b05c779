"""Checkpoints written by the Point2Vec authors' code, as p2v's settings and weights."""

import re
from typing import Any

from torch import Tensor

from p2v.data.benchmarks import catalog
from p2v.data.schema import Schema
from p2v.errors import P2VError
from p2v.progress import notice
from p2v.settings import Settings

_RENAMED = {
    r"^tokenizer\.embedding\.first_conv\.0": "backbone.tokenizer.lift",
    r"^tokenizer\.embedding\.first_conv\.1": "backbone.tokenizer.norm1",
    r"^tokenizer\.embedding\.first_conv\.3": "backbone.tokenizer.widen",
    r"^tokenizer\.embedding\.second_conv\.0": "backbone.tokenizer.mix",
    r"^tokenizer\.embedding\.second_conv\.1": "backbone.tokenizer.norm2",
    r"^tokenizer\.embedding\.second_conv\.3": "backbone.tokenizer.project",
    r"^(positional_encoding|pos_embedding)\.": "backbone.position.",
    r"^(student|encoder)\.": "backbone.encoder.",
    r"^teacher\.ema_model\.": "teacher.",
    r"\.attn\.qkv\.": ".qkv.",
    r"\.attn\.proj\.": ".merge.",
    r"\.mlp\.fc1\.": ".expand.",
    r"\.mlp\.fc2\.": ".contract.",
    r"^regressor\.(?=weight|bias)": "regressor.0.",
    r"^cls_head\.": "head.",
    r"^label_embedding\.": "head.category.",
    r"^upsampling\.mlp_convs\.0": "head.propagate",
    r"^upsampling\.mlp_bns\.0": "head.local.0",
    r"^upsampling\.mlp_convs\.1": "head.local.2",
    r"^upsampling\.mlp_bns\.1": "head.local.3",
    r"^seg_head\.0": "head.combine",
    r"^seg_head\.1": "head.output.0",
    r"^seg_head\.4": "head.output.3",
    r"^seg_head\.5": "head.output.4",
    r"^seg_head\.7": "head.output.6",
}
_BOOKKEEPING = ("teacher.online_model.", "teacher.initted", "teacher.step")
_LOSS_SCALERS = ("NativeMixedPrecisionPlugin", "native_amp_scaling_state")  # Lightning saves one after fp16
_BENCHMARKS = {40: "modelnet40", 15: "scanobjectnn-pb_t50_rs", 55: "shapenet55"}  # by their number of classes
# Options that change the arithmetic without changing a tensor's shape, and the one value p2v has.
_FIXED = {
    "tokenizer_group_radius": None,
    "encoder_add_pos_at_every_layer": True,
    "cls_head_pooling": "mean+max",
    "seg_head_fetch_layers": [3, 7, 11],
}


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def convert(content: Any, is_released: bool) -> tuple[Settings, Schema, dict[str, Tensor]]:
    state = content.get("state_dict") if isinstance(content, dict) else None
    weights = {
        renamed(name): tensor.squeeze(2) if tensor.ndim == 3 else tensor  # from Conv1d
        for name, tensor in (state.items() if isinstance(state, dict) else ())
        if isinstance(tensor, Tensor) and not str(name).startswith(_BOOKKEEPING)
    }
    if not {"backbone.tokenizer.lift.weight", "backbone.encoder.norm.weight"} <= weights.keys():
        raise P2VError("this is neither a p2v checkpoint nor one written by the Point2Vec authors' code.")
    options = content.get("hyper_parameters", {})
    for key, value in _FIXED.items():
        if options.get(key, value) != value:
            raise P2VError(f"it was trained with {key}={options[key]}, and p2v only has {value}.")
    task, schema = _task(weights, content, is_released)
    _reset_broken_statistics(weights)
    dim, depth = len(weights["backbone.encoder.norm.weight"]), _depth(weights, "backbone.encoder")
    if "encoder_heads" not in options and dim != 384:
        raise P2VError("its hyper_parameters lack encoder_heads, which the tensors do not show.")
    dense = task == "segmentation" or len(schema.classes) == 15
    changes = {
        "task": task,
        "data.points": options.get("num_points") or (2048 if dense else 1024),
        "data.sampling": "random" if task == "segmentation" else "farthest",
        "model.dim": dim,
        "model.depth": depth,
        "model.heads": options.get("encoder_heads", 6),
        "model.tokenizer_width": len(weights["backbone.tokenizer.lift.weight"]),
        "model.patches": options.get("tokenizer_num_groups", 128 if dense else 64),
        "model.patch_size": options.get("tokenizer_group_size", 32),
        "decoder.depth": _depth(weights, "decoder"),
        "mask.shown_to_student": not _depth(weights, "decoder"),
        "teacher.target_layers": min(6, depth),
        "head.width": len(weights.get("head.0.weight", weights.get("head.output.3.weight", range(256)))),
    }
    if task == "segmentation" and (is_released or any(key in content for key in _LOSS_SCALERS)):
        changes["head.interpolation_epsilon"] = 2.0**-10  # their code adds the epsilon of the precision in use
    return Settings().replace(changes), schema, weights


def _depth(weights: dict[str, Tensor], transformer: str) -> int:
    return sum(name.startswith(f"{transformer}.blocks.") and name.endswith(".qkv.weight") for name in weights)


def _reset_broken_statistics(weights: dict[str, Tensor]) -> None:
    """fp16 training can leave NaN in BatchNorm's running statistics. The authors' loader resets them too."""
    layers = {name.rpartition(".")[0] for name in weights if ".running_" in name and not weights[name].isfinite().all()}
    for layer in sorted(layers):
        weights[f"{layer}.running_mean"].zero_()
        weights[f"{layer}.running_var"].fill_(1)
        notice(f"The statistics of {layer} are not finite, and are reset. Fine-tune this model before relying on it.")


def _task(weights: dict[str, Tensor], content: dict[str, Any], is_released: bool) -> tuple[str, Schema]:
    if "head.combine.weight" in weights:
        return "segmentation", catalog.schema("shapenetpart")
    if "mask_token" in weights:
        return "point2vec", Schema(up="y")
    # The format stores no class names, but it may store the folder of the training data.
    outputs = len(weights.get("head.8.bias", ()))
    folder = str(content.get("datamodule_hyper_parameters", {}).get("data_dir", "")).lower()
    benchmark = _BENCHMARKS.get(outputs)
    if benchmark and not is_released and not folder:
        notice(f"The checkpoint names neither classes nor data. Its {outputs} outputs are taken to be {benchmark}'s.")
    if benchmark and (is_released or not folder or re.split(r"[\d-]", benchmark)[0] in folder):
        return "classification", catalog.schema(benchmark)
    return "classification", Schema([*map(str, range(outputs))], up="y")
