"""Tiny data in the layouts of the benchmarks."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
from helpers import save

RANDOM = np.random.default_rng(0)


def points(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def hdf5(path, labels, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update({"data": points(len(labels), 80, 3), "label": labels, **more})


def modelnet40(root, train=12, test=6):
    for split, count in (("train", train), ("test", test)):
        labels = (np.arange(count) % 3).astype(np.uint8)[:, None]
        hdf5(root / f"modelnet40_ply_hdf5_2048/ply_data_{split}0.h5", labels, normal=points(count, 80, 3))


def resampled(root):
    for split, shapes in (("train", ["night_stand_0001", "bed_0001"]), ("test", ["bed_0002"])):
        write(root / f"modelnet40_{split}.txt", "\n".join(shapes))
        for shape in shapes:
            write(
                root / shape[:-5] / f"{shape}.txt",
                "\n".join(",".join(map(str, row)) for row in points(80, 6)),
            )


def scanobjectnn(root):
    for folder, suffix, count in (
        ("main_split", "", 8),
        ("main_split_nobg", "", 9),
        ("main_split", "_augmentedrot_scale75", 10),
        ("split1", "", 3),
    ):
        for split, size in (("training", count), ("test", 4)):
            labels = np.arange(size, dtype=np.int32) % 2 * 10
            hdf5(
                root / f"h5_files/{folder}/{split}_objectdataset{suffix}.h5",
                labels,
                mask=np.zeros((size, 80), np.int32),
            )


def shapenet55(root):
    names = [
        "04379243-.npy",
        "03001627-u6028f63e-4111.npy",
        *(f"02691156-{number:032}.npy" for number in range(8)),
    ]
    for name in names:
        save(root / "ShapeNet55/shapenet_pc" / name, points(100, 3).astype(float))
    write(root / "train.txt", "\n".join(names[:8]))
    write(root / "test.txt", "\n".join(names[8:]))


def shapenetpart(root):
    root = root / "shapenetcore_partanno_segmentation_benchmark_v0_normal"
    write(root / "synsetoffset2category.txt", "Bag\t02773838\nTable\t04379243\n")
    for split, numbers in (("train", [0, 1, 2]), ("val", [2, 3]), ("test", [4, 5])):
        shapes = [(synset, first, n) for synset, first in (("02773838", 4), ("04379243", 47)) for n in numbers]
        write(
            root / f"train_test_split/shuffled_{split}_file_list.json",
            json.dumps([f"shape_data/{s}/{n}" for s, _, n in shapes]),
        )
        for synset, first, number in shapes:
            size = 50 + 10 * number
            save(
                root / f"{synset}/{number}.txt",
                np.column_stack([points(size, 6), first + np.arange(size) % 2]),
            )


def fewshot(root, way=2, shot=3, folds=2):
    for fold in range(folds):
        content = {
            split: [(points(80, 6), label, np.int32(7 + fold + label)) for label in range(way) for _ in range(count)]
            for split, count in (("train", shot), ("test", 4))
        }
        write(root / f"ModelNetFewshot/{way}way_{shot}shot/{fold}.pkl", pickle.dumps(content))


def everything(root):
    """Like the data/ folder of the authors' code."""
    for make in (modelnet40, scanobjectnn, shapenetpart, fewshot):
        make(root)
    shapenet55(root / "ShapeNet55-34")
    resampled(root / "ModelNet/modelnet40_normal_resampled")
    return root
