"""A run's folder: what it is (run.json), how it went (metrics.jsonl, results.json), and its checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2v.errors import P2VError
from p2v.files import read_json, replacing, write_json
from p2v.settings import Settings

RUNS = Path("runs")


def identity(record: dict[str, Any]) -> dict[str, Any]:
    """What makes two runs the same. Data and parent count by content, so either may be moved."""
    flat = Settings().replace(record["settings"]).flat()
    kept = {key: value for key, value in flat.items() if key != "data.name" and not key.startswith("machine.")}
    return {
        **kept,
        "data": record["data"]["fingerprint"],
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
        words = {"data": "the data has changed, or its --up", "parent": "it started from other weights"}
        differences = [
            words.get(key, f"{key} is {theirs[key]}, not {value}")
            for key, value in ours.items()
            if theirs[key] != value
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

    def rewrite_metrics(self, history: list[dict[str, Any]]) -> None:
        with replacing(self.folder / "metrics.jsonl") as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in history))

    def append_metrics(self, row: dict[str, Any]) -> None:
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.folder / "results.json", results)


def runs_under(folder: Path) -> list[Run]:
    return [Run(path.parent) for path in sorted(folder.glob("**/run.json"))]
