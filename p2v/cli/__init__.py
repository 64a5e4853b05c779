"""The `p2v` command. Only this package prints, and it imports torch as late as it can."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from p2v import __version__
from p2v.cli import bench, data, demo, export, label, library, plot, predict, studies, train
from p2v.errors import Stopped, explain


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Errors that a user can act on end in a message, and bugs in a traceback."""
        from p2v.cli import display

        try:
            with display.attached():
                return super().invoke(context)
        except Stopped as stop:
            message, signal = stop.args
            display.say(message)
            raise typer.Exit(128 + (signal or 15)) from None
        except BrokenPipeError:
            raise  # a closed pipe, which Typer ends quietly
        except Exception as error:
            if (explanation := explain(error)) is None:
                raise
            display.fail(explanation)
            raise typer.Exit(1) from None


# Typer's boxed help shows every flag as if it took a value.
app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"p2v {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Self-supervised learning on 3D point clouds with Point2Vec.

    Example: p2v demo
    """


for training in (demo.demo, train.pretrain, train.finetune, train.fewshot, studies.ablate, studies.report):
    app.command()(training)
app.command("eval")(train.evaluate)
for using in (label.label, predict.predict, library.embed, library.search, export.export, bench.bench):
    app.command()(using)
app.command()(studies.recipes)
app.add_typer(data.app, name="data")
app.add_typer(plot.app, name="plot")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="p2v")
