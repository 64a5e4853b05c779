"""Shapes that p2v makes up: for the built-in model, the demo and the tests."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from p2v.data.generated import household, machined, outdoors
from p2v.data.generated.scanning import scanned
from p2v.data.generated.sketch import Sketch, turn
from p2v.progress import track

CLASSES = ("airplane", "bench", "bottle", "chair", "lamp", "mug", "shelf", "sofa", "table", "vase")  # of the demo
FAMILIES: dict[str, Callable[[Sketch], None]] = {
    **{name: getattr(household, name) for name in (*CLASSES, "wagon", "assembly")},
    **{name: getattr(machined, name) for name in ("block", "flange", "bracket")},
    **{name: getattr(outdoors, name) for name in ("tree", "creature", "boulder", "house")},
}


def sketched(family: str, design: int, variant: int = 0) -> Sketch:
    sketch = Sketch(f"{family} {design}", variant)
    FAMILIES[family](sketch)
    return sketch


def generate(family: str, number: int, points: int) -> np.ndarray:
    """(points, 4): x, y, z and the part, of an upright shape as a scanner sees it, facing any way."""
    draws = np.random.default_rng([list(FAMILIES).index(family), number])
    cloud, parts = scanned(sketched(family, number), points, draws)
    return np.column_stack([cloud @ turn(1, draws.uniform(0, 2 * np.pi)), parts]).astype(np.float32)


def write_folder(folder: Path, train: int, test: int, points: int) -> None:
    """`train` and `test` shapes per class, as {train,test}/<class>/*.npy. Existing files are kept."""
    with track("Making shapes", len(CLASSES) * (train + test), "shapes") as advance:
        for name in CLASSES:
            for number in range(train + test):
                path = folder / ("test" if number < test else "train") / name / f"{name}_{number:03}.npy"
                if not path.exists() or path.stat().st_size < 16 * points:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    np.save(path, generate(name, number, points))
                advance(1, "")
