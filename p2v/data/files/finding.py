"""Which files a name in a list or a table means: by its path, its name or its stem."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from p2v.data.files.reading import COMPRESSIONS, SUFFIXES

_SUFFIX = re.compile("({})({})?$".format(*("|".join(map(re.escape, kinds)) for kinds in (SUFFIXES, COMPRESSIONS))))


def _parts(name: str) -> list[str]:
    """Without what differs between systems: the slashes, and how accents are stored."""
    return [part for part in re.split(r"[\\/]", unicodedata.normalize("NFC", name.strip())) if part != "."] or [""]


def _spellings(name: str) -> list[str]:
    """From the strictest to the loosest. A spreadsheet makes 7 of 007."""
    stem = _SUFFIX.sub("", name.casefold())
    return [name, name.casefold(), stem, (stem.lstrip("0") or "0") if stem.isdecimal() else stem]


def has_shape_suffix(name: str) -> bool:
    return bool(_SUFFIX.search(name.casefold()))


class Finder:
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = [_parts(path) for path in paths]
        self.rows: dict[tuple[int, str], list[int]] = defaultdict(list)
        for row, parts in enumerate(self.paths):
            for looseness, spelling in enumerate(_spellings(parts[-1])):
                self.rows[looseness, spelling].append(row)

    def meant(self, name: str) -> tuple[list[int], tuple[int, int]]:
        """The rows of the files that fit best, and how well: by their folders, then by their spelling."""
        *folders, last = _parts(name)
        fits: dict[int, tuple[int, int]] = {}
        for looseness, spelling in enumerate(_spellings(last)):
            for row in self.rows.get((looseness, spelling), ()):
                fits.setdefault(row, (_shared_ending(folders, self.paths[row][:-1]), -looseness))
        best = max(fits.values(), default=(0, 0))
        return [row for row, fit in fits.items() if fit == best], best


def _shared_ending(ours: Sequence[str], theirs: Sequence[str]) -> int:
    differing = (number for number, (a, b) in enumerate(zip(ours[::-1], theirs[::-1])) if a.casefold() != b.casefold())
    return next(differing, min(len(ours), len(theirs)))
