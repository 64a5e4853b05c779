"""Files that a user asks for. None replaces anything but the same command's output for the same input."""

import itertools
import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from p2v.errors import P2VError
from p2v.files import digest, replacing

STAMP = "p2v-output-"
MAX_STEM_BYTES = 200  # names end at 255


@dataclass(frozen=True)
class Output:
    """A file to write. Its writer puts `stamp` somewhere in it as plain text."""

    path: Path
    stamp: str
    force: bool

    @classmethod
    def of(cls, path: Path, command: str, inputs: list[str | Path], force: bool) -> "Output":
        """Checked at once, so that no work is done in vain."""
        output = cls(path, stamp_of(command, inputs), force)
        output.check()
        return output

    @property
    def is_own(self) -> bool:
        if not os.path.isfile(self.path) or not self.path.stat().st_size:
            return False
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(self.stamp.encode()) >= 0

    @property
    def is_free(self) -> bool:
        if not os.path.isfile(self.path):
            return not os.path.lexists(self.path)
        return self.force or self.is_own or not self.path.stat().st_size

    def check(self) -> None:
        if not self.is_free:
            raise P2VError(
                f"{self.path} exists, and this command did not write it for this input. "
                "Choose another name with --out, or replace it with --force."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A temporary name of this process's own, since another may be writing to the same place."""
        with replacing(self.path, writer=uuid.uuid4().hex) as temporary:
            yield temporary
            self.check()


def stamp_of(command: str, inputs: list[str | Path]) -> str:
    places = [os.path.realpath(entry) if os.path.lexists(entry) else str(entry) for entry in inputs]
    return STAMP + digest([command, places])


def safe_stem(name: str) -> str:
    stem = Path(name).name if name.endswith("]") else Path(name).stem  # a row of a stack keeps its number
    return stem.replace("\\", "_").encode()[:MAX_STEM_BYTES].decode(errors="ignore")


class OutputFolder:
    """An output per shape, named after it. Where that name is taken, it gets a number."""

    def __init__(self, folder: Path, command: str, model: str, inputs: list[Path], force: bool) -> None:
        self.folder, self.command, self.model, self.force = folder, command, model, force
        self.taken = {os.path.realpath(path) for path in inputs}

    def output_for(self, name: str, ending: str) -> Output:
        stem, stamp = safe_stem(name), stamp_of(self.command, [self.model, os.path.realpath(name)])

        def candidates() -> Iterator[Output]:
            paths = (self.folder / f"{stem}{f'-{n}' * (n > 1)}{ending}" for n in itertools.count(1))
            return (Output(path, stamp, self.force) for path in paths if os.path.realpath(path) not in self.taken)

        existing = itertools.takewhile(lambda output: os.path.lexists(output.path), candidates())
        chosen = next((output for output in existing if output.is_own), None)
        chosen = chosen or next(output for output in candidates() if output.is_free)
        self.taken.add(os.path.realpath(chosen.path))
        return chosen
