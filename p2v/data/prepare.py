"""What DATA means: a prepared store by name, or a source that is prepared on first use and when it changes."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from p2v.data import archives, catalog
from p2v.data.building import build
from p2v.data.cloud import MIN_POINTS
from p2v.data.folders import Source, own_data
from p2v.data.layouts import recognise
from p2v.data.reading import SUFFIXES, Options, holds_shapes, walk
from p2v.data.store import POOL, Provenance, Schema, Store, data_home, is_store
from p2v.errors import P2VError, nearest
from p2v.files import FORMAT_VERSION, digest, locked
from p2v.progress import notice

_CONTENT = (*SUFFIXES, *archives.SUFFIXES, ".pkl", ".dat")  # other files may change freely


def store_path(name: str) -> Path:
    return data_home() / "stores" / f"{name}.h5"


def stores() -> list[Store]:
    """The readable ones, newest first."""
    found = []
    for path in sorted((data_home() / "stores").glob("*.h5"), key=lambda path: -path.stat().st_mtime_ns):
        with suppress(P2VError):
            found.append(Store(path))
    return found


def _named(name: str) -> Store | None:
    """None if there is no such store, or it cannot be read."""
    with suppress(P2VError):
        return Store(store_path(name))
    return None


def ready(name: str) -> str | None:
    """The store that stands for a name: its own, or another release of the same shapes."""
    candidates = [name, *catalog.entries().get(name, {}).get("substitutes", [])]
    return next((known for known in candidates if "/" not in known and store_path(known).is_file()), None)


def is_prepared(data: str) -> bool:
    path = Path(data).expanduser().resolve()
    if not path.exists() or is_store(path):
        return path.exists() or bool(ready(data))
    return bool(_prepared(path, _signature(_files(path)), {}, None, ""))


def open_data(data: str, wanted: str = "", up: str | None = None) -> Store:
    """`wanted` names the benchmark to pick if the source holds several."""
    path = Path(data).expanduser()
    if not data:
        raise P2VError("This recipe names no data. Pass --data FOLDER.")
    # A benchmark's name means the benchmark, even if a folder here happens to share it.
    if path.exists() and not (data in catalog.entries() and ready(data)) and not is_store(path):
        return _choose(prepare(path, {"up": up}, wanted=wanted), wanted, data)
    if is_store(path):
        store = Store(path)
    elif name := ready(data):
        store = Store(store_path(name))
        if name != data:
            notice(f"{data} is not prepared, so {name} stands in for it.")
    elif data in catalog.content()["data"]:
        raise P2VError(f"{data} is not prepared yet. Get it with:\n  p2v data download {data}\nor pass --data FOLDER.")
    else:
        known = [*catalog.content()["data"], *(store.name for store in stores())]
        raise P2VError(f"There is no file, folder or data set {data}. The nearest name is {nearest(data, known)}.")
    if up and up != store.schema.up:
        raise P2VError(f"{store.name} was prepared with another up axis. Pass its source folder to --data.")
    return store


def _choose(found: list[Store], wanted: str, data: str) -> Store:
    for layout in (wanted, *catalog.entries().get(wanted, {}).get("substitutes", [])):
        if matching := [store for store in found if store.provenance.layout == layout]:
            return matching[0]
    if len(found) > 1 or found[0].provenance.siblings > 1:
        raise P2VError(f"{data} holds several data sets. Pass one of: {', '.join(store.name for store in found)}")
    variant = found[0].provenance.layout or ""
    if variant.startswith("scanobjectnn") and wanted.startswith("scanobjectnn"):
        raise P2VError(f"{data} holds {variant}, not {wanted}. Pass --variant {variant.partition('-')[2]}.")
    return found[0]


def prepare(source: Path, given: dict[str, Any], name: str | None = None, wanted: str | None = None) -> list[Store]:
    """A store for each data set in `source`. Options that are not given keep their earlier values.

    `wanted` is None for an explicit request, which may claim a benchmark's name.
    """
    given = {key: value for key, value in given.items() if value is not None}
    _check(source, given, name)
    source = source.resolve()
    files = _files(source)
    signature = _signature(files)
    if done := _prepared(source, signature, given, name, wanted):
        return done
    with locked(data_home() / ".prepare.lock", "Waiting for another p2v that is preparing data.", wait=True):
        if done := _prepared(source, signature, given, name, wanted):
            return done
        earlier = [store for store in stores() if store.provenance.source == str(source)]
        given = {**(earlier[0].provenance.options if earlier else {}), **given}
        scratch = _scratch(source, digest([signature, given, FORMAT_VERSION]))
        notice(f"Preparing {source}" + (" again." if earlier else "."))
        sources = _sources(source, files, scratch / "unpacked")
        if name and len(sources) > 1:
            raise P2VError(f"{source} holds {len(sources)} data sets, so --name is ambiguous. Leave it out.")
        results = []
        for found in [found for found in sources if found.layout == wanted and wanted] or sources:
            provenance = Provenance(str(source), signature, given, found.layout, len(sources))
            results.append(_build(found, provenance, name, wanted is None, scratch / str(sources.index(found))))
        shutil.rmtree(scratch)
        return results


def _check(source: Path, given: dict[str, Any], name: str | None) -> None:
    if not source.exists():
        raise P2VError(f"There is no file or folder {source}.")
    Options(given.get("up"), POOL)  # checks the axis
    if not MIN_POINTS <= given.get("points", POOL) <= 1 << 20:
        raise P2VError(f"--points must lie between {MIN_POINTS} and {1 << 20:,}.")
    if name is not None and not re.fullmatch(r"\w[\w .-]*", name):
        raise P2VError(f"--name {name} cannot be a file name. Use letters, digits, - and _.")
    if name and (holder := _named(name)) and (owner := holder.provenance.source) != str(source.resolve()):
        raise P2VError(f"The name {name} belongs to {owner}. Choose another, or delete {store_path(name)}.")


def _files(source: Path) -> list[Path]:
    if source.is_dir():
        home = data_home().resolve()  # which may lie inside the source, or hold it
        own = () if source.is_relative_to(home) else f"{home}{os.sep}"
        return [path for path in walk(source) if not str(path).startswith(own)]
    lists = [source.with_name(name) for name in ("train.txt", "test.txt") if not holds_shapes(source)]
    return [source, *(path for path in lists if path.is_file())]  # ShapeNet55's lists come separately


def _signature(files: list[Path]) -> str:
    hashed = hashlib.sha256()
    for path in files:
        if len(files) == 1 or path.suffix.lower() in _CONTENT or "file_list" in path.name:
            with suppress(OSError):
                stat = path.stat()
                hashed.update(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns}"))
    return hashed.hexdigest()[:16]


def _prepared(source: Path, signature: str, given: dict[str, Any], name: str | None, wanted: str | None) -> list[Store]:
    fresh = [
        store
        for store in stores()
        if (store.provenance.source, store.provenance.signature) == (str(source), signature)
        and given.items() <= store.provenance.options.items()
        and name in (None, store.name)
    ]
    layouts = {store.provenance.layout: store for store in reversed(fresh)}
    if wanted is None and not name and any(_claims(store.provenance, store.schema) for store in layouts.values()):
        return []
    complete = fresh and (len(layouts) == fresh[0].provenance.siblings or (wanted and wanted in layouts))
    return list(layouts.values()) if complete else []


def _scratch(source: Path, version: str) -> Path:
    """A folder for partial work. What earlier versions of this source left is of no more use."""
    parent = data_home() / "partial"
    scratch = parent / f"{digest(str(source))}-{version}"
    for stale in parent.glob(f"{digest(str(source))}-*"):
        if stale != scratch:
            shutil.rmtree(stale)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch


def _sources(source: Path, files: list[Path], unpacked: Path) -> list[Source]:
    root = source if source.is_dir() else source.parent
    packed = [path for path in files if path.suffix.lower() in archives.SUFFIXES]
    loose = [path for path in files if holds_shapes(path) and path.name not in ("train.txt", "test.txt")]
    if source.is_file() and not loose:
        packed = [source]
    if packed and not loose:  # beside loose shapes, an archive is a backup of them
        for path in packed:
            place = path.with_name(re.sub(r"(\.tar)?\.\w+$", "", path.name)).relative_to(root)
            archives.unpack(path, unpacked / place if len(packed) > 1 else unpacked)
        members = walk(unpacked) if unpacked.exists() else []
        return recognise(members + files) or [own_data(members, unpacked, source)]
    authors_lists = sorted((root.parent / ".metadata" / "ShapeNet55").glob("t*.txt"))
    return recognise(files + authors_lists) or [own_data(files, root, source)]


def _claims(provenance: Provenance, schema: Schema) -> bool:
    """Whether data deserves its benchmark's name: that is free, or it is held by something less complete."""
    if not provenance.layout:
        return False
    holder = _named(provenance.layout)
    return holder is None or bool(schema.benchmark and not holder.schema.benchmark)


