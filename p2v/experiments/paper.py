"""The paper's own figures, for results that are comparable with them."""

import functools
from typing import Any

from p2v import recipe
from p2v.experiments import study
from p2v.experiments.resolution import resolve
from p2v.settings import Settings
from p2v.training.run import FIRST_REPEAT, defining


def _protocol(settings: Settings, benchmark: str) -> tuple[str, dict[str, Any]]:
    return benchmark, defining(settings.replace(FIRST_REPEAT))


def paper_figures(lineage: list[dict[str, Any]]) -> dict[str, float] | None:
    """What the paper reports for exactly this data and these settings. None if it did not run them."""
    if not all(entry.get("benchmark") for entry in lineage):
        return None
    ours = [_protocol(Settings().replace(entry["settings"]), entry["benchmark"]) for entry in lineage]
    if ours[-1][1]["model.dim"] != Settings().model.dim:
        return None
    matches = [figures for protocol, figures in _results(lineage[-1]["benchmark"]) if protocol == ours]
    return {key: value for figures in matches for key, value in figures.items()} if matches else None


@functools.cache
def _results(benchmark: str) -> list[tuple[list[Any], dict[str, float]]]:
    """Of the tables that score on this benchmark. The others' rows are never read."""
    results = []
    for path in (recipe.SHIPPED / f"{name}.toml" for name in study.PAPER_STUDIES):
        columns = study.columns_of(path)
        for number, column in enumerate(columns):
            if not column.recipe or column.recipe.settings().data.name != benchmark:
                continue
            for row in study.rows_of(path):
                first = resolve(row.recipe, None) if row.recipe else None
                chain = [*([first] if first else []), resolve(column.recipe, first)]
                protocol = [_protocol(settings, settings.data.name) for settings in chain]
                results.append((protocol, row.about.figures(number, column.about.metric)))
    return results
