"""Unpacking zip and tar archives, whatever they are called."""

import errno
import lzma
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from p2v.errors import P2VError, first_line
from p2v.progress import track

SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".archive")
MAX_EXPANSION = 200  # text and meshes shrink about 5 times
FREE_EXPANSION_BYTES = 1 << 30
MAX_MEMBERS = 2_000_000

Member = tuple[str, int, Callable[[], IO[bytes] | None]]  # name, size, and how to open it
_DAMAGE = [zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError]
if sys.version_info >= (3, 14):  # `make gpu-check` may run under an older one
    from compression.zstd import ZstdError

    _DAMAGE.append(ZstdError)


@contextmanager
def _members(path: Path) -> Iterator[Iterator[Member]]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        if is_zip:
            with zipfile.ZipFile(path) as zipped:
                infos = [info for info in zipped.infolist() if not info.filename.endswith("/")]
                _check_limits(path, len(infos), sum(info.file_size for info in infos))
                yield ((info.filename, info.file_size, partial(zipped.open, info)) for info in infos)
        else:
            with tarfile.open(path) as tar:  # links and devices are left out
                yield ((info.name, info.size, partial(tar.extractfile, info)) for info in tar if info.isfile())
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a fault of the disk
            raise
        raise P2VError(f"{path} is cut short or is not an archive ({first_line(error)}). Fetch it again.") from None


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _check_limits(path: Path, members: int, size: int) -> None:
    if members > MAX_MEMBERS or size > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise P2VError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size or over {MAX_MEMBERS:,} files. "
            "If you trust it, unpack it yourself and pass the folder."
        )


def check_whole(path: Path) -> None:
    with _members(path) as members:
        for _ in members:
            pass


def unpack(path: Path, folder: Path) -> None:
    """Files that an interrupted call finished are kept."""
    total = 0
    with _members(path) as members, track(f"Unpacking {path.name}", None, "files") as advance:
        for count, (name, size, opened) in enumerate(members, 1):
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if not parts or parts[0].startswith("/") or ".." in parts or parts[0].endswith(":"):
                raise P2VError(f"{path} has a member that escapes its folder ({name}), so it is refused.")
            total += size
            _check_limits(path, count, total)
            target = folder.joinpath(*parts)
            if not any(map(is_hidden, parts)) and not (target.exists() and target.stat().st_size == size):
                target.parent.mkdir(parents=True, exist_ok=True)
                source = opened()
                assert source is not None
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
            advance(1, "")
