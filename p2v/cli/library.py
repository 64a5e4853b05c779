"""The commands that make and search a collection."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.cli.reading import Reading
from p2v.data.files.options import NOTHING, FileOptions
from p2v.errors import P2VError
from p2v.outputs import Output, stamp_of
from p2v.tables import Figure, Table

if TYPE_CHECKING:
    from p2v.inference.searching import Match, Search

CAD = FileOptions(units="mm")
MAX_DRAWN = 48  # parts in a picture
COLUMNS = ["file", "match", "similarity", "verdict"]


@o.with_groups
def embed(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    out: Annotated[Path, Option(metavar="FILE.npz", help="The collection to write, or to bring up to date.")],
    level: Annotated[Literal["shape", "patch", "point"], Option(help="What gets a vector.")] = "shape",
    force: o.Force = False,
) -> None:
    """Write a feature vector for each shape, patch or point. Repeat it to follow changes, or to add folders.

    Example: p2v embed base parts/ --out parts.npz
    """
    if out.suffix.lower() != ".npz":
        raise P2VError(f"--out {out} must end in .npz.")
    from p2v.data.files.tally import counted
    from p2v.data.home import data_home
    from p2v.files import digest, locked
    from p2v.inference.updating import Update, earlier_collection

    model = machine.load(model_name)
    output = Output(out, stamp_of(f"embed {level}", [model_name, *sorted(paths)]), force)
    lock = data_home() / "locks" / digest(str(out.resolve()))
    with locked(lock, f"Waiting for another p2v that writes {out}.", wait=True):
        earlier = earlier_collection(output, model, level)
        usual = earlier.usual if earlier else NOTHING
        reading = Reading(model.settled(earlier.orientation) if earlier else model, paths, files, usual)
        update = Update(output, earlier, model, level, reading.entries, paths)
        said = FileOptions(up=files.up, units=files.units)
        before = usual.or_else(model.assumptions, CAD)
        if update.holds_only_these():
            said = _in_common([entry.options for entry in reading.entries]).or_else(said)
        elif said.or_else(before) != before:
            remedy = "For a folder that differs, state them with p2v data preprocess, and embed it without"
            raise P2VError(f"{out} holds other files, with another --units or --up. {remedy}.")
        keep = {"shape": "body", "point": "content"}.get(level, "")
        update.run(lambda entries: reading.shapes(keep, entries), said.or_else(usual))
    changes = ", ".join(f"{update.counts[change]:,} {change}" for change in ("added", "changed", "dropped"))
    changes += f", {moved:,} moved" if (moved := update.counts["moved"]) else ""
    total = counted(update.counts["total"], "shape")
    reading.finish([], Table(f"{out} has {total}: {changes}." if earlier else f"Wrote {out}, with {total}.", [], []))


def _in_common(files: list[FileOptions]) -> FileOptions:
    """The axis and units that they share, whether the user, their folder or the model stated them."""
    axes, units = {options.up for options in files}, {options.units for options in files}
    return FileOptions(up=axes.pop() if len(axes) == 1 else None, units=units.pop() if len(units) == 1 else None)


@o.with_groups
def search(
    collection_path: Annotated[Path, Argument(metavar="FILE.npz", help="A collection from `p2v embed`.")],
    files: o.Files,
    machine: o.Machine,
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", help="The shapes to look for.")] = None,
    top: Annotated[int | None, Option(metavar="K", min=1, help="Matches per query. Default: 5.")] = None,
    duplicates: Annotated[bool, Option("--duplicates", help="List the groups of the same part.")] = False,
    threshold: Annotated[float | None, Option(metavar="S", help="The least similarity to list, up to 1.")] = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="T", help="How far the same part may deviate, as a share of its size. Default: 0.002."),
    ] = None,
    picture: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the queries and their matches.")] = None,
    model_name: Annotated[str | None, Option("--model", metavar="MODEL", help="The model, if it has moved.")] = None,
    force: o.Force = False,
    as_json: o.Json = False,
    as_csv: o.Csv = False,
) -> None:
    """Find a part in a collection, or the collection's duplicates, with a verdict on each match.

    Example: p2v search parts.npz bracket.step --picture matches.png
    """
    o.check_one_form(as_json, as_csv)
    if duplicates == bool(paths):
        raise P2VError("Pass either the shapes to look for, or --duplicates.")
    if duplicates and (top or picture or model_name or files.options.said() or machine != o.Machine()):
        raise P2VError("--top, --picture and the options for files and the model go with shapes to look for.")
    if force and not picture:
        raise P2VError("--force goes with --picture.")
    if threshold is not None and not -1 <= threshold <= 1:
        raise P2VError(f"--threshold {threshold:g} is no similarity. Give one from -1 to 1, such as 0.95.")
    if tolerance is not None and not 0 < tolerance <= 0.05:
        raise P2VError(
            f"--tolerance {tolerance:g} must be above 0 and at most 0.05. For 1% of a part's size, give 0.01."
        )
    from p2v.geometry.verdicts import TOLERANCE
    from p2v.inference import locating
    from p2v.inference.collection import Collection
    from p2v.inference.searching import Search
    from p2v.plots import canvas

    collection = Collection(collection_path)
    searching = Search(collection, tolerance or TOLERANCE, threshold)
    if "" in collection.columns["versions"][:1]:
        display.say(f"{collection_path} is older than verdicts. To get them, embed its folders again.", "yellow")
    if not paths:
        return _show_duplicates(searching, as_json, as_csv)
    output = picture and canvas.picture(picture, "matches", [collection_path, *paths], force)
    if not model_name and not locating.exists(collection.model):
        raise P2VError(f"{collection_path} was made with {collection.model}, which is gone. Point to it with --model.")
    model = machine.load(model_name or collection.model).settled(collection.orientation)
    collection.check_model(model)
    reading, results, rows = Reading(model, paths, files, collection.usual), [], []
    drawn: list[Any] = []
    if output and len(reading.entries) * (1 + (top or 5)) > MAX_DRAWN:
        raise P2VError(f"A picture holds up to {MAX_DRAWN} parts. Pass fewer queries, or a lower --top.")
    for shape, encoded in model.encoded(reading.shapes("body")):
        assert shape.body
        found = searching.nearest(encoded["whole"][0].cpu().numpy(), *shape.body, top or 5)
        results.append({"file": shape.name, "matches": [match.record() for match in found]})
        rows += [_row(shape.name if as_csv or not rank else "", match, as_csv) for rank, match in enumerate(found)]
        rows += [] if found or as_csv else [[shape.name, "nothing above the threshold", "", ""]]
        if output and len(drawn) * (1 + (top or 5)) < MAX_DRAWN:
            drawn.append((shape.name, shape.body[0], [(m, body) for m in found if (body := searching.body(m.row))]))
    table = Table(f"Nearest in {collection_path}", COLUMNS + ["scale"] * as_csv, rows)
    if output and drawn:
        from p2v.plots.matches import matches

        canvas.save(matches(drawn, collection.usual.units or "mm"), output)
        table.notes.append(f"Wrote {picture}.")
    reading.finish(results, table, as_json, as_csv)


def _row(name: str, match: "Match", as_csv: bool) -> list[str]:
    verdict = [match.comparison.verdict, Figure("", match.comparison.scale)] if as_csv else [match.verdict]
    return [name, match.file, f"{match.similarity:.4f}", *verdict]


def _show_duplicates(searching: "Search", as_json: bool, as_csv: bool) -> None:
    pairs = [(str(searching.collection.files[row]), match) for row, match in searching.duplicates()]
    if as_json:
        records: list[dict[str, Any]] = [{**match.record(), "file": name, "match": match.file} for name, match in pairs]
        return display.write_json(records)
    if as_csv:
        return display.show(Table("", [*COLUMNS, "scale"], [_row(*pair, True) for pair in pairs]), "csv")
    groups: dict[int, list[str]] = {}
    for name, match in pairs:
        if match.comparison.verdict == "same":
            groups.setdefault(match.row, [match.file]).append(name)
    rows = [
        ["" if rank else str(number), name]
        for number, names in enumerate(groups.values(), 1)
        for rank, name in enumerate(names)
    ]
    display.show(Table(f"Groups of the same part: {len(groups):,}", ["group", "file"], rows))
    if relatives := [_row(name, match, False) for name, match in pairs if match.comparison.verdict != "same"]:
        display.write("\n")
        display.show(Table(f"Relatives: {len(relatives):,}", COLUMNS, relatives))
