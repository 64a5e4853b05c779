"""The commands that train and score."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.errors import P2VError

if TYPE_CHECKING:
    from p2v.experiments.stages import Stage
    from p2v.settings import Settings

RECIPE_HELP = "A TOML file, or a shipped recipe such as {}."
OptionalRecipe = Annotated[
    str | None, Argument(metavar="RECIPE", help=RECIPE_HELP.format("small-classification"), show_default=False)
]
Start = Annotated[str | None, Option(metavar="MODEL", help="The pre-trained model to start from.")]
Scratch = Annotated[bool, Option("--scratch", help="Start from random weights.")]
TaskName = Literal["modelnet40", "scanobjectnn", "shapenetpart", "classification", "segmentation"]
TASKS = "modelnet40, scanobjectnn, shapenetpart or, for your own data, classification or segmentation"


def pretrain(
    recipe_name: Annotated[str, Argument(metavar="RECIPE", help=RECIPE_HELP.format("small, small-fast or point2vec"))],
    data: o.Data = None,
    up: o.Up = None,
    out: o.Out = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
) -> None:
    """Pre-train a backbone without labels. Repeat the command to resume.

    Example: p2v pretrain small --data scans/
    """
    from p2v import recipe

    given = o.changes(assignments, data=data, batch_size=batch_size, seed=seed)
    base = recipe.load(recipe_name)
    settings = recipe.override(base, given, epochs)
    store = o.open_store(settings.data.name, base.data.name, up)
    from p2v.experiments.stages import Stage, starting_from

    stage = Stage(recipe.name_of(recipe.find(recipe_name)), starting_from(settings, None, given), store, None)
    _run([(stage, out)], device, precision, as_json)


def finetune(
    recipe_name: OptionalRecipe = None,
    task: Annotated[TaskName | None, Option(metavar="TASK", help=f"{TASKS}.")] = None,
    variant: Annotated[
        Literal["obj_bg", "obj_only", "pb_t50_rs"] | None,
        Option(metavar="NAME", help="Of ScanObjectNN: obj_bg, obj_only or pb_t50_rs (the default)."),
    ] = None,
    data: o.Data = None,
    up: o.Up = None,
    checkpoint: Start = None,
    scratch: Scratch = False,
    seeds: Annotated[int, Option(metavar="N", min=1, help="Repeat with N seeds, for mean and deviation.")] = 1,
    out: o.Out = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
) -> None:
    """Train a classifier or a part segmenter.

    Example: p2v finetune small-classification --data parts/ --scratch
    """
    from p2v import recipe

    if not recipe_name and not task:
        raise P2VError(f"Name a recipe, such as small-classification, or pass --task: {TASKS}.")
    path = recipe.find(recipe_name or str(recipe.SHIPPED / f"{task}.toml"))
    base = recipe.load(path)
    if task:
        asked = recipe.load(recipe.SHIPPED / f"{task}.toml")
        if asked.task != base.task:
            raise P2VError(f"{recipe_name} is a recipe for {base.task}, and --task {task} is {asked.task}.")
        base = base.replace({"data.name": asked.data.name or base.data.name})
    if variant and not base.data.name.startswith("scanobjectnn"):
        raise P2VError("--variant goes with --task scanobjectnn.")
    base = base.replace({"data.name": f"scanobjectnn-{variant}"} if variant else {})
    given = o.changes(assignments, data=data, batch_size=batch_size, seed=seed)
    settings = recipe.override(base, given, epochs)
    repeats = {f"seed{number}": {"seed": number} for number in range(settings.seed, settings.seed + seeds)}
    stages = _finetunings(path, settings, base, given, up, checkpoint, scratch, repeats, out)
    _run(stages, device, precision, as_json)


def fewshot(
    way: Annotated[int, Option(metavar="N", min=2, help="Classes per fold.")],
    shot: Annotated[int, Option(metavar="N", min=1, help="Training shapes per class.")],
    recipe_name: OptionalRecipe = None,
    folds: Annotated[int, Option(metavar="N", min=1, help="How many folds to run.")] = 10,
    data: o.Data = None,
    up: o.Up = None,
    checkpoint: Start = None,
    scratch: Scratch = False,
    out: o.Out = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
) -> None:
    """Few-shot classification over all folds.

    Example: p2v fewshot --way 10 --shot 10 --checkpoint point2vec-shapenet
    """
    from p2v import recipe

    path = recipe.find(recipe_name or str(recipe.SHIPPED / "fewshot.toml"))
    base = recipe.load(path)
    if base.task != "classification":
        raise P2VError(f"Few-shot needs a classification recipe, such as small-classification, not {recipe_name}.")
    given = {**o.changes(assignments, data=data, batch_size=batch_size, seed=seed), "data.way": way}
    settings = recipe.override(base, {**given, "data.labels_per_class": shot}, epochs)
    repeats = {f"fold{number}": {"data.fold": number} for number in range(folds)}
    stages = _finetunings(path, settings, base, given, up, checkpoint, scratch, repeats, out)
    published = sum(stage.data.published_fold for stage, _ in stages)
    if published == folds:
        kind, remark = "published", "Folds: the published ones."
    else:
        kind = "published and drawn" if published else "drawn"
        remark = f"Folds: {folds - published} drawn from the seed by the paper's protocol."
    _run(stages, device, precision, as_json, {"folds": kind, "way": way, "shot": shot}, [remark])


def _finetunings(
    path: Path,
    settings: "Settings",
    base: "Settings",
    given: dict[str, Any],
    up: str | None,
    checkpoint: str | None,
    scratch: bool,
    repeats: dict[str, dict[str, int]],
    out: Path | None,
) -> list[tuple["Stage", Path | None]]:
    """A stage and its folder for each seed or fold."""
    from p2v import recipe

    if not settings.supervised:
        raise P2VError(
            f"{path.name} is a pre-training recipe. Use p2v pretrain, or a recipe such as small-classification."
        )
    if checkpoint and scratch:
        raise P2VError("Pass either --checkpoint or --scratch, not both.")
    store = o.open_store(settings.data.name, base.data.name, up)
    from p2v.experiments.stages import Parent, Stage, default_parent, starting_from
    from p2v.experiments.study import finetuning_name

    parent: Parent | None = Parent.named(checkpoint) if checkpoint else None if scratch else default_parent()
    if parent and store.schema.up is None and parent.checkpoint.schema.up == "y":
        display.say("Up axis: unknown, so the files are taken to be y-up like the checkpoint's. If not, pass --up.")
    settings = starting_from(settings, parent.checkpoint.settings if parent else None, given)
    name = finetuning_name(recipe.name_of(path), settings) + ("-scratch" if scratch else "")
    return [
        (
            Stage(f"{name}-{repeat}" if settings.data.way else name, settings.replace(change), store, parent),
            out / repeat if out and len(repeats) > 1 else out,
        )
        for repeat, change in repeats.items()
    ]


def _run(
    stages: list[tuple["Stage", Path | None]],
    device: str | None,
    precision: str | None,
    as_json: bool,
    facts: dict[str, Any] | None = None,
    remarks: Sequence[str] = (),
) -> None:
    from p2v.experiments.report import outcome, scores_table

    with o.machine(device, precision) as hardware:
        runs = [stage.run(hardware, out) for stage, out in stages]
    scores = {**outcome(runs), **(facts or {})}
    if as_json:
        for remark in remarks:
            display.say(remark)
        return display.write_json(scores)
    others = f" and {len(runs) - 1} more" if len(runs) > 1 else ""
    table = scores_table(f"Saved in {runs[0].folder}{others}", scores)
    table.notes += remarks
    display.show(table)


def evaluate(
    model: o.ModelName,
    data: Annotated[str, Option(metavar="DATA", help="A data set's name, or a folder, archive or HDF5 file.")],
    up: o.Up = None,
    votes: Annotated[int, Option(metavar="N", min=1, max=1000, help="Also average N samplings of each shape.")] = 1,
    device: o.Device = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
) -> None:
    """Score a model on a test split. A pre-trained backbone gets a linear probe.

    Example: p2v eval point2vec-modelnet40 --data modelnet40 --votes 10
    """
    from p2v.experiments import evaluation
    from p2v.experiments.report import scores_table
    from p2v.inference.locating import read_model

    checkpoint = read_model(model)
    store = o.open_test_store(data, checkpoint.schema.up, up)
    with o.machine(device, precision or "fp32") as hardware:
        scores = evaluation.evaluate(checkpoint, store, hardware, votes)
    if as_json:
        return display.write_json(scores)
    shown = {key: value for key, value in scores.items() if key != "accuracy" or "probe_accuracy" not in scores}
    display.show(scores_table(f"{model} on {store.name}", shown))
