"""Making and saving a figure."""

from pathlib import Path
from typing import Any

from p2v.errors import P2VError, require
from p2v.outputs import Output

_DESCRIPTIONS = {".png": "Comment", ".pdf": "Subject", ".svg": "Description"}  # where each format takes a remark


def figure(width: float, height: float) -> Any:
    matplotlib = require("matplotlib", "plot", "Plotting")
    matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
    return require("matplotlib.figure", "plot", "Plotting").Figure((width, height), layout="constrained")


def picture(path: Path, kind: str, inputs: list[Any], force: bool) -> Output:
    if path.suffix.lower() not in _DESCRIPTIONS:
        raise P2VError(f"{path} is not a picture's name. End it in .png, .pdf or .svg.")
    return Output.of(path, f"plot {kind}", inputs, force)


def save(drawn: Any, output: Output) -> None:
    suffix = output.path.suffix.lower()
    with output.writing() as temporary:
        drawn.savefig(temporary, format=suffix[1:], dpi=130, metadata={_DESCRIPTIONS[suffix]: output.stamp})
