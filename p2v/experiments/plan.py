"""The one planner. Every training command adds its stages to a plan, which runs each distinct stage once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from p2v.data import shelf
from p2v.data.benchmarks import catalog
from p2v.data.files.options import FileOptions
from p2v.data.naming import exists
from p2v.data.store import Store
from p2v.data.targets import with_targets
from p2v.errors import P2VError, explain
from p2v.experiments.evaluation import open_described
from p2v.experiments.lacks import NO_START, describe_downloads, describe_lacks
from p2v.experiments.resolution import refuse_ignored, resolve, task_of
from p2v.experiments.runner import Parent, Runner
from p2v.experiments.stage import Stage
from p2v.experiments.timing import work_of
from p2v.files import digest
from p2v.hardware import Hardware
from p2v.inference.locating import needs_download
from p2v.progress import Advance, notice, silent, track
from p2v.recipe import Recipe
from p2v.settings import Settings
from p2v.training.run import Run, defining

MAX_STAGES = 5000


@dataclass(frozen=True)
class Outlook:
    """Where a stage stands, with nothing downloaded or trained."""

    state: str
    settings: Settings
    work: float | None  # what is left of it; None if the size of its data is unknown


class Plan:
    def __init__(self, root: Path, files: FileOptions) -> None:
        self.root, self.files = root, files
        self._stages: dict[str, Stage] = {}
        self.runs: dict[Stage, Run] = {}
        self.failures: dict[Stage, str] = {}
        self.published_folds: set[Stage] = set()
        self._parent = functools.lru_cache(1)(Parent.named)
        self._open = functools.cache(open_described)

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages.values())

    def add(self, name: str, recipe: Recipe, start: Stage | str | None, out: Path | None = None) -> Stage:
        """The stage for this. One that an earlier call has asked for is not added again, whatever it was called."""
        if len(self._stages) == MAX_STAGES:
            raise P2VError(f"That is over {MAX_STAGES:,} trainings. Ask for fewer seeds, folds or values.")
        stage = Stage(name, recipe, start, self.files, out)
        if not stage.stopped_run(self.root):
            refuse_ignored(recipe)
        # Lengths are compared at some size of data, since steps leave them open.
        asked = defining(recipe.settings(steps_per_epoch=1))
        key = digest([asked, stage.data, stage.targets, start.request if isinstance(start, Stage) else start, str(out)])
        return self._stages.setdefault(key, stage)

    def lacks(self) -> str:
        """All that must be fetched or made first; empty if nothing."""
        unstarted = [stage for stage in self.stages if not self._stopped(stage)]
        for stage in unstarted:
            if stage.start is None:
                resolve(stage.recipe, None)  # a wrong recipe comes first
        return describe_lacks(unstarted, self.root)

    def _stopped(self, stage: Stage) -> tuple[Run, Path | None] | None:
        """The stage's stopped run, and the store that it began with, if that is still on the shelf."""
        if not (run := stage.stopped_run(self.root)):
            return None
        store = shelf.with_fingerprint(run.record()["data"]["fingerprint"])
        return (run, store) if store or exists(stage.data) else None

    def _runner(self, stage: Stage) -> Runner:
        model = self.runs.get(stage.start) if isinstance(stage.start, Stage) else stage.start
        parent = self._parent(model.folder if isinstance(model, Run) else model) if model else None
        if stopped := self._stopped(stage):
            run, kept = stopped
            if kept:
                notice(f"{run.folder} goes on with the data that it began with.")
            store = with_targets(Store(kept), stage.targets) if kept else self._store(stage, parent)
            runner = Runner(stage, store, parent, run.settings())
            if not run.obstacle(runner.record):
                return runner
        return Runner(stage, self._store(stage, parent), parent)

    def _store(self, stage: Stage, parent: Parent | None) -> Store:
        """Only shapes that are said to be aligned, but not how, are taken to stand like the parent's."""
        up = parent.checkpoint.schema.assumptions().up if parent and stage.files.aligned else None
        assumed = FileOptions(up=up).or_else(task_of(stage.recipe).file_options)
        return self._open(stage.data, stage.files, assumed, stage.benchmark, stage.targets)

    def _can_start(self, stage: Stage) -> bool:
        """Whether its starting weights are here."""
        if isinstance(stage.start, Stage):
            return stage.start in self.runs
        return stage.start is None or (stage.start != NO_START and not needs_download(stage.start))

    def outlooks(self) -> dict[Stage, Outlook]:
        """This opens the data, so what is wrong with it shows now, and not after a day of pre-training."""
        found: dict[Stage, Outlook] = {}
        for stage in self.stages:
            earlier = found[stage.start].settings if isinstance(stage.start, Stage) else None
            found[stage] = self._outlook(stage, earlier)
        return found

    def _outlook(self, stage: Stage, earlier: Settings | None) -> Outlook:
        if self._can_start(stage) and (self._stopped(stage) or exists(stage.data)):
            runner = self._runner(stage)
            trainings = 1 + len(runner.data.folds)
            work = trainings * work_of(runner.settings, len(runner.data.train), len(runner.data.test))
            run = runner.existing(self.root)
            if run and run.finished:
                self.runs[stage] = run
                return Outlook("finished", runner.settings, 0)
            return Outlook("started" if run else "to do", runner.settings, work * (1 - run.progress()) if run else work)
        settings, sizes = stage.recipe.settings(), catalog.entries().get(stage.data, {}).get("sizes")
        parent = earlier or (settings if stage.start else None)
        if exists(stage.data):
            data = task_of(stage.recipe).splits(self._store(stage, None), settings)
            sizes = len(data.train), len(data.test)
        elif sizes and settings.data.way:
            sizes = settings.data.way * settings.data.labels_per_class, settings.data.way * 20
        elif sizes:
            sizes = round(sizes[0] * settings.data.fraction), sizes[1]
        settings = resolve(stage.recipe, parent, sizes and sizes[0])
        return Outlook("to do" if exists(stage.data) else "needs data", settings, sizes and work_of(settings, *sizes))

    def run(self, hardware: Hardware, after_stage: Callable[[], object] | None = None) -> None:
        """With `after_stage`, a failed stage loses only what depends on it."""
        if lacks := self.lacks():
            raise P2VError(f"{lacks}\n{describe_downloads(self.stages)}".strip())
        work = {stage: outlook.work or 0.0 for stage, outlook in self.outlooks().items()}
        several = len(self.stages) > 1
        with (track if several else silent)("All stages", sum(work.values()), "", 0) as advance:
            for number, stage in enumerate(self.stages, 1):
                if stage.start in self.failures:
                    self.failures[stage] = "its pre-training failed"
                    continue
                if several:
                    notice(f"Stage {number} of {len(self.stages)}: {stage.title}")
                try:
                    report = _sharing(work[stage], advance)
                    runner = self._runner(stage)
                    self.published_folds |= {stage} if runner.data.published_fold else set()
                    self.runs[stage] = runner.run(hardware, self.root, report)
                except Exception as error:
                    if after_stage is None:
                        raise
                    self.failures[stage] = explain(error) or repr(error)
                    notice(f"{stage.name} failed: {self.failures[stage]}")
                if after_stage:
                    after_stage()


def _sharing(work: float, advance: Advance) -> Callable[[float], None]:
    """Turns the share of a run that is done into amounts of `work`, which is what was left of it at the start."""
    first = last = -1.0

    def report(share: float) -> None:
        nonlocal first, last
        if first < 0:
            first = last = share
        advance(work * (share - last) / (1 - first) if first < 1 else work, "")
        last = share

    return report
