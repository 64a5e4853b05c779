"""Results as tables. The paper's figures appear only beside results that are comparable with them."""

from pathlib import Path
from typing import Any

from p2v.errors import P2VError
from p2v.experiments.study import PAPER_STUDIES, paper_figures
from p2v.experiments.summary import SCORES, percent, summarize
from p2v.files import read_json
from p2v.tables import Table
from p2v.tasks.health import describe
from p2v.training.run import RUNS, Run, runs_under

BEST_ON_TEST = "Best on test is the paper's protocol: the test split chooses the epoch, which flatters."
NOT_COMPARABLE = "Not comparable with the paper: it used other data or settings."


def outcome(runs: list[Run]) -> dict[str, Any]:
    """What a training command reports."""
    paper = paper_figures(runs[0].results()["lineage"])
    return {**summarize(runs), "comparable": paper is not None, "paper": paper}


def scores_table(title: str, scores: dict[str, Any]) -> Table:
    columns = {"p2v": scores, "Best on test": scores.get("best_on_test"), "Paper": scores.get("paper")}
    shown = {name: column for name, column in columns.items() if column}
    rows = [
        [name, *(percent(column, key) for column in shown.values())] for key, name in SCORES.items() if key in scores
    ]
    if "instance_miou" in scores and len(scores.get("per_class", ())) > 1:
        blank = [""] * (len(shown) - 1)
        rows += [[f"  {name}", percent(scores["per_class"], name), *blank] for name in scores["per_class"]]
    notes = []
    if "correct" in scores and "runs" not in scores:
        notes.append(f"In percent; {scores['correct']:,} of {scores['count']:,} correct.")
    elif "count" in scores:
        runs = len(scores.get("runs", ()))
        spread = f", as mean ± deviation over {runs} runs" if runs > 1 else ""
        when = {True: ", at the epoch that validation chose", False: ", after the last epoch"}
        epoch = when[scores["chosen_by_validation"]] if "chosen_by_validation" in scores else ""
        notes.append(f"Percent on {scores['count']:,} shapes{epoch}{spread}.")
    if "token_rank" in scores:
        notes.append(f"Features: {describe({k: v for k, v in scores.items() if k != 'probe_accuracy'})}.")
    if "Best on test" in shown:
        notes += [BEST_ON_TEST] if scores.get("comparable") else [BEST_ON_TEST, NOT_COMPARABLE]
    if scores.get("skipped_steps"):
        notes.append(f"{scores['skipped_steps']:,} steps were skipped because they were not finite.")
    if scores.get("skipped_files"):
        notes.append(f"Incomplete: {scores['skipped_files']:,} of the data's files could not be read.")
    return Table(title, ["", *shown], rows, notes)


def cell_runs(record: Path, cell: dict[str, Any]) -> list[Run]:
    runs = (Run(record.parent.parent / name) for name in cell["runs"])
    return [run for run in runs if run.finished]


def study_table(path: Path) -> Table:
    record = read_json(path)
    metrics = [column["metric"] for column in record["columns"]]
    rows, notes, comparable = [], [], True
    for row in record["rows"]:
        label = f"{row['label']} *" if row["assumed"] else row["label"]
        cells = [outcome(runs) if (runs := cell_runs(path, cell)) else {} for cell in row["cells"]]
        comparable &= all(cell["comparable"] for cell in cells if cell and "best_on_test" in cell)
        ours = [percent(scores, metric) + _state(cell) for scores, metric, cell in zip(cells, metrics, row["cells"])]
        best = [percent(scores.get("best_on_test", {}), metric) for scores, metric in zip(cells, metrics)]
        paper = [percent(scores.get("paper") or {}, metric) for scores, metric in zip(cells, metrics)]
        lines = [("p2v", [cell.strip() for cell in ours]), ("best on test", best), ("paper", paper)]
        rows += [[label, source, *line] for source, line in lines if any(line) or source == "p2v"]
        failure = next((cell["failure"] for cell in row["cells"] if cell["failure"]), None)
        notes += [f"{row['label']} failed: {failure}"] if failure else []
    if comparable:
        quoted = [[row["label"], "quoted", *map(percent, row["paper"], metrics)] for row in record["quoted"]]
        rows = quoted + rows
        notes += ["Quoted: results of other papers, as the paper lists them."] if quoted else []
    if any(row["assumed"] for row in record["rows"]):
        notes.append("* The paper does not give this row's settings; they are assumed.")
    if any(row[1] == "best on test" for row in rows):
        notes.append(BEST_ON_TEST)
    if not comparable:
        notes.append(NOT_COMPARABLE)
    return Table(record["title"], ["Row", "Source", *(column["title"] for column in record["columns"])], rows, notes)


def _state(cell: dict[str, Any]) -> str:
    done = len(cell["runs"])
    if done == cell["planned"]:
        return ""
    return f" ({done} of {cell['planned']})" if done else " failed" if cell["failure"] else " to do"


def runs_table(runs: list[Run]) -> Table:
    rows = []
    for run in runs:
        record = run.record()
        if run.finished:
            results = run.results()
            key = next((key for key in ("accuracy", "instance_miou", "probe_accuracy") if key in results), "")
            state = [SCORES.get(key, "finished"), percent(results, key)]
        else:
            epoch = max((row["epoch"] for row in run.metrics()), default=0)
            state = [f"at epoch {epoch:.0f} of {record['settings']['train.epochs']}", ""]
        rows.append([str(run.folder), record["data"]["name"], *state])
    return Table("Runs", ["Run", "Data", "Result", "%"], rows)


def find_studies(name: str) -> list[Path]:
    """The record of a study or, failing that, those of its variants, such as table5-small."""
    for path in (Path(name), RUNS / "studies" / f"{name}.json"):
        if path.suffix == ".json" and path.is_file() and path.resolve().parent.name == "studies":
            return [path]
    variants = (path for path in RUNS.glob("studies/*.json") if path.name.startswith(f"{name}-"))
    return [] if runs_under(Path(name)) else sorted(variants)


def tables(targets: list[str]) -> list[Table]:
    """Of studies, runs, and folders of either."""
    studies, runs = [], []
    for target in targets or [str(RUNS)]:
        if named := find_studies(target):
            studies += named
        elif found := runs_under(Path(target)):
            studies += sorted(Path(target).glob("studies/*.json"))
            runs += found
        elif Path(target).is_file():
            raise P2VError(f"{target} is a file. Pass a run's folder, or a study's name.")
        elif target in PAPER_STUDIES:
            raise P2VError(f"{target} has not run yet. Run it with: p2v ablate {target}")
        else:
            raise P2VError(f"There are no results in {target}. Train something first, as in: p2v demo")
    return [*map(study_table, studies), *([runs_table(runs)] if runs else [])]
