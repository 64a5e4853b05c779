"""The `p2v demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.tables import Table

SHAPES_PER_CLASS = {"train": 200, "test": 50}


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for shapes and runs.")] = Path("runs/demo"),
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Make up shapes, pre-train on them, and see what that is worth. No download.

    Example: p2v demo
    """
    from p2v import recipe
    from p2v.data import generated
    from p2v.experiments import study as studies
    from p2v.experiments.ablation import Plan
    from p2v.experiments.report import outcome
    from p2v.experiments.summary import percent

    shapes, study = out / "shapes", studies.load(str(recipe.SHIPPED / "demo/study.toml"))
    study = studies.changed(study, o.changes(assignments, data=str(shapes)))
    generated.write_folder(shapes, **SHAPES_PER_CLASS, points=1024)
    plan = Plan(study, out, None, released=False, up="y")
    with o.machine(device, precision) as hardware:
        pretraining = plan.run_stage(plan.stages[0], hardware)
        probe = outcome([pretraining])
        rows = [
            [
                "Linear probe, all labels",
                percent(probe, "untrained_probe_accuracy"),
                percent(probe, "probe_accuracy"),
            ]
        ]
        for column, pretrained, scratch in zip(study.columns, *plan.cells):
            cells = (outcome([plan.run_stage(stage, hardware) for stage in cell]) for cell in (scratch, pretrained))
            rows.append([column.about.title, *(percent(scores, "accuracy") for scores in cells)])
    note = f"Percent of {probe['count']:,} made-up test shapes in {len(generated.CLASSES)} classes; ± is over seeds."
    display.show(Table("What pre-training without labels is worth", ["", "From scratch", "Pre-trained"], rows, [note]))
    classifier = plan.runs[plan.cells[0][0][0]].folder
    display.say(
        f"\nNext, try:\n  p2v predict {classifier} {shapes / 'test/mug'}\n  p2v pretrain small-fast --data FOLDER"
    )
