"""Scoring any model on any data, and never on shapes whose labels it has trained on."""

from p2v.data.files.options import FileOptions
from p2v.data.naming import open_data
from p2v.data.splits import Splits, Subset
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.inference.model import Model
from p2v.progress import notice
from p2v.tasks.task import Metrics
from p2v.training.checkpoint import Checkpoint


def open_described(data: str, given: FileOptions, assumed: FileOptions, wanted: str = "") -> Store:
    """Open data, and say what it was taken to be."""
    store = open_data(data, given, assumed, wanted)
    for line in store.description():
        notice(line)
    return store


def open_for(model: Model, data: str, given: FileOptions) -> Store:
    store, schema = open_described(data, model.required(given), model.assumptions), model.schema
    schema.check_up(store.schema.up, store.name)
    if schema.units and not store.schema.units:
        raise P2VError(f"The model takes real size, and {store.name} was prepared without. Pass its source folder.")
    said = given.or_else(FileOptions(**store.provenance.options), FileOptions(**store.provenance.stated))
    for line in filter(
        None, [*schema.describe_reading(said), schema.remark_on_sizes(store.names, store.metres.tolist())]
    ):
        notice(line)
    return store


def unseen(shapes: Subset, checkpoint: Checkpoint) -> Subset:
    """Without the shapes, and their copies, whose labels the model or its ancestors have trained on."""
    if seen := int((is_seen := shapes.occur_in(checkpoint.trained_on(with_labels=True))).sum()):
        notice(f"{seen:,} of {len(shapes):,} shapes are not scored, because the model has trained on their labels.")
    shapes = shapes[~is_seen]
    if met := int(shapes.occur_in(checkpoint.trained_on(with_labels=False)).sum()):
        notice(
            f"{met:,} of the {len(shapes):,} scored shapes were pre-trained on, without their labels. "
            "The score holds for such shapes, and may be lower on new ones."
        )
    return shapes


def scored_shapes(model: Model, store: Store) -> Subset:
    """The data's test split or, if it came without one, every shape."""
    has_split = "test" in store.splits and not store.provenance.split_is_drawn
    if not has_split:
        notice("No test split was given, so every shape is scored that the model did not train on.")
    shapes = model.task.matched(unseen(Subset.of(store, *(["test"] if has_split else store.splits)), model.checkpoint))
    if not shapes:
        raise P2VError(f"{store.name} has no labelled shapes that the model did not train on.")
    return shapes


def evaluate(model: Model, store: Store, votes: int) -> Metrics:
    task = model.task
    if votes > 1 and "eval.votes" in task.ignored:
        raise P2VError("Only classifiers vote. Leave out --votes.")
    if task.targets:
        scores = task.score(scored_shapes(model, store), model.hardware, votes)
    else:
        train, val, test = (Subset.of(store, name) for name in ("train", "val", "test"))
        data = Splits(train or test, val, unseen(test, model.checkpoint) if train else train, store.schema)
        scores = task.evaluate(data, model.hardware, final=True)
        scores |= {"accuracy": scores["probe_accuracy"]} if "probe_accuracy" in scores else {}
    return {**scores, "skipped_files": len(store.provenance.skipped)}
