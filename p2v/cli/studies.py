"""The commands that run and print whole tables."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.tables import Table

Form = Annotated[
    Literal["terminal", "markdown", "latex", "csv"],
    Option("--format", metavar="FORMAT", help="terminal, markdown, latex or csv."),
]


def ablate(
    study_name: Annotated[str, Argument(metavar="STUDY", help="table1 to table9, figure3, figure6, or a TOML file.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the stages and stop.")] = False,
    seeds: Annotated[int | None, Option(metavar="N", min=1, help="Seeds per cell.")] = None,
    small: Annotated[bool, Option("--small", help="Use the small model and its short runs.")] = False,
    released: Annotated[
        bool, Option("--released", help="Use the authors' pre-trained weights where they exist.")
    ] = False,
    data: o.Data = None,
    up: o.Up = None,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for all runs.")] = Path("runs"),
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    form: Form = "terminal",
) -> None:
    """Run every row of a table. Finished stages are reused.

    Example: p2v ablate table5 --small --data parts/
    """
    from p2v import recipe
    from p2v.experiments import study as studies
    from p2v.experiments.ablation import Plan
    from p2v.experiments.report import study_table

    study = studies.load(study_name)
    study = studies.shrunk(study) if small else study
    study = studies.on_data(study, data) if data else study
    with recipe.blaming("command line"):
        study = studies.changed(study, o.changes(assignments, batch_size=batch_size, seed=seed), epochs)
    plan = Plan(study, out, seeds, released, up)
    if dry_run:
        rows = [
            [str(number), stage.title, stage.settings.data.name, state]
            for number, (stage, state) in enumerate(zip(plan.stages, plan.states()), 1)
        ]
        display.show(Table(study.about.title or study.name, ["", "Stage", "Data", "State"], rows), form)
        if command := plan.download_command():
            display.say(f"Get the data with:\n  {command}")
        return
    if data:
        o.open_store(data, "", up)
    with o.machine(device, precision) as hardware:
        record = plan.run(hardware)
    display.show(study_table(record), form)
    if plan.failures:
        raise Exit(1)


def report(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="RUN...", help="Runs, folders of runs, or studies. Default: runs/."),
    ] = None,
    form: Form = "terminal",
) -> None:
    """Print the results so far.

    Example: p2v report table2 --format latex
    """
    from p2v.experiments.report import tables

    for number, table in enumerate(tables(targets or [])):
        if number:
            display.write("\n")
        display.show(table, form)
