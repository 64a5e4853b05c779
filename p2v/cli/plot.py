"""The `p2v plot` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError
from p2v.outputs import Output, OutputFolder
from p2v.plots.canvas import picture, save

if TYPE_CHECKING:
    from p2v.data.files.reading import Shape
    from p2v.inference.inputs import Inputs

app = typer.Typer(no_args_is_help=True, help="Draw results and clouds.\n\nExample: p2v plot curves runs/small")

Picture = Annotated[Path, Option(metavar="FILE", help="A .png, .pdf or .svg file.")]
Count = Annotated[int, Option(metavar="N", min=1, max=64, help="The most shapes to draw, spread over the files.")]


def _save(drawn: Any, output: Output) -> None:
    save(drawn, output)
    display.write(f"Wrote {output.path}.\n")


def _some_shapes(paths: list[Path], inputs: "Inputs", count: int) -> list["Shape"]:
    from p2v.data.files.reading import read
    from p2v.inference.inputs import all_readable

    entries = inputs.entries(paths)
    chosen = dict.fromkeys(entries[number * len(entries) // count] for number in range(count))
    shapes = list(all_readable(inputs.counting([shape for entry in chosen for shape in read(entry)][:count], 0)))
    if not shapes:
        raise P2VError("These files hold no shapes.")
    return shapes


@app.command()
def curves(
    targets: Annotated[list[str], Argument(metavar="RUN...", help="Runs, folders of runs, or a study.")],
    metric: Annotated[str | None, Option(metavar="NAME", help="Any key of metrics.jsonl.")] = None,
    out: Picture = Path("curves.png"),
    force: o.Force = False,
) -> None:
    """Learning curves, with a band over seeds (Figure 3).

    Example: p2v plot curves figure3
    """
    from p2v.plots import results

    output = picture(out, "curves", targets, force)
    _save(results.curves(targets, metric), output)


@app.command()
def efficiency(
    study: Annotated[str, Argument(help="A study that has run, with rows that set data.fraction.")] = "figure6",
    out: Picture = Path("efficiency.png"),
    force: o.Force = False,
) -> None:
    """Accuracy against the amount of pre-training data (Figure 6).

    Example: p2v plot efficiency figure6
    """
    from p2v.plots import results

    output = picture(out, "efficiency", [study], force)
    _save(results.efficiency(study), output)


@app.command()
@o.with_groups
def confusion(
    model_name: o.ModelName,
    data: o.Data,
    files: o.Files,
    machine: o.Machine,
    targets: o.Targets = None,
    target_column: o.TargetColumn = None,
    out: Picture = Path("confusion.png"),
    force: o.Force = False,
) -> None:
    """A classifier's confusion matrix on a test split (Figure 8).

    Example: p2v plot confusion runs/modelnet40 --data modelnet40
    """
    from p2v.experiments.evaluation import honest_outputs, open_for
    from p2v.plots import results
    from p2v.tasks.classification import Classifier

    output, model = picture(out, "confusion", [model_name, data], force), machine.load(model_name)
    if not isinstance(model.task, Classifier):
        raise P2VError(f"{model_name} is not a classifier. Train one with: p2v finetune --task classification")
    store = open_for(model, data, files.options, str(targets or ""), target_column or "")
    shapes, logits = honest_outputs(model, store)
    _save(results.confusion(model.classes, shapes.labels, logits.argmax(1).numpy()), output)


@app.command()
@o.with_groups
def features(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    count: Count = 8,
    out: Picture = Path("features.png"),
    force: o.Force = False,
) -> None:
    """Features as colours, by PCA per cloud (Figure 5). Writes a PLY per shape beside the picture.

    Example: p2v plot features runs/small chair.off lamp.off
    """
    from p2v.plots import clouds

    output, model = picture(out, "features", [model_name, *paths], force), machine.load(model_name)
    shapes = _some_shapes(paths, model.inputs(files.options), count)
    inputs = [Path(shape.name) for shape in shapes]
    colored = OutputFolder(out.parent, "plot features", model_name, inputs, force)
    _save(clouds.features(model, shapes, colored), output)


@app.command()
@o.with_groups
def parts(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    count: Count = 4,
    out: Picture = Path("parts.png"),
    force: o.Force = False,
) -> None:
    """Predicted parts, beside the truth where a file has labels (Figure 7).

    Example: p2v plot parts runs/small-segmentation cars/test
    """
    from p2v.plots import clouds

    output, model = picture(out, "parts", [model_name, *paths], force), machine.load(model_name)
    inputs = model.inputs(files.options, FileOptions(labels=model.schema.label_column))
    _save(clouds.parts(model, _some_shapes(paths, inputs, count)), output)


@app.command()
@o.with_groups
def masking(
    paths: o.Paths,
    files: o.Files,
    recipe_name: Annotated[str, Option("--recipe", metavar="RECIPE", help="Whose masking to show.")] = "point2vec",
    assignments: o.Set = None,
    count: Count = 3,
    out: Picture = Path("masking.png"),
    force: o.Force = False,
) -> None:
    """What the student sees in point2vec and in data2vec-pc (Figure 4).

    Example: p2v plot masking chair.off --set mask.strategy=block
    """
    from p2v import recipe
    from p2v.experiments.resolution import resolve
    from p2v.inference.inputs import Inputs
    from p2v.plots import clouds

    output = picture(out, "masking", paths, force)
    settings = resolve(recipe.load(recipe_name).changed(recipe.parse_assignments(assignments or [])), None)
    _save(clouds.masking(_some_shapes(paths, Inputs(files.options, FileOptions(), None), count), settings), output)
