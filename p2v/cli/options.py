"""Options that several commands share, and the set-up that they lead to."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from p2v.data.files.options import FileOptions
from p2v.errors import P2VError

if TYPE_CHECKING:
    from p2v.hardware import Hardware
    from p2v.inference.model import Model

MAX_REPEATS = 1000
DATA_HELP = "A data set's name, or a folder, archive or HDF5 file."

ModelName = Annotated[str, Argument(metavar="MODEL", help="base, a run folder, a checkpoint, or a released model.")]
Paths = Annotated[list[Path], Argument(metavar="PATH...", help="Point clouds, meshes, or folders of them.")]
# Typer 0.27 would call this one --DATA, after its metavar, unless it is named.
Data = Annotated[str, Option("--data", metavar="DATA", help=DATA_HELP)]
Up = Annotated[str | None, Option(metavar="x|y|z", help="The files' vertical axis. Default: they may lie any way.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV in place of a table.")]
Targets = Annotated[Path | None, Option(metavar="FILE", help="A CSV or XLSX table with a label or number per file.")]
TargetColumn = Annotated[str | None, Option(metavar="NAME", help="Its column to learn, if several could be meant.")]
Force = Annotated[bool, Option("--force", help="Replace an output that this command did not make.")]
Form = Annotated[
    Literal["terminal", "markdown", "latex", "csv"],
    Option("--format", metavar="FORMAT", help="terminal, markdown, latex or csv."),
]


@dataclass(frozen=True)
class Files:
    up: Up = None
    aligned: Annotated[
        bool | None, Option("--aligned/--no-aligned", help="The shapes also face one way.", show_default=False)
    ] = None
    units: Annotated[
        str | None, Option(metavar="mm|cm|m|in|ft", help="The files' units. A model trained with them sees real size.")
    ] = None
    use: Annotated[
        str | None, Option(metavar="NAME[,NAME]", help="Inputs per point: colour, intensity, normals or a column.")
    ] = None
    columns: Annotated[
        str | None, Option(metavar="NAMES", help="For tables without a header, as in id,x,y,z,label.")
    ] = None
    labels: Annotated[
        str | None, Option(metavar="COLUMN", help="The property, column or column number with each point's part.")
    ] = None

    @property
    def options(self) -> FileOptions:
        return FileOptions(**vars(self))


@dataclass(frozen=True)
class Training:
    data: Annotated[str | None, Option("--data", metavar="DATA", help=DATA_HELP)] = None
    targets: Targets = None
    target_column: TargetColumn = None
    epochs: Annotated[int | None, Option(metavar="N", help="The length. Warm-ups and freezing scale with it.")] = None
    batch_size: Annotated[int | None, Option(metavar="N", help="Clouds per step, over all processes.")] = None
    seed: Annotated[int | None, Option(metavar="N", help="The random seed.")] = None
    assignments: Set = None
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be trained and for how long, and stop.")] = False

    @property
    def changes(self) -> dict[str, Any]:
        """Settings from --set, and from the options that stand for one."""
        from p2v.recipe import parse_assignments

        options: dict[str, Any] = {"data.name": self.data, "train.batch_size": self.batch_size, "seed": self.seed}
        options |= {"data.targets": self.targets and os.path.realpath(self.targets.expanduser())}
        options |= {"data.target_column": self.target_column}
        given = {key: value for key, value in options.items() if value is not None}
        return {**parse_assignments(self.assignments or []), **given}


@dataclass(frozen=True)
class Machine:
    device: Annotated[str | None, Option(metavar="NAME", help="cuda, cuda:1, mps or cpu. Default: the best.")] = None
    precision: Annotated[str | None, Option(metavar="TYPE", help="fp32, bf16 or fp16.")] = None

    @contextmanager
    def started(self, default_precision: str | None = None) -> Iterator["Hardware"]:
        from p2v import distributed
        from p2v.hardware import Hardware, keep_freed_memory

        keep_freed_memory()
        hardware = Hardware.choose(self.device, self.precision or default_precision)
        with distributed.joined(hardware.device):
            yield hardware

    def load(self, name: str) -> "Model":
        from p2v.hardware import keep_freed_memory
        from p2v.inference.model import load

        keep_freed_memory()
        return load(name, self.device, self.precision)


def check_one_form(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise P2VError("Pass either --json or --csv, not both.")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer knows only single options, so a parameter that is one of the groups above is spread into its fields."""
    parameters = inspect.signature(command).parameters.values()
    groups = {entry.name: entry.annotation for entry in parameters if dataclasses.is_dataclass(entry.annotation)}

    @functools.wraps(command)
    def gathering(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})  # type: ignore[operator]
        command(**values)

    single = [entry for entry in parameters if entry.name not in groups]
    spread = [entry for group in groups.values() for entry in inspect.signature(group).parameters.values()]  # type: ignore[arg-type]
    gathering.__signature__ = inspect.Signature([*single, *spread])  # type: ignore[attr-defined]
    gathering.__annotations__ = {entry.name: entry.annotation for entry in (*single, *spread)}
    return gathering
