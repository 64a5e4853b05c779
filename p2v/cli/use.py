"""The commands that put a model to work."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import NOTHING, FileOptions
from p2v.errors import P2VError
from p2v.outputs import Output, OutputFolder
from p2v.progress import track
from p2v.tables import Figure, Table

if TYPE_CHECKING:
    from p2v.data.files.reading import Shape
    from p2v.inference.model import Model

Csv = Annotated[bool, Option("--csv", help="Print CSV in place of a table.")]


class Reading:
    """The readable shapes among some paths. The others are named and counted."""

    def __init__(self, model: "Model", paths: list[Path], files: o.Files, usual: FileOptions = NOTHING) -> None:
        self.model, self.inputs = model, model.inputs(files.options, usual)
        self.entries = self.inputs.entries(paths)
        self.failed: list[dict[str, Any]] = []
        self.order: dict[str, int] = {}

    def shapes(self, originals: bool = False) -> Iterator["Shape"]:
        read = self.inputs.read_ahead(self.entries, originals)
        for shape in self.inputs.counting(read, self.model.settings.data.points):
            self.order.setdefault(shape.name, len(self.order))
            if not shape.problem:
                yield shape
            elif [entry.name for entry in self.entries] == [shape.name]:
                raise P2VError(f"{shape.name} {shape.problem}.")
            else:
                display.say(f"Skipped: {shape.name} {shape.problem}.", "yellow")
                self.failed.append({"file": shape.name, "error": shape.problem})

    def finish(self, results: list[dict[str, Any]], table: Table, as_json: bool = False, as_csv: bool = False) -> None:
        if self.failed:
            table.notes.append(f"Incomplete: {len(self.failed):,} of {len(self.order):,} could not be read.")
        if as_json:
            display.write_json(sorted(results + self.failed, key=lambda result: self.order[result["file"]]))
            for note in table.notes:
                display.say(note)
        else:
            display.show(table, "csv" if as_csv else "terminal")
        if self.failed:
            raise Exit(display.INCOMPLETE)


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
    out: Annotated[Path, Option(metavar="DIR", help="Where a segmenter writes its PLY files.")] = Path("predictions"),
    force: o.Force = False,
    as_json: o.Json = False,
    as_csv: Csv = False,
) -> None:
    """Name the class of each shape, or label the part of each point.

    Example: p2v predict runs/small-classification new/*.stl
    """
    from p2v.inference.ply import part_colors, write_ply

    model = machine.load(model_name)
    model.check_predicts(category)
    reading, writes_files = Reading(model, paths, files), model.task.labels_points
    inputs = [entry.path for entry in reading.entries if writes_files]
    outputs = OutputFolder(out, ".parts.ply", "predict", model_name, inputs, force)
    results, rows = [], []
    for shape, answer in model.predictions(reading.shapes(originals=writes_files), category):
        written = {}
        if writes_files:
            assert shape.content
            write_ply(
                output := outputs.output_for(shape.name), shape.content, part_colors(answer.labels), answer.labels
            )
            written["output"] = str(output.path)
        results.append({"file": shape.name, **answer.record(), **written})
        lines = [[label, Figure(f"{share:.1%}", share)] for label, share in answer.ranking()[:top]] or [["", ""]]
        rows += [
            [shape.name if as_csv or not rank else "", *line, *written.values()] for rank, line in enumerate(lines)
        ]
    header = ["file", "label", "probability"] + ["output"] * writes_files
    reading.finish(results, Table(f"Predictions of {model_name}", header, rows), as_json, as_csv)


@o.with_groups
def embed(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    out: Annotated[Path, Option(metavar="FILE.npz", help="The file to write.")],
    level: Annotated[Literal["shape", "patch", "point"], Option(help="What gets a vector.")] = "shape",
    force: o.Force = False,
) -> None:
    """Write a feature vector for each shape, patch or point.

    Example: p2v embed runs/small parts/ --out parts.npz
    """
    if out.suffix.lower() != ".npz":
        raise P2VError(f"--out {out} must end in .npz.")
    output = Output.of(out, f"embed {level}", [model_name, *sorted(paths)], force)
    from p2v.inference.collection import write_collection

    model, verb = machine.load(model_name), "Replaced" if out.exists() else "Wrote"
    reading = Reading(model, paths, files)
    count = write_collection(output, model, reading.shapes(originals=level == "point"), level, files.options)
    reading.finish([], Table(f"{verb} {out}, with {count:,} shape{'' if count == 1 else 's'}.", [], []))


@o.with_groups
def search(
    collection_path: Annotated[Path, Argument(metavar="FILE.npz", help="A collection from `p2v embed`.")],
    files: o.Files,
    machine: o.Machine,
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", help="The shapes to look for.")] = None,
    top: Annotated[int, Option(metavar="K", min=1, help="Matches per query.")] = 5,
    duplicates: Annotated[bool, Option("--duplicates", help="List near-duplicates within the collection.")] = False,
    threshold: Annotated[float | None, Option(metavar="S", help="The least similarity of a near-duplicate.")] = None,
    model_name: Annotated[str | None, Option("--model", metavar="MODEL", help="The model, if it has moved.")] = None,
    as_json: o.Json = False,
    as_csv: Csv = False,
) -> None:
    """Find similar shapes in a collection, or its near-duplicates.

    Example: p2v search parts.npz bracket.stl --top 10
    """
    if duplicates == bool(paths):
        raise P2VError("Pass either the shapes to look for, or --duplicates.")
    from p2v.data.benchmarks import catalog
    from p2v.inference.collection import Collection

    collection = Collection(collection_path)
    if duplicates:
        threshold = collection.duplicate_threshold() if threshold is None else threshold
        pairs = collection.duplicates(threshold)
        if as_json:
            return display.write_json([dict(zip(("file", "match", "similarity"), pair)) for pair in pairs])
        rows = [[first, second, f"{similarity:.4f}"] for first, second, similarity in pairs]
        table = Table(
            f"Near-duplicates at similarity {threshold:.5f} or more: {len(rows):,}",
            ["file", "match", "similarity"],
            rows,
        )
        return display.show(table, "csv" if as_csv else "terminal")
    if not model_name and not Path(collection.model).exists() and collection.model not in catalog.entries():
        raise P2VError(f"{collection_path} was made with {collection.model}, which is gone. Point to it with --model.")
    model = machine.load(model_name or collection.model)
    collection.check_model(model)
    reading = Reading(model, paths or [], files, collection.usual)
    found = list(collection.nearest(model, reading.shapes(), top))
    results = [
        {"file": name, "matches": [{"file": match, "similarity": similarity} for match, similarity in matches]}
        for name, matches in found
    ]
    rows = [
        [name if as_csv or not rank else "", match, f"{similarity:.4f}"]
        for name, matches in found
        for rank, (match, similarity) in enumerate(matches)
    ]
    table = Table(f"Nearest in {collection_path}", ["file", "match", "similarity"], rows)
    reading.finish(results, table, as_json, as_csv)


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
