import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from p2v import recipe, tasks
from p2v.cli import app
from p2v.data import generated
from p2v.data.files.listing import list_shapes
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import read
from p2v.data.schema import Schema

ROOT = Path(__file__).parent.parent
TOY_SETTINGS = {
    "data.points": 64,
    "model.dim": 16,
    "model.depth": 3,
    "model.heads": 2,
    "model.tokenizer_width": 8,
    "model.patches": 8,
    "model.patch_size": 8,
    "train.batch_size": 8,
}
TOY = [word for key, value in TOY_SETTINGS.items() for word in ("--set", f"{key}={value}")]
TEACHER = ["--set", "teacher.target_layers=2"]  # for the recipes at the paper's size, which average six
TOY_SCHEMA = Schema(["a", "b", "c"], [0, 1, 2, 5], [[0, 1], [2], [1, 3]], "y")
EVERY_TASK = ["point2vec", "data2vec-pc", "point2vec-fast", "point-mae", "modelnet40", "shapenetpart"]


def toy_settings(name, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return (
        recipe.load(name).settings().replace({**TOY_SETTINGS, "head.width": 16, "teacher.target_layers": 2, **changes})
    )


def exact_task(name, **changes):
    """In float64, with nothing dropped at random."""
    quiet = {"model__drop_path": 0, "model__attention_dropout": 0, "head__dropout": 0}
    task = tasks.build(toy_settings(name, **quiet, **changes), TOY_SCHEMA)
    torch.manual_seed(0)
    for weight in task.parameters():  # negative BatchNorm scales, and a teacher unlike the student
        weight.data += torch.randn_like(weight) * (1 if weight.ndim == 1 else 0.1)
    return task.double()


def toy_batch(clouds=8, points=80, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "points": torch.randn(clouds, points, 3, generator=generator),
        "count": torch.full((clouds,), points),
        "label": torch.randint(3, (clouds,), generator=generator),
        "parts": torch.randint(3, (clouds, points), generator=generator, dtype=torch.int32),
    }


def within_memory(function, clouds):
    """`function`, on a card that runs out of memory at the end of a larger batch."""

    def limited(*inputs):
        result = function(*inputs)
        if len(inputs[-1]["points"]) > clouds:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return result

    return limited


def p2v(*words, status=0):
    """Run a command in this process."""
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def p2v_json(*words, status=0):
    return json.loads(p2v(*words, "--json", status=status).stdout)


def scores_on(run, *options):
    """Those of `p2v eval`, without the names and last digits in its list of mistakes."""
    scores = p2v_json("eval", run, "--data", *options)
    return scores | {"mistakes": sorted((entry["label"], entry["predicted"]) for entry in scores["mistakes"])}


def refusal(*words):
    """The message of a command that must fail."""
    return p2v(*words, status=1).stderr


def start(*words, **options):
    """Run a command in a process of its own."""
    command = [sys.executable, "-m", "p2v", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def read_one(path, content=None, **options):
    """The shape in a file, as every command reads it."""
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    (entry,) = list_shapes([Path(path)], None, FileOptions()).entries
    (shape,) = read(dataclasses.replace(entry, options=FileOptions(**{"points": 512, "aligned": True, **options})))
    return shape


def weights(run):
    return torch.load(Path(run) / "checkpoint.pt", weights_only=True)["weights"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def cloud(name="chair", number=0, points=200):
    return generated.generate(name, number, points)[:, :3].astype(np.float64)


def turn(seed):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    return rotation * np.linalg.det(rotation)


def save(path, array):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array) if path.suffix == ".npy" else np.savetxt(path, array)
    return path
