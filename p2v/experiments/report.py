"""Results as tables. The paper's figures appear only beside results that are comparable with them."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from p2v import recipe, tasks
from p2v.errors import P2VError
from p2v.experiments.paper import paper_figures
from p2v.experiments.study import PAPER_STUDIES
from p2v.experiments.summary import figure, grouped, summarize
from p2v.files import read_json
from p2v.tables import Figure, Table, duration
from p2v.tasks.health import describe
from p2v.training.run import FIRST_REPEAT, RUNS, Run, defining, runs_under

BEST_ON_TEST = "Best on test is the paper's protocol: the test split chooses the epoch, which flatters."
NOT_COMPARABLE = "Not comparable with the paper: it used other data or settings."
MAX_MISTAKES = 25
MAX_DIFFERENCES = 4  # shown to a person; CSV has them all


def outcome(runs: list[Run]) -> dict[str, Any]:
    """What a training command reports."""
    lineage = runs[0].results()["lineage"]
    paper = paper_figures(lineage)
    on_benchmark = bool(runs[0].record()["data"].get("layout") or lineage[-1]["benchmark"])
    return {**summarize(runs), "on_benchmark": on_benchmark, "comparable": paper is not None, "paper": paper}


def scores_table(title: str, scores: dict[str, Any]) -> Table:
    best_on_test = scores.get("best_on_test") if scores.get("on_benchmark") else None
    columns = {"p2v": scores, "Best on test": best_on_test, "Paper": scores.get("paper")}
    shown = {name: column for name, column in columns.items() if column}
    titles = tasks.metric_titles()
    by_shape = ("instance_miou", "class_miou") if "pooled_miou_interval" in scores else ()
    keys = [key for key in scores if key in titles and key not in by_shape]
    rows = [[titles[key], *(figure(column, key) for column in shown.values())] for key in keys]
    header = ["", *shown]
    if not scores.get("comparable") and any(f"{key}_interval" in scores for key in keys):
        header.append("95% interval")
        for row, key in zip(rows, keys):
            row.append(" to ".join(figure({key: end}, key) for end in scores.get(f"{key}_interval", ())))
    details = {f"part {part}": score for part, score in scores.get("per_part", {}).items()}
    details = details or ({} if "correct" in scores else scores.get("per_class", {}))
    for name, score in details.items() if len(details) > 1 else ():
        rows.append([f"  {name}", figure({"score": score}, "score"), *[""] * (len(header) - 2)])
    notes = [_what_was_scored(scores, in_percent=not any(map(tasks.is_amount, keys)))] if "count" in scores else []
    if "token_rank" in scores:
        notes.append(f"Features: {describe({k: v for k, v in scores.items() if k != 'probe_accuracy'})}.")
    if "Best on test" in shown:
        notes += [BEST_ON_TEST] if scores.get("comparable") else [BEST_ON_TEST, NOT_COMPARABLE]
    if scores.get("skipped_steps"):
        notes.append(f"{scores['skipped_steps']:,} steps were skipped because they were not finite.")
    if scores.get("skipped_files"):
        notes.append(f"Incomplete: {scores['skipped_files']:,} of the data's files could not be read.")
    return Table(title, header, rows, notes)


def _what_was_scored(scores: dict[str, Any], in_percent: bool) -> str:
    shapes, runs = f"{scores['count']:,} shapes", len(scores.get("runs", ()))
    words = [f"Percent on {shapes}" if in_percent else f"On {shapes}"]
    words += [f"{scores['correct']:,} correct"] if "correct" in scores else []
    if "cross_validation_folds" in scores:
        words.append(f"by cross-validation in {scores['cross_validation_folds']} folds")
    elif "chosen_by_validation" in scores:
        words.append("at the epoch that validation chose" if scores["chosen_by_validation"] else "after the last epoch")
    words += [f"as mean ± deviation over {runs} runs"] if runs > 1 else []
    return f"{', '.join(words)}."


def mistakes_table(mistakes: list[dict[str, Any]]) -> Table:
    def cell(key: str, value: Any) -> str:
        return value if isinstance(value, str) else Figure(format(value, ".0%" if key == "probability" else ".4g"))

    rows = [[cell(*entry) for entry in mistake.items()] for mistake in mistakes[:MAX_MISTAKES]]
    notes = [f"--json lists all {len(mistakes):,}."] if len(mistakes) > len(rows) else []
    kind = "wrong answers, the likeliest mislabels first" if "label" in mistakes[0] else "the largest errors"
    return Table(f"To check: {kind}", list(mistakes[0]), rows, notes)


def cell_runs(record: Path, cell: dict[str, Any]) -> list[Run]:
    runs = (Run(record.parent.parent / name) for name in cell["runs"])
    return [run for run in runs if run.finished]


def study_table(path: Path) -> Table:
    record = read_json(path)
    metrics = [column["metric"] for column in record["columns"]]
    outcomes = [[outcome(runs) if (runs := cell_runs(path, c)) else {} for c in row["cells"]] for row in record["rows"]]
    finetuned = [scores for cells in outcomes for scores in cells if "best_on_test" in scores]
    on_benchmark = any(scores["on_benchmark"] for scores in finetuned)
    comparable = on_benchmark and all(scores["comparable"] for scores in finetuned)
    rows, notes = [], []
    if comparable and record["quoted"]:
        rows += [[row["label"], "quoted", *map(figure, row["paper"], metrics)] for row in record["quoted"]]
        notes.append("Quoted: results of other papers, as the paper lists them.")
    for row, cells in zip(record["rows"], outcomes):
        label = f"{row['label']} *" if row["assumed"] and on_benchmark else row["label"]
        rows.append([label, "p2v", *map(_with_state, map(figure, cells, metrics), row["cells"])])
        for source, key in (("best on test", "best_on_test"), ("paper", "paper")) if on_benchmark else ():
            line = [figure(scores.get(key) or {}, metric) for scores, metric in zip(cells, metrics)]
            rows += [[label, source, *line]] if any(line) else []
        failure = next((cell["failure"] for cell in row["cells"] if cell["failure"]), None)
        notes += [f"{row['label']} failed: {failure}"] if failure else []
    if any(len(cell["runs"]) < cell["planned"] for row in record["rows"] for cell in row["cells"]):
        notes.append("Some runs of this study are not finished.")
    if on_benchmark:
        assumed = any(row["assumed"] for row in record["rows"])
        notes += ["* The paper does not give this row's settings; they are assumed."] if assumed else []
        notes += [BEST_ON_TEST] if comparable else [BEST_ON_TEST, NOT_COMPARABLE]
    return Table(record["title"], ["Row", "Source", *(column["title"] for column in record["columns"])], rows, notes)


def _with_state(shown: Figure, cell: dict[str, Any]) -> Figure:
    done, planned = len(cell["runs"]), cell["planned"]
    if done == planned:
        return shown
    text = f"{shown} ({done} of {planned})" if done else "failed" if cell["failure"] else "to do"
    return Figure(text, shown.value, shown.deviation)


def runs_table(runs: list[Run], for_machines: bool) -> Table:
    """A row for each set of runs that differ only in seed or fold, with the settings that set it apart."""
    groups = grouped(runs)
    differences = _differences([group[0] for group in groups])
    keys = list(dict.fromkeys(key for own in differences for key in own))
    rows = []
    for group, own in zip(groups, differences):
        record, finished = group[0].record(), [run for run in group if run.finished]
        scores = summarize(finished) if finished else {}
        task = tasks.kind_of(group[0].settings())
        seconds = sum(run.results()["seconds"] for run in finished)
        result = task.metrics.get(task.headline(scores), "finished")
        if for_machines:
            settings = [str(defining(group[0].settings()).get(key, "")) for key in keys]
        else:
            words = [f"{key}={value:g}" if type(value) is float else f"{key}={value}" for key, value in own.items()]
            settings = [", ".join(words[:MAX_DIFFERENCES]) + ", ..." * (len(words) > MAX_DIFFERENCES)] * bool(keys)
        rows.append(
            [
                str(group[0].folder),
                Figure(
                    f"{len(finished)} of {len(group)}" if len(finished) < len(group) else str(len(group)), len(finished)
                ),
                record["data"]["name"],
                record["parent"]["name"] if record["parent"] else "scratch",
                *settings,
                result if finished else f"{group[0].progress():.0%} done",
                figure(scores, task.headline(scores)),
                Figure(duration(seconds), seconds) if finished else Figure(""),
            ]
        )
    settings_header = keys if for_machines else ["Settings"] * bool(keys)
    header = ["Run", "Runs", "Data", "From", *settings_header, "Result", "%", "Seconds" if for_machines else "Time"]
    return Table("Runs", header, rows, ["Seeds and folds share a row. The time is that of all its training steps."])


def _differences(runs: list[Run]) -> list[dict[str, Any]]:
    """For each run, its settings that not all runs of its task share. The rarest come first."""
    flats = [defining(run.settings().replace(FIRST_REPEAT)) for run in runs]

    def compared(flat: dict[str, Any], key: str) -> Any:
        """A warm-up that only follows the length of its run is no difference of its own."""
        return round(flat[key] / flat["train.epochs"], 6) if key.endswith("_epochs") else flat[key]

    counts: dict[tuple[str, str], Counter[Any]] = defaultdict(Counter)
    for flat in flats:
        for key in flat:
            counts[flat["task"], key][compared(flat, key)] += 1
    differences = []
    for flat in flats:
        shared_by = {key: counts[flat["task"], key][compared(flat, key)] for key in flat}
        keys = [
            key for key in flat if len(counts[flat["task"], key]) > 1 and len({f[key] for f in flats if key in f}) > 1
        ]
        differences.append({key: flat[key] for key in sorted(keys, key=shared_by.__getitem__)})
    return differences


def find_studies(name: str) -> list[Path]:
    """A study's record, by its name or its TOML file. Failing that, those of its variants, such as table5-small."""
    if Path(name).suffix == ".json" and Path(name).is_file() and Path(name).resolve().parent.name == "studies":
        return [Path(name)]
    if name.lower().endswith(".toml") or (not Path(name).exists() and "/" in name):
        name = recipe.name_of(Path(name.removesuffix(".toml") + ".toml").resolve())
    records = sorted(RUNS.glob("studies/*.json"))
    exact = [path for path in records if re.fullmatch(rf"{re.escape(name)}(-\d+)?", path.stem)]
    return exact or ([] if runs_under(Path(name)) else [path for path in records if path.stem.startswith(f"{name}-")])


def tables(targets: list[str], for_machines: bool) -> list[Table]:
    """Of studies, runs, and folders of either."""
    studies, runs = [], []
    for target in targets or [str(RUNS)]:
        if named := find_studies(target):
            studies += named
        elif found := runs_under(Path(target)):
            studies += [] if for_machines else sorted(Path(target).glob("studies/*.json"))
            runs += found
        elif target in PAPER_STUDIES or target.lower().endswith(".toml"):
            raise P2VError(f"{target} has not run yet. Run it with: p2v ablate {target}")
        elif Path(target).is_file():
            raise P2VError(f"{target} is a file. Pass a run's folder, or a study's name.")
        else:
            raise P2VError(f"There are no results in {target}. Train something first, as in: p2v demo")
    if for_machines and len(studies) + bool(runs) > 1:
        raise P2VError(f"CSV holds one table. Pass runs alone, or one of: {', '.join(path.stem for path in studies)}")
    return [*map(study_table, studies), *([runs_table(runs, for_machines)] if runs else [])]
