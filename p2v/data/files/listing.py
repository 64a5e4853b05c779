"""Which of a folder's files are shapes. Everything else is left out by kind, and named."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from p2v.data.benchmarks.layouts import stated_by_folder
from p2v.data.files import arrays
from p2v.data.files.archives import is_hidden
from p2v.data.files.manifest import Entry, Manifest
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import SUFFIXES, format_of
from p2v.data.files.text import is_no_cloud
from p2v.data.home import data_home
from p2v.errors import P2VError
from p2v.outputs import STAMP

NamesIn = Callable[[Path], set[str]]  # what a folder holds

LABEL_SUFFIXES = (".seg", ".label", ".labels")
POINTCEPT = "coord.npy"  # a shape as a folder, with a file per column
_TEXT = (".txt", ".csv", ".tsv")
_TABLE_WORDS = "labels?|classes|targets|annotations|metadata|manifest|splits?|predictions"
_PAPERWORK = re.compile(rf"read[ _-]?me.*|licen[cs]e|copying|change(log|s)|notes?|requirements|{_TABLE_WORDS}", re.I)
_PERHAPS_TABLE = re.compile(rf".*[_. -]({_TABLE_WORDS})", re.IGNORECASE)
_NOTES = "notes and tables"
_COLMAP = ("cameras.txt", "images.txt", "frames.txt", "rigs.txt")
_LABEL_ENDINGS = [
    *LABEL_SUFFIXES,
    *map("".join, itertools.product("_.-", ("label", "labels", "seg"), (".txt", ".npy"))),
]
_LABEL_FOLDERS = {"labels", "label", "seg", "points_label", "annotations", "gt"}
_POINT_FOLDERS = {"points", "point", "pts", "xyz", "clouds", "pointclouds", "scans", "velodyne", "data", "meshes"}
_POINTS_WORD = re.compile(r"(?<![a-z])(points|data|xyz)(?![a-z])(?=.*\.npy$)")
_OWN = "written by p2v"
_OWN_ENDINGS = (".parts.ply", ".features.ply", ".parts.las", ".parts.laz")


def readable(name: str) -> str:
    """A name in another encoding than the system's, as text that any output can hold."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def walk(folder: Path) -> list[Path]:
    """Every file below a folder, in a fixed order. Links are followed, but not in circles, nor into p2v's folders."""
    files, seen = [], {os.path.realpath(data_home())} - {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        base, real = Path(parent), os.path.realpath(parent)
        if real in seen or (base != folder and _holds_runs(base, names)):
            folders.clear()
            continue
        seen.add(real)
        # A link to another of the folders would give its shapes the link's name.
        aliases = {name for name in folders if (base / name).is_symlink() and _lies_in(base / name, folder)}
        folders[:] = sorted(name for name in folders if not is_hidden(name) and name not in aliases)
        files += [base / name for name in sorted(names) if not is_hidden(name)]
    return files


def _lies_in(path: Path, folder: Path) -> bool:
    target, top = Path(os.path.realpath(path)), os.path.realpath(folder)
    return target.is_relative_to(top) and not any(map(is_hidden, target.relative_to(top).parts))


def _raise(error: OSError) -> None:
    raise error


def _holds_runs(folder: Path, names: list[str]) -> bool:
    return ".lock" in names and ("run.json" in names or any(folder.glob("*/run.json")))


def list_shapes(files: list[Path], root: Path | None, options: FileOptions, listing: NamesIn | None = None) -> Manifest:
    """An entry for each shape among the files of a folder or, without a `root`, for each file that the user named."""
    listing = listing or functools.cache(names_in)
    kinds = {path: _other_kind(path, options, listing) if root else None for path in files}
    if root:
        kinds |= dict.fromkeys(_notes_among([path for path, kind in kinds.items() if not kind], options), _NOTES)
    beside = {path: tuple(_side_files(path, listing)) for path, kind in kinds.items() if not kind}
    taken = {side for sides in beside.values() for _, side in sides}
    shapes = [path for path in beside if path not in taken]
    # Among other formats, or above the class folders, text is often a list or a note.
    doubtful = {path for path in shapes if format_of(path) in _TEXT and path.parent == root}
    stated = {folder: stated_by_folder(folder, listing) for folder in {path.parent for path in shapes}}
    entries = [
        Entry(
            path,
            readable(str(path)),
            options=stated[path.parent],
            beside=beside[path],
            among=len(shapes) - len(doubtful) if path in doubtful else 0,
        )
        for path in shapes
    ]
    left_out = [(kind, readable(path.name)) for path, kind in kinds.items() if kind and path not in taken]
    lists, outputs = ([path for path, kind in kinds.items() if kind == wanted] for wanted in (_NOTES, _OWN))
    return Manifest(entries, left_out=left_out, lists=lists, own_outputs=outputs)


def _notes_among(files: list[Path], options: FileOptions) -> Iterator[Path]:
    """Text that stands out, by its name, its suffix or its loneliness, is looked at before it can make a class."""
    suffixes, crowds = Counter(map(format_of, files)), Counter(path.parent for path in files)
    most = max(suffixes.values(), default=0)
    for path in (path for path in files if path.suffix.lower() in _TEXT and path.is_file()):
        by_name = bool(_PERHAPS_TABLE.fullmatch(path.stem))
        stands_out = by_name or suffixes[format_of(path)] < most or crowds[path.parent] <= 3
        if stands_out and len(files) > 1 and is_no_cloud(path, options, needs_fractions=by_name):
            yield path


def require_shapes(manifest: Manifest, source: Path) -> Manifest:
    if manifest.entries:
        return manifest
    kinds = ", ".join(dict.fromkeys(kind for kind, _ in manifest.left_out))
    found = f" Its files are of other kinds: {kinds}." if kinds else ""
    if ".bin" in kinds:
        found += " For .bin files of float32, name their columns, as in --columns x,y,z,intensity."
    raise P2VError(f"{source} has no point clouds or meshes.{found} p2v reads {' '.join(SUFFIXES)}")


def names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))  # noqa: PTH208
    return set()


