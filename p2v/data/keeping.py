"""From a manifest to a store. Only new and changed files are read, into shards that survive an interruption."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from p2v.data.files.cleaning import Cloud
from p2v.data.files.manifest import Entry, Manifest, stamp
from p2v.data.files.parts import UNLABELLED
from p2v.data.files.reading import Shape, in_ranges, read
from p2v.data.files.signatures import LENGTH
from p2v.data.files.tally import Tally
from p2v.data.files.workers import in_groups, in_parallel
from p2v.data.joining import Record, join
from p2v.data.schema import Schema
from p2v.data.store import Provenance, Store, write_index
from p2v.errors import P2VError
from p2v.files import digest, replacing
from p2v.progress import track

Readings = dict[str, list[Record]]  # by `_reading_id`
Stored = tuple[np.ndarray, np.ndarray | None, np.ndarray]  # a shape's points, part labels and signature
BLOCK_POINTS = 1 << 20


def build(manifest: Manifest, provenance: Provenance, earlier: Store | None, scratch: Path) -> Path:
    """Write a store inside `scratch`, taking from an earlier one of the same source what has not changed."""
    entries = {_reading_id(part): part for entry in manifest.entries for part in in_ranges(entry)}
    readings, fetch = _gather(entries, earlier, scratch)
    records = [record for key in entries for record in readings[key]]
    shapes = [record for record in records if not record["problem"]]
    skipped = [(record["name"], record["problem"]) for record in records if record["problem"] and not record["clutter"]]
    if not shapes:
        reasons = "".join(f"\n  {record['name']} {record['problem']}" for record in records[:5])
        raise P2VError(f"No shape in {provenance.source} could be read.{reasons}")
    tally = Tally()
    tally.add_left_out(manifest.left_out)
    for record in records:
        if not record["problem"]:
            tally.add_shape(record["dropped"], record["facts"])
        elif record["clutter"]:
            tally.add_clutter(record["name"])
    choices = list(dict.fromkeys(name for shape in shapes for name in shape["choices"]))[:12]
    with_parts, sizes = any(shape["parts"] for shape in shapes), np.array([shape["size"] for shape in shapes])
    if (column := provenance.options.get("labels")) and not with_parts:
        others = (
            f"Their columns are {', '.join(choices)}" if choices else "For a label per file, use a folder per class"
        )
        raise P2VError(f"No file has a label per point in {column}. {others}.")

    target = scratch / "store.h5"
    # Through a Python file, a full disk is an ordinary OSError.
    with replacing(target) as temporary, temporary.open("wb+") as raw, h5py.File(raw, "w") as file:
        stored = (fetch(key, record) for key in entries for record in readings[key] if not record["problem"])
        content, signatures = _write_points(file, stored, int(sizes.sum()), with_parts)
        joined = join(shapes, signatures, manifest)
        up, pool = provenance.effective.get("up"), provenance.effective["points"]
        schema = Schema(joined.classes, joined.parts, joined.class_parts, up, pool, joined.benchmark)
        members = {name: rows.tolist() for name, rows in joined.splits.items()}
        provenance = dataclasses.replace(
            provenance,
            fingerprint=digest([content, vars(schema), joined.labels.tolist(), members]),
            split_is_drawn=joined.split_is_drawn,
            skipped=skipped,
            label_choices=choices,
            notes=tally.lines() + joined.notes,
        )
        for row, shape in enumerate(shapes):
            shape["row"] = row
        texts = {"names": [shape["name"] for shape in shapes], "readings": {key: readings[key] for key in entries}}
        arrays = {
            "offsets": np.concatenate([[0], sizes.cumsum()]),
            "labels": joined.labels,
            "keys": np.array([shape["key"] for shape in shapes]),
            "signatures": signatures,
            **{f"splits/{name}": rows for name, rows in joined.splits.items()},
        }
        write_index(file, schema, provenance, texts, arrays)
    return target


def _reading_id(entry: Entry) -> str:
    """Equal as long as reading the entry would give the same."""
    files = [stamp(entry.path), *([name, *stamp(path)] for name, path in entry.beside)]
    place = [entry.name, entry.split, entry.label, entry.rows, entry.among, entry.published]
    return digest([files, place, entry.options.said()])


def _gather(
    entries: dict[str, Entry], earlier: Store | None, scratch: Path
) -> tuple[Readings, Callable[[str, Record], Stored]]:
    """Every entry's records, and a function that fetches the arrays of one of them."""
    readings = earlier.readings() if earlier else {}
    unread = {key: entry for key, entry in entries.items() if key not in readings}
    keys = iter(unread)
    groups = [{next(keys): entry for entry in group} for group in in_groups(list(unread.values()), 64)]
    jobs = [(scratch / digest(list(group)), group) for group in groups]
    shard_of = {key: shard for shard, group in jobs for key in group}
    with track("Reading", len(unread), "files") as advance:
        for new in in_parallel(_write_shard, jobs):
            readings |= new
            advance(len(new), "")

    @functools.lru_cache(1)
    def arrays(shard: Path) -> dict[str, np.ndarray]:
        with np.load(shard.with_suffix(".npz")) as content:
            return dict(content)

    def fetch(key: str, record: Record) -> Stored:
        if key not in shard_of:
            assert earlier
            return *earlier.cloud(record["row"]), earlier.signatures[record["row"]]
        shard = arrays(shard_of[key])
        span = slice(*shard["offsets"][record["row"] : record["row"] + 2])
        parts = shard["parts"][span] if record["parts"] else None
        return shard["points"][span], parts, shard["signatures"][record["row"]]

    return readings, fetch


