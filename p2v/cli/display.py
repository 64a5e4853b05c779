"""Progress and notices on stderr, results on stdout."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from p2v import progress
from p2v.tables import Table, duration, printable

PLAIN_LINE_SECONDS = 10
INCOMPLETE = 3  # the exit status when some files could not be read

_errors = Console(stderr=True, markup=False, highlight=False, emoji=False)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _print(message: str, style: str = "", lead: str = "") -> None:
    """A terminal gets prose wrapped at words. An indented line is a command or a path, and stays whole for copying."""
    for line in message.split("\n"):
        text = Text.assemble((lead, "bold red"), (printable(line), style))
        whole = line.startswith("  ") or not _errors.is_terminal
        _errors.print(text, soft_wrap=whole or any(len(word) > _errors.width for word in line.split()))
        lead = ""


def say(message: str, style: str = "") -> None:
    if _is_first_process():
        _print(message, style)


def fail(message: str) -> None:
    _print(message, lead="Error: ")


def write(text: str) -> None:
    if _is_first_process():
        sys.stdout.write(text)


def write_json(value: Any) -> None:
    write(json.dumps(value, indent=2) + "\n")


def show(table: Table, form: str = "terminal") -> None:
    if form == "csv":  # nothing but the table may reach stdout
        write(table.csv())
        for note in table.notes:
            say(note)
    elif form != "terminal":
        write(getattr(table, form)() + "\n")
    elif _is_first_process():
        # A pipe has no width, and a folded name cannot be searched for.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for number, name in enumerate(table.header):
            numeric = table.is_numeric(number)
            least = max((len(row[number]) for row in table.rows), default=0) if numeric else None
            justify: Any = "right" if numeric else "left"
            drawn.add_column(Text(printable(name)), justify=justify, overflow="fold", min_width=least)
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(printable(table.title), "bold"), *([drawn] if table.rows else []), sep="\n")
        for note in table.notes:
            console.print(Text(printable(note), "dim"))


class _Meter:
    def __init__(self, total: float | None, unit: str, done: float) -> None:
        self.total, self.unit, self.done, self.status = total, unit, done, ""
        self.since, self.base, self.calls = time.monotonic(), done, 0

    def advance(self, amount: float, status: str) -> None:
        self.done, self.status, self.calls = self.done + amount, status, self.calls + 1
        self.rate = (self.done - self.base) / max(time.monotonic() - self.since, 1e-9)
        if self.calls == 1:  # the first piece of work includes warming up
            self.since, self.base = time.monotonic(), self.done

    def __str__(self) -> str:
        if not self.calls or not self.rate:
            return "starting"
        rate, unit = (self.rate / 1e6, "MB") if self.unit == "bytes" else (self.rate, self.unit)
        speed = f"{rate:,.{1 if rate < 100 else 0}f} {unit}/s" if unit else ""
        if not self.total:
            return f"{self.done:,.0f} {self.unit}, {speed}"
        words = [
            f"{self.done / self.total:.0%}",
            self.status,
            speed,
            f"{duration(max(self.total - self.done, 0) / self.rate)} left",
        ]
        return ", ".join(filter(None, words))


@contextmanager
def _plain_lines(title: str, total: float | None, unit: str, done: float) -> Iterator[progress.Advance]:
    meter, due = _Meter(total, unit, done), time.monotonic() + PLAIN_LINE_SECONDS

    def advance(amount: float, status: str) -> None:
        nonlocal due
        meter.advance(amount, status)
        if time.monotonic() >= due or (status and meter.done == total):
            say(f"{title}: {meter}")
            due = time.monotonic() + PLAIN_LINE_SECONDS

    yield advance


_bars = Progress(
    TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=16)),
    BarColumn(None, table_column=Column(ratio=1)),
    TextColumn("{task.fields[meter]}", markup=False, table_column=Column(no_wrap=True)),
    console=_errors,
    transient=True,
    expand=True,
    redirect_stdout=False,
    refresh_per_second=4,
)


@contextmanager
def _bar(title: str, total: float | None, unit: str, done: float) -> Iterator[progress.Advance]:
    meter = _Meter(total, unit, done)
    task = _bars.add_task(printable(title), total=total, completed=int(done), meter=meter)
    _bars.start()

    def advance(amount: float, status: str) -> None:
        meter.advance(amount, status)
        _bars.update(task, completed=meter.done)

    try:
        yield advance
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            _bars.stop()


class _Notices(logging.Handler):
    """Says each thing once, however many seeds or folds bring it up."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.said:
            self.said.add(message)
            say(message)


@contextmanager
def attached() -> Iterator[None]:
    logger, handler = logging.getLogger("p2v"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    progress.display = _bar if _errors.is_terminal and _is_first_process() else _plain_lines
    try:
        yield
    finally:
        progress.display = progress.silent
        logger.removeHandler(handler)
        logger.setLevel(level)
