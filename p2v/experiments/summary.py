"""The results of several seeds or folds as one set of figures."""

import statistics
from collections.abc import Sequence
from typing import Any

from p2v.training.run import Run

SCORES = {
    "accuracy": "Accuracy",
    "voting_accuracy": "Accuracy with voting",
    "class_accuracy": "Mean class accuracy",
    "instance_miou": "Instance mIoU",
    "class_miou": "Class mIoU",
    "probe_accuracy": "Linear probe",
    "untrained_probe_accuracy": "Linear probe, random weights",
}


def mean_and_deviation(results: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Each score's mean, and its sample deviation as `NAME_std` if there are several."""
    summary = {}
    for key in (*SCORES, "seconds"):
        if values := [result[key] for result in results if key in result]:
            summary[key] = statistics.fmean(values)
            if len(values) > 1:
                summary[f"{key}_std"] = statistics.stdev(values)
    return summary


def summarize(runs: Sequence[Run]) -> dict[str, Any]:
    results = [run.results() for run in runs]
    summary = {key: value for key, value in results[0].items() if key != "lineage"}
    if len(results) > 1:
        summary = {key: summary[key] for key in ("count", "chosen_by_validation", "skipped_files") if key in summary}
    summary |= mean_and_deviation(results)
    if "best_on_test" in results[0]:
        summary["best_on_test"] = mean_and_deviation([result["best_on_test"] for result in results])
    return {**summary, "runs": [str(run.folder) for run in runs]}


def percent(scores: dict[str, Any], key: str) -> str:
    """`87.5`, or `87.5 ± 0.3`. Seconds stay seconds."""
    if scores.get(key) is None:
        return ""
    scale, digits = (1, 0) if key == "seconds" else (100, 1)
    deviation = scores.get(f"{key}_std")
    return f"{scores[key] * scale:.{digits}f}" + ("" if deviation is None else f" ± {deviation * scale:.{digits}f}")