def _build(found: Source, provenance: Provenance, name: str | None, explicit: bool, scratch: Path) -> Store:
    given = provenance.options
    own = [
        store
        for store in stores()
        if (store.provenance.source, store.provenance.layout) == (provenance.source, found.layout)
        and name in (None, store.name)
    ]
    if own and (own[0].provenance.signature, own[0].provenance.options) == (provenance.signature, given):
        path, schema = own[0].path, own[0].schema
    else:
        up = given.get("up", found.up)
        with_labels = bool(found.labels or not found.published)
        labels = given.get("labels", found.labels)
        options = Options(up, given.get("points", POOL), labels, with_labels, found.published and up == "y")
        path, schema = build(found, options, provenance, scratch)
    if not name and (explicit or schema.benchmark) and _claims(provenance, schema):
        name = found.layout
    name = name or (own[0].name if own else _free_name(provenance))
    if own and own[0].name != name and own[0].path != path:
        own[0].path.unlink()  # an outdated store of the same source
    store_path(name).parent.mkdir(exist_ok=True)
    return Store(path.replace(store_path(name)))


def _free_name(provenance: Provenance) -> str:
    source = Path(provenance.source)
    name = source.name if source.is_dir() else source.name.partition(".")[0]
    name = provenance.layout if provenance.siblings > 1 and provenance.layout else name.lstrip(".") or "data"
    return f"{name}-{digest(provenance.source)[:6]}" if _named(name) or name in catalog.entries() else name
