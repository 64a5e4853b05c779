"""Users' own folders: what a file's place says about its class and split."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from p2v.data import catalog
from p2v.data.reading import SUFFIXES, Item, holds_shapes, likely_notes
from p2v.errors import P2VError

CAD_SUFFIXES = (".step", ".stp", ".iges", ".igs", ".sldprt", ".3mf")
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

Place = tuple[str, ...]  # the folders from the source down to a file


@dataclass
class Source:
    """One data set, found but not yet read."""

    items: list[Item]
    layout: str | None = None  # its name in the catalog
    classes: list[str] = field(default_factory=list)  # what numeric labels mean, and the order of classes
    up: str | None = None
    published: bool = False  # a benchmark's own points, which are not cleaned
    labels: str | None = None
    notes: list[str] = field(default_factory=list)


def own_data(files: list[Path], root: Path, shown: Path) -> Source:
    cad = sum(path.suffix.lower() in CAD_SUFFIXES for path in files)
    notes = [f"CAD files such as STEP are not read ({cad:,} here); export them as STL."] if cad else []
    files = [path for path in files if holds_shapes(path)]
    if not files:
        raise P2VError(" ".join([f"{shown} has no point clouds or meshes.", *notes, "p2v reads", *SUFFIXES]))
    places = [path.parts[len(root.parts) : -1] for path in files]
    roles = _roles(set(places))
    groups = [roles[place][1] for place in places]
    # A folder that holds everything, such as an archive's top folder, is no class.
    while len({group[0] for group in groups if group}) == 1 and any(len(group) > 1 for group in groups):
        groups = [group[1:] for group in groups]
    labels = [group[0] if group else None for group in groups]
    if len(set(labels)) == len(labels) > 50:  # a folder per object
        labels = [None] * len(labels)
    optional = likely_notes(files, in_folder=[label is not None for label in labels])
    items = [
        Item(path, "/".join((*place, path.name)), roles[place][0] or _split_in_name(path), label, optional=is_optional)
        for path, place, label, is_optional in zip(files, places, labels, optional)
    ]
    return _as_modelnet(items) or Source(items, notes=notes)


def _roles(places: set[Place]) -> dict[Place, tuple[str | None, list[str]]]:
    """Each folder's split, and the names in its path that are not splits."""
    folders = {place[:depth] for place in places for depth in range(1, len(place) + 1)}
    beside_others = {folder[:-1] for folder in folders if folder[-1].lower() not in SPLITS}
    beside_splits = {folder[:-1] for folder in folders if SPLITS.get(folder[-1].lower(), "train") != "train"}
    among_classes = beside_others - beside_splits
    holding_others = {folder[:depth] for folder in beside_others for depth in range(len(folder) + 1)}

    def is_split(folder: Place) -> bool:
        """Beside bus/ and car/, a train/ that holds no classes is one itself."""
        name, parent = folder[-1].lower(), folder[:-1]
        is_vehicle = name == "train" and parent in among_classes and folder not in holding_others
        return name in SPLITS and not is_vehicle

    splits = set(filter(is_split, folders))
    roles = {}
    for place in places:
        steps = [(name, place[: depth + 1] in splits) for depth, name in enumerate(place)]
        split = next((SPLITS[name.lower()] for name, splits_data in steps if splits_data), None)
        roles[place] = split, [name for name, splits_data in steps if not splits_data]
    return roles


def _split_in_name(path: Path) -> str | None:
    """For stacks, such as train0.h5 and test.npz."""
    words = re.findall(r"[a-z]+", path.stem.lower()) if path.suffix.lower() in (".h5", ".hdf5") else [path.stem.lower()]
    return next((SPLITS[word] for word in words if word in SPLITS), None)


def _as_modelnet(items: list[Item]) -> Source | None:
    """ModelNet's own meshes are known to be z-up."""
    classes = catalog.labels("modelnet40")["classes"]
    meshes = [item for item in items if not item.optional]
    if not meshes or not all(
        item.split and item.label in classes and re.fullmatch(rf"{item.label}_\d{{4}}\.off", item.path.name)
        for item in meshes
    ):
        return None
    return Source(meshes, f"modelnet{10 if len({item.label for item in meshes}) <= 10 else 40}-meshes", up="z")
