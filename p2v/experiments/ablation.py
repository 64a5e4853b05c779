"""A study as a plan, and the record of which runs fill which cell of its table."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from p2v import distributed, recipe
from p2v.data.benchmarks import catalog
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError
from p2v.experiments.plan import Plan
from p2v.experiments.stage import Stage
from p2v.experiments.study import Column, Row, Study
from p2v.files import digest, read_json, write_json
from p2v.hardware import Hardware
from p2v.training.run import defining


def released_for(study: Study) -> dict[str, str]:
    """The authors' weights for the rows that repeat one of their pre-trainings, by the row's name."""
    models = catalog.content()["models"]
    known = {
        name: defining(recipe.shipped(entry["recipe"]).settings())
        for name, entry in models.items()
        if "recipe" in entry
    }
    found = {
        row.name: name
        for row in study.rows
        for name, settings in known.items()
        if row.recipe
        and defining(row.recipe.settings()) == settings
        and row.recipe.settings().data.name == "shapenet55"
    }
    if not found:
        raise P2VError(f"No row of {study.name} is a pre-training that the authors released. Leave out --released.")
    return found


class Ablation:
    def __init__(
        self, study: Study, root: Path, files: FileOptions, seeds: int | None, released: dict[str, str]
    ) -> None:
        self.study, self.plan, self.released = study, Plan(root, files), released
        self.request = self._request(files)
        paths = (root / "studies" / f"{study.name}{f'-{n}' * (n > 1)}.json" for n in itertools.count(1))
        self.path = next(path for path in paths if not path.exists() or self._is_ours(path))
        self.cells = [
            [list(self._cell(row, column, seeds or study.about.seeds)) for column in study.columns]
            for row in study.rows
        ]

    def _request(self, files: FileOptions) -> str:
        """What the command line said. Another number of seeds, or an edited study, is still the same table."""
        recipes = [part.recipe for parts in (self.study.rows, self.study.columns) for part in parts if part.recipe]
        layers = (layer for own in recipes for layer in own.layers if layer.source == recipe.COMMAND_LINE)
        said = {digest(layer.essence()) for layer in layers}
        return digest([sorted(said), files.said(), bool(self.released)])

    def _is_ours(self, path: Path) -> bool:
        return read_json(path).get("request", self.request) == self.request

    def _cell(self, row: Row, column: Column, seeds: int) -> Iterator[Stage]:
        each_seed = self.study.about.pretrain_each_seed
        for number in range(seeds if column.recipe or each_seed else 1):
            start: Stage | str | None = self.released.get(row.name)
            if row.recipe and not start:
                seed = row.recipe.settings().seed + number * each_seed
                start = self.plan.add(row.name, row.recipe.changed({"seed": seed}), None)
            if column.recipe is None:
                yield from [start] if isinstance(start, Stage) else []
                continue
            settings, name = column.recipe.settings(), f"{column.name}-{f'from-{row.name}' if start else 'scratch'}"
            for fold in range(column.about.folds):
                repeat = column.recipe.changed({"seed": settings.seed + number, "data.fold": fold})
                yield self.plan.add(name + (f"-fold{fold}" if settings.data.way else ""), repeat, start)

    def run(self, hardware: Hardware) -> None:
        self.plan.run(hardware, after_stage=lambda: distributed.from_first(self._save))
        distributed.from_first(self._save)

    def _save(self) -> None:
        study, title = self.study, self.study.about.title or self.study.name
        metrics = [column.about.metric for column in study.columns]

        def figures(row: Any) -> list[dict[str, float]]:
            return [row.figures(number, metric) for number, metric in enumerate(metrics)]

        rows = [
            {
                "label": row.about.label,
                "assumed": row.about.assumed,
                "fraction": row.recipe and row.recipe.settings().data.fraction,
                "paper": figures(row.about),
                "cells": [self._cell_record(cell) for cell in cells],
            }
            for row, cells in zip(study.rows, self.cells)
        ]
        columns = [{"title": column.about.title, "metric": column.about.metric} for column in study.columns]
        quoted = [{"label": row.label, "paper": figures(row)} for row in study.quoted]
        write_json(
            self.path, {"title": title, "request": self.request, "columns": columns, "rows": rows, "quoted": quoted}
        )

    def _cell_record(self, cell: list[Stage]) -> dict[str, Any]:
        runs, failures = self.plan.runs, self.plan.failures
        return {
            "runs": [runs[stage].folder.name for stage in cell if stage in runs],
            "planned": len(cell),
            "failure": next((failures[stage] for stage in cell if stage in failures), None),
        }
