"""A folder, archive or file as it is now, and its stores: one for each data set and way of reading it."""

import dataclasses
import functools
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2v.data import shelf
from p2v.data.benchmarks.layouts import as_modelnet, recognise
from p2v.data.files import archives
from p2v.data.files.folders import with_places
from p2v.data.files.listing import LABEL_SUFFIXES, list_shapes, require_shapes, walk
from p2v.data.files.manifest import Manifest, stamp
from p2v.data.files.options import POOL, FileOptions
from p2v.data.files.reading import SUFFIXES, format_of
from p2v.data.files.split_names import with_split_words
from p2v.data.home import data_home
from p2v.data.keeping import build
from p2v.data.store import Provenance, Store
from p2v.errors import P2VError
from p2v.files import digest, locked
from p2v.progress import notice

_CONTENT = (*SUFFIXES, *LABEL_SUFFIXES, *archives.SUFFIXES, ".pkl", ".dat")  # other files may change freely
_SHAPENET_LISTS = ("train.txt", "test.txt")


class Source:
    def __init__(self, path: Path, given: FileOptions) -> None:
        self.path, self.given = Path(os.path.realpath(path)), given
        self.is_folder = self.path.is_dir()
        if not self.is_folder and not self.path.is_file():
            raise P2VError(f"{path} is a pipe or a device. Save its content to a file.")
        self.files = walk(self.path) if self.is_folder else [self.path]
        self.is_archive = not self.is_folder and _is_archive(self.path)
        if self.is_archive:  # whose lists may come separately
            self.files += [self.path.with_name(name) for name in _SHAPENET_LISTS if self.path.with_name(name).is_file()]
        self.loose = list_shapes(self.files, self.path if self.is_folder else None, given)
        content = [path for path in self.files if format_of(path) in _CONTENT or "file_list" in path.name]
        tables = [
            path for path in self.loose.lists if path.suffix.lower() != ".txt" and not with_split_words({path.stem})
        ]
        ignored = {*self.loose.own_outputs, *tables}
        watched = [path for path in content if path not in ignored] if self.is_folder else self.files
        self.signature = digest([[os.fspath(path), stamp(path)] for path in watched])
        self.scratch = data_home() / "partial" / digest(str(self.path))

    def known_layouts(self) -> list[str | None]:
        """A name in the catalog for each data set here, or None for the user's own. Empty if not listed yet."""
        stores = shelf.stores_of(str(self.path)).values()
        return next((old.layouts for old in stores if old.signature == self.signature), [])

    def layouts(self) -> list[str | None]:
        if known := self.known_layouts():
            return known
        with preparing():  # listing may unpack
            return [manifest.layout for manifest in self.manifests]

    def store(self, layout: str | None, assumed: FileOptions) -> Store:
        """The store for these options, brought up to date. It changes no option of a declared one."""
        if store := self.current(layout, assumed):
            return store
        with preparing():
            if store := self.current(layout, assumed):  # another process has just made it
                return store
            provenance = self.provenance(layout, assumed)
            target = shelf.unnamed_path("cache", provenance.source, [layout, provenance.effective])
            for path, old in list(self._read_alike(layout, assumed).items())[:1]:
                target = path
                provenance = dataclasses.replace(provenance, options=old.options, declared_at=old.declared_at)
            shelf.install(self.build(provenance, assumed), target)
            self.tidy()
            return Store(target)

    def _read_alike(self, layout: str | None, assumed: FileOptions) -> dict[Path, Provenance]:
        """The stores, current or not, that were read with the options which apply now."""
        return {
            path: old
            for path, old in shelf.stores_of(str(self.path)).items()
            if old.layout == layout and old.effective == self._effective(FileOptions(**old.stated), assumed).said()
        }

    def current(self, layout: str | None, assumed: FileOptions) -> Store | None:
        for path, old in self._read_alike(layout, assumed).items():
            with suppress(P2VError):  # a damaged store is made again
                if old.signature == self.signature:
                    return Store(path)
        return None

    def _effective(self, stated: FileOptions, assumed: FileOptions) -> FileOptions:
        return self.given.or_else(stated, assumed, FileOptions(aligned=False, use="", points=POOL))

    def provenance(self, layout: str | None, assumed: FileOptions) -> Provenance:
        by_layout = {entry.options for entry in self._manifest(layout).entries if not entry.among}
        if len(by_layout) > 1 and not self.given.up:
            raise P2VError(f"{self.path} has ModelNet's z-up meshes beside other files. Say how all stand with --up.")
        stated = by_layout.pop() if len(by_layout) == 1 else FileOptions()
        return Provenance(
            str(self.path),
            self.signature,
            options=self.given.said(),
            layout=layout,
            layouts=[manifest.layout for manifest in self.manifests],
            stated=stated.said(),
            effective=self._effective(stated, assumed).said(),
        )

    def build(self, provenance: Provenance, assumed: FileOptions) -> Path:
        manifest = self._manifest(provenance.layout)
        entries = [dataclasses.replace(e, options=self._effective(e.options, assumed)) for e in manifest.entries]
        earlier = None
        for path in self._read_alike(provenance.layout, assumed):
            with suppress(P2VError):
                earlier = earlier or Store(path)
        notice(f"{'Updating' if earlier else 'Preparing'} {self.path}.")
        return build(dataclasses.replace(manifest, entries=entries), provenance, earlier, self.scratch / "shards")

    def tidy(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _manifest(self, layout: str | None) -> Manifest:
        return next(manifest for manifest in self.manifests if manifest.layout == layout)

    @functools.cached_property
    def manifests(self) -> list[Manifest]:
        root = self.path if self.is_folder else self.path.parent
        loose = [entry for entry in self.loose.entries if entry.path.name not in _SHAPENET_LISTS]
        packed = [path for path in self.files if format_of(path) in archives.SUFFIXES and path.is_file()]
        if self.is_archive:
            loose, packed = [], [self.path]
        if loose or not packed:  # beside loose shapes, an archive is a backup of them
            authors_lists = sorted((root.parent / ".metadata" / "ShapeNet55").glob("t*.txt"))
            return recognise(self.files + authors_lists) or [self._own(self.loose, root)]
        unpacked = self.scratch / f"unpacked-{self.signature}"
        for outdated in set(self.scratch.glob("unpacked-*")) - {unpacked}:
            shutil.rmtree(outdated)
        for path in packed:
            place = path.with_name(re.sub(r"(\.tar)?\.\w+$", "", path.name)).relative_to(root)
            archives.unpack(path, unpacked / place if len(packed) > 1 else unpacked)
        members = walk(unpacked) if unpacked.exists() else []
        return recognise(members + self.files) or [self._own(list_shapes(members, unpacked, self.given), unpacked)]

    def _own(self, shapes: Manifest, root: Path) -> Manifest:
        return as_modelnet(with_places(require_shapes(shapes, self.path), root))


def _is_archive(path: Path) -> bool:
    """By its name or, for a download that has lost that, by its content."""
    if format_of(path) in SUFFIXES and format_of(path) != ".bin":
        return False
    return format_of(path) in archives.SUFFIXES or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)


@contextmanager
def preparing() -> Iterator[None]:
    with locked(data_home() / ".prepare.lock", "Waiting for another p2v that is preparing data.", wait=True):
        yield
