"""The `p2v export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError
from p2v.outputs import Output
from p2v.progress import track


def export(
    model_name: o.ModelName,
    out: Annotated[Path, Option(metavar="FILE", help="FILE.onnx, or FILE.pt for a slim checkpoint.")],
    up: Annotated[str | None, Option(metavar="x|y|z", help="For ONNX: the vertical axis of its input.")] = None,
    force: o.Force = False,
) -> None:
    """Write a model as ONNX, or as a slim checkpoint.

    Example: p2v export runs/small-classification --out classifier.onnx
    """
    if out.suffix.lower() not in (".onnx", ".pt", ".pth", ".ckpt"):
        raise P2VError(f"--out {out} must end in .onnx, or in .pt for a slim checkpoint.")
    if out.resolve() in (Path(model_name).resolve(), Path(model_name, "checkpoint.pt").resolve()):
        raise P2VError(f"{out} is the model itself. Choose another name.")
    if up and out.suffix.lower() != ".onnx":
        raise P2VError("--up goes with ONNX. A checkpoint is told the axis whenever it is used.")
    output = Output.of(out, "export", [model_name], force)
    from p2v.inference.model import load

    model = load(model_name, "cpu")
    if out.suffix.lower() == ".onnx":
        from p2v.inference.export import export_onnx

        display.say("Exporting. This can take a minute.")
        with track("Exporting", None, ""):
            export_onnx(model, output, FileOptions(up=up).up)
    else:
        with output.writing() as temporary:
            temporary.write_bytes(model.checkpoint.serialized(output.stamp))
    display.write(f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB).\n")
