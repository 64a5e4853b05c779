"""Scoring any model on any data, and never on shapes whose labels it has trained on."""

import dataclasses
from contextlib import suppress

import numpy as np
from torch import Tensor

from p2v.data.files.options import FileOptions
from p2v.data.naming import open_data
from p2v.data.splits import Splits, Subset
from p2v.data.store import Store
from p2v.data.targets import NO_TARGETS, Targets, with_targets
from p2v.errors import P2VError
from p2v.inference.model import Model
from p2v.progress import notice
from p2v.tasks.task import Metrics
from p2v.training.checkpoint import Checkpoint


def open_described(
    data: str, given: FileOptions, assumed: FileOptions, wanted: str = "", table: Targets = NO_TARGETS
) -> Store:
    """Open data, and say what it was taken to be."""
    store = with_targets(open_data(data, given, assumed, wanted), table)
    for line in store.description():
        notice(line)
    return store


def open_for(model: Model, data: str, given: FileOptions, targets: str = "", column: str = "") -> Store:
    """The data that the model was trained on gets its table again, as that is now."""
    schema, required, assumed = model.schema, model.required(given), model.assumptions
    own_table, learned = model.settings.data.targets, schema.label_column or ""
    if not targets and own_table:
        source = open_data(data, required, assumed).provenance.source
        if source == model.checkpoint.lineage[-1]["source"]:
            targets, column = own_table, column or learned
    if (targets and model.task.labels_points) or (column and not targets):
        raise P2VError("--target-column goes with --targets, and that with a label or number per file, not parts.")
    if model.task.labels_points and learned:  # the column that it has learned, if these files have it
        as_in_training = FileOptions(labels=learned).or_else(assumed)
        with suppress(P2VError):
            assumed = as_in_training if open_data(data, required, as_in_training).schema.parts else assumed
    table = Targets(targets, column, model.task.targets == "numbers", learned)
    store = open_described(data, required, assumed, table=table)
    schema.check_up(store.schema.up, store.name)
    if schema.units and not store.schema.units:
        raise P2VError(f"The model takes real size, and {store.name} was prepared without. Pass its source folder.")
    said = given.or_else(FileOptions(**store.provenance.options), FileOptions(**store.provenance.stated))
    for line in filter(
        None, [*schema.describe_reading(said), schema.remark_on_sizes(store.names, store.metres.tolist())]
    ):
        notice(line)
    return store


def is_unseen(shapes: Subset, checkpoint: Checkpoint) -> np.ndarray:
    """False for the shapes, and their copies, whose labels the model or its ancestors have trained on."""
    if seen := int((is_seen := shapes.occur_in(checkpoint.trained_on(with_labels=True))).sum()):
        notice(f"{seen:,} of {len(shapes):,} shapes are not scored, because the model has trained on their labels.")
    if met := int(shapes[~is_seen].occur_in(checkpoint.trained_on(with_labels=False)).sum()):
        notice(
            f"{met:,} of the {len(shapes) - seen:,} scored shapes were pre-trained on, without their labels. "
            "The score holds for such shapes, and may be lower on new ones."
        )
    return ~is_seen


def unseen(shapes: Subset, checkpoint: Checkpoint) -> Subset:
    return shapes[is_unseen(shapes, checkpoint)]


def _has_test_split(store: Store) -> bool:
    return "test" in store.splits and not store.provenance.split_is_drawn


def _candidates(model: Model, store: Store) -> Subset:
    """The data's test split or, if it came without one, every labelled shape."""
    return model.task.matched(Subset.of(store, *(["test"] if _has_test_split(store) else store.splits)))


def _new_to(model: Model, shapes: Subset) -> Subset:
    if not (new := unseen(shapes, model.checkpoint)):
        raise P2VError(f"{shapes.store.name} has no labelled shapes that the model did not train on.")
    return new


def _as_held_out(model: Model, shapes: Subset) -> tuple[Subset, Tensor] | None:
    """If these are mostly the model's own training shapes, cross-validation's outputs stand in for its own."""
    trust, lineage = model.checkpoint.trust, model.checkpoint.lineage
    if not trust or trust.held_out is None or _has_test_split(shapes.store):
        return None
    rows = shapes.rows_in(lineage[-1]["labelled"])
    is_new = ~shapes.occur_in(model.checkpoint.trained_on(with_labels=True))
    is_held = (rows >= 0) & is_unseen(shapes, dataclasses.replace(model.checkpoint, lineage=lineage[:-1]))
    if is_held.sum() <= is_new.sum():
        return None
    notice(f"The model trained on {is_held.sum():,} of these shapes, so their answers are those from cross-validation.")
    if left_out := int((~is_held & ~is_new).sum()):
        notice(f"{left_out:,} more are not scored, because it trained on a copy or on their group.")
    outputs = trust.held_out[rows]
    if is_new.any():
        outputs[is_new] = model.task.outputs_and_features(shapes[is_new], model.hardware)[0]
    return shapes[is_held | is_new], outputs[is_held | is_new]


def honest_outputs(model: Model, store: Store) -> tuple[Subset, Tensor]:
    """The shapes that can be scored, and the outputs for each of a model that never saw its label."""
    shapes = _candidates(model, store)
    if held := _as_held_out(model, shapes):
        return held
    shapes = _new_to(model, shapes)
    return shapes, model.task.outputs_and_features(shapes, model.hardware)[0]


def evaluate(model: Model, store: Store, votes: int) -> Metrics:
    task = model.task
    if votes > 1 and "eval.votes" in task.ignored:
        raise P2VError("Only classifiers vote. Leave out --votes.")
    if task.labels_points or votes > 1:
        scores = task.score(_new_to(model, _candidates(model, store)), model.hardware, votes)
    elif task.targets:
        scores = task.scores_of(*honest_outputs(model, store))
    else:
        train, val, test = (Subset.of(store, name) for name in ("train", "val", "test"))
        data = Splits(train or test, val, unseen(test, model.checkpoint) if train else train, store.schema)
        scores = task.evaluate(data, model.hardware, final=True)
        scores |= {key.removeprefix("probe_"): value for key, value in scores.items() if key.startswith("probe_")}
    return {**scores, "skipped_files": len(store.provenance.skipped)}
