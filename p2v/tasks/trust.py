"""What held-out shapes teach about a model's answers: how sure it may be, and which shapes it has no business with."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

KNOWN_SHAPES = 2000  # whose features a model keeps, at most
ENOUGH_FOR_A_TAIL = 100
NOISE_MARGIN = 0.85
FALSE_ALARMS = 0.05  # the share of ordinary shapes that is called unfamiliar


@dataclass(frozen=True)
class Trust:
    known: Tensor  # (shapes, features) of training shapes
    noise: Tensor  # the same for clouds of random points, without their size
    reach: float  # the greatest `strangeness` of a familiar shape
    temperature: float = 1.0  # divides a classifier's logits
    # After cross-validation: the outputs for each training shape, from the model that had not seen it.
    held_out: Tensor | None = None

    def is_unfamiliar(self, features: Tensor) -> list[bool]:
        """Noise is as shapeless as a tree's crown, so it may lie within reach. Its own kind lies closer still."""
        shapes, width = features.cpu().double(), self.noise.shape[1]
        to_noise, to_known = (
            torch.cdist(shapes[:, :width], rows[:, :width].double()).amin(1) for rows in (self.noise, self.known)
        )
        return ((strangeness(features, self.known) > self.reach) | (to_noise < NOISE_MARGIN * to_known)).tolist()


def strangeness(features: Tensor, known: Tensor, among_themselves: bool = False) -> Tensor:
    """(B,) distances to the nearest known shape, in units of their spread, so that models can be compared."""
    features, known = features.cpu().double(), known.double()
    distances = torch.cdist(features, known) / known.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    return (distances.fill_diagonal_(torch.inf) if among_themselves and len(known) > 1 else distances).amin(1)


def reach_of(held_out: Tensor) -> float:
    """From the strangeness of held-out shapes.

    Among a few dozen, one oddity would decide the upper end. So that counts only as far as the bulk bears it out.
    """
    if len(held_out) >= ENOUGH_FOR_A_TAIL:
        return held_out.quantile(1 - FALSE_ALARMS).item()
    middle, upper = (held_out.quantile(share).clamp(min=1e-6).item() for share in (0.5, 0.8))
    return min(held_out.max().item(), upper**2 / middle)  # the 95th percentile, if their logarithms are normal


def temperature_of(logits: Tensor, labels: Tensor) -> float:
    """The one that explains held-out labels best. As in Platt scaling, n right answers promise (n + 1) / (n + 2)."""
    doubt = min(1 / (len(labels) + 2) * logits.shape[1] / (logits.shape[1] - 1), 1)
    choices = torch.logspace(-1.3, 1, 93).tolist()
    return min(choices, key=lambda choice: F.cross_entropy(logits / choice, labels, label_smoothing=doubt).item())
