"""Classes or numbers from a table, laid over a store. The store stays as it is, so the table may change freely."""

import copy
import dataclasses
import filecmp
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from p2v.data.copies import Signed
from p2v.data.files.content import plain_name
from p2v.data.files.finding import Finder
from p2v.data.files.split_names import split_and_rest
from p2v.data.files.tally import counted, examples
from p2v.data.joining import classes_of, divided
from p2v.data.sheets import Row, Sheet
from p2v.data.store import Store
from p2v.errors import P2VError
from p2v.files import digest

SPLIT, GROUP = "split|set|subset|partition", "group(id)?"
_TARGET = "label|class|category|target|value"
_ASIDES = "picture|notes?|comments?|remarks?"
_BLANK = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


class Targets(NamedTuple):
    path: str
    column: str = ""
    as_numbers: bool = False
    learned: str = ""  # the column that a model knows, which serves if the table has it


NO_TARGETS = Targets("")


def with_targets(store: Store, targets: Targets) -> Store:
    """Shapes without a row are unlabelled, whatever folder they are in."""
    path, column, as_numbers, learned = targets
    if not path:
        return store
    source = Path(store.provenance.source)
    files = [(source.parent if source.name in name and source.is_file() else source) / name for name in store.names]
    finder = Finder(map(str, files))
    sheet = Sheet.read(Path(path).expanduser(), finder)
    target = _target_column(sheet, column or (learned if learned in sheet.header else ""))
    rows, notes = _rows_by_shape(sheet, finder, target, files)
    filled = {shape: row for shape, row in rows.items() if row[1][target].lower() not in _BLANK}
    if not filled:
        raise P2VError(f"{path} has nothing in its column {sheet.header[target]} yet. Fill it in, and save it.")

    joined, shapes = copy.copy(store), range(len(store.names))
    cells = [filled[shape][1][target] if shape in filled and not as_numbers else None for shape in shapes]
    classes, joined.labels = classes_of([cell and re.sub(r"^(-?\d+)\.0$", r"\1", cell) for cell in cells], [])
    if not as_numbers:
        _check_are_classes(sheet, list(filled.values()), target)
    else:
        joined.numbers = np.full(len(shapes), np.nan)
        joined.numbers[list(filled)] = _numbers(sheet, list(filled.values()), target)
    if (group := sheet.column(GROUP)) not in (None, target):
        names = [rows[shape][1][group].casefold() if shape in rows else "" for shape in shapes]
        joined.groups = np.unique([name or f"\n{shape}" for shape, name in enumerate(names)], return_inverse=True)[1]

    signed = Signed.of(store.signatures, store.metres, joined.labels, False, joined.groups)
    sides = _sides(store, sheet, rows, target)
    joined.splits, is_drawn, on_splits = divided(store.names, sides, signed, store.keys, np.isin(shapes, list(filled)))
    joined.schema = dataclasses.replace(
        store.schema, classes=classes, parts=[], class_parts=[], benchmark=None, label_column=sheet.header[target]
    )
    taken = f"{sheet.path.name}: {sheet.header[target]} of {counted(len(filled), 'shape')}"
    taken += f", {len(shapes) - len(filled):,} unlabelled." if len(filled) < len(shapes) else "."
    notes = [*store.provenance.notes, taken, *notes, *on_splits]
    joined.provenance = dataclasses.replace(store.provenance, split_is_drawn=is_drawn, notes=notes, layout=None)
    said = [joined.labels, joined.numbers, joined.groups, *joined.splits.values()]
    joined.parts, joined.targets_digest = (
        None,
        digest([classes, *(array.tolist() for array in said if array is not None)]),
    )
    return joined


def _target_column(sheet: Sheet, wanted: str) -> int:
    others = {name: number for number, name in enumerate(sheet.header) if name and number != sheet.file_column}
    if wanted:
        for name, number in others.items():
            if name.casefold() == wanted.strip().casefold():
                return number
        raise P2VError(f"{sheet.path} has no column {wanted}. It has: {', '.join(others)}.")
    choices = [name for name in others if not re.fullmatch(f"{SPLIT}|{GROUP}|{_ASIDES}", plain_name(name))]
    choices = [name for name in choices if re.fullmatch(_TARGET, plain_name(name))] or choices
    if not choices:
        raise P2VError(f"{sheet.path} has no column of labels. Add one named label.")
    if len(choices) > 1 or sheet.header.count(choices[0]) > 1:
        raise P2VError(f"{sheet.path} has the columns {', '.join(choices)}. Say which to learn with --target-column.")
    return others[choices[0]]


