"""A training as it was asked for, before any data is opened."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2v.data.benchmarks import catalog
from p2v.data.files.options import FileOptions
from p2v.data.targets import NO_TARGETS, Targets
from p2v.experiments.resolution import task_of
from p2v.files import digest
from p2v.recipe import Recipe
from p2v.training.run import Run, recorded_runs


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    recipe: Recipe
    start: "Stage | str | None"  # an earlier stage, a model, or random weights
    files: FileOptions
    out: Path | None = None

    @property
    def title(self) -> str:
        seed = self.recipe.settings().seed
        return f"{self.name}, seed {seed}" if seed else self.name

    @property
    def data(self) -> str:
        return self.recipe.settings().data.name

    @property
    def targets(self) -> Targets:
        data = self.recipe.settings().data
        return (
            Targets(data.targets, data.target_column, task_of(self.recipe).targets == "numbers")
            if data.targets
            else NO_TARGETS
        )

    @property
    def benchmark(self) -> str:
        """The data that the recipe is meant for, which is picked from a source that holds several."""
        names = [layer.changes.get("data.name") for layer in self.recipe.layers]
        return next((name for name in reversed(names) if name in catalog.entries()), "")

    def _asked(self) -> list[tuple[dict[str, Any], int | None]]:
        """All that was said outside the recipe's files."""
        return [layer.essence() for layer in self.recipe.layers if not layer.is_recipe]

    @property
    def request(self) -> str:
        """Equal whenever the command is repeated, even if the recipe or the data has changed since."""
        start = self.start.request if isinstance(self.start, Stage) else self.start
        return digest([self.name, self._asked(), self.files.said(), start])

    def stopped_run(self, root: Path) -> Run | None:
        """The unfinished run that this very request began."""
        for run, record in recorded_runs(self.out, root).items():
            if run.checkpoint.exists() and not run.finished and self._began(record):
                return run
        return None

    def _began(self, record: dict[str, Any]) -> bool:
        if "request" in record:
            return record["request"] == self.request
        # Format version 1 kept only the outcome, so it must agree with all that is said now.
        settings, stored = self.recipe.settings(), record["settings"]
        said = {"seed": settings.seed, "data.fold": settings.data.fold}
        for changes, epochs in self._asked():
            said |= {**({"train.epochs": epochs} if epochs else {}), **changes}
        agrees = all(stored.get(key) == value for key, value in said.items() if key not in ("train.steps", "data.name"))
        same_data = Path(stored["data.name"]).name == Path(self.data).name
        return agrees and same_data and record["name"] == self.name and bool(record["parent"]) == bool(self.start)
