"""Scoring any model on any data."""

import numpy as np

from p2v import fast
from p2v.data.splits import Shapes, Splits, check_labels, split, usable
from p2v.data.store import Store, check_up_axes
from p2v.errors import P2VError
from p2v.hardware import Hardware
from p2v.progress import notice
from p2v.tasks.task import Metrics
from p2v.training.checkpoint import Checkpoint


def test_shapes(checkpoint: Checkpoint, store: Store) -> Shapes:
    """The data's test split or, if it came without one, every shape. Never those that the model trained on."""
    task, schema = checkpoint.settings.task, checkpoint.schema
    check_labels(store, task, classes_needed=1)
    check_up_axes(schema, store)
    has_split = "test" in store.splits and not store.provenance.split_is_drawn
    shapes = split(store, *(["test"] if has_split else store.splits))
    total, shapes = len(shapes), shapes.without(checkpoint.seen)
    if not has_split or len(shapes) < total:
        notice(f"Scoring every shape that the model did not train on: {len(shapes):,} of {total:,}.")
    shapes = usable(shapes, task)
    if not shapes:
        raise P2VError(f"{store.name} has no labelled shapes that the model did not train on.")
    if task == "segmentation":
        if unknown := sorted(set(store.schema.parts) - set(schema.parts)):
            raise P2VError(f"The model does not know the part labels {unknown[:8]}. Fine-tune it on this data.")
        if len(schema.classes) < 2:
            return Shapes(store, shapes.rows, np.zeros(len(shapes), int))
        if not store.schema.classes:
            raise P2VError(
                f"The model needs each shape's category. Sort the files into folders such as {schema.classes[0]}/."
            )
    return shapes.labelled_as(schema.classes)


def evaluate(checkpoint: Checkpoint, store: Store, hardware: Hardware, votes: int) -> Metrics:
    task = fast.rewritten(checkpoint.task().to(hardware.device))
    if votes > 1 and checkpoint.settings.task != "classification":
        raise P2VError("Only classifiers vote. Leave out --votes.")
    if checkpoint.settings.supervised:
        scores = task.score(test_shapes(checkpoint, store), hardware, votes)
    else:
        check_up_axes(checkpoint.schema, store)
        train, val, test = (split(store, name) for name in ("train", "val", "test"))
        scores = task.evaluate(Splits(train or test, val, test if train else train, store.schema), hardware, True)
        scores |= {"accuracy": scores["probe_accuracy"]} if "probe_accuracy" in scores else {}
    return {**scores, "skipped_files": len(store.provenance.skipped)}
