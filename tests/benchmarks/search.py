"""Times a query and --duplicates on a collection padded to any size: python search.py PARTS.npz QUERY COUNT

Every real part is in it twice. The padding is boxes, whose signatures and embeddings are blends of those of the real
parts and of generated shapes, so that they crowd together as real ones do.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def blends(rows, count, draws):
    mixed = np.zeros((count, rows.shape[1]), np.float32)
    for shares in draws.dirichlet([0.5] * 4, count).astype(np.float32).T:
        mixed += shares[:, None] * rows[draws.integers(len(rows), size=count)]
    return mixed


def write_padded(source, target, count):
    import trimesh

    from p2v.data import generated
    from p2v.data.files.signatures import signature

    real, draws, box = dict(np.load(source)), np.random.default_rng(0), trimesh.creation.box()
    extra = count - 2 * len(real["files"])
    sketches = (generated.sketched(family, design) for family in generated.FAMILIES for design in range(30))
    made_up = [signature(sketch.surface(2000, draws)[0].T, handed=False) for sketch in sketches]
    sizes = np.exp(draws.uniform(0, 5, extra))
    padding = {
        **dict.fromkeys(("files", "paths", "versions"), np.char.mod("library/padding/part-%07d.stl", np.arange(extra))),
        "embeddings": blends(real["embeddings"], extra, draws),
        "signatures": blends(np.concatenate([real["signatures"], made_up]), extra, draws),
        "vertices": (box.vertices * draws.uniform(0.1, 1, (extra, 1, 3))).reshape(-1, 3).astype(np.float32),
        "faces": np.tile(box.faces.astype(np.int32), (extra, 1)),
        "millimetres": sizes,
        "sizes": sizes,
    }
    arrays = {name: np.concatenate([real[name], rows, real[name]]) for name, rows in padding.items()}
    for name, each in (("vertex_offsets", 8), ("face_offsets", 12)):
        own = np.diff(real[name])
        arrays[name] = np.concatenate([[0], own, np.full(extra, each), own]).cumsum()
    np.savez(target, **real | arrays)


def timed(*words):
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "p2v", *words, "--json"], stdout=subprocess.PIPE)
    result = json.loads(process.stdout.read())
    return result, f"{time.perf_counter() - started:.1f} s, {os.wait4(process.pid, 0)[2].ru_maxrss / 1e6:.1f} GB"


if __name__ == "__main__":
    source, query, count = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "padded.npz"))
        with ProcessPoolExecutor(1) as apart:  # or its memory would count as the commands'
            apart.submit(write_padded, source, path, int(count)).result()
        print("One query:", timed("search", path, query)[1])
        print("Eleven queries:", timed("search", path, *[query] * 11)[1])
        pairs, cost = timed("search", path, "--duplicates")
        print(f"Duplicates: {cost}, {sum(pair['verdict'] == 'same' for pair in pairs)} the same")
