"""One training from start to results: where it starts, which folder it gets, and whether it is done."""

import dataclasses
import functools
import gc
import itertools
import platform
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from p2v import __version__, distributed, fast, recipe, tasks
from p2v.data.batches import steps_per_epoch
from p2v.data.splits import Splits, select
from p2v.data.store import Store, check_up_axes
from p2v.errors import P2VError
from p2v.files import locked
from p2v.hardware import Hardware
from p2v.inference.locating import read_model
from p2v.progress import notice
from p2v.settings import SIZES, Settings
from p2v.training.checkpoint import Checkpoint
from p2v.training.loop import Trainer
from p2v.training.run import RUNS, Run, identity, runs_under


@dataclass(frozen=True)
class Parent:
    """The model that a training starts from."""

    name: str
    checkpoint: Checkpoint
    digest: str

    @classmethod
    def named(cls, model: str | Path) -> "Parent":
        checkpoint = read_model(model).slim()
        return cls(str(model), checkpoint, checkpoint.digest())


def default_parent() -> Parent:
    """The finished run of the point2vec recipe: the paper's own if there is one, else the newest."""
    records = {run: run.record() for run in runs_under(RUNS) if run.finished}
    runs = [run for run, record in records.items() if record["name"] == "point2vec"]
    if not runs:
        backbones = [run.folder for run, record in records.items() if record["settings"]["task"] == "point2vec"]
        raise P2VError(
            f"There is no finished run of recipes/point2vec.toml under {RUNS}/. Choose where to start:\n"
            f"  --checkpoint {next(iter(backbones), 'runs/NAME')!s:20} your own, from: p2v pretrain RECIPE\n"
            "  --checkpoint point2vec-shapenet   the authors' released weights (a download)\n"
            "  --scratch                         random weights"
        )
    paper = recipe.load("recipes/point2vec").flat()
    run = max(runs, key=lambda run: (run.record()["settings"] == paper, run.checkpoint.stat().st_mtime))
    notice(f"Starting from {run.folder}, the finished run of recipes/point2vec.toml.")
    return Parent.named(run.folder)


def starting_from(settings: Settings, parent: Settings | None, explicit: dict[str, Any] | None = None) -> Settings:
    """The model's sizes come from the parent. Without one, nothing is worth freezing."""
    explicit = explicit or {}
    if parent is None:
        rate = settings.train.scratch_learning_rate or settings.train.learning_rate
        changes = {"train.learning_rate": rate, "train.frozen_epochs": 0.0}
    else:
        changes = {f"model.{size}": getattr(parent.model, size) for size in SIZES}
        for key, value in changes.items():
            if explicit.get(key, value) != value:
                raise P2VError(
                    f"The checkpoint has {key}={value}, not {explicit[key]}. Drop the setting, or use --scratch."
                )
        changes["model.patch_size"] = parent.model.patch_size
    return settings.replace({key: value for key, value in changes.items() if key not in explicit}).validate()


