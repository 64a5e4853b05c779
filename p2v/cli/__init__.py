"""The `p2v` command. Only this package prints, and it imports torch as late as it can."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from p2v import __version__
from p2v.cli import bench, data, demo, plot, studies, train, use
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


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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


for panel, commands in {
    "Train": (demo.demo, train.pretrain, train.finetune, train.fewshot, studies.ablate),
    "Measure": (studies.report, train.evaluate, bench.bench),
    "Use a model": (use.predict, use.embed, use.search, use.export),
}.items():
    for command in commands:
        app.command({"evaluate": "eval"}.get(command.__name__), rich_help_panel=panel)(command)
app.add_typer(data.app, name="data", rich_help_panel="Data and pictures")
app.add_typer(plot.app, name="plot", rich_help_panel="Data and pictures")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="p2v")
