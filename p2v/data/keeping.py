"""From a manifest to a store. Only new and changed files are read, into shards that survive an interruption."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data.files.cleaning import Cloud
from p2v.data.files.manifest import Entry, Manifest, stamp
from p2v.data.files.options import FileOptions
from p2v.data.files.parts import UNLABELLED
from p2v.data.files.reading import Shape, in_ranges, read
from p2v.data.files.signatures import LENGTH
from p2v.data.files.tally import Tally
from p2v.data.files.workers import in_groups, in_parallel
from p2v.data.joining import Record, join
from p2v.data.store import Provenance, Store, write_index
from p2v.errors import P2VError
from p2v.files import digest, replacing
from p2v.progress import track

Readings = dict[str, list[Record]]  # by `_reading_id`
Arrays = dict[str, np.ndarray]  # what a shape has for each point
Stored = tuple[Arrays, np.ndarray]  # with its signature
BLOCK_POINTS = 1 << 20
_PER_POINT = ("points", "parts", "values")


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
            tally.add_shape(record["dropped"], record["facts"], record["unused"])
        elif record["clutter"]:
            tally.add_clutter(record["name"])
    choices = list(dict.fromkeys(name for shape in shapes for name in shape["choices"]))[:12]
    with_parts, sizes = any(shape["parts"] for shape in shapes), np.array([shape["size"] for shape in shapes])
    if (column := provenance.options.get("labels")) and not with_parts:
        others = (
            f"Their columns are {', '.join(choices)}" if choices else "For a label per file, use a folder per class"
        )
        raise P2VError(f"No file has a label per point in {column}. {others}.")

    declined = [shape["name"] for shape in shapes if any(map(str.isdecimal, shape["choices"]))]
    if provenance.effective.get("guess_labels") and with_parts and len(declined) > len(shapes) / 5:
        raise P2VError(
            f"The last column looks like part labels in some files, but not in {declined[0]} and others. "
            "If it is the label, pass --labels with its number."
        )

    target = scratch / "store.h5"
    # Through a Python file, a full disk is an ordinary OSError.
    with replacing(target) as temporary, temporary.open("wb+") as raw, h5py.File(raw, "w") as file:
        stored = (fetch(key, record) for key in entries for record in readings[key] if not record["problem"])
        content, signatures = _write_points(file, stored, int(sizes.sum()), with_parts)
        metres = np.array([shape["metres"] for shape in shapes], np.float64)
        joined = join(shapes, signatures, metres, manifest, FileOptions(**provenance.effective))
        schema = joined.schema
        sized = [metres.tolist()] if schema.units else []
        members = {name: rows.tolist() for name, rows in joined.splits.items()}
        provenance = dataclasses.replace(
            provenance,
            fingerprint=digest([content, schema.essentials(), joined.labels.tolist(), members, *sized]),
            split_is_drawn=joined.split_is_drawn,
            skipped=skipped,
            label_choices=choices,
            unused=tally.unused_by_all(),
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
            "metres": metres,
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
            return earlier.cloud(record["row"]), earlier.signatures[record["row"]]
        shard = arrays(shard_of[key])
        span = slice(*shard["offsets"][record["row"] : record["row"] + 2])
        return {name: shard[name][span] for name in _PER_POINT if name in shard}, shard["signatures"][record["row"]]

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
            clouds += [dataclasses.replace(shape.cloud, surface=None)] if shape.cloud else []
    arrays: Any = _concatenated([cloud.arrays() for cloud in clouds], any(cloud.parts is not None for cloud in clouds))
    with replacing(shard.with_suffix(".npz")) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            **arrays,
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
    measured = {"key": cloud.identity.key, "metres": cloud.metres, "moments": _moments(cloud), "unused": cloud.unused}
    return record | placed | found | measured


def _moments(cloud: Cloud) -> list[list[float]]:
    """The mean of each further input, and of its square."""
    if cloud.values is None:
        return []
    values = np.ma.masked_invalid(cloud.values.astype(np.float64))
    return [np.ma.filled((values**power).mean(0), np.nan).tolist() for power in (1, 2)]


def _concatenated(shapes: list[Arrays], with_parts: bool) -> Arrays:
    names = [name for name in ("points", "values") if shapes and name in shapes[0]]
    arrays: Arrays = {name: np.ascontiguousarray(np.concatenate([shape[name] for shape in shapes])) for name in names}
    if with_parts:
        parts = [shape["parts"] if "parts" in shape else np.full(len(shape["points"]), UNLABELLED) for shape in shapes]
        arrays["parts"] = np.concatenate(parts, dtype=np.int32, casting="same_kind")
    return arrays


def _write_points(file: h5py.File, shapes: Iterator[Stored], total: int, with_parts: bool) -> tuple[str, np.ndarray]:
    """Write the large arrays. Returns their hash, and the signatures."""
    hashed, signatures, start, end = hashlib.sha256(), [], 0, 0
    block: list[Arrays] = []
    with track("Writing", total, "points") as advance:
        for arrays, signature in shapes:
            block.append(arrays)
            signatures.append(signature.copy())
            end += len(arrays["points"])
            if end - start < BLOCK_POINTS and end < total:
                continue
            for name, array in _concatenated(block, with_parts).items():
                file.require_dataset(name, (total, *array.shape[1:]), array.dtype)[start:end] = array
                hashed.update(array.data)
            advance(end - start, "")
            block, start = [], end
    return hashed.hexdigest(), np.array(signatures, np.float32).reshape(-1, LENGTH)
