"""After a fine-tuning: judging it on shapes that it has not seen, by cross-validation where labels are few."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from p2v import distributed
from p2v.data.batches import collate, steps_per_epoch, to_device
from p2v.data.splits import Splits, Subset
from p2v.files import replacing
from p2v.hardware import Hardware
from p2v.settings import Settings
from p2v.tasks.task import Task
from p2v.tasks.trust import KNOWN_SHAPES, Trust, reach_of, strangeness
from p2v.training.loop import Trainer
from p2v.training.run import Run

HELD_OUT_SHAPES = 1000  # enough to settle two numbers
NOISE_CLOUDS = 96
FOLDS = ".folds"  # within a run's folder, until it is finished


def trust_from_split(task: Task, data: Splits, hardware: Hardware) -> Trust:
    """Neither of its numbers changes which answer is given, so a test split may settle them."""
    known, held = _known(task, data.train, hardware), (data.val or data.test).at_most(HELD_OUT_SHAPES)
    if not held:
        return Trust(known, _noise(task, hardware), reach_of(strangeness(known, known, among_themselves=True)))
    outputs, features = task.outputs_and_features(held, hardware)
    return Trust(known, _noise(task, hardware), reach_of(strangeness(features, known)), task.temperature(held, outputs))


def trust_from_folds(
    task: Task, data: Splits, hardware: Hardware, run: Run, fresh: Callable[[Settings], Task]
) -> Trust:
    """Train once more for each fold, without it. A finished fold is kept, so a stopped run loses none."""
    found = torch.cat(list(_fold_results(task.settings, data, hardware, run.folder / FOLDS, fresh)))
    found = found[np.argsort(np.concatenate(data.folds))]
    outputs, known = found[:, 1:].contiguous(), _known(task, data.train, hardware)
    return Trust(known, _noise(task, hardware), reach_of(found[:, 0]), task.temperature(data.train, outputs), outputs)


def forget_folds(run: Run) -> None:
    shutil.rmtree(run.folder / FOLDS, ignore_errors=True)


def _fold_results(
    settings: Settings, data: Splits, hardware: Hardware, folder: Path, fresh: Callable[[Settings], Task]
) -> Iterator[Tensor]:
    """For each fold, a row per shape: its strangeness, then the model's outputs."""
    steps = settings.train.epochs * steps_per_epoch(len(data.train), settings.train.batch_size)
    for number, rows in enumerate(data.folds, 1):
        run = Run(folder / f"fold {number} of {len(data.folds)}")
        if not distributed.from_first((result := run.folder / "held-out.pt").exists):
            train = data.train[np.setdiff1d(np.arange(len(data.train)), rows)]
            epochs = max(1, round(steps / steps_per_epoch(len(train), settings.train.batch_size)))
            trainer = Trainer(
                fresh(settings.resized(epochs)), dataclasses.replace(data, train=train), run, hardware, []
            )
            trainer.fit(lambda share: None)
            outputs, features = trainer.task.outputs_and_features(data.train[rows], hardware)
            distances = strangeness(features, _known(trainer.task, train, hardware))
            if distributed.rank() == 0:
                with replacing(result) as temporary:
                    torch.save(torch.column_stack([distances.float(), outputs]), temporary)
        yield distributed.from_first(lambda: torch.load(result, weights_only=True))


@torch.no_grad()
def _noise(task: Task, hardware: Hardware) -> Tensor:
    """The features of random points in boxes and bells of several proportions, few points and many."""
    draws, data, clouds = np.random.default_rng(0), task.settings.data, []
    for number, count in enumerate(np.geomspace(64, 2 * data.points, NOISE_CLOUDS).astype(int)):
        points = draws.normal(size=(count, 3)) if number % 2 else draws.uniform(-1, 1, (count, 3))
        points *= draws.uniform(0.3, 1, 3) if number % 4 > 1 else 1
        values = {"values": np.zeros((count, task.backbone.channels - 3), np.float32)} if task.schema.use else {}
        clouds.append({"points": points.astype(np.float32), **values})
    pieces = (collate(clouds[start : start + 8], [1] * 8, data.points) for start in range(0, NOISE_CLOUDS, 8))
    features = [task.eval().embedding(task.view(to_device(piece, hardware.device))) for piece in pieces]
    return torch.cat(features)[:, : 2 * task.backbone.dim].half().cpu()


def _known(task: Task, shapes: Subset, hardware: Hardware) -> Tensor:
    """Rare classes come first, so that none is lost."""
    shapes = shapes[np.random.default_rng(0).permutation(len(shapes))]
    by_class = np.argsort(shapes.labels, kind="stable")
    place_in_class = np.arange(len(shapes)) - np.searchsorted(shapes.labels[by_class], shapes.labels[by_class])
    chosen = by_class[np.argsort(place_in_class, kind="stable")[:KNOWN_SHAPES]]
    return task.outputs_and_features(shapes[np.sort(chosen)], hardware)[1].half()
