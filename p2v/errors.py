"""Errors that a user can act on."""

import difflib
import errno
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class P2VError(ValueError):
    """Bad input or an unusable situation. The message names the cause and the remedy."""


class MissingExtra(P2VError):
    """An optional package is needed. Unlike a broken file, this stops the whole command."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run, and its state is saved."""


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())


@contextmanager
def blaming(source: object) -> Iterator[None]:
    try:
        yield
    except P2VError as error:
        raise P2VError(f"{source}: {error}") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(".")


def explain(error: BaseException) -> str | None:
    """Cause and remedy of an error that is no bug of p2v's; None for any other."""
    if isinstance(error, P2VError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        full = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedies = {
            **dict.fromkeys(full, "Free some space and repeat the command; finished work is kept."),
            errno.EACCES: "Check its permissions, or choose another place with --out or P2V_DATA.",
            errno.EROFS: "Choose another place with --out or P2V_DATA.",
        }
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{os.strerror(error.errno)}. {remedies.get(error.errno, 'Check the path.')}"
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return f"This locale cannot write {error.object[error.start]!a}. Set PYTHONUTF8=1 and repeat the command."
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return (
            "Out of memory. For training, pass --set machine.micro_batch=32 (or less): the batch is then "
            "accumulated in smaller passes, and the run resumes where it was."
        )
    return None


def pip_install(*words: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *words])


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(f"{purpose} needs the '{extra}' extra. Install it with:\n  {extra_command(extra)}") from None


def extra_command(extra: str) -> str:
    """It names the packages themselves, which works however p2v was installed."""
    from importlib import metadata

    needs = [need.partition(";") for need in metadata.requires("point2vec") or []]
    return pip_install(*(name.strip() for name, _, marker in needs if marker.rstrip("'\"").endswith(extra)))
