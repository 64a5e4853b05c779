"""One stage from start to results: its data, settings and starting weights, which folder it gets, and its training."""

import dataclasses
import gc
import itertools
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from p2v import __version__, distributed, tasks
from p2v.data import shelf
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.experiments.evaluation import is_unseen, unseen
from p2v.experiments.holding_out import forget_folds, trust_from_folds, trust_from_split
from p2v.experiments.resolution import resolve, task_of
from p2v.experiments.stage import Stage
from p2v.fast.compiling import uncompiled
from p2v.files import locked
from p2v.hardware import Hardware
from p2v.inference.locating import read_model
from p2v.progress import notice
from p2v.settings import Settings
from p2v.tasks.task import Metrics
from p2v.training.checkpoint import Checkpoint
from p2v.training.loop import Trainer
from p2v.training.run import Run, defining, identity, recorded_runs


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


class Runner:
    """Everything that decides a run. A stopped run brings its `stored` settings."""

    def __init__(self, stage: Stage, store: Store, parent: Parent | None, stored: Settings | None = None) -> None:
        self.stage, self.store, self.parent = stage, store, parent
        task = tasks.kind_of(stored) if stored else task_of(stage.recipe)
        self.data = task.splits(store, stored or stage.recipe.settings())
        self.settings = (
            dataclasses.replace(stored, machine=stage.recipe.settings().machine) if stored else self._resolved()
        )
        self.record = {
            "name": stage.name,
            "request": stage.request,
            "settings": self.settings.flat(),
            "data": {
                "name": store.name,
                "source": store.provenance.source,
                "layout": store.provenance.layout,
                "fingerprint": store.provenance.fingerprint,
                "targets": store.targets_digest,
            },
            "parent": parent and {"name": parent.name, "digest": parent.digest},
        }

    @property
    def _may_rotate(self) -> bool:
        """Nothing rotates about a guessed axis, and shapes that may face any way are turned to a pose of their own."""
        return bool(self.store.schema.up) and self.store.schema.orientation == "aligned"

    def _resolved(self) -> Settings:
        parent = self.parent.checkpoint.settings if self.parent else None
        return resolve(self.stage.recipe, parent, len(self.data.train), may_rotate=self._may_rotate)

    def existing(self, root: Path) -> Run | None:
        """The run that is this stage, whichever command began it."""
        wanted = identity(self.record)
        same = [run for run, record in recorded_runs(self.stage.out, root).items() if record["identity"] == wanted]
        return max(same, key=lambda run: run.finished, default=None)

    def run(self, hardware: Hardware, root: Path, report: Callable[[float], None]) -> Run:
        """Train, resume, or find that there is nothing left to do."""
        with ExitStack() as held:
            run, finished = distributed.from_first(lambda: self._open(hardware, root, held))
            if finished:
                notice(f"{run.folder} is already finished.")
                return run
            try:
                self._train(run, hardware, report)
            except BaseException:
                if distributed.rank() == 0 and not run.checkpoint.exists():
                    run.abandon()
                raise
            finally:
                if distributed.rank() == 0 and (run.finished or not run.exists):
                    shelf.release(self.store.provenance.fingerprint, run.folder)
        return run

    def _open(self, hardware: Hardware, root: Path, held: ExitStack) -> tuple[Run, bool]:
        versions = {"p2v": __version__, "torch": torch.__version__, "numpy": np.__version__}
        record = {
            **self.record,
            "versions": {**versions, "python": platform.python_version()},
            "hardware": str(hardware),
        }
        with ExitStack() as choosing:
            if self.stage.out is None:
                choosing.enter_context(locked(root / ".lock", "Waiting for a free folder.", wait=True))
            run = Run(self.stage.out) if self.stage.out else self.existing(root) or self._free_folder(root)
            run.check(record)
            if not run.finished:
                held.enter_context(locked(run.folder / ".lock", f"{run.folder} is in use by another process."))
                run.claim(record)
                shelf.hold(self.store.provenance.fingerprint, run.folder)
        return run, run.finished

    def _free_folder(self, root: Path) -> Run:
        name = self.stage.name + (f"-seed{self.settings.seed}" if self.settings.seed else "")
        runs = (Run(root / (name if number == 1 else f"{name}-{number}")) for number in itertools.count(1))
        run = next(run for run in runs if run.is_free)
        if run.folder.name != name:
            notice(f"{Run(root / name).obstacle(self.record)}, so this one goes to {run.folder}.")
        return run

    def _train(self, run: Run, hardware: Hardware, report: Callable[[float], None]) -> None:
        settings, data, parent = self.settings, self.data, self.parent
        start = f"from {parent.name}" if parent else "from scratch"
        notice(
            f"{run.folder}: {settings.task} {start}, on {len(data.train):,} shapes of {self.store.name} ({hardware})."
        )
        self._mention_surprises()
        if hardware.cuda:  # an earlier run's captured step and resident data still hold the card's memory
            gc.collect()
            torch.cuda.empty_cache()
        task = self._fresh(settings)
        if parent:
            val, test = (unseen(shapes, parent.checkpoint) for shapes in (data.val, data.test))
            data = dataclasses.replace(data, val=val, test=test)
        entry: dict[str, Any] = {"settings": settings.flat(), "benchmark": data.schema.benchmark}
        if settings.data.targets:
            entry["source"] = self.store.provenance.source
        if not data.schema.benchmark:  # so that later scores know these shapes again
            entry["labelled" if task.targets else "unlabelled"] = data.train.memento()
        lineage = [*((parent.checkpoint.lineage or [{}]) if parent else []), entry]
        trainer = Trainer(task, data, run, hardware, lineage)
        results = trainer.fit(report)
        if task.targets:
            results = self._judged(trainer, results)
        results |= {
            "clouds_per_second": trainer.total * trainer.feeder.batch_size / results["seconds"],
            "skipped_files": len(self.store.provenance.skipped),
            "lineage": [{key: entry.get(key) for key in ("settings", "benchmark")} for entry in lineage],
        }
        distributed.from_first(lambda: trainer.finish(results))
        distributed.from_first(lambda: forget_folds(run))

    def _fresh(self, settings: Settings) -> tasks.Task:
        task = tasks.build(settings, self.data.schema)
        if self.parent:
            task.adopt(self.parent.checkpoint.backbone, self.parent.checkpoint.schema.use)
        return task

    def _judged(self, trainer: Trainer, results: Metrics) -> Metrics:
        """Give the model its trust, and the results the scores of any cross-validation."""
        task, data, hardware = trainer.task, trainer.data, trainer.hardware
        with uncompiled(hardware.cuda):
            if not data.folds:
                task.trust = trust_from_split(task, data, hardware)
                # The mistakes' probabilities are now calibrated.
                is_listed = results.get("mistakes") and not data.schema.benchmark
                return results | (task.score(data.test, trainer.exact) if is_listed else {})
            trainer.save(resumable=True)
            task.trust = trust_from_folds(task, data, hardware, trainer.run, self._fresh)
        is_new = is_unseen(data.train, self.parent.checkpoint) if self.parent else np.ones(len(data.train), bool)
        assert task.trust.held_out is not None
        held_out = task.trust.held_out[torch.from_numpy(is_new)]
        scores = task.scores_of(data.train[is_new], held_out) if is_new.any() else {}
        return scores | results | {"cross_validation_folds": len(data.folds)}

    def _mention_surprises(self) -> None:
        ours = defining(self.settings)
        with suppress(P2VError):  # the recipe may no longer make sense
            now = defining(self._resolved())
            if changed := [f"{key}={value}" for key, value in ours.items() if now.get(key) != value]:
                notice(
                    f"The recipe has changed since this run began. It keeps its own settings, such as "
                    f"{', '.join(changed[:3])}; for the new ones, pass another --out."
                )
        if self.data.folds:
            notice(f"Too few shapes to hold any out: {len(self.data.folds)} more trainings will score the model.")
        elif self.store.provenance.split_is_drawn and self.data.test:
            notice(f"{len(self.data.test):,} shapes are held out for testing.")
        schema, unused = self.store.schema, self.store.provenance.unused
        if unused:
            notice(
                f"All files have {' and '.join(unused)}, which goes unused. To use it, pass --use {','.join(unused)}."
            )
        if self.stage.recipe.settings().augment.rotate and schema.orientation == "aligned" and not schema.up:
            notice("The data's up axis is unknown, so shapes are not rotated in training. State it with --up.")
        points = self.settings.data.points
        if sparse := int((self.store.sizes[self.data.train.rows] < 0.9 * points).sum()):
            notice(f"{sparse:,} training shapes have fewer than {points:,} points and are filled in.")
