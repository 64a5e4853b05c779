"""An overlay asks a study's questions at another size. recipes/overlays/small.toml is the one behind --small."""

import math
from typing import Any

from p2v import recipe
from p2v.errors import P2VError
from p2v.experiments.resolution import task_of
from p2v.recipe import Layer, Recipe
from p2v.settings import flatten


def overlaid(original: Recipe, name: str, is_pretraining: bool) -> Recipe:
    path = recipe.SHIPPED / "overlays" / f"{name}.toml"
    overlay, own = recipe.read_toml(path), original.settings()
    if own.task not in overlay["recipes"]:
        raise P2VError(f"{path} has no recipe for the task {own.task}. Add one, or leave out --{name}.")
    small = recipe.shipped(overlay["recipes"][own.task])
    if own.model.dim <= small.settings().model.dim:
        return original
    full_size = Recipe("", small.layers[:-1]).settings().flat()
    left_out = (*overlay["kept"], *task_of(original).ignored)
    changes: dict[str, Any] = {
        key: value for key, value in small.layers[-1].changes.items() if not key.startswith(left_out)
    }
    for key in changes.keys() & set(overlay["scaled"]):
        scaled = own.flat()[key] * changes[key] / full_size[key]
        changes[key] = math.ceil(scaled) if isinstance(changes[key], int) else scaled
    changes |= dict(flatten(overlay["pretrain"])) if is_pretraining else {}
    return Recipe(original.name, (*original.layers, Layer(str(path), changes, is_recipe=True)))
