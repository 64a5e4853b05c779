"""The layouts of the benchmarks, recognised by their marker files wherever they lie."""

import dataclasses
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from p2v.data.benchmarks import catalog
from p2v.data.files.manifest import Entry, Manifest
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError

Index = dict[str, list[Path]]  # file name -> where such files lie


def recognise(files: list[Path]) -> list[Manifest]:
    index: Index = defaultdict(list)
    for path in files:
        index[path.name].append(path)
    layouts = (_modelnet_hdf5, _modelnet_resampled, _fewshot, _scanobjectnn, _shapenetpart, _shapenet)
    return [manifest for layout in layouts for manifest in layout(dict(index)) if manifest.entries]


def _matching(index: Index, pattern: str) -> list[tuple[re.Match[str], Path]]:
    compiled = re.compile(pattern)
    return [(match, path) for name in sorted(index) if (match := compiled.fullmatch(name)) for path in index[name]]


def _lines(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _benchmark(
    name: str, entries: list[Entry], classes: list[str] | None = None, labels: str | None = None
) -> Manifest:
    options = FileOptions(up="y", aligned=True, labels=labels)
    entries = [dataclasses.replace(entry, options=options, published=True) for entry in entries]
    return Manifest(entries, name, classes or catalog.labels(name)["classes"])


def stated_by_folder(folder: Path, names_in: Callable[[Path], set[str]]) -> FileOptions:
    """ModelNet's folders of meshes are z-up. The path tells, so a file reads the same alone as with the rest."""
    real = Path(os.path.realpath(folder))
    name, side = (real.parent.name, real.name) if real.name in ("train", "test") else (real.name, real.parent.name)
    if side not in ("train", "test") or name not in catalog.labels("modelnet40")["classes"]:
        return FileOptions()
    pattern = re.compile(rf"{name}_\d{{4}}\.off")
    return FileOptions(up="z", aligned=True) if any(map(pattern.fullmatch, names_in(folder))) else FileOptions()


def as_modelnet(manifest: Manifest) -> Manifest:
    """A folder of nothing but ModelNet's meshes, with classes and splits, is a release of that benchmark."""
    meshes = [entry for entry in manifest.entries if not entry.among]
    if not meshes or not all(entry.options.up and entry.split and entry.label for entry in meshes):
        return manifest
    layout = f"modelnet{10 if len({entry.label for entry in meshes}) <= 10 else 40}-meshes"
    return dataclasses.replace(manifest, entries=meshes, layout=layout)


def _modelnet_hdf5(index: Index) -> Iterator[Manifest]:
    shards = _matching(index, r"ply_data_(train|test)\d+\.h5")
    for folder in sorted({path.parent for _, path in shards}):
        if (folder / "all_object_categories.txt").exists():
            continue  # ShapeNetPart's HDF5 release, which is read as plain stacks
        splits = {path.name: match[1] for match, path in shards if path.parent == folder}
        for split in ("train", "test"):  # so that a missing shard is noticed
            listed = folder / f"{split}_files.txt"
            splits |= {Path(line).name: split for line in (_lines(listed) if listed.exists() else [])}
        names = folder / "shape_names.txt"
        entries = [Entry(folder / name, name, split) for name, split in splits.items()]
        classes = _lines(names) if names.exists() else []
        is_modelnet = set(classes) <= set(catalog.labels("modelnet40")["classes"])
        yield _benchmark("modelnet40", entries, classes) if is_modelnet else Manifest(entries, classes=classes)


def _modelnet_resampled(index: Index) -> Iterator[Manifest]:
    entries = []
    for split in ("train", "test"):
        for listed in index.get(f"modelnet40_{split}.txt", [])[:1]:
            for shape in _lines(listed):
                label = shape.rpartition("_")[0]
                entries.append(Entry(listed.parent / label / f"{shape}.txt", f"{label}/{shape}.txt", split, label))
    if not any(entry.path.exists() for entry in entries):
        caches = _matching(index, r"modelnet40_(train|test)_8192pts_fps\.dat")
        entries = [Entry(path, path.name, match[1]) for match, path in caches]
    yield _benchmark("modelnet40-resampled", entries)


def _fewshot(index: Index) -> Iterator[Manifest]:
    entries = [
        Entry(path, f"{path.parent.name}/{path.name}", catalog.fold_name(int(size[1]), int(size[2]), int(fold[1])))
        for fold, path in _matching(index, r"(\d+)\.pkl")
        if (size := re.fullmatch(r"(\d+)way_?(\d+)shot", path.parent.name))
    ]
    yield _benchmark("modelnet40-fewshot", entries)


def _scanobjectnn(index: Index) -> Iterator[Manifest]:
    variants = [
        ("obj_bg", "main_split", ""),
        ("obj_only", "main_split_nobg", ""),
        ("pb_t50_rs", "main_split", "_augmentedrot_scale75"),
    ]
    for variant, folder, suffix in variants:
        found = _matching(index, rf"(train|test)(?:ing)?_objectdataset{suffix}\.h5")
        loose = [path for _, path in found if not re.match(r"main_split|split\d", path.parent.name)]
        if loose and not suffix and len(loose) == len(found):
            raise P2VError(
                f"{loose[0].name} is either OBJ-BG or OBJ-ONLY; only its folder tells. "
                "Put it in main_split/ or main_split_nobg/."
            )
        paths = {match[1]: path for match, path in found if path.parent.name == folder or (suffix and path in loose)}
        yield _benchmark(f"scanobjectnn-{variant}", [Entry(path, path.name, split) for split, path in paths.items()])


def _shapenetpart(index: Index) -> Iterator[Manifest]:
    known = catalog.labels("shapenetpart")
    names = dict(zip(known["synsets"], known["classes"]))
    for marker in index.get("synsetoffset2category.txt", []):
        root, entries = marker.parent, []
        if any(root.glob("*/points_label")):
            raise P2VError(
                f"{root} is ShapeNetPart without normals. Get the v0_normal release: p2v data download shapenetpart"
            )
        for split, lists in (("train", ("train", "val")), ("test", ("test",))):  # the paper trains on both
            paths = [root / "train_test_split" / f"shuffled_{name}_file_list.json" for name in lists]
            try:
                shapes = {tuple(entry.split("/")[-2:]) for path in paths for entry in json.loads(path.read_bytes())}
                for synset, shape in sorted(shapes):
                    entries.append(Entry(root / synset / f"{shape}.txt", f"{synset}/{shape}.txt", split, names[synset]))
            except (OSError, ValueError, KeyError):
                raise P2VError(
                    f"The lists in {root}/train_test_split are missing or damaged. Unpack them again."
                ) from None
        yield _benchmark("shapenetpart", entries, labels="7")


def _shapenet(index: Index) -> Iterator[Manifest]:
    known = catalog.labels("shapenet55")
    names = dict(zip(known["synsets"], known["classes"]))
    splits: dict[str, str] = {}
    for split in ("train", "test"):
        # Point-MAE's folder also has the shorter lists of ShapeNet-34.
        lists = [lines for path in index.get(f"{split}.txt", []) if (lines := _lines(path)) and ".npy" in lines[0]]
        longest: list[str] = max(lists, key=len, default=[])
        splits |= {line: split for line in sorted(longest) if line[:8] in names}
    clouds = {path.name: path for _, path in _matching(index, r"\d{8}-.*\.npy") if path.name[:8] in names}
    if clouds and not splits:
        raise P2VError(f"ShapeNet55 comes without its split lists. {catalog.entries()['shapenet55']['manual']}.")
    if clouds:
        folder = next(iter(clouds.values())).parent
        entries = [
            Entry(clouds.get(name, folder / name), name, split, names[name[:8]]) for name, split in splits.items()
        ]
        yield _benchmark("shapenet55", entries)
    meshes = []
    for path in index.get("model_normalized.obj", []):
        synset, shape = path.parent.parent.parent.name, path.parent.parent.name
        if synset in names:
            meshes.append(Entry(path, f"{synset}/{shape}", splits.get(f"{synset}-{shape}.npy"), names[synset]))
    yield _benchmark("shapenetcore", meshes)
