"""Pictures of results: learning curves (Figure 3), data efficiency (Figure 6) and confusions (Figure 8)."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from p2v.errors import P2VError
from p2v.experiments.report import cell_runs, find_studies
from p2v.experiments.summary import SCORES, summarize
from p2v.files import digest, read_json
from p2v.plots.canvas import figure
from p2v.training.run import Run, identity, runs_under


def _find_study(name: str) -> Path | None:
    found = find_studies(name)
    if len(found) > 1:
        raise P2VError(f"{name} has run in several ways. Pass one of: {', '.join(path.stem for path in found)}")
    return found[0] if found else None


def _groups(targets: list[str]) -> dict[str, list[Run]]:
    """Runs that differ only in seed or fold share a curve."""
    groups: dict[str, list[Run]] = defaultdict(list)
    labels: dict[str, str] = {}
    for target in targets:
        if study := _find_study(target):
            record = read_json(study)
            for row in record["rows"]:
                cells = {tuple(cell["runs"]): (cell, column) for cell, column in zip(row["cells"], record["columns"])}
                for cell, column in cells.values():
                    label = f"{row['label']}, {column['title']}" if len(cells) > 1 else row["label"]
                    groups[label] += cell_runs(study, cell)
        elif not runs_under(Path(target)):
            raise P2VError(f"{target} is neither a run folder nor a study that has run. See: p2v report")
        for run in runs_under(Path(target)):
            key = digest({**identity(run.record()), "seed": 0, "data.fold": 0})
            groups[labels.setdefault(key, str(run.folder))].append(run)
    return groups


def curves(targets: list[str], metric: str | None) -> Any:
    histories = {label: [run.metrics() for run in runs] for label, runs in _groups(targets).items() if runs}
    logged = [{key for row in history for key in row} for group in histories.values() for history in group]
    shared = set.intersection(*logged) - {"step", "epoch"} if logged else set()
    metric = metric or next((key for key in ("accuracy", "instance_miou") if key in shared), "loss")
    if metric not in shared:
        raise P2VError(
            f"Not all of these runs have logged {metric}. They share: {', '.join(sorted(shared)) or 'nothing yet'}"
        )
    drawn = figure(7, 4.2)
    axes, scale = drawn.subplots(), 100 if metric in SCORES else 1
    for label, group in histories.items():
        by_epoch = defaultdict(list)
        for row in (row for history in group for row in history if row.get(metric) is not None):
            by_epoch[row["epoch"]].append(row[metric] * scale)
        epochs = sorted(by_epoch)
        mean = np.array([np.mean(by_epoch[epoch]) for epoch in epochs])
        deviation = np.array([np.std(values, ddof=len(values) > 1) for values in map(by_epoch.get, epochs) if values])
        label += f" ({len(group)} runs)" if len(group) > 1 else ""
        (line,) = axes.plot(epochs, mean, label=label, marker="." if len(epochs) < 30 else None)
        axes.fill_between(epochs, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="Epoch", ylabel=f"{SCORES[metric]} (%)" if metric in SCORES else metric)
    axes.grid(alpha=0.3)
    axes.legend()
    return drawn


def efficiency(name: str) -> Any:
    study = _find_study(name)
    if study is None:
        raise P2VError(f"The study {name} has not run. Run it with: p2v ablate {name}")
    record = read_json(study)
    drawn = figure(4.5 * len(record["columns"]), 3.8)
    for number, column in enumerate(record["columns"]):
        axes, metric = drawn.add_subplot(1, len(record["columns"]), number + 1), column["metric"]
        lines = defaultdict(list)
        for row in record["rows"]:
            if row["fraction"] and (runs := cell_runs(study, row["cells"][number])):
                scores = summarize(runs)
                point = (row["fraction"], scores[metric], scores.get(f"{metric}_std", 0))
                lines[row["label"].partition(",")[0]].append(point)
        if not lines:
            raise P2VError(f"{name} has no finished results for {column['title']} yet.")
        for label, points in lines.items():
            axes.errorbar(*100 * np.array(sorted(points)).T, label=label, marker="o", capsize=3)
        axes.set(title=column["title"], xlabel="Pre-training data (%)", ylabel=f"{SCORES.get(metric, metric)} (%)")
        axes.grid(alpha=0.3)
        axes.legend()
    return drawn


def confusion(classes: list[str], true: np.ndarray, predicted: np.ndarray) -> Any:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (true, predicted), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = min(3 + 0.22 * len(classes), 30)
    drawn = figure(side + 1, side)
    axes = drawn.subplots()
    drawn.colorbar(axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7)
    for row, column in zip(*counts.nonzero()):
        color = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=7, color=color)
    axes.set_xticks(range(len(classes)), classes, rotation=90, fontsize=8)
    axes.set_yticks(range(len(classes)), classes, fontsize=8)
    axes.set(xlabel="Predicted", ylabel="True", title=f"{counts.trace():,} of {counts.sum():,} correct")
    return drawn
