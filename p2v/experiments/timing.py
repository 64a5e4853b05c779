"""Timing real steps on random points, from stored clouds to updated weights, and estimating whole runs."""

import functools
import itertools
import logging
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from p2v import recipe, tasks
from p2v.data.batches import Batch, steps_per_epoch, to_device
from p2v.data.benchmarks import catalog
from p2v.data.schema import Schema
from p2v.errors import P2VError
from p2v.experiments.resolution import refuse_ignored, resolve, task_of
from p2v.fast.stream import Stream
from p2v.geometry.points import unit_sphere
from p2v.geometry.sampling import farthest_points, random_start
from p2v.hardware import Hardware, keep_freed_memory
from p2v.inference.model import Model
from p2v.progress import track
from p2v.settings import Settings
from p2v.training.checkpoint import Checkpoint
from p2v.training.step import Step

RECIPES = {
    "pretrain": "point2vec",
    "modelnet40": "modelnet40",
    "scanobjectnn": "scanobjectnn",
    "shapenetpart": "shapenetpart",
    "predict": "modelnet40",
    "fps": "point2vec",
}


def work_of(settings: Settings, training_shapes: int, test_shapes: int) -> float:
    """A whole run's arithmetic, roughly, to compare runs by: a trained cloud costs three scored ones."""
    train, every = settings.train, settings.eval.every_epochs
    trained = train.epochs * steps_per_epoch(training_shapes, train.batch_size) * min(train.batch_size, training_shapes)
    scorings = train.epochs / max(1, round(every)) if every else 1
    per_scoring = test_shapes if tasks.kind_of(settings).targets else min(training_shapes, 3000)  # the probe's
    return _forward_work(settings) * (3 * trained + scorings * per_scoring + (settings.eval.votes - 1) * test_shapes)


def _forward_work(settings: Settings) -> float:
    """Multiplications per cloud."""
    model = settings.model
    tokenizer = model.patch_size * model.tokenizer_width * (6 * model.tokenizer_width + 4 * model.dim)
    head = 2 * settings.data.points * (2 * settings.head.width) ** 2 if tasks.kind_of(settings).labels_points else 0
    return model.patches * (tokenizer + 12 * model.depth * model.dim**2) + head


def work_per_second(settings: Settings, hardware: Hardware) -> float:
    """From a few real steps. Compiling would take minutes, so on a card this is a lower bound."""
    settings = settings.replace({"machine.compile": False})
    job = Job("estimate", settings, min(settings.train.batch_size, 128 if hardware.cuda else 16), hardware)
    workload, seconds = job.workload(), [0.0]
    for _ in range(job.warm_up_steps):
        workload()
    while sum(seconds) < 0.5 and len(seconds) < 20:
        seconds.append(job.seconds(workload))
    return 3 * _forward_work(settings) * job.batch_size / statistics.median(seconds[1:])


def _prediction(model: Model, batch: Batch) -> Callable[[], object]:
    """One batch among many."""

    def answers(part: slice) -> list[Any]:
        return model.task.answers(model.task.view({name: rows[part] for name, rows in batch.items()}), [], None)

    return functools.partial(Stream(model.hardware, in_order=False).rows, answers, len(batch["points"]))


@dataclass(frozen=True)
class Job:
    name: str
    settings: Settings
    batch_size: int
    hardware: Hardware

    @classmethod
    def named(
        cls, name: str, hardware: Hardware, recipe_name: str | None, changes: dict[str, Any], batch_size: int | None
    ) -> "Job":
        chosen = (recipe.load(recipe_name) if recipe_name else recipe.shipped(RECIPES[name])).changed(changes)
        refuse_ignored(chosen)
        settings = resolve(chosen, None)
        if name == "predict" and task_of(chosen).targets != "classes":
            raise P2VError("The predict job needs a classification recipe.")
        size = batch_size or min(settings.train.batch_size, 512 if hardware.cuda else 32)
        return cls(name, settings, size, hardware)

    @property
    def stored_points(self) -> int:
        """As in the recipe's benchmark."""
        entry = catalog.entries().get(self.settings.data.name, {})
        return max(entry.get("points", 2048), self.settings.data.points)

    @property
    def warm_up_steps(self) -> int:
        return 6 if self.hardware.cuda else 2  # past compiling and capturing, or packing

    def workload(self) -> Callable[[], object]:
        size = (self.batch_size, self.stored_points)
        settings = self.settings.replace({"train.frozen_epochs": 0})
        batch = {
            "points": unit_sphere(torch.randn(*size, 3)),
            "count": torch.full(size[:1], self.stored_points),
            "label": torch.randint(15, size[:1]),
        }
        segments = tasks.kind_of(settings).labels_points
        batch |= {"parts": torch.randint(50, size, dtype=torch.int32)} if segments else {}
        batch = to_device(batch, self.hardware.device)
        if self.name == "fps":
            return lambda: farthest_points(batch["points"], settings.data.points, random_start(batch["points"]))
        schema: Schema = catalog.schema("shapenetpart" if segments else "modelnet40")
        task = tasks.build(settings, schema)
        if self.name == "predict":
            model = Model(Checkpoint(settings, schema, task.state_dict(), []), self.hardware, "bench")
            return _prediction(model, batch)
        step, numbers = Step(task, self.hardware, steps_per_epoch=10**6), itertools.count()
        return lambda: step(batch, next(numbers))

    def seconds(self, workload: Callable[[], object]) -> float:
        started = time.perf_counter()
        workload()
        self.hardware.synchronize()
        return time.perf_counter() - started

    def peak_memory(self) -> int:
        """Of the card's tensors, or else of the whole process."""
        if self.hardware.cuda:
            return torch.cuda.max_memory_allocated()
        if sys.platform == "win32":
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def figures(self, seconds: list[float], peak_memory: int) -> dict[str, Any]:
        step = statistics.median(seconds[self.warm_up_steps :])
        train, rate = self.settings.train, self.batch_size / step
        shapes = catalog.entries().get(self.settings.data.name, {}).get("sizes", [0])[0]
        steps = train.steps or (shapes and train.epochs * steps_per_epoch(shapes, train.batch_size))
        trains = steps and self.name not in ("predict", "fps")
        return {
            "job": self.name,
            "hardware": str(self.hardware),
            "batch_size": self.batch_size,
            "clouds_per_second": rate,
            "step_seconds": step,
            "peak_memory_bytes": peak_memory,
            "recipe_seconds": steps * train.batch_size / rate if trains else None,
        }

    def measure(self, steps: int) -> dict[str, Any]:
        workload, seconds = self.workload(), []
        with track(self.name, self.warm_up_steps + steps, "steps") as advance:
            for _ in range(self.warm_up_steps + steps):
                seconds.append(self.seconds(workload))
                advance(1, "")
        return self.figures(seconds, self.peak_memory())

    def measure_apart(self, steps: int) -> dict[str, Any]:
        """In a process of its own, whose peak memory owes nothing to earlier jobs."""
        with self.process() as process, track(self.name, None, ""):
            process.submit(keep_freed_memory)
            return process.submit(self.measure, steps).result()

    def process(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self._settle_in)

    def _settle_in(self) -> None:
        """A new process knows neither the card nor where notices go, and a fallback must not go unseen."""
        logging.getLogger("p2v").addHandler(logging.StreamHandler())
        logging.getLogger("p2v").setLevel(logging.INFO)
        Hardware.choose(str(self.hardware.device))
