"""What the files were taken to be, said once, so that a wrong guess is seen at once."""

from collections import Counter, defaultdict
from collections.abc import Iterable


class Tally:
    def __init__(self) -> None:
        self.shapes = 0
        self.dropped: Counter[str] = Counter()
        self.facts: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self.left_out: dict[str, list[str]] = defaultdict(list)

    def add_left_out(self, files: Iterable[tuple[str, str]]) -> None:
        for kind, name in files:
            self.left_out[kind].append(name)

    def add_shape(self, dropped: dict[str, int], facts: list[str], unused: list[str]) -> None:
        self.shapes += 1
        self.dropped.update(dropped)
        self.facts.update(facts)
        self.unused.update(unused)

    def add_clutter(self, name: str) -> None:
        self.left_out["notes and tables"].append(name)

    def lines(self) -> list[str]:
        facts = [fact + f" in {count:,} of them" * (count < self.shapes) for fact, count in self.facts.most_common(6)]
        dropped = [f"{count:,} {reason}" for reason, count in self.dropped.items()]
        left_out = [f"{kind} ({examples(names)})" for kind, names in self.left_out.items()]
        lists = {"Taken as": facts, "Points dropped": dropped, "Files left out": left_out}
        return [f"{title}: {', '.join(entries)}." for title, entries in lists.items() if entries]

    def unused_by_all(self) -> list[str]:
        return [name for name, count in self.unused.items() if count == self.shapes]


def examples(names: list[str], most: int = 2) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def counted(count: int, thing: str, plural: str = "s") -> str:
    return f"{count:,} {thing}{plural * (count != 1)}"
