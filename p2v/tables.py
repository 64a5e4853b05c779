"""Tables of plain text, and their Markdown, LaTeX and CSV forms. Text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_FIGURE = re.compile(r"-?[\d,]*\.?\d+([ %x].*)?")


class Figure(str):
    """A number as people read it, which CSV gives as the bare value and, in a column of its own, its deviation."""

    value: float | None
    deviation: float | None

    def __new__(cls, text: str, value: float | None = None, deviation: float | None = None) -> "Figure":
        figure = super().__new__(cls, text)
        figure.value, figure.deviation = value, deviation
        return figure


@dataclass
class Table:
    title: str
    header: list[str]
    rows: Sequence[Sequence[str]]
    notes: list[str] = field(default_factory=list)

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.rows if row[column]]
        return column > 0 and all(isinstance(cell, Figure) or _FIGURE.fullmatch(cell) for cell in cells)

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))

        rule = ["---:" if self.is_numeric(column) else "---" for column in range(len(self.header))]
        lines = [[*map(escaped, self.header)], rule, *([*map(escaped, row)] for row in self.rows)]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"**{escaped(self.title)}**", body, *map(escaped, self.notes)]) + "\n"

    def latex(self) -> str:
        def escaped(text: str) -> str:
            return "".join(_LATEX.get(character) or _in_latex(character) for character in printable(text))

        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "".join("r" if self.is_numeric(column) else "l" for column in range(len(self.header)))
        caption = escaped(" ".join([f"{self.title}.", *self.notes]))
        float_start = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        tabular = [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join([r"% \usepackage{booktabs}", *float_start, *tabular, r"\end{table}", ""])

    def csv(self) -> str:
        columns = []
        for title, *cells in zip(self.header, *self.rows):
            columns.append([inert(title), *(_bare(c.value) if isinstance(c, Figure) else inert(c) for c in cells)])
            deviations = [getattr(cell, "deviation", None) for cell in cells]
            if any(deviation is not None for deviation in deviations):
                columns.append([inert(f"{title} std"), *map(_bare, deviations)])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(zip(*columns))
        return text.getvalue()


def inert(cell: str) -> str:
    """For CSV: a spreadsheet would run `=1+1` as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell)
    return f"'{cell}" if is_formula else cell


def _bare(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:.6g}" if abs(number) < 0.1 else f"{round(number, 6):.13g}"


def duration(seconds: float) -> str:
    minutes, hours = seconds / 60, seconds / 3600
    if hours >= 48:
        return f"{hours / 24:.0f} days"
    return f"{hours:.1f} h" if minutes >= 100 else f"{minutes:.0f} min" if seconds >= 100 else f"{seconds:.0f} s"


def printable(text: str) -> str:
    """Control characters in a name must not reach a terminal or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _in_latex(character: str) -> str:
    """pdfLaTeX stops at a character that its default fonts lack, so such a one shows as its code."""
    is_safe = character.isascii() or (unicodedata.normalize("NFD", character)[0].isascii() and "À" <= character <= "ÿ")
    return character if is_safe or character in "ßæÆøØ" else f"U+{ord(character):04X}"
