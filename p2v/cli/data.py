"""The `p2v data` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError
from p2v.tables import Table

if TYPE_CHECKING:
    from p2v.data.store import Store

app = typer.Typer(
    no_args_is_help=True, help="List, download and prepare data.\n\nExample: p2v data download modelnet40"
)


@app.command("list")
def list_data() -> None:
    """Show what is known, what is ready, its size and its terms.

    Example: p2v data list
    """
    from p2v.data.benchmarks import catalog
    from p2v.data.home import data_home

    prepared, rows = {store.path.stem: store for store in _declared()}, []
    for name, entry in catalog.entries().items():
        store = prepared.pop(name, None)
        downloaded = name in catalog.content()["models"] and catalog.model_path(name).exists()
        state = "ready" if store or downloaded else "absent"
        state += " *" if store and not store.schema.benchmark and "sizes" in entry else ""
        rows.append([name, entry["about"], f"{entry['megabytes']:,} MB", entry["terms"], state])
    notes = [f"{name}: {terms['text']}" for name, terms in catalog.content()["terms"].items()]
    if any(row[-1].endswith("*") for row in rows):
        notes.append("* Differs from the published sizes.")
    display.show(Table("Benchmarks and released models", ["Name", "What", "Download", "Terms", "State"], rows, notes))
    if prepared:
        display.write("\n")
        display.show(_stores_table(f"Your data, in {data_home()}", list(prepared.values())))


def _declared() -> list["Store"]:
    from p2v.data import shelf
    from p2v.data.store import Store

    return [Store(path) for path in shelf.declared()]


def _stores_table(title: str, stores: list["Store"]) -> Table:
    from p2v.data.files.listing import readable

    rows = []
    for store in stores:
        shapes = [store.count(side) for side in ("train", "val", "test")]
        counts = [*shapes, len(store.schema.classes), len(store.schema.parts)]
        name = store.name if store.is_named else readable(store.provenance.source)
        rows.append([name, *(f"{number:,}" for number in counts), store.schema.up or "unknown"])
    notes = [
        f"Incomplete: {len(store.provenance.skipped):,} of the files of {store.name} could not be read."
        for store in stores
        if store.provenance.skipped
    ]
    return Table(title, ["Name", "Train", "Val", "Test", "Classes", "Parts", "Up"], rows, notes)


def _report(stores: list["Store"]) -> bool:
    """Whether every file was read."""
    for store in stores:
        display.say("\n".join(store.description(most_files=sys.maxsize)))
    display.show(_stores_table("Ready for --data", stores))
    return not any(store.provenance.skipped for store in stores)


@app.command()
def download(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Names from `p2v data list`.")],
    accept_terms: Annotated[bool, Option("--accept-terms", help="Accept the data's terms without a prompt.")] = False,
) -> None:
    """Fetch, verify and prepare benchmarks or released models.

    Example: p2v data download modelnet40 scanobjectnn --accept-terms
    """
    from p2v.data.benchmarks import catalog
    from p2v.data.benchmarks.download import fetch
    from p2v.data.naming import declare

    wanted = [entry for name in names for entry in catalog.expand(name)]
    for terms in dict.fromkeys(catalog.entries()[name]["terms"] for name in wanted):
        _agree(terms, accept_terms)
    prepared = []
    for name in wanted:
        if name in catalog.content()["models"]:
            fetch(name)
            display.write(f"{name} is ready. Use its name wherever a model is asked for.\n")
        else:
            complete = [store for store in _declared() if store.name == store.schema.benchmark == name]
            prepared += complete or declare(fetch(name))
    if prepared and not _report(prepared):
        raise typer.Exit(display.INCOMPLETE)


def _agree(name: str, accepted: bool) -> None:
    from p2v.data.benchmarks import catalog
    from p2v.data.benchmarks.download import terms_marker

    terms, marker = catalog.content()["terms"][name], terms_marker(name)
    if marker.exists():
        return
    display.say(terms["text"])
    if (
        terms["ask"]
        and not accepted
        and not (sys.stdin.isatty() and typer.confirm("Do you accept these terms?", err=True))
    ):
        raise P2VError("This data is downloaded only once you accept its terms. To do so, add --accept-terms.")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text(terms["text"] + "\n", encoding="utf-8")


@app.command()
@o.with_groups
def preprocess(
    source: Annotated[Path, Argument(help="A folder, an archive or an HDF5 file. It is never changed.")],
    files: o.Files,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="What --data will call it.")] = None,
    points: Annotated[int | None, Option(metavar="N", help="Points kept per shape. Default: 8,192.")] = None,
) -> None:
    """Prepare your own files, or a benchmark that you already have.

    Example: p2v data preprocess scans/ --up z
    """
    from p2v.data.naming import declare

    if not _report(declare(source.expanduser(), files.options.or_else(FileOptions(points=points)), name)):
        raise typer.Exit(display.INCOMPLETE)
