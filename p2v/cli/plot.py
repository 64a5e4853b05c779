"""The `p2v plot` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.errors import P2VError

if TYPE_CHECKING:
    from p2v.data.reading import Options, Shape

app = typer.Typer(no_args_is_help=True, help="Draw results and clouds.\n\nExample: p2v plot curves runs/small")

Picture = Annotated[Path, Option(metavar="FILE", help="A .png, .pdf or .svg file.")]
Count = Annotated[int, Option(metavar="N", min=1, max=64, help="The most shapes to draw, spread over the files.")]


def _save(drawn: Any, out: Path) -> None:
    from p2v.plots.canvas import save

    save(drawn, out)
    display.write(f"Wrote {out}.\n")


def _some_shapes(paths: list[Path], options: "Options", count: int) -> list["Shape"]:
    from p2v.data.reading import read
    from p2v.inference.inputs import find_items

    items = find_items(paths)
    chosen = dict.fromkeys(items[number * len(items) // count] for number in range(count))
    shapes = [shape for item in chosen for shape in read(item, options)][:count]
    for shape in shapes:
        if shape.problem:
            raise P2VError(f"{shape.name} {shape.problem}.")
    if not shapes:
        raise P2VError("These files hold no shapes.")
    return shapes


@app.command()
def curves(
    targets: Annotated[list[str], Argument(metavar="RUN...", help="Runs, folders of runs, or a study.")],
    metric: Annotated[str | None, Option(metavar="NAME", help="Any key of metrics.jsonl.")] = None,
    out: Picture = Path("curves.png"),
) -> None:
    """Learning curves, with a band over seeds (Figure 3).

    Example: p2v plot curves figure3
    """
    from p2v.plots import results

    _save(results.curves(targets, metric), out)


@app.command()
def efficiency(
    study: Annotated[str, Argument(help="A study that has run, with rows that set data.fraction.")] = "figure6",
    out: Picture = Path("efficiency.png"),
) -> None:
    """Accuracy against the amount of pre-training data (Figure 6).

    Example: p2v plot efficiency figure6
    """
    from p2v.plots import results

    _save(results.efficiency(study), out)


@app.command()
def confusion(
    model_name: o.ModelName,
    data: Annotated[str, Option(metavar="DATA", help="A data set's name, or a folder, archive or HDF5 file.")],
    up: o.Up = None,
    out: Picture = Path("confusion.png"),
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """A classifier's confusion matrix on a test split (Figure 8).

    Example: p2v plot confusion runs/modelnet40 --data modelnet40
    """
    from p2v.experiments.evaluation import test_shapes
    from p2v.inference.model import load
    from p2v.plots import results
    from p2v.tasks.classification import Classification

    model = load(model_name, device, precision)
    if not isinstance(model.task, Classification):
        raise P2VError(f"{model_name} is not a classifier. Train one with: p2v finetune --task classification")
    shapes = test_shapes(model.checkpoint, o.open_test_store(data, model.schema.up, up))
    predicted = model.task.predicted(shapes, model.hardware)[:, 0].numpy()
    _save(results.confusion(model.classes, shapes.labels, predicted), out)


@app.command()
def features(
    model_name: o.ModelName,
    paths: o.Paths,
    up: o.Up = None,
    count: Count = 8,
    out: Picture = Path("features.png"),
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Features as colours, by PCA per cloud (Figure 5). Writes a PLY per shape beside the picture.

    Example: p2v plot features runs/small chair.off lamp.off
    """
    from p2v.inference.ply import OutputNames
    from p2v.plots import clouds

    model = o.open_model(model_name, device, precision, up)
    shapes = _some_shapes(paths, model.reading_options(up), count)
    names = OutputNames(out.parent, [Path(shape.name) for shape in shapes], ".features.ply")
    _save(clouds.features(model, shapes, up, names), out)


@app.command()
def parts(
    model_name: o.ModelName,
    paths: o.Paths,
    up: o.Up = None,
    count: Count = 4,
    out: Picture = Path("parts.png"),
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Predicted parts, beside the truth where a file has labels (Figure 7).

    Example: p2v plot parts runs/small-segmentation cars/test
    """
    from p2v.plots import clouds

    model = o.open_model(model_name, device, precision, up)
    _save(clouds.parts(model, _some_shapes(paths, model.reading_options(up), count), up), out)


@app.command()
def masking(
    paths: o.Paths,
    recipe_name: Annotated[str, Option("--recipe", metavar="RECIPE", help="Whose masking to show.")] = "point2vec",
    assignments: o.Set = None,
    up: o.Up = None,
    count: Count = 3,
    out: Picture = Path("masking.png"),
) -> None:
    """What the student sees in point2vec and in data2vec-pc (Figure 4).

    Example: p2v plot masking chair.off --set mask.strategy=block
    """
    from p2v import recipe
    from p2v.data.reading import Options
    from p2v.data.store import POOL
    from p2v.plots import clouds

    settings = recipe.override(recipe.load(recipe_name), o.changes(assignments))
    _save(clouds.masking(_some_shapes(paths, Options(up, POOL), count), settings), out)
