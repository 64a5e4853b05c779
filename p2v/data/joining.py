"""From what each file gave to a data set: its classes, its parts, and splits with no shape on both sides."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from p2v.data.benchmarks import catalog
from p2v.data.copies import Signed, held_out
from p2v.data.files.manifest import Manifest
from p2v.data.files.options import FileOptions
from p2v.data.schema import Schema, plain_class
from p2v.errors import P2VError

Record = dict[str, Any]  # of one shape: its name, split, label, size, key and parts
TEST_SHARE = 0.2


@dataclass
class Joined:
    schema: Schema
    labels: np.ndarray
    splits: dict[str, np.ndarray]
    split_is_drawn: bool
    notes: list[str]


def join(
    shapes: list[Record], signatures: np.ndarray, metres: np.ndarray, manifest: Manifest, options: FileOptions
) -> Joined:
    classes, labels = _classes(shapes, manifest)
    parts, class_parts = _parts(shapes, labels, classes, manifest)
    names, signed = [shape["name"] for shape in shapes], Signed.of(signatures, metres, labels, bool(parts))
    labelled = np.array([bool(shape["parts"]) for shape in shapes]) if len(classes) < 2 else labels >= 0
    sides, keys = [shape["split"] for shape in shapes], np.array([shape["key"] for shape in shapes])
    incomplete = _difference_from_published(manifest.layout, sides, min(shape["size"] for shape in shapes))
    is_benchmark = not incomplete and "sizes" in catalog.entries().get(manifest.layout or "", {})
    as_published = is_benchmark or manifest.entries[0].published
    splits, drawn, notes = divided(names, sides, signed, keys, labelled, as_published)
    notes += [] if as_published else _under_two_classes(names, signed, options)
    if "train" in splits and "test" in splits:
        lonely = [classes[label] for label in np.setdiff1d(labels[splits["test"]], [-1, *labels[splits["train"]]])]
        notes += [f"Classes with test shapes but none for training: {', '.join(lonely[:8])}."] if lonely else []
    train = splits["train"] if len(splits.get("train", ())) else np.arange(len(shapes))
    schema = Schema(
        classes,
        parts,
        class_parts,
        options.up,
        options.pool,
        manifest.layout if is_benchmark else None,
        options.orientation,
        options.units,
        _log_size(metres[train]) if options.units else [],
        list(options.inputs),
        _value_moments([shapes[row]["moments"] for row in train]) if options.use else [],
        options.labels,
    )
    return Joined(schema, labels, splits, drawn, notes + incomplete)


def _log_size(metres: np.ndarray) -> list[float]:
    logs = np.log(metres)
    return [float(value) for value in (logs.mean(), max(logs.std(), 0.02), logs.min(), logs.max())]


def _value_moments(per_shape: list[Any]) -> list[list[float]]:
    mean, mean_square = np.ma.masked_invalid(per_shape).mean(0).filled(0)
    deviation = np.sqrt((mean_square - mean**2).clip(0))
    return np.stack([mean, np.where(deviation > 1e-6 * np.abs(mean), deviation, 1)], 1).tolist()


def _classes(shapes: list[Record], manifest: Manifest) -> tuple[list[str], np.ndarray]:
    def name(label: Any) -> str | None:
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, int) and manifest.classes:
            if not 0 <= label < len(manifest.classes):
                raise P2VError(f"Label {label} is not one of the {len(manifest.classes)} classes of {manifest.layout}.")
            return manifest.classes[label]
        return None if label is None else str(label)

    return classes_of([name(shape["label"]) for shape in shapes], manifest.classes)


def classes_of(names: list[str | None], first: list[str]) -> tuple[list[str], np.ndarray]:
    """The classes, beginning with `first`, and each name's position among them, or -1."""
    spellings: dict[str, str] = {}  # train/Chair and test/chair are one class
    names = [name and spellings.setdefault(plain_class(name), name) for name in names]
    present = {name for name in names if name is not None}
    classes = first + sorted(present - set(first), key=lambda name: (len(name) * name.isdecimal(), name))
    positions = {name: number for number, name in enumerate(classes)}
    return classes, np.array([-1 if name is None else positions[name] for name in names])


