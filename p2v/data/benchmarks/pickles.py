"""The two pickle layouts that benchmarks come in, opened through an allow-list."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from p2v.errors import P2VError

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ALLOWED:
            raise P2VError(f"is a pickle that names code ({module}.{name}), which p2v never runs")
        return super().find_class(module, name)


def read_pickle(path: Path) -> Iterator[tuple[np.ndarray, int, str | None]]:
    """Points, ModelNet40 class, and split if the file has both: a few-shot fold, or Point-BERT's cache."""
    with path.open("rb") as file:
        content = _ArraysOnly(file).load()
    if isinstance(content, dict):
        for split in ("train", "test"):
            for points, _, label in content[split]:
                yield points, int(np.ravel(label)[0]), split
    else:
        for points, label in zip(*content):
            yield points, int(np.ravel(label)[0]), None
