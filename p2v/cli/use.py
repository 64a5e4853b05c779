"""The commands that put a model to work."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.errors import P2VError
from p2v.progress import track
from p2v.tables import Table

if TYPE_CHECKING:
    from p2v.data.reading import Shape
    from p2v.inference.model import Model

Csv = Annotated[bool, Option("--csv", help="Print CSV in place of a table.")]


class Inputs:
    """The readable shapes among some paths. The others are named and counted."""

    def __init__(self, paths: list[Path]) -> None:
        from p2v.inference.inputs import find_items

        self.items = find_items(paths)
        self.failed: list[dict[str, Any]] = []
        self.order: dict[str, int] = {}

    def shapes(self, model: "Model", up: str | None, originals: bool = False) -> Iterator["Shape"]:
        from p2v.inference.inputs import read_ahead

        with track("Reading", len(self.items), "files") as advance:
            for count, shapes in read_ahead(self.items, model.reading_options(up), originals):
                for shape in shapes:
                    self.order.setdefault(shape.name, len(self.order))
                    if not shape.problem:
                        yield shape
                    elif len(self.items) == len(shapes) == 1:
                        raise P2VError(f"{shape.name} {shape.problem}.")
                    else:
                        display.say(f"Skipped: {shape.name} {shape.problem}.", "yellow")
                        self.failed.append({"file": shape.name, "error": shape.problem})
                advance(count, "")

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


def predict(
    model_name: o.ModelName,
    paths: o.Paths,
    up: o.Up = None,
    top: Annotated[int, Option(metavar="K", min=1, help="How many classes to show per file.")] = 1,
    category: Annotated[
        str | None, Option(metavar="NAME", help="For a segmenter. Default: worked out per shape.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where a segmenter writes its PLY files.")] = Path("predictions"),
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
    as_csv: Csv = False,
) -> None:
    """Name the class of each shape, or label the part of each point.

    Example: p2v predict runs/small-classification new/*.stl
    """
    inputs = Inputs(paths)
    model = o.open_model(model_name, device, precision, up)
    from p2v.inference.ply import OutputNames, part_colors, write_ply

    segments = model.settings.task == "segmentation"
    names = OutputNames(out, [item.path for item in inputs.items if segments], ".parts.ply")
    results, rows = [], []

    def figure(probability: float) -> str:
        return f"{probability:.6f}" if as_csv else f"{probability:.1%}"

    for shape, answer in model.predictions(inputs.shapes(model, up, originals=segments), up, category):
        if segments:
            assert shape.geometry
            write_ply(path := names(shape.name), shape.geometry, part_colors(answer.labels), answer.labels)
            label, probability = answer.category, answer.category_probability
            details = {"output": str(path), "points": len(answer.labels)}
            rows.append([shape.name, label or "", figure(probability) if label else "", str(path)])
        else:
            label, probability = answer.label, answer.probability
            details = {"probabilities": answer.probabilities}
            rows += [
                [shape.name if as_csv or not rank else "", name, figure(share)]
                for rank, (name, share) in enumerate(list(answer.probabilities.items())[:top])
            ]
        results.append({"file": shape.name, "label": label, "probability": probability, **details})
    header = ["file", "label", "probability"] + (["output"] if segments else [])
    inputs.finish(results, Table(f"Predictions of {model_name}", header, rows), as_json, as_csv)


def embed(
    model_name: o.ModelName,
    paths: o.Paths,
    out: Annotated[Path, Option(metavar="FILE.npz", help="The file to write.")],
    level: Annotated[Literal["shape", "patch", "point"], Option(help="What gets a vector.")] = "shape",
    up: o.Up = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Write a feature vector for each shape, patch or point.

    Example: p2v embed runs/small parts/ --out parts.npz
    """
    if out.suffix.lower() != ".npz":
        raise P2VError(f"--out {out} must end in .npz.")
    inputs = Inputs(paths)
    from p2v.data.arrays import is_collection
    from p2v.inference.collection import write_collection

    if out.exists() and not is_collection(out):
        raise P2VError(f"{out} exists and was not written by p2v embed. Choose another name.")
    model = o.open_model(model_name, device, precision, up)
    verb = "Replaced" if out.exists() else "Wrote"
    count = write_collection(out, model, inputs.shapes(model, up, originals=level == "point"), level, up)
    inputs.finish([], Table(f"{verb} {out}, with {count:,} shape{'' if count == 1 else 's'}.", [], []))


def search(
    collection_path: Annotated[Path, Argument(metavar="FILE.npz", help="A collection from `p2v embed`.")],
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", help="The shapes to look for.")] = None,
    top: Annotated[int, Option(metavar="K", min=1, help="Matches per query.")] = 5,
    duplicates: Annotated[bool, Option("--duplicates", help="List near-duplicates within the collection.")] = False,
    threshold: Annotated[float | None, Option(metavar="S", help="The least similarity of a near-duplicate.")] = None,
    model_name: Annotated[str | None, Option("--model", metavar="MODEL", help="The model, if it has moved.")] = None,
    up: o.Up = None,
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
    as_csv: Csv = False,
) -> None:
    """Find similar shapes in a collection, or its near-duplicates.

    Example: p2v search parts.npz bracket.stl --top 10
    """
    if duplicates == bool(paths):
        raise P2VError("Pass either the shapes to look for, or --duplicates.")
    inputs = Inputs(paths or [])
    from p2v.data import catalog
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
    up = up or collection.up or None
    model = o.open_model(model_name or collection.model, device, precision, up)
    collection.check_model(model)
    found = list(collection.nearest(model, inputs.shapes(model, up), top))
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
    inputs.finish(results, table, as_json, as_csv)


def export(
    model_name: o.ModelName,
    out: Annotated[Path, Option(metavar="FILE", help="FILE.onnx, or FILE.pt for a slim checkpoint.")],
) -> None:
    """Write a model as ONNX, or as a slim checkpoint.

    Example: p2v export runs/small-classification --out classifier.onnx
    """
    if out.suffix.lower() not in (".onnx", ".pt", ".pth", ".ckpt"):
        raise P2VError(f"--out {out} must end in .onnx, or in .pt for a slim checkpoint.")
    if out.resolve() in (Path(model_name).resolve(), Path(model_name, "checkpoint.pt").resolve()):
        raise P2VError(f"{out} is the model itself. Choose another name.")
    from p2v.inference.model import load

    model = load(model_name, "cpu")
    if out.suffix.lower() == ".onnx":
        from p2v.inference.export import export_onnx

        display.say("Exporting. This can take a minute.")
        with track("Exporting", None, ""):
            export_onnx(model, out)
    else:
        model.checkpoint.save(out)
    display.write(f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB).\n")
