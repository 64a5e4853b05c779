"""From a source to a store: workers write shards, which survive an interruption, and one pass joins them."""

import dataclasses
import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data import catalog
from p2v.data.folders import Source
from p2v.data.labels import UNLABELLED
from p2v.data.reading import Item, Options, in_ranges, read
from p2v.data.splits import count, held_out, plain_class
from p2v.data.store import Provenance, Schema, write_index
from p2v.data.workers import in_groups, in_parallel
from p2v.errors import P2VError
from p2v.files import digest, replacing
from p2v.progress import track

TEST_SHARE = 0.2


@dataclass(frozen=True)
class _Shard:
    items: list[Item]
    options: Options
    stem: Path


def _write_shard(shard: _Shard) -> list[dict[str, Any]]:
    """Read some files, keep their points on disk, and return a line about each shape."""
    lines_path = shard.stem.with_suffix(".json")
    if lines_path.exists():
        return json.loads(lines_path.read_bytes())
    lines: list[dict[str, Any]] = []
    points, parts = [np.zeros((0, 3), np.float32)], [np.zeros(0, np.int32)]
    for shape in (shape for item in shard.items for shape in read(item, shard.options)):
        lines.append({"name": shape.name, "split": shape.split, "label": shape.label, "problem": shape.problem})
        if cloud := shape.cloud:
            own_parts = [] if cloud.labels is None else np.unique(cloud.labels).tolist()
            lines[-1] |= {"size": len(cloud.points), "parts": own_parts, "dropped": cloud.dropped, "key": cloud.key}
            points.append(cloud.points)
            parts.append(np.full(len(cloud.points), UNLABELLED, np.int32) if cloud.labels is None else cloud.labels)
    with replacing(shard.stem.with_suffix(".npz")) as temporary, temporary.open("wb") as file:
        labelled = any(line.get("parts") for line in lines)
        np.savez(file, points=np.concatenate(points), parts=np.concatenate(parts) if labelled else parts[0])
    with replacing(lines_path) as temporary:
        temporary.write_text(json.dumps(lines))
    return lines


def build(source: Source, options: Options, provenance: Provenance, scratch: Path) -> tuple[Path, Schema]:
    """Write a store inside `scratch`."""
    items = [part for item in source.items for part in in_ranges(item)]
    shards = [_Shard(group, options, scratch / f"{n:06}") for n, group in enumerate(in_groups(items, 64))]
    lines = []
    with track("Reading", len(items), "files") as advance:
        for shard, new_lines in zip(shards, in_parallel(_write_shard, shards)):
            lines += new_lines
            advance(len(shard.items), "")
    skipped = [(line["name"], line["problem"]) for line in lines if line["problem"]]
    shapes = [line for line in lines if not line["problem"]]
    if not shapes:
        reasons = "".join(f"\n  {name} {problem}" for name, problem in skipped[:5])
        raise P2VError(f"No shape in {provenance.source} could be read.{reasons}")
    classes, labels = _classes(shapes, source)
    sizes, keys = (np.array([shape[column] for shape in shapes]) for column in ("size", "key"))
    parts, class_parts = _parts(shapes, labels, classes, source)
    if options.labels and not parts:
        raise P2VError(
            f"No file has a label per point in {options.labels}. For a label per file, use a folder per class."
        )
    labelled = np.array([bool(shape["parts"]) for shape in shapes]) if len(classes) < 2 else labels >= 0
    splits, drawn = _splits([shape["split"] for shape in shapes], labels, keys, labelled)
    notes = source.notes + _notes(shapes, splits, drawn) + _separate(shapes, splits, keys, source.published)
    benchmark = source.layout if source.layout and _is_complete(source, splits, sizes, notes) else None
    schema = Schema(classes, parts, class_parts, options.up, options.pool, benchmark)
    target = scratch / "store.h5"
    with replacing(target) as temporary:
        content = _join(shards, int(sizes.sum()), bool(parts), temporary)
        members = {name: rows.tolist() for name, rows in splits.items()}
        fingerprint = digest([content, vars(schema), labels.tolist(), members])
        provenance = dataclasses.replace(
            provenance, fingerprint=fingerprint, split_is_drawn=drawn, skipped=skipped, notes=notes
        )
        with temporary.open("rb+") as raw, h5py.File(raw, "r+") as file:
            write_index(file, schema, provenance, [shape["name"] for shape in shapes], sizes, labels, keys, splits)
    return target, schema


