"""The commands that train and score."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.cli.outlook import show_outlook
from p2v.errors import P2VError
from p2v.tables import Table

if TYPE_CHECKING:
    from p2v.experiments.plan import Plan
    from p2v.experiments.requests import Overrides

RECIPE_HELP = "A TOML file, or a shipped recipe such as {}."
OptionalRecipe = Annotated[
    str | None, Argument(metavar="RECIPE", help=RECIPE_HELP.format("small-classification"), show_default=False)
]
Start = Annotated[str | None, Option(metavar="MODEL", help="The pre-trained model to start from.")]
Scratch = Annotated[bool, Option("--scratch", help="Start from random weights.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: a new one under runs/.")]
TASKS = "modelnet40, scanobjectnn, shapenetpart or, for your own data, classification, regression or segmentation"


@o.with_groups
def pretrain(
    recipe_name: Annotated[str, Argument(metavar="RECIPE", help=RECIPE_HELP.format("small, small-fast or point2vec"))],
    training: o.Training,
    files: o.Files,
    machine: o.Machine,
    checkpoint: Start = None,
    out: Out = None,
    as_json: o.Json = False,
) -> None:
    """Pre-train a backbone without labels. Repeat the command to resume.

    Example: p2v pretrain small --data scans/
    """
    from p2v.experiments import requests

    plan = requests.pretraining(recipe_name, checkpoint, _overrides(training, files, out))
    _carry_out(plan, training, machine, as_json)


@o.with_groups
def finetune(
    training: o.Training,
    files: o.Files,
    machine: o.Machine,
    recipe_name: OptionalRecipe = None,
    task: Annotated[str | None, Option("--task", metavar="TASK", help=f"{TASKS}.")] = None,
    variant: Annotated[
        Literal["obj_bg", "obj_only", "pb_t50_rs"] | None,
        Option(metavar="NAME", help="Of ScanObjectNN: obj_bg, obj_only or pb_t50_rs (the default)."),
    ] = None,
    checkpoint: Start = None,
    scratch: Scratch = False,
    seeds: Annotated[int, Option(metavar="N", min=1, max=o.MAX_REPEATS, help="Repeat with N seeds.")] = 1,
    out: Out = None,
    as_json: o.Json = False,
) -> None:
    """Learn a class or a number per shape, or a part per point.

    Example: p2v finetune small-classification --data parts/
    """
    if not recipe_name and not task:
        raise P2VError(f"Name a recipe, such as small-classification, or pass --task: {TASKS}.")
    from p2v.experiments import requests

    plan = requests.finetuning(recipe_name, task, variant, checkpoint, scratch, seeds, _overrides(training, files, out))
    _carry_out(plan, training, machine, as_json)


@o.with_groups
def fewshot(
    training: o.Training,
    files: o.Files,
    machine: o.Machine,
    way: Annotated[int, Option(metavar="N", min=2, help="Classes per fold.")],
    shot: Annotated[int, Option(metavar="N", min=1, help="Training shapes per class.")],
    recipe_name: OptionalRecipe = None,
    folds: Annotated[int, Option(metavar="N", min=1, max=o.MAX_REPEATS, help="How many folds to run.")] = 10,
    checkpoint: Start = None,
    scratch: Scratch = False,
    out: Out = None,
    as_json: o.Json = False,
) -> None:
    """Few-shot classification over all folds.

    Example: p2v fewshot --way 10 --shot 10 --checkpoint point2vec-shapenet
    """
    from p2v.experiments import requests

    plan = requests.fewshot(recipe_name, way, shot, folds, checkpoint, scratch, _overrides(training, files, out))
    _carry_out(plan, training, machine, as_json, {"way": way, "shot": shot})


def _overrides(training: o.Training, files: o.Files, out: Path | None) -> "Overrides":
    from p2v.experiments.requests import Overrides

    return Overrides(training.changes, training.epochs, files.options, out)


def _carry_out(
    plan: "Plan", training: o.Training, machine: o.Machine, as_json: bool, fewshot: dict[str, Any] | None = None
) -> None:
    from p2v.experiments.report import outcome, scores_table

    with machine.started() as hardware:
        if training.dry_run:
            return show_outlook(plan, hardware, "Stages", "json" if as_json else "terminal", with_settings=True)
        plan.run(hardware)
    runs = [plan.runs[stage] for stage in plan.stages]
    scores = outcome(runs)
    table = scores_table(f"Saved in {runs[0].folder}" + f" and {len(runs) - 1} more" * (len(runs) > 1), scores)
    if fewshot:
        drawn = len(runs) - len(plan.published_folds)
        scores |= {
            **fewshot,
            "folds": "drawn" if drawn == len(runs) else "published and drawn" if drawn else "published",
        }
        table.notes.append(f"Folds: {drawn} drawn from the seed." if drawn else "Folds: the published ones.")
    if as_json:
        return display.write_json(scores)
    _show_scores(table, scores)


def _show_scores(table: Table, scores: dict[str, Any]) -> None:
    from p2v.experiments.report import mistakes_table

    display.show(table)
    if scores.get("mistakes") and not scores.get("on_benchmark"):
        display.write("\n")
        display.show(mistakes_table(scores["mistakes"]))


@o.with_groups
def evaluate(
    model_name: o.ModelName,
    data: o.Data,
    files: o.Files,
    machine: o.Machine,
    targets: o.Targets = None,
    target_column: o.TargetColumn = None,
    votes: Annotated[int, Option(metavar="N", min=1, max=1000, help="Also average N samplings of each shape.")] = 1,
    as_json: o.Json = False,
) -> None:
    """Score a model on a test split. A pre-trained backbone gets a linear probe.

    Example: p2v eval point2vec-modelnet40 --data modelnet40 --votes 10
    """
    from p2v.experiments import evaluation
    from p2v.experiments.report import scores_table

    with machine.started(default_precision="fp32") as hardware:
        model = o.Machine(str(hardware.device), hardware.precision).load(model_name)
        store = evaluation.open_for(model, data, files.options, str(targets or ""), target_column or "")
        scores = evaluation.evaluate(model.settled(store.schema.orientation), store, votes)
    if as_json:
        return display.write_json(scores)
    shown = {key: value for key, value in scores.items() if key in model.task.metrics or key != "accuracy"}
    _show_scores(
        scores_table(f"{model_name} on {store.name}", shown), shown | {"on_benchmark": store.provenance.layout}
    )
