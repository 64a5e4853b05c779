"""The results of several seeds or folds as one set of figures."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from p2v import tasks
from p2v.files import digest
from p2v.tables import Figure
from p2v.training.run import Run, identity


def grouped(runs: Iterable[Run]) -> list[list[Run]]:
    """Runs that differ only in seed or fold."""
    groups: dict[str, list[Run]] = {}
    for run in dict.fromkeys(runs):
        groups.setdefault(digest(identity(run.record(), any_repeat=True)), []).append(run)
    return list(groups.values())


def mean_and_deviation(results: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Each score's mean, and its sample deviation as `NAME_std` if there are several."""
    summary = {}
    for key in dict.fromkeys(key for result in results for key in result):
        if key in (*tasks.metric_titles(), "seconds"):
            values = [result[key] for result in results if key in result]
            summary[key] = statistics.fmean(values)
            if len(values) > 1:
                summary[f"{key}_std"] = statistics.stdev(values)
    return summary


def summarize(runs: Sequence[Run]) -> dict[str, Any]:
    results = [run.results() for run in runs]
    summary = {key: value for key, value in results[0].items() if key != "lineage"}
    if len(results) > 1:
        alike = ("count", "chosen_by_validation", "skipped_files", "cross_validation_folds")
        intervals = [
            key for key in summary if key.endswith("_interval")
        ]  # seeds share their shapes, so it is no narrower
        summary = {key: summary[key] for key in alike if key in summary}
        summary |= {key: np.mean([result[key] for result in results if key in result], 0).tolist() for key in intervals}
    summary |= mean_and_deviation(results)
    if "best_on_test" in results[0]:
        summary["best_on_test"] = mean_and_deviation([result["best_on_test"] for result in results])
    return {**summary, "runs": [str(run.folder) for run in runs]}


def figure(scores: dict[str, Any], key: str) -> Figure:
    """As `87.5` or `87.5 ± 0.3`. Shares are in percent."""
    if scores.get(key) is None:
        return Figure("")
    scale, form = (1, ".0f") if key == "seconds" else (1, ".3g") if tasks.is_amount(key) else (100, ".1f")
    value, deviation = scores[key] * scale, scores.get(f"{key}_std")
    if deviation is None:
        return Figure(f"{value:{form}}", value)
    return Figure(f"{value:{form}} ± {deviation * scale:{form}}", value, deviation * scale)