def _other_kind(path: Path, options: FileOptions, listing: NamesIn) -> str | None:
    """What a file is, if it is no shape."""
    suffix = format_of(path)
    if suffix not in SUFFIXES or (suffix == ".bin" and not options.columns):
        return readable(suffix) or "without a suffix"
    if suffix in _TEXT and _PAPERWORK.fullmatch(path.stem):
        return _NOTES
    if path.name in _COLMAP and "points3D.txt" in listing(path.parent):
        return _NOTES
    if suffix in (".npz", ".h5") and path.is_file() and arrays.is_own_output(path):
        return _OWN
    if path.name.endswith(_OWN_ENDINGS) and path.is_file() and _has_own_header(path):
        return _OWN
    return None


def _has_own_header(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(400)
    unstamped = rb"ply\nformat .*\nelement vertex \d+\n(property double [xyz]\n){3}property uchar red"
    return STAMP.encode() in header or bool(re.match(unstamped, header))  # p2v 0.1.0 wrote no stamp


def _side_files(path: Path, listing: NamesIn) -> Iterator[tuple[str, Path]]:
    """Files that hold more columns of this shape, and the name of each column."""
    folder, names = path.parent, listing(path.parent)
    if path.name == POINTCEPT:
        yield from ((name[:-4], folder / name) for name in sorted(names - {POINTCEPT}) if name.endswith(".npy"))
        return
    stem = path.stem
    sides = [folder / (stem + ending) for ending in _LABEL_ENDINGS if stem + ending in names]
    if (renamed := _POINTS_WORD.sub("labels", path.name)) != path.name and renamed in names:
        sides.append(folder / renamed)
    if f"{stem}.txt" in names and path.suffix != ".txt" and _is_one_column(folder / f"{stem}.txt"):
        sides.append(folder / f"{stem}.txt")
    # As in points/a.pts and labels/a.seg.
    for other in sorted(_LABEL_FOLDERS & listing(folder.parent)) if folder.name in _POINT_FOLDERS else ():
        matching = {stem + ending for ending in (*LABEL_SUFFIXES, ".txt", ".npy")} & listing(folder.parent / other)
        sides += [folder.parent / other / name for name in sorted(matching)]
    yield from (("label", side) for side in sides[:1])


def _is_one_column(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"(-?\d+[ \r]*\n){8}", file.read(256)))
