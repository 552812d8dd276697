"""Tables for terminals and notebooks, in which users' names stay text."""

import html
from collections.abc import Container, Sequence
from typing import Self


def printable(text: str) -> str:
    """On one line, with control characters spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def unique(name: str, taken: Container[str]) -> str:
    """`name` or, if that is taken, `name#2` and so on."""
    result, number = name, 1
    while result in taken:
        number += 1
        result = f"{name}#{number}"
    return result


class Table(str):
    """Text that also shows as itself at a prompt, and as a table in a notebook."""

    _html: str

    @classmethod
    def of(cls, title: str, rows: Sequence[Sequence[str]], notes: Sequence[str], numeric: int) -> Self:
        """The first row is the heading. The last `numeric` columns are aligned to the right."""
        title, *notes = map(printable, [title, *notes])
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        right = [column >= len(widths) - numeric for column in range(len(widths))]
        lines, markup = [], []
        for tag, row in zip(["th"] + ["td"] * len(rows), cells, strict=False):
            columns = list(zip(row, widths, right, strict=True))
            lines.append("  ".join(cell.rjust(w) if r else cell.ljust(w) for cell, w, r in columns).rstrip())
            markup.append("".join(_cell(tag, cell, "right" if r else "left") for cell, _, r in columns))
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        table = cls("\n".join([title, lines[0], rule, *lines[1:], rule, *notes]))
        body = "".join(f"<tr>{row}</tr>" for row in markup)
        table._html = (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b><table>{body}</table>'
            f"{'<br>'.join(map(html.escape, notes))}</div>"
        )
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _cell(tag: str, text: str, side: str) -> str:
    return f'<{tag} style="text-align:{side};white-space:pre">{html.escape(text)}</{tag}>'


class Tabular:
    """A result that shows as its table."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
