"""A checkpoint holds all that a model needs: weights, settings and the facts about its data."""

import dataclasses
import hashlib
import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from p2v import tasks
from p2v.data.schema import Schema
from p2v.errors import P2VError, blaming
from p2v.files import FORMAT_VERSION, check_version, replacing
from p2v.settings import Settings
from p2v.tasks.trust import Trust
from p2v.training import authors

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    schema: Schema
    weights: Weights
    # How the weights came about, to tell whether a result is comparable with the paper's: the
    # `settings` and `benchmark` of each training, oldest first. Empty if unknown.
    lineage: list[dict[str, Any]]
    training: dict[str, Any] | None = None  # what an unfinished run needs to go on
    trust: Trust | None = None

    @property
    def backbone(self) -> Weights:
        prefix = "backbone."
        return {name.removeprefix(prefix): t for name, t in self.weights.items() if name.startswith(prefix)}

    def trained_on(self, with_labels: bool) -> list[dict[str, Any]]:
        """Mementos of the user's shapes that it, or a model that it started from, has trained on."""
        key = "labelled" if with_labels else "unlabelled"
        found = [entry[key] for entry in self.lineage if key in entry]
        version_1 = [{"keys": entry["seen"]} for entry in self.lineage if "seen" in entry]
        return found + version_1 * with_labels

    def digest(self) -> str:
        """Equal for checkpoints whose backbones are equal."""
        hashed = hashlib.sha256()
        for _, tensor in sorted(self.backbone.items()):
            if tensor.is_floating_point():
                hashed.update(tensor.cpu().contiguous().numpy().data)
        return hashed.hexdigest()[:16]

    def slim(self) -> "Checkpoint":
        """Without what only training needs: optimiser, teacher and decoder."""
        has_head = tasks.kind_of(self.settings).targets
        kept = {name: tensor for name, tensor in self.weights.items() if has_head or name.startswith("backbone.")}
        return dataclasses.replace(self, weights=kept, training=None)

    def task(self) -> tasks.Task:
        """The model, ready to evaluate. A self-supervised one is its backbone alone."""
        with torch.random.fork_rng(devices=[]):
            task = tasks.kind_of(self.settings).in_use(self.settings, self.schema, self.weights)
        load_strictly(task, self.slim().weights)
        task.trust = self.trust
        return task.eval()

    def save(self, path: Path) -> None:
        with replacing(path) as temporary:
            temporary.write_bytes(self.serialized())

    def serialized(self, stamp: str = "") -> memoryview:
        content = {
            "stamp": stamp,
            **vars(self),
            "format_version": FORMAT_VERSION,
            "settings": self.settings.flat(),
            "schema": dataclasses.asdict(self.schema),
            "trust": self.trust and vars(self.trust),
        }
        serialized = io.BytesIO()  # torch's own writer reports a full disk as a stream position
        torch.save(content, serialized)
        return serialized.getbuffer()

    @classmethod
    def read(cls, path: Path, is_released: bool = False) -> "Checkpoint":
        """A checkpoint of p2v's or in the authors' format. No pickled code runs."""
        with path.open("rb") as file:
            try:
                content = torch.load(file, "cpu", weights_only=True)
            except Exception as error:
                if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                    raise P2VError(f"{path} names Python code, which p2v never runs. Save tensors only.") from None
                raise P2VError(f"{path} is cut short or is not a checkpoint. Copy or fetch it again.") from None
        if isinstance(content, dict) and {"format_version", "weights"} <= content.keys():
            check_version(content.pop("format_version"), path)
            content.pop("stamp", None)
            with blaming(path):
                settings = Settings().replace(content.pop("settings"))
            trust = content.pop("trust", None)
            return cls(settings, Schema(**content.pop("schema")), **content, trust=trust and Trust(**trust))
        with blaming(path):
            checkpoint = cls(*authors.convert(content, is_released), lineage=[])
            checkpoint.task()
        return checkpoint


def load_strictly(module: torch.nn.Module, weights: Weights) -> None:
    own = module.state_dict()
    differences = [f"{name} is missing" for name in own if name not in weights]
    for name, tensor in weights.items():
        if name not in own:
            differences.append(f"{name} is unexpected")
        elif tensor.shape != own[name].shape:
            differences.append(f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}")
    if differences:
        more = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise P2VError(f"the weights do not fit the model: {'; '.join(differences[:3])}{more}.")
    module.load_state_dict(weights)
