"""Running a study: every distinct stage once, and a record of which runs fill which cell."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2v import distributed, recipe
from p2v.data import catalog
from p2v.data.prepare import is_prepared, open_data, ready
from p2v.data.splits import check_labels
from p2v.data.store import Store
from p2v.errors import P2VError, explain
from p2v.experiments.stages import Parent, Stage, starting_from
from p2v.experiments.study import Column, Row, Study
from p2v.files import write_json
from p2v.hardware import Hardware
from p2v.progress import notice
from p2v.settings import Settings
from p2v.training.run import Run


@dataclass(frozen=True)
class Planned:
    """A stage before its data is opened. Equal stages are one, whatever they are called."""

    settings: Settings
    parent: "Planned | str | None"  # an earlier stage, a released model, or random weights
    name: str = dataclasses.field(compare=False)

    @property
    def title(self) -> str:
        return f"{self.name}, seed {self.settings.seed}" if self.settings.seed else self.name


class Plan:
    def __init__(self, study: Study, root: Path, seeds: int | None, released: bool, up: str | None) -> None:
        self.study, self.root, self.up = study, root, up
        self.released = {
            recipe.load(entry["recipe"]): name
            for name, entry in catalog.content()["models"].items()
            if released and "recipe" in entry
        }
        self.cells = [
            [list(self._cell(row, column, seeds or study.about.seeds)) for column in study.columns]
            for row in study.rows
        ]
        lasts = [stage for row in self.cells for cell in row for stage in cell]
        chains = [stage for last in lasts for stage in (last.parent, last) if isinstance(stage, Planned)]
        self.stages = list(dict.fromkeys(chains))
        self.runs: dict[Planned, Run] = {}
        self.failures: dict[Planned, str] = {}
        self._store = functools.cache(self._open)
        self._parent = functools.lru_cache(1)(Parent.named)

    def _cell(self, row: Row, column: Column, seeds: int) -> Iterator[Planned]:
        each_seed = self.study.about.pretrain_each_seed
        for number in range(seeds if column.settings or each_seed else 1):
            first: Planned | str | None = None
            if row.settings:
                settings = starting_from(row.settings, None).replace({"seed": row.settings.seed + number * each_seed})
                first = self.released.get(row.settings) or Planned(settings, None, row.name)
            if column.settings is None:
                yield from [first] if isinstance(first, Planned) else []
                continue
            for fold in range(column.about.folds):
                settings = starting_from(column.settings, row.settings)
                settings = settings.replace({"seed": settings.seed + number, "data.fold": fold})
                name = f"{column.name}-{f'from-{row.name}' if first else 'scratch'}"
                yield Planned(settings, first, name + (f"-fold{fold}" if settings.data.way else ""))

    def _open(self, data: str) -> Store:
        return open_data(data, up=self.up)

    def _stage(self, planned: Planned) -> Stage:
        source = self.runs[planned.parent].folder if isinstance(planned.parent, Planned) else planned.parent
        parent = self._parent(source) if source else None
        return Stage(planned.name, planned.settings, self._store(planned.settings.data.name), parent)

    def states(self) -> list[str]:
        """Where each stage stands, with nothing downloaded, prepared or trained."""
        states = []
        for planned in self.stages:
            data, parent = planned.settings.data.name, planned.parent
            if not ready(data) and not Path(data).exists():
                states.append("needs data")
                continue
            has_parent = (
                parent in self.runs
                if isinstance(parent, Planned)
                else not parent or catalog.model_path(parent).exists()
            )
            run = self._stage(planned).existing(self.root) if has_parent and is_prepared(data) else None
            if run and run.finished:
                self.runs[planned] = run
            states.append("to do" if run is None else "finished" if run.finished else "started")
        return states

    def download_command(self) -> str:
        """Empty if every benchmark that the study needs is ready."""
        names = dict.fromkeys(planned.settings.data.name for planned in self.stages)
        missing = [name for name in names if name in catalog.entries() and not ready(name)]
        gigabytes = sum(catalog.entries()[name]["megabytes"] for name in missing) / 1000
        return f"p2v data download {' '.join(missing)}  # {gigabytes:.1f} GB" if missing else ""

    def check_data(self) -> None:
        """Now, rather than after a day of pre-training."""
        if command := self.download_command():
            raise P2VError(
                f"This study needs data that is not prepared yet. Get it with:\n  {command}\n"
                "or run it on your own: --small --data FOLDER"
            )
        for planned in self.stages:
            check_labels(self._store(planned.settings.data.name), planned.settings.task, classes_needed=2)

    def run_stage(self, planned: Planned, hardware: Hardware) -> Run:
        self.runs[planned] = self._stage(planned).run(hardware, root=self.root)
        return self.runs[planned]

    def run(self, hardware: Hardware) -> Path:
        """The path of the study's record. A failed stage loses only the cells that depend on it."""
        self.check_data()
        for number, planned in enumerate(self.stages, 1):
            if planned.parent in self.failures:
                self.failures[planned] = "its pre-training failed"
                continue
            notice(f"Stage {number} of {len(self.stages)}: {planned.title}")
            try:
                self.run_stage(planned, hardware)
            except Exception as error:
                self.failures[planned] = explain(error) or repr(error)
                notice(f"{planned.name} failed: {self.failures[planned]}")
            distributed.from_first(self._save)
        return distributed.from_first(self._save)

    def _save(self) -> Path:
        study, path = self.study, self.root / "studies" / f"{self.study.name}.json"
        metrics = [column.about.metric for column in study.columns]

        def figures(row: Any) -> list[dict[str, float]]:
            return [row.figures(number, metric) for number, metric in enumerate(metrics)]

        rows = [
            {
                "label": row.about.label,
                "assumed": row.about.assumed,
                "fraction": row.settings and row.settings.data.fraction,
                "paper": figures(row.about),
                "cells": [self._cell_record(cell) for cell in cells],
            }
            for row, cells in zip(study.rows, self.cells)
        ]
        columns = [{"title": column.about.title, "metric": column.about.metric} for column in study.columns]
        quoted = [{"label": row.label, "paper": figures(row)} for row in study.quoted]
        write_json(
            path,
            {"title": study.about.title or study.name, "columns": columns, "rows": rows, "quoted": quoted},
        )
        return path

    def _cell_record(self, cell: list[Planned]) -> dict[str, Any]:
        return {
            "runs": [self.runs[planned].folder.name for planned in cell if planned in self.runs],
            "planned": len(cell),
            "failure": next((self.failures[planned] for planned in cell if planned in self.failures), None),
        }
