"""Making and saving a figure."""

from pathlib import Path
from typing import Any

from p2v.errors import P2VError, require
from p2v.files import replacing


def figure(width: float, height: float) -> Any:
    matplotlib = require("matplotlib", "plot", "Plotting")
    matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
    return require("matplotlib.figure", "plot", "Plotting").Figure((width, height), layout="constrained")


def save(drawn: Any, path: Path) -> None:
    kind = path.suffix[1:].lower()
    if kind not in drawn.canvas.get_supported_filetypes():
        raise P2VError(f"{path} is not a picture's name. End it in .png, .pdf or .svg.")
    with replacing(path) as temporary:
        drawn.savefig(temporary, format=kind, dpi=130)
