"""The one way from a recipe to the settings that a run trains with."""

from p2v import tasks
from p2v.data.batches import steps_per_epoch
from p2v.errors import P2VError, nearest
from p2v.recipe import COMMAND_LINE, SHIPPED, Layer, Recipe
from p2v.settings import SIZES, Settings

_DEFAULTS = Settings().flat()


def task_of(recipe: Recipe) -> type[tasks.Task]:
    name = recipe.settings().task
    if name not in tasks.TASKS:
        source = _source_of(recipe, "task")
        raise P2VError(f"{source}: there is no task {name}. The nearest is {nearest(name, tasks.TASKS)}.")
    return tasks.TASKS[name]


def resolve(recipe: Recipe, parent: Settings | None, shapes: int | None = None, may_rotate: bool = True) -> Settings:
    """For a start from `parent`, on so many training shapes. While those are unknown, a length stays in steps."""
    task = task_of(recipe)
    settings = recipe.settings(shapes and steps_per_epoch(shapes, recipe.settings().train.batch_size))
    given = {key for layer in recipe.layers if layer.source == COMMAND_LINE for key in layer.changes}
    changes = {key: value for key, value in _DEFAULTS.items() if key.startswith(task.ignored)}
    if parent is None:  # nothing is worth freezing
        rate = settings.train.scratch_learning_rate or settings.train.learning_rate
        follows = {"train.learning_rate": rate, "train.frozen_epochs": 0.0}
    else:
        follows = {f"model.{size}": getattr(parent.model, size) for size in (*SIZES, "patch_size", "mean_of_blocks")}
        for size in SIZES:
            ours, theirs = getattr(settings.model, size), getattr(parent.model, size)
            if f"model.{size}" in given and ours != theirs:
                raise P2VError(
                    f"The checkpoint has model.{size}={theirs}, not {ours}. Drop the setting, or use --scratch."
                )
    changes |= {key: value for key, value in follows.items() if key not in given}
    if shapes:
        changes["train.steps"] = 0
    if shapes and settings.eval.every_epochs and not _own_layers(recipe, "eval.every_epochs"):
        changes["eval.every_epochs"] = max(settings.eval.every_epochs, task.least_interval(shapes))
    if not may_rotate:
        changes["augment.rotate"] = False
    settings = settings.replace(changes)
    for key, problem in (*settings.conflicts(), *task.conflicts(settings)):
        raise P2VError(f"{_source_of(recipe, key)}: {key}={settings.flat()[key]} {problem}.")
    return settings


def refuse_ignored(recipe: Recipe) -> None:
    """A setting that would change nothing is a mistake. Whole sections inherited from another task are not."""
    task, name = task_of(recipe), recipe.settings().task
    begun = max((number for number, layer in enumerate(recipe.layers) if "task" in layer.changes), default=0)
    last_words = {key: (number, layer) for number, layer in enumerate(recipe.layers) for key in layer.changes}
    for key, (number, layer) in last_words.items():
        if not key.startswith(task.ignored) or (layer.is_recipe and layer.changes[key] == _DEFAULTS[key]):
            continue
        if number >= begun:
            raise P2VError(f"{layer.source}: the task {name} would ignore {key}. Leave it out.")
        if key in task.ignored:
            default = str(_DEFAULTS[key]).lower()
            raise P2VError(f"The task {name} would ignore {key} of {layer.source}. Set it to {default} in your recipe.")


def _source_of(recipe: Recipe, key: str) -> str:
    """Who last gave a setting. If that was a shipped recipe, the conflict comes from what followed."""
    return (_own_layers(recipe, key) or [layer for layer in recipe.layers if layer.changes] or recipe.layers)[-1].source


def _own_layers(recipe: Recipe, key: str) -> list[Layer]:
    """Those in which the user gives a setting."""
    return [layer for layer in recipe.layers if key in layer.changes and not layer.source.startswith(str(SHIPPED))]
