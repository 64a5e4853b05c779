"""Options that several commands share, and the set-up that they lead to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from p2v.cli import display

if TYPE_CHECKING:
    from p2v.data.store import Store
    from p2v.hardware import Hardware
    from p2v.inference.model import Model


ModelName = Annotated[str, Argument(metavar="MODEL", help="A run folder, a checkpoint, or a released model's name.")]
Paths = Annotated[list[Path], Argument(metavar="PATH...", help="Point clouds, meshes, or folders of them.")]
Data = Annotated[str | None, Option(metavar="DATA", help="A data set's name, or a folder, archive or HDF5 file.")]
Up = Annotated[str | None, Option(metavar="x|y|z", help="The files' vertical axis.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: a new one under runs/.")]
Epochs = Annotated[int | None, Option(metavar="N", help="The run's length. Warm-ups and freezing scale with it.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Clouds per step, over all processes.")]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cuda, cuda:1, mps or cpu. Default: the best present.")]
Precision = Annotated[str | None, Option(metavar="TYPE", help="fp32, bf16 or fp16.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]


def changes(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Settings from --set, and from the options that stand for one."""
    from p2v import recipe

    keys = {"data": "data.name", "batch_size": "train.batch_size", "seed": "seed"}
    given = {keys[name]: value for name, value in options.items() if value is not None}
    return {**recipe.parse_assignments(assignments or []), **given}


@contextmanager
def machine(device: str | None, precision: str | None) -> Iterator["Hardware"]:
    from p2v import distributed
    from p2v.hardware import Hardware, keep_freed_memory

    keep_freed_memory()
    hardware = Hardware.choose(device, precision)
    with distributed.joined(hardware.device):
        yield hardware


def open_model(name: str, device: str | None, precision: str | None, up: str | None) -> "Model":
    from p2v.hardware import keep_freed_memory
    from p2v.inference.model import load

    keep_freed_memory()
    model = load(name, device, precision)
    axis = model.reading_options(up).up
    if axis is None:
        display.say("Up axis: unknown. Files are taken to stand like the model's training files.")
    else:
        display.say(f"Up axis: {axis}" + ("." if up else ", like the model's training files. Change it with --up."))
    return model


def open_store(data: str, wanted: str, up: str | None) -> "Store":
    from p2v.data.prepare import open_data

    store = open_data(data, wanted, up)
    describe_store(store, most_files=3)
    return store


def open_test_store(data: str, model_up: str | None, up: str | None) -> "Store":
    """Files with no stated up axis are taken to stand like the model's training files."""
    store = open_store(data, "", up)
    if store.schema.up or not model_up:
        return store
    display.say(f"Up axis: {model_up}, like the model's training files. Change it with --up.")
    return store.assuming(model_up)


def describe_store(store: "Store", most_files: int) -> None:
    for note in store.provenance.notes:
        display.say(note)
    skipped = store.provenance.skipped
    for name, problem in skipped[:most_files]:
        display.say(f"Skipped: {name} {problem}.", "yellow")
    if len(skipped) > most_files:
        display.say(f"Skipped: {len(skipped) - most_files:,} more. `p2v data preprocess` lists them all.", "yellow")
