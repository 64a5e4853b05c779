"""The `p2v bench` command."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.tables import Table, duration

JobName = Literal["pretrain", "modelnet40", "scanobjectnn", "shapenetpart", "predict", "fps", "all"]


@o.with_groups
def bench(
    machine: o.Machine,
    job: Annotated[
        JobName,
        Argument(metavar="[JOB]", help="pretrain, modelnet40, scanobjectnn, shapenetpart, predict, fps or all."),
    ] = "pretrain",
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Timed steps. Default: 5, or 30 on CUDA.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=2, help="Default: the recipe's, and at most 32 without CUDA.")
    ] = None,
    recipe_name: Annotated[str | None, Option("--recipe", metavar="RECIPE", help="Time another recipe.")] = None,
    assignments: o.Set = None,
    form: o.Form = "terminal",
    as_json: o.Json = False,
) -> None:
    """Time real steps on this machine.

    Example: p2v bench pretrain --batch-size 64
    """
    from p2v.experiments.timing import RECIPES, Job
    from p2v.recipe import parse_assignments

    results = []
    with machine.started() as hardware:
        for name in RECIPES if job == "all" else [job]:
            timed = Job.named(name, hardware, recipe_name, parse_assignments(assignments or []), batch_size)
            measure = timed.measure_apart if job == "all" else timed.measure
            results.append(measure(steps or (30 if hardware.cuda else 5)))
    if as_json:
        return display.write_json(results if job == "all" else results[0])
    header = ["Job", "Batch", "Clouds/s", "Step ms", "Peak MB", "Whole recipe"]
    display.show(Table(f"Speed on {hardware}", header, [_row(result) for result in results]), form)


def _row(result: dict[str, Any]) -> list[str]:
    return [
        result["job"],
        str(result["batch_size"]),
        f"{result['clouds_per_second']:,.1f}",
        f"{result['step_seconds'] * 1000:,.1f}",
        f"{result['peak_memory_bytes'] / 1e6:,.0f}",
        duration(result["recipe_seconds"]) if result["recipe_seconds"] else "",
    ]
