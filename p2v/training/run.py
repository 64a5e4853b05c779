"""A run's folder: what it is (run.json), how it went (metrics.jsonl, results.json), and its checkpoint."""

import functools
import importlib.util
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2v import tasks
from p2v.errors import P2VError
from p2v.files import read_json, replacing, write_json
from p2v.settings import Settings

Row = dict[str, Any]

RUNS = Path("runs")
FIRST_REPEAT = {"seed": 0, "data.fold": 0}


def defining(settings: Settings) -> dict[str, Any]:
    """The settings that decide a result. Lengths are rounded, since scaling leaves stray last digits."""
    free = ("data.name", "data.target", "start", "machine.", *tasks.kind_of(settings).ignored)
    flat = {key: value for key, value in settings.flat().items() if not key.startswith(free)}
    return {key: float(f"{value:.9g}") if key.endswith("_epochs") else value for key, value in flat.items()}


def identity(record: dict[str, Any], any_repeat: bool = False) -> dict[str, Any]:
    """What makes two runs the same or, with `any_repeat`, the same but for seed and fold.

    Data and parent count by content, so either may be moved.
    """
    return {
        **defining(Settings().replace(record["settings"] | (FIRST_REPEAT if any_repeat else {}))),
        "data": record["data"]["fingerprint"],
        "targets": record["data"].get("targets"),
        "parent": record["parent"] and record["parent"]["digest"],
    }


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    @property
    def finished(self) -> bool:
        return (self.folder / "results.json").is_file()

    def record(self) -> dict[str, Any]:
        return read_json(self.folder / "run.json")

    def results(self) -> dict[str, Any]:
        return read_json(self.folder / "results.json")

    def settings(self) -> Settings:
        return Settings().replace(self.record()["settings"])

    def progress(self) -> float:
        """The share of its training that is logged."""
        return max((row["epoch"] for row in self.metrics()), default=0) / self.record()["settings"]["train.epochs"]

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def is_free(self) -> bool:
        return not self.folder.is_file() and all(path.name.startswith(".") for path in self.folder.glob("*"))

    def obstacle(self, record: dict[str, Any]) -> str | None:
        """Why the run described by `record` cannot use this folder."""
        if not self.exists:
            return None if self.is_free else f"{self.folder} holds other files"
        theirs, ours = identity(self.record()), identity(record)
        words = {
            "data": "the data or its options have changed",
            "targets": "the table has changed",
            "parent": "it started from other weights",
        }
        differences = [
            words.get(key, f"{key} is {theirs.get(key)}, not {value}")
            for key, value in ours.items()
            if theirs.get(key) != value
        ]
        return f"{self.folder} holds another run ({'; '.join(differences[:3])})" if differences else None

    def check(self, record: dict[str, Any]) -> None:
        if obstacle := self.obstacle(record):
            raise P2VError(f"{obstacle}. Choose another folder with --out.")

    def claim(self, record: dict[str, Any]) -> None:
        self.check(record)
        if not self.exists:
            write_json(self.folder / "run.json", record)

    def abandon(self) -> None:
        """Free the folder of a run that never got as far as a checkpoint."""
        for name in ("metrics.jsonl", "run.json"):
            (self.folder / name).unlink(missing_ok=True)
        shutil.rmtree(self.folder / "tensorboard", ignore_errors=True)

    @contextmanager
    def logging(self, history: list[Row]) -> Iterator[Callable[[Row], None]]:
        """A function that logs a row. The logs begin anew from `history`, so that resuming repeats no step."""
        path = self.folder / "metrics.jsonl"
        with replacing(path) as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in history))
        with _curves(self.folder / "tensorboard") as draw:

            def log(row: Row) -> None:
                with path.open("a") as file:
                    file.write(json.dumps(row) + "\n")
                draw(row)

            for row in history:
                draw(row)
            yield log

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.folder / "results.json", results)


@contextmanager
def _curves(folder: Path) -> Iterator[Callable[[Row], None]]:
    """For TensorBoard, if it is installed."""
    if importlib.util.find_spec("tensorboard") is None:
        yield lambda row: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def draw(row: Row) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, row["step"])

    shutil.rmtree(folder, ignore_errors=True)
    with SummaryWriter(str(folder), purge_step=0, flush_secs=5) as writer:  # purging tells a board that is open
        yield draw


def runs_under(folder: Path) -> list[Run]:
    return [Run(path.parent) for path in sorted(folder.glob("**/run.json"))]


def recorded_runs(out: Path | None, root: Path) -> dict[Run, dict[str, Any]]:
    """The run in `out` or else those directly under `root`, each with its record and `identity`."""
    paths = [out / "run.json"] if out else sorted(root.glob("*/run.json"))
    records = {Run(path.parent): _record(path.resolve(), path.stat().st_mtime_ns) for path in paths if path.is_file()}
    return {run: record for run, record in records.items() if record}


@functools.cache
def _record(path: Path, modified: int) -> dict[str, Any] | None:
    try:
        record = read_json(path)
        return {**record, "identity": identity(record)}
    except (P2VError, KeyError):  # a damaged or newer run is in nobody's way
        return None
