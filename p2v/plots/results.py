"""Pictures of results: learning curves (Figure 3), data efficiency (Figure 6) and confusions (Figure 8)."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from p2v import tasks
from p2v.errors import P2VError
from p2v.experiments.report import cell_runs, find_studies
from p2v.experiments.summary import grouped, summarize
from p2v.files import read_json
from p2v.plots.canvas import figure
from p2v.training.run import Run, runs_under


def _find_study(name: str) -> Path | None:
    found = find_studies(name)
    if len(found) > 1:
        raise P2VError(f"{name} has run in several ways. Pass one of: {', '.join(path.stem for path in found)}")
    return found[0] if found else None


def _groups(targets: list[str]) -> dict[str, list[Run]]:
    """The runs that share a curve, by its label."""
    groups: dict[str, list[Run]] = defaultdict(list)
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
    loose = grouped(run for target in targets for run in runs_under(Path(target)))
    return {label: runs for label, runs in groups.items() if runs} | {str(runs[0].folder): runs for runs in loose}


def curves(targets: list[str], metric: str | None) -> Any:
    """A panel for each task, since their losses and scores mean different things."""
    panels: dict[tuple[str, str], dict[str, list[Any]]] = defaultdict(dict)
    logged: set[str] = set()
    for label, runs in _groups(targets).items():
        settings, histories = runs[0].settings(), [run.metrics() for run in runs]
        task, keys = tasks.kind_of(settings), {key for history in histories for row in history for key in row}
        logged |= keys - {"step", "epoch"}
        headline = task.headline(key for row in histories[0] for key in row) if task.targets else ""
        shown = metric or headline or "loss"
        if shown in keys:
            panels[settings.task, shown][label] = histories
    if not panels:
        raise P2VError(f"None of these runs has logged {metric or 'anything'}. They have: {', '.join(sorted(logged))}")
    drawn = figure(7, 4.2 * len(panels))
    for number, ((task_name, shown), groups) in enumerate(panels.items(), 1):
        _draw_curves(drawn.add_subplot(len(panels), 1, number, title=task_name), groups, shown)
    return drawn


def _draw_curves(axes: Any, groups: dict[str, list[Any]], metric: str) -> None:
    title = tasks.metric_titles().get(metric)
    is_share = title and not tasks.is_amount(metric)
    for label, group in groups.items():
        by_epoch = defaultdict(list)
        for row in (row for history in group for row in history if row.get(metric) is not None):
            by_epoch[row["epoch"]].append(row[metric] * (100 if is_share else 1))
        epochs = sorted(by_epoch)
        mean = np.array([np.mean(by_epoch[epoch]) for epoch in epochs])
        deviation = np.array([np.std(values, ddof=len(values) > 1) for values in map(by_epoch.get, epochs) if values])
        label += f" ({len(group)} runs)" if len(group) > 1 else ""
        (line,) = axes.plot(epochs, mean, label=label, marker="." if len(epochs) < 30 else None)
        axes.fill_between(epochs, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="Epoch", ylabel=f"{title} (%)" if is_share else title or metric)
    axes.grid(alpha=0.3)
    axes.legend()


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
        title = tasks.metric_titles().get(metric, metric)
        axes.set(title=column["title"], xlabel="Pre-training data (%)", ylabel=f"{title} (%)")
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
