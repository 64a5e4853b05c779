"""The `p2v predict` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from p2v.cli import options as o
from p2v.cli.reading import Reading
from p2v.errors import P2VError
from p2v.outputs import OutputFolder
from p2v.tables import Figure, Table

if TYPE_CHECKING:
    import numpy as np

    from p2v.data.files.reading import Shape

PLACE = ["x", "y", "z", "extent_x", "extent_y", "extent_z"]


@o.with_groups
def predict(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    top: Annotated[int, Option(metavar="K", min=1, help="How many classes to show per file.")] = 1,
    category: Annotated[
        str | None, Option(metavar="NAME", help="For a segmenter. Default: worked out per shape.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where a segmenter writes its files. Default: predictions.")
    ] = None,
    force: o.Force = False,
    as_json: o.Json = False,
    as_csv: o.Csv = False,
) -> None:
    """Name the class or number of each shape, or label the part of each point.

    Example: p2v predict runs/small-classification new/*.stl
    """
    o.check_one_form(as_json, as_csv)
    model = machine.load(model_name)
    model.check_predicts(category)
    writes_files = model.task.labels_points
    if (out or force) and not writes_files:
        raise P2VError("--out and --force go with a segmenter. To save these answers, add: --csv > answers.csv")
    if top > 1 and model.task.targets != "classes":
        raise P2VError(f"{model_name} is not a classifier, so it has one answer per shape. Leave out --top.")
    reading = Reading(model, paths, files)
    inputs = [entry.path for entry in reading.entries if writes_files]
    outputs = OutputFolder(out or Path("predictions"), "predict", model_name, inputs, force)
    results, rows = [], []
    for shape, answer in model.predictions(reading.shapes("content" if writes_files else ""), category):
        assert shape.cloud
        written = {"output": str(_write_parts(shape, answer.labels, outputs))} if writes_files else {}
        low, high = shape.cloud.bounds
        position, extent = ((low + high) / 2).tolist(), (high - low).tolist()
        results.append({"file": shape.name, **answer.record(), **written, "position": position, "extent": extent})
        flag = {None: "", False: "false" * as_csv, True: "true" if as_csv else "yes"}[answer.unfamiliar]
        place = {name: Figure("", value) for name, value in zip(PLACE, position + extent) if as_csv}
        for rank, line in enumerate(answer.lines(top)):
            is_named = as_csv or not rank
            rows.append({"file": shape.name * is_named, **line, **written, "unfamiliar": flag * is_named, **place})
    unfamiliar = sum(bool(result["unfamiliar"]) for result in results)
    header = [name for name in (rows[0] if rows else ["file"]) if name != "unfamiliar" or unfamiliar or as_csv]
    notes = [f"Unfamiliar: {unfamiliar:,} unlike any shape that the model trained on. Do not trust their answers."]
    cells = [[row[name] for name in header] for row in rows]
    reading.finish(
        results, Table(f"Predictions of {model_name}", header, cells, notes * bool(unfamiliar)), as_json, as_csv
    )


def _write_parts(shape: "Shape", labels: "np.ndarray", outputs: OutputFolder) -> Path:
    """A survey's file comes back in its own format, and any other as PLY."""
    from p2v.data.files.reading import format_of
    from p2v.inference.las import write_las
    from p2v.inference.ply import part_colors, write_ply

    assert shape.content and shape.path
    if (kind := format_of(shape.path)) in (".las", ".laz"):
        write_las(output := outputs.output_for(shape.name, f".parts{kind}"), shape.path, labels)
    else:
        write_ply(output := outputs.output_for(shape.name, ".parts.ply"), shape.content, part_colors(labels), labels)
    return output.path
