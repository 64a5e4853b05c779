"""Tables of plain text, and their Markdown, LaTeX and CSV forms. Text stays text in each."""

import csv
import io
import re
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
    "±": r"$\pm$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_FIGURE = re.compile(r"-?[\d,]*\.?\d+([ %x].*)?")


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.rows if row[column]]
        return column > 0 and all(_FIGURE.fullmatch(cell) for cell in cells)

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))

        rule = ["---:" if self.is_numeric(column) else "---" for column in range(len(self.header))]
        lines = [[*map(escaped, self.header)], rule, *([*map(escaped, row)] for row in self.rows)]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"**{escaped(self.title)}**", body, *map(escaped, self.notes)]) + "\n"

    def latex(self) -> str:
        def escaped(text: str) -> str:
            return "".join(_LATEX.get(character, character) for character in printable(text))

        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "".join("r" if self.is_numeric(column) else "l" for column in range(len(self.header)))
        caption = escaped(" ".join([f"{self.title}.", *self.notes]))
        tabular = [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join([r"\begin{table}", rf"\caption{{{caption}}}", *tabular, r"\end{table}", ""])

    def csv(self) -> str:
        def inert(cell: str) -> str:
            """A spreadsheet would run `=1+1` as a formula."""
            is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell)
            return f"'{cell}" if is_formula else cell

        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*map(inert, row)] for row in (self.header, *self.rows))
        return text.getvalue()


def printable(text: str) -> str:
    """Control characters in a name must not reach a terminal or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