def _parts(
    shapes: list[Record], labels: np.ndarray, classes: list[str], manifest: Manifest
) -> tuple[list[int], list[list[int]]]:
    if manifest.layout == "shapenetpart":
        schema = catalog.schema(manifest.layout)
        return schema.parts, schema.class_parts
    per_class: list[set[int]] = [set() for _ in range(max(len(classes), 1))]
    for shape, label in zip(shapes, labels):
        if label >= 0 or not classes:  # among classes, a shape without one belongs to none of them
            per_class[max(label, 0)].update(shape["parts"])
    parts = sorted(set().union(*per_class))
    return parts, [np.searchsorted(parts, sorted(own or parts)).tolist() for own in per_class if parts]


def divided(
    names: list[str],
    stated: list[str | None],
    signed: Signed,
    keys: np.ndarray,
    labelled: np.ndarray,
    as_published: bool = False,
) -> tuple[dict[str, np.ndarray], bool, list[str]]:
    """The rows of each split, whether the test split had to be drawn, and what is to be said about them."""
    sides, notes = np.array([side or "train" for side in stated], object), []
    for side in ("val", "test"):
        if labelled.any() and side in sides and not labelled[sides == side].any():  # nothing there can be scored
            notes.append(f"The {side} split has no labels, so its shapes count as unlabelled training data.")
            sides[sides == side] = "train"
    if "test" not in sides:  # then `val` is the test split, so it must not choose the epoch
        sides[sides == "val"] = "test"
    drawn = bool(labelled.any()) and set(sides) == {"train"}
    if drawn:
        sides[labelled] = np.where(held_out(signed[labelled], keys[labelled], TEST_SHARE), "test", "train")
    splits = {side: np.flatnonzero(sides == side) for side in sorted(set(sides))}
    return splits, drawn, _separate(names, signed, splits, as_published, drawn) + notes


def _separate(
    names: list[str], signed: Signed, splits: dict[str, np.ndarray], as_published: bool, drawn: bool
) -> list[str]:
    """Leave a shape only in the last split that has it, and say so. A benchmark stays as published."""
    notes = []
    for earlier, later in (("train", "val"), ("train", "test"), ("val", "test")):
        if earlier not in splits or later not in splits:
            continue
        rows, others = splits[earlier], splits[later]
        copies = signed[rows].copies_in(signed[others])
        if len(found := np.flatnonzero(copies >= 0)):
            outcome = "as published" if as_published else f"so they are left out of {earlier}"
            original = found[0]
            copy = copies[original]
            example = f"{names[others[copy]]} is a copy of {names[rows[original]]}"
            example += "" if signed.groups is None else ", or in its group"
            where = "the fifth that p2v may hold out" if drawn else later
            notes.append(f"{len(found):,} of the {earlier} shapes also occur in {where}, {outcome}: {example}.")
        if not as_published:
            splits[earlier] = rows[copies < 0]
    return notes


def _under_two_classes(names: list[str], signed: Signed, options: FileOptions) -> list[str]:
    twins = signed.contradicted_by(signed)
    if not len(found := np.flatnonzero(twins >= 0)):
        return []
    remedy = "Check their labels" if options.units else "If size tells them apart, pass --units"
    example = f"{names[found[0]]} and {names[twins[found[0]]]}"
    return [f"{len(found):,} shapes also occur under another class, such as {example}. All are kept. {remedy}."]


def _difference_from_published(layout: str | None, sides: list[str | None], fewest_points: int) -> list[str]:
    entry = catalog.entries().get(layout or "", {})
    found = [sum((side or "train").endswith(wanted) for side in sides) for wanted in ("train", "test")]
    points = entry.get("points", 0)
    if "sizes" not in entry or (found == entry["sizes"] and fewest_points >= points):
        return []
    ours, theirs = ("{:,} / {:,} shapes".format(*counts) for counts in (found, entry["sizes"]))
    if fewest_points < points:
        ours, theirs = f"{ours} of {fewest_points:,} points", f"{theirs} of {points:,}"
    return [f"Not the published {layout}: {ours}, not {theirs}. Scores are not comparable with the paper's."]
