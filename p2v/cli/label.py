"""The `p2v label` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.cli.reading import Reading
from p2v.errors import MissingExtra, P2VError
from p2v.progress import track
from p2v.tables import Table


@o.with_groups
def label(
    model_name: o.ModelName,
    paths: o.Paths,
    files: o.Files,
    machine: o.Machine,
    count: Annotated[int, Option(metavar="N", min=1, max=5000, help="How many shapes to add.")] = 20,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write or add to.")] = Path("labels.csv"),
    force: o.Force = False,
) -> None:
    """Pick the shapes most worth labelling, as a table to fill in. Repeat it to add the next ones.

    Example: p2v label base scans/ --count 20 --out labels.csv
    """
    import torch

    from p2v.data.files.tally import counted
    from p2v.inference.choosing import for_comparing, most_typical
    from p2v.inference.worksheet import Worksheet
    from p2v.plots.clouds import save_portrait

    worksheet, model = Worksheet(out, force), machine.load(model_name)
    reading = Reading(model, paths, files)
    found = {
        shape.name: (encoded["whole"][0].cpu(), shape.cloud.metres)
        for shape, encoded in model.encoded(reading.shapes())
        if shape.cloud
    }
    if not found:
        raise P2VError("No shape could be read, so nothing was written.")
    names, (embeddings, metres) = list(found), zip(*found.values())
    listed = worksheet.listed(names)
    features = for_comparing(torch.stack(embeddings), torch.tensor(metres))
    chosen = [names[row] for row in most_typical(features, listed, count)]
    try:
        with track("Drawing", len(chosen), "shapes") as advance:
            for shape in reading.again(chosen):
                save_portrait(shape, worksheet.picture_of(shape.name))
                advance(1, "")
    except MissingExtra as error:
        display.say(f"There are no pictures. {error}")
    worksheet.add(chosen)
    total = len(listed) + len(chosen)
    summary = f"Added {counted(len(chosen), 'shape')} to {out}, which now lists {total:,} of {len(names):,}."
    words = ["--data", str(paths[0]) if len(paths) == 1 else "FOLDER", "--targets", str(out)]
    for name, value in files.options.said().items():
        words += [f"--{name}", value] if isinstance(value, str) else [f"--{name}" if value else f"--no-{name}"]
    command = f"p2v finetune small-classification {shlex.join(words)}"
    reading.finish([], Table(summary, [], [], [f"Fill in the column label, then: {command}"]))
