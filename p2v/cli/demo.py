"""The `p2v demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import FileOptions
from p2v.tables import Table

SHAPES_PER_CLASS = {"train": 200, "test": 50}


@o.with_groups
def demo(
    machine: o.Machine,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for shapes and runs.")] = Path("runs/demo"),
    assignments: o.Set = None,
) -> None:
    """Make up shapes, pre-train on them, and see what that is worth. No download.

    Example: p2v demo
    """
    from p2v import recipe
    from p2v.data import generated
    from p2v.experiments import study as studies
    from p2v.experiments.ablation import Ablation
    from p2v.experiments.report import outcome
    from p2v.experiments.summary import figure

    shapes, study = out / "shapes", studies.load(str(recipe.SHIPPED / "demo/study.toml"))
    changes = {**recipe.parse_assignments(assignments or []), "data.name": str(shapes)}
    ablation = Ablation(studies.changed(study, changes, recipe.COMMAND_LINE), out, FileOptions(up="y"), None, {})
    generated.write_folder(shapes, **SHAPES_PER_CLASS, points=1024)
    plan = ablation.plan
    with machine.started() as hardware:
        plan.run(hardware)
    probe = outcome([plan.runs[plan.stages[0]]])
    rows = [["Linear probe, all labels", figure(probe, "untrained_probe_accuracy"), figure(probe, "probe_accuracy")]]
    for column, pretrained, scratch in zip(study.columns, *ablation.cells):
        cells = (outcome([plan.runs[stage] for stage in cell]) for cell in (scratch, pretrained))
        rows.append([column.about.title, *(figure(scores, "accuracy") for scores in cells)])
    note = f"Percent of {probe['count']:,} made-up test shapes in {len(generated.CLASSES)} classes; ± is over seeds."
    display.show(Table("What pre-training without labels is worth", ["", "From scratch", "Pre-trained"], rows, [note]))
    classifier = plan.runs[ablation.cells[0][0][0]].folder
    commands = [f"p2v predict {classifier} {shapes / 'test/mug'}", "p2v finetune small-classification --data FOLDER"]
    display.say("\n  ".join(["\nNext, try:", *commands]))
