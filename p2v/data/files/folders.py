"""Users' own folders: what a file's place says about its class and split."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from p2v.data.files import arrays
from p2v.data.files.listing import POINTCEPT, readable
from p2v.data.files.manifest import Entry, Manifest
from p2v.errors import P2VError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
}
_ALSO_CLASSES = ("valid", "dev")  # without a training split beside them
_FILLERS = re.compile(r"(data)?(sets?)?|splits?|files|samples|shapes")
_UNLABELLED = ("unlabelled", "unlabeled")
_REMEDY = "Name the splits train, val and test, put the class folders inside them, and move anything else out."

Place = tuple[str, ...]  # the folders from the source down to a file


def with_places(manifest: Manifest, root: Path) -> Manifest:
    """The entries with their classes and splits, and named from the source down."""
    places = [_place(entry, root) for entry in manifest.entries]
    roles = _roles(set(places), root)
    groups = [roles[place][1] for place in places]
    # A folder that holds everything, such as an archive's top folder, is no class.
    while len({group[0] for group in groups if group}) == 1 and any(len(group) > 1 for group in groups):
        groups = [group[1:] for group in groups]
    labels = [readable(group[0]) if group and group[0].lower() not in _UNLABELLED else None for group in groups]
    if len(set(labels)) == len(labels) > 50:  # a folder per object
        labels = [None] * len(labels)
    by_name = _splits_in_names([entry.path for entry in manifest.entries])
    entries = [
        dataclasses.replace(
            entry,
            name=readable("/".join(entry.path.parts[len(root.parts) :])),
            split=roles[place][0] or by_name.get(entry.path),
            label=label,
        )
        for entry, place, label in zip(manifest.entries, places, labels)
    ]
    return dataclasses.replace(manifest, entries=entries)


def _place(entry: Entry, root: Path) -> Place:
    """A folder that only groups one shape's files, or keeps points apart from their labels, says nothing."""
    own_folder = entry.path.name == POINTCEPT or any(side.parent != entry.path.parent for _, side in entry.beside)
    return entry.path.parts[len(root.parts) : -1 - own_folder]


def _split_and_rest(name: str) -> tuple[str | None, str]:
    """`parts_Test2` is ("test", "parts"), and `test_set` ("test", "")."""
    spaced = re.sub(r"(?i)(hold|held)[ _-]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    spaced = re.sub(rf"\b({'|'.join(SPLIT_WORDS)})(data|set)", r"\1 \2", spaced.replace("_", " "))
    words = [word for word in re.findall(r"[^\W\d]+", spaced) if not _FILLERS.fullmatch(word)]
    splits = [word for word in words if word in SPLIT_WORDS]
    if not splits:
        return None, " ".join(words)
    words.remove(splits[-1])  # the last: train_test_01 is a test shape of the class train
    return SPLIT_WORDS[splits[-1]], " ".join(words)


def _paired(names: set[str]) -> dict[str, str]:
    """The names that differ only in their split, where one of them is for training and another is not."""
    by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        split, rest = _split_and_rest(name)
        if split:
            by_rest[rest][name] = split
    pairs = (group for group in by_rest.values() if "train" in group.values() and len(set(group.values())) > 1)
    return {name: split for group in pairs for name, split in group.items()}


def _roles(places: set[Place], root: Path) -> dict[Place, tuple[str | None, list[str]]]:
    """Each folder's split, and the names in its path that are not splits."""
    children: dict[Place, set[str]] = defaultdict(set)
    for place in places:
        for depth, name in enumerate(place):
            children[place[:depth]].add(name)
    roles: dict[Place, tuple[str | None, list[str]]] = {(): (None, [])}
    for parent in sorted(children, key=len):
        split, groups = roles[parent]
        splits = {} if split else _splits_among(parent, children, root)
        rests = {name: _split_and_rest(name)[1] for name in splits}
        for name in children[parent]:
            if name not in splits:
                roles[(*parent, name)] = split, [*groups, name]
            elif len(set(rests.values())) > 1:  # chair_train/, chair_test/, lamp_train/ and lamp_test/
                roles[(*parent, name)] = splits[name], [*groups, rests[name]]
            else:
                roles[(*parent, name)] = splits[name], groups
    return roles


def _splits_among(parent: Place, children: dict[Place, set[str]], root: Path) -> dict[str, str]:
    """Which of a folder's subfolders are splits. It stops where they could as well be classes."""
    names = children[parent]
    inside = {name: children.get((*parent, name), set()) for name in names}
    candidates = {name for name in names if not _paired(inside[name])}  # train/{train,test} is the vehicle
    splits = _paired(candidates)
    if not splits:
        lone = {name: split for name in candidates for split, rest in [_split_and_rest(name)] if split and not rest}
        others = names - lone.keys()
        for name, split in lone.items():
            holds_classes = bool(inside[name] & others)
            is_vehicle = split == "train" and not inside[name] and not _repeats(parent, children)
            if not others or holds_classes or not (is_vehicle or name.lower() in _ALSO_CLASSES):
                splits[name] = split
    unknown = sorted(name for name in names - splits.keys() if name.lower() not in _UNLABELLED)
    if unknown and (train := next((name for name in sorted(splits) if splits[name] == "train"), None)):
        folder = root.joinpath(*parent)
        raise P2VError(f"{folder} has {unknown[0]}/ beside {train}/, so each could be a class or a split. {_REMEDY}")
    return splits


def _repeats(parent: Place, children: dict[Place, set[str]]) -> bool:
    """Whether another folder at this depth has the same subfolders, as classes have their splits."""
    twins = (other for other in children if len(other) == len(parent) and other != parent)
    return len(children[parent]) <= 3 and any(children[other] == children[parent] for other in twins)


def _splits_in_names(paths: list[Path]) -> dict[Path, str]:
    """For parts_train.npz beside parts_test.npz, and for a stack such as test0.h5 alone."""
    marked = [path for path in paths if re.search("|".join(SPLIT_WORDS) + "|out", path.name, re.IGNORECASE)]
    stems = {path: path.stem for path in marked}
    paired, splits = _paired(set(stems.values())), {}
    for path, stem in stems.items():
        split, rest = _split_and_rest(stem)
        suffix = path.suffix.lower()
        alone = suffix in (".h5", ".hdf5") or (suffix in arrays.SUFFIXES and stem.isalpha() and not rest)
        if split and (stem in paired or alone):
            splits[path] = split
    return splits