def _join(shards: list[_Shard], total: int, with_parts: bool, path: Path) -> str:
    """Write the large arrays, and return their hash."""
    hashed, start = hashlib.sha256(), 0
    # Through a Python file, a full disk is an ordinary OSError.
    with path.open("wb+") as raw, h5py.File(raw, "w") as file, track("Writing", total, "points") as advance:
        points = file.create_dataset("points", (total, 3), "<f4")
        parts = file.create_dataset("parts", (total,), "<i4") if with_parts else None
        for shard in shards:
            with np.load(shard.stem.with_suffix(".npz")) as arrays:
                block, block_parts = np.ascontiguousarray(arrays["points"]), arrays["parts"]
            span = slice(start, start + len(block))
            points[span] = block
            if parts is not None:
                parts[span] = block_parts if len(block_parts) else np.full(len(block), UNLABELLED, np.int32)
            hashed.update(block.tobytes() + block_parts.tobytes())
            start += len(block)
            advance(len(block), "")
    return hashed.hexdigest()


def _classes(shapes: list[dict[str, Any]], source: Source) -> tuple[list[str], np.ndarray]:
    def name(label: Any) -> str | None:
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, int) and source.classes:
            if not 0 <= label < len(source.classes):
                raise P2VError(f"Label {label} is not one of the {len(source.classes)} classes of {source.layout}.")
            return source.classes[label]
        return None if label is None else str(label)

    spellings: dict[str, str] = {}  # train/Chair and test/chair are one class
    names = [name(shape["label"]) for shape in shapes]
    names = [name and spellings.setdefault(plain_class(name), name) for name in names]
    present = {name for name in names if name is not None}
    extra = sorted(present - set(source.classes), key=lambda name: (len(name) * name.isdecimal(), name))
    classes = source.classes + extra
    positions = {name: number for number, name in enumerate(classes)}
    return classes, np.array([-1 if name is None else positions[name] for name in names])


def _parts(
    shapes: list[dict[str, Any]], labels: np.ndarray, classes: list[str], source: Source
) -> tuple[list[int], list[list[int]]]:
    if source.layout == "shapenetpart":
        schema = catalog.schema(source.layout)
        return schema.parts, schema.class_parts
    per_class: list[set[int]] = [set() for _ in range(max(len(classes), 1))]
    for shape, label in zip(shapes, labels):
        per_class[max(label, 0)].update(shape["parts"])
    parts = sorted(set().union(*per_class))
    return parts, [np.searchsorted(parts, sorted(own or parts)).tolist() for own in per_class if parts]


def _splits(
    given: list[str | None], labels: np.ndarray, keys: np.ndarray, labelled: np.ndarray
) -> tuple[dict[str, np.ndarray], bool]:
    names = np.array([name or "train" for name in given], object)
    for name in ("val", "test"):
        if labelled.any() and not labelled[names == name].any():  # nothing there can be scored
            names[names == name] = "train"
    if "test" not in names:  # then the validation split is scored, and chooses nothing
        names[names == "val"] = "test"
    drawn = bool(labelled.any()) and set(names) == {"train"}
    if drawn:
        names[labelled] = np.where(held_out(labels[labelled], keys[labelled], TEST_SHARE), "test", "train")
    return {name: np.flatnonzero(names == name) for name in sorted(set(names))}, drawn


def _notes(shapes: list[dict[str, Any]], splits: dict[str, np.ndarray], drawn: bool) -> list[str]:
    dropped: Counter[str] = Counter()
    for shape in shapes:
        dropped.update(shape["dropped"])
    notes = [f"Points dropped: {', '.join(f'{n:,} {why}' for why, n in dropped.items())}."] if dropped else []
    if drawn and "test" in splits:
        notes.append(f"No test split was given, so {len(splits['test']):,} shapes are held out, evenly by class.")
    return notes


def _separate(
    shapes: list[dict[str, Any]], splits: dict[str, np.ndarray], keys: np.ndarray, published: bool
) -> list[str]:
    """Leave a shape only in the last split that has it, and say so. A benchmark stays as published."""
    notes = []
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        if first not in splits or second not in splits:
            continue
        leaked = np.isin(keys[splits[first]], keys[splits[second]])
        if leaked.any():
            one = splits[first][leaked][0]
            twin = splits[second][keys[splits[second]] == keys[one]][0]
            outcome = "as published" if published else f"so they are left out of {first}"
            notes.append(
                f"{leaked.sum():,} of the {first} shapes also occur in {second}, {outcome}: "
                f"{shapes[twin]['name']} is identical to {shapes[one]['name']}."
            )
            if not published:
                splits[first] = splits[first][~leaked]
    return notes


def _is_complete(source: Source, splits: dict[str, np.ndarray], sizes: np.ndarray, notes: list[str]) -> bool:
    entry = catalog.entries()[source.layout or ""]
    found = [count(splits, side) for side in ("train", "test")]
    points = entry.get("points", 0)
    if "sizes" not in entry or (found == entry["sizes"] and sizes.min() >= points):
        return "sizes" in entry
    ours, theirs = ("{:,} / {:,} shapes".format(*counts) for counts in (found, entry["sizes"]))
    if sizes.min() < points:
        ours, theirs = f"{ours} of {sizes.min():,} points", f"{theirs} of {points:,}"
    notes.append(
        f"Not the published {source.layout}: {ours}, not {theirs}. Scores are not comparable with the paper's."
    )
    return False
