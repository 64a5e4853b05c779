"""Every setting with its type and range. The defaults are those of the paper's pre-training."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from p2v.errors import P2VError, nearest


def within(default: Any, low: float, high: float = 1e9) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Data:
    name: str = ""
    targets: str = ""  # a table of labels or numbers
    target_column: str = ""
    points: int = within(1024, 8, 16384)
    sampling: Literal["farthest", "random"] = "farthest"
    fraction: float = within(1.0, 1e-6, 1)
    labels_per_class: int = within(0, 0)  # 0: all
    holdout: float = within(0.0, 0, 0.9)  # score on this share of the training split, not on the test split
    way: int = within(0, 0)  # few-shot: classes per fold
    fold: int = within(0, 0)


@dataclass(frozen=True)
class Augment:
    scale_min: float = within(0.8, 0.01, 100)
    scale_max: float = within(1.2, 0.01, 100)
    renormalize: bool = True
    rotate: bool = True
    shift: float = within(0.0, 0, 10)
    drop_patches: float = within(0.0, 0, 0.9)


@dataclass(frozen=True)
class Model:
    dim: int = within(384, 2, 8192)
    depth: int = within(12, 1, 128)
    heads: int = within(6, 1, 128)
    tokenizer_width: int = within(128, 1, 2048)
    octaves: int = within(0, 0, 10)  # of waves that encode a patch's position
    mean_of_blocks: bool = False  # the tokens of all blocks, and not only of the last
    patches: int = within(64, 3, 4096)
    patch_size: int = within(32, 2, 256)
    drop_path: float = within(0.25, 0, 0.9)
    attention_dropout: float = within(0.05, 0, 0.9)


SIZES = ("dim", "depth", "heads", "tokenizer_width", "octaves")  # the settings that a model's weights are tied to


@dataclass(frozen=True)
class Mask:
    strategy: Literal["random", "block"] = "random"
    ratio: float = within(0.65, 0, 1)
    count: int = within(1, 1, 64)  # masks per cloud
    shown_to_student: bool = False


@dataclass(frozen=True)
class Decoder:
    depth: int = within(4, 0, 128)
    attends_to: Literal["all", "visible"] = "all"


@dataclass(frozen=True)
class Teacher:
    tau_start: float = within(0.9998, 0, 1)
    tau_end: float = within(0.99999, 0, 1)
    warmup_epochs: float = within(200.0, 0)
    target_layers: int = within(6, 1, 128)


@dataclass(frozen=True)
class Head:
    width: int = within(256, 2, 8192)
    dropout: float = within(0.5, 0, 0.9)
    label_smoothing: float = within(0.0, 0, 0.9)
    interpolation_epsilon: float = within(2.0**-23, 1e-12, 1)  # added to squared distances
    offsets: bool = False
    points: int = within(0, 0)  # of each cloud that a segmenter's loss counts; 0: all
    balance: float = within(0.0, 0, 1)  # 1: all parts weigh the same, however few points they have


@dataclass(frozen=True)
class Train:
    epochs: int = within(800, 1)
    steps: int = within(0, 0)  # if set, the epochs follow from the size of the data
    follow_data: bool = False  # the steps then grow with the square root of the data's size
    batch_size: int = within(512, 2)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = within(1e-3, 1e-9, 1)
    scratch_learning_rate: float = within(0.0, 0, 1)  # 0: the same
    weight_decay: float = within(0.05, 0, 10)
    decay_vectors: bool = True  # biases, norms and the mask token
    warmup_epochs: float = within(80.0, 0)
    frozen_epochs: float = within(0.0, 0)


@dataclass(frozen=True)
class Eval:
    every_epochs: float = within(50.0, 0)  # 0: at the end only
    votes: int = within(1, 1, 1000)
    patches: int = within(0, 0, 4096)  # of a pre-trained backbone in use; 0: as in training
    folds: int = within(0, 0, 100)  # of cross-validation, where there is no test split and labels are few


@dataclass(frozen=True)
class Machine:
    """How this machine gets through a run. These may change when a run resumes."""

    micro_batch: int = within(0, 0)  # clouds per pass and process; 0: as many as fit
    save_seconds: float = within(10.0, 0)
    resident_gb: float = within(0.0, 0)  # larger data is read from disk; 0: chosen from the hardware
    compile: bool = True
    capture: bool = True


@dataclass(frozen=True)
class Settings:
    task: str = "point2vec"  # a key of TASKS in p2v/tasks
    seed: int = within(0, 0, 2**32 - 1)
    start: str = ""  # the model to start from, unless the command names another
    data: Data = Data()
    augment: Augment = Augment()
    model: Model = Model()
    mask: Mask = Mask()
    decoder: Decoder = Decoder()
    teacher: Teacher = Teacher()
    head: Head = Head()
    train: Train = Train()
    eval: Eval = Eval()
    machine: Machine = Machine()

    @property
    def masked_patches(self) -> int:
        return int(self.mask.ratio * self.model.patches)

    def flat(self) -> dict[str, Any]:
        return dict(flatten(dataclasses.asdict(self)))

    def replace(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with dotted keys changed. Each value is checked alone; `conflicts` checks them together."""
        result: Any = self
        for key, value in changes.items():
            value = checked(key, value)
            section, _, name = key.partition(".")
            if name:
                value = dataclasses.replace(getattr(result, section), **{name: value})
            result = dataclasses.replace(result, **{section: value})
        return result

    def resized(self, epochs: int) -> "Settings":
        """The same schedule over another number of epochs."""
        flat, factor = self.flat(), checked("train.epochs", epochs) / self.train.epochs
        lengths = {key: value * factor for key, value in flat.items() if key.endswith("_epochs")}
        return self.replace({**lengths, "train.epochs": epochs, "train.steps": 0, "train.follow_data": False})

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Settings that do not go together in any task, each with its problem."""
        flat = self.flat()
        limits = [
            ("model.patches", "data.points"),
            ("eval.patches", "data.points"),
            ("model.patch_size", "data.points"),
            ("augment.scale_min", "augment.scale_max"),
        ]
        for key, limit in limits:
            if flat[key] > flat[limit]:
                yield key, f"must not exceed {limit}={flat[limit]}"
        for key in ("train.warmup_epochs", "train.frozen_epochs"):
            if not self.train.steps and flat[key] > self.train.epochs * (1 + 1e-9):
                yield key, f"exceeds train.epochs={self.train.epochs}. --epochs shortens both together"
        if self.model.dim % self.model.heads:
            yield "model.heads", f"must divide model.dim={self.model.dim}"
        if self.eval.folds == 1:
            yield "eval.folds", "must be 2 or more, or 0 to hold out a fifth of the shapes"
        if self.data.target_column and not self.data.targets:
            yield "data.target_column", "goes with --targets"
        if self.data.way and (self.data.way < 2 or not self.data.labels_per_class):
            yield "data.way", "must be at least 2, with data.labels_per_class set"
        for key in ("data.fraction", "data.holdout") if self.data.way else ("data.fold",):
            if flat[key] != FIELDS[key].default:
                yield key, f"would be ignored {'in' if self.data.way else 'outside'} few-shot learning. Leave it out"


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _fields(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for entry in dataclasses.fields(section):
        if dataclasses.is_dataclass(entry.type):
            yield from _fields(entry.type, f"{entry.name}.")
        else:
            yield prefix + entry.name, entry


FIELDS = dict(_fields(Settings))
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def checked(key: str, value: Any) -> Any:
    if key not in FIELDS:
        same_name = [known for known in FIELDS if known.endswith(f".{key.rpartition('.')[2]}")]
        raise P2VError(f"unknown key {key}. The nearest valid one is {nearest(key, same_name or FIELDS)}.")
    kind: Any = FIELDS[key].type
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise P2VError(f"{key}={value!r} must be one of {', '.join(get_args(kind))}.")
        return value
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise P2VError(f"{key}={value!r} must be {_KINDS[kind]}.")
    low, high = FIELDS[key].metadata.get("range", (None, None))
    if low is not None and not low <= value <= high:
        percent = high <= 1 < value <= 100
        remedy = f" For {value:g}%, write {key}={value / 100:g}." if percent else ""
        raise P2VError(f"{key}={value} must lie between {low:,} and {high:,.10g}.{remedy}")
    return kind(value)
