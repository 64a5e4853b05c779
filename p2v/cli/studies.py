"""The commands that list, run and print whole tables."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.cli.outlook import show_outlook
from p2v.errors import P2VError
from p2v.tables import Table


@o.with_groups
def ablate(
    study_name: Annotated[str, Argument(metavar="STUDY", help="table1 to table9, figure3, figure6, or a TOML file.")],
    training: o.Training,
    files: o.Files,
    machine: o.Machine,
    seeds: Annotated[int | None, Option(metavar="N", min=1, max=o.MAX_REPEATS, help="Seeds per cell.")] = None,
    small: Annotated[bool, Option("--small", help="Use the small model and its short runs.")] = False,
    released: Annotated[
        bool, Option("--released", help="Use the authors' pre-trained weights where they exist.")
    ] = False,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for all runs.")] = Path("runs"),
    form: o.Form = "terminal",
) -> None:
    """Run every row of a table. Finished stages are reused.

    Example: p2v ablate table5 --small --data parts/
    """
    from p2v import recipe
    from p2v.experiments import study as studies
    from p2v.experiments.ablation import Ablation, released_for
    from p2v.experiments.report import study_table

    changes, study = training.changes, studies.load(study_name)
    if released and (small or any(key.startswith("pretrain.") for key in changes)):
        raise P2VError(
            "--released takes the authors' pre-training as it is, so neither --small nor pretrain.* applies."
        )
    weights = released_for(study) if released else {}
    study = studies.shrunk(study) if small else study
    study = studies.on_data(study, changes.pop("data.name")) if training.data else study
    study = studies.changed(study, changes, recipe.COMMAND_LINE, training.epochs)
    ablation = Ablation(study, out, files.options, seeds, weights)
    with machine.started() as hardware:
        if training.dry_run:
            return show_outlook(ablation.plan, hardware, study.about.title or study.name, form)
        ablation.run(hardware)
    display.show(study_table(ablation.path), form)
    if ablation.plan.failures:
        raise Exit(1)


def report(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="RUN...", help="Runs, folders of runs, or studies. Default: runs/."),
    ] = None,
    form: o.Form = "terminal",
) -> None:
    """Print the results so far.

    Example: p2v report table2 --format latex
    """
    from p2v.experiments.report import tables

    for number, table in enumerate(tables(targets or [], for_machines=form == "csv")):
        if number:
            display.write("\n")
        display.show(table, form)


def recipes() -> None:
    """List the shipped recipes and studies.

    Example: p2v recipes
    """
    from p2v import recipe

    plain, studies = [], []
    for name in (name for name in recipe.shipped_names() if "/" not in name):
        path = recipe.SHIPPED / f"{name}.toml"
        if "columns" in (table := recipe.read_toml(path)):
            studies.append([name, table["title"]])
        elif "row" not in table:
            about = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ").partition(". ")[0]
            plain.append([name, recipe.shipped(name).settings().task, about.rstrip(".")])
    display.show(Table("Recipes, for pretrain, finetune and fewshot", ["Name", "Task", "About"], plain))
    display.write("\n")
    note = f"The files are in {recipe.SHIPPED}. Each row of a study is a recipe too, such as table5/decoder."
    display.show(Table("Studies, for ablate", ["Name", "About"], studies, [note]))
