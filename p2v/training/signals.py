"""Ctrl-C and SIGTERM, held back until the training state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from p2v import distributed
from p2v.errors import Stopped


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._at_once = False

    def __enter__(self) -> "StopRequest":
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        # torchrun passes on a signal that its workers already got, so there a second one means nothing.
        insists = self.signal == number == signal.SIGINT and distributed.size() == 1
        self.signal = number
        if insists:
            raise KeyboardInterrupt
        if self._at_once:
            raise Stopped

    def check(self) -> None:
        if distributed.anyone(bool(self.signal)):
            raise Stopped

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that changes no state, and need not be waited for."""
        self._at_once = distributed.size() == 1
        try:
            self.check()
            yield
        finally:
            self._at_once = False
