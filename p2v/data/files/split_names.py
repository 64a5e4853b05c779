"""The ways in which people say that a file is for training, validation or testing."""

import re
from collections import defaultdict
from pathlib import Path

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
}
_INITIALS = {"tr": "train", "va": "val", "te": "test"}  # only as whole names, side by side
_FILLERS = re.compile(r"(data)?(sets?)?|splits?|files|samples|shapes|list")
_ANY_WORD = re.compile("|".join([*SPLIT_WORDS, "out"]), re.IGNORECASE)
_STACKS = (".npy", ".npz", ".h5", ".hdf5")


def split_and_rest(name: str) -> tuple[str | None, str]:
    """`parts_Test2` is ("test", "parts"), and `test_set` ("test", "")."""
    spaced = re.sub(r"(?i)(hold|held)[ _-]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    spaced = re.sub(rf"\b({'|'.join(SPLIT_WORDS)})(data|set)", r"\1 \2", spaced.replace("_", " "))
    words = [word for word in re.findall(r"[^\W\d]+", spaced) if not _FILLERS.fullmatch(word)]
    splits = [word for word in words if word in SPLIT_WORDS]
    if not splits:
        return None, " ".join(words)
    words.remove(splits[-1])  # the last: train_test_01 is a test shape of the class train
    return SPLIT_WORDS[splits[-1]], " ".join(words)


def with_split_words(names: set[str]) -> dict[str, str]:
    return {name: split for name in names if _ANY_WORD.search(name) and (split := split_and_rest(name)[0])}


def is_partition(splits: dict[str, str]) -> bool:
    return len(set(splits.values())) > 1


def paired(names: set[str]) -> dict[str, str]:
    """The names that differ only in their split."""
    by_rest: dict[str | None, dict[str, str]] = defaultdict(dict)
    for name, split in with_split_words(names).items():
        by_rest[split_and_rest(name)[1]][name] = split
    by_rest[None] = {name: _INITIALS[name.lower()] for name in names if name.lower() in _INITIALS}
    return {name: split for group in by_rest.values() if is_partition(group) for name, split in group.items()}


def splits_in_names(paths: list[Path]) -> dict[Path, str]:
    """For parts_test.npz beside parts_train.npz or parts.npz, and for a stack such as test0.h5 alone."""
    worded = with_split_words({path.stem for path in paths})
    if not worded:
        return {}
    pairs, splits = paired(set(worded)), {}
    plain = {(path.parent, split_and_rest(path.stem)[1]) for path in paths if path.stem not in worded}
    marked = [path for path in paths if path.stem in worded]
    sides: dict[Path, set[str]] = defaultdict(set)
    for path in marked:
        sides[path.parent].add(worded[path.stem])
    for path in marked:
        suffix, split, rest = path.suffix.lower(), worded[path.stem], split_and_rest(path.stem)[1]
        # A few clouds that happen to be called test_rig.ply or valid.ply make no split.
        is_telling = suffix in _STACKS or len(marked) > max(1, len(paths) / 20)
        set_apart = len(sides[path.parent]) > 1 or (split != "train" and (path.parent, rest) in plain)
        alone = suffix in (".h5", ".hdf5") or (suffix in _STACKS and path.stem.isalpha() and not rest)
        if path.stem in pairs or (is_telling and set_apart) or alone:
            splits[path] = split
    return splits