class Stage:
    """Settings, data and starting weights: everything that decides a run."""

    def __init__(self, name: str, settings: Settings, store: Store, parent: Parent | None) -> None:
        self.name, self.store, self.parent = name, store, parent
        self.data: Splits = select(store, settings)
        self.scored = len(self.data.val) + len(self.data.test)
        if parent:
            check_up_axes(parent.checkpoint.schema, store)
            val, test = (shapes.without(parent.checkpoint.seen) for shapes in (self.data.val, self.data.test))
            self.data = dataclasses.replace(self.data, val=val, test=test)
        if settings.train.steps:
            per_epoch = steps_per_epoch(len(self.data.train), settings.train.batch_size)
            settings = settings.resized(max(1, round(settings.train.steps / per_epoch)))
        self.unrotated = settings.augment.rotate and store.schema.up is None
        self.settings = settings.replace({"augment.rotate": False}) if self.unrotated else settings
        self.record = {
            "name": name,
            "settings": self.settings.flat(),
            "data": {
                "name": store.name,
                "source": store.provenance.source,
                "fingerprint": store.provenance.fingerprint,
            },
            "parent": parent and {"name": parent.name, "digest": parent.digest},
        }

    def existing(self, root: Path) -> Run | None:
        """The run under `root` that is this stage, whichever command began it."""
        wanted = identity(self.record)
        runs = [Run(path.parent) for path in sorted(root.glob("*/run.json"))]
        same = [run for run in runs if _identity(run, (run.folder / "run.json").stat().st_mtime_ns) == wanted]
        return max(same, key=lambda run: run.finished, default=None)

    def run(self, hardware: Hardware, out: Path | None = None, root: Path = RUNS) -> Run:
        """Train, resume, or find that there is nothing left to do."""
        with ExitStack() as held:
            run, finished = distributed.from_first(lambda: self._open(hardware, out, root, held))
            if finished:
                notice(f"{run.folder} is already finished.")
                return run
            try:
                self._train(run, hardware)
            except BaseException:
                if distributed.rank() == 0 and not run.checkpoint.exists():
                    run.abandon()
                raise
        return run

    def _open(self, hardware: Hardware, out: Path | None, root: Path, held: ExitStack) -> tuple[Run, bool]:
        versions = {"p2v": __version__, "torch": torch.__version__, "numpy": np.__version__}
        record = {
            **self.record,
            "versions": {**versions, "python": platform.python_version()},
            "hardware": str(hardware),
        }
        with ExitStack() as choosing:
            if out is None:
                choosing.enter_context(locked(root / ".lock", "Waiting for a free folder.", wait=True))
            run = Run(out) if out else self.existing(root) or self._free_folder(root)
            run.check(record)
            if not run.finished:
                held.enter_context(locked(run.folder / ".lock", f"{run.folder} is in use by another process."))
                run.claim(record)
        return run, run.finished

    def _free_folder(self, root: Path) -> Run:
        name = self.name + (f"-seed{self.settings.seed}" if self.settings.seed else "")
        runs = (Run(root / (name if number == 1 else f"{name}-{number}")) for number in itertools.count(1))
        run = next(run for run in runs if run.is_free)
        if run.folder.name != name:
            notice(f"{Run(root / name).obstacle(self.record)}, so this one goes to {run.folder}.")
        return run

    def _train(self, run: Run, hardware: Hardware) -> None:
        settings, data, parent = self.settings, self.data, self.parent
        start = f"from {parent.name}" if parent else "from scratch"
        notice(
            f"{run.folder}: {settings.task} {start}, on {len(data.train):,} shapes of {self.store.name} ({hardware})."
        )
        self._mention_data()
        if hardware.cuda:  # an earlier run's captured step and resident data still hold the card's memory
            gc.collect()
            torch.cuda.empty_cache()
        task = tasks.build(settings, data.schema)
        if parent:
            task.adopt(parent.checkpoint.backbone)
        lineage = [*((parent.checkpoint.lineage or [{}]) if parent else []), self._lineage_entry()]
        trainer = Trainer(task, data, run, hardware, lineage)
        results = trainer.fit()
        scores = [row[task.headline] for row in trainer.history if task.headline in row]
        if settings.supervised:
            results["best_on_test"] = {
                key: max(row[key] for row in trainer.history if key in row)
                for key in ("accuracy", "instance_miou", "class_miou")
                if key in results
            }
        elif scores:
            untrained = fast.rewritten(tasks.build(settings, data.schema).to(hardware.device))
            results["untrained_probe_accuracy"] = untrained.evaluate(data, hardware, True)["probe_accuracy"]
        results |= {
            "clouds_per_second": trainer.total * trainer.feeder.batch_size / results["seconds"],
            "skipped_files": len(self.store.provenance.skipped),
            "lineage": [{key: entry.get(key) for key in ("settings", "benchmark")} for entry in lineage],
        }
        distributed.from_first(lambda: trainer.finish(results))

    def _lineage_entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"settings": self.settings.flat(), "benchmark": self.data.schema.benchmark}
        if self.settings.supervised and not self.data.schema.benchmark:  # so that no later score counts them
            entry["seen"] = self.store.keys[self.data.train.rows].tolist()
        return entry

    def _mention_data(self) -> None:
        if self.unrotated:
            notice("The data's up axis is unknown, so shapes are not rotated in training. State it with --up.")
        if seen := self.scored - len(self.data.val) - len(self.data.test):
            notice(f"{seen:,} shapes are not scored, because the checkpoint has trained on their labels.")
        points = self.settings.data.points
        if sparse := int((self.store.sizes[self.data.train.rows] < 0.9 * points).sum()):
            notice(f"{sparse:,} training shapes have fewer than {points:,} points and are filled in.")


@functools.cache
def _identity(run: Run, modified: int) -> dict[str, Any] | None:
    try:
        return identity(run.record())
    except P2VError:  # a damaged or newer run is in nobody's way
        return None
