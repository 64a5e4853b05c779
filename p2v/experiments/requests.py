"""What `pretrain`, `finetune` and `fewshot` ask of the planner."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2v import recipe
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError
from p2v.experiments.lacks import default_start
from p2v.experiments.plan import Plan
from p2v.experiments.resolution import task_of
from p2v.progress import notice
from p2v.recipe import Recipe
from p2v.settings import Settings
from p2v.training.run import RUNS


@dataclass(frozen=True)
class Overrides:
    """What the command line says about a training, whatever its recipe."""

    changes: dict[str, Any]
    epochs: int | None
    files: FileOptions
    out: Path | None


def pretraining(name: str, start: str | None, asked: Overrides) -> Plan:
    plan, chosen = Plan(RUNS, asked.files), recipe.load(name).changed(asked.changes, epochs=asked.epochs)
    plan.add(chosen.name, chosen, start or chosen.settings().start or None, asked.out)
    return plan


def finetuning(
    name: str | None,
    task: str | None,
    variant: str | None,
    start: str | None,
    scratch: bool,
    seeds: int,
    asked: Overrides,
) -> Plan:
    """`task` is a shipped recipe, which gives the benchmark and, without a `name`, all the rest."""
    chosen = recipe.load(name) if name else recipe.shipped(task or "")
    data = chosen.settings().data.name
    if task:
        wanted = recipe.shipped(task).settings()
        if wanted.task != chosen.settings().task:
            raise P2VError(f"{name} is a recipe for {chosen.settings().task}, and --task {task} is {wanted.task}.")
        data = wanted.data.name or data
    if variant and not data.startswith("scanobjectnn"):
        raise P2VError("--variant goes with --task scanobjectnn.")
    chosen = chosen.changed({"data.name": f"scanobjectnn-{variant}" if variant else data})
    chosen = chosen.changed(asked.changes, epochs=asked.epochs)
    first = chosen.settings().seed
    repeats = {f"seed{seed}": {"seed": seed} for seed in range(first, first + seeds)}
    return _repeated(chosen, start, scratch, repeats, asked)


def fewshot(
    name: str | None, way: int, shot: int, folds: int, start: str | None, scratch: bool, asked: Overrides
) -> Plan:
    chosen = recipe.load(name) if name else recipe.shipped("fewshot")
    if task_of(chosen).targets != "classes":
        raise P2VError(f"Few-shot needs a classification recipe, such as small-classification, not {name}.")
    chosen = chosen.changed({**asked.changes, "data.way": way, "data.labels_per_class": shot}, epochs=asked.epochs)
    return _repeated(chosen, start, scratch, {f"fold{fold}": {"data.fold": fold} for fold in range(folds)}, asked)


def _repeated(chosen: Recipe, start: str | None, scratch: bool, repeats: dict[str, Any], asked: Overrides) -> Plan:
    if not task_of(chosen).targets:
        raise P2VError(
            f"{chosen.name} is a pre-training recipe. Use p2v pretrain, or a recipe such as small-classification."
        )
    if start and scratch:
        raise P2VError("Pass either --checkpoint or --scratch, not both.")
    if not scratch and "train.scratch_learning_rate" in asked.changes:
        raise P2VError("A run from a checkpoint would ignore train.scratch_learning_rate. Set train.learning_rate.")
    plan, settings = Plan(RUNS, asked.files), chosen.settings()
    start = None if scratch else start or _own_start(chosen) or default_start()
    name = finetuning_name(chosen.name, settings) + "-scratch" * scratch
    for repeat, change in repeats.items():
        out = asked.out / repeat if asked.out and len(repeats) > 1 else asked.out
        plan.add(f"{name}-{repeat}" if settings.data.way else name, chosen.changed(change), start, out)
    return plan


def _own_start(chosen: Recipe) -> str:
    if start := chosen.settings().start:
        notice(f"{chosen.name} starts from {start}. Choose otherwise with --checkpoint or --scratch.")
    return start


def finetuning_name(name: str, settings: Settings) -> str:
    data = settings.data
    if data.way:
        return f"{name}-{data.way}way-{data.labels_per_class}shot"
    return data.name if name == "scanobjectnn" and data.name.startswith(name) else name