def _rows_by_shape(sheet: Sheet, finder: Finder, target: int, files: list[Path]) -> tuple[dict[int, Row], list[str]]:
    """Each shape's row, and what is to be said of the rows that give none."""
    claims: dict[int, list[tuple[tuple[int, int], Row]]] = defaultdict(list)
    lost: list[Row] = []
    ambiguous: list[Row] = []
    for row in sheet.rows:
        shapes, fit = finder.meant(sheet.file_of(row))
        if len(shapes) == 1 and _is_another_file(sheet.path.parent, sheet.file_of(row), files[shapes[0]]):
            lost.append(row)
        elif len(shapes) == 1:
            claims[shapes[0]].append((fit, row))
        else:
            (ambiguous if shapes else lost).append(row)
    chosen, contradicting = {}, []
    telling = [column for column in (target, sheet.column(SPLIT), sheet.column(GROUP)) if column is not None]
    for shape, rivals in claims.items():
        best = [row for fit, row in rivals if fit == max(rivals)[0]]
        lost += [row for _, row in rivals if row not in best]
        best = [row for row in best if row[1][target]] or best
        if len({tuple(row[1][column].casefold() for column in telling) for row in best}) > 1:
            contradicting += best
        else:
            chosen[shape] = best[0]
    problems = {
        "name no readable file of this data": lost,
        "could mean several files, so add their folder or suffix": ambiguous,
        "contradict each other": contradicting,
    }
    notes = [
        f"Rows left out that {problem}: {examples([f'{sheet.file_of(row)} (row {row[0]})' for row in rows], 5)}."
        for problem, rows in problems.items()
        if rows
    ]
    if not chosen:
        raise P2VError(" ".join([f"No row of {sheet.path} names one file, such as {files[0].name}.", *notes]))
    return chosen, notes


def _is_another_file(folder: Path, name: str, found: Path) -> bool:
    """A row for monday/1.xyz says nothing about tuesday/1.xyz, unless that is a copy."""
    named = [path for path in (folder / name, Path(name)) if os.path.isfile(path)] if Path(name).parent.name else []
    return bool(named) and os.path.isfile(found) and not any(filecmp.cmp(path, found) for path in named)


def _check_are_classes(sheet: Sheet, rows: list[Row], column: int) -> None:
    labels = {cells[column] for _, cells in rows}
    for number, cells in rows:
        if re.fullmatch(r"#[A-Z/0]+[!?]", cells[column]):
            raise P2VError(f"{sheet.path}, row {number}: {cells[column]} is a formula's error. Correct it.")
    if len(labels) > max(5, 0.8 * len(rows)) and all(re.fullmatch(r"[-+\d.,eE]+", label) for label in labels):
        raise P2VError(f"{sheet.path} has another number in nearly every row. To learn numbers, use --task regression.")


def _numbers(sheet: Sheet, rows: list[Row], column: int) -> list[float]:
    cells = [row[column].replace("−", "-") for _, row in rows]
    # Where semicolons part the cells, a point may group thousands; elsewhere a comma may.
    grouping = "." if sheet.delimiter == ";" else ","
    marked = [cell for cell in cells if grouping in cell]
    could_be_thousands = all(re.fullmatch(rf"-?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+", cell) for cell in marked)
    if marked and (could_be_thousands or {".", ","} <= set("".join(cells))):
        remedy = "Save it without thousands separators, or as XLSX"
        raise P2VError(f"{sheet.path} has numbers such as {marked[0]}, which can be read two ways. {remedy}.")
    numbers = []
    for (row, _), cell in zip(rows, cells):
        is_number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell)
        numbers.append(float(cell.replace(",", ".")) if is_number else math.inf)
        if abs(numbers[-1]) > 1e30:
            raise P2VError(f"{sheet.path}, row {row}: {cell} is no plain number. Correct it, or empty the cell.")
    return numbers


def _sides(store: Store, sheet: Sheet, rows: dict[int, Row], target: int) -> list[str | None]:
    """The table's splits if it has any, and else those that came with the files."""
    sides: list[str | None] = [None] * len(store.names)
    column = sheet.column(SPLIT) if sheet.column(SPLIT) != target else None
    stated = {shape: row for shape, row in rows.items() if column is not None and row[1][column]}
    for shape, (number, cells) in stated.items():
        assert column is not None
        sides[shape] = split_and_rest(cells[column])[0]
        if sides[shape] is None:
            raise P2VError(f"{sheet.path}, row {number}: the split {cells[column]} is not train, val or test.")
    for side in ("val", "test") if not stated and not store.provenance.split_is_drawn else ():
        for shape in store.splits.get(side, ()):
            sides[shape] = side
    return sides
