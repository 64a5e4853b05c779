"""What can be trained. A task is a backbone with a loss and an evaluation."""

import importlib

import torch

from p2v.data.store import Schema
from p2v.settings import Settings
from p2v.tasks.task import Task


def build(settings: Settings, schema: Schema) -> Task:
    """The task in the module that `settings.task` names, with weights drawn from the seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return importlib.import_module(f"p2v.tasks.{settings.task}").TASK(settings, schema)
