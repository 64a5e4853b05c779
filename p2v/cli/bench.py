"""The `p2v bench` command."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from p2v.cli import display
from p2v.cli import options as o
from p2v.cli.studies import Form
from p2v.errors import P2VError
from p2v.tables import Table

JobName = Literal["pretrain", "modelnet40", "scanobjectnn", "shapenetpart", "predict", "fps", "all"]


def bench(
    job: Annotated[
        JobName,
        Argument(metavar="[JOB]", help="pretrain, modelnet40, scanobjectnn, shapenetpart, predict, fps or all."),
    ] = "pretrain",
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Timed steps. Default: 5, or 30 on CUDA.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=2, help="Default: the recipe's, and at most 32 without CUDA.")
    ] = None,
    baseline: Annotated[bool, Option("--baseline", help="Also time plain PyTorch, step for step.")] = False,
    recipe_name: Annotated[str | None, Option("--recipe", metavar="RECIPE", help="Time another recipe.")] = None,
    assignments: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    form: Form = "terminal",
    as_json: o.Json = False,
) -> None:
    """Time real steps on this machine.

    Example: p2v bench pretrain --batch-size 64
    """
    from p2v import recipe
    from p2v.benchmarks.compare import alone, side_by_side
    from p2v.benchmarks.jobs import RECIPES, Job

    results = []
    with o.machine(device, precision) as hardware:
        for name in RECIPES if job == "all" else [job]:
            settings = recipe.load(recipe_name or recipe.SHIPPED / f"{RECIPES[name]}.toml")
            settings = recipe.override(settings, o.changes(assignments))
            if name == "predict" and settings.task != "classification":
                raise P2VError("The predict job needs a classification recipe.")
            size = batch_size or min(settings.train.batch_size, 512 if hardware.cuda else 32)
            measure = side_by_side if baseline else alone if job == "all" else Job.measure
            results.append(measure(Job(name, settings, size, hardware), steps or (30 if hardware.cuda else 5)))
    if as_json:
        return display.write_json(results if job == "all" else results[0])
    header = ["Job", "Batch", "Clouds/s", "Step ms", "Peak MB"]
    header += ["Plain clouds/s", "Plain MB", "Speed-up"] if baseline else ["Whole recipe"]
    display.show(Table(f"Speed on {hardware}", header, [_row(result) for result in results]), form)


def _row(result: dict[str, Any]) -> list[str]:
    def rate_and_memory(side: dict[str, Any]) -> list[str]:
        return [f"{side['clouds_per_second']:,.1f}", f"{side['peak_memory_bytes'] / 1e6:,.0f}"]

    rate, memory = rate_and_memory(result)
    row = [result["job"], str(result["batch_size"]), rate, f"{result['step_seconds'] * 1000:,.1f}", memory]
    if "baseline" in result:
        return [*row, *rate_and_memory(result["baseline"]), f"{result['speedup']:.2f}x"]
    return [*row, display.duration(result["recipe_seconds"]) if result["recipe_seconds"] else ""]
