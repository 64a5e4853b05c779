"""What DATA means. A name is an alias for a source and its options, and only `declare` sets one."""

import dataclasses
import os
import re
import time
from pathlib import Path

from p2v.data import shelf
from p2v.data.benchmarks import catalog
from p2v.data.files import arrays
from p2v.data.files.options import NOTHING, FileOptions
from p2v.data.generated.store import NAME as GENERATED
from p2v.data.generated.store import GeneratedStore
from p2v.data.home import data_home
from p2v.data.source import Source, preparing
from p2v.data.store import UNNAMED, Provenance, Store
from p2v.errors import P2VError, nearest
from p2v.progress import notice


def exists(data: str) -> bool:
    return data == GENERATED or bool(data and (os.path.exists(os.path.expanduser(data)) or shelf.standing_for(data)))


def open_data(data: str, given: FileOptions = NOTHING, assumed: FileOptions = NOTHING, wanted: str = "") -> Store:
    """`assumed` applies where neither the user nor the files say better. `wanted` picks among several benchmarks."""
    store = _open(data, given, dataclasses.replace(assumed, guess_labels=None), wanted)
    if assumed.guess_labels and not store.schema.parts and any(map(str.isdecimal, store.provenance.label_choices)):
        return _open(data, given, assumed, wanted)
    return store


def _open(data: str, given: FileOptions, assumed: FileOptions, wanted: str) -> Store:
    if data == GENERATED:
        return _as_it_is(GeneratedStore(), given)
    path, name = Path(data).expanduser(), shelf.standing_for(data)
    if not exists(data):
        raise P2VError(describe_missing(data))
    # A benchmark's name means the benchmark, even if a folder here happens to share it.
    if name and (data in catalog.entries() or not os.path.exists(path)):
        if name != data:
            notice(f"{data} is not prepared, so {name} stands in for it. Releases may face different ways.")
        return _behind_name(Store(shelf.declared_path(name)), given, assumed)
    if path.is_file() and path.suffix != ".npz" and arrays.is_own_output(path):
        return _as_it_is(Store(path), given)
    source = Source(path, given.or_else(shelf.declared_options(path, list(shelf.declared().values()))))
    return source.store(_choose(source.layouts(), wanted, data), assumed)


def _behind_name(store: Store, given: FileOptions, assumed: FileOptions) -> Store:
    """Data follows its folder. Only a published benchmark does not change, and a download may be deleted."""
    provenance = store.provenance
    if store.schema.benchmark or Path(provenance.source).is_relative_to(os.path.realpath(data_home() / "downloads")):
        return _as_it_is(store, given)
    if not os.path.exists(provenance.source):
        notice(f"{provenance.source} is gone, so {store.name} is used as it was last prepared.")
        return _as_it_is(store, given)
    source = Source(Path(provenance.source), given.or_else(FileOptions(**provenance.options)))
    return source.store(_choose(source.layouts(), provenance.layout or "", store.name), assumed)


def _as_it_is(store: Store, given: FileOptions) -> Store:
    """What a model requires of the order of points, and inputs that it does not take, are no reason to refuse."""
    asked = dataclasses.replace(given, aligned=None, use=given.use or None)
    for option, _ in asked.said().items() - store.provenance.effective.items():
        raise P2VError(f"{store.name} was prepared with another --{option}. Pass its source folder to --data.")
    return store


def _choose(layouts: list[str | None], wanted: str, data: str) -> str | None:
    for layout in (wanted, *catalog.entries().get(wanted, {}).get("substitutes", [])):
        if layout in layouts:
            return layout
    if len(layouts) > 1:
        names = ", ".join(map(str, layouts))
        raise P2VError(f"{data} holds several data sets. Run `p2v data preprocess` on it, then pass one of: {names}")
    if (variant := layouts[0] or "").startswith("scanobjectnn") and wanted.startswith("scanobjectnn"):
        raise P2VError(f"{data} holds {variant}, not {wanted}. Pass --variant {variant.partition('-')[2]}.")
    return layouts[0]


def describe_missing(data: str) -> str:
    if not data:
        return "This recipe names no data. Pass --data FOLDER."
    if data in catalog.content()["data"]:
        return f"{data} is not prepared yet. Get it with:\n  p2v data download {data}\nor pass --data FOLDER."
    known = [*catalog.content()["data"], *(path.stem for path in shelf.declared() if not path.name.startswith(UNNAMED))]
    return f"There is no file, folder or data set {data}. The nearest name is {nearest(data, known)}."


def declare(path: Path, given: FileOptions = NOTHING, name: str | None = None) -> list[Store]:
    """Prepare each data set in a source, and record its options. Those not given keep their earlier values."""
    if not os.path.exists(path):
        raise P2VError(f"There is no file or folder {path}.")
    if name is not None and not re.fullmatch(r"\w[\w .-]{0,100}", name):
        raise P2VError(f"--name {name} cannot be a file name. Use up to 100 letters, digits, - and _.")
    with preparing():
        known, place = shelf.declared(), os.path.realpath(path)
        holder = known.get(named := shelf.declared_path(name or ""))
        if holder and holder.source != place:
            raise P2VError(f"The name {name} belongs to {holder.source}. Choose another, or delete {named}.")
        source = Source(path, given.or_else(shelf.declared_options(path, [holder] if holder else list(known.values()))))
        layouts = source.known_layouts() or [manifest.layout for manifest in source.manifests]
        if name and len(layouts) > 1:
            raise P2VError(f"{path} holds {len(layouts)} data sets, so --name is ambiguous. Leave it out.")
        stores = [_declare_one(source, layout, name, known) for layout in layouts]
        source.tidy()
        return stores


def _declare_one(source: Source, layout: str | None, name: str | None, known: dict[Path, Provenance]) -> Store:
    own = [path for path, old in known.items() if (old.source, old.layout) == (str(source.path), layout)]
    unnamed = shelf.unnamed_path("stores", str(source.path), layout)
    target = shelf.declared_path(name) if name else next(iter(own), unnamed)
    is_latest = own[:1] == [target] and known[target].options == source.given.said()
    if is_latest and (current := source.current(layout, NOTHING)) and current.path == target:
        built = target
    else:
        built = source.build(dataclasses.replace(source.provenance(layout, NOTHING), declared_at=time.time()), NOTHING)
    if target == unnamed and layout and _deserves_name(Store(built), layout):
        target = shelf.declared_path(layout)
    if built != target:
        shelf.install(built, target)
    store = Store(target)
    cached = shelf.unnamed_path("cache", str(source.path), [layout, store.provenance.effective])
    for outdone in {unnamed, cached} - {target}:
        shelf.retire(outdone, store.provenance.fingerprint)
    return store


def _deserves_name(store: Store, benchmark: str) -> bool:
    """A benchmark's name goes to the first data in its layout, and from there only to data of the published size."""
    if shelf.declared_path(benchmark) not in shelf.declared():
        return True
    return bool(store.schema.benchmark) and not Store(shelf.declared_path(benchmark)).schema.benchmark
