"""Writing that a crash cannot tear, locks that a crash cannot leave behind, and format versions."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2v.errors import P2VError
from p2v.progress import notice

FORMAT_VERSION = 2


def check_version(found: int, path: Path) -> None:
    if found > FORMAT_VERSION:
        raise P2VError(f"{path} has format version {found}; this p2v reads {FORMAT_VERSION}. Upgrade p2v.")


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """A temporary name to write to, which replaces `path` once it is whole and on disk.

    Writers that hold no lock each name themselves. Otherwise the next writer takes over what a crash left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{digest([path.name, writer])}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise P2VError(f"{path} is damaged or was not written by p2v. Restore it or move it away.") from None
    check_version(version, path)
    return content


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path, busy: str, wait: bool = False) -> Iterator[None]:
    """Hold `path` against other processes. If one has it, `busy` is the error, or the notice when waiting."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if not _try_lock(file.fileno()):
            if not wait:
                raise P2VError(busy)
            notice(busy)
            while not _try_lock(file.fileno()):
                time.sleep(0.2)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
