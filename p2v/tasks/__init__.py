"""What can be trained. A task is a backbone with a loss, and it owns its targets, metrics and answers."""

import torch

from p2v.data.schema import Schema
from p2v.settings import Settings
from p2v.tasks.classification import Classifier
from p2v.tasks.designs import Point2VecWithDesigns
from p2v.tasks.point2vec import Point2Vec
from p2v.tasks.point_mae import PointMAE
from p2v.tasks.pretext import Features
from p2v.tasks.regression import Regressor
from p2v.tasks.segmentation import Segmenter
from p2v.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "point2vec": Point2Vec,
    "point2vec_designs": Point2VecWithDesigns,
    "point_mae": PointMAE,
    "classification": Classifier,
    "regression": Regressor,
    "segmentation": Segmenter,
}


def kind_of(settings: Settings) -> type[Task]:
    """A model from a task that this copy of p2v lacks still has its backbone."""
    return TASKS.get(settings.task, Features)


def build(settings: Settings, schema: Schema) -> Task:
    """With weights drawn from the seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return TASKS[settings.task](settings, schema)


def is_amount(metric: str) -> bool:
    return any(metric in task.amounts for task in TASKS.values())


def metric_titles() -> dict[str, str]:
    return {key: title for task in TASKS.values() for key, title in task.metrics.items()}
