"""Users' own folders: what a file's place says about its class and split."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from p2v.data.files.finding import Finder
from p2v.data.files.listing import POINTCEPT, readable
from p2v.data.files.manifest import Entry, Manifest
from p2v.data.files.split_names import (
    is_partition,
    paired,
    split_and_rest,
    splits_in_names,
    with_split_words,
)
from p2v.errors import P2VError

_ALSO_CLASSES = ("valid", "dev")  # without a training split beside them
_UNLABELLED = ("unlabelled", "unlabeled")
_REMEDY = "Name the splits train, val and test, put the class folders inside them, and move anything else out."

Place = tuple[str, ...]  # the folders from the source down to a file


def with_places(manifest: Manifest, root: Path) -> Manifest:
    """The entries with their classes and splits, and named from the source down."""
    shapes = manifest.entries
    places = [_place(entry, root) for entry in shapes]
    roles = _roles(set(places), root)
    groups = [roles[place][1] for place in places]
    # A folder that holds everything, such as an archive's top folder, is no class.
    while len({group[0] for group in groups if group}) == 1 and any(len(group) > 1 for group in groups):
        groups = [group[1:] for group in groups]
    labels = [readable(group[0]) if group and group[0].lower() not in _UNLABELLED else None for group in groups]
    same_name = len({entry.path.name for entry in shapes}) == 1
    if len(set(labels)) == len(labels) > (5 if same_name else 50):  # a folder per object
        labels = [None] * len(labels)
    stated = splits_in_names([entry.path for entry in shapes]) | _splits_in_lists(
        manifest.lists, [entry.path for entry in shapes]
    )
    entries = [
        dataclasses.replace(
            entry,
            name=readable("/".join(entry.path.parts[len(root.parts) :])),
            split=roles[place][0] or stated.get(entry.path),
            label=label,
        )
        for entry, place, label in zip(shapes, places, labels)
    ]
    return dataclasses.replace(manifest, entries=entries)


def _place(entry: Entry, root: Path) -> Place:
    """A folder that only groups one shape's files, or keeps points apart from their labels, says nothing."""
    own_folder = entry.path.name == POINTCEPT or any(side.parent != entry.path.parent for _, side in entry.beside)
    return entry.path.parts[len(root.parts) : -1 - own_folder]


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
        rests = {name: split_and_rest(name)[1] for name in with_split_words(set(splits))}
        for name in children[parent]:
            if name not in splits:
                roles[(*parent, name)] = split, [*groups, name]
            elif len(set(rests.values())) > 1 and paired(set(splits)).keys() == splits.keys():
                # As in chair_train/, chair_test/, lamp_train/ and lamp_test/.
                roles[(*parent, name)] = splits[name], [*groups, rests[name]]
            else:
                roles[(*parent, name)] = splits[name], groups
    return roles


def _splits_among(parent: Place, children: dict[Place, set[str]], root: Path) -> dict[str, str]:
    """Which of a folder's subfolders are splits. It stops where they could as well be classes."""
    names, folder = children[parent], root.joinpath(*parent)
    inside = {name: children.get((*parent, name), set()) for name in names}
    candidates = {name for name in names if not paired(inside[name])}  # train/{train,test} is the vehicle
    splits, worded = paired(candidates), with_split_words(candidates)
    if splits or (is_partition(worded) and (any(inside[name] for name in worded) or _repeats(parent, children))):
        splits = worded | splits  # such as train_clean/ and test_noisy/
    elif is_partition(worded) and worded.keys() == names:
        raise P2VError(f"{folder} has only {', '.join(sorted(names))}, which could be classes or splits. {_REMEDY}")
    else:
        lone = {name: split for name, split in worded.items() if not split_and_rest(name)[1]}
        others = names - lone.keys()
        for name, split in lone.items():
            holds_classes = bool(inside[name] & others)
            is_vehicle = split == "train" and not inside[name] and not _repeats(parent, children)
            if not others or holds_classes or not (is_vehicle or name.lower() in _ALSO_CLASSES):
                splits[name] = split
    if splits and parent and _repeats(parent, children) and all(len(inside[name]) > 1 for name in splits):
        twins = [other for other in children if len(other) == len(parent) and children[other] == names]
        if all(children.get((*other, name)) == inside[name] for other in twins for name in splits):
            raise P2VError(
                f"The classes could be {folder} and those beside it, or the folders in its splits. {_REMEDY}"
            )
    unknown = sorted(name for name in names - splits.keys() if name.lower() not in _UNLABELLED)
    if unknown and (train := next((name for name in sorted(splits) if splits[name] == "train"), None)):
        raise P2VError(f"{folder} has {unknown[0]}/ beside {train}/, so each could be a class or a split. {_REMEDY}")
    return splits


def _repeats(parent: Place, children: dict[Place, set[str]]) -> bool:
    """Whether another folder at this depth has the same subfolders, as classes have their splits."""
    twins = (other for other in children if len(other) == len(parent) and other != parent)
    return len(children[parent]) <= 4 and any(children[other] == children[parent] for other in twins)


def _splits_in_lists(lists: list[Path], shapes: list[Path]) -> dict[Path, str]:
    """For a test.txt that names a shape on each line, by the end of its path, with or without the suffix."""
    worded = with_split_words({path.stem for path in lists})
    finder = Finder(map(str, shapes) if worded else ())
    splits: dict[Path, str] = {}
    listed = [(path, worded[path.stem]) for path in lists if path.stem in worded]
    for path, split in sorted(listed, key=lambda pair: ("train", "val", "test").index(pair[1])):  # the last wins
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            names = (line.strip(), re.split(r"[\s,;]", line.strip())[0].strip('"'))  # a label may follow
            found = next(filter(None, (finder.meant(name)[0] for name in names if name)), [])
            if len(found) > 1:
                raise P2VError(f"{path} lists {line.strip()}, which could be several files. Give their folders too.")
            splits |= {shapes[row]: split for row in found}
    return splits
