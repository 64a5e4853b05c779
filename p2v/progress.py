"""Notices and progress. Both are silent until the command line attaches a display."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

notice = logging.getLogger("p2v").info

Advance = Callable[[float, str], None]  # how much more is done, and a status to show


@contextmanager
def silent(title: str, total: float | None, unit: str, done: float) -> Iterator[Advance]:
    yield lambda amount, status: None


display: Callable[[str, float | None, str, float], AbstractContextManager[Advance]] = silent


def track(title: str, total: float | None, unit: str, done: float = 0) -> AbstractContextManager[Advance]:
    return display(title, total, unit, done)