def _write_shard(job: tuple[Path, dict[str, Entry]]) -> Readings:
    """Read some files, keep their arrays on disk, and return a record of each shape."""
    shard, entries = job
    if shard.with_suffix(".json").exists():
        return json.loads(shard.with_suffix(".json").read_bytes())
    readings: Readings = {key: [] for key in entries}
    clouds: list[Cloud] = []
    for key, entry in entries.items():
        for shape in read(entry, identify=True):
            readings[key].append(_record(shape, row=len(clouds)))
            clouds += [shape.cloud] if shape.cloud else []
    labelled = any(cloud.parts is not None for cloud in clouds)
    with replacing(shard.with_suffix(".npz")) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            points=np.concatenate([np.zeros((0, 3), np.float32), *(cloud.points for cloud in clouds)]),
            parts=np.concatenate([_or_unlabelled(cloud.parts, cloud.points) for cloud in clouds]) if labelled else [],
            offsets=np.cumsum([0, *(len(cloud.points) for cloud in clouds)]),
            signatures=np.array([cloud.identity.signature for cloud in clouds if cloud.identity]),
        )
    with replacing(shard.with_suffix(".json")) as temporary:
        temporary.write_text(json.dumps(readings))
    return readings


def _record(shape: Shape, row: int) -> Record:
    record = {"name": shape.name, "problem": shape.problem, "clutter": shape.is_clutter}
    if not (cloud := shape.cloud) or not cloud.identity:
        return record
    parts = [] if cloud.parts is None else np.unique(cloud.parts[cloud.parts != UNLABELLED]).tolist()
    placed = {"split": shape.split, "label": shape.label, "row": row, "size": len(cloud.points)}
    found = {"parts": parts, "dropped": cloud.dropped, "facts": cloud.facts, "choices": cloud.label_choices}
    return {**record, **placed, **found, "key": cloud.identity.key}


def _or_unlabelled(parts: np.ndarray | None, points: np.ndarray) -> np.ndarray:
    return np.full(len(points), UNLABELLED, np.int32) if parts is None else parts


def _write_points(file: h5py.File, shapes: Iterator[Stored], total: int, with_parts: bool) -> tuple[str, np.ndarray]:
    """Write the large arrays. Returns their hash, and the signatures."""
    points = file.create_dataset("points", (total, 3), "<f4")
    parts = file.create_dataset("parts", (total,), "<i4") if with_parts else None
    hashed, signatures, start, end = hashlib.sha256(), [], 0, 0
    block: list[Stored] = []
    with track("Writing", total, "points") as advance:
        for shape in shapes:
            block.append(shape)
            signatures.append(shape[2].copy())
            end += len(shape[0])
            if end - start < BLOCK_POINTS and end < total:
                continue
            points[start:end] = joined = np.ascontiguousarray(np.concatenate([own for own, _, _ in block]))
            hashed.update(joined.data)
            if parts is not None:
                parts[start:end] = joined = np.concatenate([_or_unlabelled(labels, own) for own, labels, _ in block])
                hashed.update(joined.data)
            advance(end - start, "")
            block, start = [], end
    return hashed.hexdigest(), np.array(signatures, np.float32).reshape(-1, LENGTH)
