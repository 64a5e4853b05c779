"""Point2Vec: self-supervised learning on point clouds.

Shapes in comments: B clouds, N points, T patches, K neighbors, C channels.
"""

import logging
from typing import TYPE_CHECKING, Any

from p2v.errors import P2VError

if TYPE_CHECKING:
    from p2v.inference.model import Model, Prediction, Segmentation, load

__version__ = "0.1.0"
__all__ = ["Model", "P2VError", "Prediction", "Segmentation", "load"]

logging.getLogger("p2v").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `p2v --help` must not pay.
    if name not in __all__:
        raise AttributeError(f"module 'p2v' has no attribute {name!r}")
    from p2v.inference import model

    return getattr(model, name)
