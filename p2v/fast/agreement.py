"""The start-up check that an accelerated path computes what the plain one does."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

Groups = dict[str, Tensor]  # flat values by the layer that they belong to

# Half precision stays well below this. Values that are missing are off by 1, shuffled by 1.4 and negated by 2.
TOLERANCE = 0.25
NOISE = 1e-6  # of the largest group: smaller ones are rounding alone


def by_layer(tensors: Iterable[tuple[str, Tensor]]) -> Groups:
    """Copies, joined by layer: a bias whose true gradient is zero cannot be judged alone."""
    members = defaultdict(list)
    for name, tensor in tensors:
        members[name.rpartition(".")[0] or name].append(tensor.detach().flatten().float())
    return {layer: torch.cat(values) for layer, values in members.items()}


def require_agreement(fast: Groups, plain: Groups) -> None:
    """Layer by layer, since a whole network's norm hides a fault in one of them."""
    sizes = {layer: values.norm().item() for layer, values in plain.items() if values.isfinite().all()}
    floor = NOISE * max(sizes.values(), default=0)
    for layer, size in sizes.items():
        if layer not in fast or not (fast[layer] - plain[layer]).norm() <= TOLERANCE * size + floor:
            raise RuntimeError(f"it disagrees with the plain path at {layer}")
