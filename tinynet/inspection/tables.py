"""Tables for terminals and notebooks. Names that users chose are escaped, so they cannot act as markup."""

import html
from collections.abc import Sequence
from typing import Self

_GAP = "  "  # Between two columns of text.


def escape_control_characters(text: str) -> str:
    """Replace line breaks and other unprintable characters by their Python escapes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class TextTable(str):
    """A string that shows without quotes at a prompt, and as an HTML table in a notebook."""

    _html: str

    @classmethod
    def from_rows(cls, title: str, rows: Sequence[Sequence[str]], notes: Sequence[str], numeric_columns: int) -> Self:
        """The first row is the heading. The last `numeric_columns` columns are aligned to the right."""
        title, *notes = map(escape_control_characters, [title, *notes])
        cells = [[escape_control_characters(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        right_aligned = [column >= len(widths) - numeric_columns for column in range(len(widths))]
        lines, markup = [], []
        for number, row in enumerate(cells):
            columns = list(zip(row, widths, right_aligned, strict=True))
            padded = [cell.rjust(width) if to_right else cell.ljust(width) for cell, width, to_right in columns]
            lines.append(_GAP.join(padded).rstrip())
            tag = "td" if number else "th"
            markup.append("".join(_html_cell(tag, cell, to_right) for cell, _, to_right in columns))
        separator = "-" * (sum(widths) + len(_GAP) * (len(widths) - 1))
        table = cls("\n".join([title, lines[0], separator, *lines[1:], separator, *notes]))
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


def _html_cell(tag: str, text: str, to_right: bool) -> str:
    side = "right" if to_right else "left"
    return f'<{tag} style="text-align:{side};white-space:pre">{html.escape(text)}</{tag}>'


class ShowsAsTable:
    """A base for results whose text and HTML forms are those of their `table()`."""

    def table(self) -> TextTable:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
