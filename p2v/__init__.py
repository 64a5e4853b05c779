"""Point2Vec: self-supervised learning on point clouds.

Shapes in comments: B clouds, N points, T patches, K neighbors, C channels.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from p2v.errors import P2VError

if TYPE_CHECKING:
    from p2v.inference.model import Model, load
    from p2v.tasks.classification import Prediction
    from p2v.tasks.regression import Estimate
    from p2v.tasks.segmentation import Segmentation

__version__ = "0.1.0"
__all__ = ["Estimate", "Model", "P2VError", "Prediction", "Segmentation", "load"]
_HOMES = {
    "load": "inference.model",
    "Model": "inference.model",
    "Prediction": "tasks.classification",
    "Estimate": "tasks.regression",
    "Segmentation": "tasks.segmentation",
}

logging.getLogger("p2v").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `p2v --help` must not pay.
    if name not in _HOMES:
        raise AttributeError(f"module 'p2v' has no attribute {name!r}")
    return getattr(importlib.import_module(f"p2v.{_HOMES[name]}"), name)
